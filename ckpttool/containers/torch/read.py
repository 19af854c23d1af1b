"""Reads what `torch.save` writes, the zip and the legacy form, without torch and without reading tensor data."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pickle import UnpicklingError
from typing import Any, TypeVar

from zlib_ng import zlib_ng

from ckpttool.containers.compressed import stored_record
from ckpttool.containers.pickle.read import unpickle
from ckpttool.containers.pickle.scan import pickle_end
from ckpttool.containers.signatures import not_a
from ckpttool.containers.torch.tensors import TENSOR_BUILDERS, Storage, storage_dtype
from ckpttool.containers.zip.read import zip_records
from ckpttool.containers.zip.remains import surviving_records
from ckpttool.containers.zip.structs import LOCAL_MAGIC
from ckpttool.core.arrays.dtypes import DType
from ckpttool.core.arrays.records import Record, Remains, Source, read_bytes
from ckpttool.core.errors import DamagedError, UnsupportedError, damaged
from ckpttool.core.findings import Code, Finding
from ckpttool.core.limits import INFLATED_PICKLE, PICKLE_BYTES, REPEATED_BYTES, Allowance
from ckpttool.storage.lookahead import looking_ahead
from ckpttool.storage.urls import is_url

S = TypeVar("S", bound=Source)

# The old format starts with this number, pickled under whichever protocol the caller chose.
LEGACY_MAGICS = tuple(pickle.dumps(0x1950A86A20F9469CFC6C, protocol)[:-1] for protocol in range(1, 6))
_HEAD = max(map(len, LEGACY_MAGICS))
_USUAL_COMPRESSION = 32


@dataclass(frozen=True)
class TorchFile:
    value: Any
    """The saved object. Tensors in it are lazy arrays, and objects of other classes are `Inert`."""
    named_records: Mapping[str, Record]
    source: Source

    def records(self) -> Iterable[Record]:
        """This method is the file's entry in `Checkpoint.containers`."""
        return self.named_records.values()


def is_torch_file(source: Source) -> bool:
    return read_bytes(source, 0, min(source.size, _HEAD)).startswith((LOCAL_MAGIC, *LEGACY_MAGICS))


def is_pickled(source: Source) -> bool:
    return is_torch_file(source) or read_bytes(source, 0, min(source.size, 1)) == pickle.PROTO


def read_torch(source: Source, offset: int = 0, length: int | None = None) -> TorchFile:
    """Reads a whole file, or the part of one that a `torch.save` wrote."""
    whole = Record(source, offset, source.size - offset if length is None else length)
    if offset + whole.length > source.size:
        raise damaged(Code.FILE_SHORT, f"has {source.size} bytes, too few for all that its index lists", source.path)
    head = read_bytes(source, offset, min(whole.length, _HEAD))
    if head.startswith(LOCAL_MAGIC):
        return _read_zip(whole)
    if head.startswith(LEGACY_MAGICS):
        return _read_legacy(whole)
    raise not_a("torch file", whole)


def in_turn(files: Sequence[S]) -> Iterable[S]:
    """Yields torch files for a loop that opens each. In an object store, the next ones' headers come meanwhile."""

    def read_headers(file: Source) -> None:
        is_torch_file(file)
        checked_bytes(zip_records(Record(file, 0, file.size))["data.pkl"])

    return looking_ahead(files, read_headers) if len(files) > 1 and is_url(files[0].path) else files


def checked_bytes(record: Record) -> bytes:
    """Returns a small record, after its checksum has been compared."""
    PICKLE_BYTES.check(record.length, record.source.path)
    INFLATED_PICKLE.check(record.length - _USUAL_COMPRESSION * stored_record(record).length, record.source.path)
    data = read_bytes(record.source, record.offset, record.length)
    if record.crc is not None and zlib_ng.crc32(data) != record.crc:
        raise DamagedError(checksum_finding(record))
    return data


def checksum_finding(record: Record) -> Finding:
    in_file = stored_record(record)
    where = (in_file.offset, in_file.offset + in_file.length)
    return Finding(Code.CHECKSUM_MISMATCH, "the data does not match its CRC-32", record.source.path, (), where)


