"""Makes a team of the ranks of a torch process group, in which an error of one rank is raised on all."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from ckpttool.core.arrays.dtypes import Values
from ckpttool.core.errors import CkpttoolError, UsageError
from ckpttool.engine.distributed.team import Team

T = TypeVar("T")


class GroupTeam(Team):
    """A rank that fails tells the others in place of its next exchange. So each collective starts with an exchange.

    Values travel as pickles, as in torch's own collectives. They come from the job's ranks, never from a checkpoint.
    """

    def __init__(self, group: Any = None) -> None:
        self.group, self._has_stopped = group, False
        if dist.is_available() and dist.is_initialized():
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise UsageError("this rank is not in the process group that was given")
        self.device = _device_of(group) if self.size > 1 else None
        """Where the group's collectives take their tensors. None for a rank that is alone."""

    def exchange(self, topic: str, value: T) -> list[T]:
        """Ranks that have come to different exchanges all fail here, while they still wait for each other."""
        told = [theirs for _, theirs in self._gather(None, (topic, value))]
        if not self.failure and (strays := [rank for rank, theirs in enumerate(told) if theirs[0] != told[0][0]]):
            self.failure = UsageError(f"ranks 0 and {strays[0]} went different ways; give all the same arguments")
        if self.failure:
            self._has_stopped = True
            raise self.failure
        return [theirs for _, theirs in told]

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_stopped:
                told = CkpttoolError(f"rank {self.rank} failed: {error!r}")
                self._gather(error if isinstance(error, CkpttoolError) else told, None)
            raise
        self.exchange("end", None)

    @contextmanager
    def on_failure(self, action: Callable[[CkpttoolError], None]) -> Iterator[None]:
        """If any rank fails in the block, all call `action` with the same error, and may work together in it."""
        self.exchange("start", None)
        try:
            with self.together():
                yield
        except Exception:
            if self.failure:
                failure, self.failure, self._has_stopped = self.failure, None, False
                action(failure)
            raise

    @contextmanager
    def collective(self) -> Iterator[None]:
        """Surrounds calls on the group. If one of them fails, the group is of no use for telling the others."""
        try:
            yield
        except BaseException:
            self._has_stopped = True
            raise

    def reduced(self, numbers: Values, operation: str) -> Values:
        """Returns the "SUM" or the "MAX" of each element over all ranks."""
        if self.size == 1 or not numbers.size:
            return numbers
        tensor = torch.tensor(numbers, device=self.device)
        self.exchange(operation, None)
        with self.collective():
            dist.all_reduce(tensor, getattr(dist.ReduceOp, operation), self.group)
        return np.asarray(tensor.cpu())

    def swapped(self, by_receiver: Mapping[int, T]) -> dict[int, T]:
        """Sends values to some ranks, and returns those that were sent to this one, by sender."""
        if self.size == 1:
            return dict(by_receiver)
        messages = [pickle.dumps(by_receiver[rank]) if rank in by_receiver else b"" for rank in range(self.size)]
        sizes = list(map(len, messages))
        sent = torch.tensor(np.frombuffer(b"".join(messages), np.uint8), device=self.device)
        own = torch.tensor(sizes, device=self.device)
        self.exchange("messages", None)
        with self.collective():
            dist.all_to_all_single(theirs := torch.empty_like(own), own, group=self.group)
            received = sent.new_empty(sum(counts := theirs.tolist()))
            dist.all_to_all_single(received, sent, counts, sizes, self.group)
        data, borders = received.cpu().numpy().data, pairwise(accumulate(counts, initial=0))
        return {rank: pickle.loads(data[start:stop]) for rank, (start, stop) in enumerate(borders) if stop > start}

    def _gather(self, error: CkpttoolError | None, value: Any) -> list[tuple[CkpttoolError | None, Any]]:
        told = [(error, value)]
        if self.size > 1:
            message, messages = pickle.dumps((error, value)), [b""] * self.size
            with self.collective():
                dist.all_gather_object(messages, message, self.group)
            told = list(map(pickle.loads, messages))
        self.failure = next((theirs for theirs, _ in told if theirs), None)
        return told


def _device_of(group: Any) -> Any:
    """Prefers an accelerator that has a back end of its own. A configuration reads as `cpu:gloo,cuda:nccl`."""
    for pair in str(dist.get_backend_config(group)).split(","):
        kind, _, back_end = pair.partition(":")
        if kind != "cpu" and back_end != "gloo" and (module := getattr(torch, kind)).is_available():
            return torch.device(kind, module.current_device())
    return torch.device("cpu")
