"""Delays and counts the file system calls under a directory, with tests/slow_storage.cc.

    storage = SlowStorage(BIN, "data", delay_ms=5)
    shardkeep("verify", "data/step", under=storage.prefix())
    print(storage.take().shard_opens)

The prefix also works after mpirun's options, and before torchrun or python. The benchmarks use this
module too, so it does not import pytest.
"""

import os
import re
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Call(NamedTuple):
    kind: str  # Such as "open", "stat", "read" or "readdir". The library's source has them all.
    rank: int  # The rank that mpirun or torchrun gave the process, or -1.
    size_bytes: int
    start_ns: int  # The times are those of time.monotonic_ns().
    end_ns: int
    path: str
    pid: int


class Calls(list[Call]):
    def kinds(self) -> Counter[str]:
        return Counter(call.kind for call in self)

    def on(self, pattern: str) -> "Calls":
        """Returns the calls in whose path the regular expression `pattern` is found."""
        return Calls(call for call in self if re.search(pattern, call.path))

    def by_process(self) -> dict[int, "Calls"]:
        processes: dict[int, Calls] = {}
        for call in self:
            processes.setdefault(call.pid, Calls()).append(call)
        return processes

    def by_save(self) -> list["Calls"]:
        """Returns the calls of each save into a run but the last, with the pruning that follows it.

        A save begins where its step's directory is first named.
        """
        made = {call.path for call in self if call.kind == "mkdir"}
        saves: list[Calls] = []
        for call in self:
            if call.path in made and re.search(r"/step-\d+$", call.path):
                made.remove(call.path)
                saves.append(Calls())
            if saves:
                saves[-1].append(call)
        return saves[:-1]

    @property
    def shard_opens(self) -> int:
        return self.on(r"/shard-[^/]*\.h5$").kinds()["open"]

    @property
    def bytes_read(self) -> int:
        """Bytes that are read through a mapping are not among these."""
        return sum(call.size_bytes for call in self if call.kind == "read")


def fill_run(run: Path, checkpoint: Path, steps: Iterable[int]) -> None:
    """Makes a long run quickly, from links to a checkpoint that records no step number."""
    files = list(checkpoint.iterdir())
    for step in steps:
        (directory := run / f"step-{step:08}").mkdir(parents=True)
        for file in files:
            os.link(file, directory / file.name)


class SlowStorage:
    """With `network`, statfs reports NFS for the directory, so Shardkeep reads no mappings."""

    def __init__(
        self, bin_directory: Path, directory: Path | str, delay_ms: float = 0, network: bool = True
    ) -> None:
        library = Path(bin_directory, "libslow_storage.so").resolve(strict=True)
        self._logs = Path(tempfile.mkdtemp(prefix="slow-storage-"))
        weakref.finalize(self, shutil.rmtree, self._logs, ignore_errors=True)
        self._taken_bytes: Counter[Path] = Counter()
        self.variables = {
            "LD_PRELOAD": str(library),
            "SLOW_STORAGE_DIRECTORY": os.path.realpath(directory),
            "SLOW_STORAGE_DELAY_US": str(round(1000 * delay_ms)),
            "SLOW_STORAGE_LOGS": str(self._logs),
            "SLOW_STORAGE_NETWORK": str(int(network)),
        }

    def prefix(self) -> list[str]:
        """Returns the words to put before a command, so that it and its children are affected."""
        return ["env", *(f"{name}={value}" for name, value in self.variables.items())]

    def take(self) -> Calls:
        """Returns the calls of all processes since the last take(), in the order of their starts.

        The processes may still be running, or may have been killed.
        """
        calls = Calls()
        for log in self._logs.iterdir():
            text = log.read_bytes()[self._taken_bytes[log] :]
            text = text[: text.rfind(b"\n") + 1]
            self._taken_bytes[log] += len(text)
            for line in text.splitlines():
                kind, rank, size, start, end, path = os.fsdecode(line).split("\t", 5)
                calls.append(
                    Call(kind, int(rank), int(size), int(start), int(end), path, int(log.name))
                )
        calls.sort(key=lambda call: call.start_ns)
        return calls
