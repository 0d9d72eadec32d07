"""Writes the report's files as suites start and end. They add to what earlier runs have left.

gpu-results.jsonl gains a record for each start and outcome, and gpu-log.txt each suite's output.
gpu-report.txt is written anew from the records each time, so it is whole however a run ends.
"""

import dataclasses
import json
import os
import statistics
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from gpu_check.comparisons import COMPARISONS, Comparison, number
from gpu_check.suite import Figure, Outcome

_UNFINISHED = "it has not ended, or the runner was killed"
_LOGGED_CHARACTERS = 100_000  # The log has this much of an output's start, and of its end.
_QUOTED_LINES = 25


@dataclass
class _Record:
    part: str
    suite: str
    is_rehearsal: bool
    run: str  # The pack's commit, the time and the machine.
    outcome: Outcome
    last_lines: list[str]


def _parse(line: str) -> _Record:
    fields = json.loads(line)
    outcome = Outcome(**fields["outcome"])
    outcome.figures = [Figure(**figure) for figure in fields["outcome"]["figures"]]
    return _Record(**fields | {"outcome": outcome})


def _figure_line(figure: Figure) -> str:
    values = figure.values
    spread = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
    note = f"; {figure.note}" if figure.note else ""
    return f"  {figure.name}: {number(statistics.median(values))} {figure.unit}{spread}{note}"


def _status(outcome: Outcome) -> str:
    counts = {"passed": outcome.passed, "skipped": len(outcome.skipped)}
    tests = "".join(f", {count} {kind}" for kind, count in counts.items() if count)
    verdict = "NOT RUN: it needs more GPUs" if outcome.needs_more_gpus else "ok"
    if outcome.fault:
        verdict = f"FAILED: {outcome.fault}"
    return f"{verdict} ({outcome.seconds:.0f} s{tests})"


class _Section:
    """The text for the records of all rehearsals, or for those of all runs on a GPU."""

    def __init__(self, records: list[_Record], parts: Mapping[str, list[str]]) -> None:
        self._records, self._parts = records, parts
        self._is_rehearsal = records[0].is_rehearsal
        self._runs = list(dict.fromkeys(record.run for record in records))
        self._latest = list({(each.part, each.suite): each for each in records}.values())
        # A benchmark checks its result after it has printed its figures.
        sound = [each.outcome for each in self._latest if not each.outcome.fault]
        self._figures = {figure.name: figure for each in sound for figure in each.figures}

    def details(self) -> Iterator[str]:
        if self._is_rehearsal:
            yield "A REHEARSAL: no GPU, NCCL, sanitizer or profiler ran. Its figures mean nothing."
        yield from (f"Run {index}: {run}" for index, run in enumerate(self._runs, 1))
        for record in self._latest:
            run = f", in run {self._runs.index(record.run) + 1}" if len(self._runs) > 1 else ""
            yield f"{record.part}/{record.suite}: {_status(record.outcome)}{run}"
            yield from (f"  failed: {test}" for test in record.outcome.failed)
            yield from (f"  skipped: {test}" for test in record.outcome.skipped)
            yield from map(_figure_line, record.outcome.figures)
            yield from (f"  | {line}" for line in record.last_lines)

    def _comparisons(self) -> Iterator[tuple[Comparison, str, bool]]:
        for each in COMPARISONS:
            if each.figure in self._figures:
                yield each, *each.describe(self._figures, judges=not self._is_rehearsal)

    def misses_target(self, figures: set[str]) -> bool:
        return any(
            is_missed and not figures.isdisjoint([each.figure, *each.peers])
            for each, _, is_missed in self._comparisons()
        )

    def summary(self) -> Iterator[str]:
        yield "== Summary" + (" of a REHEARSAL, whose figures mean nothing" * self._is_rehearsal)
        yield from (line for _, line, _ in self._comparisons())
        for part, suites in self._parts.items():
            records = [each for each in self._latest if each.part == part]
            if not records:
                yield f"{part}: NOT RUN"
                continue
            passed = sum(not (r.outcome.fault or r.outcome.needs_more_gpus) for r in records)
            tests = sum(each.outcome.passed for each in records)
            skipped = sum(len(each.outcome.skipped) for each in records)
            counts = f"; tests: {tests} passed, {skipped} skipped" if tests or skipped else ""
            absent = len(set(suites) - {each.suite for each in records})
            rest = f", {absent} NOT RUN" if absent else ""
            yield f"{part}: {passed} of {len(records) + absent} suites passed{rest}{counts}"
            for record in records:
                if record.outcome.fault:
                    yield f"  FAILED {record.suite}: {record.outcome.fault}"
                elif record.outcome.needs_more_gpus:
                    yield f"  NOT RUN {record.suite}: it needs more GPUs"
                elif self._has_failed_before(record):
                    yield f"  {record.suite} passed, but failed in an earlier run"

    def _has_failed_before(self, record: _Record) -> bool:
        return any(
            (each.part, each.suite) == (record.part, record.suite)
            and each.outcome.fault not in ("", _UNFINISHED)
            for each in self._records
        )


