"""Run save.py and resume.py many times while importing nanotron once.

The argument is a JSON file of {name: [script, argument, ...]}. Beside it, `<file>.results` gets
{name: {"code": exit code, "output": what it printed}}.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
from pathlib import Path

import resume
import save

SCRIPTS = {"resume.py": resume.main, "save.py": save.main}


def captured(script: str, arguments: list[str]) -> dict[str, int | str]:
    """Redirects the descriptors, since the ranks are processes of their own."""
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with tempfile.TemporaryFile("w+") as log:
        for descriptor in originals:
            os.dup2(log.fileno(), descriptor)
        try:
            code = SCRIPTS[script](arguments)
        finally:
            sys.stdout.flush()
            for descriptor, original in originals.items():
                os.dup2(original, descriptor)
                os.close(original)
        log.seek(0)
        return {"code": code, "output": log.read()}


if __name__ == "__main__":
    runs = json.loads(Path(sys.argv[1]).read_text())
    results = {name: captured(script, arguments) for name, (script, *arguments) in runs.items()}
    Path(f"{sys.argv[1]}.results").write_text(json.dumps(results))
