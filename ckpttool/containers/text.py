"""Pointer files, JSON and YAML as people leave them: with a byte order mark, CRLF or stray spaces."""

from __future__ import annotations

import json
import os
from typing import Any

from ckpttool.containers.impostors import impostor
from ckpttool.shards.errors import DamagedError, UnsupportedError
from ckpttool.shards.findings import Code, Finding
from ckpttool.shards.records import Record, Source, read_bytes

LARGEST_TEXT = 1 << 30
_LONGEST_NAME = 1 << 16


def read_text(source: Source) -> str:
    """The content without white space at its end."""
    if source.size > LARGEST_TEXT:
        raise UnsupportedError(f"{source.path} has {source.size} bytes of text; the limit is 1 GiB")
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
    try:
        return _mapping(json.loads(read_text(source)))
    except (ValueError, RecursionError) as error:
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
    try:
        return _mapping(Loader(read_text(source)).get_single_data())
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise _broken(source, "YAML", error) from error


def _mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("expected keys and values at the top")
    return value


def _broken(source: Source, what: str, error: Exception) -> DamagedError:
    cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
    finding = impostor(Record(source, 0, source.size))
    return DamagedError(finding or Finding(Code.FILE_CORRUPT, f"is not valid {what}: {cause}", source.path))
