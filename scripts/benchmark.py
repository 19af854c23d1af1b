"""Time whole processes in pairs, in one run, and print Markdown tables.

    scripts/benchmark [--work DIR] [--repeat N] [pairs] [cold] [extras] [growth] [scale] [deepseek] [load]
        [reads] [tensors] [limits] [gil] [ranks] [store]

Inputs are kept in DIR for the next run. `growth` needs 45 GB free for a while, `scale` 10 GiB of memory, and `load` 20.
"""

from __future__ import annotations

import argparse
import json
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from limits import generated, gil, limits, ranks, store
from many_tensors import tensors
from timing import (
    ORACLES,
    OURS,
    ROOT,
    best,
    cat,
    copy,
    evict,
    files_of,
    heading,
    paired,
    row,
    run,
    script,
    size_of,
    warm,
)

SHAPE = "--no-truth --steps 1 --vocab 32001 --hidden 1024 --layers 8 --heads 16 --kv-heads 4"
SAVES = {
    "zero2": ("deepspeed", "deepspeed", "--intermediate 2816 --head-dim 64 --dp 4 --dtype fp16"),
    "dcp": ("torch", "dcp", "--intermediate 2816 --dp 2 --tp 2"),
    "megatron": ("megatron-0.21", "megatron", "--ffn 2816 --head-dim 64 --tp 2 --pp 1"),
}


def saved(name: str) -> str:
    launcher, folder, options = SAVES[name]
    if not Path(name, "checkpoint").exists():
        saver = shlex.quote(str(ROOT / "tests/reference" / folder / "save.py"))
        run(f"rm -rf {name}; {shlex.quote(str(ORACLES / launcher))} {saver} {name} {SHAPE} {options}")
    return f"{name}/checkpoint"


def saved_wide() -> str:
    """Three matrices as wide as a 70B model's, which TP cuts by columns."""
    if not Path("wide/.metadata").exists():
        shapes = {"0.self_attn.o_proj": 8192, "1.self_attn.o_proj": 8192, "0.mlp.down_proj": 28672}
        weights = f"{{f'model.layers.{{name}}.weight': torch.randn(8192, n) for name, n in {shapes}.items()}}"
        save = f"import torch.distributed.checkpoint as d, torch; d.save({{'model': {weights}}}, checkpoint_id='wide')"
        run(f"rm -rf wide; {shlex.quote(str(ORACLES / 'torch'))} -c {shlex.quote(save)}")
    return "wide"


def _shown(command: str) -> str:
    return f"`{' '.join(word for word in command.split() if word not in ('{}', '{0}', 'out'))}`"


def _compared(
    rows: list[tuple[str, str, str, tuple[str, str], str]], repeat: int, prepare: Callable[[str], None]
) -> Iterator[str]:
    yield heading("Ours", "Input", "Time", "Peak", "Read / input", "Against", "Its time", "Its peak", "Ratio", "Target")
    for arguments, label, source, (name, other), target in rows:
        command, *options = arguments.split()
        out = "out" if command in ("reshard", "convert") else ""
        ours, theirs = best([f"{OURS} {command} {source} {out} {' '.join(options)}", other], source, repeat, prepare)
        read, ratio = f"{ours.bytes_read / size_of(source):.2f}", f"{ours.seconds / theirs.seconds:.2f}"
        yield row(f"`{arguments}`", label, ours.time, ours.peak, read, name, theirs.time, theirs.peak, ratio, target)


