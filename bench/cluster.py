"""Counts file system calls, and times work on storage where each call costs milliseconds.

Usage: cluster.py BIN DIRECTORY ROUNDS

Each function in MEASUREMENTS yields rows, which are printed beside their limits.
"""

import json
import math
import os
import shutil
import statistics
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/cli"))

from slow_storage import Calls, SlowStorage, fill_run

DELAY_MS = 5
RANKS = 32
ONE_STEP = "import numpy, shardkeep; shardkeep.save({'w': numpy.zeros(4)}, 'step')"
SAVES = """
import sys, json, numpy, shardkeep
run = shardkeep.Run("run", **json.loads(sys.argv[1]))
state = {"w": numpy.zeros(4)}
run.resume(state)
for step in range(1_000_001, 1_000_008):
    run.save(step, state, metric=step)
"""


@dataclass
class Row:
    title: str
    measured: float
    limit: float
    note: str = ""


@dataclass
class Bench:
    bin: Path
    rounds: int

    def run(self, command: Sequence[str | Path], delay_ms: float = 0) -> tuple[float, Calls]:
        """Returns the seconds that `command` takes, and its calls in the working directory."""
        storage = SlowStorage(self.bin, ".", delay_ms)
        start = time.perf_counter()
        subprocess.run([*storage.prefix(), *command], stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - start, storage.take()

    def cut(self, shards: int) -> None:
        """Writes 64 MB in 20 tensors to "cut", with some rows of each in every shard."""
        shape, size = [2000, 400], 3_200_000
        header = {
            f"w{i:02}": {"dtype": "F32", "shape": shape, "data_offsets": [i * size, (i + 1) * size]}
            for i in range(20)
        }
        text = json.dumps(header).encode()
        whole = Path("whole.safetensors")
        whole.write_bytes(struct.pack("<Q", len(text)) + text + os.urandom(20 * size))
        layout = ["--layout", f"dp={shards}", "--overwrite"]
        self.run([self.bin / "shardkeep", "reshard", whole, "cut", *layout])

    def merge(self, *before: str, delay_ms: float = 0) -> tuple[float, Calls]:
        Path("out.safetensors").unlink(missing_ok=True)
        arguments = ["convert", "cut", "out.safetensors"]
        return self.run([*before, self.bin / "shardkeep", *arguments], delay_ms)


def opens_of_a_merge(bench: Bench) -> Iterator[Row]:
    shards = 2000
    bench.cut(shards)
    title = f"Opens to merge {shards:,} shards"
    yield Row(title, bench.merge()[1].shard_opens, 2 * shards)
    _, calls = bench.merge("bash", "-c", 'ulimit -n 256 && exec "$@"', "bash")
    yield Row(f"{title}, under ulimit -n 256", calls.shard_opens, 2 * shards)


def time_of_a_merge(bench: Bench) -> Iterator[Row]:
    seconds = {}
    for shards in 1, 200:
        bench.cut(shards)
        times = [bench.merge(delay_ms=DELAY_MS)[0] for _ in range(bench.rounds)]
        seconds[shards] = statistics.median(times)
    yield Row(
        f"Merging 200 shards with {DELAY_MS} ms for each call, in times one shard",
        seconds[200] / seconds[1],
        2.5,
        f"{seconds[200]:.2f} s against {seconds[1]:.2f} s",
    )


def calls_of_a_save(bench: Bench) -> Iterator[Row]:
    bench.run([sys.executable, "-c", ONE_STEP])
    for retention in {}, {"keep": 2, "keep_every": 10, "keep_best": 1}:
        counts = {}
        for length in 50, 5000:
            fill_run(Path("run"), Path("step"), range(10, 10 * length + 1, 10))
            _, calls = bench.run([sys.executable, "-c", SAVES, json.dumps(retention)])
            counts[length] = len(calls.by_save()[-1])
            shutil.rmtree("run")
        title = "Calls for one save into a run of 5,000 steps" + (
            ", with retention" * bool(retention)
        )
        yield Row(title, counts[5000], counts[50], "the limit is a run of 50")


def many_ranks(bench: Bench, ranks: int, *formats: str) -> tuple[list[Any], Calls]:
    """Returns the lines that many_ranks.py prints, and the calls of all its ranks."""
    (directory := Path(f"ranks-{ranks}")).mkdir()
    storage = SlowStorage(bench.bin, directory)
    script = Path(__file__).with_name("many_ranks.py")
    command = [*storage.prefix(), sys.executable, str(script), str(ranks), *formats]
    output = subprocess.check_output(command, cwd=directory)
    return [json.loads(line) for line in output.splitlines()], storage.take()


def loads_of_many_ranks(bench: Bench) -> Iterator[Row]:
    (*loads, last), calls = many_ranks(bench, RANKS, "native", "safetensors", "torch.save", "DCP")
    for load in loads:
        own = Calls(call for call in calls if load["start_ns"] <= call.start_ns <= load["end_ns"])
        if (load["format"], load["layout"]) == ("native", "replicas"):
            yield Row(f"Shard opens when {RANKS} ranks load replicas", own.shard_opens, 4 * RANKS)
        title = f"Bytes that {RANKS} ranks read for {load['layout']} of {load['format']}"
        yield Row(f"{title}, in times the state", own.bytes_read / load["size_bytes"], 1.2)
    few = 16  # With fewer ranks, rank 0 does not yet have all its children in the tree.
    sockets = many_ranks(bench, few, "native")[0][-1]["sockets"]
    yield Row(
        f"Most sockets on one of {RANKS} Python ranks",
        last["sockets"],
        sockets * math.log2(RANKS) / math.log2(few),
        f"the limit grows with log N from {sockets} on {few} ranks",
    )


MEASUREMENTS: list[Callable[[Bench], Iterator[Row]]] = [
    opens_of_a_merge,
    time_of_a_merge,
    calls_of_a_save,
    loads_of_many_ranks,
]


def main(bench: Bench, directory: Path) -> None:
    print(f"{'Gentle on a cluster':72}{'measured':>10}{'limit':>10}")
    for measure in MEASUREMENTS:
        (scratch := directory / measure.__name__).mkdir()
        os.chdir(scratch)
        for row in measure(bench):
            verdict = "met" if row.measured <= row.limit else "MISSED"
            figures = f"{round(row.measured, 2):10,}{row.limit:10,}"
            print(f"  {row.title:70}{figures}  {verdict:8}{row.note}".rstrip(), flush=True)
        os.chdir(directory)
        shutil.rmtree(scratch)


if __name__ == "__main__":
    main(Bench(Path(sys.argv[1]).resolve(), int(sys.argv[3])), Path(sys.argv[2]).resolve())
