"""Puts each test in its tier, and has the pytest fixtures that all folders share."""

import os
import re
from functools import cache

import pytest
from click.testing import CliRunner

from ckpttool.cli import cli, keywords
from ckpttool.storage.files import File
from tests.corpus import ROOT
from tests.manual import make_examples


@cache
def reads_fixtures(path):
    """Says whether a module imports `tests.corpus`, which is the way to `fixtures/`, itself or through others."""
    imports = re.findall(r"^from (tests[\w.]*) import ([\w, ]*)", path.read_text(), re.MULTILINE)
    names = [f"{module}{end}" for module, own in imports for end in ("", *(f".{name}" for name in own.split(", ")))]
    files = (ROOT / f"{name.replace('.', '/')}.py" for name in names)
    return "tests.corpus" in names or any(reads_fixtures(file) for file in files if file.is_file())


def needs_a_framework(item):
    return item.path.parent.name == "conformance"


def tier_of(item):
    if needs_a_framework(item) or item.get_closest_marker("slow"):
        return "judges"
    return "fixtures" if reads_fixtures(item.path) or "examples" in item.fixturenames else "unit"


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Marks the tiers before `-m` selects. The longest files then go first, so that no worker ends alone with one."""
    for item in items:
        item.add_marker(tier_of(item))
    yield
    slow = {item.path for item in items if item.get_closest_marker("judges")}
    items.sort(key=lambda item: (not needs_a_framework(item), item.path not in slow))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Returns one more than the cores, since many tests wait for a disk, a server or a rank."""
    return (os.cpu_count() or 1) + 1


@pytest.fixture(autouse=True)
def flags_in_errors(request, monkeypatch):
    """A test quotes a message as its source has it, through whichever door. `test_python.py` tests the rewording."""
    if request.path.name != "test_python.py":
        monkeypatch.setattr(keywords, "in_keywords", lambda message: message)


@pytest.fixture
def bytes_read(monkeypatch):
    """A function that says how many bytes the product has read so far."""
    lengths, read_into = [], File.read_into

    def counting(file, offset, buffer):
        lengths.append(len(buffer))
        read_into(file, offset, buffer)

    monkeypatch.setattr(File, "read_into", counting)
    return lambda: sum(lengths)


@pytest.fixture
def run():
    """Run the command line in this process."""
    return lambda *args: CliRunner().invoke(cli, list(map(str, args)), catch_exceptions=False)


@pytest.fixture
def examples(tmp_path, monkeypatch):
    """The working directory, with the checkpoints that the manual names."""
    make_examples(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path
