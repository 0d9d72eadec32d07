"""Keeps a data loader's workers alive while their rank saves and stops after a signal.

torchrun and SLURM signal all processes of a rank. A worker that died of it would make torch raise
in the rank, before that has saved. Each worker sets its own handler for SIGTERM as it starts, and
torch has no hook after that but the user's `worker_init_fn`. So in a forked child, the function
that sets the handler is wrapped. Unless the parent is catching the signals, nothing changes.
"""

import os
import sys
from typing import Any

from shardkeep import _core

_expected_by = 0  # The id of the process that has made a Run.


def expect() -> None:
    """Protects the workers that are forked from now on from the signals that stop a run."""
    global _expected_by
    _core.expect_children()
    _expected_by = os.getpid()


def _after_fork() -> None:
    handling: Any = sys.modules.get("torch.utils.data._utils.signal_handling")
    set_handlers = getattr(handling, "_set_worker_signal_handlers", None)
    if _expected_by != os.getppid() or set_handlers is None:
        return

    def set_and_shield() -> None:
        set_handlers()
        _core.shield_child()

    handling._set_worker_signal_handlers = set_and_shield


os.register_at_fork(after_in_child=_after_fork)
