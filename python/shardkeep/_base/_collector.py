"""Keeps Python's cycle collector from running during a walk over a state."""

import contextlib
import gc
import os
from collections.abc import Iterator

_is_paused = False


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Turns the cycle collector off for the block.

    A walk makes a few objects for each tensor, which live until the call ends. The collector would
    visit those, and now and then all of the program's, in vain. With 50,000 tensors that takes half
    of the time.
    """
    global _is_paused
    if not gc.isenabled():
        yield
        return
    _is_paused = True
    gc.disable()
    try:
        yield
    finally:
        _resume()


def _resume() -> None:
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


os.register_at_fork(after_in_child=_resume)
