"""Runs a team over a tree of TCP connections. Only plans, findings and digests travel along it.

One thread on each rank does all the talking. A few times a second the threads count who is working, waiting,
failed or leaving. That is how an error stops the other ranks, and how a dead rank is noticed while the rest are busy.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from ckpttool.core.errors import CkpttoolError, UsageError
from ckpttool.engine.distributed.file_server import FileServer
from ckpttool.engine.distributed.launch import SWITCH, Launch
from ckpttool.engine.distributed.network import lost
from ckpttool.engine.distributed.rendezvous import meet
from ckpttool.engine.distributed.team import Team
from ckpttool.engine.distributed.wire import decoded, encoded, receive, send
from ckpttool.storage.files import File, Folder

T = TypeVar("T")

_WORKING, _WAITING, _FAILED, _LEAVING = range(4)
_BEAT = 0.25


class _Stopped(CkpttoolError):
    """Another rank has the real error."""


class _Post(NamedTuple):
    state: int
    line: bytes
    answer: Future[bytes]


def _summed(counts: list[bytes]) -> bytes:
    return encoded([sum(column) for column in zip(*map(decoded, counts), strict=True)])


class TreeTeam(Team):
    def __init__(self, launch: Launch) -> None:
        self.rank, self.size, self.local_rank = launch.rank, launch.size, launch.local_rank
        try:
            self._links = meet(launch)
        except (OSError, RuntimeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise UsageError(f"rank {self.rank} cannot reach the others: {cause}; {SWITCH}=alone runs alone") from error
        self._server = FileServer(self._links)
        self._lost: CkpttoolError | None = None
        self._post: _Post | None = None
        self._stopping, self._changed = False, threading.Condition()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()

    def exchange(self, topic: str, value: T) -> list[T]:
        topics, values = zip(*self._ask(_WAITING, (topic, value)), strict=True)
        if len(set(topics)) > 1:
            raise UsageError("the ranks are out of step; give all the same command, and a checkpoint that is at rest")
        return list(values)

    def check(self) -> None:
        if self._lost:
            raise self._lost
        if self._stopping:
            raise _Stopped

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
            self.exchange("the end of a step", None)
        except Exception as error:
            if self.failure is None:
                errors = self._ask(_FAILED, self._to_tell(error))
                self.failure = next(filter(None, errors), UsageError("a rank has left early; see its own output"))
            raise self.failure from error

    def read_from(self, rank: int, file: File, start: int, stop: int) -> bytes:
        return self._server.ask(rank, "read", file, start, stop)

    def list_from(self, rank: int, path: str) -> dict[str, File | Folder]:
        return dict(decoded(self._server.ask(rank, "list", path)))

    def leave(self) -> None:
        """Waits for all, or the launcher would take the first exit for a reason to end rank 0 before it reports."""
        self._ask(_LEAVING, None)
        self._heart.join()
        self._server.close()

    def _to_tell(self, error: Exception) -> CkpttoolError | None:
        if isinstance(error, CkpttoolError):
            return None if isinstance(error, _Stopped) else error
        return CkpttoolError(f"unexpected {type(error).__name__} on rank {self.rank}: {error}")

    def _ask(self, state: int, value: object) -> list[Any]:
        """Returns every rank's value, by rank."""
        post = _Post(state, encoded([self.rank, value]), Future())
        with self._changed:
            if self._lost:
                raise self._lost
            self._post = post
            self._changed.notify()
        by_rank = dict(map(decoded, post.answer.result().split(b"\n")))
        return [by_rank[rank] for rank in range(self.size)]

    def _combined(self, own: bytes, combine: Callable[[list[bytes]], bytes]) -> bytes:
        """Combines all ranks' bytes on the way up the tree, and sends the result down again."""
        parent, children = self._links.parent, self._links.children
        whole = combine([own, *map(receive, children)])
        if parent:
            send(parent, whole)
            whole = receive(parent)
        for child in children:
            send(child, whole)
        return whole

    def _beat(self) -> None:
        try:
            while self._count():
                pass
        except Exception as error:
            with self._changed:
                self._lost = lost(error)
                if self._post:
                    self._post.answer.set_exception(self._lost)
        finally:
            self._links.close()  # which is how the loss of a rank reaches those that are not its neighbours

    def _count(self) -> bool:
        """Runs one round, and returns whether there will be another."""
        with self._changed:
            post = self._changed.wait_for(lambda: self._post, _BEAT)
        own = [int(state == (post.state if post else _WORKING)) for state in range(4)]
        _, waiting, failed, leaving = decoded(self._combined(encoded(own), _summed))
        self._stopping |= bool(failed or (waiting and leaving))
        if post is None:
            return True
        if self.size in (waiting, failed + leaving):
            lines = self._combined(post.line, b"\n".join)
            if post.state != _LEAVING or leaving == self.size:
                self._post = None
                post.answer.set_result(lines)
        elif post.state == _WAITING and self._stopping:
            self._post = None
            post.answer.set_exception(_Stopped())
        return bool(leaving < self.size)
