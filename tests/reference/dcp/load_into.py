"""Run a script of this folder with `ckpttool.load_into` wherever it, or the framework, calls `dcp.load`.

    load_into.py PATHS resume.py CHECKPOINT --case CASE --dp 2

PATHS lists, as PYTHONPATH does, where ckpttool and the packages that it needs are. The job's own come first.
"""

from __future__ import annotations

import os
import runpy
import sys
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp


def replace_dcp_load(paths: str, **options: Any) -> None:
    sys.path += paths.split(os.pathsep)
    import ckpttool

    dcp.load = lambda state, checkpoint_id: ckpttool.load_into(state, checkpoint_id, **options)


if __name__ == "__main__":
    replace_dcp_load(sys.argv[1])
    sys.argv = [str(Path(__file__).with_name(sys.argv[2])), *sys.argv[3:]]
    runpy.run_path(sys.argv[0], run_name="__main__")
