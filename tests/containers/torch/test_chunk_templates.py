"""The short cut for files of one shape must notice all that the full parse does."""

import io

import pytest
import torch

from ckpttool.containers.torch.chunk_templates import ChunkTemplates
from ckpttool.containers.torch.read import read_torch
from ckpttool.core.arrays.records import InMemory, Record
from ckpttool.core.errors import CkpttoolError
from ckpttool.engine.fetch import fetch
from ckpttool.engine.gather import Gatherer


def saved(tensor):
    torch.save(tensor, buffer := io.BytesIO())
    return buffer.getvalue()


def whole(data):
    return Record(InMemory(data), 0, len(data))


def outcome(read, what):
    """The values, or else that a fault was found."""
    try:
        opened, gatherer = read(what), Gatherer()
        for record in opened.records():
            gatherer.read(record, 0, memoryview(bytearray(record.length)))
        return "wrong CRC" if gatherer.ledger.mismatches() else fetch(opened.value).tolist()
    except CkpttoolError as error:
        return str(error)


def test_the_second_file_of_a_shape_gives_its_own_values_without_a_parse():
    templates, first, second = ChunkTemplates(), torch.rand(3, 5), torch.rand(3, 5)
    assert len(templates.read(whole(saved(first))).named_records) > 1
    opened = templates.read(whole(saved(second)))
    assert list(opened.named_records) == ["data/0"]
    assert fetch(opened.value).tolist() == second.tolist()


def test_files_of_one_length_keep_their_own_shapes_types_and_strides():
    tensors = [torch.rand(3, 5), torch.rand(5, 3), torch.rand(3, 5).t(), torch.arange(15, dtype=torch.int32)] * 2
    templates = ChunkTemplates()
    assert len({len(saved(tensor)) for tensor in tensors}) == 1
    for tensor in tensors:
        assert fetch(templates.read(whole(saved(tensor))).value).tolist() == tensor.tolist()


@pytest.mark.parametrize("damaged_first", [False, True])
def test_a_flipped_bit_anywhere_ends_as_it_does_in_a_full_parse(damaged_first):
    sound, other = saved(torch.arange(6.0)), saved(torch.arange(1.0, 7.0))
    for position in range(len(other)):
        data = bytearray(other)
        data[position] ^= 1 << position % 8
        flipped, templates = whole(bytes(data)), ChunkTemplates()
        outcome(templates.read, flipped if damaged_first else whole(sound))
        assert outcome(templates.read, flipped) == outcome(read_torch, flipped.source), position
