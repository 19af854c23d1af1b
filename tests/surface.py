"""What users build on, one fact a line. `python -m tests.surface` adds new facts to `surface.txt`, and removes none."""

import dataclasses
import enum
import inspect
import json
import os
import shlex
import tempfile
import threading
from pathlib import Path

import click
from click.testing import CliRunner

import ckpttool
from ckpttool.cli import COMMANDS, cli
from ckpttool.formats.registry import WRITTEN
from ckpttool.operations.runs.save_state import CheckOptions
from ckpttool.operations.write.options import WriteOptions
from tests import manual

PINNED = Path(__file__).with_name("surface.txt")
OPAQUE = (".bytes_by_role", ".roles", ".launch", ".state.a", ".state.b", ".verified")
"""JSON objects whose keys are data, and one that is the whole report of `verify`."""
KEYED_BY_ENUM = ("checks", "resume", "layers")
RUNS = {
    "inspect": ["inspect zero --stats --fingerprint", "inspect crashed/global_step5", "inspect titan --tensors"],
    "shown": ["inspect zero --show lm_head.weight"],
    "verify": ["verify run --seal", "verify crashed", "verify crashed/global_step5", "verify llama --resumable"],
    "diff": ["diff zero zero", "diff zero trainer", "diff dcp verl", "diff zero crashed/global_step5"],
    "reshard": ["reshard zero dp3 --dp 3", "reshard nanotron dry --dry-run"],
    "convert": ["convert run model --to hf"],
    "edit": ["convert zero edited --to deepspeed --lr 0.5"],
    "salvage": ["convert crashed/global_step8 rest --to torch --salvage"],
    "average": ["average finetune mean --last 2 --to hf"],
    "repair": ["repair crashed/global_step5", "repair crashed/global_step5 --from zero/global_step3"],
    "latest": ["latest crashed", "latest crashed --set-pointer", "latest node0/run"],
    "prepare": ["prepare crashed work --dp 3"],
    "verify --all": ["verify crashed --all", "verify run --all"],
    "verify --wait": ["verify run --wait 0", "verify crashed --wait 0"],
    "diagnose": ["diagnose spoiled", "diagnose finetune"],
    "prune": ["prune crashed --keep 2"],
    "interval": ["interval --mtbf 3h --size 5TB --bandwidth 20GB/s --keep 3"],
    "error": [
        "inspect nowhere",
        "verify nowhere",
        "diff zero nowhere",
        "latest nowhere",
        "prepare nowhere work",
        "prepare node0/run work",
        "diagnose nowhere",
        "repair nowhere",
        "average zero out --to hf",
        "prune crashed --keep 0",
        "prune crashed --no-such-option",
        "reshard run zero",
        "reshard run tp3 --tp 3",
        "reshard crashed/global_step8 out",
        "convert run out --to nothing",
        "interval --mtbf 0s --pause 1s",
    ],
}
"""Command lines for the examples, by the kind of JSON that they print."""
WRITERS = {
    "dcp": ["reshard dcp", "convert run --to dcp", "convert run --to torchtitan"],
    "deepspeed": ["reshard zero", "convert run --to deepspeed"],
    "fsdp": ["reshard verl", "convert dcp --to fsdp"],
    "megatron": ["reshard run", "convert nanotron --to megatron"],
    "nanotron": ["reshard nanotron", "convert run --to nanotron"],
    "lora": ["convert lora --to peft"],
    "exports": ["convert run --to hf"],
}
"""The ways to each writer, by its page under `docs/formats/`."""


def results():
    """In a folder of examples: (kind, line, exit code, JSON) for each of `RUNS`."""
    for kind, lines in RUNS.items():
        for line in lines:
            done = CliRunner().invoke(cli, [*shlex.split(line), "--json"])
            printed = json.loads(done.stdout)
            yield "error" if "error" in printed else kind, line, done.exit_code, printed


def json_paths(value, path=""):
    """(dotted path, value) of all that is in a JSON value. The members of a list share its path."""
    if isinstance(value, list):
        for inner in value:
            yield from json_paths(inner, path)
    elif isinstance(value, dict) and not path.endswith(OPAQUE):
        for key, inner in value.items():
            below = f"{path}.{'*' if path.rpartition('.')[2] in KEYED_BY_ENUM else key}"
            yield below, inner
            yield from json_paths(inner, below)


