"""Decodes a framework's settings into a typed struct, and says which of them does not fit."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")
_STEP = re.compile(r"\.(\w+)|\[(\d+)\]")


def typed(document: Any, kind: type[T], refusal: Callable[[str], Exception], strict: bool = True) -> T:
    """Keys that `kind` lacks are ignored. Unless `strict`, a number may be text, and a whole one may be a float."""
    try:
        return msgspec.convert(document, kind, strict=strict)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).replace("`", "").partition(" - at $")
        if "[...]" in path:  # msgspec does not say under which key of a mapping
            raise refusal(f"{path.lstrip('.')}: {cause.lower()}") from None
        for key, index in _STEP.findall(path):
            document = document[key or int(index)]
        subject = f"{path.lstrip('.')} is {document!r:.80}: " if path else ""
        raise refusal(subject + cause[0].lower() + cause[1:]) from None
    except UnicodeEncodeError as error:
        raise refusal(f"{error.object!a:.80} is no valid text") from None
