"""Classes the files of a save that no format's reader claims."""

from __future__ import annotations

import re
from enum import Enum
from functools import lru_cache

from ckpttool.containers.signatures import wrong_content
from ckpttool.containers.torch.read import is_pickled, is_torch_file
from ckpttool.core.arrays.records import Record
from ckpttool.discovery.saves.pruned import OUR_FILES
from ckpttool.formats.common.trainer_files import NUMPY_FILES
from ckpttool.formats.registry import FORMATS
from ckpttool.storage.files import File

NO_STATE_FOLDERS = frozenset({".git", ".cache", "__pycache__", "wandb", "lost+found"})


class FileKind(Enum):
    CONTAINER = "holds tensors or pickled state"
    DOCUMENT = "is JSON, YAML, a tokenizer's vocabulary or a template"
    NO_STATE = "is a log, a picture, code or a note"
    LEFTOVER = "is a backup, a temporary file, or a rank's file of an earlier save"
    UNKNOWN = "is of a kind that cannot be checked"


_BY_NAME = {
    FileKind.NO_STATE: ".*(" + "|".join(map(re.escape, OUR_FILES)) + ")",
    FileKind.LEFTOVER: r".*(\.(tmp|temp|bak|old|orig|part)|~)",
    FileKind.CONTAINER: r".*\.(pt|pth|pth\.tar|ckpt|safetensors)",
    FileKind.DOCUMENT: r".*\.(json|ya?ml|jinja|tiktoken)|(merges|vocab)\.txt|.*(token|piece|bpe).*\.model",
}
_NO_STATE = re.compile(
    r".*\.(txt|md|rst|log|out|err|csv|tsv|jsonl|py|pyc|sh|toml|ini|cfg|html|pdf|png|jpe?g|gif|svg|lock)"
    r"|events\.out\.tfevents\..*|latest(_universal)?|\.git\w+|licen[cs]e|notice|readme",
    re.IGNORECASE,
)
# Raw token ids and other runtimes' weights are `.bin` too, so only a name that trainers use promises a torch file.
_USUAL_BIN = re.compile(
    r"(optimizer|scheduler|sampler|scaler|dl_state_dict|training_args|\w*(pytorch|adapter)_\w*(model|weights)).*\.bin"
    r"|.*\.(pkl|pickle)"
)
_NUMBER = re.compile(r"\d+")


def kind_by_name(name: str) -> FileKind:
    return _kind_of_pattern(_NUMBER.sub("0", name))


@lru_cache(maxsize=1024)
def _kind_of_pattern(name: str) -> FileKind:
    """Thousands of rank files have a few names, but for their numbers."""
    kind = next((kind for kind, names in _BY_NAME.items() if re.fullmatch(names, name, re.IGNORECASE | re.S)), None)
    if kind is None and _USUAL_BIN.fullmatch(name):
        return FileKind.CONTAINER
    return kind or (FileKind.NO_STATE if _NO_STATE.fullmatch(name) else FileKind.UNKNOWN)


def may_hold_state(name: str) -> bool:
    return kind_by_name(name) in (FileKind.CONTAINER, FileKind.UNKNOWN)


def is_container(name: str) -> bool:
    return kind_by_name(name) is FileKind.CONTAINER


def kind_of(file: File) -> FileKind:
    """Tells by the name, and by the content where the name does not settle it."""
    kind = kind_by_name(file.name)
    if file.name.endswith(NUMPY_FILES):  # not in `kind_by_name`, by which a folder of cached data would be a save
        return FileKind.CONTAINER
    if kind is FileKind.UNKNOWN and not file.size:
        return FileKind.NO_STATE  # a marker, such as `done`
    if kind is FileKind.UNKNOWN and is_torch_file(file) and not file.name.endswith(".zip"):
        return kind if any(format.own_files.fullmatch(file.name) for format in FORMATS) else FileKind.CONTAINER
    if file.name.endswith((".pkl", ".pickle")) and not (is_pickled(file) or wrong_content(Record(file, 0, file.size))):
        return FileKind.UNKNOWN  # compressed, or in an old protocol
    return kind


def is_rank_file(path: str, format_name: str | None) -> bool:
    """Tells by its name whether a job of this format wrote the file. An export's files may be anyone's."""
    name = path.rpartition("/")[2]
    return any(f.name == format_name and not f.is_export and f.own_files.fullmatch(name) for f in FORMATS)
