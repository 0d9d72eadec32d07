"""The logger "shardkeep", and notes, which say what a user should know although nothing failed."""

import contextlib
import contextvars
import logging
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from shardkeep._base import _remedies
from shardkeep._base._remedies import Remedy

log = logging.getLogger("shardkeep")
_shows_info = contextvars.ContextVar("shows_info", default=True)


def note(
    message: str, level: Literal["info", "warning"] = "warning", remedies: Sequence[Remedy] = ()
) -> None:
    """Logs a note. The record has `level` as its `note_level`, and has `remedies` too.

    Notes of both levels are logged as WARNING, since Python shows nothing lower by default. A note
    of level "info" still reports something unexpected, such as a run that starts from nothing.
    """
    if level == "info" and not _shows_info.get():
        return
    text = _remedies.current_wording().with_advice(message, remedies)
    log.warning("shardkeep: %s", text, extra={"note_level": level, "remedies": tuple(remedies)})


@contextlib.contextmanager
def warnings_only() -> Iterator[None]:
    """Drops the notes of level "info" that arise in the block."""
    token = _shows_info.set(False)
    try:
        yield
    finally:
        _shows_info.reset(token)


def from_engine(is_warning: bool, message: str, remedies: list[Any]) -> None:
    """Logs one of the engine's notes. The bindings call this."""
    note(message, "warning" if is_warning else "info", _remedies.from_plain(remedies))


def quoted_list(names: Sequence[str], most: int = 5) -> str:
    """Returns the first `most` of `names` in quotes for a message, with a count of the others."""
    listed = ", ".join(map(repr, names[:most]))
    return f"{listed} and {len(names) - most} more" if len(names) > most else listed
