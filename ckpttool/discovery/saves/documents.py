"""Parses the configs and tokenizer files of a save, which a job needs as much as its tensors."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from ckpttool.containers.pickle.read import collector_paused
from ckpttool.containers.signatures import not_a, placeholder, wrong_content
from ckpttool.containers.text import read_any_json, read_json, read_yaml
from ckpttool.core.arrays.records import Record, read_bytes
from ckpttool.core.errors import DamagedError, UnsupportedError, damaged
from ckpttool.core.findings import Code, Finding
from ckpttool.core.limits import TEXT_BYTES
from ckpttool.discovery.saves.file_kinds import may_hold_state
from ckpttool.formats.common.trainer_files import PIPELINE_INDEX
from ckpttool.formats.common.trainer_rules import absent_trainer_files
from ckpttool.storage.files import File, Folder

# A broken file under any other name, such as someone's `eval_results.json`, is no reason to roll a run back.
_LOADED = re.compile(r"config|token|vocab|merges|template|state|info|index|metadata|piece|\.model$", re.IGNORECASE)
_YAML = (".yaml", ".yml")
_SMALL = 1 << 20
_TAIL = 8
_PIECES_TAG = 0x0A


def is_loaded(file_name: str) -> bool:
    return bool(_LOADED.search(file_name))


def document_faults(file: File, read_data: bool) -> Iterator[Finding]:
    """Reports a broken document. Unless data is read anyway, a large one is only looked at from both ends."""
    try:
        _parse(file, read_data or file.size <= _SMALL)
    except UnsupportedError as error:
        yield Finding(Code.FILE_UNCHECKED, f"cannot be checked: {error}", file.path)
    except DamagedError as error:
        whole = Record(file, 0, file.size)
        # A clone without Git LFS has sound tensors beside such a tokenizer.
        finding = wrong_content(whole) or error.findings[0]
        is_only_odd = file.name.endswith(_YAML) and not wrong_content(whole)  # a list, or several documents
        is_damage = is_loaded(file.name) and not (placeholder(whole) or is_only_odd)
        yield finding if is_damage else replace(finding, code=Code.FORMAT_REMARK)


def _parse(file: File, wholly: bool) -> None:
    whole = Record(file, 0, TEXT_BYTES.check(file.size, file.path))
    if finding := wrong_content(whole):
        if file.size or file.name.endswith((".json", ".model")):
            raise DamagedError(finding)
    elif not any(read_bytes(file, max(0, file.size - _TAIL))):
        raise damaged(Code.FILE_SHORT, "ends in zeros", file.path)
    elif not wholly:
        return
    elif file.name.endswith(".json"):
        with collector_paused():  # a tokenizer has a million small lists
            read_any_json(file)
    elif file.name.endswith(_YAML):
        read_yaml(file)
    elif file.name.endswith(".model") and _is_broken_sentencepiece(read_bytes(file)):
        raise not_a("SentencePiece model", whole)


def _is_broken_sentencepiece(data: bytes) -> bool:
    """Walks the protobuf message, whose fields all have a length. The pieces come first, and settings after them."""
    if data[0] != _PIECES_TAG:
        return False  # another tokenizer's, such as tiktoken's
    at, tag = 0, 0
    while at < len(data):
        tag, at = _varint(data, at)
        if tag & 7 != 2:
            return True
        length, at = _varint(data, at)
        at += length
    return at != len(data) or tag == _PIECES_TAG


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, at + count + 1
    return 0, len(data) + 1


def absent_files(home: Folder, files: Mapping[str, File]) -> Iterator[Finding]:
    """Reports the files that the save's trainer, or its pipeline's index, calls for and that are not there."""
    yield from absent_trainer_files(home, files)
    # diffusers lists each component as `name: [library, class]`. A model's folder has a `config.json`.
    with suppress(DamagedError):  # reported by `document_faults`
        for name, entry in read_json(files[PIPELINE_INDEX]).items() if PIPELINE_INDEX in files else ():
            if isinstance(entry, list) and len(entry) == 2 and all(isinstance(word, str) for word in entry):
                names = [path.removeprefix(f"{name}/") for path in files if path.startswith(f"{name}/")]
                has_weights = any(map(may_hold_state, names))
                if not names or ("config.json" in names and not has_weights):
                    what = "has no weights" if names else "is missing"
                    yield Finding(Code.COMPONENT_MISSING, f"is in {PIPELINE_INDEX}, and {what}", home.path_of(name))
