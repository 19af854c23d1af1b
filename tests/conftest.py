import pytest
from click.testing import CliRunner

from ckpttool.cli import cli
from ckpttool.storage.files import File
from tests.manual import make_examples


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
