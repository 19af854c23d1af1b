"""The tokenizer's files, which travel with a model where there are any."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ckpttool.storage.files import File, Folder

_TOKENIZER_FILE = re.compile(
    r"tokenizer(_config)?\.(json|model)|(special_tokens_map|added_tokens|vocab|generation_config)\.json"
    r"|(merges|vocab)\.txt|spiece\.model|chat_template\.(jinja|json)"
)


def _usual_folders(folder: Folder) -> tuple[Folder | None, ...]:
    """Megatron's, and verl's."""
    return folder.folders.get("tokenizer"), folder.folders.get("actor", folder).folders.get("huggingface")


def tokenizer_files(folders: Iterable[Folder]) -> dict[str, File]:
    """From the first folder that has a tokenizer, itself or in a usual folder below; two are never mixed."""
    places = [place for folder in folders for place in (folder, *_usual_folders(folder)) if place]
    found = [{name: f for name, f in place.files.items() if _TOKENIZER_FILE.fullmatch(name)} for place in places]
    return next((files for files in found if files.keys() - {"generation_config.json"}), next(filter(None, found), {}))