def pairs(repeat: int) -> Iterator[str]:
    zero, dcp, megatron = saved("zero2"), saved("dcp"), saved("megatron")
    deepspeed, torch = (shlex.quote(str(ORACLES / name)) for name in ("deepspeed", "torch"))
    universal = f"{deepspeed} -m deepspeed.checkpoint.ds_to_universal --input_folder {zero}/global_step1"
    universal += " --output_folder out/universal --num_extract_workers 2 --num_merge_workers 2"
    to_fp32 = f"{deepspeed} -m deepspeed.utils.zero_to_fp32 {zero} out --safe_serialization"
    metadata = f"{torch} -c 'import torch.distributed.checkpoint as d; d.FileSystemReader(\"{dcp}\").read_metadata()'"
    to_torch = f"{torch} -m torch.distributed.checkpoint.format_utils dcp_to_torch {dcp} out"
    wide, sealed = saved_wide(), "sealed"
    run(f"rm -rf {sealed}; cp -rl {dcp} {sealed}; {OURS} verify {sealed} --seal")
    rows = [
        ("verify", "ZeRO-2", zero, cat(zero), ""),
        ("verify", "DCP", dcp, cat(dcp), ""),
        ("inspect", "DCP", dcp, ("`read_metadata`", metadata), "0.1"),
        ("reshard --dp 3", "ZeRO-2", zero, copy(zero), "1.1"),
        ("reshard --dp 3", "ZeRO-2", zero, ("`ds_to_universal`", universal), "0.33"),
        ("reshard --dp 3", "DCP", dcp, copy(dcp), "1.1"),
        ("reshard --dp 1 --tp 4", "DCP", dcp, copy(dcp), "1.1"),
        ("reshard --dp 3", "DCP, sealed", sealed, copy(sealed), "1.1"),
        ("reshard --tp 8", "wide rows", wide, copy(wide), "1.1"),
        ("convert --to safetensors --weights-only --dtype fp32", "ZeRO-2", zero, ("`zero_to_fp32`", to_fp32), "0.33"),
        ("convert --to torch", "DCP", dcp, ("`dcp_to_torch_save`", to_torch), "0.5"),
        ("reshard --tp 4 --pp 2 --allow-loss vocab", "Megatron", megatron, copy(megatron), "1.1"),
        ("convert --to deepspeed --dp 4", "Megatron", megatron, copy(megatron), "1.1"),
    ]
    yield from _compared(rows, repeat, warm)


def cold(repeat: int) -> Iterator[str]:
    zero = saved("zero2")
    yield from _compared(
        [("verify", "ZeRO-2", zero, cat(zero), ""), ("reshard --dp 3", "ZeRO-2", zero, copy(zero), "")], repeat, evict
    )


def _after(setup: str) -> str:
    """Returns our command, run after some Python."""
    code = f"import os, ckpttool.checks.suite as suite, ckpttool.__main__ as ours; {setup}; ours.main()"
    return f"OPENBLAS_NUM_THREADS=1 {shlex.quote(sys.executable)} -c {shlex.quote(code)}"


def extras(repeat: int) -> Iterator[str]:
    """What the bound and parity add to `verify`. Seals and parity go to memory, beside links to the input."""
    plain, unbounded = _after("pass"), _after("suite.CHECKS.remove(suite.BoundsCheck)")
    unwritten = _after(
        "write = os.write; os.write = lambda to, data: len(data) if len(data) > 9999 else write(to, data); "
        "import ckpttool.storage.backends.disk as disk; disk._WRITE_BEHIND = 1 << 62"  # nor is room reserved for it
    )
    par2 = shlex.quote(str(Path(sys.executable).with_name("par2")))
    yield heading("Ours", "Input", "Time", "Against", "Its time", "Ratio", "Target")
    inputs = {"ZeRO-2": saved("zero2"), "DCP": saved("dcp")}
    large = {"ZeRO-2, generated, 10 GB": generated(4), "DCP, generated, 7.5 GB": generated(4, "dcp", 4)}
    for label, folder in (inputs | large).items():
        warm(folder)
        ours, its, ratio = paired(f"{plain} verify {folder}", f"{unbounded} verify {folder}", 10 * repeat, lambda: None)
        yield row("`verify`", label, ours, "the same without the bound", its, ratio, "1.1")
    for label, folder in inputs.items():
        source, linked = Path(folder).resolve(), tempfile.mkdtemp(dir="/dev/shm")
        files, seal = files_of(str(source)), f"verify {linked} --seal"
        percent = round(100 * max(path.stat().st_size for path in files) / size_of(str(source)))
        create = f"create -q -r{percent} -b100"
        theirs = f"{par2} {create} -B {source} {linked}/all.par2 {' '.join(map(str, files))}"
        link = partial(run, f"rm -r {linked}; cp -rs {source} {linked}")
        warm(folder)
        ours, its, ratio = paired(f"{unwritten} {seal} --parity 1", f"{plain} {seal}", 5 * repeat, link)
        yield row("`verify --seal --parity 1`, not written out", label, ours, "`verify --seal`", its, ratio, "1.5")
        ours, its, ratio = paired(f"{plain} {seal} --parity 1", theirs, repeat, link)
        yield row("`verify --seal --parity 1`", label, ours, f"`par2 {create}`", its, ratio, "1")
        shutil.rmtree(linked)


