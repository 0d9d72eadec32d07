"""Simulates Ctrl-C, or the death of a process, in the middle of a call."""

import contextlib
import os
import resource
import signal
import threading

import pytest


@contextlib.contextmanager
def interrupted_soon(after_s=0.5):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(after_s, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        yield


def kill_at_next_large_write(size):
    """Makes SIGXFSZ end this process as soon as it writes beyond `size` bytes of any file."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
