"""Spells many dotted names in one short text, with a shell's braces: `mlp.{up,down}.weight` is two names."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import groupby

Tree = dict[str, "Tree"]


def expanded(text: str) -> list[str]:
    return _alternatives(iter(re.findall(r"[{},]|[^{},]+", text))) if text else []


def _alternatives(tokens: Iterator[str]) -> list[str]:
    done, current = list[str](), [""]
    for token in tokens:
        if token == "}":
            break
        if token == ",":
            done, current = done + current, [""]
        else:
            ends = _alternatives(tokens) if token == "{" else [token]
            current = [start + end for start in current for end in ends]
    return done + current


def braced(names: Iterable[str]) -> str:
    """Keeps the order, as long as the names within each module follow each other."""
    tree: Tree = {}
    for name in names:
        node = tree
        for word in name.split("."):
            node = node.setdefault(word, {})
    return ",".join(_spelt(tree))


def _spelt(tree: Tree) -> list[str]:
    def one(texts: list[str]) -> str:
        return texts[0] if len(texts) == 1 else f"{{{','.join(texts)}}}"

    alike = groupby(tree, lambda word: _spelt(tree[word]))
    return [one(list(words)) + (f".{one(ends)}" if ends else "") for ends, words in alike]