def growth(repeat: int) -> Iterator[str]:
    """No framework can train the larger model on a small machine, so both sizes are generated."""
    yield heading("Size", "Command", "Time", "Time for each GB", "Peak")
    try:
        for times in (1, 10):
            run(f"rm -rf grown; {script('synthetic.py')} grown {times}")
            size = size_of("grown") / 1e9
            for command, rest in (("verify", ""), ("reshard", "out --dp 3")):
                (found,) = best([f"{OURS} {command} grown {rest}"], "grown", 1, evict)
                yield row(f"{size:.1f} GB", f"`{command}`", found.time, f"{found.seconds / size:.2f} s", found.peak)
    finally:
        shutil.rmtree("grown", ignore_errors=True)


def scale(repeat: int) -> Iterator[str]:
    """With its norms stored once for each TP group, 405B is 2.8M items as DCP."""
    yield heading("Format", "Layers", "Index", "Command", "Time", "Peak")
    for name, layers in (("dcp", 126), ("megatron", 126)):
        folder = f"405b-{name}-{layers}"
        if not Path(folder).exists():
            run(f"{script('scale_index.py')} {folder} {name} --layers {layers}")
        index = f"{next(Path(folder).rglob('.metadata')).stat().st_size / 1e6:.0f} MB"
        for command in ("inspect {}", "verify {} --quick", "reshard {} out --dry-run --tp 8 --pp 16 --dp 64"):
            found = run(f"ulimit -n 256; {OURS} {command.format(folder)}")
            yield row(name, str(layers), index, _shown(command), found.time, found.peak)


def deepseek(repeat: int) -> Iterator[str]:
    """Plans conversions of DeepSeek-V3 at full size."""
    yield heading("Source", "Command", "Time", "Peak")
    layout = f"--dp 64 --ep 64 --pp-layout 3,{'4,' * 14}2"
    for name, target in (
        ("hf", f"megatron {layout}"),
        ("megatron", "hf"),
        ("megatron", "dcp --set mtp=false --allow-loss all"),
        ("megatron", "torchtitan --set mtp=false --allow-loss all"),
    ):
        if not Path(folder := f"deepseek-{name}").exists():
            run(f"{script('deepseek_v3.py')} {folder} {name}")
        found = run(f"{OURS} convert {folder} out --dry-run --to {target}")
        yield row(name, f"`convert --dry-run --to {target}`", found.time, found.peak)


