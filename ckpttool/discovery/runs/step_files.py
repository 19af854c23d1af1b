"""Groups the files of a run that writes several for each save, such as `step_5.pt` and `step_5_ema.pt`.

Names alone decide. Two files belong together if they differ only in a word that says what each holds.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

from ckpttool.core.findings import Code, Finding, some_of
from ckpttool.core.grouping import grouped
from ckpttool.discovery.runs.names import is_numbered, series_of, step_number

_MODEL, _EMA, _OPTIMIZER = "model", "ema", "optimizer"
_ROLES = {
    _MODEL: {"model", "weights"},
    _EMA: {"ema"},
    _OPTIMIZER: {"optimizer", "optim", "opt"},
    "scheduler": {"scheduler", "sched"},
    "scaler": {"scaler"},
    "rng_state": {"rng"},
}
"""The name of each component, and the words for it. A file with none of them holds the model."""
_FILLERS = {"step", "iter", "iteration", "ckpt", "checkpoint", "state", "states", "lr"}
_Key = tuple[str, ...]


@dataclass(frozen=True)
class StepFiles:
    """The names of one save's files."""

    main: str
    """The model's, unless that is lacking."""
    beside: tuple[str, ...]
    lacks: tuple[str, ...]
    """Components that the save should have."""

    @property
    def has_model(self) -> bool:
        return _MODEL not in self.lacks

    @property
    def optimizer(self) -> str | None:
        return next((name for name in self.beside if _parsed(name)[0] == _OPTIMIZER), None)

    @property
    def numbered(self) -> str:
        """Returns a name that tells its place in the run."""
        return next(filter(is_numbered, (self.main, *self.beside)), self.main)

    def faults(self) -> Iterator[Finding]:
        if self.lacks:
            message = f"no {some_of(self.lacks)} file lies beside {self.main}; the save may have stopped early"
            yield Finding(Code.COMPONENT_MISSING, message)


def component_name(file_name: str) -> str:
    """Returns what the file would be called in a save's own folder, such as `optimizer.pt`."""
    return f"{_parsed(file_name)[0]}.{file_name.rpartition('.')[2]}"


def holds_no_tensors(file_name: str) -> bool:
    """Tells whether it can only be read together with its save's model."""
    return _parsed(file_name)[0] in ("scheduler", "scaler")


def step_files(names: Collection[str]) -> dict[str, StepFiles]:
    """Returns the saves by their main files. It is empty unless the numbered files are one job's, several to a save."""
    numbered = [name for name in names if is_numbered(name)]
    by_role = grouped([*numbered, *_bare(names, numbered)], lambda name: _parsed(name)[0])
    by_key = grouped((name for own in by_role.values() for name in own), lambda name: _parsed(name)[1])
    is_one_job = all(len(set(map(series_of, own))) == 1 for own in by_role.values())
    saves = [{_parsed(name)[0]: name for name in own} for own in by_key.values()]
    is_one_job &= len({tuple(map(series_of, key)) for key in by_key}) == 1
    # Two files with one role at one step, such as `step_5.pt` and `step_05.pt`, leave open which is meant.
    is_clear = sum(map(len, saves)) == sum(map(len, by_role.values()))
    if not (is_one_job and is_clear and any(_MODEL in save and len(save) > 1 for save in saves)):
        return {}
    saves.sort(key=_order)
    found = (_with_lacking(save, saves[max(0, at - 2) : at]) for at, save in enumerate(saves))
    return {save.main: save for save in found}


def _order(save: Mapping[str, str]) -> tuple[int, list[int]]:
    name = max(save.values(), key=is_numbered)
    return step_number(name) or 0, [int(word) for word in _parsed(name)[1] if word.isdecimal()]


def _with_lacking(save: Mapping[str, str], before: Iterable[Mapping[str, str]]) -> StepFiles:
    """As with a save's folder, it must have what the two saves before it have."""
    step = _order(save)[0]
    earlier = [other for other in before if not step or _order(other)[0] != step]  # another rank's is no earlier save
    usual = {_MODEL, *(role for role in _ROLES if earlier and all(role in other for other in earlier))}
    main, *beside = (save[role] for role in _ROLES if role in save)
    return StepFiles(main, tuple(beside), tuple(role for role in _ROLES if role in usual and role not in save))


def _bare(names: Iterable[str], numbered: Collection[str]) -> Iterator[str]:
    """Yields files such as `model_5.pt`, whose number may be anything, where it matches the steps of the others.

    They only ever supply what a resume needs. A further model, as `ema_5.pt`, may be an export that is to stay.
    """
    keys, roles = {_parsed(name)[1] for name in numbered}, {_EMA, *(_parsed(name)[0] for name in numbered)}
    roles |= set() if _OPTIMIZER in roles else {_MODEL}  # the numbered file may then hold all of the state
    last = max((step_number(name) or 0 for name in numbered), default=0)
    for series in grouped((name for name in names if not is_numbered(name)), series_of).values():
        role, _, is_said = _parsed(series[0])
        own = [name for name in series if _parsed(name)[1] in keys]
        if own and is_said and role not in roles and 2 * len(own) >= len(keys):  # epochs meet a step only now and then
            ahead = [name for name in series if (step_number(name) or 0) > last]
            yield from own + ahead * (len(ahead) == 1)  # a save that stopped after its first file


@lru_cache(maxsize=4096)
def _parsed(name: str) -> tuple[str, _Key, bool]:
    """Returns a file's role, the rest of its name, and whether a word says the role."""
    words = re.findall(r"[^\W\d_]+|\d+", name.rpartition(".")[0].lower())
    said = [role for role, own in _ROLES.items() if own.intersection(words)]
    rest = (word for word in words if word not in _FILLERS and not any(word in own for own in _ROLES.values()))
    key = tuple(str(int(word)) if word.isdecimal() else word for word in rest)
    return said[-1] if said else _MODEL, key, bool(said)  # `model_ema` is the average
