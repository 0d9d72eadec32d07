"""Lets any rank wait for an asynchronous save, of whose name and links only rank 0 knows.

Rank 0 says in the process group's store when it is done, so no rank needs another to wait too.
"""

import os
import uuid
from typing import Any

import torch.distributed as dist

from shardkeep._adapters._lightning import _files
from shardkeep._adapters._lightning._patching import plugin_of
from shardkeep._base._errors import IoError
from shardkeep._state import _loaders

_awaited: list[tuple[Any, str]] = []  # The store and the key of the latest announcement, if any.
os.register_at_fork(after_in_child=_awaited.clear)


def _is_asynchronous(strategy: Any) -> bool:
    return bool((plugin := plugin_of(strategy)) and plugin.asynchronous)


def announce(strategy: Any) -> None:
    """Makes `wait` cover all that rank 0 has asked for so far. It is collective."""
    if not _is_asynchronous(strategy) or _loaders.job_size() == 1:
        return
    key = strategy.broadcast(f"shardkeep/lightning/{uuid.uuid4().hex}")
    store = dist.distributed_c10d._get_default_store()
    if strategy.is_global_zero:
        _files.when_done(lambda error: store.set(key, "" if error is None else repr(error)))
    else:
        _awaited[:] = [(store, key)]


def wait() -> None:
    """Returns once the last save has its name and its links. It is not collective."""
    _files.wait()
    if not _awaited:
        return
    store, key = _awaited.pop()
    try:
        failure = store.get(key).decode()
    except RuntimeError as error:
        raise IoError(f"rank 0 has not said whether the last save is whole: {error}") from error
    if failure:
        raise IoError(f"the last save has failed on rank 0: {failure}")


def on_all_ranks(strategy: Any) -> None:
    """Waits as `wait` does, but on all ranks together, so that rank 0 may leave afterwards."""
    _files.wait()
    if _is_asynchronous(strategy):
        strategy.barrier("shardkeep")
        _awaited.clear()
