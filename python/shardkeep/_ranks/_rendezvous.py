"""Lets the ranks find each other in torch's store before they connect.

Rank 0 opens a rendezvous under a new number, the others count themselves in, and rank 0 closes it
when all are there. torchrun's store can outlive an attempt, with a rendezvous that ended at any
point. That does no harm: a rank ignores one that was closed before it came, and nobody closes the
others.
"""

import threading
import time
from typing import Any

from shardkeep import _core
from shardkeep._base._blocking import BlockingCall
from shardkeep._base._errors import Error, RankTimeoutError

STORE_ANSWER_SECONDS = 1.0  # A wait that has failed goes on this long, to hear from the store.

_NEWEST = "newest-rendezvous"
_CLOSED = 1 << 40  # Rank 0 closes a rendezvous by adding this to its count of ranks.


def rendezvous(store: Any, rank: int, size: int, timeout: float) -> int:
    """Waits for all ranks, and returns a number that no earlier rendezvous in `store` has had."""
    participant = _Participant(store, size, timeout)
    call = BlockingCall(participant.lead if rank == 0 else participant.follow)
    try:
        call.ends_within(timeout)
    finally:
        participant.given_up.set()
        has_ended = call.ends_within(STORE_ANSWER_SECONDS)
    if not has_ended:
        raise RankTimeoutError(
            f"the ranks could not meet within {timeout:g} s, because the process group's store "
            "does not answer. Look at its host, which is usually that of rank 0."
        )
    try:
        number = call.take_result()
    except RuntimeError as error:
        raise lost_store(error, rank) from None
    if number is None:
        raise RankTimeoutError(
            f"{participant.absent} did not come within {timeout:g} s. Every rank must make this "
            "call; for one by itself, give process_group=shardkeep.ALONE."
        )
    return number


def lost_store(error: RuntimeError, rank: int) -> RankTimeoutError:
    """Returns the exception for a call to the store that has failed with `error`."""
    try:
        _core.require_descriptors(rank)  # A store in a file opens that for each call.
    except Error as cause:
        return RankTimeoutError(str(cause))
    return RankTimeoutError(
        f"lost the process group's store ({error}). Look at the output of rank 0."
    )


def pause_after(waited: float) -> float:
    """Returns the seconds until a rank that has waited for `waited` asks the store again."""
    return min(0.001 + waited / 4, 0.25)


class _Participant:
    """One rank's part in a rendezvous.

    Rank 0 calls `lead`, and the others call `follow`. Both return the number of the rendezvous, or
    None if the rank has given up.
    """

    def __init__(self, store: Any, size: int, timeout: float) -> None:
        self.given_up = threading.Event()
        self.absent = f"some of the {size} ranks"
        self._store, self._size, self._timeout = store, size, timeout
        self._started = time.monotonic()

    def lead(self) -> int | None:
        number: int = self._store.add(_NEWEST, 1)
        while (count := self._add(number, 0) + 1) < self._size:
            self.absent = f"{self._size - count} of {self._size} ranks"
            if not self._pause():
                return None
        self._add(number, _CLOSED)
        return number

    def follow(self) -> int | None:
        seen = joined = 0
        while True:
            newest = self._store.add(_NEWEST, 0)
            if joined and self._add(joined, 0) >= _CLOSED:
                return joined
            if newest != seen:
                seen = newest
                joined = newest if self._add(newest, 1) < _CLOSED else 0
            if not self._pause():
                if joined:
                    self._add(joined, -1)
                else:
                    self.absent = f"rank 0 of {self._size}"
                return None

    def _add(self, number: int, amount: int) -> int:
        """Adds `amount` to the count of ranks at the rendezvous `number`, and returns the new
        count.
        """
        count: int = self._store.add(f"ranks-at/{number}", amount)
        return count

    def _pause(self) -> bool:
        """Sleeps longer the longer it has waited. Returns whether the rank is still to wait."""
        waited = time.monotonic() - self._started
        return waited < self._timeout and not self.given_up.wait(pause_after(waited))
