"""`watch`, which follows the steps of a run from another process."""

import operator
from collections.abc import Iterator

from shardkeep import _core
from shardkeep._base import _arguments
from shardkeep._base._arguments import PathLike
from shardkeep._base._errors import InvalidArgumentError
from shardkeep._ranks import _session

_LONGEST_SECONDS = 1e9


def watch(
    path: PathLike, *, timeout: float | None = None, after: int | None = None
) -> Iterator[int]:
    """Yields the complete steps of a run, and then each new one as it commits.

    The run need not exist yet. A number comes again if it is saved again, and numbers fall if the
    job goes back. A step that is pruned or abandoned before its turn is passed over. The call is
    not collective, and changes nothing on disk.

    Args:
        timeout: The iteration ends once it has waited this many seconds for a step. By default it
            waits for ever, and with 0 it yields only what is there.
        after: Steps up to this one are passed over if they are there at the call.
    """
    if timeout is not None and not timeout >= 0:
        raise InvalidArgumentError(f"timeout is {timeout}. Give 0 or more seconds, or None.")
    seconds = _LONGEST_SECONDS if timeout is None else min(timeout, _LONGEST_SECONDS)
    last_seen = None if after is None else operator.index(after)
    watcher = _core.Watcher(_session.alone().core, _arguments.absolute(path), last_seen)

    def steps() -> Iterator[int]:
        while (step := watcher.next(int(seconds * 1000))) is not None:
            yield step

    return steps()
