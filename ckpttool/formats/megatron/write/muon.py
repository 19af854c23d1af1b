"""Lays out Muon, or another optimizer of matrices, and the Adam beside it. Only Adam has flat buffers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ckpttool.core.tensors import Role
from ckpttool.formats.megatron.layout.optimizer import ALGORITHM, Layout
from ckpttool.formats.megatron.write.optimizer import Entries, OptimizerWriter
from ckpttool.formats.megatron.write.tensors import WholeTensors
from ckpttool.training.optimizers.builtin import ADAM


@dataclass(frozen=True)
class MuonWriter(OptimizerWriter):
    def links(self) -> list[dict[str, Any]]:
        return [*self._muon_links(), *self._adam().links()]

    def entries(self, whole: WholeTensors) -> Entries:
        prefix = "chained_0." if self.target.layout is Layout.DP_RESHARDABLE else ""
        yield from ((prefix + key, entry) for key, entry in self._muon().entries(whole))
        yield from self._adam().entries(whole)

    def _muon_links(self) -> list[dict[str, Any]]:
        """Distributed Muon is one optimizer for dense layers and experts."""
        muon = self._muon()
        if self.target.layout is Layout.NON_DISTRIBUTED:
            return muon.links()
        return [muon._link([group for groups in muon._chain() for group in groups])]

    def _muon(self) -> OptimizerWriter:
        own = self._of(is_muon=True)
        return replace(
            own, optimizer=replace(own.optimizer, step=None), target=replace(own.target, layout=Layout.NON_DISTRIBUTED)
        )

    def _adam(self) -> OptimizerWriter:
        return replace(self._of(is_muon=False), links_before=len(self._muon_links()))

    def _of(self, is_muon: bool) -> OptimizerWriter:
        slots = (own for role, own in self.arrays.items() if role not in (Role.MODEL, Role.MASTER))
        matrices = {name for own in slots for name in own} - self.arrays.get(ADAM.roles[-1], {}).keys()
        states = {
            role: {n: a for n, a in own.items() if (n in matrices) == is_muon} for role, own in self.arrays.items()
        }
        arrays = {role: own for role, own in states.items() if own} | {Role.MODEL: self.arrays[Role.MODEL]}
        groups = [group for group in self.optimizer.groups if (ALGORITHM not in group) == is_muon]
        return OptimizerWriter(replace(self.optimizer, groups=groups), self.parameters, arrays, self.target)
