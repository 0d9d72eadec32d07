"""Finds the ranks of a call, and runs steps that succeed or fail on all of them together."""

import contextlib
import hashlib
import json
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from shardkeep import _core, _writer
from shardkeep._base import _collector, _errors, _progress
from shardkeep._base._errors import InvalidArgumentError
from shardkeep._markers import ALONE
from shardkeep._ranks._joining import join

_T = TypeVar("_T")

DEFAULT_TIMEOUT = 1800.0
_LONGEST_TIMEOUT = 1e9


class _Shared:
    """What the calls for one process group and purpose share, whatever their options."""

    def __init__(self, channel: _core.Channel | None) -> None:
        self.channel = channel
        # The global ranks of the group, or none for a single process.
        self.members: frozenset[int] = frozenset()
        self.process = os.getpid()
        self.lock = threading.RLock()
        self.is_busy = False
        # The writer keeps the plan and the snapshot between saves.
        self.writer: _writer.Writer[bytes] | None = None
        self.writer_threads = 0


class Session:
    """The ranks of a call, with its `timeout` and `threads`."""

    def __init__(self, shared: _Shared, timeout: float, threads: int) -> None:
        self.channel = channel = shared.channel
        self.rank, self.size = (channel.rank, channel.size) if channel else (0, 1)
        self.members = shared.members
        self.core = _core.Session(channel, timeout, threads)
        self._shared, self._timeout, self._threads = shared, timeout, threads

    @property
    def writer(self) -> _writer.Writer[bytes]:
        """The writer that all saves share. It may be used only under `exclusive`."""
        shared = self._shared
        # The engine's writer has a fixed number of threads, so another number needs a new one.
        if shared.writer is not None and shared.writer_threads != self._threads:
            shared.writer.finish_last_save()
            shared.writer = None
        if shared.writer is None:
            shared.writer = _writer.Writer(_core.Saver(self.core), self.core, self.channel)
            shared.writer_threads = self._threads
        return shared.writer

    def take_prepared_writer(self) -> _writer.Writer[bytes] | None:
        """Gives up the shared writer, if `prepare` has readied it and no save has used that."""
        writer = self._shared.writer
        if writer is None or not writer.is_prepared:
            return None
        self._shared.writer = None
        return writer

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keeps other threads' calls on these ranks out of the block.

        It raises in a forked child, and if this thread is inside such a block already.
        """
        shared = self._shared
        if shared.process != os.getpid():
            raise InvalidArgumentError(
                f"this Run belongs to process {shared.process}, and cannot be used in a process "
                "that was forked from it. Use it in the parent, or make a new Run here."
            )
        with shared.lock:
            if shared.is_busy:
                raise InvalidArgumentError(
                    "Shardkeep was called while one of its calls was under way, as from a signal "
                    "handler. Set a flag there, and save from the training loop."
                )
            shared.is_busy = True
            try:
                if self.channel is not None:
                    self.channel.timeout = self._timeout
                yield
            finally:
                shared.is_busy = False

    def together(self, step: Callable[[], _T]) -> _T:
        """Returns `step()`. If that raises on any rank, all ranks raise. This call is
        collective.
        """
        return self.together_with_lists(step, lambda _: {})[0]

    def together_with_lists(
        self, step: Callable[[], _T], lists_of: Callable[[_T], dict[str, list[str]]]
    ) -> tuple[_T, dict[str, list[str]]]:
        """Runs `step` on all ranks.

        If it raises anywhere, all raise the error of the lowest such rank.

        Returns the result, and the lists that `lists_of` gives for it, merged over the ranks. Under
        each key, the merged list has every rank's distinct items. Merging is free if all ranks'
        lists are equal.
        """
        step = _collector.paused()(step)
        if self.channel is None:
            result = step()
            return result, lists_of(result)
        try:
            result = step()
        except BaseException as error:
            first = self.channel.least(self.rank, 0, 0)[0]
            if first == self.rank or not isinstance(error, Exception):
                self._share_failure(self.channel, first, error)
                raise
            # An exception that is kept in a variable would form a cycle with its traceback.
            raise self._share_failure(self.channel, first, error) from error
        lists = lists_of(result)
        text = json.dumps(lists).encode()
        digest = int.from_bytes(hashlib.blake2b(text, digest_size=7).digest(), "big")
        first, lowest, negated_highest = self.channel.least(self.size, digest, 2**56 - digest)
        if first < self.size:
            raise self._share_failure(self.channel, first, None)
        if lowest + negated_highest != 2**56:
            lists = json.loads(self.channel.broadcast(_merged(self.channel.gather(text)), 0))
        return result, lists

    def _share_failure(
        self, channel: _core.Channel, rank: int, error: BaseException | None
    ) -> _errors.Error:
        """Broadcasts the `error` of `rank`, and returns it as an exception that names that rank."""
        kind, message, remedies = _errors.to_engine(error) if error else (None, b"", [])
        mine = json.dumps([kind, remedies]).encode() + b"\n" + message
        header, _, message = channel.broadcast(mine, rank).partition(b"\n")
        kind, remedies = json.loads(header)
        return _errors.from_engine(kind, b"rank %d: %s" % (rank, message), remedies)

    def reporting(
        self, activity: str, path: bytes, given: _progress.Progress
    ) -> contextlib.AbstractContextManager[None]:
        """Returns a block that reports the engine's progress on `path`. This call is collective."""
        self.together(lambda: _progress.check(given))
        return _progress.reporting(self.core, self.rank, f"{activity} {os.fsdecode(path)}", given)

    def open(self, path: bytes) -> _core.Source:
        """Opens the checkpoint at `path`, once this process's own saves to it have ended."""
        _writer.await_copies()  # The load may be into the tensors that are being copied.
        _writer.await_saves_to(path)
        return _core.open(self.core, path)


