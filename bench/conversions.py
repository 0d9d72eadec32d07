"""Times whole conversions beside the tools that they replace, and beside a plain durable copy.

Usage: conversions.py SHARDKEEP DIRECTORY ROUNDS
"""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from disk import warm, write_direct
from race import OURS, Sample, race, report

JOBS = Path(__file__).resolve().parents[1] / "tests/cli"

DCP_TO_TORCH = (
    "from torch.distributed.checkpoint.format_utils import dcp_to_torch_save as convert;"
    "convert('dcp', 'out')"
)
LIST_DCP = (
    "from torch.distributed.checkpoint import FileSystemReader as Reader;"
    "print(*Reader('dcp').read_metadata().state_dict_metadata, sep='\\n')"
)


def run(*command: str | Path) -> Sample:
    meter = ["time", "--format=%M", "--output=peak_kib"]
    start = time.perf_counter()
    result = subprocess.run([*meter, *command], capture_output=True, text=True, check=False)
    seconds = time.perf_counter() - start
    if result.returncode != 0:
        sys.exit(f"{command} failed:\n{result.stderr}")
    return Sample(seconds, int(Path("peak_kib").read_text()) / 1024)


def durable_copy(source: Path) -> Sample:
    """Times a copy of the cached `source` to the disk, by plain system calls with O_DIRECT."""
    start = time.perf_counter()
    reader = os.open(source, os.O_RDONLY)
    write_direct(Path("out"), source.stat().st_size, lambda to, at: os.preadv(reader, [to], at))
    os.close(reader)
    return Sample(time.perf_counter() - start)


def cleaning_up(contender: Callable[[], Sample]) -> Callable[[], Sample]:
    def once() -> Sample:
        sample = contender()
        shutil.rmtree("out", ignore_errors=True)
        Path("out").unlink(missing_ok=True)
        os.sync()
        return sample

    return once


def race_conversion(
    title: str, ours: Sequence[str], peer: str, theirs: Sequence[str], rounds: int
) -> None:
    """Times two commands that both write to "out". The third word of `ours` is the source."""
    run(*ours)
    copied = Path("out").rename("copied")
    warm(copied)
    warm(Path(ours[2]))
    contenders = {
        "durable copy": cleaning_up(lambda: durable_copy(copied)),
        OURS: cleaning_up(lambda: run(*ours)),
        peer: cleaning_up(lambda: run(sys.executable, *theirs)),
    }
    title += f", {copied.stat().st_size / 1e9:.2f} GB"
    report("Whole processes", title, race(contenders, rounds), "durable copy")
    copied.unlink()


def main(shardkeep: str, directory: str, rounds: int) -> None:
    os.chdir(directory)
    os.environ["DS_ACCELERATOR"] = "cpu"
    run(sys.executable, JOBS / "dcp_job.py", "save", "dcp", "4", "", "1200", "100")
    ours = [shardkeep, "convert", "dcp", "out", "--to", "torch"]
    race_conversion("DCP to torch", ours, "dcp_to_torch_save", ["-c", DCP_TO_TORCH], rounds)
    listers = {
        OURS: lambda: run(shardkeep, "inspect", "dcp"),
        "Python": lambda: run(sys.executable, "-c", LIST_DCP),
    }
    report("Whole processes", "listing DCP", race(listers, rounds), None)
    shutil.rmtree("dcp")

    sizes = ["--vocab", "32000", "--hidden", "1024", "--ffn", "4096", "--layers", "24"]
    for stage in "23":
        job = ["--save", "zero", "--stage", stage, "--steps", "1", *sizes]
        run(sys.executable, JOBS / "deepspeed_job.py", *job)
        ours = [shardkeep, "convert", "zero", "out", "--to", "safetensors", "--master-weights"]
        ours += ["--include", "model.*", "--rename", "model.="]
        theirs = ["zero/zero_to_fp32.py", "zero", "out", "--safe_serialization"]
        race_conversion(f"ZeRO {stage} to safetensors", ours, "zero_to_fp32", theirs, rounds)
        shutil.rmtree("zero")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
