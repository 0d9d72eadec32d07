"""A checkpoint as the nested state that was saved."""

from typing import Any

import numpy as np

from shardkeep import _arrays, _core, _nesting
from shardkeep._description import Description
from shardkeep._errors import InvalidArgumentError, note
from shardkeep._layout import whole
from shardkeep._stored import Entry, Stored


def read_whole(stored: Stored, options: _core.LoadOptions, patterns: list[str]) -> Any:
    """The nested state. A per-rank value becomes a list by rank, and tied names share a tensor."""
    description = Description(loading=True)
    arrays: dict[str, Any] = {}

    def read(name: str, entry: Entry) -> Any:
        if entry.tensor is None:
            return stored.read(entry)
        dtype, shape, alias_of = entry.tensor
        target = alias_of or entry.stored_name
        if target not in arrays:
            array = _arrays.empty(dtype, shape, stored.use_torch and not stored.was_numpy(name))
            if array is None:
                note(f"{stored.path}: no array has the dtype {dtype}, so {name!r} is its bytes.")
                array = np.frombuffer(stored.source.read_bytes(target), np.uint8)
            else:
                description.add_tensor(target, whole(array))
            arrays[target] = array
        return arrays[target]

    def build(node: Any) -> Any:
        if isinstance(node, str):
            if entry := stored.common.find(node):
                return read(node, entry)
            ranks = stored.by_rank[node]
            count = max(size for _, size in ranks)
            places = (ranks.get((rank, count)) for rank in range(count))
            return [place and read(node, place) for place in places]
        kept = {key: build(item) for key, item in _nesting.entries(node) if is_wanted(item)}
        if isinstance(node, dict) or len(kept) < len(node):
            return _nesting.with_versions(kept, _nesting.versions_of(node))
        return type(node)(kept.values())

    def is_wanted(node: Any) -> bool:
        if isinstance(node, str):
            return options.selects(node)
        return any(is_wanted(item) for _, item in _nesting.entries(node))

    for pattern in patterns:
        if not any(
            _core.matches_any([pattern], name) for name in (*stored.common.entries, *stored.by_rank)
        ):
            raise InvalidArgumentError(
                f"{stored.path}: the pattern {pattern!r} selects nothing. Correct it; the names "
                "below a key are 'key.*'."
            )
    stored.check_exclusions(options)
    state = build(stored.node(None))
    stored.source.read_tensors(description.core)
    return state
