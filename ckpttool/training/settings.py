"""Decodes `--set KEY=VALUE` options into the typed struct that a writer declares."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import inspect
from typing_extensions import Self

from ckpttool.core.errors import UsageError

Count = Annotated[int, msgspec.Meta(ge=1)]
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


class Settings(msgspec.Struct, frozen=True):
    """A writer subclasses this with one optional field for each key. None means that the key was not given.

    A field that `training/` reads has the same name in every writer, and `msgspec.field(name=...)` gives its key.
    """

    @classmethod
    def keys_by_field(cls) -> dict[str, str]:
        """Maps each field to its key."""
        return dict(zip(cls.__struct_fields__, cls.__struct_encode_fields__, strict=True))

    @classmethod
    def decode(cls, texts: Mapping[str, str]) -> Self:
        """Keys that are not this struct's are ignored."""
        fields = (field for field in msgspec.structs.fields(cls) if field.encode_name in texts)
        return cls(**{field.name: _value(field.encode_name, texts[field.encode_name], field.type) for field in fields})

    def stated(self, among: Collection[str] | None = None) -> dict[str, Any]:
        """Returns the values that were given, by key."""
        values = {
            key: getattr(self, name) for name, key in self.keys_by_field().items() if among is None or key in among
        }
        return {key: value for key, value in values.items() if value is not None}


def _value(key: str, text: str, kind: Any) -> Any:
    optional, word = inspect.type_info(kind), text.strip().lower()
    assert isinstance(optional, inspect.UnionType)
    try:
        match optional.types[0]:
            case inspect.StrType():
                return text.strip()
            case inspect.BoolType():
                expected = "true or false"
                return _BOOLEANS[word]
            case inspect.LiteralType(values=choices):
                expected = f"one of {', '.join(map(str, choices))}"
                return msgspec.convert(word, kind)
            case inspect.IntType(ge=least):
                expected = "a positive whole number" if least else "a whole number"
            case _:
                expected = "a number"
        return msgspec.convert(float(word), kind, strict=False)
    except (KeyError, ValueError, msgspec.ValidationError):
        raise UsageError(f"--set {key}={text}: expected {expected}") from None
