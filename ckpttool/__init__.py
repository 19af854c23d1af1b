"""Verify, reshard and convert distributed training checkpoints. The functions mirror the commands."""

from ckpttool.formats.plan import Fate
from ckpttool.operations.convert import WriteReport, convert, reshard
from ckpttool.operations.diff import DiffReport, diff
from ckpttool.operations.inspect import InspectReport, inspect
from ckpttool.operations.load import Shard, load_shards
from ckpttool.operations.tensors import LazyTensor, OpenCheckpoint, open
from ckpttool.operations.verify import VerifyReport, verify
from ckpttool.shards.errors import (
    CkpttoolError,
    DamagedError,
    NotACheckpointError,
    StorageError,
    UnsupportedError,
    UsageError,
)
from ckpttool.shards.findings import Check, Code, Finding, Status
from ckpttool.shards.state import Part, Topology

__version__ = "0.1.0"

__all__ = [
    "Check",
    "CkpttoolError",
    "Code",
    "DamagedError",
    "DiffReport",
    "Fate",
    "Finding",
    "InspectReport",
    "LazyTensor",
    "NotACheckpointError",
    "OpenCheckpoint",
    "Part",
    "Shard",
    "Status",
    "StorageError",
    "Topology",
    "UnsupportedError",
    "UsageError",
    "VerifyReport",
    "WriteReport",
    "convert",
    "diff",
    "inspect",
    "load_shards",
    "open",
    "reshard",
    "verify",
]
