"""The ranks of a process group, connected again by a Gloo group that only Shardkeep uses.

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
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from shardkeep import _core
from shardkeep._errors import RankTimeoutError, UnsupportedError

_POLL = timedelta(milliseconds=100)  # Python handles signals only between waits.
_LONGEST_BETWEEN_LOOKS_SECONDS = 10.0
_FIRST_ROUND_BYTES = 1024
_MOST_AT_ROOT_BYTES = 4 << 20
_GAVE_UP = "gave-up"
# In the order of the engine's Reduction.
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
    """For one thread at a time. A failure is final, for its duplicates too."""

    def __init__(
        self, store: Any, name: str, rank: int, size: int, timeout: float, parent: "Channel | None"
    ) -> None:
        self.rank, self.size, self._timeout = rank, size, timeout
        self._store, self._name = store, name
        self._failures: list[str] = parent._failures if parent else []
        self._duplicates = itertools.count()
        self._backend: Any = None
        try:
            own_store = _c10d.PrefixStore(name, store)
            self._backend = _c10d.ProcessGroupGloo(
                own_store, rank, size, timedelta(seconds=timeout)
            )
        except RuntimeError as error:
            raise self._give_up(
                f"rank {rank} cannot connect to the others over Gloo ({_first_line(error)}). If "
                "they are running, name a network interface in GLOO_SOCKET_IFNAME."
            ) from error
        _open_channels.add(self)

    @property
    def has_failed(self) -> bool:
        return bool(self._failures)

    def duplicate(self) -> "Channel":
        name = f"copy{next(self._duplicates)}/{self._name}"
        return Channel(self._store, name, self.rank, self.size, self._timeout, self)

    def all_reduce(self, words: bytes, reduction: int) -> bytes:
        """Of unsigned 64-bit words."""
        at_root, in_ring = _REDUCTIONS[reduction]
        # Gloo's own passes every rank in turn, which pays only for what is too large for one.
        if len(words) * self.size <= _MOST_AT_ROOT_BYTES:
            rows = self._gather_equal(words).view(np.uint64)
            return self._spread(at_root.reduce(rows).tobytes() if len(rows) else b"", len(words), 0)
        flip = np.int64(-(2**63) if reduction == _MIN else 0)  # Gloo's words have a sign.
        values = np.frombuffer(words, np.int64) ^ flip
        options = _c10d.AllreduceOptions()
        options.reduceOp = in_ring
        self._run(lambda gloo: gloo.allreduce([torch.from_numpy(values)], options))
        return (values ^ flip).tobytes()

    def least(self, *values: int) -> list[int]:
        words = self.all_reduce(np.array(values, np.uint64).tobytes(), _MIN)
        return [int(word) for word in np.frombuffer(words, np.uint64)]

    def broadcast(self, message: bytes, root: int) -> bytes:
        """A short message takes one round."""
        framed = _framed(message) if self.rank == root else b""
        got = self._spread(framed[:_FIRST_ROUND_BYTES], _FIRST_ROUND_BYTES, root)
        if (left := 8 + int.from_bytes(got[:8]) - len(got)) > 0:
            got += self._spread(framed[_FIRST_ROUND_BYTES:], left, root)
        return _unframed(got)

    def gather(self, message: bytes) -> list[bytes]:
        """Only rank 0 gets the messages."""
        framed = _framed(message)
        longest = 2**63 - self.least(2**63 - len(framed))[0]
        return [_unframed(row.tobytes()) for row in self._gather_equal(framed.ljust(longest))]

    def _spread(self, message: bytes, size: int, root: int) -> bytes:
        data = np.frombuffer(bytearray(message.ljust(size)), np.uint8)
        options = _c10d.BroadcastOptions()
        options.rootRank = root
        self._run(lambda gloo: gloo.broadcast([torch.from_numpy(data)], options))
        return data.tobytes()

    def _gather_equal(self, message: bytes) -> np.ndarray[Any, Any]:
        mine = torch.from_numpy(np.frombuffer(bytearray(message), np.uint8))
        rows = np.empty((self.size if self.rank == 0 else 0, len(message)), np.uint8)
        outputs = [torch.from_numpy(rows).unbind()] if self.rank == 0 else []
        options = _c10d.GatherOptions()
        options.rootRank = 0
        self._run(lambda gloo: gloo.gather(outputs, [mine], options))
        return rows

    def close(self) -> None:
        self._backend = None
        self._store = None

    def _run(self, start: Callable[[Any], Any]) -> None:
        if self._failures or self._backend is None:
            raise self._give_up("the connection to the other ranks has been closed.")
        work = start(self._backend)
        try:
            self._await(work)
        except RuntimeError as error:
            raise self._give_up(
                self._others_reason()
                or f"another rank has gone, or did not come within {self._timeout:g} s "
                f"({_first_line(error)}). Look at its output; every rank must make this call."
            ) from None
        except BaseException as error:
            self._give_up(f"rank {self.rank} stopped waiting, on {type(error).__name__}.")
            raise
        finally:
            if not work.is_completed():
                _core.leak((self._backend, work))
                self._backend = None

    def _await(self, work: Any) -> None:
        pause = 1.0
        next_look = time.monotonic() + pause
        while not work.is_completed():
            with contextlib.suppress(RuntimeError):
                work.wait(_POLL)
            if time.monotonic() > next_look and not work.is_completed():
                if reason := self._others_reason():
                    raise RuntimeError(reason)
                pause = min(pause * 1.5, _LONGEST_BETWEEN_LOOKS_SECONDS)
                next_look = time.monotonic() + pause
        work.wait()

    def _others_reason(self) -> str | None:
        # The store may have gone with the rank that served it.
        with contextlib.suppress(RuntimeError):
            if self._store.check([_GAVE_UP]):
                return bytes(self._store.get(_GAVE_UP)).decode()
        return None

    def _give_up(self, reason: str) -> RankTimeoutError:
        """Tells the others, of whom only Gloo's neighbours would notice."""
        if not self._failures:
            self._failures.append(reason)
            with contextlib.suppress(RuntimeError, AttributeError):
                self._store.compare_set(_GAVE_UP, "", reason)
        return RankTimeoutError(self._failures[0])


