import random

import pytest

from ckpttool.core.arrays.records import InMemory
from ckpttool.engine.checksums.digests import ALGORITHMS, Hashing
from ckpttool.engine.checksums.running_digests import RunningDigests


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_reads_in_any_order_give_each_blocks_digest(algorithm):
    choose = random.Random(0)
    for _ in range(100):
        file = InMemory(choose.randbytes(choose.randint(1, 300)))
        hashings = [Hashing(algorithm, size) for size in (32, 100)]
        digests = RunningDigests({file: hashings})
        for _ in range(choose.randrange(8)):
            start = choose.randrange(file.size)
            digests.note(file, start, memoryview(file.data)[start:][: choose.randrange(90)])
        for hashing in hashings:
            for block in range(-(-file.size // hashing.block_size)):
                assert digests.digest(file, hashing, block) == hashing.digest(file, block)
