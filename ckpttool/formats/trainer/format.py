"""Makes the output of a back end a folder that a Trainer resumes from."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.formats.base import Format, Origin
from ckpttool.formats.common.trainer_files import STATE
from ckpttool.formats.trainer import NAME, TITLE

if TYPE_CHECKING:
    from ckpttool.formats.plan import Plan, Request


class TrainerBackEnd(Format):
    """A format in which a Trainer can keep its tensors. If a Trainer is to resume, its own files go around them."""

    def lay_out(self, source: Checkpoint, origin: Origin, request: Request) -> Plan:
        from ckpttool.formats.trainer import folder

        is_for_trainer, request = folder.for_trainer(source, request)
        if not is_for_trainer:
            return super().lay_out(source, origin, request)
        self.admit(source, origin, request)
        return folder.lay_out(source, origin, self.title, request)


class Trainer(TrainerBackEnd):
    """The back end of a single process, and so of DDP."""

    name, title = NAME, TITLE
    markers = (STATE,)

    def keeps_codes(self, library: str, request: Request, is_reshard: bool) -> bool:
        return True

    def after_reshard(self, source: Checkpoint, plan: Plan) -> Plan:
        from ckpttool.formats.trainer.folder import after_reshard

        return after_reshard(source, plan)
