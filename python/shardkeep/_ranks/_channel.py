"""Connects the ranks of a process group again, by a Gloo group that only Shardkeep uses.

torch.distributed does not know of that group. So its calls never mix with the training's, whatever
their backend, and a save in flight outlives destroy_process_group().
"""

import contextlib
import itertools
import os
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from shardkeep import _core
from shardkeep._base._blocking import POLL_SECONDS, BlockingCall
from shardkeep._base._errors import RankTimeoutError, UnsupportedError
from shardkeep._ranks import _loopback
from shardkeep._ranks._rendezvous import STORE_ANSWER_SECONDS, rendezvous

_T = TypeVar("_T")

_LONGEST_BETWEEN_LOOKS_SECONDS = 10.0
_FIRST_ROUND_BYTES = 1024
_MOST_AT_ROOT_BYTES = 4 << 20
_GAVE_UP = "gave-up"
# These are in the order of the engine's Reduction, each as NumPy's and as Gloo's operation.
_REDUCTIONS: list[tuple[np.ufunc, Any]] = [
    (np.add, dist.ReduceOp.SUM),
    (np.minimum, dist.ReduceOp.MIN),
    (np.bitwise_or, dist.ReduceOp.BOR),
    (np.bitwise_xor, dist.ReduceOp.BXOR),
]
_MIN = 1

_c10d: Any = torch._C._distributed_c10d
_open_channels: "weakref.WeakSet[Channel]" = weakref.WeakSet()