def load(repeat: int) -> Iterator[str]:
    """Times the call alone, inside a job on gloo, since a job has paid for its imports by then."""
    each = ("Its CPU", "Read / input")
    yield heading("Input", "Job", "`load_into`", *each, "`dcp.load`", *each, "Ratio", "Target")
    meshes = {"DP 2": "1 2 1", "DP 3": "1 3 1", "DP 8": "1 8 1", "TP 4": "1 1 4"}
    for name, source, jobs in (
        ("DP 4, 7.5 GB", generated(4, "dcp", 4), meshes),
        ("DP 2 x TP 2, 1.9 GB", saved("dcp"), meshes | {"2 replicas x DP 2": "2 2 1"}),
        ("The same with zstd", compressed(), {name: meshes[name] for name in ("DP 3", "TP 4")}),
    ):
        warm(source)
        for label, mesh in jobs.items():
            run(f"{script('time_load.py')} {source} {mesh} {repeat} > load.json")
            both = json.loads(Path("load.json").read_text())
            cells = ((f"{s:.2f} s", f"{cpu:.2f} s", f"{read / size_of(source):.2f}") for s, cpu, read in both)
            yield row(name, label, *(cell for own in cells for cell in own), f"{both[0][0] / both[1][0]:.2f}", "0.5")


def compressed() -> str:
    """The real DCP's tensors, as `dcp.save` writes them with zstd."""
    if not Path("zstd/.metadata").exists():
        run(f"rm -rf zstd; {script('count_load.py')} {saved('dcp')} {saved('dcp')} . zstd")
    return "zstd"


def reads(repeat: int) -> Iterator[str]:
    """Counts the reads of `load_into`. What a job needs of compressed chunks is their stored size."""
    yield heading("Source", "The job takes", "Read / needed", "Target")
    dcp, zero, megatron, zstd = saved("dcp"), saved("zero2"), saved("megatron"), compressed()
    facts = json.loads(Path("dcp/case.json").read_text())
    Path("config.json").write_text(json.dumps({"model_type": "llama"} | facts["model"]))
    trainers = (
        f"{OURS} reshard {zero} out --zero-stage 3 && {OURS} convert {zero} hf --to hf --config config.json && "
        """mv hf/*.safetensors hf/config.json out && echo '{"global_step": 1}' > out/trainer_state.json && """
        "rm -r hf && find out -name '*seal.json' -delete"
    )
    exported = f"mkdir out && {OURS} convert {dcp} out/all.safetensors --to safetensors && {OURS} verify out --seal"
    everything = {"All": "."}
    parts = everything | {"The weights": "^model", "Two of their eight layers": r"^model.*layers\.[34]\."}
    for name, source, made, template, jobs in (
        ("ZeRO-2", zero, "", "", everything),
        ("ZeRO-3, with a Trainer's copy of the weights", "out", trainers, "", everything),
        ("Megatron", megatron, "", "", everything),
        ("DCP with zstd", zstd, "", dcp, everything),
        ("The same, sealed", "out", f"cp -r {zstd} out && {OURS} verify out --seal", dcp, everything),
        ("One sealed safetensors file", "out", exported, dcp, parts),
    ):
        run(f"rm -rf out job; {made}")
        if not template:
            run(f"{OURS} convert {source} {(template := 'job')} --to dcp --set trainer=false --allow-loss all")
        for label, keys in jobs.items():
            run(f"{script('count_load.py')} {source} {template} {shlex.quote(keys)} > load.txt")
            read, taken = map(int, Path("load.txt").read_text().split())
            yield row(name, label, f"{read / min(taken, size_of(source)):.2f}", "1.1")
    run("rm -rf out job")


def main() -> None:
    parts = {
        part.__name__: part
        for part in (pairs, cold, extras, growth, scale, deepseek, load, reads, tensors, limits, gil, ranks, store)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["pairs", "cold"], help="default: pairs cold")
    parser.add_argument("--work", type=Path, default=ROOT / ".benchmark")
    parser.add_argument("--repeat", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.parts) - parts.keys():
        parser.error(f"unknown part {min(unknown)}")
    args.work.mkdir(parents=True, exist_ok=True)
    os.chdir(args.work)
    for name in args.parts:
        print(f"\n## {name}\n")
        for line in parts[name](args.repeat):
            print(line, flush=True)


if __name__ == "__main__":
    main()
