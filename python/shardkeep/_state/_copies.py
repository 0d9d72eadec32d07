"""Compares the ranks' copies of values that can count as equal although their bytes differ.

Generators may be on different devices, and DDP overwrites a buffer with that of the first rank in
its group. So the ranks compare hashes of what matters before the save. A value whose copies are
equal is stored once, and loads on any number of ranks. Otherwise every copy is stored.
"""

import hashlib
from typing import Any, NamedTuple

import numpy as np

from shardkeep import _core, _generators
from shardkeep._state import _arrays
from shardkeep._state._description import Description

# Summaries travel in the lists that the ranks merge, under keys with this prefix, which no stored
# name has.
KEY_PREFIX = "\0"


class Place(NamedTuple):
    """A rank's place in a process group within which DDP broadcasts a buffer."""

    group: int  # The global rank of the group's first member.
    rank: int


def summary(name: str, value: Any, place: Place | None) -> str:
    """Returns what this rank tells the others about its copy: a checksum, and its `place` if
    any.
    """
    is_array = _arrays.is_array(value)
    digest = _fingerprint(name, value) if is_array else checksum(_generators.content_of(value))
    return digest if place is None else f"{digest} {place.group} {place.rank}"


def _fingerprint(name: str, array: Any) -> str:
    """Returns a hash of this rank's share of `array`, for which no GPU's bytes go to the host."""
    local, description = _arrays.locate(name, array), Description(loading=False)
    description.add_tensor(name, local)
    return _hash(repr((local.shape, _core.fingerprints(description.core, name))).encode())


def deciding(summaries: list[str]) -> list[str]:
    """Returns the summaries without those of copies that DDP will overwrite from a lower rank."""
    firsts: dict[str, tuple[int, str]] = {}
    for each in summaries:
        _, *place = each.split()
        group, entry = (place[0], (int(place[1]), each)) if place else (f"-{each}", (0, each))
        firsts[group] = min(firsts.get(group, entry), entry)
    return [each for _, each in firsts.values()]


def differ(summaries: list[str]) -> bool:
    """Returns whether the summaries have more than one checksum."""
    return len({each.split()[0] for each in summaries}) > 1


def _hash(*parts: Any) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:32]


def checksum(value: Any) -> str:
    """Returns a hash of an array, or of the state of a random generator."""
    if _arrays.is_torch(value):
        value = _arrays.torch_side().to_numpy(value.detach().cpu())
    if isinstance(value, np.ndarray):
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        return _hash(repr(value.shape).encode(), data.data)
    if isinstance(value, dict):
        # The ranks' generators may be on different devices and still be equal.
        value = [item for key, item in value.items() if key != "call"]
    if isinstance(value, list | tuple):
        value = [item if isinstance(item, int) else checksum(item) for item in value]
    return _hash(repr(value).encode())
