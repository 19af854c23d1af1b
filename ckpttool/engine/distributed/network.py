"""Listens for other ranks and calls them, over TCP."""

from __future__ import annotations

import fcntl
import ipaddress
import os
import socket
import struct
from contextlib import suppress
from typing import Any

from ckpttool.core.errors import UsageError
from ckpttool.engine.distributed.wire import decoded, encoded, receive, send
from ckpttool.storage.files import UnreachableError

Address = tuple[str, int]

SILENCE = 300.0
"""Seconds after which a node counts as dead. A process that dies closes its connections, which shows at once."""
LOOPBACK = "127.0.0.1"
_INTERFACE = "GLOO_SOCKET_IFNAME"  # the name under which PyTorch jobs have already chosen one
_SIOCGIFADDR = 0x8915
_GREETING_SECONDS, _GREETING_BYTES = 10, 1 << 16


def lost(error: Exception) -> UnreachableError:
    return UnreachableError(f"another rank has died or cannot be reached ({error!s:.200})")


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def chosen_address() -> str:
    """Returns the address of the interface that the user has chosen, or an empty string."""
    if not (name := os.environ.get(_INTERFACE, "").partition(",")[0]):
        return ""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24])
    with suppress(OSError), open("/proc/net/if_inet6") as table:
        for digits, _, _, scope, _, interface in map(str.split, table):
            if interface == name and scope == "00":
                return str(ipaddress.IPv6Address(int(digits, 16)))
    raise UsageError(f"{_INTERFACE}={name}: this node has no such interface with an address")


def listen(host: str, port: int = 0) -> socket.socket:
    """Opens a listening socket. An empty `host` stands for every interface."""
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)


def call(address: Address, key: str, message: object, timeout: float = SILENCE) -> socket.socket:
    """Connects and greets. The other side hears only those who give the `key` that it expects."""
    link = socket.create_connection(address, timeout)
    try:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        send(link, encoded([key, message]))
    except OSError:
        link.close()
        raise
    return link


def answer(listener: socket.socket, key: str) -> tuple[socket.socket, Any] | None:
    """Returns the next caller and its message, or None for a stranger, such as a port scan or another job's rank."""
    link, _ = listener.accept()
    with suppress(OSError, ValueError, TypeError):
        link.settimeout(_GREETING_SECONDS)
        given, message = decoded(receive(link, _GREETING_BYTES))
        if given == key:
            link.settimeout(SILENCE)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return link, message
    link.close()
    return None
