"""Runs a call that may block for ever on a thread, so that a timeout and Ctrl-C still work."""

import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

_T = TypeVar("_T")

POLL_SECONDS = 0.1  # A signal that another thread receives is handled only between two waits.


class BlockingCall(Generic[_T]):
    """A call of `function` on a daemon thread, which starts at once.

    A call that never returns does not keep the process alive.
    """

    def __init__(self, function: Callable[[], _T]) -> None:
        self._ended = threading.Event()
        self._results: list[_T] = []
        self._errors: list[BaseException] = []
        thread = threading.Thread(target=self._run, args=[function], name="shardkeep", daemon=True)
        try:
            thread.start()
        except RuntimeError:
            # Python 3.12 starts no thread while it exits, when a save may still be in flight.
            self._run(function)

    def _run(self, function: Callable[[], _T]) -> None:
        try:
            self._results.append(function())
        except BaseException as error:
            self._errors.append(error)
        finally:
            self._ended.set()

    def ends_within(self, seconds: float) -> bool:
        """Waits up to `seconds`, and returns whether the call has ended."""
        deadline = time.monotonic() + seconds
        while not self._ended.wait(min(POLL_SECONDS, deadline - time.monotonic())):
            if time.monotonic() >= deadline:
                return False
        return True

    def take_result(self) -> _T:
        """Once the call has ended, returns what the function returned or raises what it raised."""
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()
