"""Layouts that are recognised and not read. They get their name, never "not a checkpoint" or a wrong answer."""

from __future__ import annotations

import re

from ckpttool.shards.errors import UnsupportedError
from ckpttool.storage.files import Folder

_BY_FILE = {
    r"model_world_size_\d+_rank_\d+\.pt": "per-rank FSDP files, as verl writes them",
    r"_CHECKPOINT_METADATA|manifest\.ocdbt": "an Orbax checkpoint",
    r"model_\d+\.pt metadata\.pkl": "a checkpoint of torchtitan's own checkpointer",
}


def refuse_unread(folder: Folder) -> None:
    steps = [inner for name, inner in folder.folders.items() if re.fullmatch(r"global_step_\d+", name)][:1]
    places = [folder, *steps]
    places += [place.folders["actor"] for place in places if "actor" in place.folders]
    for patterns, what in _BY_FILE.items():
        for place in places:
            if all(any(map(re.compile(pattern).fullmatch, place.files)) for pattern in patterns.split()):
                raise UnsupportedError(f"{folder.path} holds {what}, which ckpttool does not read")
