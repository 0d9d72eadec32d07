"""Runs clang-tidy on the translation units that have not been found clean before.

Usage, from the root of the checkout: tidy.py BUILD_DIRECTORY CACHE_DIRECTORY JOBS UNIT...

A clean verdict is an empty file in CACHE_DIRECTORY. Its name is a hash of all that clang-tidy's
result depends on, without the checkout's path, so that clones share verdicts. A finding is never
stored. The exit status is 1 if any unit has a finding.
"""

import functools
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

CLANG_TIDY = "clang-tidy-22"
SCAN_DEPS = "clang-scan-deps-22"
OPTIONS = ["--quiet", "--warnings-as-errors=*", "--extra-arg=-Wno-unknown-warning-option"]
# These variables decide which headers count as the system's, in which nothing is reported.
VARIABLES = ["CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"]
# These lines only count suppressed warnings, or the commands of a unit that has several.
NO_FINDING = re.compile(r"(?m)^(\d+ warnings? generated|\[\d+/\d+\] .*Processing file .*)\.\n")
# A verdict that no run has used for this long is deleted.
KEEP_SECONDS = 30 * 24 * 3600

# An entry of compile_commands.json.
Command = dict[str, str]


@dataclass
class Inputs:
    """What clang-tidy reads for one unit."""

    commands: list[Command]
    # The unit and every file that it includes, each by the path under which clang found it.
    files: set[str]


def file_hash(path: str) -> str:
    """Returns the SHA-256 of the file at `path`, or "absent" if there is no such file."""
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except FileNotFoundError:
        return "absent"


def describe_tool() -> list[str]:
    """Returns this script's hash, and the size and date of clang-tidy and each of its libraries."""
    program = shutil.which(CLANG_TIDY) or sys.exit(f"{CLANG_TIDY} is missing. Run scripts/setup.")
    linked = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
    parts = map(os.stat, [program, *re.findall(r"=> (.+) \(", linked)])
    return [file_hash(__file__), *(f"{part.st_size} {part.st_mtime_ns}" for part in parts)]


def find_inputs(build: Path, units: list[str], jobs: int) -> dict[str, Inputs]:
    """Returns the inputs of each unit that has a compile command and can be preprocessed.

    Every run searches for the includes anew, so a new header that hides an old one is noticed.
    """
    commands = defaultdict(list)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if entry["file"] in units:
            commands[entry["file"]].append(entry)
    with tempfile.NamedTemporaryFile("w") as database:
        # clang-tidy defines this macro.
        entries = [entry for each in commands.values() for entry in each]
        json.dump(
            [e | {"command": e["command"] + " -D__clang_analyzer__"} for e in entries], database
        )
        database.flush()
        # Only the format of makefiles also lists the files that __has_include has found.
        scan = [
            SCAN_DEPS,
            f"-compilation-database={database.name}",
            "-format=make",
            "-j",
            str(jobs),
        ]
        # A unit that fails here is missing from the output, and clang-tidy reports its error.
        output = subprocess.run(scan, capture_output=True, text=True).stdout
    scans = defaultdict(list)
    for rule in output.replace("\\\n", " ").splitlines():
        words = re.findall(r"(?:\\ |\S)+", rule.partition(": ")[2])
        files = [re.sub(r"\\([ #])", r"\1", word).replace("$$", "$") for word in words]
        scans[files[0]].append(files)
    return {
        unit: Inputs(commands[unit], set().union(*files))
        for unit, files in scans.items()
        if len(files) == len(commands[unit])
    }


def verdict_name(inputs: Inputs, tool: list[str], hash_of: Callable[[str], str]) -> str:
    """Returns the name under which a clean verdict on `inputs` is stored."""
    # Some checks take their options from the settings that lie nearest to each header.
    directories = {parent for file in inputs.files for parent in Path(file).parents}
    settings = {str(directory / ".clang-tidy") for directory in directories}
    facts = [json.dumps(command, sort_keys=True, ensure_ascii=False) for command in inputs.commands]
    facts += [f"{name}={os.environ.get(name)}" for name in VARIABLES]
    facts += [f"{path} {hash_of(path)}" for path in inputs.files]
    facts += [f"{path} {hash_of(path)}" for path in settings if hash_of(path) != "absent"]
    root = re.compile(re.escape(os.getcwd()) + r"(?![\w.+-])")
    portable = sorted(root.sub("<root>", fact) for fact in facts)
    return hashlib.sha256(json.dumps([tool, portable]).encode()).hexdigest()


def run_tidy(build: Path, unit: str) -> tuple[bool, set[str]]:
    """Prints the findings in `unit`. Returns whether it is clean, and the headers it reads."""
    with tempfile.NamedTemporaryFile("r") as headers:
        listing = ["-header-include-file", headers.name, "-sys-header-deps"]
        extra = [f"--extra-arg={word}" for option in listing for word in ["-Xclang", option]]
        command = [CLANG_TIDY, "-p", str(build), *OPTIONS, *extra, unit]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        text = NO_FINDING.sub("", result.stdout + result.stderr)
        print(text, end="", flush=True)
        return result.returncode == 0 and not text, set(headers.read().splitlines())


def real_paths(paths: set[str]) -> set[str]:
    return set(map(os.path.realpath, paths))


def main(build: Path, cache: Path, jobs: int, units: list[str]) -> int:
    cache.mkdir(parents=True, exist_ok=True)
    tool, inputs = describe_tool(), find_inputs(build, units, jobs)
    hash_once = functools.cache(file_hash)
    verdicts = {unit: cache / verdict_name(each, tool, hash_once) for unit, each in inputs.items()}
    known = {unit for unit, verdict in verdicts.items() if verdict.exists()}
    for unit in known:
        verdicts[unit].touch()
    for verdict in cache.iterdir():
        if verdict.stat().st_mtime < time.time() - KEEP_SECONDS:
            verdict.unlink(missing_ok=True)

    def check(unit: str) -> bool:
        is_clean, headers = run_tidy(build, unit)
        # The verdict holds for its name only if clang-tidy has read no file that the name leaves
        # out, and if nobody has edited a file in the meantime.
        if (
            is_clean
            and unit in inputs
            and real_paths(headers) <= real_paths(inputs[unit].files)
            and verdict_name(inputs[unit], tool, file_hash) == verdicts[unit].name
        ):
            verdicts[unit].touch()
        return is_clean

    pending = [unit for unit in units if unit not in known]
    print(f"clang-tidy: {len(pending)} of {len(units)} units to check", flush=True)
    with ThreadPoolExecutor(jobs) as pool:
        results = list(pool.map(check, pending))
    return 0 if all(results) else 1


if __name__ == "__main__":
    _, build_directory, cache_directory, job_count, *names = sys.argv
    paths = list(map(os.path.abspath, names))
    sys.exit(main(Path(build_directory), Path(cache_directory), int(job_count), paths))
