"""Finds out whether all ranks make a call, or only the first.

Under DDP, Accelerator.save_state() works either way, and programs do both.
"""

import time
from collections import Counter
from typing import Any

import torch.distributed as dist

_PATIENCE_SECONDS = 15.0
_POLL_SECONDS = 0.002
_ALL, _FIRST = "all", "first"
_OTHERS_CALL = "others call"


class Callers:
    def __init__(self) -> None:
        self._calls: Counter[str] = Counter()
        self._was_alone = False

    def are_all(self, call: str) -> bool:
        """Returns the same on all ranks that make `call`, however late they come.

        The first rank waits a while for any other. Once it has been alone, it waits no more unless
        another rank has come too late.
        """
        c10d: Any = dist.distributed_c10d
        store = c10d.PrefixStore("shardkeep/callers", c10d._get_default_store())
        self._calls[call] += 1
        key = f"{self._calls[call]}/{call}"
        if dist.get_rank() != 0:
            store.set(_OTHERS_CALL, "")
            return bool(store.compare_set(key, "", _ALL).decode() == _ALL)
        is_hopeless = self._was_alone and not store.check([_OTHERS_CALL])
        deadline = time.monotonic() + (0 if is_hopeless else _PATIENCE_SECONDS)
        while time.monotonic() < deadline and not store.check([key]):
            time.sleep(_POLL_SECONDS)
        self._was_alone = store.compare_set(key, "", _FIRST).decode() == _FIRST
        return not self._was_alone