class Report:
    """The report in `directory`, to which one run adds. Any thread may call its methods."""

    def __init__(
        self, directory: Path, parts: Mapping[str, list[str]], is_rehearsal: bool, run: str
    ) -> None:
        """`parts` has the names of each part's suites, whether or not this run has chosen them."""
        directory.mkdir(parents=True, exist_ok=True)
        self.path = directory / "gpu-report.txt"
        self._results, self._log = directory / "gpu-results.jsonl", directory / "gpu-log.txt"
        self._parts, self._is_rehearsal, self._run = parts, is_rehearsal, run
        self._lock = threading.Lock()
        self._results.touch()
        self._records = [_parse(line) for line in self._results.read_text().splitlines()]
        self._first = len(self._records)

    def start(self, part: str, suite: str) -> None:
        with self._lock:
            self._add(part, suite, Outcome(_UNFINISHED), [])

    def end(self, part: str, suite: str, outcome: Outcome, output: str) -> None:
        title = f"{part}/{suite}: {_status(outcome)}"
        quoted = [line[:200] for line in output.splitlines()[-_QUOTED_LINES:] if outcome.fault]
        if len(output) > 2 * _LOGGED_CHARACTERS:
            output = f"{output[:_LOGGED_CHARACTERS]}\n[...]\n{output[-_LOGGED_CHARACTERS:]}"
        with self._lock:
            with self._log.open("a", encoding="utf-8") as log:
                log.write(f"== {title}\n{output}\n")
            self._add(part, suite, outcome, quoted)
            print(title, *(f"  | {line}" for line in quoted), sep="\n", flush=True)

    def summary(self) -> str:
        return "\n".join(self._sections()[self._is_rehearsal].summary())

    def has_failure(self) -> bool:
        """Returns whether any suite of this run has failed. Earlier runs do not count."""
        latest = {(each.part, each.suite): each for each in self._records[self._first :]}
        return any(record.outcome.fault for record in latest.values())

    def misses_target(self) -> bool:
        """Returns whether a target is missed for which this run has measured either side."""
        names = {f.name for each in self._records[self._first :] for f in each.outcome.figures}
        return self._sections()[self._is_rehearsal].misses_target(names)

    def _sections(self) -> dict[bool, _Section]:
        return {
            is_rehearsal: _Section(records, self._parts)
            for is_rehearsal in (True, False)
            if (records := [each for each in self._records if each.is_rehearsal == is_rehearsal])
        }

    def _add(self, part: str, suite: str, outcome: Outcome, last_lines: list[str]) -> None:
        record = _Record(part, suite, self._is_rehearsal, self._run, outcome, last_lines)
        self._records.append(record)
        with self._results.open("a") as results:
            results.write(json.dumps(dataclasses.asdict(record)) + "\n")
        lines = [
            line
            for section in self._sections().values()
            for line in [*section.details(), "", *section.summary(), ""]
        ]
        unfinished = self.path.with_suffix(".new")
        unfinished.write_text("\n".join(lines), "utf-8")
        os.replace(unfinished, self.path)
