"""A transformers Trainer's `checkpoint-N` as a target: for one process, for FSDP2, or for DeepSpeed.

It is never a source format. Its parts are found and read as components, each by its own format.
"""

from __future__ import annotations

from ckpttool.formats.base import Adapter

ADAPTER = Adapter("trainer", "a Trainer's folder", lambda folder: False)
"""For a single process, and so for DDP."""
