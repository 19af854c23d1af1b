"""Finds the base model that an adapter names, on a local disk or in the Hugging Face cache. Nothing is downloaded."""

from __future__ import annotations

import os
import re

from ckpttool.containers.text import read_name
from ckpttool.core.errors import UsageError
from ckpttool.formats.common.lora.config import Config
from ckpttool.storage.files import File, Folder, entry_at
from ckpttool.storage.urls import is_url

_REPOSITORY = re.compile(r"([\w.-]+/)?[\w.-]+")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_REVISION = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")
_GIVE_IT = "give the model that it was trained on with --base PATH"


def named_base(config: Config) -> str:
    """Takes the name as transformers does: as a folder if there is one, and else as a repository."""
    name, revision = config.get("base_model_name_or_path"), str(config.get("revision") or "main")
    if not name or not isinstance(name, str):
        raise UsageError(f"the adapter names no base model; {_GIVE_IT}")
    if not is_url(name) and os.path.isdir(name):
        return name
    if snapshot := _snapshot(name, revision):
        return snapshot
    raise UsageError(
        f"the adapter's base, {name}, is no local folder, the cache in {_cache()} lacks its weights at {revision}, "
        f"and nothing is downloaded; {_GIVE_IT}"
    )


def _snapshot(name: str, revision: str) -> str | None:
    if not (_REPOSITORY.fullmatch(name) and _REVISION.fullmatch(revision)):
        return None
    repository = os.path.join(_cache(), f"models--{name.replace('/', '--')}")
    reference = entry_at(os.path.join(repository, "refs", revision))
    commit = read_name(reference) if isinstance(reference, File) else revision
    snapshot = entry_at(os.path.join(repository, "snapshots", commit)) if _COMMIT.fullmatch(commit) else None
    # Loading a tokenizer or a config leaves a snapshot too.
    if isinstance(snapshot, Folder) and any(file.endswith((".safetensors", ".bin")) for file in snapshot.files):
        return snapshot.path
    return None


def _cache() -> str:
    home = os.getenv("HF_HOME") or os.path.join(os.getenv("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = os.getenv("HF_HUB_CACHE") or os.getenv("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return os.path.expandvars(os.path.expanduser(cache))
