"""Brings the ranks together, in a tree in which none has more than five neighbours.

Each rank calls rank 0 once, says where it listens, and hangs up. When all have called, the list of addresses goes down
the tree. If some never call, rank 0 tells the others so: either all ranks join, or none does.
"""

from __future__ import annotations

import secrets
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from ckpttool.core.errors import UsageError
from ckpttool.core.findings import some_of
from ckpttool.engine.distributed.launch import Launch
from ckpttool.engine.distributed.network import (
    LOOPBACK,
    SILENCE,
    Address,
    answer,
    call,
    chosen_address,
    is_loopback,
    listen,
)
from ckpttool.engine.distributed.wire import decoded, encoded, receive, send

_CHILDREN = 4
_PAUSE = 0.2
_STORE_KEY = "ckpttool/port"


class AbsentError(UsageError):
    """Not every rank has come."""


@dataclass(frozen=True)
class Links:
    parent: socket.socket | None
    children: Sequence[socket.socket]
    listener: socket.socket
    addresses: Sequence[Address]
    """Of every rank's listener."""
    token: str
    """Known to this team alone."""

    def close(self) -> None:
        for link in filter(None, (self.parent, *self.children)):
            link.close()


def meet(launch: Launch) -> Links:
    with ExitStack() as undo:
        own = _loopback(launch) or chosen_address()
        listener = undo.enter_context(listen(own))
        address, parent = (own, listener.getsockname()[1]), None
        if launch.rank == 0:
            token, addresses = secrets.token_hex(16), _roll_call(launch, address)
        else:
            _report(launch, address)
            parent = undo.enter_context(_wait_for_parent(launch, listener))
            token, addresses = decoded(receive(parent))
        first, children = launch.rank * _CHILDREN + 1, []
        for child in addresses[first : first + _CHILDREN]:
            children.append(undo.enter_context(call(child, launch.key, None)))
            send(children[-1], encoded([token, addresses]))
        undo.pop_all()
    listener.settimeout(None)
    return Links(parent, children, listener, addresses, token)


def _loopback(launch: Launch) -> str:
    """Returns the loopback address if all ranks are on one node, so that nothing listens to the network."""
    return LOOPBACK if launch.is_one_node or launch.host in ("localhost", LOOPBACK) else ""


def _roll_call(launch: Launch, own: Address) -> list[Address]:
    """Collects every rank's address on rank 0, which waits for as long as ranks keep coming."""
    known = {0: (own[0] or launch.host, own[1])}
    with _meeting_point(launch) as listener, suppress(TimeoutError):
        deadline = time.monotonic() + launch.patience
        while len(known) < launch.size:
            listener.settimeout(max(deadline - time.monotonic(), _PAUSE))
            if caller := answer(listener, launch.key):
                with caller[0] as link, suppress(OSError, ValueError, TypeError):
                    rank, (host, port) = caller[1]
                    seen = link.getpeername()[0].removeprefix("::ffff:")
                    if rank in range(launch.size) and rank not in known:
                        send(link, b"")
                        known[rank] = host or (launch.host if is_loopback(seen) else seen), port
                        deadline = time.monotonic() + launch.patience
            elif time.monotonic() > deadline:
                break
    if absent := [rank for rank in range(launch.size) if rank not in known]:
        cause = f"rank {some_of(absent)} of {launch.size} did not join within {launch.patience:g} s"
        for address in list(known.values())[1:]:
            with suppress(OSError):
                call(address, launch.key, cause, launch.patience).close()
        raise AbsentError(cause)
    return [known[rank] for rank in range(launch.size)]


@contextmanager
def _meeting_point(launch: Launch) -> Iterator[socket.socket]:
    store = _agent_store(launch)
    with listen(_loopback(launch), launch.port if store is None else 0) as listener:
        if store is not None:
            store.set(_STORE_KEY, str(listener.getsockname()[1]))
        try:
            yield listener
        finally:
            if store is not None:
                store.delete_key(_STORE_KEY)


def _report(launch: Launch, own: Address) -> None:
    store, deadline = _agent_store(launch), time.monotonic() + launch.patience
    while True:
        try:
            port = launch.port if store is None else int(store.get(_STORE_KEY))
            with call(
                (_loopback(launch) or launch.host, port), launch.key, (launch.rank, own), launch.patience
            ) as link:
                # TCP can connect a socket to itself while nothing listens, and it then hears its own greeting.
                receive(link, most=0)
                return
        except (OSError, ValueError, RuntimeError) as error:
            if time.monotonic() > deadline:
                cause = str(error).partition("\n")[0]
                raise AbsentError(
                    f"rank 0 on {launch.host} did not answer in {launch.patience:g} s ({cause})"
                ) from error
        time.sleep(_PAUSE)


def _wait_for_parent(launch: Launch, listener: socket.socket) -> socket.socket:
    listener.settimeout(launch.patience + SILENCE)
    while not (caller := answer(listener, launch.key)):
        pass
    link, refusal = caller
    if refusal:
        link.close()
        raise AbsentError(refusal)
    return link


def _agent_store(launch: Launch) -> Any:
    """Connects to torchrun's store. It occupies the port that torchrun names, so rank 0 leaves its own there."""
    if not launch.port_is_a_store:
        return None
    from torch.distributed import TCPStore

    return TCPStore(launch.host, launch.port, timeout=timedelta(seconds=launch.patience))