def _merged(messages: list[bytes]) -> bytes:
    """Merges the ranks' lists, which each of `messages` has as JSON, and returns them as JSON."""
    merged: dict[str, dict[str, None]] = {}
    for message in dict.fromkeys(messages):
        for name, items in json.loads(message).items():
            merged.setdefault(name, {}).update(dict.fromkeys(items))
    return json.dumps({name: list(items) for name, items in merged.items()}).encode()


# The shared state of each process group, by purpose. It keeps the connections, the plan and the
# snapshot for as long as the group lives.
_of_groups: "weakref.WeakKeyDictionary[Any, dict[str, _Shared]]" = weakref.WeakKeyDictionary()
_of_this_process: dict[str, _Shared] = {}


def alone(threads: int = 0) -> Session:
    """Returns a new session of this process by itself, which no other call waits for."""
    _check_options(DEFAULT_TIMEOUT, threads)
    return Session(_Shared(None), DEFAULT_TIMEOUT, threads)


def _check_options(timeout: float, threads: int) -> None:
    if not timeout > 0 or not 0 <= threads <= 64:
        raise InvalidArgumentError("timeout must be above 0, and threads from 0 to 64.")


def _group_of(process_group: Any) -> Any | None:
    """Returns the group that the argument `process_group` means, or None for a single process."""
    dist = sys.modules.get("torch.distributed")
    if process_group is ALONE:
        return None
    if dist is None or not dist.is_available() or not dist.is_initialized():
        if process_group is not None:
            raise InvalidArgumentError("torch.distributed is not initialised, or is no longer.")
        return None
    group = dist.group.WORLD if process_group is None else process_group
    if not isinstance(group, dist.ProcessGroup):
        raise InvalidArgumentError(
            f"process_group is {group!r}, not a group of which this rank is a member."
        )
    return group if group.size() > 1 else None


def size_of(process_group: Any) -> int:
    """Returns the number of ranks that the argument `process_group` means."""
    group = _group_of(process_group)
    return 1 if group is None else int(group.size())


def of(process_group: Any, timeout: float, threads: int, purpose: str = "") -> Session:
    """Returns the session of `process_group`, and connects its ranks if they are not connected.

    This call is collective. Calls for different purposes may come from different threads.
    """
    group = _group_of(process_group)
    _check_options(timeout, threads)
    timeout = min(timeout, _LONGEST_TIMEOUT)
    by_purpose = _of_this_process if group is None else _of_groups.setdefault(group, {})
    shared = by_purpose.get(purpose)
    if shared and shared.channel and shared.channel.has_failed:
        del by_purpose[purpose]
        with shared.lock:
            shared.channel.share_failure()  # The other ranks must connect anew as well.
        if shared.writer is not None:
            shared.writer.finish_last_save()
        shared = None
    if shared is None:
        shared = _Shared(None)
        if group is not None:
            shared.channel = join(group, purpose, timeout)
            ranks = sys.modules["torch.distributed"].get_process_group_ranks(group)
            shared.members = frozenset(ranks)
        _writer.watch_exit()
        shared = by_purpose.setdefault(purpose, shared)
    return Session(shared, timeout, threads)


def _forget_all() -> None:
    """Drops the parent's sessions in a forked child, which has none of their threads."""
    _core.leak([*_of_groups.values()])
    _of_groups.clear()
    _of_this_process.clear()


os.register_at_fork(after_in_child=_forget_all)
