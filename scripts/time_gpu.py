"""Time a device against the CPU and the usual loaders, and check every result: `time_gpu.py WORK DEVICE SECONDS`.

A first round on the smallest inputs tells how large those of a second may be, so that it ends within SECONDS.

The calls are timed inside one process, since a job has paid for torch and its context by then. The files are in the
page cache, so "storage" is the rate at which all workers can read them from there.
"""

from __future__ import annotations

import json
import os
import shutil
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import synthetic
import torch
import torch.distributed.checkpoint as dcp
import xxhash
from safetensors.torch import load_file, save_file
from time_kernels import kernels
from timing import files_of, heading, row, size_of

import ckpttool
from ckpttool.engine.cuda.slab import SLAB
from ckpttool.engine.devices import back_end
from ckpttool.engine.workers import Workers

REPEAT, RANK, BLOCK, SIDE = 2, 16, 128, 4096
MOST_UNITS, UNIT_BYTES = 32, 600e6
"""A unit is one layer of a ZeRO run and one matrix of each other input. With the outputs it takes so much room."""


def fastest(
    call: Callable[[], Any], device: torch.device, before: Callable[[], object] = lambda: None
) -> tuple[float, Any]:
    times = []
    for _ in range(REPEAT):
        before()
        settle(device)
        started = time.perf_counter()
        result = call()
        settle(device)
        times.append(time.perf_counter() - started)
    return min(times), result


