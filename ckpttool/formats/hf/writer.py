"""Writes a Hugging Face folder again, with other values under the same names. That needs no family."""

from __future__ import annotations

import os
import re
from dataclasses import replace

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.tensors import Role
from ckpttool.formats.hf.translator import ShardSettings, folder_plan
from ckpttool.formats.plan import Plan, Request
from ckpttool.mapping.architecture import HEAD
from ckpttool.mapping.hf_config import for_both_versions

# A model that brings its own code, or takes images, does not load without these.
_NEEDED = re.compile(r".+\.py|(generation|\w*processor)_config\.json")


def plan(source: Checkpoint, request: Request) -> Plan:
    request.accept_only("a Hugging Face folder", options=(), settings=ShardSettings)
    request.refuse("a Hugging Face folder that keeps its names", "like", "family")
    config = for_both_versions(request.config or source.state.model_config or {})
    if request.dtype:
        keys = ("dtype", "torch_dtype")
        config |= dict.fromkeys([key for key in keys if key in config] or keys, request.dtype.name)
    weights = source.role(Role.MODEL).values()
    is_tied = config.get("tie_word_embeddings", True)
    kept = [w for w in weights if not (is_tied and w.alias_of and w.name.endswith(HEAD))]
    beside = {os.path.basename(file.path): file for file in source.files}
    copied = {name: file for name, file in beside.items() if _NEEDED.fullmatch(name)} | dict(request.tokenizer_files)
    return folder_plan(kept, config, replace(request, tokenizer_files=copied), source.assumptions)
