"""Adds the frozen weights that a save left out, from the model that its job started with, for `--base`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ckpttool.core.checkpoint import Checkpoint, by_key
from ckpttool.core.errors import UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.tensors import Kind, Role, Tensor
from ckpttool.formats.common.own_names import stored_model, under_target_names
from ckpttool.formats.plan import Request
from ckpttool.formats.registry import format_of
from ckpttool.mapping.lora import has_lora
from ckpttool.mapping.wrappers import unwrapped
from ckpttool.transforms.base import Transform
from ckpttool.transforms.cast import checked_cast

_WITH_MERGE = "for an adapter, --base PATH and --merge-lora go together: PATH is the model that it was trained on"


@dataclass(frozen=True)
class FillFrozen(Transform):
    base: Checkpoint
    request: Request
    trained: frozenset[str] = frozenset()
    """The keys of weights that are lost, and that the base has only as they were before the run."""

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        own = {unwrapped(name): weight for name, weight in checkpoint.role(Role.MODEL).items()}
        if has_lora(own):
            raise UsageError(_WITH_MERGE)
        theirs = self._named_as(own)
        shared = [name for name in theirs if name in own]
        if not shared:
            raise UsageError(f"--base has none of the save's weights, such as {some_of(own, 2)}; is it another model?")
        for name in (name for name in shared if theirs[name].shape != own[name].shape):
            raise UsageError(
                f"--base has {name} as {list(theirs[name].shape)}, and the save as {list(own[name].shape)}"
            )

        prefix = own[shared[0]].name.removesuffix(shared[0]) if own[shared[0]].name.endswith(shared[0]) else ""
        ((dtype, _),) = Counter(own[name].dtype for name in shared).most_common(1)
        weights = dict(own)
        for name, weight in sorted(theirs.items(), key=lambda item: item[1].alias_of is not None):
            added = replace(weight, name=prefix + name, kind=Kind.FROZEN if weight.is_parameter else Kind.BUFFER)
            if name in own or added.key in self.trained or (weight.alias_of and weight.alias_of not in weights):
                continue
            if weight.alias_of:
                weights[name] = replace(owner := weights[weight.alias_of], name=added.name, alias_of=owner.name)
            elif weight.is_parameter and weight.dtype.is_float:  # as the job cast it when it loaded the base
                weights[name] = replace(added, array=checked_cast(weight.array, dtype, weight), replicas=())
            else:
                weights[name] = added
        filled = [name for name in weights if name not in own]
        note = f"taken from --base, as frozen: {some_of(filled)}" if filled else "--base has no weight that is left out"
        in_order = by_key(weights[name] for name in dict.fromkeys([*theirs, *own]) if name in weights)
        state = replace(checkpoint.state, model_config=checkpoint.state.model_config or self.base.state.model_config)
        tensors = in_order | dict(checkpoint.tensors)
        return replace(checkpoint, tensors=tensors, state=state, assumptions=(*checkpoint.assumptions, note))

    def answered(self, request: Request) -> Request:
        return replace(request, has_new_values=True)

    def _named_as(self, own: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """A job holds a model as transformers does in memory, or else as its files have it."""
        format_of(self.base).require_unquantised(self.base)
        request = replace(self.request, like=None, config=None)
        held = under_target_names(stored_model(self.base, request, format_of(self.base).is_model_folder), request)
        return max(held.weights, self.base.role(Role.MODEL), key=lambda weights: len(weights.keys() & own.keys()))
