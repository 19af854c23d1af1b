"""Walks over a pickle's opcodes, and decides what the unpickler gets to see.

The C unpickler trusts its input. One flipped bit in a length or a memo index makes it allocate tens of gigabytes, and
a dict key of nested tuples makes it overflow the stack or hash for years. So it is fed a stream in which

- every length and index is possible;
- each tuple that may be large passes through `persistent_load`, as `(tuple, None)`, before anything can hash it;
- the frames are ours, since a frame that ends inside an opcode would make it read other opcodes than this walk did;
- a large pickle keeps only the memo entries that may be fetched. The others are most of an index's memory.

A regular expression skips the ordinary opcodes, so the walk runs at C speed too.
A fault is a `ValueError`: the unpickler would report an `UnpicklingError` from its file as an early end.
"""

from __future__ import annotations

import io
import pickle
import pickletools
import re
from collections.abc import Iterator
from functools import cache
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from ckpttool.core.limits import INTEGER_BYTES

_LENGTH_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
# The extension registry would hand out real objects without asking `find_class`.
_REFUSED = {"EXT1", "EXT2", "EXT4", "NEXT_BUFFER", "READONLY_BUFFER"}
_TUPLES = {"TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"}
_CHECKED = {"PUT", "LONG_BINPUT", "FRAME"}
NOT_OF_PROTOCOL_4 = {"GET", "PUT", "BINPUT", "LONG_BINPUT"}
_LONG_INTEGERS = {"INT", "LONG", "LONG4"}
_PUT_ARGUMENTS = re.compile(rb"t(?=r(..[\x00-\x0f]\x00)[RQ])", re.DOTALL)
_LONG_GET = re.compile(rb"j(?=(..[\x00-\x0f]\x00))", re.DOTALL)
_SHORT_STRING = 128
_SHOW_TUPLE = pickle.NONE + pickle.TUPLE2 + pickle.BINPERSID
_FRAME_BYTES = 1 << 18
_WINDOW = 1 << 22
_LARGE_MEMO = 1 << 14


@cache
def ordinary_opcodes(numbered_puts: bool, kept_arguments: bool = False, long_gets: bool = True) -> re.Pattern[bytes]:
    """Matches a run of harmless opcodes. No argument in it holds MEMOIZE's byte, so counting the byte counts those."""

    def argument(width: int) -> bytes:
        return rb"[^\x94]" * width if width < 3 else rb"[^\x94]{%d}" % width

    def counted(code: bytes, padding: bytes, lengths: int) -> bytes:
        return b"%s(?:%s)" % (code, b"|".join(rb"\x%02x%s%s" % (n, padding, argument(n)) for n in range(lengths)))

    special = _REFUSED | _TUPLES | {"STOP", "MARK"}
    bare = b"[%s]" % b"".join(rb"\x%02x" % code for code, op in _OPCODES.items() if not (op.arg or op.name in special))
    integers = (b"K" + argument(1), b"M" + argument(2), b"J" + argument(4), counted(rb"\x8a", b"", 9))
    integer = b"(?:%s)" % b"|".join(integers)
    # BINPUT, and LONG_BINPUT below 2**20
    put = rb"q[^\x94]|r[^\x94]{2}[\x00-\x0f]\x00" if numbered_puts else rb"\x94"
    # A few integers in a tuple, perhaps alone in another, are a shape: harmless, and too common to show.
    alone = rb"(?:(?:\x94|%s|)\x85|)" % put
    rest_of_shape = rb"(?:%s(?:\x86|%s\x87)%s|\x85%s|)" % (integer, integer, alone, alone)
    choices = [
        rb"[h\x80]" + argument(1),  # BINGET, PROTO
        *[b"j" + argument(4)] * long_gets,
        integer + rest_of_shape,
        rb"\((?:%s{4,8}t%s|)" % (integer, alone),
        counted(rb"\x8c", b"", _SHORT_STRING),
        put,
        counted(b"X", rb"\x00\x00\x00", _SHORT_STRING),
        b"G" + argument(8),
        # A tuple that a call or a persistent id uses up is never hashed, unless it is kept and fetched again.
        rb"t(?:r[^\x94]{2}[\x00-\x0f]\x00|)[RQ]" if numbered_puts and not kept_arguments else rb"t[RQ]",
        bare,
    ]
    return re.compile(b"(?:(?:%s)%s*){0,2000}" % (b"|".join(choices), bare))


def _steps(
    data: bytes, position: int, numbered_puts: bool = True, kept_arguments: bool = False
) -> Iterator[tuple[str, int, int]]:
    """Yields (name, start, stop) of each opcode up to STOP. A run of ordinary ones comes as one, without a name."""
    skip = ordinary_opcodes(numbered_puts, kept_arguments).match
    while True:
        start, position = position, skip(data, position).end()  # type: ignore[union-attr]
        if position > start:
            yield "", start, position
        if position >= len(data):
            raise EOFError("the pickle ends early")
        name, position = opcode_at(data, start := position)
        if position > len(data):
            raise EOFError("the pickle ends early")
        if name in _CHECKED:
            _check(name, data, start + 1, position)
        yield name, start, position
        if name == "STOP":
            return


