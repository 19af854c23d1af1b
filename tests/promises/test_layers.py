"""Holds the rules of the architecture that import-linter cannot see."""

import ast
import re
from graphlib import TopologicalSorter

import grimp
import pytest

from ckpttool.formats.registry import FORMATS, TARGETS
from tests.corpus import ROOT

PACKAGE = ROOT / "ckpttool"
ABOVE_AND_BELOW = [p.name for p in PACKAGE.iterdir() if (p / "__init__.py").exists() and p.name != "formats"]
FORMAT_PACKAGES = {type(format).__module__.rpartition(".")[0] for format in FORMATS}
MODEL_NAMES = re.compile(
    r"embed_tokens|self_attn\b|model\.layers|model\.norm|lm_head\b(?!\.pp_block|\*)|\b[qkv]_proj\."
)


def nodes(*layers):
    """Yields each node of these layers' code with its place. Docstrings are left out."""
    for path in (path for layer in layers for path in (PACKAGE / layer).rglob("*.py")):
        found = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {
            node.value for node in found if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        }
        yield from ((f"{path.relative_to(ROOT)}:{getattr(n, 'lineno', 0)}", n) for n in found if n not in docstrings)


def strings(*layers):
    return ((at, n.value) for at, n in nodes(*layers) if isinstance(n, ast.Constant) and isinstance(n.value, str))


def test_no_format_is_named_outside_formats():
    names = TARGETS.keys() - {"torch"}  # also a library, and a device
    layers = set(ABOVE_AND_BELOW) - {"mapping"}  # its tables are named after the frameworks
    assert [at for at, text in strings(*layers) if text in names] == []


def test_operations_test_no_flag_of_a_format():
    flags = {name for format in FORMATS for name in dir(format) if isinstance(getattr(format, name), bool)}
    assert flags
    assert [
        at for at, node in nodes("operations", "cli") if isinstance(node, ast.Attribute) and node.attr in flags
    ] == []


def test_only_mapping_knows_a_models_names():
    layers = {*ABOVE_AND_BELOW, "formats"} - {"mapping"}
    assert [at for at, text in strings(*layers) if MODEL_NAMES.search(text)] == []


@pytest.fixture(scope="module")
def imports():
    """What each module imports, also inside functions."""
    graph = grimp.build_graph("ckpttool", cache_dir=None, exclude_type_checking_imports=True)
    return {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}


def test_no_format_is_imported_outside_formats(imports):
    packages = tuple(f"{package}." for package in FORMAT_PACKAGES)
    outside = {module: found for module, found in imports.items() if not module.startswith("ckpttool.formats.")}
    assert [(module, name) for module in outside for name in outside[module] if f"{name}.".startswith(packages)] == []


def test_there_is_no_import_cycle(imports):
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)
