"""What import-linter cannot see."""

import ast

from ckpttool.formats.registry import TARGETS
from tests.corpus import ROOT


def test_no_format_is_named_outside_formats():
    """Code above or below asks the adapter, so that a new format needs no change there."""
    names = {name for name in TARGETS if name != "torch"}  # also a library, and a device
    named = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for layer in ("cli", "operations", "checks", "engine", "storage", "core")
        for path in (ROOT / "ckpttool" / layer).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and node.value in names
    ]
    assert named == []
