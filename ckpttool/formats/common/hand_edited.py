"""Recognises the files of a checkpoint that people edit by hand, so that a change to one is no damage."""

from __future__ import annotations

import re

# The files that say where tensors lie are not among them, and nanotron's `optimizer_config.json` is one of those.
_NAMES = re.compile(
    r"(?!optimizer_config).*config\.json|trainer_state\.json|.*\.(ya?ml|md|jinja|py)|latest(_universal)?|\.gitattributes"
)


def is_edited_by_hand(file_name: str) -> bool:
    return bool(_NAMES.fullmatch(file_name))