class Channel:
    """A connection between the ranks, on which the engine runs its collective calls.

    Only one thread may use it at a time. After a failure it stays unusable, and so do its
    duplicates.
    """

    def __init__(
        self, store: Any, name: str, rank: int, size: int, timeout: float, parent: "Channel | None"
    ) -> None:
        self.rank, self.size = rank, size
        self.timeout = timeout  # It may be changed between two calls.
        self._store, self._name = store, name
        self._failures: list[str] = parent._failures if parent else []
        self._duplicates = itertools.count()
        self._new_duplicate: Channel | None = None
        self._backend: Any = None
        self._connect(is_first=parent is None)
        _open_channels.add(self)

    def _connect(self, is_first: bool) -> None:
        """Makes the Gloo group.

        If that fails, it raises RankTimeoutError with the best known cause.
        """
        store, timeout = self._store, timedelta(seconds=self.timeout)

        def connect() -> Any:
            if is_first:
                _loopback.publish(store, self.rank)
            own_store = _c10d.PrefixStore(self._name, store)
            return _c10d.ProcessGroupGloo(own_store, self.rank, self.size, timeout)

        call = BlockingCall(connect)
        try:
            self._await(call.ends_within)
            self._backend = call.take_result()
        except RuntimeError as error:
            raise self._give_up(
                _ask(store, _reason_in)
                or _ask(store, _loopback.explanation)
                or f"rank {self.rank} cannot connect to the others over Gloo ({error})."
                " If they are running, name a network interface in GLOO_SOCKET_IFNAME."
            ) from None
        except BaseException as error:
            self._give_up(f"rank {self.rank} stopped waiting, on {type(error).__name__}.")
            raise

    @property
    def has_failed(self) -> bool:
        return bool(self._failures)

    def duplicate(self) -> "Channel":
        """Returns a second connection, for a background thread. This call is collective."""
        name = f"copy{next(self._duplicates)}/{self._name}"
        self._new_duplicate = Channel(self._store, name, self.rank, self.size, self.timeout, self)
        return self._new_duplicate

    def take_duplicate(self) -> "Channel | None":
        """Returns the duplicate that the engine has asked for since the last call, if it has."""
        duplicate, self._new_duplicate = self._new_duplicate, None
        return duplicate

    def all_reduce(self, words: bytes, reduction: int) -> bytes:
        """Reduces `words`, which are unsigned 64-bit integers, by `_REDUCTIONS[reduction]`."""
        at_root, in_ring = _REDUCTIONS[reduction]
        # Gloo's all-reduce passes through every rank in turn, which pays only if the data is too
        # large to gather on one.
        if len(words) * self.size <= _MOST_AT_ROOT_BYTES:
            rows = self._gather_equal(words).view(np.uint64)
            return self._spread(at_root.reduce(rows).tobytes() if len(rows) else b"", len(words), 0)
        flip = np.int64(-(2**63) if reduction == _MIN else 0)  # Gloo's words have a sign.
        values = np.frombuffer(words, np.int64) ^ flip
        options = _c10d.AllreduceOptions()
        options.reduceOp = in_ring
        self._run("allreduce", options, [torch.from_numpy(values)])
        return bytes((values ^ flip).data)

    def least(self, *values: int) -> list[int]:
        """Returns the minimum of each of `values` over all ranks."""
        words = self.all_reduce(np.array(values, np.uint64).tobytes(), _MIN)
        return [int(word) for word in np.frombuffer(words, np.uint64)]

    def broadcast(self, message: bytes, root: int) -> bytes:
        """Returns the `message` of the rank `root`. A short message takes one round."""
        framed = _framed(message) if self.rank == root else b""
        got = self._spread(framed[:_FIRST_ROUND_BYTES], _FIRST_ROUND_BYTES, root)
        if (left := 8 + int.from_bytes(got[:8], "big") - len(got)) > 0:
            got += self._spread(framed[_FIRST_ROUND_BYTES:], left, root)
        return _unframed(got)

    def gather(self, message: bytes) -> list[bytes]:
        """Returns all ranks' messages on rank 0, and an empty list on the others."""
        framed = _framed(message)
        longest = 2**63 - self.least(2**63 - len(framed))[0]
        return [_unframed(row.tobytes()) for row in self._gather_equal(framed.ljust(longest))]

    def all_to_all(
        self,
        outbox: np.ndarray[Any, Any],
        sent: list[int],
        inbox: np.ndarray[Any, Any],
        received: list[int],
    ) -> None:
        """Sends each rank its part of `outbox`, and receives each rank's part into `inbox`.

        The parts lie end to end, and `sent` and `received` have their sizes in bytes.
        """
        given = torch.from_numpy(outbox[: sum(sent)])
        wanted = torch.from_numpy(inbox[: sum(received)])
        self._run("alltoall_base", _c10d.AllToAllOptions(), wanted, given, received, sent)

    def _spread(self, message: bytes, size: int, root: int) -> bytes:
        """Broadcasts `message` from `root`, padded to `size` bytes, which all ranks must know."""
        data = np.frombuffer(bytearray(message.ljust(size)), np.uint8)
        options = _c10d.BroadcastOptions()
        options.rootRank = root
        self._run("broadcast", options, [torch.from_numpy(data)])
        return data.tobytes()

    def _gather_equal(self, message: bytes) -> np.ndarray[Any, Any]:
        """Gathers messages of equal length as the rows of an array, which is empty except on rank
        0.
        """
        mine = torch.from_numpy(np.frombuffer(bytearray(message), np.uint8))
        rows = np.empty((self.size if self.rank == 0 else 0, len(message)), np.uint8)
        outputs = [torch.from_numpy(rows).unbind()] if self.rank == 0 else []
        options = _c10d.GatherOptions()
        options.rootRank = 0
        self._run("gather", options, outputs, [mine])
        return rows

    def close(self) -> None:
        self._backend = None
        self._store = None

    def _run(self, collective: str, options: Any, *tensors: Any) -> None:
        """Runs the Gloo method `collective`, and raises RankTimeoutError if it fails."""
        if self._failures or self._backend is None:
            raise self._give_up("the connection to the other ranks has been closed.")
        options.timeout = timedelta(seconds=max(self.timeout, 0.001))
        work = getattr(self._backend, collective)(*tensors, options)

        def ends_within(seconds: float) -> bool:
            with contextlib.suppress(RuntimeError):
                work.wait(timedelta(seconds=seconds))
            return bool(work.is_completed())

        try:
            self._await(ends_within)
            work.wait()
        except RuntimeError as error:
            raise self._give_up(
                _ask(self._store, _reason_in)
                or f"another rank has gone, or did not come within {self.timeout:g} s "
                f"({error}). Look at its output; every rank must make this call."
            ) from None
        except BaseException as error:
            self._give_up(f"rank {self.rank} stopped waiting, on {type(error).__name__}.")
            raise
        finally:
            if not work.is_completed():
                _core.leak((self._backend, work))
                self._backend = None

    def _await(self, ends_within: Callable[[float], bool]) -> None:
        """Waits until `ends_within` returns True, and now and then asks the store for failures.

        It raises RuntimeError, as Gloo does, if another rank gives up or the time runs out.
        """
        pause = 1.0
        next_look = time.monotonic() + pause
        # Gloo's own timeout comes first where it works, since that also frees Gloo's thread.
        deadline = time.monotonic() + self.timeout + STORE_ANSWER_SECONDS
        look: BlockingCall[str | None] | None = None
        while not ends_within(POLL_SECONDS):
            if look is not None and look.ends_within(0):
                if reason := look.take_result():
                    raise RuntimeError(reason)
                look, pause = None, min(pause * 1.5, _LONGEST_BETWEEN_LOOKS_SECONDS)
                next_look = time.monotonic() + pause
            if time.monotonic() > deadline:
                raise RuntimeError("there was no answer")
            if look is None and time.monotonic() > next_look:
                look = _start_asking(self._store, _reason_in)

    def _give_up(self, reason: str) -> RankTimeoutError:
        """Marks the channel as failed, and returns the error to raise.

        The reason goes into the store, since otherwise only this rank's neighbours in Gloo would
        notice.
        """
        if not self._failures:
            self._failures.append(reason)
            _ask(self._store, lambda store: store.compare_set(_GAVE_UP, "", reason))
        return RankTimeoutError(self._failures[0])


