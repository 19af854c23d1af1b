"""Names the cause when a download left a placeholder in a file's stead, whatever a reader made of it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ckpttool.containers.signatures import LFS_POINTER_SIZES, placeholder
from ckpttool.core.arrays.records import Record, Source
from ckpttool.core.findings import Code, Finding
from ckpttool.storage.files import File, dangling_link, entry_at

_MOST_EXPLAINED = 64
_LARGEST_PAGE = 2 << 20
_SIDE_SUFFIXES = (".json", ".model", ".txt", ".yaml", ".bin")


def explained(findings: Sequence[Finding]) -> tuple[Finding, ...]:
    """Turns all that was found in a placeholder into one failure, which says what the file is."""
    findings = [*map(_with_its_link, findings[:_MOST_EXPLAINED]), *findings[_MOST_EXPLAINED:]]
    paths = list(dict.fromkeys(f.file for f in findings if f.file and f.code is not Code.FILE_MISSING))
    files = filter(None, map(entry_at, paths[:_MOST_EXPLAINED]))
    causes = {file.path: cause for file in files if isinstance(file, File) and (cause := _cause(file))}
    if not causes:
        return tuple(findings)
    told = (replace(causes[f.file], tensors=f.tensors) if f.file in causes else f for f in findings)
    return tuple(dict.fromkeys(told))


def unread_placeholders(files: Iterable[Source]) -> Iterator[Finding]:
    """Warns of placeholders among the files that are only carried along, such as a tokenizer's."""
    for file in files:
        is_suspect = file.size in LFS_POINTER_SIZES or (
            file.size <= _LARGEST_PAGE and file.path.endswith(_SIDE_SUFFIXES)
        )
        if is_suspect and (cause := _cause(file)):
            yield replace(cause, code=Code.FORMAT_REMARK)


def _with_its_link(finding: Finding) -> Finding:
    """Says where a missing file's link points. A listing shows such a file, so "is missing" alone would puzzle."""
    if finding.code is Code.FILE_MISSING and finding.file and (link := dangling_link(finding.file)):
        return replace(finding, message=f"{finding.message}: it {link}")
    return finding


def _cause(file: Source) -> Finding | None:
    return placeholder(Record(file, 0, file.size))
