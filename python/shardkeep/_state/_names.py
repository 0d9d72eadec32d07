"""Flat names: the keys that lead to a value in a nested state, joined with dots."""

from typing import TypeAlias

from shardkeep import _core

Name: TypeAlias = str | None  # None stands for the root of the state.

ROOT_NAME = _core.root_name  # A root that is not taken apart is stored under this name.
# Under PerRank, a DTensor is stored as a dict with these keys.
LOCAL_KEY, LAYOUT_KEY = "local", "__layout__"
# In an optimizer, this key lists the names that the patterns of the save left out.
LEFT_OUT_KEY = "__left_out__"


def child(parent: Name, key: object) -> str:
    """Returns the name of the value under `key` in the container named `parent`."""
    return str(key) if parent is None else f"{parent}.{key}"
