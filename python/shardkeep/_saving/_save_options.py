"""The options of one save, which every function that saves hands on as one value."""

import time
from dataclasses import dataclass, field
from typing import SupportsFloat

from shardkeep._base._arguments import Patterns
from shardkeep._base._progress import Progress


@dataclass(frozen=True, kw_only=True)
class SaveOptions:
    """The keywords of `save`, `async_save` and `Run.save`, whose docstrings explain them.

    They are not checked here, since a bad value on one rank has to become an error on all ranks.
    """

    overwrite: bool = False
    include: Patterns | None = None
    exclude: Patterns = ()
    take_first: Patterns = ()
    metric: SupportsFloat | None = None
    progress: Progress = None
    background_copy: bool = False
    # The moment at which the user's call began, from which the report counts its seconds.
    started: float = field(default_factory=time.monotonic)
