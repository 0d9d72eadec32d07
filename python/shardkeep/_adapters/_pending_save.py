"""Runs an adapter's remaining work on rank 0 once an asynchronous save is on disk."""

import atexit
import os
import threading
from collections.abc import Callable

from shardkeep import _core
from shardkeep._base._notes import log
from shardkeep._writer import SaveHandle


class PendingSave:
    """A save in flight, and the work after its commit. The process ends only after both."""

    def __init__(self, path: str, save: SaveHandle | None, work: Callable[[], None] | None) -> None:
        """Runs `work`, which only one rank gives, on a thread once `save` has succeeded."""
        self._save = save
        self._error: Exception | None = None
        self._thread: threading.Thread | None = None
        if work is not None:
            self._thread = threading.Thread(target=self._run, args=(path, work), name="shardkeep")
            self._thread.start()

    def _run(self, path: str, work: Callable[[], None]) -> None:
        try:
            if self._save is not None:
                self._save.wait()
            work()
        except Exception as error:
            # The training hears of it only at the next save, which may be hours away.
            log.error("shardkeep: the save to %s failed: %s", path, error)
            self._error = error
            _failed.add(self)

    def is_own_thread(self) -> bool:
        """Returns whether the caller is the thread that runs the work."""
        return threading.current_thread() is self._thread

    def join(self) -> None:
        """Returns once this rank's part has ended, and leaves any error to `wait`."""
        if self._thread is not None:
            self._thread.join()
        elif self._save is not None:
            self._save._ends_within()

    def wait(self) -> None:
        """Returns once this rank's part has ended, or raises its error. It is not collective."""
        if self._thread is None:
            if self._save is not None:
                self._save.wait()
            return
        self._thread.join()
        _failed.discard(self)
        if self._error is not None:
            raise self._error


_failed: set[PendingSave] = set()  # The failed saves whose error nobody has asked for.


@atexit.register
def _fail_at_exit() -> None:
    if _failed:
        _core.fail_at_exit()


os.register_at_fork(after_in_child=_failed.clear)
