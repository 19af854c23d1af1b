"""Presents an uncompressed tar archive as a folder, whose files are read where they lie in it."""

from __future__ import annotations

import posixpath
import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ckpttool.containers.signatures import not_a
from ckpttool.core.arrays.records import Record, read_bytes
from ckpttool.core.errors import UnsupportedError, damaged
from ckpttool.core.findings import Code
from ckpttool.core.grouping import nested
from ckpttool.core.limits import FILES, HEADER_BYTES, NAME_LENGTH
from ckpttool.storage.files import File, Folder

_GZIP = b"\x1f\x8b"


@dataclass(frozen=True)
class Member(File):
    archive: File
    start: int

    def _read(self, offset: int, buffer: memoryview) -> None:
        self.archive.read_into(self.start + offset, buffer)


@dataclass(frozen=True)
class Packed(Folder):
    members: Mapping[str, Member] = field(compare=False)
    """By their paths below this folder."""
    above: Folder | None = field(default=None, compare=False)

    @property
    def parent(self) -> Folder:
        return self.above or self

    def listing(self) -> Iterator[tuple[str, File | Folder]]:
        split = ((*path.partition("/")[::2], member) for path, member in self.members.items())
        for name, inner in nested(split).items():
            yield name, inner[""] if "" in inner else Packed(self.path_of(name), inner, self)


class _FileObject:
    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        self._position = position

    def read(self, length: int) -> bytes:
        length = HEADER_BYTES.check(min(length, self._file.size - self._position), self._file.path)
        self._position += max(length, 0)
        return read_bytes(self._file, self._position - length, length) if length > 0 else b""


def read_tar(file: File) -> Folder:
    if read_bytes(file, 0, min(file.size, len(_GZIP))) == _GZIP:
        raise UnsupportedError(f"{file.path} is compressed with gzip, so it cannot be read in place; gunzip it first")
    members: dict[str, Member] = {}
    try:
        archive = tarfile.TarFile(fileobj=_FileObject(file))  # type: ignore[arg-type]
    except (tarfile.TarError, ValueError, RecursionError) as error:
        raise not_a("tar archive", Record(file, 0, file.size)) from error
    try:
        for count, entry in enumerate(archive):
            FILES.check(count, file.path)
            NAME_LENGTH.check(len(entry.name), file.path)
            if entry.size < 0:
                raise tarfile.TarError("a negative size")
            if entry.isdir():
                continue
            if not entry.isreg() or entry.issparse():
                raise UnsupportedError(
                    f"{file.path} holds {entry.name} as a link or a special file; unpack it with tar"
                )
            name = posixpath.normpath(entry.name).lstrip("/")
            members[name] = Member(f"{file.path}/{name}", entry.size, file.modified_ns, file, entry.offset_data)
    except (tarfile.TarError, ValueError, RecursionError) as error:
        code = Code.FILE_SHORT if archive.offset > file.size else Code.FILE_CORRUPT
        raise damaged(code, f"is not a whole tar archive: {error}", file.path) from error
    # tarfile takes a broken header for the end, which is marked by zeros from there on.
    rest = file.size - archive.offset
    if rest < tarfile.BLOCKSIZE:
        raise damaged(Code.FILE_SHORT, "is cut short: it lacks the end of a tar archive", file.path)
    if any(read_bytes(file, archive.offset, min(rest, 2 * tarfile.RECORDSIZE))):
        raise damaged(Code.FILE_CORRUPT, f"has a broken tar header at byte {archive.offset}", file.path)
    return Packed(file.path, members)
