"""The index of a checkpoint, under the names by which one rank asks for its values."""

import bisect
import functools
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from shardkeep import _core
from shardkeep._base._errors import InvalidArgumentError
from shardkeep._saving import _keys_by_rank
from shardkeep._state import _arrays, _loaders, _nesting
from shardkeep._state._layout import Dims
from shardkeep._state._names import LEFT_OUT_KEY, Name, child

_PER_RANK = re.compile(r"(.*)@rank(\d+)of(\d+)", re.DOTALL | re.ASCII)
_ONLY_NAMES = frozenset({str})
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


# This does what Entry._make does, but runs no Python code.
_new_entry: Callable[[Any], Entry] = functools.partial(tuple.__new__, Entry)


class Names:
    """A set of stored entries, which can be searched by name and by prefix."""

    def __init__(self, entries: dict[str, Entry]) -> None:
        self.entries = entries
        self.find = entries.get

    def below(self, name: Name) -> list[str]:
        """Returns what follows `name` and a dot, for each name that starts so."""
        if name is None:
            return self._sorted
        start = len(name) + 1
        first = bisect.bisect_left(self._sorted, name + ".")
        last = bisect.bisect_left(self._sorted, name + "/", first)
        return [each[start:] for each in self._sorted[first:last]]

    def holds(self, name: str) -> bool:
        """Returns whether anything is stored under `name` or below it."""
        if name in self.entries:
            return True
        first = bisect.bisect_left(self._sorted, prefix := name + ".")
        return first < len(self._sorted) and self._sorted[first].startswith(prefix)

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
        columns = source.tensors(TensorRecord)
        names = columns[0]
        self.entries = dict(zip(names, map(_new_entry, zip(*columns, strict=True)), strict=True))
        objects = source.objects()
        self.entries.update((name, Entry(name, None, digest)) for name, digest in objects)
        self.by_rank: dict[str, dict[tuple[int, int], Entry]] = {}
        # Shardkeep's own records about other names, which no state holds.
        self.hidden: dict[str, Entry] = {}
        holders = (
            source.read_object(_keys_by_rank.RECORD, False)
            if _keys_by_rank.RECORD in self.entries
            else {}
        )
        self._own_keys = _keys_by_rank.own_keys(holders, *place) if holders else {}
        # Where a container is another rank's None or empty container, there is an object too.
        records = {_keys_by_rank.RECORD, *holders.get("containers", ())}
        # The names that have no place in the tree of containers, or another name there.
        self._in_tree_as: dict[str, str | None] = {}
        special = [name for name in names if "@" in name] + [name for name, _ in objects]
        apart = []
        for name in dict.fromkeys(special):
            entry = self.entries[name]
            if match := _PER_RANK.fullmatch(name):
                self.by_rank.setdefault(renamed(match[1]), {})[int(match[2]), int(match[3])] = entry
                self._in_tree_as[name] = match[1]
                apart.append(name)
            elif not entry.tensor and (name in records or name.endswith(_RECORD_KEYS)):
                self._in_tree_as[name] = None
                if self._own_keys.get(name, ()) is not None:
                    self.hidden[renamed(name)] = entry
                    apart.append(name)
        common = self.entries.copy() if apart else self.entries
        for name in apart:
            del common[name]
        if renamed is not str:
            common = {renamed(name): entry for name, entry in common.items()}
        self.common = Names(common)

    @functools.cached_property
    def _plain_names(self) -> list[str]:
        """The leaves of the tree of containers, which are stored names without a rank's suffix."""
        if not self._in_tree_as:
            return list(self.entries)
        names = dict.fromkeys(map(self._in_tree_as.get, self.entries, self.entries))
        return [name for name in names if name is not None]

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

    def key_order(self, name: Name, keys: Iterable[Any]) -> list[str]:
        """Returns the keys of the dict under `name`, if the format keeps their order.

        It may return none if `keys` have that order already, which spares building the tree.
        """
        if not self.traits.keeps_key_order:
            return []
        if "\0".join(map(str, keys)) == self._recorded_keys.get(name):
            return []
        node = self.own_node(name)
        return list(map(str, node)) if isinstance(node, dict) else []

    @functools.cached_property
    def _recorded_keys(self) -> dict[Name, str]:
        """The keys of each container, joined, where they are known without the tree."""
        needs_tree = self._renamed is not str or self._own_keys or "_tree" in vars(self)
        return {} if needs_tree else dict(self.source.recorded_keys())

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
        root, arrays = self.source.nest(self._plain_names)
        nodes[None] = self._visit(None, root, nodes)
        return nodes, set(map(self._renamed, arrays))

    def _visit(self, name: Name, node: Any, nodes: dict[Name, Any]) -> Any:
        """Returns `node` with its leaves renamed, and adds the containers in it to `nodes`."""
        if isinstance(node, str):
            return self._renamed(node)
        if self._renamed is str:
            if not _ONLY_NAMES.issuperset(
                map(type, node.values() if isinstance(node, dict) else node)
            ):
                for key, item in _nesting.entries(node):
                    self._visit(child(name, key), item, nodes)
            if name is not None:
                nodes[name] = node
            return node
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
