"""Loads the tables of the optimizers that ckpttool knows by itself.

They are JSON because every command reads them, and a YAML parser would lengthen its start. A group for DeepSpeed has
the entries that torch's AdamW, FusedAdam and CPUAdam read between them, since the job may use any of the three.
"""

from __future__ import annotations

import json
from importlib import resources
from typing import Any

from ckpttool.training.optimizers.table import Bounds, Geometry, Optimizer, Slot, Words


def _table(name: str, entry: dict[str, Any]) -> Optimizer:
    slots = (Slot(role, Geometry[own.pop("geometry", "ELEMENT")], **own) for role, own in entry["slots"].items())
    frameworks = {framework: Words(**words) for framework, words in entry.get("frameworks", {}).items()}
    entry |= {"slots": tuple(slots), "frameworks": frameworks, "bounds": Bounds(**entry.get("bounds", {}))}
    return Optimizer(name, **entry)


def _with_tuples(entries: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in entries.items()}


_ENTRIES = json.loads(resources.files(__package__).joinpath("builtin.json").read_bytes(), object_hook=_with_tuples)
BUILTIN = tuple(_table(name, entry) for name, entry in _ENTRIES.items())
ADAM, SGD, MUON = BUILTIN[:3]
BITSANDBYTES_ADAM, NORMUON = (table for table in BUILTIN if table.name in ("bitsandbytes' Adam", "NorMuon"))
SLOTS = {slot.name: slot for table in BUILTIN for slot in table.slots}
SWITCHED_BY = {role: key for table in BUILTIN for role, key in table.only_with.items()}
STATE_NAMES = [name for name, slot in SLOTS.items() if slot.moment or slot.geometry is not Geometry.ELEMENT]
"""These names always mean an optimizer's state. A model may well have a `sum` or a `variance`."""
FOLLOW_THE_STEP = ("step", *(name for table in BUILTIN for name in table.scalars))
"""These scalars depend on the number of updates alone, and so not on how a tensor is cut."""
RECOMPUTED = ("RMS",)
"""Adafactor works this scalar out anew in each step before it uses it, so any rank's will do."""
BOOKKEEPING = frozenset(
    {"params", "param_names", "name", "step", "initial_lr", "max_lr", "min_lr", "moe", "foreach", "fused", "capturable"}
)
"""These entries of a parameter group do not change what an update computes."""
ON_IN_ADAMW = ("decoupled_weight_decay", "bias_correction", "adam_w_mode")
"""These are the only further entries that are true in the group of a plain AdamW."""
SWITCHES = {"maximize": True, "decoupled_weight_decay": False}
"""At these values they change the update. A job takes them from the checkpoint, so they must follow the run."""
OF_CYCLES = ("max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr")
"""torch's OneCycleLR, CyclicLR and SWALR keep these settings in the optimizer's groups, beside `initial_lr`."""
OF_THE_JOB = (BOOKKEEPING - {"step", "foreach"}) | set(OF_CYCLES)
"""The new job has its own of these entries, whatever its optimizer."""
USUAL_ENTRIES = {"foreach", *ON_IN_ADAMW}.union(
    *({*words.group, *words.beside} for table in BUILTIN for words in table.frameworks.values())
)
"""A group may have these beside its hyperparameters, and still be that of a known optimizer."""
OPTIONAL_ENTRIES = {"alpha", "t_alpha", "t_beta3", "ns_method"}
"""So may these, which bitsandbytes and DeepSpeed's Muon save, and load without."""
SETTINGS_BY_SLOT = {
    "square_avg": ("rho",),  # Adadelta
    "step_size": ("etas", "step_sizes"),  # Rprop
}
"""The further hyperparameters of torch's optimizers that convert only with `--like`."""