def _framed(message: bytes) -> bytes:
    return len(message).to_bytes(8) + message


def _unframed(padded: bytes) -> bytes:
    return padded[8 : 8 + int.from_bytes(padded[:8])]


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rpartition("] ")[2].split(". ")[0]


def join(group: Any, purpose: str, timeout: float) -> Channel:
    """Collective."""
    if not dist.is_gloo_available():
        raise UnsupportedError("this build of torch has no Gloo, by which the ranks would talk.")
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    # torchrun's store can outlive an attempt.
    prefix = f"shardkeep/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{size}/{purpose}"
    store = _c10d.PrefixStore(prefix, dist.distributed_c10d._get_process_group_store(group))
    try:
        meeting = _meet(store, size, timeout)
    except RuntimeError as error:
        raise RankTimeoutError(
            f"lost the process group's store ({_first_line(error)}). Look at the output of rank 0."
        ) from None
    return Channel(_c10d.PrefixStore(str(meeting), store), "main", rank, size, timeout, None)


def _meet(store: Any, size: int, timeout: float) -> int:
    """Numbers this meeting. Gloo's own rendezvous would wait where Ctrl-C does not reach."""
    arrivals: int = store.add("arrivals", 1)
    meeting = (arrivals - 1) // size
    deadline, pause = time.monotonic() + timeout, 0.001
    try:
        while (absent := (meeting + 1) * size - arrivals) > 0:
            if time.monotonic() > deadline:
                raise RankTimeoutError(
                    f"{absent} of {size} ranks did not come within {timeout:g} s. Every rank must "
                    "make this call; for one by itself, give process_group=shardkeep.ALONE."
                )
            time.sleep(pause)
            pause = min(2 * pause, 0.25)
            arrivals = store.add("arrivals", 0)
    except BaseException:
        with contextlib.suppress(RuntimeError):
            store.add("arrivals", -1)
        raise
    return meeting


def close_all() -> None:
    """Gloo's threads need the interpreter to let go of a tensor, so they must end before it."""
    for channel in list(_open_channels):
        channel.close()


def _forget_all() -> None:
    for channel in list(_open_channels):
        _core.leak((channel._backend, channel._store))
        channel.close()


os.register_at_fork(after_in_child=_forget_all)
