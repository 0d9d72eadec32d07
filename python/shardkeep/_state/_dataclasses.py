"""Saves and loads an instance of a dataclass as its attributes, without running a constructor."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from shardkeep._markers import Opaque, PerRank, Sharded


def is_instance(value: object) -> bool:
    """Returns whether `value` is of a dataclass, other than a container or one of our markers."""
    return hasattr(type(value), "__dataclass_fields__") and not isinstance(
        value, Opaque | PerRank | Sharded | Mapping | list | tuple
    )


def attributes(value: Any) -> dict[str, Any]:
    """Returns the fields that are set, and what else the instance has been given."""
    names = (field.name for field in dataclasses.fields(value))
    fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
    return fields | getattr(value, "__dict__", {})


def with_attributes(value: Any, items: dict[str, Any], *, in_place: bool = False) -> Any:
    """Sets `items` on `value`, or on a copy if it is frozen, since others may rely on that."""
    old = attributes(value)
    changed = {key: item for key, item in items.items() if key not in old or item is not old[key]}
    if changed and value.__dataclass_params__.frozen and not in_place:
        value = copy.copy(value)
    for key, item in changed.items():
        object.__setattr__(value, key, item)
    return value


def make(kind: Any, items: dict[str, Any]) -> Any | None:
    """Returns an instance of `kind` with the attributes `items`.

    Returns None if `kind` is no dataclass or has a finalizer, or if `items` lack one of its fields.
    """
    if not isinstance(kind, type) or not dataclasses.is_dataclass(kind) or hasattr(kind, "__del__"):
        return None
    if any(field.init and field.name not in items for field in dataclasses.fields(kind)):
        return None
    return with_attributes(object.__new__(kind), items, in_place=True)
