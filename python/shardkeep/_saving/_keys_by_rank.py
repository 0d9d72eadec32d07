"""Records which keys each rank held, for the containers whose keys differ by rank.

A checkpoint has the keys of all ranks, as pipeline stages need. But a load may ask for whatever is
stored in a container, and on the same ranks each must then get only the keys that it saved. So a
save in which keys differ also stores the object `RECORD`.
"""

import hashlib
import json
from collections.abc import Iterable
from typing import Any, TypeAlias

from shardkeep import _core
from shardkeep._base._errors import InvalidArgumentError
from shardkeep._ranks._session import Session
from shardkeep._state import _nesting
from shardkeep._state._description import Description
from shardkeep._state._layout import Dims
from shardkeep._state._names import ROOT_NAME, Name

# The record is {"ranks": n, "containers": {name: [[ranks, keys], ...]}}. The root has the name "",
# and the keys are None for ranks that had None in the container's place.
RECORD = "__keys_by_rank__"
# The "keys" of this container are the names of the optimizer states that a rank did not have.
STATELESS = "__stateless__"
_PLAIN = "a plain value"
_LIST_KEY = "\1outline"  # No stored name can equal this key of the lists that the ranks merge.

_Forms: TypeAlias = list[tuple[list[int], Any]]  # Each form of one name, after its ranks.

# A hash of the ranks' digests in the last comparison, and its result. The ranks of a pipeline
# differ in every save, and in the same way.
_last_comparison: tuple[str, dict[str, _Forms]] = "", {}


class KeysByRank:
    """The structure of one rank's state, without the names that a module or an optimizer gives."""

    def __init__(self) -> None:
        # For each name, this has a container's keys, a dict with a tensor's shape, None for None,
        # or else _PLAIN.
        self.outline = _core.Outline()
        self._stateless: list[str] = []

    def add_container(self, name: Name, keys: Iterable[Any]) -> None:
        self.outline.add_container(name or "", keys)

    def add_stateless(self, names: Iterable[str]) -> None:
        """Notes the names of optimizer states that this rank does not have."""
        self._stateless += names
        self.outline.add(STATELESS, json.dumps(self._stateless))  # The last of a name counts.

    def add_object(self, name: str, value: object) -> None:
        is_empty = _nesting.is_container(value) and not value
        self.outline.add(name, "[]" if is_empty else "null" if value is None else f'"{_PLAIN}"')

    def add_tensor(self, name: str, shape: Dims) -> None:
        self.outline.add_tensor(name, shape)

    def lists_to_merge(self) -> dict[str, list[str]]:
        """Returns a digest of the structure, which the ranks have to merge before `compare`."""
        return {_LIST_KEY: [f"{self.outline.digest():x}"]}

    def compare(
        self, session: Session, merged: dict[str, list[str]], description: Description
    ) -> None:
        """Adds the record to `description` if the ranks' keys differ.

        The ranks talk to each other only if their digests differ.

        It raises if the ranks have values under one name that cannot be stored under one name.
        """
        if len(merged[_LIST_KEY]) == 1:
            return
        global _last_comparison
        (digest,), (last, containers) = self.lists_to_merge()[_LIST_KEY], _last_comparison
        ranks = _merge(session, {digest: [str(session.rank)], _LIST_KEY: [last]})
        known = ranks.pop(_LIST_KEY)
        compared = hashlib.blake2b(json.dumps(ranks).encode(), digest_size=16).hexdigest()
        if known != [compared]:
            is_first = int(ranks[digest][0]) == session.rank
            texts = _merge(session, {digest: [self.outline.text()]} if is_first else {})
            containers = _differing(ranks, texts)
            _last_comparison = compared, containers
        if containers and session.rank == 0:
            description.set_object(RECORD, {"ranks": session.size, "containers": containers})


def _merge(session: Session, lists: dict[str, list[str]]) -> dict[str, list[str]]:
    """Returns the `lists` of all ranks, merged. This call is collective."""
    return session.together_with_lists(lambda: lists, lambda own: own)[1]


def _differing(ranks: dict[str, list[str]], texts: dict[str, list[str]]) -> dict[str, _Forms]:
    """Returns the containers whose keys differ, from the ranks and the text of each digest."""
    holders: dict[str, _Forms] = {}
    for digest, listed in ranks.items():
        numbers = list(map(int, listed))
        for name, form in json.loads(texts[digest][0]).items():
            holders.setdefault(name, []).append((numbers, form))
    return {
        name: forms
        for name, forms in holders.items()
        if any(form != forms[0][1] for _, form in forms) and _are_containers(name, forms)
    }


def _are_containers(name: str, forms: _Forms) -> bool:
    """Returns whether the ranks' values under `name` are containers, of which some have keys.

    It raises if they are of different kinds, or are tensors of different shapes.
    """
    if all(form is None or isinstance(form, list) for _, form in forms):
        return any(form for _, form in forms)
    kinds: dict[str, int] = {}
    for ranks, form in forms:
        kind = "a container" if form and isinstance(form, list) else _PLAIN
        if isinstance(form, dict):
            kind = f"a tensor of shape {form['shape']}"
        kinds.setdefault(kind, ranks[0])
    if len(kinds) == 1:
        return False
    (one, here), (other, there), *_ = kinds.items()
    raise InvalidArgumentError(
        f"{name or ROOT_NAME!r} is {one} on rank {here}, but {other} on rank {there}. If it is "
        "each rank's own, wrap it in PerRank, or the whole object that holds it. If these are "
        "pieces of one tensor, give each as Sharded."
    )


def own_keys(record: Any, rank: int, size: int) -> dict[Name, list[Any] | None]:
    """Returns this rank's keys in each container on record, by the container's stored name."""
    if record["ranks"] != size:
        return {}
    return {
        name or None: keys
        for name, forms in record["containers"].items()
        for ranks, keys in forms
        if rank in ranks
    }
