"""Chooses the address on which a rank listens, and explains a failure that is due to loopback.

As under torch's Gloo, a rank listens where its hostname resolves to, and many systems map that to
127.0.1.1. The connection then fails on another host, so the rank that knows the cause leaves it in
the store beforehand.
"""

import contextlib
import ipaddress
import json
import os
import socket
from pathlib import Path
from typing import Any

_KEY = "loopback"


def choose_address(store: Any, rank: int) -> str:
    """Returns the address to listen on, unless GLOO_SOCKET_IFNAME names an interface.

    If this rank will listen on a loopback address, it notes the cause in `store`.
    """
    address, cause = _address_and_cause()
    if cause:
        store.append(_KEY, json.dumps([_network(), rank, cause]) + "\n")
    return address


def explanation(store: Any) -> str | None:
    """Returns a message if a rank of another host listens where this rank cannot reach it."""
    if not store.check([_KEY]):
        return None
    own = _network()
    for network, rank, cause in map(json.loads, store.get(_KEY).splitlines()):
        if network != own:
            return (
                f"rank {rank} listens on a loopback address, which other hosts cannot reach, "
                f"because {cause}. On each host, set GLOO_SOCKET_IFNAME to the network interface "
                "that leads to the others."
            )
    return None


def _address_and_cause() -> tuple[str, str | None]:
    """Returns the address to listen on, and the reason if this rank will listen on loopback."""
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        return "", "its GLOO_SOCKET_IFNAME names 'lo'" if interface == "lo" else None
    host = socket.gethostname()
    try:
        addresses = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        addresses = []
    for family, kind, _, _, address in addresses:
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.bind(address)
            numeric = socket.getnameinfo(address, socket.NI_NUMERICHOST)[0]  # It has the scope.
            is_loopback = ipaddress.ip_address(address[0]).is_loopback
            return numeric, f"its hostname {host!r} resolves to {numeric}" if is_loopback else None
    return "127.0.0.1", f"its hostname {host!r} resolves to no address of that host"


def _network() -> str:
    """Returns a name that is the same for the processes that share a loopback interface."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return boot + os.readlink("/proc/self/ns/net")
    except OSError:
        return socket.gethostname()
