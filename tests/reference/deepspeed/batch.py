"""Run many commands of save.py and resume.py for the price of one import.

The argument is a JSON file of {name: ["save" or "resume", argument, ...]}. Beside it, `<file>.results` gets
{name: {"status": exit status, "log": what the command printed}}.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
from pathlib import Path

import resume
import save

SCRIPTS = {"save": save.main, "resume": resume.main}


def run(script: str, *argv: str) -> dict[str, object]:
    with tempfile.TemporaryFile("w+") as log:
        own = os.dup(2)
        os.dup2(log.fileno(), 2)  # the ranks are forked, and inherit it
        try:
            status = SCRIPTS[script](list(argv))
        finally:
            os.dup2(own, 2)
            os.close(own)
        log.seek(0)
        return {"status": status, "log": log.read()}


if __name__ == "__main__":
    results = {}
    for name, command in json.loads(Path(sys.argv[1]).read_text()).items():
        results[name] = run(*command)
        Path(f"{sys.argv[1]}.results").write_text(json.dumps(results))
