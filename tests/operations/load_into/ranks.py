"""Runs every scenario on four gloo ranks, with one round of imports: `ranks.py SCRATCH` writes `<rank>.json` there."""

import json
import os
import random
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import ckpttool
import ckpttool.operations.load_into.command
from ckpttool.containers.seal import SEAL
from ckpttool.core.errors import StorageError
from ckpttool.engine.collective import fill
from ckpttool.engine.collective.team import GroupTeam
from ckpttool.storage.files import File
from tests import damage
from tests.corpus import case, hf_config
from tests.reference.dcp import harness

RANKS = 4
ROWS, COLUMNS, REPLICAS, GRID = (Shard(0), Shard(0)), (Shard(1), Shard(1)), (Replicate(),) * 2, (Shard(0), Shard(1))
LAYOUTS = {"rows": ROWS, "columns": COLUMNS, "replicas": REPLICAS, "hybrid": (Replicate(), Shard(0)), "grid": GRID}
SCALED = {16: 512, 28: 896, 37: 1024, 4: 128}
"""The sizes of a fixture's Llama, and those of one that is large enough for its reads to be counted."""
ROUND_STEPS = ("run", "_start_reads", "_serve")
RUNS = {"deepspeed": {"dp": 3, "zero_stage": 2}, "megatron": {"tp": 2, "dp": 2, "settings": {"global_batch_size": 12}}}


def true_weights(name, role="model/"):
    truth = load_file(case(name).folder / "truth.safetensors")
    return {key.removeprefix(role): tensor for key, tensor in sorted(truth.items()) if key.startswith(role)}


def in_small_blocks(block):
    return patch.multiple(fill, BLOCK=block, SLAB=3 * block, MESSAGES=2 * block)


@contextmanager
def counting():
    lengths, read_into = [], File.read_into
    with patch.object(File, "read_into", lambda f, at, into: (lengths.append(len(into)), read_into(f, at, into))):
        yield lengths


def outcome(state, path, **options):
    try:
        ckpttool.load_into(state, path, **options)
    except ckpttool.CkpttoolError as error:
        return f"{type(error).__name__}: {error}"
    return "loaded"


