"""The index of a checkpoint, under the names by which one rank asks for its values."""

import bisect
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from shardkeep import _core
from shardkeep._base._errors import InvalidArgumentError
from shardkeep._saving import _keys_by_rank
from shardkeep._state import _arrays, _loaders, _nesting
from shardkeep._state._layout import Dims
from shardkeep._state._names import LEFT_OUT_KEY, Name, child

_PER_RANK = re.compile(r"(.*)@rank(\d+)of(\d+)", re.DOTALL | re.ASCII)
_RECORD_KEYS = (_loaders.RANKS_KEY, LEFT_OUT_KEY)


class TensorRecord(NamedTuple):
    """The dtype and whole shape of a stored tensor, and the name that it is tied to, if any."""

    dtype: str
    shape: Dims
    alias_of: str | None


class Entry(NamedTuple):
    """One stored tensor or object."""

    stored_name: str
    tensor: TensorRecord | None  # This is None for an object.
    digest: int | None


class Names:
    """A set of stored entries, which can be searched by name and by prefix."""

    def __init__(self, entries: dict[str, Entry]) -> None:
        self.entries = entries
        self.find = entries.get

    def below(self, name: Name) -> list[str]:
        """Returns what follows `name` and a dot, for each name that starts so."""
        if name is None:
            return self._sorted
        first, last = (bisect.bisect_left(self._sorted, name + end) for end in "./")
        return [each[len(name) + 1 :] for each in self._sorted[first:last]]

    def holds(self, name: str) -> bool:
        """Returns whether anything is stored under `name` or below it."""
        return name in self.entries or bool(self.below(name))

    def has_tensors(self, name: Name) -> bool:
        """Returns whether any tensor is stored below `name`."""
        return any(self.entries[child(name, rest)].tensor for rest in self.below(name))

    @functools.cached_property
    def _sorted(self) -> list[str]:
        return sorted(self.entries)


