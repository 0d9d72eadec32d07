"""Connects the ranks of a process group again, by the engine's communicator.

The group's store serves only to find the other ranks, and torch.distributed does not know of the
connection. So its calls never mix with the training's, whatever their backend, and a save in flight
outlives destroy_process_group().
"""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from shardkeep import _core
from shardkeep._base._blocking import POLL_SECONDS, BlockingCall
from shardkeep._base._errors import Error, RankTimeoutError
from shardkeep._ranks import _loopback
from shardkeep._ranks._rendezvous import STORE_ANSWER_SECONDS, lost_store, pause_after, rendezvous

_T = TypeVar("_T")

_GAVE_UP = "gave-up"


def join(group: Any, purpose: str, timeout: float) -> _core.Channel:
    """Returns a new channel between the ranks of `group`. This call is collective."""
    import torch.distributed as dist
    from torch._C._distributed_c10d import PrefixStore

    rank, size = dist.get_rank(group), dist.get_world_size(group)
    prefix = f"shardkeep/{size}/{purpose}"
    store = PrefixStore(prefix, dist.distributed_c10d._get_process_group_store(group))
    number = rendezvous(store, rank, size, timeout)
    return _Joiner(PrefixStore(str(number), store), rank, timeout).connect(size)


class _Joiner:
    """One rank's use of the store while it connects, once all ranks are known to be there.

    Until the ranks are connected, only the store can tell them that one has given up. Every call
    to it runs on a thread, as it ignores its timeout if its host freezes.
    """

    def __init__(self, store: Any, rank: int, timeout: float) -> None:
        self._store, self._rank, self._timeout = store, rank, timeout
        self._started = time.monotonic()
        self._has_ended = threading.Event()
        self._look: BlockingCall[str | None] | None = None
        self._next_look = self._started

    def connect(self, size: int) -> _core.Channel:
        """Returns the channel, or raises RankTimeoutError with the best known cause."""
        try:
            _core.require_descriptors(self._rank)
            host = self._await(lambda: _loopback.choose_address(self._store, self._rank))
            return _core.connect(self._rank, size, host, self._timeout, self)
        except Error as error:
            reason = self._give_up(self._ask(_loopback.explanation) or str(error))
            raise RankTimeoutError(reason) from None
        except BaseException as error:
            self._give_up(f"rank {self._rank} stopped waiting, on {type(error).__name__}.")
            raise
        finally:
            self._has_ended.set()

    def exchange(self, messages: dict[int, bytes]) -> dict[int, bytes]:
        """Sends each of `messages` to its rank, and returns those ranks' messages to this one."""
        store = self._store
        keys = {peer: f"from-{peer}-to-{self._rank}" for peer in messages}

        def swap() -> dict[int, bytes]:
            for peer, message in messages.items():
                store.set(f"from-{self._rank}-to-{peer}", message)
            # The store's own wait would keep the program's other threads from using it.
            while not store.check(list(keys.values())):
                if self._has_ended.wait(self._pause()):
                    return {}
            return {peer: bytes(store.get(key)) for peer, key in keys.items()}

        return self._await(swap)

    def look_for_failure(self) -> None:
        """Raises RankTimeoutError if the store has said that a rank gave up. It does not wait."""
        if self._look is None and time.monotonic() > self._next_look:
            self._look = self._start_asking(_reason_in)
        elif self._look is not None and self._look.ends_within(0):
            look, self._look = self._look, None
            self._next_look = time.monotonic() + 4 * self._pause()
            if reason := look.take_result():
                raise RankTimeoutError(reason)

    def _pause(self) -> float:
        return pause_after(time.monotonic() - self._started)

    def _await(self, function: Callable[[], _T]) -> _T:
        """Returns `function()`, or raises RankTimeoutError if a rank or the store fails first."""
        call = BlockingCall(function)
        while not call.ends_within(POLL_SECONDS):
            self.look_for_failure()
            if time.monotonic() > self._started + self._timeout:
                raise RankTimeoutError(
                    f"rank {self._rank} waited {self._timeout:g} s for the addresses of other "
                    "ranks. Look at their output, and at the host of the process group's store."
                )
        try:
            return call.take_result()
        except RuntimeError as error:
            raise lost_store(error, self._rank) from None

    def _give_up(self, reason: str) -> str:
        """Tells the other ranks of `reason`. Returns the reason of the first rank that gave up."""
        first = self._ask(lambda store: bytes(store.compare_set(_GAVE_UP, "", reason)).decode())
        return first or reason

    def _start_asking(self, question: Callable[[Any], str | None]) -> BlockingCall[str | None]:
        store = self._store

        def ask() -> str | None:
            # The store may have gone with the rank that served it.
            with contextlib.suppress(RuntimeError):
                return question(store)
            return None

        return BlockingCall(ask)

    def _ask(self, question: Callable[[Any], str | None]) -> str | None:
        """Returns `question(store)`, or None if the store does not answer soon."""
        call = self._start_asking(question)
        return call.take_result() if call.ends_within(STORE_ANSWER_SECONDS) else None


def _reason_in(store: Any) -> str | None:
    """Returns why another rank has given up, if one has."""
    return bytes(store.get(_GAVE_UP)).decode() if store.check([_GAVE_UP]) else None
