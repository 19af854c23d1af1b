"""Verifies, reshards and converts distributed training checkpoints. The functions mirror the commands."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ckpttool.core.errors import (
        CkpttoolError,
        DamagedError,
        NotACheckpointError,
        StorageError,
        UnsupportedError,
        UsageError,
    )
    from ckpttool.core.findings import Check, Code, Finding, Status
    from ckpttool.core.state import Part, Topology
    from ckpttool.formats.plan import Fate
    from ckpttool.operations.diagnose.history import Health
    from ckpttool.operations.diagnose.report import DiagnoseReport, RunFinding, diagnose
    from ckpttool.operations.diff.compare import DiffReport, diff
    from ckpttool.operations.inspect.report import InspectReport, inspect
    from ckpttool.operations.load import Shard, load_shards
    from ckpttool.operations.load_into.command import LoadReport, load_into
    from ckpttool.operations.repair.command import RepairReport, repair
    from ckpttool.operations.runs.interval import IntervalReport, interval
    from ckpttool.operations.runs.latest import LatestReport, latest
    from ckpttool.operations.runs.prepare import PrepareReport, prepare
    from ckpttool.operations.runs.prune import PruneReport, prune
    from ckpttool.operations.runs.save_state import SaveReport, SaveState
    from ckpttool.operations.runs.watch import watch
    from ckpttool.operations.tensors import LazyTensor, OpenCheckpoint, open
    from ckpttool.operations.verify.background import BackgroundResult, verify_in_background
    from ckpttool.operations.verify.run import RunReport, verify_all, verify_when_done
    from ckpttool.operations.verify.save import VerifyReport, verify
    from ckpttool.operations.write.average import average
    from ckpttool.operations.write.pipeline import convert, reshard
    from ckpttool.operations.write.report import WriteReport

__version__ = "0.1.0"

__all__ = [
    "BackgroundResult",
    "Check",
    "CkpttoolError",
    "Code",
    "DamagedError",
    "DiagnoseReport",
    "DiffReport",
    "Fate",
    "Finding",
    "Health",
    "InspectReport",
    "IntervalReport",
    "LatestReport",
    "LazyTensor",
    "LoadReport",
    "NotACheckpointError",
    "OpenCheckpoint",
    "Part",
    "PrepareReport",
    "PruneReport",
    "RepairReport",
    "RunFinding",
    "RunReport",
    "SaveReport",
    "SaveState",
    "Shard",
    "Status",
    "StorageError",
    "Topology",
    "UnsupportedError",
    "UsageError",
    "VerifyReport",
    "WriteReport",
    "average",
    "convert",
    "diagnose",
    "diff",
    "inspect",
    "interval",
    "latest",
    "load_into",
    "load_shards",
    "open",
    "prepare",
    "prune",
    "repair",
    "reshard",
    "verify",
    "verify_all",
    "verify_in_background",
    "verify_when_done",
    "watch",
]

# Each name is imported on first use, so that a command pays for its own code alone.
_NAMES = {
    "formats.plan": "Fate",
    "operations.verify.background": "BackgroundResult verify_in_background",
    "operations.write.pipeline": "convert reshard",
    "operations.write.report": "WriteReport",
    "operations.diagnose.history": "Health",
    "operations.diagnose.report": "DiagnoseReport RunFinding diagnose",
    "operations.diff.compare": "DiffReport diff",
    "operations.runs.save_state": "SaveReport SaveState",
    "operations.inspect.report": "InspectReport inspect",
    "operations.runs.interval": "IntervalReport interval",
    "operations.runs.latest": "LatestReport latest",
    "operations.repair.command": "RepairReport repair",
    "operations.write.average": "average",
    "operations.load": "Shard load_shards",
    "operations.load_into.command": "LoadReport load_into",
    "operations.runs.prepare": "PrepareReport prepare",
    "operations.runs.prune": "PruneReport prune",
    "operations.tensors": "LazyTensor OpenCheckpoint open",
    "operations.verify.save": "VerifyReport verify",
    "operations.verify.run": "RunReport verify_all verify_when_done",
    "operations.runs.watch": "watch",
    "core.errors": "CkpttoolError DamagedError NotACheckpointError StorageError UnsupportedError UsageError",
    "core.findings": "Check Code Finding Status",
    "core.state": "Part Topology",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}


if not TYPE_CHECKING:  # a type checker would take any misspelt name for an object

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        api, module = (importlib.import_module(f"{__name__}.{own}") for own in ("api", _MODULES[name]))
        return globals().setdefault(name, api.public(getattr(module, name)))


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
