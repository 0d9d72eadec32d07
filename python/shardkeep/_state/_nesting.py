"""Decides which containers of a state are taken apart into flat names.

convert/formats/torch/flatten.cc applies the same rule to torch's files, and
tests/python/test_flattening.py checks both against one table.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, cast

from shardkeep import _core
from shardkeep._markers import PerRank
from shardkeep._state import _arrays, _dataclasses

_SCALARS = (int, float, str, bool, bytes, type(None))
_SEQUENCES = (list, tuple)
_CONTAINERS = (dict, *_SEQUENCES, Mapping)


class Scope(NamedTuple):
    """Says whether a value lies inside PerRank, and inside an object with a state_dict()."""

    per_rank: bool = False
    in_stateful: bool = False


class Versioned(dict[Any, Any]):
    """A dict in the tree of a save that represents a module's state_dict(), with its versions."""

    def __init__(self, items: Mapping[Any, Any], versions: dict[str, int]) -> None:
        super().__init__(items)
        self.versions = versions


def versions_of(container: Any) -> dict[str, int]:
    """Returns the version of each submodule, which torch notes in a state_dict's `_metadata`."""
    noted = getattr(container, "_metadata", None) if isinstance(container, dict) else None
    if not isinstance(noted, dict):
        return {}
    return {
        name: each["version"]
        for name, each in noted.items()
        if type(name) is str and isinstance(each, dict) and type(each.get("version")) is int
    }


def with_versions(items: dict[Any, Any], versions: dict[str, int]) -> dict[Any, Any]:
    """Returns `items` with `versions` noted on it as torch notes them.

    Without them, load_state_dict takes each module for its oldest version.
    """
    if not versions:
        return items
    state: Any = OrderedDict(items)
    state._metadata = {name: {"version": version} for name, version in versions.items()}
    return cast("dict[Any, Any]", state)


def is_stateful(value: object) -> bool:
    """Returns whether `value` is an object with state_dict() and load_state_dict()."""
    return (
        type(value) not in _SCALARS
        and not isinstance(value, type)
        and callable(getattr(value, "state_dict", None))
        and callable(getattr(value, "load_state_dict", None))
    )


def is_container(value: object) -> bool:
    return isinstance(value, _CONTAINERS)


def entries(container: Any) -> Iterable[tuple[Any, Any]]:
    """Returns the keys and items of a mapping, or the indexes and items of a list or tuple."""
    return enumerate(container) if isinstance(container, _SEQUENCES) else container.items()


def loads_in_place(value: object) -> bool:
    """Returns whether `value` is or holds a tensor, a PerRank or an object with state_dict()."""
    if type(value) in _SCALARS:
        return False
    if _arrays.is_array(value) or isinstance(value, PerRank) or is_stateful(value):
        return True
    if _dataclasses.is_instance(value):
        value = _dataclasses.attributes(value)
    return is_container(value) and any(loads_in_place(item) for _, item in entries(value))


def has_plain_keys(container: Any) -> bool:
    """Returns whether all keys are strings or 64-bit integers, which can be parts of names."""
    if isinstance(container, list | tuple) or {str}.issuperset(map(type, container)):
        return True
    return all(
        type(key) is str or (type(key) is int and -(2**63) <= key < 2**63) for key in container
    )


def _is_small_table(value: object) -> bool:
    """Returns whether `value` is a small dict of settings, or a short list that holds one.

    A large table, such as a vocabulary, is of more use in one piece, and so is a Counter.
    """
    if isinstance(value, list):
        return len(value) <= _core.most_entries_taken_apart and any(map(_is_small_table, value))
    return (
        isinstance(value, Mapping)
        and not isinstance(value, Counter)
        and 0 < len(value) <= _core.most_entries_taken_apart
        and has_plain_keys(value)
        and len(set(map(str, value))) == len(value)
    )


def is_taken_apart(value: object, per_rank: bool) -> bool:
    """Returns whether each item of `value` gets a name, or else `value` is stored as a whole."""
    if not is_container(value) or not has_plain_keys(value):
        return False
    return (not per_rank and _is_small_table(value)) or loads_in_place(value)
