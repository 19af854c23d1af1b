"""Says whether a job loads a save at another topology by itself, so that no reshard is needed.

A wrong yes stops the job or scrambles its state, and a wrong no only costs a copy. So whatever is not known is a no.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ckpttool.core.state import Part
from ckpttool.discovery.saves.save import Save
from ckpttool.formats.plan import Outcome, Request
from ckpttool.formats.registry import format_of

_DEGREES = ("tp", "pp", "dp", "ep", "vpp", "zero_stage")


def loads_as_it_is(save: Save, request: Request, planned: Callable[[], Mapping[Part, Outcome]]) -> bool:
    """Tells whether no reshard is needed. `planned` gives a dry run's outcomes, and raises for an impossible job."""
    asks_for_more = request.settings or request.like or request.pp_layout or not save.is_whole
    read = (component.checkpoint for component in save.components if component.checkpoint)
    if asks_for_more or not all(format_of(checkpoint).loads_as_saved(checkpoint) for checkpoint in read):
        return False
    checkpoint = save.main.checkpoint
    format = format_of(checkpoint)
    if all(getattr(request, name) in (None, format.saved_degree(checkpoint, name)) for name in _DEGREES):
        return True
    return len(save.components) == 1 and not checkpoint.opaque and format.loads_at(checkpoint, request, planned())
