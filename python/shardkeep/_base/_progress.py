"""Reports the progress of a blocking call to the caller's function, or else to the log."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

from shardkeep import _core
from shardkeep._base._errors import InvalidArgumentError
from shardkeep._base._notes import log
from shardkeep._report import format_bytes

Progress: TypeAlias = Callable[[int, int], object] | None

SECONDS_BETWEEN_LINES = 10.0

_this_thread = threading.local()


def report(done: int, total: int) -> None:
    """Passes the bytes done and their total on to the observer of this thread's call.

    The engine calls this on the thread that called it, up to ten times a second.
    """
    if (observer := getattr(_this_thread, "observer", None)) is not None:
        observer(done, total)


def check(given: object) -> None:
    """Raises unless `given` can be the argument `progress`."""
    if given is not None and not callable(given):
        raise InvalidArgumentError(
            f"progress is a {type(given).__name__}, which cannot be called. Give a function of the "
            "bytes done and their total, or None."
        )


def _lines(activity: str) -> Callable[[int, int], None]:
    """Returns an observer that logs a line about `activity` every `SECONDS_BETWEEN_LINES`."""
    start = last_line = time.monotonic()

    def write_if_due(done: int, total: int) -> None:
        nonlocal last_line
        if (now := time.monotonic()) - last_line >= SECONDS_BETWEEN_LINES:
            last_line = now
            log.info(
                "shardkeep: %s: %d%% of %s after %.0f s.",
                activity,
                100 * done // total,
                format_bytes(total),
                now - start,
            )

    return write_if_due


@contextlib.contextmanager
def reporting(session: _core.Session, rank: int, activity: str, given: Progress) -> Iterator[None]:
    """Reports what the engine does with `session` in this block. Only rank 0 writes to the log."""
    outer = getattr(_this_thread, "observer", None)
    _this_thread.observer = _lines(activity) if given is None and rank == 0 else given
    session.take_progress()
    try:
        yield
    finally:
        _this_thread.observer = outer
    done, total = session.take_progress()
    if given is not None:
        # The total is never 0, since callers divide by it.
        given(*((done, total) if total else (1, 1)))
