"""Each rank lends its node's files to the others, so that a check can compare bytes that lie on two nodes."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ckpttool.shards.errors import CkpttoolError, StorageError
from ckpttool.shards.records import read_bytes
from ckpttool.storage.files import File, Folder, UnreachableError

_CALL, _QUESTION, _ANSWER = 1, 2, 3
_IDLE = timedelta(days=30)
"""Waiting for a question is no fault. Dead ranks are the heartbeat's to notice."""
_ANSWERING = timedelta(minutes=5)


def lost(error: Exception) -> UnreachableError:
    cause = str(error).partition("\n")[0].rpartition("] ")[2][:200]
    return UnreachableError(f"another rank has died or cannot be reached ({cause})")


def _listing(path: str) -> dict[str, File | Folder]:
    """Not `Folder.files`: before Python 3.12 all folders share its lock, which this rank may hold while it asks."""
    return dict(Folder(path).listing())


class Lending:
    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._group = dist.new_group(backend="gloo", timeout=_IDLE)
        self._asking = [threading.Lock() for _ in range(size)]
        self._server = threading.Thread(target=self._serve, daemon=True)
        self._server.start()

    def read(self, rank: int, file: File, start: int, stop: int) -> bytes:
        return bytes(self._ask(rank, read_bytes, file, start, stop - start))

    def listing(self, rank: int, path: str) -> dict[str, File | Folder]:
        return dict(self._ask(rank, _listing, path))

    def close(self) -> None:
        """On all ranks at once, when none will ask again. Each ends its neighbour's wait."""
        dist.send(torch.tensor([0]), (self._rank + 1) % self._size, self._group, _CALL)
        self._server.join()

    def _ask(self, rank: int, function: Callable[..., object], *arguments: object) -> Any:
        try:
            with self._asking[rank]:
                self._send((function, arguments), rank, _CALL, _QUESTION)
                dist.irecv(length := torch.tensor([0]), rank, self._group, _ANSWER).wait(_ANSWERING)
                answer = self._receive(int(length), rank, _ANSWER)
        except RuntimeError as error:
            raise lost(error) from error
        if isinstance(answer, CkpttoolError):
            raise answer
        return answer

    def _serve(self) -> None:
        with suppress(RuntimeError):
            while True:
                asker = dist.recv(length := torch.tensor([0]), None, self._group, _CALL)
                if not length:
                    return
                function, arguments = self._receive(int(length), asker, _QUESTION)
                try:
                    answer = function(*arguments)
                except Exception as error:
                    answer = StorageError(f"on the node of rank {self._rank}: {error}")
                self._send(answer, asker, _ANSWER, _ANSWER)

    def _send(self, value: object, rank: int, length_tag: int, tag: int) -> None:
        data = bytearray(pickle.dumps(value))
        dist.isend(torch.tensor([len(data)]), rank, self._group, length_tag).wait(_ANSWERING)
        dist.isend(torch.frombuffer(data, dtype=torch.uint8), rank, self._group, tag).wait(_ANSWERING)

    def _receive(self, length: int, rank: int, tag: int) -> Any:
        """Pickled by another rank of this command, as in any collective of objects; never by a checkpoint."""
        data = bytearray(length)
        dist.irecv(torch.frombuffer(data, dtype=torch.uint8), rank, self._group, tag).wait(_ANSWERING)
        return pickle.loads(data)