class Stored:
    """What a checkpoint holds, as one rank sees it.

    `entries` has all that is stored, under the stored names. The rest has the names after renaming:
    `common` for the values that are not per rank, and `by_rank` for the others, by rank and number
    of ranks.
    """

    def __init__(
        self,
        source: _core.Source,
        use_torch: bool | None = None,
        renamed: Callable[[str], str] = str,
        place: tuple[int, int] = (0, 1),
    ) -> None:
        """Reads the index of `source`.

        `use_torch` says whether tensors become torch's, by default if it is installed. `renamed`
        maps a stored name to the state's. `place` is this rank and the number of ranks.
        """
        self.source = source
        self.path = source.path
        self.traits = source.traits
        self._use_torch = use_torch
        self._renamed = renamed
        self._place = place
        record = functools.cache(TensorRecord)
        entries = [Entry(t[0], record(*t[1:4]), t[4]) for t in source.tensors()]
        entries += [Entry(name, None, digest) for name, digest in source.objects()]
        self.entries = {entry.stored_name: entry for entry in entries}
        self.by_rank: dict[str, dict[tuple[int, int], Entry]] = {}
        # Shardkeep's own records about other names, which no state holds.
        self.hidden: dict[str, Entry] = {}
        self._plain_names: dict[str, None] = {}
        holders = (
            source.read_object(_keys_by_rank.RECORD, False)
            if _keys_by_rank.RECORD in self.entries
            else {}
        )
        self._own_keys = _keys_by_rank.own_keys(holders, *place) if holders else {}
        # Where a container is another rank's None or empty container, there is an object too.
        records = {_keys_by_rank.RECORD, *holders.get("containers", ())}
        common: dict[str, Entry] = {}
        for name, entry in self.entries.items():
            if "@" in name and (match := _PER_RANK.fullmatch(name)):
                name = match[1]
                self.by_rank.setdefault(renamed(name), {})[int(match[2]), int(match[3])] = entry
            elif not entry.tensor and (name in records or name.endswith(_RECORD_KEYS)):
                is_own_none = self._own_keys.get(name, ()) is None
                (common if is_own_none else self.hidden)[renamed(name)] = entry
                continue
            else:
                common[renamed(name)] = entry
            self._plain_names[name] = None
        self.common = Names(common)

    @functools.cached_property
    def use_torch(self) -> bool:
        return _arrays.has_torch() if self._use_torch is None else self._use_torch

    @functools.cached_property
    def any_rank(self) -> Names:
        """The common names, and those that any rank has stored for itself."""
        if not self.by_rank:
            return self.common
        own = {name: next(iter(places.values())) for name, places in self.by_rank.items()}
        return Names(own | self.common.entries)

    @functools.cached_property
    def own(self) -> Names:
        """The names that this rank has stored for itself."""
        place = self._place
        return Names({name: all_[place] for name, all_ in self.by_rank.items() if place in all_})

    @functools.cached_property
    def stateless(self) -> set[str]:
        """The optimizer states that this rank did not have, if the same ranks load them."""
        names = self._own_keys.get(_keys_by_rank.STATELESS) or ()
        return {self._renamed(f"{name}.")[:-1] for name in names}

    @functools.cached_property
    def positions(self) -> set[Name]:
        """The names under which the state of one of torchdata's loaders is stored in parts."""
        return _loaders.positions_among(self.any_rank.entries)

    def name_before_rename(self, name: str) -> str:
        """Returns the stored name that the state's `name` comes from, without a rank's suffix."""
        entry = self.any_rank.find(name)
        stored = entry.stored_name if entry else name
        return match[1] if (match := _PER_RANK.fullmatch(stored)) else stored

    def check_exclusions(self, options: _core.LoadOptions) -> None:
        """Raises if an exclusion names a key without its '.*', which would be loaded all the
        same.
        """
        for pattern in options.exclude:
            if not self.any_rank.find(pattern) and any(
                options.selects(child(pattern, rest)) for rest in self.any_rank.below(pattern)
            ):
                raise InvalidArgumentError(
                    f"{self.path}: exclude={pattern!r} leaves nothing out. The names below that "
                    f"key are {pattern + '.*'!r}."
                )

    def read(self, entry: Entry) -> Any:
        """Returns the value of a stored object."""
        return self.source.read_object(entry.stored_name, self.use_torch)

    def key_order(self, name: Name) -> list[str]:
        """Returns the keys of the dict under `name`, if the format keeps their order."""
        node = self.own_node(name) if self.traits.keeps_key_order else None
        return list(map(str, node)) if isinstance(node, dict) else []

    def was_numpy(self, name: str) -> bool:
        """Returns whether the tensor `name` was saved from a NumPy array."""
        return name in self._tree[1]

    def node(self, name: Name) -> Any | None:
        """Returns the container that was saved as `name`, with names for its leaves, or None."""
        return self._tree[0].get(name)

    def own_node(self, name: Name) -> Any | None:
        """Returns `node(name)`, with only this rank's keys if as many ranks load as saved."""
        return self._own_nodes.get(name)

    @functools.cached_property
    def _own_nodes(self) -> dict[Name, Any]:
        """The result of `own_node` for each name."""
        keys, size = self._own_keys, self._place[1]
        uneven = {
            name: self._place in places
            for name, places in self.by_rank.items()
            if len(places) < size == next(iter(places))[1] and name not in self.common.entries
        }
        if not (uneven or keys):
            return self._tree[0]

        def is_container_elsewhere(name: str) -> bool:
            return name in uneven and bool(self.any_rank.below(name))

        def prune(name: Name, node: Any) -> Any | None:
            is_held = None if name is None else uneven.get(self._renamed(name))
            if isinstance(node, str) or is_held or keys.get(name, ()) is None:
                return None if is_held is False else name or node
            parts = {k: prune(child(name, k), v) for k, v in _nesting.entries(node)}
            own = keys.get(name, parts) or ()
            parts = {k: parts[k] for k in own if parts.get(k) is not None}
            if not parts and name not in keys:
                return None
            if isinstance(node, dict):
                return _nesting.with_versions(parts, _nesting.versions_of(node))
            return type(node)(parts.values())

        names = [n for n in self._plain_names if not is_container_elsewhere(self._renamed(n))]
        root = self.source.nest(names)[0]
        nodes: dict[Name, Any] = {}
        self._visit(None, root, nodes)  # A container that another rank held may be asked for too.
        nodes[None] = self._visit(None, prune(None, root) or {}, nodes)
        return nodes

    @functools.cached_property
    def _tree(self) -> tuple[dict[Name, Any], set[str]]:
        """The result of `node` for each name, and the names that were NumPy arrays."""
        nodes: dict[Name, Any] = {}
        root, arrays = self.source.nest(list(self._plain_names))
        nodes[None] = self._visit(None, root, nodes)
        return nodes, set(map(self._renamed, arrays))

    def _visit(self, name: Name, node: Any, nodes: dict[Name, Any]) -> Any:
        """Returns `node` with its leaves renamed, and adds the containers in it to `nodes`."""
        if isinstance(node, str):
            return self._renamed(node)
        parts = {
            k: self._renamed(v) if type(v) is str else self._visit(child(name, k), v, nodes)
            for k, v in _nesting.entries(node)
        }
        if isinstance(node, dict):
            node = _nesting.with_versions(parts, _nesting.versions_of(node))
        else:
            node = type(node)(parts.values())
        if name is not None and (prefix := self._renamed(name + ".")).endswith("."):
            nodes[prefix[:-1]] = node
        return node
