"""Runs the ranks of a benchmark as forked processes, so that torch is imported only once."""

import multiprocessing
import multiprocessing.connection
from collections.abc import Callable


def run_ranks(size: int, function: Callable[..., None], *args: object) -> bool:
    """Calls `function(rank, *args)` on each rank. If one fails, kills all and returns False."""
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=function, args=(rank, *args)) for rank in range(size)]
    for rank in ranks:
        rank.start()
    while waiting := [rank.sentinel for rank in ranks if rank.exitcode is None]:
        multiprocessing.connection.wait(waiting)
        if any(rank.exitcode for rank in ranks):
            for rank in ranks:
                rank.kill()
            return False
    return True
