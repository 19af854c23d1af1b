"""Pointer files, JSON and YAML as people leave them: with a byte order mark, CRLF or stray spaces."""

from __future__ import annotations

import json
import os
import re
from typing import Any

from ckpttool.containers.nesting import check_nesting, check_yaml, parse_json
from ckpttool.containers.parsed import note_parsed
from ckpttool.containers.signatures import impostor
from ckpttool.core.arrays.records import Record, Source, read_bytes
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Code, Finding
from ckpttool.core.limits import NESTING, TEXT_BYTES, YAML_BYTES

_LONGEST_NAME = 1 << 16
_NUMBER = re.compile(r"[-+]?(\d{1,20}\.?\d{0,30}|\.\d{1,30})([eE][-+]?\d{1,2})?")


def read_text(source: Source) -> str:
    """The content without white space at its end."""
    TEXT_BYTES.check(source.size, source.path)
    data = read_bytes(source)
    try:
        return data.decode(json.detect_encoding(data)).rstrip()
    except UnicodeDecodeError as error:
        raise _broken(source, "text", error) from error


def read_name(source: Source) -> str:
    """A pointer file's text, spelt as a listing spells the name of a folder, whatever the locale."""
    data = read_bytes(source, 0, min(source.size, _LONGEST_NAME))
    if json.detect_encoding(data) not in ("utf-8", "utf-8-sig"):
        data = read_text(source).encode()
    return os.fsdecode(data.decode("utf-8-sig", "surrogateescape").strip().encode("utf-8", "surrogateescape"))


def read_json(source: Source) -> dict[str, Any]:
    note_parsed(source.path)
    try:
        return _mapping(parse_json(read_text(source), source.path))
    except ValueError as error:
        raise _broken(source, "JSON", error) from error


def read_yaml(source: Source) -> dict[str, Any]:
    """Values under a tag, such as `!!python/object`, are read as the plain data below the tag."""
    import yaml

    class Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
        pass

    def untagged(loader: Loader, _: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return loader.construct_mapping(node, deep=True)
        return loader.construct_sequence(node, deep=True) if isinstance(node, yaml.SequenceNode) else node.value

    Loader.add_multi_constructor("", untagged)
    note_parsed(source.path)
    YAML_BYTES.check(source.size, source.path)
    text = read_text(source)
    try:
        check_yaml(yaml.parse(text, Loader), len(text), source.path)
        return _mapping(check_nesting(Loader(text).get_single_data(), len(text), source.path))
    except RecursionError:
        raise NESTING.exceeded(source.path) from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:  # such as `!!bool maybe`
        if "maximum nesting depth" in str(error):  # a limit of newer releases of libyaml, which looks ahead
            raise NESTING.exceeded(source.path) from None
        raise _broken(source, "YAML", error) from error


def as_number(value: Any) -> Any:
    """For a place where a number belongs: YAML 1.1 takes `3e-4` for text. Anything else is left as it is."""
    if not (isinstance(value, str) and _NUMBER.fullmatch(text := value.strip())):
        return value
    if text.isdecimal():
        return int(text)
    return int(number) if (number := float(text)).is_integer() and "." not in text else number


def _mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("expected keys and values at the top")
    return value


def _broken(source: Source, what: str, error: Exception) -> DamagedError:
    cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
    finding = impostor(Record(source, 0, source.size))
    return DamagedError(finding or Finding(Code.FILE_CORRUPT, f"is not valid {what}: {cause}", source.path))