def settle(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def link_rate(device: torch.device) -> float:
    pinned = torch.zeros(SLAB, dtype=torch.uint8, pin_memory=device.type == "cuda")
    target, count = torch.empty_like(pinned, device=device), 16
    return count * SLAB / fastest(lambda: [target.copy_(pinned, non_blocking=True) for _ in range(count)], device)[0]


def storage_rate(folder: str, device: torch.device) -> float:
    def read(path: Path, start: int) -> None:
        window = bytearray(1 << 20)
        with path.open("rb", buffering=0) as file:
            for at in range(start, min(start + SLAB, path.stat().st_size), len(window)):
                os.preadv(file.fileno(), [window], at)

    units = [(path, start) for path in files_of(folder) for start in range(0, path.stat().st_size, SLAB)]
    with ThreadPoolExecutor(Workers.within().count) as pool:
        return size_of(folder) / fastest(lambda: list(pool.map(read, *zip(*units, strict=True))), device)[0]


def save_model(folder: str, tensors: dict[str, torch.Tensor], **config: object) -> None:
    os.mkdir(folder)
    Path(folder, "config.json").write_text(json.dumps({"model_type": "own"} | config))
    save_file(tensors, f"{folder}/model.safetensors")


def make_inputs(count: int, side: int = SIDE) -> dict[str, torch.Tensor]:
    """Returns the weights that `a` and `dcp` hold."""
    synthetic.main("zero", replace(synthetic.NAMED["small"], layers=count))
    noise, names = torch.randn(side, side) / 50, [f"w{number}.weight" for number in range(count)]
    weights = {name: noise.roll(number, 0).bfloat16() for number, name in enumerate(names)}
    save_model("a", weights)
    save_model("b", {name: weight * 1.01 for name, weight in weights.items()})
    scales = {f"{name}_scale_inv": torch.ones(side // BLOCK, side // BLOCK) for name in names}
    codes = {name: torch.zeros(side, side, dtype=torch.uint8).view(torch.float8_e4m3fn) for name in names}
    save_model("fp8", codes | scales, quantization_config={"quant_method": "fp8", "weight_block_size": [BLOCK] * 2})
    os.mkdir("lora")
    Path("lora/adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": 24}))
    shapes = {"A": (RANK, side), "B": (side, RANK)}
    factors = {
        f"base_model.model.w{n}.lora_{f}.weight": torch.randn(shapes[f]) / 50 for n in range(count) for f in shapes
    }
    save_file(factors, "lora/adapter_model.safetensors")
    dcp.save({"model": weights}, checkpoint_id="dcp")
    return weights


def written() -> dict[str, str]:
    def digest(path: Path) -> str:
        hasher = xxhash.xxh3_128()
        with path.open("rb") as file:
            while data := file.read(SLAB):
                hasher.update(data)
        return hasher.hexdigest()

    return {str(path): digest(path) for path in files_of("out")}


def passes(name: str, device: torch.device, limit: float) -> Iterator[str]:
    convert = partial(ckpttool.convert, destination="out", to="hf")
    commands: dict[str, tuple[str, Callable[..., Any]]] = {
        "verify": ("zero", partial(ckpttool.verify, "zero")),
        "inspect --stats": ("a", partial(ckpttool.inspect, "a", stats=True)),
        "diff --rtol": ("a b", partial(ckpttool.diff, "a", "b", rtol=0.1)),
        "convert --dtype": ("a", partial(convert, "a", dtype="fp16")),
        "average": ("a b", partial(ckpttool.average, ["a", "b"], "out", "hf")),
        "convert --merge-lora": ("a", partial(convert, "lora", merge_lora=True, base="a")),
        "convert --quantise-like": ("a", partial(convert, "a", quantise_like="fp8")),
    }
    yield heading("Command", "cpu", name, "Ratio", "Share of the slower of storage and link")
    for label, (inputs, call) in commands.items():
        times, results = [], []
        for each in ("cpu", name):
            seconds, report = fastest(partial(call, device=each), device, partial(shutil.rmtree, "out", True))
            times.append(seconds)
            results.append(written() or report)
        if results[0] != results[1]:
            sys.exit(f"{label} gives another result on {name} than on the CPU")
        share = sum(map(size_of, inputs.split())) / times[1] / limit
        yield row(f"`{label}`", *(f"{own:.2f} s" for own in times), f"{times[1] / times[0]:.2f}", f"{share:.0%}")


def loads(weights: dict[str, torch.Tensor], device: torch.device, limit: float) -> Iterator[str]:
    held = {name: torch.empty_like(weight, device=device) for name, weight in weights.items()}

    def in_place(load: Callable[[Any], object]) -> dict[str, torch.Tensor]:
        load({"model": held})
        return held

    def shards(path: str) -> dict[str, torch.Tensor]:
        found = ckpttool.load_shards(path, 0, device=device)
        return {key.removeprefix("model/"): shard.tensor for key, shard in found.items()}

    calls = {
        "`load_into`, DCP": partial(in_place, lambda state: ckpttool.load_into(state, "dcp")),
        "`load_shards`, DCP": partial(shards, "dcp"),
        "`dcp.load`": partial(in_place, partial(dcp.load, checkpoint_id="dcp")),
        "`load_shards`, safetensors": partial(shards, "a"),
        "safetensors' `load_file`": partial(load_file, "a/model.safetensors", str(device)),
    }
    yield heading(f"Onto {device}", "Time", "GB/s", "Share of the slower of storage and link")
    for label, call in calls.items():
        seconds, found = fastest(call, device, lambda: [tensor.zero_() for tensor in held.values()])
        if not all(torch.equal(found[name].cpu(), weight) for name, weight in weights.items()):
            sys.exit(f"{label} has loaded other values than were saved")
        rate = size_of("a") / seconds
        yield row(label, f"{seconds:.2f} s", f"{rate / 1e9:.1f}", f"{rate / limit:.0%}")


def one_round(folder: Path, name: str, device: torch.device, units: int) -> str:
    folder.mkdir()
    os.chdir(folder)
    weights = make_inputs(units)
    link, storage = link_rate(device), storage_rate("zero", device)
    said = [
        f"The ZeRO run has {size_of('zero') / 1e9:.2f} GB, and each model {size_of('a') / 1e9:.2f} GB.",
        f"Link {link / 1e9:.1f} GB/s, storage {storage / 1e9:.1f} GB/s. The aim is 80% of the slower.",
    ]
    limit = min(link, storage)
    return "\n\n".join(map("\n".join, (said, passes(name, device, limit), loads(weights, device, limit))))


class OutOfTime(BaseException):
    """No handler of errors may take it for one."""


def give_up(*_: object) -> None:
    raise OutOfTime


def main(work: str, name: str, seconds: str) -> None:
    warnings.filterwarnings("ignore", "torch.distributed is")
    deadline, slabs = time.monotonic() + float(seconds), back_end(name)().slabs
    device, root = slabs.device, Path(work).resolve()
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else "No GPU", "with torch", torch.__version__)
    print("", *kernels(slabs), "", sep="\n", flush=True)
    started = time.monotonic()
    report = one_round(root / "first", name, device, 1)
    each, left = time.monotonic() - started, deadline - time.monotonic()
    units = int(min(MOST_UNITS, 0.8 * left / each, shutil.disk_usage(root).free / 2 / UNIT_BYTES))
    if units > 1:
        signal.signal(signal.SIGALRM, give_up)
        signal.setitimer(signal.ITIMER_REAL, left)
        try:
            report = one_round(root / "second", name, device, units)
            signal.alarm(0)
        except OutOfTime:
            print("The larger round ran out of time, so this is the smallest.")
    print(report)


if __name__ == "__main__":
    main(*sys.argv[1:])