def opcode_at(data: bytes, start: int) -> tuple[str, int]:
    """Returns an opcode's name and its end, which may lie beyond the data."""
    if (opcode := _OPCODES.get(data[start])) is None or opcode.name in _REFUSED:
        raise ValueError(f"invalid opcode at byte {start}")
    return opcode.name, _after_argument(data, start + 1, opcode.arg) if opcode.arg else start + 1


def _after_argument(data: bytes, position: int, argument: pickletools.ArgumentDescriptor) -> int:
    if argument.n >= 0:
        return position + argument.n
    if width := _LENGTH_WIDTHS.get(argument.n):
        return position + width + int.from_bytes(data[position : position + width], "little")
    for _ in range(2 if argument.name == "stringnl_noescape_pair" else 1):
        position = data.find(b"\n", position) + 1 or len(data) + 1
    return position


def _check(name: str, data: bytes, start: int, stop: int) -> None:
    if name == "FRAME":
        if stop + int.from_bytes(data[start:stop], "little") > len(data):
            raise EOFError("the pickle ends early")
    else:
        index = int(data[start:stop]) if name == "PUT" else int.from_bytes(data[start:stop], "little")
        if index > stop:
            raise ValueError(f"impossible memo index at byte {start}")


def pickle_end(data: bytes, position: int = 0) -> int:
    """Returns where the pickle that starts at `position` ends. Raises `EOFError` if the data ends first."""
    return max(stop for _, _, stop in _steps(data, position))


def guarded_frames(data: bytes) -> Iterator[bytes]:
    """Yields the stream that this module describes, one frame after another."""
    memo = _SparseMemo.of(data)
    kept_arguments = memo is None and _may_fetch_arguments(data)
    parts: list[bytes] = []
    size = 0
    for name, start, stop in _steps(data, 0, memo is None, kept_arguments):
        if name == "FRAME":
            continue
        if (memo and name in NOT_OF_PROTOCOL_4) or (name == "GET" and not kept_arguments):
            raise ValueError(f"protocols are mixed at byte {start}")
        if name in _LONG_INTEGERS and stop - start > INTEGER_BYTES.most:
            pickle_end(data, stop)  # after a flipped bit the rest makes no sense, and that is damage
            raise INTEGER_BYTES.exceeded("a pickle")
        parts.append(memo.thinned(data[start:stop]) if memo and name in ("", "MEMOIZE") else data[start:stop])
        size += stop - start
        if name in _TUPLES:
            parts.append(_SHOW_TUPLE)
        if size >= _FRAME_BYTES or name == "STOP":
            frame = b"".join(parts)
            yield pickle.FRAME + len(frame).to_bytes(8, "little") + frame
            parts, size = [], 0


def _may_fetch_arguments(data: bytes) -> bool:
    """Tells, erring towards yes, whether a call's arguments are used again. Guarding them doubles a tensor's cost."""
    if not data.startswith(pickle.PROTO):  # GET, which only protocol 0 has, spells its index in many ways
        return True
    kept = set(_PUT_ARGUMENTS.findall(data))
    if any(index[1:] == b"\0\0\0" for index in kept):  # within the reach of BINGET
        return True
    return bool(kept) and not kept.isdisjoint(_LONG_GET.findall(data))


class _SparseMemo:
    """This memo drops each MEMOIZE that nothing fetches, and gives the others their numbers outright."""

    def __init__(self, fetched: NDArray[np.bool_]) -> None:
        self._fetched = chain(map(int, np.flatnonzero(fetched)), [len(fetched)])
        self._count, self._next = 0, next(self._fetched)

    @staticmethod
    def of(data: bytes) -> _SparseMemo | None:
        """Goes by all bytes that look like a LONG_BINGET. None for a small memo."""
        # Before protocol 4 there is no MEMOIZE, and an entry may be put anywhere.
        if data[:2] not in (b"\x80\x04", b"\x80\x05") or (most := data.count(pickle.MEMOIZE)) < _LARGE_MEMO:
            return None
        fetched, codes = np.zeros(most, bool), np.frombuffer(data, np.uint8)[:-4]
        fetched[:256] = True  # BINGET
        numbers = np.ndarray(len(codes), "<u4", data, 1, (1,))
        for start in range(0, len(codes), _WINDOW):
            indices = numbers[start + np.flatnonzero(codes[start : start + _WINDOW] == ord(pickle.LONG_BINGET))]
            fetched[indices[indices < most]] = True
        return _SparseMemo(fetched)

    def thinned(self, opcodes: bytes) -> bytes:
        """Returns the next run of ordinary opcodes, without the entries that are never fetched."""
        without, first = opcodes.translate(None, pickle.MEMOIZE), self._count
        self._count += len(opcodes) - len(without)
        if self._next >= self._count:
            return without
        parts = opcodes.split(pickle.MEMOIZE)
        while self._next < self._count:
            parts[self._next - first] += pickle.LONG_BINPUT + self._next.to_bytes(4, "little")
            self._next = next(self._fetched)
        return b"".join(parts)


class FrameFile:
    """This presents frames as the file that an unpickler wants, which reads a frame's head and body, never a line."""

    def __init__(self, frames: Iterator[bytes]) -> None:
        self._frames, self._frame = frames, io.BytesIO()

    def read(self, length: int, /) -> bytes:
        if data := self._frame.read(length):
            return data
        self._frame = io.BytesIO(next(self._frames, b""))
        return self._frame.read(length)

    def readline(self) -> bytes:
        raise EOFError("the pickle ends early")
