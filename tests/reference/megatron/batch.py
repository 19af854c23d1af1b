"""Run several `save.py` and `resume.py` commands, and import Megatron only once.

Reads a JSON file of {name: [script, argument, ...]}, and prints {name: [exit code, output]} as its last line.
"""

from __future__ import annotations

import contextlib
import io
import json
import sys
from pathlib import Path

import resume
import save

SCRIPTS = {"save.py": save.main, "resume.py": resume.main}


def main(commands: Path) -> None:
    results = {}
    for name, (script, *arguments) in json.loads(commands.read_text()).items():
        with contextlib.redirect_stdout(io.StringIO()) as output:
            code = SCRIPTS[script](arguments)
        results[name] = [code, output.getvalue()]
    print(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
