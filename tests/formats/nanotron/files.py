"""Look at and edit nanotron's files with torch and the safetensors library, not with our reader."""

import json
import re

import torch
import yaml
from safetensors import safe_open

from tests.corpus import raw_tensors

EMBEDDING = "model.token_position_embeddings.pp_block.token_embedding.weight"


def described(step_folder, values=True):
    """{relative path: content}. The order of keys counts inside torch files. Without `values`, tensors are shapes."""
    files = (path for path in step_folder.rglob("*") if path.is_file() and "ckpttool" not in path.name)
    return {str(path.relative_to(step_folder)): _content(path, values) for path in files}


def _content(path, values):
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            header = {key: re.sub(r"np\.int64\((\d+)\)", r"\1", text) for key, text in (file.metadata() or {}).items()}
        return header, {key: tensor if values else tensor[:2] for key, tensor in raw_tensors(path).items()}
    if path.parent.name == "random":
        return None
    if path.suffix == ".pt":
        return _ordered(torch.load(path, weights_only=True), values)
    return yaml.safe_load(path.read_text()) if path.suffix == ".yaml" else json.loads(path.read_text())


def _ordered(value, values):
    if isinstance(value, torch.Tensor):
        content = value.detach().double().tolist() if values or not value.dim() else None
        return str(value.dtype), tuple(value.shape), value.requires_grad, content
    if isinstance(value, dict):
        return [(key, _ordered(part, values)) for key, part in value.items()]
    return [_ordered(part, values) for part in value] if isinstance(value, list) else value


def edit(path, change):
    """`change` alters a torch, JSON or YAML file's content in place. A torch file gets valid checksums."""
    if path.suffix == ".pt":
        change(content := torch.load(path, weights_only=True))
        torch.save(content, path)
    elif path.suffix == ".yaml":
        change(content := yaml.safe_load(path.read_text()))
        path.write_text(yaml.safe_dump(content))
    else:
        change(content := json.loads(path.read_text()))
        path.write_text(json.dumps(content))