class Scenarios:
    def __init__(self, scratch):
        self.scratch, self.rank, self.mesh = scratch, dist.get_rank(), init_device_mesh("cpu", (2, 2))
        torch.manual_seed(0)
        self.large = {f"layers.{n}.weight": torch.randn(512, 1024) for n in range(4)}
        for name in ("rows", "grid"):
            dcp.save({"model": self.spread(self.large, LAYOUTS[name])}, checkpoint_id=scratch / name)

    def spread(self, tensors, placements):
        return {key: distribute_tensor(t, self.mesh, placements, src_data_rank=None) for key, t in tensors.items()}

    def blank(self, tensors, placements):
        return self.spread({key: torch.full_like(tensor, 7) for key, tensor in tensors.items()}, placements)

    def wrong(self, state, expected):
        own = {key: self.spread({key: expected[key]}, t.placements)[key].to_local() for key, t in state.items()}
        return harness.differences({key: tensor.to_local() for key, tensor in state.items()}, own)

    def changed_copy(self, name, change):
        if self.rank == 0:
            change(shutil.copytree(self.scratch / "rows", self.scratch / name))
        dist.barrier()
        return self.scratch / name

    def any_layout(self, saving=None):
        """Uneven and empty shards, transposed storage and casts, in blocks so small that each cut is met."""
        choose, saved, state, expected = random.Random(21), {}, {}, {}
        dtypes = [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.bool, torch.float8_e4m3fn]
        for key in map("t{}".format, range(40)):
            shape, dtype = [choose.randint(1, 13) for _ in range(choose.randint(1, 3))], choose.choice(dtypes)
            whole = (torch.randn(shape[::-1]) * 4).to(dtype).permute(*reversed(range(len(shape))))
            axes = [Replicate(), *map(Shard, range(len(shape)))]
            saved |= self.spread({key: whole}, choose.choices(axes, k=2)) if choose.random() < 0.7 else {key: whole}
            expected[key] = whole.to(choose.choice(dtypes[:2]) if dtype in dtypes[:2] else dtype)
            state |= self.blank({key: expected[key]}, choose.choices(axes, k=2))
        dcp.save({"model": saved}, **saving or {"checkpoint_id": self.scratch / "odd"})
        with in_small_blocks(128):
            ckpttool.load_into({"model": state}, self.scratch / "odd")
        return self.wrong(state, expected)

    def reads(self):
        found = {}
        for source, target in [*(("rows", name) for name in LAYOUTS), ("grid", "rows")]:
            state = self.blank(self.large, LAYOUTS[target])
            with counting() as lengths, in_small_blocks(128 << 10):
                report = ckpttool.load_into({"model": state}, self.scratch / source)
            told, wrong = report.bytes_by_rank[self.rank], self.wrong(state, self.large)
            in_runs = sum(length for length in lengths if length >= 64 << 10)
            found[f"{source} to {target}"] = {"read": sum(lengths), "in runs": in_runs, "told": told, "wrong": wrong}
        return found

    def rounds(self):
        """Returns the bytes of all buffers, and how many rounds' reads had been started at each swap."""
        found, run, start, serve = {"started": 0, "ahead": []}, *(getattr(fill._Rounds, n) for n in ROUND_STEPS)

        def running(own):
            found["memory"] = sum(b.nbytes for b in (*own._host, own._outgoing, own._incoming))
            run(own)

        def starting(own, number):
            found["started"] = number
            return start(own, number)

        def serving(own, number, slab):
            found["ahead"].append(found["started"] - number)
            serve(own, number, slab)

        spies = dict(zip(ROUND_STEPS, (running, starting, serving), strict=True))
        with in_small_blocks(64 << 10), patch.multiple(fill._Rounds, **spies):
            ckpttool.load_into({"model": self.blank(self.large, REPLICAS)}, self.scratch / "rows")
        return found

    def reads_of_other_formats(self):
        """One file for all ranks, and a save with a seal."""
        if self.rank == 0:
            ckpttool.convert(self.scratch / "rows", self.scratch / "flat.pt", "torch")
            ckpttool.reshard(self.scratch / "rows", self.scratch / "sealed", dp=3)
        dist.barrier()
        found = {}
        for name in ("flat.pt", "sealed"):
            state = self.blank(self.large, COLUMNS)
            with counting() as lengths, in_small_blocks(128 << 10):
                ckpttool.load_into({"model": state}, self.scratch / name)
            found[name] = {"read": sum(lengths), "wrong": self.wrong(state, self.large)}
        return found

    def reads_of_runs(self):
        """Flat partitions cut across tensors, and Megatron fuses and interleaves them. Neither framework seals."""
        shapes = {name: [SCALED[n] for n in t.shape] for name, t in true_weights("dcp/fsdp2-dp3").items()}
        roles = {role: {n: torch.rand(shape) for n, shape in shapes.items()} for role in ("model", *harness.MOMENTS)}

        def job(own):
            state = {n: {"step": torch.tensor(3.0), **{m: own[m][n] for m in harness.MOMENTS}} for n in shapes}
            group = {"params": list(shapes), "lr": 0.1, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
            return {"model": own["model"], "optimizer": {"state": state, "param_groups": [group]}, "step": 3}

        dcp.save(job(roles), checkpoint_id=self.scratch / "run")
        config, found = self.scratch / "config.json", {}
        sizes = {"hidden_size": 512, "intermediate_size": 896, "vocab_size": 1024, "head_dim": 64}
        sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2}
        for to, options in RUNS.items():
            if self.rank == 0:
                config.write_text(json.dumps(hf_config(case("dcp/fsdp2-dp3")) | sizes))
                ckpttool.convert(self.scratch / "run", self.scratch / to, to, config=config, **options)
                next((self.scratch / to).rglob(SEAL)).unlink()
            dist.barrier()
            state = {role: self.blank(own, (Replicate(), Shard(-1))) for role, own in roles.items()}
            with counting() as lengths:
                ckpttool.load_into(job(state), self.scratch / to, config=config)
            needed = sum(tensor.nbytes for own in roles.values() for tensor in own.values())
            wrong = [line for role, own in roles.items() for line in self.wrong(state[role], own)]
            found[to] = {"share": sum(lengths) / needed, "wrong": wrong}
        return found

    def reads_of_computed_values(self):
        """FP8 under its scales, and MXFP4, whose files have each expert transposed."""
        torch.manual_seed(1)
        codes, scales = torch.randn(1024, 2048).to(torch.float8_e4m3fn), torch.rand(8, 16)
        blocks, exponents = torch.randint(256, (2, 1024, 32, 16)).byte(), torch.randint(120, 130, (2, 1024, 32)).byte()
        table = torch.tensor([sign * n for sign in (1, -1) for n in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)])
        pairs = table[torch.stack([blocks & 15, blocks >> 4], -1).long()] * 2 ** (exponents - 127.0)[..., None, None]
        sources = {
            "fp8": (
                {"up.weight": codes, "up.weight_scale_inv": scales},
                codes.float() * scales.kron(torch.ones(128, 128)),
            ),
            "mxfp4": ({"up.weight_blocks": blocks, "up.weight_scales": exponents}, pairs.reshape(2, 1024, -1).mT),
        }
        found = {}
        for method, (tensors, values) in sources.items():
            if self.rank == 0:
                (self.scratch / method).mkdir()
                save_file(tensors, self.scratch / method / "model.safetensors")
                config = {"quantization_config": {"quant_method": method, "weight_block_size": [128, 128]}}
                (self.scratch / method / "config.json").write_text(json.dumps({"model_type": "own"} | config))
            dist.barrier()
            for name, layout in LAYOUTS.items():
                state = self.blank(expected := {"up.weight": values.bfloat16()}, layout)
                with counting() as lengths:
                    told = ckpttool.load_into(state, self.scratch / method).bytes_by_rank[self.rank]
                needed = sum(tensor.nbytes for tensor in tensors.values())
                shares = {"share": sum(lengths) / needed, "told": told / needed}
                found[f"{method} to {name}"] = shares | {"wrong": self.wrong(state, expected)}
        return found

    def ties(self):
        """DCP stores a tied head twice, and the job can only take them if they are the same to the last row."""
        torch.manual_seed(2)
        embedding, found = torch.randn(2048, 1024), {}
        for name, last in (("same", embedding[-2, 0]), ("other", 0)):
            (head := embedding.clone())[-2, 0] = last
            saved = self.spread({"embed.weight": embedding, "head.weight": head}, ROWS)
            dcp.save({"model": saved}, checkpoint_id=self.scratch / name)
            state = dict.fromkeys(saved, self.blank({"": embedding}, COLUMNS)[""])
            with counting() as lengths:
                said = outcome({"model": state}, self.scratch / name)
            wrong = self.wrong(state, dict.fromkeys(saved, embedding))
            found[name] = {"said": said, "copies": sum(lengths) / embedding.nbytes, "wrong": wrong}
        return found

    def meta(self):
        """Uneven and empty shards, and a plain tensor. `dcp.load` says what takes their places."""
        torch.manual_seed(3)
        tensors, states = {"a": torch.randn(7, 5), "b": torch.randn(1, 3), "c": torch.randn(7, 5)}, []
        dcp.save({"model": tensors | {"plain": torch.arange(3)}}, checkpoint_id=self.scratch / "meta")
        for load in (ckpttool.load_into, lambda state, path: dcp.load(state, checkpoint_id=path)):
            state = {key: torch.empty_like(own, device="meta") for key, own in self.blank(tensors, GRID).items()}
            load({"model": (state := state | {"plain": torch.arange(3, device="meta")})}, self.scratch / "meta")
            assert [state[key].placements for key in tensors] == [GRID] * 3
            states.append({key: own.to_local() if key in tensors else own for key, own in state.items()})
        return harness.differences(*states)

    def zero(self):
        source, masters = case("deepspeed/zero3_bf16_dp3"), true_weights("deepspeed/zero3_bf16_dp3", "master/")
        state = self.blank(masters, ROWS)
        with in_small_blocks(1024):
            ckpttool.load_into({"model": state}, source.checkpoint)
        return self.wrong(state, masters) if masters else ["no masters"]

    def damage(self):
        def flip(offset):
            return lambda folder: damage.flip((spot := damage.spots(folder, "model")[-1]).path, spot.offset + offset)

        changes = {
            "bit": flip(300_000),
            "header": flip(-500),
            "short": lambda folder: damage.rewrite(folder / "__2_0.distcp", b"PK\3\4"),
            "lost": lambda folder: (folder / "__1_0.distcp").unlink(),
        }
        found = {}
        for name, change in changes.items():
            state = {"model": self.blank(self.large, COLUMNS if name == "bit" else ROWS)}
            with in_small_blocks(128 << 10):  # so that several ranks read the one record
                found[name] = outcome(state, self.changed_copy(name, change))
        return found

    def trouble_on_one_rank(self):
        read_into, state = File.read_into, {"model": self.blank(self.large, COLUMNS)}

        def failing(error):
            def read(file, offset, buffer):
                if self.rank == 2 and len(buffer) > 100_000:
                    raise error
                read_into(file, offset, buffer)

            with patch.object(File, "read_into", read), in_small_blocks(128 << 10):
                try:
                    return outcome(state, self.scratch / "rows")
                except MemoryError:
                    return "its own"

        return {
            "disk": failing(StorageError("cannot read: Input/output error")),
            "memory": failing(MemoryError()),
            "path": outcome(state, self.scratch / ("nowhere" if self.rank == 1 else "rows")),
            "other save": outcome(state, self.scratch / ("grid" if self.rank == 1 else "rows")),
            "then": outcome(state, self.scratch / "rows"),
        }

    def disagreement(self):
        """The tie has the ranks compare together, unless a setting sends one of them another way."""
        tied = dict.fromkeys(["embed.weight", "head.weight"], self.large["layers.0.weight"])
        dcp.save({"model": tied}, checkpoint_id=self.scratch / "bare" / "save")
        if self.rank == 0:
            ckpttool.verify(shutil.copytree(self.scratch / "bare", self.scratch / "with seal") / "save", seal=True)
        dist.barrier()
        state, team = {"model": dict.fromkeys(tied, torch.zeros(512, 1024))}, GroupTeam()
        os.chdir(self.scratch / ("bare" if self.rank else "with seal"))  # as each node's own copy
        found = {"seal": outcome(state, "save")}
        for name, value in {"settings": {"lr": 1}, "allow_loss": "optimizer"}.items():
            found[name] = outcome(state, self.scratch / "bare" / "save", **({name: value} if self.rank == 1 else {}))
        try:
            with team.together(), team.on_failure(lambda error: None):
                if self.rank == 1:
                    team.exchange("of its own", None)
        except ckpttool.UsageError as error:
            found["way"] = f"UsageError: {error}"
        return found | {"then": outcome(state, self.scratch / "bare" / "save")}

    def pipeline(self):
        """Each rank has one layer, and nothing of the others."""
        key, path = f"layers.{self.rank}.weight", self.scratch / "rows"
        own = {key: torch.zeros(512, 1024)}
        with counting() as lengths:
            refused = outcome({"model": {"bias": torch.zeros(3)} if self.rank == 3 else own}, path)
        found = {"refused": refused, "read": sum(lengths), "touched": bool(own[key].any())}
        ckpttool.load_into({"model": own}, path)
        return found | {"equal": torch.equal(own[key], self.large[key])}

    def subgroup(self):
        group = dist.new_group([1, 3])
        state = {key: torch.zeros_like(tensor) for key, tensor in self.large.items()}
        said = outcome({"model": state}, self.scratch / "grid", process_group=group)
        return said if harness.differences(state, self.large) else "equal"


def main(scratch):
    scenarios = Scenarios(scratch)
    names = ["any_layout", "reads", "reads_of_other_formats", "reads_of_runs", "zero"]
    names += ["reads_of_computed_values", "ties", "rounds", "meta"]
    names += ["damage", "trouble_on_one_rank", "disagreement", "pipeline", "subgroup"]
    found = {name: getattr(scenarios, name)() for name in names}
    (scratch / f"{dist.get_rank()}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    harness.launch(RANKS, main, Path(sys.argv[1]))
