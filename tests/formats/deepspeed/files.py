"""Look into DeepSpeed's files, and change them as another job or release would have written them."""

from ckpttool.containers.pickle.plain import plain
from ckpttool.containers.torch.read import read_torch
from ckpttool.containers.torch.write import torch_file
from ckpttool.engine.fetch import fetch
from ckpttool.storage.files import entry_at
from tests.containers.torch.test_torch_files import write
from tests.corpus import case


def saved(name):
    return case(f"deepspeed/{name}")


def one(root, pattern):
    (path,) = root.rglob(pattern)
    return path


def load(path):
    return read_torch(entry_at(str(path))).value


def edit(root, pattern, change):
    """Save each matching file again, with valid checksums, after `change` has altered its content in place."""
    paths = sorted(root.rglob(pattern))
    assert paths
    for path in paths:
        change(content := load(path))
        write(path.with_suffix(".new"), torch_file("", content)).replace(path)


def config_as_path(root):
    """What a job saves when it is given the name of its configuration file."""
    edit(root, "*_states.pt", lambda content: "ds_config" in content and content.update(ds_config="/job/ds.json"))


def contents(root):
    """Every file of the step as plain data, with each tensor's dtype, shape and bytes."""
    return {
        path.name: plain(load(path), lambda array: [array.dtype.name, array.shape, fetch(array).tobytes()])
        for path in root.rglob("*_states.pt")
    }
