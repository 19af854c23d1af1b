import random
import zlib

import pytest

from ckpttool.core.arrays.records import InMemory, Record
from ckpttool.engine.checksums.ledger import Ledger, flipped_byte


def record_of(data, crc):
    return Record(InMemory(bytes(data)), 0, len(data), crc)


@pytest.mark.parametrize("seed", range(20))
def test_overlapping_reads_in_any_order_give_the_crc(seed):
    rng = random.Random(seed)
    data = rng.randbytes(rng.randint(1, 300))
    record, ledger = record_of(data, zlib.crc32(data) ^ seed % 2), Ledger()
    seen = set()
    for _ in range(8):
        start, stop = sorted(rng.randint(0, len(data)) for _ in range(2))
        ledger.note(record, start, memoryview(data)[start:stop])
        seen |= set(range(start, stop))
    unread = ledger.unread(record)
    assert {at for start, stop in unread for at in range(start, stop)} == set(range(len(data))) - seen
    for start, stop in unread:
        ledger.note(record, start, memoryview(data)[start:stop])
    assert ledger.verdicts == {record: zlib.crc32(data)}
    assert ledger.mismatches() == [record] * (seed % 2)
    assert ledger.unfinished() == []


@pytest.mark.parametrize("length", [1, 2, 100, 70_001])
def test_one_flipped_bit_is_located(length):
    rng = random.Random(length)
    data = rng.randbytes(length)
    for at in {0, length - 1, *(rng.randrange(length) for _ in range(10))}:
        damaged = bytearray(data)
        damaged[at] ^= 1 << rng.randrange(8)
        assert flipped_byte(record_of(data, zlib.crc32(data)), zlib.crc32(damaged)) == at


def test_wider_damage_is_not_blamed_on_one_bit():
    data = random.Random(0).randbytes(1000)
    assert flipped_byte(record_of(data, zlib.crc32(data)), zlib.crc32(data[:500] + bytes(500))) is None
