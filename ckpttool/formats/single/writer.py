"""Exports every tensor to one file, under `<role>/<name>`."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from typing import Any

from ckpttool.containers.safetensors import safetensors_segments
from ckpttool.containers.torch.write import torch_segments
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.output_files import OutputFile
from ckpttool.core.state import Part
from ckpttool.formats.base import Origin
from ckpttool.formats.common import trainer_files
from ckpttool.formats.common.json_state import to_json
from ckpttool.formats.common.own_names import under_target_names
from ckpttool.formats.plan import Fate, Outcome, Plan, Request
from ckpttool.formats.single import HDF5, NOTES, SAFETENSORS
from ckpttool.formats.single.notes import notes_of
from ckpttool.mapping.architecture import Model
from ckpttool.mapping.translate import renamed
from ckpttool.mapping.wrappers import unwrapped
from ckpttool.training.settings import Settings

_LONGEST_STATE = 32 << 20
"""safetensors refuses a header of 100 MB. The generators of one rank take about 17 kB."""


def plan(source: Checkpoint, origin: Origin, request: Request) -> Plan:
    request.accept_only(f"a {request.to} file", options=(), settings=Settings)
    request.refuse(f"a {request.to} file", "like", "family")
    if request.config is not None:
        if origin.names.has_own_settings:  # a Hugging Face config cannot replace them
            request.refuse(f"a {request.to} file of a run that records its own model", "config")
        source = replace(source, state=replace(source.state, model_config=request.config))
    if request.plain:
        return _plain(source, origin, request)
    carried, left_out = _trainers_state(source)
    arrays, notes = {key: tensor.array for key, tensor in source.tensors.items()}, notes_of(source, carried)
    if request.to == SAFETENSORS:
        segments = safetensors_segments(arrays, {"format": "pt", NOTES: notes})
    elif request.to == HDF5:
        from ckpttool.formats.single.hdf5_write import hdf5_segments

        segments = hdf5_segments(arrays, notes)
    else:
        segments = torch_segments(arrays, {NOTES: notes.encode()}, keep_marks=False)
    return Plan([OutputFile.of("", segments)], outcomes=left_out, assumptions=source.assumptions)


def _plain(source: Checkpoint, origin: Origin, request: Request) -> Plan:
    """Has what `load_state_dict` takes: no wrappers' names, and a model folder's weights as transformers holds them."""
    if request.to == HDF5:
        raise UsageError("--plain applies to one file, with --to safetensors or torch")
    model = renamed(Model(source.tensors, {}), unwrapped)
    if origin.names.is_model_folder and source.state.model_config:
        model = under_target_names(origin.names.model_of(source, request), request)
    arrays = {name: weight.array for name, weight in model.weights.items()}
    is_torch = request.to != SAFETENSORS
    segments = torch_segments(arrays, keep_marks=False) if is_torch else safetensors_segments(arrays, {"format": "pt"})
    lost = dict.fromkeys(source.parts - {Part.WEIGHTS}, Outcome(Fate.DROPPED))
    return Plan([OutputFile.of("", segments)], outcomes=lost, assumptions=(*source.assumptions, *model.assumptions))


def _trainers_state(source: Checkpoint) -> tuple[dict[str, Any], dict[Part, Outcome]]:
    """Returns a Trainer's scheduler and generators as JSON, and the parts that are left out.

    Those of other frameworks mean nothing without the job's own settings.
    """
    carried, left_out = {}, dict.fromkeys(source.parts & {Part.SCHEDULER, Part.RNG, Part.DATA}, Outcome(Fate.DROPPED))
    if source.names_from or trainer_files.is_trainers({os.path.basename(file.path) for file in source.files}):
        for part in (part for part in (Part.SCHEDULER, Part.RNG) if getattr(source.state, part.value) is not None):
            try:
                spelt = to_json(getattr(source.state, part.value))
                if len(json.dumps(spelt)) > _LONGEST_STATE:
                    raise UnsupportedError("it is too large for the file's header")
                carried[part.value] = spelt
                del left_out[part]
            except UnsupportedError as error:
                left_out[part] = Outcome(Fate.DROPPED, str(error))
    return carried, left_out
