"""What a suite is, how one is run, and whether it has passed."""

import enum
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from gpu_check import supervisor

# In a suite's command and variables, these stand for paths that are its alone.
JUNIT = "{junit}"
SCRATCH = "{scratch}"
STORAGE = "{storage}"  # A benchmark saves here.


class Evidence(enum.Enum):
    """What a suite must show to pass, besides the exit status 0."""

    TESTS = enum.auto()  # Its JUnit file has a test that passed, and none that failed.
    LISTED_TESTS = enum.auto()  # As for TESTS, but all may have been skipped.
    FIGURES = enum.auto()  # It has printed a figure, as bench/gpu_setting.py does.
    NONE = enum.auto()


@dataclass(frozen=True)
class Suite:
    """A command that runs in a process of its own, for at most `seconds`."""

    name: str
    command: list[str]
    seconds: float
    evidence: Evidence
    phrases: tuple[str, ...] = ()  # Each of these must be in its output.
    variables: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Part:
    """Suites that are cut off together."""

    name: str
    purpose: str
    suites: list[Suite]
    is_serial: bool = False  # Whether each suite needs the GPU to itself.


@dataclass(frozen=True)
class Figure:
    name: str
    values: list[float]  # There is one for each round.
    unit: str
    note: str


@dataclass
class Outcome:
    fault: str = ""  # Why the suite has failed, or empty if it has not.
    # Whether all of its tests need more GPUs than the machine has. That is no fault, and no pass.
    needs_more_gpus: bool = False
    seconds: float = 0
    passed: int = 0
    failed: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)


def figures_in(output: str) -> list[Figure]:
    figures = []
    for line in output.splitlines():
        if line.startswith('{"figure": ') and line.endswith("}}"):
            figures.append(Figure(**json.loads(line)["figure"]))
    return figures


def _count_tests(junit: Path, outcome: Outcome) -> None:
    """Adds the tests of a JUnit file, which both GoogleTest and pytest write as they end."""
    try:
        cases = list(ElementTree.parse(junit).iter("testcase"))
    except (OSError, ElementTree.ParseError):
        return
    for case in cases:
        name = case.get("name", "")
        if case.find("failure") is not None or case.find("error") is not None:
            outcome.failed.append(name)
        elif (skip := case.find("skipped")) is not None:
            reason = skip.get("message", "").strip().rpartition("\n")[2]
            outcome.skipped.append(f"{name}: {reason}")
        elif case.get("status") != "notrun":
            outcome.passed += 1
    marked = [case for case in cases if case.find("*/*[@name='needs_more_gpus']") is not None]
    outcome.needs_more_gpus = 0 < len(cases) == len(marked) == len(outcome.skipped)


def _fault(suite: Suite, status: int, output: str, outcome: Outcome, limit: float) -> str:
    if status == supervisor.TIMED_OUT:
        return f"it did not end within {limit:.0f} s"
    if status == supervisor.STOPPED:
        return "the run was stopped"
    if outcome.failed:
        return f"{len(outcome.failed)} of its tests failed"
    if status - 128 in set(signal.Signals):
        return f"it died of {signal.Signals(status - 128).name}"
    if status != 0:
        return f"it exited with status {status}"
    if suite.evidence is Evidence.TESTS and not outcome.passed and outcome.skipped:
        return "" if outcome.needs_more_gpus else "it skipped all of its tests"
    has_tests = outcome.passed or outcome.skipped
    if suite.evidence in (Evidence.TESTS, Evidence.LISTED_TESTS) and not has_tests:
        return "it ran no test"
    if suite.evidence is Evidence.FIGURES and not outcome.figures:
        return "it measured nothing"
    lacking = [phrase for phrase in suite.phrases if phrase not in output]
    return f"its output lacks '{lacking[0]}'" if lacking else ""


def run(
    suite: Suite, limit: float, directory: Path, storage: str, stop: int
) -> tuple[Outcome, str]:
    """Runs `suite` for at most `limit` seconds, and returns its outcome and its output.

    `directory` and `storage` are empty directories. `stop` is a pipe's reading end, and closing the
    other end stops the suite.
    """
    junit, log, scratch = directory / "junit.xml", directory / "output", directory / "tmp"
    scratch.mkdir()

    def filled(text: str) -> str:
        return (
            text.replace(JUNIT, str(junit)).replace(SCRATCH, str(scratch)).replace(STORAGE, storage)
        )

    start = time.monotonic()
    with log.open("ab") as file:
        status = subprocess.call(
            [sys.executable, "-IS", supervisor.__file__, str(limit), *map(filled, suite.command)],
            stdin=stop,
            stdout=file,
            stderr=file,
            cwd=scratch,
            env=os.environ | {name: filled(value) for name, value in suite.variables.items()},
            start_new_session=True,  # The supervisor must outlive a signal to the runner's group.
        )
    output = log.read_text("utf-8", errors="replace")
    outcome = Outcome(seconds=time.monotonic() - start, figures=figures_in(output))
    _count_tests(junit, outcome)
    outcome.fault = _fault(suite, status, output, outcome, limit)
    return outcome, output
