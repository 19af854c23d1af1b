"""Serves each node's files to the other ranks, so that a check can compare bytes that lie on two nodes.

A connection carries one question, and a rank answers one at a time, so it holds no socket for each of the others.
"""

from __future__ import annotations

import socket
import struct
import threading
from contextlib import suppress
from typing import Any

from ckpttool.core.arrays.records import read_bytes
from ckpttool.core.errors import StorageError
from ckpttool.engine.distributed.network import answer, call, lost
from ckpttool.engine.distributed.rendezvous import Links
from ckpttool.engine.distributed.wire import decoded, encoded, receive, send
from ckpttool.storage.files import File, folder_at

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
"""Or each question would keep a port busy for a minute, and a long read would run out of them."""


def _read(file: File, start: int, stop: int) -> bytes:
    return read_bytes(file, start, stop - start)


def _listing(path: str) -> bytes:
    """Avoids `Folder.files`: before Python 3.12 all folders share its lock, which this rank may hold while it asks."""
    return encoded(list(folder_at(path).listing()))


_QUESTIONS: dict[str, Any] = {"read": _read, "list": _listing}


class FileServer:
    def __init__(self, links: Links) -> None:
        self._links, self._closed = links, False
        threading.Thread(target=self._serve, daemon=True).start()

    def close(self) -> None:
        self._closed = True
        with suppress(OSError):
            self._links.listener.shutdown(socket.SHUT_RDWR)  # ends the wait for a caller
        self._links.listener.close()

    def ask(self, rank: int, *question: object) -> bytes:
        """Puts a question to another rank's server: the name of one of `_QUESTIONS`, and its arguments."""
        try:
            with call(self._links.addresses[rank], self._links.token, question) as link:
                link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
                complaint, data = decoded(receive(link)), receive(link)
        except (OSError, ValueError) as error:
            raise lost(error) from error
        if complaint:
            raise StorageError(f"on the node of rank {rank}: {complaint}")
        return data

    def _serve(self) -> None:
        while not self._closed:
            with suppress(OSError):  # a dead rank is the heartbeat's to notice
                if caller := answer(self._links.listener, self._links.token):
                    with caller[0] as link:
                        self._reply(link, caller[1])

    def _reply(self, link: socket.socket, question: Any) -> None:
        try:
            complaint, data = None, _QUESTIONS[question[0]](*question[1:])
        except Exception as error:
            complaint, data = str(error) or type(error).__name__, b""
        send(link, encoded(complaint))
        send(link, data)
