"""Writes the adapter of any checkpoint as the folder that peft loads."""

from __future__ import annotations

import json

from ckpttool.containers.safetensors import safetensors_segments
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.output_files import OutputFile
from ckpttool.core.state import Part
from ckpttool.formats.base import Place
from ckpttool.formats.common.lora import CONFIG, ENTRY_FILES
from ckpttool.formats.common.lora.extract import LoraSettings, lora_in
from ckpttool.formats.plan import Fate, Outcome, Plan, Request
from ckpttool.mapping.lora import PREFIX


def plan(source: Checkpoint, place: Place, request: Request) -> Plan:
    request.accept_only("a PEFT adapter", options=(), settings=LoraSettings)
    request.refuse("a PEFT adapter", "like", "family")
    lora = lora_in(source, place, request)
    arrays = {PREFIX + name: array for name, array in lora.arrays.items()}
    files = [
        OutputFile.of(ENTRY_FILES[0], safetensors_segments(arrays, {"format": "pt"})),
        *(OutputFile.copy(name, file) for name, file in request.tokenizer_files.items()),
        # Not sorted: the first of the patterns that matches a module wins.
        OutputFile.text(CONFIG, json.dumps(lora.config, indent=2) + "\n", commits=True),
    ]
    outcomes = {Part.STEP: Outcome(Fate.DROPPED)}
    if lora.frozen:
        outcomes[Part.WEIGHTS] = Outcome(Fate.REMAPPED, f"the adapter, without {len(lora.frozen)} frozen weights")
    return Plan(files, outcomes=outcomes, assumptions=lora.assumptions)
