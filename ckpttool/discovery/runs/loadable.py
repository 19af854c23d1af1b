"""What a framework must be given to load a save, and whether it loads one at another topology by itself.

A wrong yes stops the job or scrambles its state, and a wrong no only costs a copy. So whatever is not known is a no.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ckpttool.containers.safetensors import is_safetensors
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.state import Part
from ckpttool.discovery.locate import Located
from ckpttool.discovery.runs.listing import Run
from ckpttool.discovery.runs.pointers import can_point_at, pointing_adapter
from ckpttool.discovery.saves.save import Save
from ckpttool.formats import dcp, deepspeed, megatron
from ckpttool.formats.base import Adapter
from ckpttool.formats.common.dcp_store.read import Store
from ckpttool.formats.plan import Fate, Outcome, Request

Outcomes = Mapping[Part, Outcome]

_DEGREES = ("tp", "pp", "dp", "ep", "vpp", "zero_stage")


def pointer_needed(run: Run, save: Located) -> Adapter | None:
    """The framework, if it must be given a folder around the save, with a pointer file.

    A save such as a Trainer's `checkpoint-N` has the framework's folder and its pointer inside.
    """
    adapter = pointing_adapter(run.folder) or save.adapter
    return adapter if adapter in (megatron.ADAPTER, deepspeed.ADAPTER) and not save.place.run else None


def name_to_point_at(adapter: Adapter, name: str, step: int) -> str:
    """The save's own name, unless the framework's pointer file cannot spell that."""
    if can_point_at(adapter, name):
        return name
    return megatron.step_folder_name(str(step)) if adapter is megatron.ADAPTER else name.strip()


def loads_as_it_is(save: Save, request: Request, planned: Callable[[], Outcomes]) -> bool:
    """`planned` gives the outcomes of a dry run, and raises if no job can be what the request says."""
    asks_for_more = request.settings or request.like or request.pp_layout or not save.is_whole
    if asks_for_more or not all(_is_native(c.checkpoint) for c in save.components if c.checkpoint):
        return False
    checkpoint = save.main.checkpoint
    if all(getattr(request, name) in (None, _saved(checkpoint, name)) for name in _DEGREES):
        return True
    rule = _RULES.get(checkpoint.format)
    is_understood = len(save.components) == 1 and not checkpoint.opaque
    return rule is not None and is_understood and rule(checkpoint, request, planned())


def _saved(checkpoint: Checkpoint, degree: str) -> int | None:
    """A format has no model axis that it does not record, except those two that may leave any out."""
    recorded: int | None = getattr(checkpoint.topology, degree)
    is_absent = recorded is None and degree not in ("dp", "zero_stage") and checkpoint.format not in _RULES
    return 1 if is_absent else recorded


def _is_native(checkpoint: Checkpoint) -> bool:
    """DeepSpeed loads its universal layout only on request, and torch cannot read a DCP of safetensors back."""
    if checkpoint.format == dcp.ADAPTER.name:
        return checkpoint.dialect != "hf-shards" and not any(map(_has_safetensors, checkpoint.native.stores.values()))
    return checkpoint.dialect != "universal"


def _has_safetensors(store: Store) -> bool:
    """One writer serialises all tensors alike, so the first chunk tells."""
    first = next((item for tensor in store.tensors.values() for item in tensor.items), None)
    return first is not None and is_safetensors(store.folder.require(first.file), first.offset)


def _megatron(checkpoint: Checkpoint, request: Request, planned: Outcomes) -> bool:
    """Only whole tensors suit any topology. Flat buffers depend on the buckets, whose default size goes with DP."""
    from ckpttool.formats.megatron.layout.optimizer import Layout
    from ckpttool.formats.megatron.write.target import choose_target
    from ckpttool.formats.megatron.write.vocabulary import MULTIPLE

    job = checkpoint.native
    is_whole = job.optimizer and job.optimizer.layout in (Layout.NON_DISTRIBUTED, Layout.FULLY_RESHARDABLE)
    is_by_rank = job.dataloaders or job.settings.get("data_parallel_random_init")
    if checkpoint.dialect != "torch_dist" or not is_whole or is_by_rank:
        return False
    target = choose_target(job, request)
    return bool(
        target.vocabulary_rows == job.vocabulary_rows
        and target.settings.get(MULTIPLE) == job.settings.get(MULTIPLE)
        and (target.grid.ep > 1) == (job.grid.ep > 1)  # expert parallelism chains a second optimizer
    )


def _dcp(checkpoint: Checkpoint, request: Request, planned: Outcomes) -> bool:
    """`dcp.load` reads any tiling, given one index for all ranks. State of single ranks is what cannot follow."""
    has_one_index = all(dcp.INDEX in store.folder.files for store in checkpoint.native.stores.values())
    return has_one_index and all(outcome.fate in (Fate.KEPT, Fate.ABSENT) for outcome in planned.values())


_RULES = {megatron.ADAPTER.name: _megatron, dcp.ADAPTER.name: _dcp}
