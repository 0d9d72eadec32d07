"""Single collective steps, for the adapters, which have no session of their own."""

from collections.abc import Callable
from typing import Any, TypeVar

from shardkeep._ranks import _session
from shardkeep._ranks._session import DEFAULT_TIMEOUT

_T = TypeVar("_T")


def together(step: Callable[[], _T], process_group: Any = None) -> _T:
    """Runs `step` on all ranks. If it raises on any, it raises on all."""
    session = _session.of(process_group, DEFAULT_TIMEOUT, 0)
    with session.exclusive():
        return session.together(step)


def merge_lists(
    lists: Callable[[], dict[str, list[str]]], process_group: Any = None
) -> dict[str, list[str]]:
    """Calls `lists` on all ranks, and returns the distinct items that they have under each key.

    The lowest rank's items come first.
    """
    session = _session.of(process_group, DEFAULT_TIMEOUT, 0)
    with session.exclusive():
        return session.together_with_lists(lists, lambda mine: mine)[1]


def from_first_rank(step: Callable[[], str], process_group: Any = None) -> str:
    """Returns on all ranks what `step` returns on rank 0, which alone runs it.

    All ranks thus act on one view of the file system.
    """
    is_first = _session.of(process_group, DEFAULT_TIMEOUT, 0).rank == 0
    return merge_lists(lambda: {"answer": [step()] if is_first else []}, process_group)["answer"][0]
