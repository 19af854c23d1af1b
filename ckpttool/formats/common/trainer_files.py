"""Names the files that transformers' Trainer and accelerate save, whichever format holds the tensors."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.limits import RANKS
from ckpttool.core.output_files import OutputFile
from ckpttool.storage.files import File

STATE, ARGUMENTS = "trainer_state.json", "training_args.bin"
SERIES = "checkpoint-#"
"""The name of a Trainer's saves, with # for the step."""
RNG_FILE = re.compile(r"rng_state(_\d+)?\.pth|random_states_\d+\.pkl")
PROGRESS = re.compile(r"(trainer|train|training)_(state|info)\.json")
"""JSON files that count a run's steps."""
_RANK = re.compile(r"(?:rank[-_]?|^rng_state_|^random_states_|^data_)(\d+)(?=[._-])")
NUMPY_FILES = (".npy", ".npz")
PIPELINE_INDEX = "model_index.json"
# The Trainer's own patterns, and the usual names of the LayerNorms that it finds by their class.
_UNDECAYED = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm(\.|$)|norm\d*\.weight$|(^|\.)ln(_\w+|\d*)\.weight$")


def is_undecayed(name: str) -> bool:
    """Says whether the Trainer puts a parameter in its second group."""
    return bool(_UNDECAYED.search(name.lower()))


def is_trainers(file_names: Collection[str]) -> bool:
    return STATE in file_names or ARGUMENTS in file_names


def rng_name(example: str, rank: int, ranks: int) -> str:
    """Names a rank's file in the style of `example`. A Trainer that runs alone looks for one without a number."""
    if example.startswith("random_states"):
        return f"random_states_{rank}.pkl"
    return f"rng_state_{rank}.pth" if ranks > 1 else "rng_state.pth"


def rng_copies(saved: Sequence[File], ranks: int, home: str = "") -> Iterator[OutputFile]:
    """New ranks take the generators of the old ones in turn."""
    for rank in range(ranks if saved else 0):
        source = saved[rank % len(saved)]
        yield OutputFile.copy(home + rng_name(source.name, rank, ranks), source)


def rank_of(file_name: str) -> int | None:
    """Returns the rank that wrote a file such as `rng_state_3.pth` or `extra_state_rank_3.pt`."""
    match = _RANK.search(file_name)
    return RANKS.check(int(match[1]) + 1, file_name) - 1 if match else None


def with_rank(file_name: str, rank: object) -> str:
    """Returns the name that another rank gives its file. A name without a rank stays as it is."""
    match = _RANK.search(file_name)
    return f"{file_name[: match.start(1)]}{rank}{file_name[match.end(1) :]}" if match else file_name


def counts_every_optimizer(checkpoint: Checkpoint) -> bool:
    """Tells whether the step is the sum of all optimizers' updates, as Lightning's is."""
    return checkpoint.dialect == "lightning" or any("lightning" in key for key in checkpoint.state.other)
