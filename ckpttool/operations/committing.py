"""Carry out a plan: write, check the source, seal, mark as complete, and move into place."""

from __future__ import annotations

import os
import posixpath

from ckpttool.checks.seal import kind_of, manifest_of, seal_name
from ckpttool.containers.manifest import SEAL
from ckpttool.engine.digests import XXH3
from ckpttool.engine.workers import Workers
from ckpttool.engine.write import write_files
from ckpttool.formats.locate import Located
from ckpttool.formats.plan import Plan
from ckpttool.operations.guarding import Guard
from ckpttool.shards.checkpoint import Checkpoint
from ckpttool.shards.errors import UsageError
from ckpttool.shards.layout import OutputFile
from ckpttool.storage.files import ancestry
from ckpttool.storage.staging import remove_file, staged


def ensure_apart(located: Located, source: Checkpoint, destination: str) -> None:
    """The source is never changed: not by writing into it, and not by `--force` replacing a folder around it."""
    if not destination:
        raise UsageError("the destination is an empty path")
    target, own = os.path.realpath(destination), os.path.realpath(located.path)
    if own in ancestry(target):
        raise UsageError(
            f"{destination} is {'the source' if own == target else 'inside the source'}; name another place"
        )
    # Links too: a Hugging Face cache keeps a model's files in another folder.
    paths = {own, os.path.abspath(located.path), *(os.path.realpath(file.path) for file in source.files)}
    if any(target in ancestry(path) for path in paths):
        raise UsageError(f"{destination} holds the source, which replacing it would delete; name another place")


def carry_out(plan: Plan, destination: str, guard: Guard, workers: Workers, force: bool) -> None:
    workers.progress.begin("write", sum(file.size for file in plan.files))
    is_one_file = [file.path for file in plan.files] == [""]
    with staged(destination, force) as staging:

        def write(files: list[OutputFile]) -> dict[str, list[str]]:
            return write_files(files, staging, guard.gatherer, workers)

        with guard.watching():
            digests = write([file for file in plan.files if not file.commits])
            for marker in (file for file in plan.files if file.commits):
                digests |= write([marker])
        if not is_one_file:
            write([_seal(plan, digests)])
    if is_one_file:  # a seal of the file that was replaced would now raise a false alarm
        remove_file(os.path.join(os.path.dirname(destination), seal_name(os.path.basename(destination))))


def _seal(plan: Plan, digests: dict[str, list[str]]) -> OutputFile:
    prefix = posixpath.join(plan.home, "")
    files = {
        file.path.removeprefix(prefix): (kind_of(file.path), file.size, digests[file.path])
        for file in plan.files
        if file.path.startswith(prefix)
    }
    return OutputFile.of(prefix + SEAL, [manifest_of(XXH3, files).to_bytes()])
