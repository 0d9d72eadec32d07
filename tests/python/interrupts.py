"""Simulates Ctrl-C in the middle of a call."""

import contextlib
import os
import signal
import threading

import pytest


@contextlib.contextmanager
def interrupted_soon(after_s=0.5):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(after_s, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        yield
