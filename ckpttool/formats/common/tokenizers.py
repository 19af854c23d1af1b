"""Finds the files that travel with a model: tokenizer, chat templates, processors, settings and own code."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ckpttool.core.arrays.records import read_bytes
from ckpttool.storage.files import File, Folder

_TOKENIZER = re.compile(
    r"tokenizer([._-].*)?\.(json|model|txt)|tokenizer\.model\.\w+|.+\.(model|tiktoken|spm|bpe|codes|tokenizer)"
    r"|(special_tokens_map|added_tokens|tekken|normalizer|byte_maps|emoji|word_shape|word_pronunciation)\.json"
    r"|([\w.]+_)?vocab([_-]\w+)?\.(json|txt)|(merges|dict)\.txt"
)
_TEMPLATE = re.compile(r"chat_template\.(jinja|json)")
_TEMPLATE_FOLDER = "additional_chat_templates"
_SETTINGS = re.compile(r"(generation|\w*processor|\w+_tokenizer)_config\.json")
_CODE = re.compile(r"(modeling|configuration|tokenization|(image_|video_)?processing|feature_extraction)_\w+\.py")
_NAMES_CODE = re.compile(r"(\w+_)?config\.json")
_AUTO_MAP = re.compile(rb'"auto_map"\s*:\s*\{[^}]*\}')
_MODULE_IN_MAP = re.compile(rb'"(\w+)\.\w+"')
_RELATIVE_IMPORT = re.compile(rb"^\s*(?:from \.(\w+) import|from \. import (\w+))", re.MULTILINE)
_MOST_TEXT = 1 << 24


def tokenizer_files(folders: Iterable[Folder]) -> dict[str, File]:
    """Returns the files by relative path, from these folders and the usual ones below them.

    Two tokenizers are never mixed: the first is taken, with its templates. Any other file is that of the tokenizer's
    folder, or else of the first that has one.
    """
    places = [place for folder in folders for place in (folder, *_usual_folders(folder)) if place]
    places.sort(key=lambda place: not _matching(place, _TOKENIZER))
    found: dict[str, File] = {}
    for place in reversed(places):
        found |= _matching(place, _SETTINGS) | _code(place)
    if places:
        found |= _matching(places[0], _TOKENIZER) | next(filter(None, map(_templates, places)), {})
    return dict(sorted(found.items()))


def _usual_folders(folder: Folder) -> tuple[Folder | None, ...]:
    """Returns the folders in which Megatron and verl keep a tokenizer."""
    return folder.folders.get("tokenizer"), folder.folders.get("actor", folder).folders.get("huggingface")


def _matching(folder: Folder, pattern: re.Pattern[str]) -> dict[str, File]:
    return {name: file for name, file in folder.files.items() if pattern.fullmatch(name)}


def _templates(folder: Folder) -> dict[str, File]:
    further = folder.folders[_TEMPLATE_FOLDER].files if _TEMPLATE_FOLDER in folder.folders else {}
    own = {f"{_TEMPLATE_FOLDER}/{name}": file for name, file in further.items() if name.endswith(".jinja")}
    return _matching(folder, _TEMPLATE) | own


def _code(folder: Folder) -> dict[str, File]:
    """Returns the modules that transformers loads with `trust_remote_code`, and those that they import."""
    if not any(name.endswith(".py") for name in folder.files):
        return {}
    maps = (found for file in _matching(folder, _NAMES_CODE).values() for found in _AUTO_MAP.findall(_text(file)))
    waiting = [f"{module.decode()}.py" for found in maps for module in _MODULE_IN_MAP.findall(found)]
    waiting += _matching(folder, _CODE)
    code: dict[str, File] = {}
    while waiting:
        if (name := waiting.pop()) in folder.files and name not in code:
            code[name] = folder.files[name]
            waiting += (f"{b''.join(module).decode()}.py" for module in _RELATIVE_IMPORT.findall(_text(code[name])))
    return code


def _text(file: File) -> bytes:
    return read_bytes(file, 0, min(file.size, _MOST_TEXT))
