"""`../dcp/batch.py` for the FSDP scripts in this folder."""

from pathlib import Path

import fsdp_job  # noqa: F401

# isort: split
import batch

batch.HERE = Path(__file__).resolve().parent
batch.main()
