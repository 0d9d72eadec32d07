"""Runs a command for a limited time, and then ends every process that the command has started.

Usage: supervisor.py SECONDS COMMAND...

The command is also ended when standard input is closed, and so when the runner dies. The exit
status is the command's as a shell gives it, or else TIMED_OUT or STOPPED.
"""

import contextlib
import ctypes
import os
import resource
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

TIMED_OUT = 124
STOPPED = 125
_NOT_STARTED = 127
_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.02
_GRACE_SECONDS = 5  # A process that is stuck in a driver may outlast even SIGKILL.


def _children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):  # The process may have ended meanwhile.
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


def _end_descendants() -> None:
    """Kills this process's children until there are none, since it inherits each one's own."""
    deadline = time.monotonic() + _GRACE_SECONDS
    while children := _children():
        if time.monotonic() > deadline:
            print(f"The processes {children} do not end on SIGKILL.")
            return
        for child in children:
            os.kill(child, signal.SIGKILL)
        time.sleep(_POLL_SECONDS)
        for child in children:
            os.waitpid(child, os.WNOHANG)


def _wait(process: "subprocess.Popen[bytes]", seconds: float) -> int:
    deadline = time.monotonic() + seconds
    while (status := process.poll()) is None:
        if select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
            return STOPPED
        if time.monotonic() > deadline:
            process.send_signal(signal.SIGABRT)  # Python's fault handler prints where it hangs.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
            return TIMED_OUT
    return status if status >= 0 else 128 - status


def _supervise(seconds: float, command: list[str]) -> int:
    # Orphans then become our children, even those that have started a session of their own.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core with a GPU's memory takes minutes.
    try:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    except OSError as error:
        print(f"{command[0]} cannot be started: {error.strerror}. Install it, or put it on PATH.")
        return _NOT_STARTED
    try:
        return _wait(process, seconds)
    finally:
        _end_descendants()


if __name__ == "__main__":
    sys.exit(_supervise(float(sys.argv[1]), sys.argv[2:]))
