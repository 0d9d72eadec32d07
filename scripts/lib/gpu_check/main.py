"""Runs Shardkeep's tests and benchmarks on GPU 0, and writes gpu-report.txt as it goes.

Each part is cut off in under 8 minutes. Runs into one directory add up. The exit status is 0 if no
suite of this run fails, 1 if any does, 2 for wrong arguments, and 3 if none fails but a figure
misses its target.
"""

import argparse
import dataclasses
import os
import time
from fnmatch import fnmatchcase
from pathlib import Path

from gpu_check import machine
from gpu_check.parts import parts_of
from gpu_check.report import Report
from gpu_check.runner import Runner
from gpu_check.suite import Part


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    add = parser.add_argument
    add(
        "parts", nargs="*", metavar="PART", help="a part, or PART/SUITE with wildcards; all if none"
    )
    add("--list", action="store_true", help="list the parts and their suites, and run nothing")
    add("--rehearse", action="store_true", help="try the pack without a GPU, at tiny sizes")
    add("--out", type=Path, default=".", metavar="DIRECTORY", help="where the report goes")
    add(
        "--storage", type=Path, metavar="DIRECTORY", help="where benchmarks save; /dev/shm if unset"
    )
    add("--jobs", type=int, metavar="N", help="how many suites of tests run at once")
    return parser


def select(parts: list[Part], names: list[str]) -> list[Part]:
    """Returns what `names` choose, in the order in which they name the parts.

    Raises LookupError for a name that matches nothing.
    """
    by_name = {part.name: part for part in parts}
    patterns: dict[str, list[str]] = {}
    for name in names or by_name:
        part, _, pattern = name.partition("/")
        if part not in by_name:
            raise LookupError(f"there is no part '{part}'. The parts are: {', '.join(by_name)}.")
        if pattern and not any(fnmatchcase(each.name, pattern) for each in by_name[part].suites):
            raise LookupError(f"no suite matches '{name}'. --list shows the suites.")
        patterns.setdefault(part, []).append(pattern or "*")
    chosen = []
    for part, wanted in patterns.items():
        suites = [s for s in by_name[part].suites if any(fnmatchcase(s.name, w) for w in wanted)]
        chosen.append(dataclasses.replace(by_name[part], suites=suites))
    return chosen


def main(pack: Path, arguments: list[str]) -> int:
    """Runs the pack in the directory `pack`, and returns the exit status."""
    parser = _parser()
    options = parser.parse_intermixed_args(arguments)
    if options.jobs is not None and options.jobs < 1:
        parser.error("--jobs must be at least 1.")
    out, storage = options.out.resolve(), (options.storage or machine.default_storage()).resolve()
    if not (storage.is_dir() and os.access(storage, os.W_OK)):
        parser.error(f"{storage} is no directory that you can write. Give --storage one.")
    parts = parts_of(pack, options.rehearse, out)
    try:
        chosen = select(parts, options.parts)
    except LookupError as error:
        parser.error(str(error))
    if options.list:
        for part in chosen:
            suites = (f"  {part.name}/{suite.name}" for suite in part.suites)
            print(f"{part.name}: {part.purpose}", *suites, sep="\n")
        return 0

    commit = (pack / "commit.txt").read_text().strip()
    now = time.strftime("%F %T UTC", time.gmtime())
    run = f"Shardkeep {commit}, {now}\n{machine.describe(pack, storage)}"
    try:
        names = {part.name: [suite.name for suite in part.suites] for part in parts}
        report = Report(out, names, options.rehearse, run)
    except OSError as error:
        parser.error(f"{out}: {error.strerror}. Give --out a directory that you can write.")
    print(run, flush=True)
    Runner(report, options.jobs or min(8, (machine.cores() + 1) // 2), storage).run(chosen)
    print(f"\n{report.summary()}\nThe report is {report.path}")
    return 1 if report.has_failure() else 3 if report.misses_target() else 0
