"""Explains a failure to connect that is due to a rank listening on a loopback address.

Gloo listens where the hostname resolves to, and many systems map that to 127.0.1.1. The connection
then fails on another host, so the rank that knows the cause leaves it in the store beforehand.
"""

import contextlib
import ipaddress
import json
import os
import socket
from pathlib import Path
from typing import Any

_KEY = "loopback"


def publish(store: Any, rank: int) -> None:
    """Notes in `store` why this rank listens on a loopback address, if it does."""
    if cause := _cause():
        store.append(_KEY, json.dumps([_network(), rank, cause]) + "\n")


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


def _cause() -> str | None:
    """Returns why Gloo would listen on a loopback address here, or None if it would not."""
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        return "its GLOO_SOCKET_IFNAME names 'lo'" if "lo" in interfaces.split(",") else None
    host = socket.gethostname()
    try:
        addresses = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        addresses = []
    # Gloo takes the first address that it can bind, and falls back to loopback.
    for family, kind, _, _, address in addresses:
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.bind(address)
            is_loopback = ipaddress.ip_address(address[0]).is_loopback
            return f"its hostname {host!r} resolves to {address[0]}" if is_loopback else None
    return f"its hostname {host!r} resolves to no address of that host"


def _network() -> str:
    """Returns a name that is the same for the processes that share a loopback interface."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return boot + os.readlink("/proc/self/ns/net")
    except OSError:
        return socket.gethostname()
