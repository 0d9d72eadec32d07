"""Reads a checkpoint as the nested state that was saved, for `load(path)`."""

from typing import Any

import numpy as np

from shardkeep import _core
from shardkeep._base._errors import InvalidArgumentError
from shardkeep._base._notes import note
from shardkeep._loading._stored import Entry, Stored
from shardkeep._state import _arrays, _nesting
from shardkeep._state._description import Description
from shardkeep._state._layout import whole


def read_whole(stored: Stored, options: _core.LoadOptions, patterns: list[str]) -> Any:
    """Returns the nested state. Raises if one of the `patterns` to include selects nothing.

    A per-rank value becomes a list by rank, and tied names share one tensor.
    """
    for pattern in patterns:
        if not any(
            _core.matches_any([pattern], name) for name in (*stored.common.entries, *stored.by_rank)
        ):
            raise InvalidArgumentError(
                f"{stored.path}: the pattern {pattern!r} selects nothing. Correct it; the names "
                "below a key are 'key.*'."
            )
    stored.check_exclusions(options)
    builder = _Builder(stored, options)
    state = builder.build(stored.node(None))
    stored.source.read_tensors(builder.description.core)
    return state


class _Builder:
    """Makes the containers and the empty tensors of a state, and lists the tensors to be read."""

    def __init__(self, stored: Stored, options: _core.LoadOptions) -> None:
        self.description = Description(loading=True)
        self._stored = stored
        self._options = options
        self._arrays: dict[str, Any] = {}

    def build(self, node: Any) -> Any:
        """Returns the value for `node`, which is a stored name or a container of those."""
        if isinstance(node, str):
            if entry := self._stored.common.find(node):
                return self._read(node, entry)
            ranks = self._stored.by_rank[node]
            count = max(size for _, size in ranks)
            places = (ranks.get((rank, count)) for rank in range(count))
            return [place and self._read(node, place) for place in places]
        kept = {
            key: self.build(item) for key, item in _nesting.entries(node) if self._is_wanted(item)
        }
        if isinstance(node, dict) or len(kept) < len(node):
            return _nesting.with_versions(kept, _nesting.versions_of(node))
        return type(node)(kept.values())

    def _is_wanted(self, node: Any) -> bool:
        if isinstance(node, str):
            return self._options.selects(node)
        return any(self._is_wanted(item) for _, item in _nesting.entries(node))

    def _read(self, name: str, entry: Entry) -> Any:
        """Returns an object's value, or an empty tensor that is listed to be read."""
        stored = self._stored
        if entry.tensor is None:
            return stored.read(entry)
        dtype, shape, alias_of = entry.tensor
        target = alias_of or entry.stored_name
        if target not in self._arrays:
            array = _arrays.empty(dtype, shape, stored.use_torch and not stored.was_numpy(name))
            if array is None:
                note(f"{stored.path}: no array has the dtype {dtype}, so {name!r} is its bytes.")
                array = np.frombuffer(stored.source.read_bytes(target), np.uint8)
            else:
                self.description.add_tensor(target, whole(array))
            self._arrays[target] = array
        return self._arrays[target]