def _read_zip(whole: Record) -> TorchFile:
    source, path = whole.source, whole.source.path
    records = _remaining_records(whole) if isinstance(source, Remains) else zip_records(whole)
    if "data.pkl" not in records:
        raise UnsupportedError(f"{path} is a zip file, but not one that torch.save wrote")
    if "byteorder" in records and checked_bytes(records["byteorder"]) != b"little":
        raise UnsupportedError(f"{path} was written on a big-endian machine")

    repeats = Allowance(REPEATED_BYTES, path)

    def storage(key: tuple[Any, ...]) -> Storage:
        _, storage_class, name, _, count = key
        dtype, length = _storage_size(storage_class, name, count)
        if isinstance(source, Remains):  # each at a place of its own, or two would pass for tied
            records.setdefault(f"data/{name}", Record(source, source.size + len(records), length))
        if (record := records.get(f"data/{name}")) is None or record.length != length:
            raise damaged(Code.FILE_CORRUPT, f"its storage {name!s:.80} is absent or has the wrong length", path)
        return Storage(dtype, record, repeats)

    return TorchFile(unpickle(checked_bytes(records["data.pkl"]), path, TENSOR_BUILDERS, storage), records, source)


def _remaining_records(whole: Record) -> dict[str, Record]:
    try:
        records = zip_records(whole)
    except DamagedError:
        if "data.pkl" not in (records := surviving_records(whole)):
            raise
    is_borrowed = isinstance(whole.source, Remains) and whole.source.is_borrowed
    return {name: record for name, record in records.items() if not (is_borrowed and name.startswith("data/"))}


def _storage_size(storage_class: Any, name: Any, count: Any) -> tuple[DType, int]:
    if type(name) not in (str, int) or type(count) is not int or count < 0:
        raise UnpicklingError("a storage without a name or a length")
    dtype = storage_dtype(storage_class)
    return dtype, count * dtype.itemsize


def _read_legacy(whole: Record) -> TorchFile:
    """Reads five pickles, and then locates each storage, which is an element count and its data."""
    source, path = whole.source, whole.source.path
    pickles = _leading_pickles(whole, 5)
    version, system, keys = (unpickle(pickles[i], path) for i in (1, 2, 4))
    if version != 1001 or not isinstance(system, dict) or not isinstance(keys, list):
        raise damaged(Code.FILE_CORRUPT, "has a damaged legacy torch header", path)
    if system.get("little_endian") is False:
        raise UnsupportedError(f"{path} was written on a big-endian machine")

    # A storage's position depends on the sizes of those before it, which only the object's pickle gives.
    storages: dict[str, Storage] = {}
    repeats = Allowance(REPEATED_BYTES, path)

    def measure(key: tuple[Any, ...]) -> Storage:
        _, storage_class, name, _, count, view = key
        if view is not None:
            raise UnsupportedError(f"{path} has storage views, which torch stopped writing in 0.4")
        dtype, length = _storage_size(storage_class, name, count)
        return storages.setdefault(name, Storage(dtype, Record(source, 0, length), repeats))

    unpickle(pickles[3], path, TENSOR_BUILDERS, measure)
    if len(keys) != len(storages) or {key for key in keys if type(key) in (str, int)} != storages.keys():
        raise damaged(Code.FILE_CORRUPT, "its list of storages does not match its tensors", path)
    position, repeats = whole.offset + sum(map(len, pickles)), Allowance(REPEATED_BYTES, path)
    for name in keys:
        dtype, length = storages[name].dtype, storages[name].record.length
        if position + 8 + length > whole.offset + whole.length:
            raise damaged(Code.FILE_SHORT, f"ends inside its storage {name}", path)
        if int.from_bytes(read_bytes(source, position, 8), "little") * dtype.itemsize != length:
            raise damaged(Code.FILE_CORRUPT, f"its storage {name} has the wrong length", path)
        storages[name] = Storage(dtype, Record(source, position + 8, length), repeats)
        position += 8 + length
    value = unpickle(pickles[3], path, TENSOR_BUILDERS, lambda key: storages[key[2]])
    return TorchFile(value, {f"data/{name}": storage.record for name, storage in storages.items()}, source)


def _leading_pickles(whole: Record, count: int) -> list[bytes]:
    wanted = 1 << 16
    while True:
        head = checked_bytes(whole._replace(length=min(wanted, whole.length)))
        try:
            ends = [0]
            for _ in range(count):
                ends.append(pickle_end(head, ends[-1]))
            return [head[start:stop] for start, stop in pairwise(ends)]
        except EOFError:
            if len(head) == whole.length:
                raise damaged(Code.FILE_SHORT, "ends inside its pickles", whole.source.path) from None
            wanted *= 4
        except (UnpicklingError, ValueError) as error:
            raise damaged(Code.FILE_CORRUPT, f"is not a valid pickle: {error}", whole.source.path) from error
