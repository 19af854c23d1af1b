"""Loads pairs of folders with transformers, or with diffusers, and prints how the two models differ.

same_model.py JOBS.json      # {label: [export, reference]}
"""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # importing diffusers may look for kernels on the Hub

import harness
import transformers


def loaded(kind: type, folder: str) -> tuple[harness.Tensors, list[str]]:
    """Also returns the tensors that loading had to make up."""
    model, report = kind.from_pretrained(folder, output_loading_info=True, ignore_mismatched_sizes=True)
    made_up = (*report["missing_keys"], *report["mismatched_keys"])
    return model.state_dict(), [f"{folder} lacks {name}" for name in made_up]


def class_of(folder: str) -> type:
    config = json.loads((Path(folder) / "config.json").read_text())
    if "_class_name" in config:
        import diffusers

        return getattr(diffusers, config["_class_name"])
    return getattr(transformers, config["architectures"][0])


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    for label, folders in json.loads(Path(sys.argv[1]).read_text()).items():
        (ours, lacking), (theirs, also) = (loaded(class_of(folders[0]), folder) for folder in folders)
        print(f"## {json.dumps([label, lacking + also + harness.differences(ours, theirs)])}")
