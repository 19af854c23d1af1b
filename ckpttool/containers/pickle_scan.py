"""A walk over a pickle's opcodes before it is unpickled.

The C unpickler trusts lengths and memo indices: one flipped bit can make it allocate and clear tens of gigabytes.
This walk refuses such a stream. A regular expression skips the ordinary opcodes, so it runs at C speed too.
"""

from __future__ import annotations

import pickle
import pickletools
import re
from functools import cache

_LENGTH_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_OPCODES = {opcode.code.encode("latin1"): opcode for opcode in pickletools.opcodes}
# The extension registry would hand out real objects without asking `find_class`.
_REFUSED = {"EXT1", "EXT2", "EXT4", "NEXT_BUFFER", "READONLY_BUFFER"}
_CHECKED = {"STOP", "PUT", "LONG_BINPUT", "FRAME"}
_SHORT_STRING = 128


@cache
def _ordinary_opcodes() -> re.Pattern[bytes]:
    by_width: dict[int, bytes] = {}
    for code, opcode in _OPCODES.items():
        width = opcode.arg.n if opcode.arg else 0
        if width >= 0 and opcode.name not in _REFUSED | _CHECKED:
            by_width[width] = by_width.get(width, b"") + re.escape(code)
    choices = [b"[%s]+" % by_width.pop(0)]
    choices += [b"[%s].{%d}" % (codes, width) for width, codes in sorted(by_width.items())]
    choices.append(rb"r..[\x00-\x0f]\x00")  # LONG_BINPUT below 2**20
    for code, zeros in ((rb"\x8c", b""), (b"X", rb"\x00\x00\x00")):
        choices.append(b"%s(?:%s)" % (code, b"|".join(rb"\x%02x%s.{%d}" % (n, zeros, n) for n in range(_SHORT_STRING))))
    return re.compile(b"(?:%s){0,2000}" % b"|".join(choices), re.DOTALL)


def pickle_end(data: bytes, position: int = 0) -> int:
    """The position after the pickle that starts at `position`. `EOFError` if the data ends first."""
    skip = _ordinary_opcodes().match
    while True:
        skipped = skip(data, position)
        if skipped and skipped.end() > position:
            position = skipped.end()
            continue
        if position >= len(data):
            raise EOFError("the pickle ends early")
        opcode = _OPCODES.get(data[position : position + 1])
        if opcode is None or opcode.name in _REFUSED:
            raise pickle.UnpicklingError(f"invalid opcode at byte {position}")
        if opcode.arg is None:
            return position + 1
        start, position = position + 1, _after_argument(data, position + 1, opcode.arg)
        if opcode.name in _CHECKED and position <= len(data):
            argument = data[start:position]
            number = int(argument) if opcode.name == "PUT" else int.from_bytes(argument, "little")
            if opcode.name == "FRAME" and position + number > len(data):
                raise EOFError("the pickle ends early")
            if opcode.name != "FRAME" and number > position:
                raise pickle.UnpicklingError(f"impossible memo index at byte {start}")


def _after_argument(data: bytes, position: int, argument: pickletools.ArgumentDescriptor) -> int:
    if argument.n >= 0:
        return position + argument.n
    if width := _LENGTH_WIDTHS.get(argument.n):
        return position + width + int.from_bytes(data[position : position + width], "little")
    for _ in range(2 if argument.name == "stringnl_noescape_pair" else 1):
        position = data.find(b"\n", position) + 1 or len(data)
    return position