def _reason_in(store: Any) -> str | None:
    """Returns why another rank has given up, if one has."""
    return bytes(store.get(_GAVE_UP)).decode() if store.check([_GAVE_UP]) else None


def _start_asking(store: Any, question: Callable[[Any], _T | None]) -> BlockingCall[_T | None]:
    """Runs `question(store)` on a thread, as the store ignores its timeout if its host freezes."""

    def ask() -> _T | None:
        # The store may have gone with the rank that served it.
        with contextlib.suppress(RuntimeError):
            return None if store is None else question(store)
        return None

    return BlockingCall(ask)


def _ask(store: Any, question: Callable[[Any], _T | None]) -> _T | None:
    """Returns `question(store)`, or None if the store does not answer soon."""
    call = _start_asking(store, question)
    return call.take_result() if call.ends_within(STORE_ANSWER_SECONDS) else None


def _framed(message: bytes) -> bytes:
    """Returns `message` after its length, so that `_unframed` can remove any padding."""
    return len(message).to_bytes(8, "big") + message


def _unframed(padded: bytes) -> bytes:
    return padded[8 : 8 + int.from_bytes(padded[:8], "big")]


def join(group: Any, purpose: str, timeout: float) -> Channel:
    """Returns a new channel between the ranks of `group`. This call is collective."""
    if not dist.is_gloo_available():
        raise UnsupportedError("this build of torch has no Gloo, by which the ranks would talk.")
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    prefix = f"shardkeep/{size}/{purpose}"
    store = _c10d.PrefixStore(prefix, dist.distributed_c10d._get_process_group_store(group))
    number = rendezvous(store, rank, size, timeout)
    return Channel(_c10d.PrefixStore(str(number), store), "main", rank, size, timeout, None)


def close_all() -> None:
    """Closes all channels.

    Gloo's threads need the interpreter to free a tensor, so they must end before it shuts down.
    """
    for channel in list(_open_channels):
        channel.close()


def _forget_all() -> None:
    """Drops the parent's channels in a forked child, without waiting for threads that it lacks."""
    for channel in list(_open_channels):
        _core.leak((channel._backend, channel._store))
        channel.close()


os.register_at_fork(after_in_child=_forget_all)