def set_keys(line):
    """In a folder of examples: what a writer says that it takes."""
    name, source, *options = line.split()
    said = CliRunner().invoke(cli, [name, source, "out", *options, "--set", "nothing=1"]).output
    return said.strip().split("which takes: ")[1].split(", ")


def metrics():
    """In a folder of examples."""
    next(ckpttool.watch("run", poll=0.01, diagnose=True, metrics="run.prom", stop=threading.Event()))
    return [line.split()[2] for line in Path("run.prom").read_text().splitlines() if line.startswith("# TYPE")]


def _function(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required = [p.name for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    yield f"{name} requires ({', '.join(required)})"
    for position, parameter in enumerate(parameters):
        if parameter.kind is parameter.VAR_KEYWORD:
            (options,) = (kind for kind in (CheckOptions, WriteOptions) if kind.__name__ in parameter.annotation)
            yield from (f"{name} takes {key}" for key in options.__annotations__)
            continue
        yield f"{name} takes {parameter.name}"
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{name} takes {parameter.name} at position {position}"
        if parameter.default is not parameter.empty:
            yield f"{name} has {parameter.name}={parameter.default!r} by default"


def _class(name, kind):
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name} is {member.value!r}" for member in kind)
    elif issubclass(kind, Exception):
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-2])
        yield f"{name} exits with {kind.exit_code}"
    else:
        fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
        for attribute in (attribute for attribute in {*fields, *dir(kind)} if not attribute.startswith("_")):
            member = getattr(kind, attribute, None)
            yield f"{name}.{attribute}"
            if inspect.isfunction(member) and member.__module__.startswith("ckpttool"):
                yield from _function(f"{name}.{attribute}", member)


def _python():
    for name in ckpttool.__all__:
        yield from (_class if inspect.isclass(value := getattr(ckpttool, name)) else _function)(name, value)
    yield from (f"Code.{code.name} is of the check {code.check.value}: {code.status.value}" for code in ckpttool.Code)
    with ckpttool.open("zero") as checkpoint:
        for instance in (checkpoint, checkpoint.state, checkpoint["model/lm_head.weight"]):
            yield from (f"{type(instance).__name__}.{name}" for name in vars(instance) if not name.startswith("_"))


def _command_line():
    for name in COMMANDS:
        parameters = manual.command(name).params
        yield f"{name} requires {' '.join(p.opts[0] for p in parameters if p.required) or 'nothing'}"
        for option in (p for p in parameters if isinstance(p, click.Option)):
            form = "" if option.is_flag else f" {option.metavar or 'VALUE'}" + ", repeated" * option.multiple
            yield from (f"{name} {flag}{form}" for flag in option.opts)
            if isinstance(option.default, str):
                yield f"{name} {option.opts[0]} is {option.default} by default"
    yield from (f"convert --to {target}" for target in WRITTEN)
    yield from (f"{line} --set {key}" for lines in WRITERS.values() for line in lines for key in set_keys(line))
    yield from (f"watch --metrics has {metric}" for metric in metrics())


def _output():
    types = {}
    for kind, line, exit_code, printed in results():
        yield f"exit: {exit_code} from {line}"
        for path, value in json_paths(printed):
            types.setdefault(f"{kind} {path}", set()).add(type(value).__name__)
    for key, seen in types.items():
        is_data = key in ("diff .state.a", "diff .state.b")
        yield f"json: {key} {'' if is_data else ' or '.join(sorted(seen - {'NoneType'}))}".rstrip()


def facts():
    """In a fresh folder of examples."""
    return {*(f"python: {fact}" for fact in _python()), *(f"command: {fact}" for fact in _command_line()), *_output()}


if __name__ == "__main__":
    pinned = set(PINNED.read_text().splitlines())
    with tempfile.TemporaryDirectory() as scratch:
        manual.make_examples(Path(scratch))
        os.chdir(scratch)
        PINNED.write_text("".join(f"{fact}\n" for fact in sorted(pinned | facts())))
