"""Keeping Python's cycle collector out of a walk over a state."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """A walk makes a few objects for each tensor, which live until the call ends. The collector
    would go over those, and now and then over all of the program's, in vain: with 50,000 tensors,
    for half of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
