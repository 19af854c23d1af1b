"""The manual's transcripts, examples, tables and links are true."""

import re
import shlex

import pytest

from ckpttool import Code
from tests.corpus import ROOT, case, writable_copy

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def among_examples(tmp_path, monkeypatch):
    for name, source in (("zero", "deepspeed/zero2_bf16_dp2"), ("megatron", "megatron/v021-llama-tp2-pp2")):
        writable_copy(case(source).checkpoint, tmp_path / name)
    monkeypatch.chdir(tmp_path)


def test_transcripts_of_the_commands(among_examples, run):
    transcripts = "".join(blocks("docs/commands.md", "console")).split("$ ckpttool ")[1:]
    assert transcripts
    for transcript in transcripts:
        command, _, printed = transcript.partition("\n")
        assert run(*shlex.split(command)).output == printed


def test_examples_of_the_api(among_examples, capsys):
    exec("\n".join(blocks("docs/api.md", "python")), {})
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "deepspeed 3 ZeRO-2, DP 2",
        "torch.Size([13, 18]) (13, 0) (37, 18)",
    ]


def test_every_finding_code_is_documented():
    rows = re.findall(r"^\| (\w+) \| `([\w-]+)` \| (\w+) \|", (ROOT / "docs/findings.md").read_text(), re.MULTILINE)
    assert sorted(rows) == sorted((code.check.value, code.value, code.status.value) for code in Code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^):]+)\)", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
