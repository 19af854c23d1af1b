"""A whole format, as another package would add it: one raw file for each tensor, and an index."""

import json
import re

from ckpttool.containers.text import read_json
from ckpttool.core.arrays.dtypes import dtype_named
from ckpttool.core.arrays.lazy import Stored
from ckpttool.core.arrays.records import Record
from ckpttool.core.checkpoint import Checkpoint, by_key
from ckpttool.core.output_files import OutputFile
from ckpttool.core.state import ParameterState, Topology, TrainingState
from ckpttool.core.tensors import Tensor
from ckpttool.formats.base import Format
from ckpttool.formats.plan import Plan
from ckpttool.training.settings import Settings

INDEX = "toy.json"


class Toy(Format):
    name, title = "toy", "Toy"
    own_files = re.compile(r"\d+\.raw")

    def recognises(self, folder):
        return INDEX in folder.files

    def read(self, place, options):
        index = read_json(place.folder.require(INDEX))
        files, tensors = [place.folder.require(INDEX)], []
        for number, (role, name, dtype, shape) in enumerate(index["tensors"]):
            files.append(file := place.folder.require(f"{number}.raw"))
            tensors.append(Tensor(role, name, Stored(dtype_named(dtype), shape, Record(file, 0, file.size))))
        parameters = {
            name: ParameterState(step, {**settings, "betas": tuple(settings["betas"])})
            for name, (step, settings) in index["parameters"].items()
        }
        return Checkpoint(self.name, by_key(tensors), TrainingState(index["step"], parameters), Topology(), files)

    def from_neutral(self, model, counters, request):
        request.accept_only("a toy", (), Settings)
        index = {
            "step": counters.step,
            "tensors": [[t.role, t.name, t.dtype.name, t.shape] for t in model.tensors.values()],
            "parameters": {name: [state.step, dict(state.settings)] for name, state in model.parameters.items()},
        }
        files = [OutputFile.of(f"{number}.raw", [t.array]) for number, t in enumerate(model.tensors.values())]
        return Plan([*files, OutputFile.text(INDEX, json.dumps(index), commits=True)])
