"""Counts reads of compressed and sealed sources on four gloo ranks: `in_order.py SCRATCH` writes `<rank>.json`."""

import json
import shutil
import sys
import zipfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import tensorstore
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint._extension import ZStandard

import ckpttool
from ckpttool.engine.fetch import sample_alone
from ckpttool.operations.load_into import comparing
from ckpttool.storage.files import File
from tests import damage
from tests.corpus import FIXTURES, case
from tests.operations.load_into.ranks import (
    COLUMNS,
    GRID,
    LAYOUTS,
    RANKS,
    REPLICAS,
    ROWS,
    Scenarios,
    counting,
    in_small_blocks,
    outcome,
)
from tests.reference.dcp import harness

SHARES = {"all": range(16), "most": range(14), "half": range(4, 11), "few": range(9, 11)}
"""The layers that a job takes."""


def compressing(folder):
    return {"storage_writer": dcp.FileSystemWriter(folder, _extensions=[ZStandard()])}


class InOrder(Scenarios):
    def once(self, make):
        if self.rank == 0:
            make()
        dist.barrier()

    def counted(self, path, expected, layout, **options):
        """Returns this rank's reads, as a share of the files and in bytes."""
        state, files = self.blank(expected, layout), [path] if path.is_file() else path.rglob("*")
        with counting() as lengths, in_small_blocks(128 << 10):
            ckpttool.load_into({"model": state}, path, **options)
        stored = sum(file.stat().st_size for file in files if file.is_file())
        return {"share": sum(lengths) / stored, "read": sum(lengths), "wrong": self.wrong(state, expected)}

    def any_compressed_layout(self):
        return self.any_layout(compressing(self.scratch / "odd"))

    def compressed(self):
        """Chunks of 3 MiB, of which the values go out before the zip's end is seen, and smaller ones."""
        torch.manual_seed(3)
        tensors = self.large | {f"wide.{n}.weight": torch.randn(3072, 1024) for n in range(2)}
        dcp.save({"model": self.spread(tensors, ROWS)}, **compressing(zstd := self.scratch / "zstd"))
        found = {f"zstd to {name}": self.counted(zstd, tensors, layout) for name, layout in LAYOUTS.items()}
        self.once(lambda: ckpttool.verify(shutil.copytree(zstd, self.scratch / "sealed zstd"), seal=True))
        found["sealed zstd"] = self.counted(self.scratch / "sealed zstd", tensors, GRID)

        turned = {f"{n}.weight": torch.randn(1024, 768).t() for n in range(4)}
        dcp.save({"model": turned}, **compressing(self.scratch / "turned"))
        found["transposed"] = self.counted(self.scratch / "turned", turned, COLUMNS)

        def deflate():
            torch.save({"model": self.large}, self.scratch / "plain.pt")
            with zipfile.ZipFile(self.scratch / "plain.pt") as plain, zipfile.ZipFile(deflated, "w") as out:
                for name in plain.namelist():
                    out.writestr(name, plain.read(name), zipfile.ZIP_DEFLATED, 1)

        deflated = self.scratch / "deflated.pt"
        self.once(deflate)
        return found | {"deflated": self.counted(deflated, self.large, REPLICAS)} | self._orbax()

    def _orbax(self):
        """The fixture with a larger kernel, whose chunks reach beyond its edges."""
        torch.manual_seed(4)
        folder, name, values = self.scratch / "orbax", "params.layers.0.kernel", torch.randn(2000, 1000)

        def write():
            shutil.copytree(case("further/orbax/plain-files").checkpoint, folder)
            shutil.rmtree(folder / name)
            metadata = {"compressor": {"id": "zstd"}, "chunks": [512, 256]}
            spec = {"driver": "zarr", "kvstore": f"file://{folder}/{name}/", "metadata": metadata}
            tensorstore.open(spec, create=True, dtype="float32", shape=values.shape).result()[...] = values.numpy()

        self.once(write)
        return {
            f"Orbax to {way}": self.counted(folder, {name: values}, LAYOUTS[way], allow_unexpected="*")
            for way in ("rows", "replicas")
        }

    def compressed_tie(self):
        """The optimizer does not know the head, so the reader asks whether that is the embedding."""
        torch.manual_seed(5)
        names, sampled = ["model.embed_tokens.weight", "lm_head.weight"], []
        values = dict.fromkeys(names, torch.randn(512, 256)) | {m: torch.rand(512, 256) for m in harness.MOMENTS}

        def job(own):
            state = {names[0]: {"step": torch.tensor(3.0), **{m: own[m] for m in harness.MOMENTS}}}
            group = {"params": names[:1], "lr": 0.1, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
            return {
                "model": {name: own[name] for name in names},
                "optimizer": {"state": state, "param_groups": [group]},
            }

        def sampling(array, count):
            sampled.append(array.size)
            return sample_alone(array, count)

        dcp.save(job(self.spread(values, ROWS)), **compressing(self.scratch / "tied"))
        with patch.object(comparing, "sample_alone", sampling):
            ckpttool.load_into(job(state := self.blank(values, COLUMNS)), self.scratch / "tied")
        return {"sampled": len(sampled), "wrong": self.wrong(state, values)}

    def torchao(self):
        """Each moment has 4,096 codes, and nothing else is read in runs of that length."""
        truth = load_file(FIXTURES / "opaque/torchao-truth.safetensors")
        expected = {moment: truth[f"8bit/{moment}"] for moment in harness.MOMENTS}
        state, folder = self.blank(expected, REPLICAS), FIXTURES / "opaque/torchao-8bit-dcp"
        with counting() as lengths:
            ckpttool.load_into({"optimizer": {"state": {"0.weight": state}}}, folder, allow_unexpected="*")
        return {"codes": lengths.count(4096), "wrong": self.wrong(state, expected)}

    def sealed(self):
        """Rows of 4,000 bytes, and a header of any length, so that the seal's blocks end inside rows."""
        torch.manual_seed(6)
        tensors, found = {f"layers.{n:02}.weight": torch.randn(256, 1000) for n in range(16)}, {}
        path = self.scratch / "sealed" / "model.safetensors"
        self.once(lambda: (path.parent.mkdir(), save_file(tensors, path), ckpttool.verify(path, seal=True)))
        for name, layers in SHARES.items():
            taken = {key: own for n, (key, own) in enumerate(tensors.items()) if n in layers}
            for way in ("rows", "columns", "replicas"):
                with ranges_read(path) as ranges:
                    own = self.counted(path, taken, LAYOUTS[way], allow_unexpected="*")
                found[f"{name} to {way}"] = own | {"ranges": ranges}

        few = {"model": self.blank({key: tensors[key] for key in list(tensors)[9:11]}, COLUMNS)}
        starts = [spot.offset for spot in damage.spots(path, "model")]
        places = {"taken": starts[10] + 500_001, "left": starts[5], "first": starts[9]}
        places["name"] = path.read_bytes().index(b"09.weight") + 3
        dist.barrier()
        for name, at in places.items():
            self.once(lambda: damage.flip(path, at))  # noqa: B023
            with in_small_blocks(128 << 10):
                found[name] = outcome(few, path, allow_unexpected="*")
            self.once(lambda: damage.flip(path, at))  # noqa: B023
        return found

    def damaged_streams(self):
        found, state = {}, {"model": self.blank({"wide.0.weight": torch.zeros(3072, 1024)}, COLUMNS)}
        for source in ("zstd", "sealed zstd"):
            index = dcp.FileSystemReader(self.scratch / source).read_metadata()
            item = next(own for key, own in index.storage_data.items() if key.fqn == "model.wide.0.weight")
            dist.barrier()
            self.once(lambda: damage.flip(self.scratch / source / item.relative_path, item.offset + 1_000_000))  # noqa: B023
            found[source] = outcome(state, self.scratch / source, allow_unexpected="*")
        return found


@contextmanager
def ranges_read(path):
    ranges, read_into = [], File.read_into

    def noting(file, at, into):
        ranges.extend([(at, at + len(into))] * (file.path == str(path)))
        read_into(file, at, into)

    with patch.object(File, "read_into", noting):
        yield ranges


def main(scratch):
    scenarios = InOrder(scratch)
    names = ["any_compressed_layout", "compressed", "compressed_tie", "torchao", "sealed", "damaged_streams"]
    (scratch / f"{dist.get_rank()}.json").write_text(json.dumps({name: getattr(scenarios, name)() for name in names}))


if __name__ == "__main__":
    harness.launch(RANKS, main, Path(sys.argv[1]))
