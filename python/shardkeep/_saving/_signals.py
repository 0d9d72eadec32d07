"""Gives back the signals that a Run has caught, without losing a save or a traceback."""

import os
import signal
import sys
import traceback

from shardkeep import _core, _writer
from shardkeep._base._blocking import BlockingCall


class Signals:
    """The signals that one Run catches.

    When the engine gives them back, it sends again any that `should_stop` has not reported. That
    may end the process, so saves and output must be finished first.
    """

    def __init__(self, run: _core.Run) -> None:
        self._run = run
        self._process = os.getpid()
        self._flags: dict[int, _core.SignalFlag] = {}
        self._has_returned_true = False

    def should_stop(self) -> bool:
        if not self._flags:
            numbers = signal.SIGTERM, signal.SIGUSR1
            self._flags = {number: _core.SignalFlag(number) for number in numbers}
        self._has_returned_true = self._run.should_stop()
        return self._has_returned_true

    def release(self, error: BaseException | None = None) -> None:
        """Gives the signals back.

        `error`, the exception under way, is printed if a signal ends the process.
        """
        try:
            if self._ends_process():
                if error is not None and not isinstance(error, SystemExit):
                    traceback.print_exception(error)
                _writer.finish_saves()
                sys.stdout.flush()
                sys.stderr.flush()
        finally:
            self._flags = {}
            self._run.release_signals()

    def __del__(self) -> None:
        # The engine's Run outlives the package's for as long as nobody has waited for its save.
        if self._ends_process() and _writer.is_saving():
            BlockingCall(self.release)  # The collector may be running on that save's own thread.
        elif self._flags:
            self.release()

    def _ends_process(self) -> bool:
        """Returns whether giving the signals back would end the process."""
        if not self._flags or self._has_returned_true or self._process != os.getpid():
            return False
        return any(
            flag.has_come() and signal.getsignal(number) == signal.SIG_DFL
            for number, flag in self._flags.items()
        )
