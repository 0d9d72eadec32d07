"""Checks the paths and patterns that the public functions take, and gives them one form."""

import os
from collections.abc import Iterable
from typing import TypeAlias

from shardkeep import _core
from shardkeep._base._errors import InvalidArgumentError

PathLike: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Patterns: TypeAlias = str | Iterable[str]


def is_path(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def absolute(path: PathLike) -> bytes:
    """Returns `path` as absolute bytes. Raises for a URL, or for what is no path.

    Saves and lazy reads go on after the call, when the working directory may have changed.
    """
    if not is_path(path):
        raise InvalidArgumentError(
            f"a path was expected, not a {type(path).__name__}. The state comes first, and the "
            "path second."
        )
    given = os.fsencode(path)
    if not given or b"\0" in given:
        raise InvalidArgumentError(f"{path!r} is not a path.")
    _core.refuse_url(given)
    return given if os.path.isabs(given) else os.path.join(os.getcwdb(), given)


def target(path: PathLike) -> bytes:
    """Returns the absolute form of a path to be written. Raises if it is a link to a run's step."""
    where = absolute(path)
    _core.refuse_link_to_step(where)
    return where


def patterns(given: Patterns) -> list[str]:
    """Returns a list, whether one pattern is given or several."""
    return [given] if isinstance(given, str) else list(given)
