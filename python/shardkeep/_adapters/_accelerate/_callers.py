"""Finds out whether all ranks make a call, or only some.

Under DDP, programs call Accelerator.save_state() on all ranks, on the first, or on each host's.
"""

import os
import time
from collections import Counter
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardkeep._base._errors import RankTimeoutError
from shardkeep._ranks._session import DEFAULT_TIMEOUT

_PATIENCE_SECONDS = 15.0
_POLL_SECONDS = 0.002


class Callers:
    """Counts the ranks that make a call. Rank 0 decides each round, through torch's store."""

    def __init__(self) -> None:
        self._calls: Counter[str] = Counter()
        self._last_round: int | None = None

    def are_all(self, call: str) -> bool:
        """Returns whether all ranks make `call`. Each gets the same answer, however late it
        comes.
        """
        c10d: Any = dist.distributed_c10d
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = c10d.PrefixStore(f"shardkeep/callers/{attempt}", c10d._get_default_store())
        self._calls[call] += 1
        decided = f"decided/{self._calls[call]}/{call}"
        number = store.add("round", 0)
        if dist.get_rank() == 0:
            return self._decide(store, number, decided)
        if store.check([decided]):
            number = int(store.get(decided))
        store.add(f"arrived/{number}", 1)
        try:
            store.wait([f"verdict/{number}"], timedelta(seconds=DEFAULT_TIMEOUT))
        except RuntimeError as error:
            raise RankTimeoutError(
                f"{call}: rank 0 has not come to save this. Call save_state() there too."
            ) from error
        return bool(store.get(f"verdict/{number}"))

    def _decide(self, store: Any, number: int, decided: str) -> bool:
        """Decides the round `number` on rank 0.

        It waits a while for the other ranks, unless some never came to the last round.
        """

        def have_come(to_round: int) -> bool:
            return bool(store.add(f"arrived/{to_round}", 0) >= dist.get_world_size() - 1)

        expects = self._last_round is None or have_come(self._last_round)
        deadline = time.monotonic() + _PATIENCE_SECONDS * expects
        while not (are_all := have_come(number)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        store.set(f"verdict/{number}", "all" * are_all)
        if not are_all:
            store.set(decided, str(number))
        store.add("round", 1)
        self._last_round = number
        return are_all
