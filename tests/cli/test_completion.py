"""Tab, pressed in a real bash on a terminal, with the line that the manual gives."""

import os
import pty
import subprocess
import sys

import pytest

from tests.corpus import ROOT
from tests.manual import PAGES, spans, table_rows

SET_UP = {row[0].split()[0]: spans(row[2])[0] for row in table_rows(PAGES["docs/commands.md"], "Shell")}
COMPLETED = {
    "resh": "reshard",
    "verify --resu": "verify --resumable",
    "verify cras": "verify crashed/",
    "verify crashed/lat": "verify crashed/latest",
    "verify run --hash sh": "verify run --hash sha256",
    "convert run out --to nano": "convert run out --to nanotron",
    "convert run out --to=torcht": "convert run out --to=torchtitan",
    "convert run out --like tita": "convert run out --like titan/",
    "reshard --set a=b run node1/r": "reshard --set a=b run node1/run/",
    "diff s3://bucket/run zer": "diff s3://bucket/run zero/",
    "diff run run --device torch:c": "diff run run --device torch:cpu",
}


@pytest.fixture
def environment(examples):
    (program := examples / "bin/ckpttool").parent.mkdir()
    program.write_text(f'#!/bin/sh\nPYTHONPATH="{ROOT}" exec "{sys.executable}" -m ckpttool "$@"\n')
    program.chmod(0o755)
    return {"PATH": f"{program.parent}:{os.environ['PATH']}", "HOME": str(examples), "TERM": "dumb", "INPUTRC": "none"}


def test_tab_completes_in_bash(examples, environment):
    """Ctrl-A goes to the start of the completed line, where `record` then makes it an argument."""
    (examples / "rc").write_text(f'{SET_UP["bash"]}\nrecord() {{ echo "${{*:2}}" >> lines; }}\n')
    keyboard, terminal = pty.openpty()
    shell = ["bash", "--rcfile", "rc", "-i"]
    with subprocess.Popen(
        shell, stdin=terminal, stdout=terminal, stderr=terminal, env=environment, start_new_session=True
    ) as bash:
        os.write(keyboard, "".join([*(f"ckpttool {typed}\t\x01record \n" for typed in COMPLETED), "exit\n"]).encode())
        try:
            bash.wait(300)
        finally:
            bash.kill()
            os.close(keyboard)
            os.close(terminal)
    assert (examples / "lines").read_text().splitlines() == list(COMPLETED.values())


@pytest.mark.parametrize(("shell", "position"), [("zsh", "3"), ("fish", "me")])
def test_other_shells_get_a_script_and_answers(shell, position, environment):
    def ask(what, **more):
        asking = environment | {"_CKPTTOOL_COMPLETE": f"{shell}_{what}", **more}
        return subprocess.run(["ckpttool"], env=asking, capture_output=True, text=True, check=True).stdout

    assert f"_CKPTTOOL_COMPLETE={shell}_source ckpttool" in SET_UP[shell]
    assert f"_CKPTTOOL_COMPLETE={shell}_complete" in ask("source")
    assert "megatron" in ask("complete", COMP_WORDS="ckpttool convert --to me", COMP_CWORD=position)
