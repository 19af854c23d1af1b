"""Opens many one-tensor torch files quickly, by what they have in common.

A DCP checkpoint is up to millions of them, in a few shapes. Two of one shape differ only in their data, its CRC, and a
random id with its CRC. So one of each shape is parsed and checked in full, and the others are compared with it, byte
for byte. Whatever differs in any other way is parsed in full too, and so gets the usual findings.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from zlib_ng import zlib_ng

from ckpttool.containers.torch.read import TorchFile, read_torch
from ckpttool.containers.torch.tensors import TorchTensor
from ckpttool.core.arrays.boxes import Shape, is_row_major
from ckpttool.core.arrays.dtypes import DType
from ckpttool.core.arrays.lazy import Stored
from ckpttool.core.arrays.records import Record, read_bytes

_DATA, _ID = "data/0", ".data/serialization_id"
_LARGEST_TEMPLATE = 4096
_MOST_LENGTHS, _MOST_OF_A_LENGTH = 4096, 4


class ChunkTemplates:
    """This keeps one template for each shape of chunk. Threads may share it."""

    def __init__(self) -> None:
        self._templates: dict[int, list[_Template]] = {}

    def read(self, whole: Record, content: memoryview | None = None) -> TorchFile:
        """Reads as `read_torch` does, but may leave out of the result the records that are known to be sound.

        `content` has the bytes of `whole`, if they are at hand.
        """
        known = self._templates.get(whole.length, [])
        if whole.offset + whole.length <= whole.source.size:
            for template in known:
                if found := template.match(whole, content):
                    return found
        opened = read_torch(whole.source, whole.offset, whole.length)
        has_room = len(known) < _MOST_OF_A_LENGTH and len(self._templates) < _MOST_LENGTHS
        if has_room and (learned := _template_of(opened, whole)):
            self._templates[whole.length] = [*known, learned]
        return opened

    def recognise(self, content: memoryview, dtype: DType, shape: Shape) -> tuple[int, int | None] | None:
        """This method is a `Containers.recognise`. It knows the kinds of file that `read` has met."""
        for template in self._templates.get(len(content), ()):
            if template.holds == (dtype, shape):
                before = len(template.head)
                crc = template.data_crc(bytes(content[:before]), bytes(content[-len(template.tail) :]))
                if crc is not None:
                    return before, crc or None
        return None


@dataclass(frozen=True)
class _Template:
    """A template has the sound bytes before and after a file's tensor data. Positions count within `tail`."""

    tensor: TorchTensor
    stored: Stored
    head: bytes
    tail: bytes
    data_crcs: tuple[int, ...]
    id: slice
    id_crcs: tuple[int, ...]

    @cached_property
    def holds(self) -> tuple[DType, Shape] | None:
        """Returns None unless the data is all of one tensor, in row-major order."""
        stored = self.stored
        is_plain = stored.nbytes == stored.record.length and is_row_major(stored.shape, stored.strides)
        return (stored.dtype, stored.shape) if is_plain else None

    def data_crc(self, head: bytes, tail: bytes) -> int | None:
        """Returns the CRC that a file has for its data, or None if it is not of this kind."""
        first, expected = self.data_crcs[0], bytearray(self.tail)
        expected[self.id] = own_id = tail[self.id]
        crc, id_crc = tail[first : first + 4], _packed(zlib_ng.crc32(own_id))
        for at in self.data_crcs:
            expected[at : at + 4] = crc
        for at in self.id_crcs:
            expected[at : at + 4] = id_crc
        return int.from_bytes(crc, "little") if head == self.head and tail == expected else None

    def match(self, whole: Record, content: memoryview | None) -> TorchFile | None:
        source, before, length = whole.source, len(self.head), self.stored.record.length
        if self.head != (bytes(content[:before]) if content else read_bytes(source, whole.offset, before)):
            return None
        start = whole.offset + before
        tail = bytes(content[before + length :]) if content else read_bytes(source, start + length, len(self.tail))
        if (crc := self.data_crc(self.head, tail)) is None:
            return None
        record = Record(source, start, length, crc or None)
        tensor = TorchTensor(self.stored.moved_to(record), self.tensor.requires_grad, self.tensor.is_parameter)
        return TorchFile(tensor, {_DATA: record}, source)


def _template_of(opened: TorchFile, whole: Record) -> _Template | None:
    """Returns None unless the file is one plain tensor, and all but its data has the right CRC."""
    tensor, others = opened.value, dict(opened.named_records)
    data = others.pop(_DATA, None)
    if not isinstance(tensor, TorchTensor) or not isinstance(stored := tensor.data, Stored) or stored.record != data:
        return None
    if whole.length - data.length > _LARGEST_TEMPLATE or any(r.source is not whole.source for r in opened.records()):
        return None
    stop = data.offset + data.length
    head = read_bytes(whole.source, whole.offset, data.offset - whole.offset)
    tail = read_bytes(whole.source, stop, whole.offset + whole.length - stop)
    for record in others.values():
        around, at = (head, record.offset - whole.offset) if record.offset < stop else (tail, record.offset - stop)
        content = around[at : at + record.length]
        if len(content) != record.length or zlib_ng.crc32(content) != (record.crc or 0):
            return None
    own_id = others.get(_ID)
    data_crcs, id_crcs = _positions(data, head, tail), _positions(own_id, head, tail) if own_id else ()
    if not data_crcs or (own_id and (not id_crcs or own_id.offset < stop)):
        return None
    where = slice(own_id.offset - stop, own_id.offset - stop + own_id.length) if own_id else slice(0)
    return _Template(tensor, stored, head, tail, data_crcs, where, id_crcs)


def _positions(record: Record, head: bytes, tail: bytes) -> tuple[int, ...]:
    """Finds a record's CRC after its data and in the directory. Returns nothing if those bytes stand elsewhere too."""
    crc = _packed(record.crc or 0)
    first, last = tail.find(crc), tail.rfind(crc)
    is_clear = record.crc and crc not in head and first < last == tail.find(crc, first + 1)
    return (first, last) if is_clear else ()


def _packed(crc: int) -> bytes:
    return crc.to_bytes(4, "little")
