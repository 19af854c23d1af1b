"""Export every tensor to one file, under `<role>/<name>`."""

from __future__ import annotations

from dataclasses import replace

from ckpttool.containers.safetensors import safetensors_segments
from ckpttool.containers.torch.write import torch_segments
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.output_files import OutputFile
from ckpttool.core.state import Part
from ckpttool.formats.base import Place
from ckpttool.formats.plan import Fate, Outcome, Plan, Request
from ckpttool.formats.single import HDF5, NOTES, SAFETENSORS
from ckpttool.formats.single.notes import notes_of

_WITH_OWN_SETTINGS = ("megatron", "nanotron")
"""Formats whose names are understood through their own settings, which a Hugging Face config cannot replace."""


def plan(source: Checkpoint, place: Place, request: Request) -> Plan:
    request.accept_only(f"a {request.to} file", options=())
    request.refuse(f"a {request.to} file", "like", "family")
    if request.config is not None:
        if (source.names_from or source.format) in _WITH_OWN_SETTINGS:
            request.refuse(f"a {request.to} file of a run that records its own model", "config")
        source = replace(source, state=replace(source.state, model_config=request.config))
    arrays, notes = {key: tensor.array for key, tensor in source.tensors.items()}, notes_of(source)
    if request.to == SAFETENSORS.name:
        segments = safetensors_segments(arrays, {"format": "pt", NOTES: notes})
    elif request.to == HDF5.name:
        from ckpttool.formats.single.hdf5_write import hdf5_segments

        segments = hdf5_segments(arrays, notes)
    else:
        segments = torch_segments(arrays, {NOTES: notes.encode()}, keep_marks=False)
    left_out = source.parts & {Part.SCHEDULER, Part.RNG, Part.DATA}
    return Plan(
        [OutputFile.of("", segments)],
        outcomes=dict.fromkeys(left_out, Outcome(Fate.DROPPED)),
        assumptions=source.assumptions,
    )
