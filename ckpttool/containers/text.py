"""Reads text, JSON and YAML files.

Text is UTF-8, with or without a byte order mark. The JSON and YAML parsers are given bytes, and decode them themselves.
"""

from __future__ import annotations

import codecs
import json
import os
import re
from typing import Any

from ckpttool.containers.nesting import check_nesting, check_yaml
from ckpttool.containers.parsed import note_parsed
from ckpttool.containers.signatures import is_binary, wrong_content
from ckpttool.core.arrays.records import Record, Source, read_bytes
from ckpttool.core.errors import CkpttoolError, DamagedError, UnsupportedError, damaged
from ckpttool.core.findings import Code
from ckpttool.core.limits import NESTING, TEXT_BYTES, YAML_BYTES

_LONGEST_NAME = 1 << 16
_NUMBER = re.compile(r"[-+]?(\d{1,20}\.?\d{0,30}|\.\d{1,30})([eE][-+]?\d{1,2})?")
_NOT_UTF8 = "{} is not UTF-8 text; save it as UTF-8, or restore it if nobody has edited it"


class EncodingError(UnsupportedError):
    """A text file is in another encoding than UTF-8, which is no damage."""


def read_text(source: Source) -> str:
    TEXT_BYTES.check(source.size, source.path)
    try:
        return read_bytes(source).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _unreadable(source, "text", error) from error


def read_name(source: Source) -> str:
    """Returns a pointer file's text as a listing would spell it. A folder's name may be any bytes, so this may too."""
    data = read_bytes(source, 0, min(source.size, _LONGEST_NAME))
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise EncodingError(_NOT_UTF8.format(source.path))
    return os.fsdecode(data.removeprefix(codecs.BOM_UTF8)).strip()


def read_any_json(source: Source) -> Any:
    """Returns whatever value the file holds, without bounding a walk over it."""
    TEXT_BYTES.check(source.size, source.path)
    try:
        return json.loads(read_bytes(source))
    except RecursionError:
        raise NESTING.exceeded(source.path) from None
    except ValueError as error:
        raise _unreadable(source, "JSON", error) from error


def read_json(source: Source) -> dict[str, Any]:
    note_parsed(source.path)
    return _mapping(read_any_json(source), source, "JSON")


def read_yaml(source: Source) -> dict[str, Any]:
    """Reads a value under a tag, such as `!!python/object`, as the plain data below the tag."""
    import yaml

    class Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
        pass

    def untagged(loader: Loader, _: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return loader.construct_mapping(node, deep=True)
        return loader.construct_sequence(node, deep=True) if isinstance(node, yaml.SequenceNode) else node.value

    Loader.add_multi_constructor("", untagged)
    note_parsed(source.path)
    data = read_bytes(source, 0, YAML_BYTES.check(source.size, source.path))
    if b"\t" in data[len(data.rstrip()) :]:  # YAML refuses a tab even on a blank last line
        data = data.rstrip()
    try:
        check_yaml(yaml.parse(data, Loader), len(data), source.path)
        return _mapping(Loader(data).get_single_data(), source, "YAML")
    except RecursionError:
        raise NESTING.exceeded(source.path) from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:  # such as `!!bool maybe`
        if "maximum nesting depth" in str(error):  # a limit of newer releases of libyaml, which looks ahead
            raise NESTING.exceeded(source.path) from None
        raise _unreadable(source, "YAML", error) from error


def as_number(value: Any) -> Any:
    """Reads text such as `3e-4` as a number, which YAML 1.1 does not. Anything else is left as it is."""
    if not (isinstance(value, str) and _NUMBER.fullmatch(text := value.strip())):
        return value
    if text.isdecimal():
        return int(text)
    return int(number) if (number := float(text)).is_integer() and "." not in text else number


def _mapping(value: Any, source: Source, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _unreadable(source, what, ValueError("expected keys and values at the top"))
    return check_nesting(value, source.size, source.path)


def _unreadable(source: Source, what: str, error: Exception) -> CkpttoolError:
    """Chooses the error. A file that ends inside a character was cut short, and its reason is not "invalid ..."."""
    if finding := wrong_content(whole := Record(source, 0, source.size)):
        return DamagedError(finding)
    if getattr(error, "reason", "").startswith("invalid") and not is_binary(whole):
        return EncodingError(_NOT_UTF8.format(source.path))
    cause = " ".join(str(error).replace('in "<byte string>",', "at").split())
    return damaged(Code.FILE_CORRUPT, f"is not valid {what}: {cause}", source.path)
