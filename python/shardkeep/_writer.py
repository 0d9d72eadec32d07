"""Saves in flight: their handles, and what becomes of them when the process ends."""

import atexit
import os
import sys
import time
from typing import Any, Generic, TypeVar

from shardkeep import _core
from shardkeep._description import Description
from shardkeep._errors import Error

_Target = TypeVar("_Target", bytes, int)

_POLL_MS = 100  # Python handles signals only between waits.

# Those that are in flight, or whose outcome nobody has asked for.
_unsettled: dict["SaveHandle", "Writer[Any]"] = {}
_watched_process = 0


class SaveHandle:
    """An asynchronous save. No method is collective, and the save needs none to be called."""

    def __init__(self, core: _core.Handle, path: bytes, description: Description) -> None:
        self.path = os.fsdecode(path)
        self._core = core
        self._description: Description | None = description  # Its memory may still be read.

    def wait(self, timeout: float | None = None) -> None:
        """Returns once the checkpoint is on disk, or raises the error that every rank gets.

        After `timeout` seconds it raises TimeoutError. Neither that nor Ctrl-C stops the save.
        """
        if not self._ends_within(timeout):
            raise TimeoutError(f"the save to {self.path} is still under way.")
        self._release()
        self._core.wait()

    result = wait  # As on the future that torch.distributed.checkpoint.async_save returns.

    def done(self) -> bool:
        """Whether `wait` would return or raise at once. Ranks may get different answers."""
        return self._core.is_done(0)

    def wait_until_copied(self) -> None:
        """With `background_copy`: returns once the tensors may change. It never raises."""
        self._core.wait_until_copied()

    def _ends_within(self, timeout: float | None = None) -> bool:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not self._core.is_done(int(min(_POLL_MS, (deadline - time.monotonic()) * 1000))):
            if time.monotonic() >= deadline:
                return False
        return True

    def _release(self) -> None:
        self._description = None
        _unsettled.pop(self, None)


class Writer(Generic[_Target]):
    def __init__(self, core: "_core._Writer[_Target]") -> None:
        self._core: _core._Writer[_Target] = core
        self._last: SaveHandle | None = None

    def settle(self) -> None:
        """Waits for the save in flight. All ranks raise its error, if any has not heard of it."""
        if self._last is not None:
            self._last._ends_within()
            self._last._release()
            self._last = None
        self._core.wait()

    def save(self, target: _Target, description: Description, overwrite: bool) -> None:
        self._core.save(target, description.core, description.tree, overwrite)

    def start(
        self,
        target: _Target,
        path: bytes,
        description: Description,
        overwrite: bool,
        background_copy: bool,
    ) -> SaveHandle:
        at_once = description.changing if background_copy else None
        try:
            self._core.start(target, description.core, description.tree, overwrite, at_once)
        finally:
            # A Ctrl-C during the copy is raised on return, with the save under way.
            if (started := self._core.take_handle()) is not None:
                self._last = SaveHandle(started, path, description)
                _unsettled[self._last] = self
        assert self._last is not None
        return self._last


def await_saves_to(path: bytes) -> None:
    """So that what a process has saved is what it reads next, from a step or from its run."""
    for handle in list(_unsettled):
        if not handle.done():
            target = os.path.realpath(handle.path)
            if os.path.realpath(os.fsdecode(path)) in (target, os.path.dirname(target)):
                handle._ends_within()


def watch_exit() -> None:
    """A child that multiprocessing forks leaves without atexit's handlers."""
    global _watched_process
    process = sys.modules.get("multiprocessing.process")
    if _watched_process != os.getpid() and process and process.parent_process():
        from multiprocessing.util import Finalize

        Finalize(None, _at_exit, args=(True,), exitpriority=0)
    _watched_process = os.getpid()


def _at_exit(at_once: bool = False) -> None:
    has_failed = was_interrupted = False
    for handle in list(_unsettled):
        try:
            handle.wait(0 if was_interrupted else None)
        except (Error, KeyboardInterrupt, TimeoutError) as error:
            has_failed = True
            was_interrupted = was_interrupted or not isinstance(error, Error)
            cause = error if isinstance(error, Error) else "the process was interrupted."
            print(f"shardkeep: error: the save to {handle.path} failed: {cause}", file=sys.stderr)
    if was_interrupted or (has_failed and at_once):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
    if has_failed:
        _core.fail_at_exit()
    if channels := sys.modules.get("shardkeep._channel"):
        channels.close_all()


def _forget_all() -> None:
    _core.leak(dict(_unsettled))
    _unsettled.clear()


atexit.register(_at_exit)
os.register_at_fork(after_in_child=_forget_all)
