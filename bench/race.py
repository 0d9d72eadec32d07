"""Times several tools in turns, and prints a table of their medians, spreads and ratios."""

import json
import statistics
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeAlias

OURS = "Shardkeep"
LOG = Path("results.jsonl")
# A contender that takes this long, and several times as long as ours, runs only once.
_SLOW_SECONDS = 15
_SLOW_RATIO = 4


@dataclass
class Sample:
    seconds: float
    peak_mib: float = 0


Results: TypeAlias = dict[str, list[Sample]]


def race(contenders: Mapping[str, Callable[[], Sample]], rounds: int) -> Results:
    """Returns each contender's samples: a first that pays for set-up, and then `rounds` more."""
    results: Results = {name: [] for name in contenders}
    names = list(contenders)
    for number in range(rounds + 1):
        for name in names if number % 2 == 0 else reversed(names):
            results[name].append(contenders[name]())
        ours = results[OURS][-1].seconds
        slow = max(_SLOW_SECONDS, _SLOW_RATIO * ours)
        names = [name for name in names if results[name][-1].seconds <= slow]
    return results


def counted(samples: list[Sample]) -> list[float]:
    return [sample.seconds for sample in samples[1:] or samples]


def ratios(a: list[Sample], b: list[Sample]) -> list[float]:
    """Returns the times of `a` over those of `b`, by round. A single run stands for all rounds."""
    first, second = counted(a), counted(b)
    rounds = range(max(len(first), len(second)))
    return [first[i % len(first)] / second[i % len(second)] for i in rounds]


def _spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def report(shape: str, row: str, results: Results, limit: str | None) -> None:
    """Prints a table, and adds a line to the working directory's LOG, for chart.py."""
    print(f"{f'{shape}: {row}':54}{'first':>8}{'peak':>12}   {'of the limit':22}times our time")
    for name, samples in results.items():
        share = _spread(ratios(results[limit], samples), ".0%") if limit else ""
        print(
            f"  {name:20}{_spread(counted(samples), '.3f') + ' s':32}{samples[0].seconds:6.2f} s"
            f"{max(each.peak_mib for each in samples):8.0f} MiB   {share:22}"
            f"{_spread(ratios(samples, results[OURS]), '.2f')}",
            flush=True,
        )
    samples_of = {name: list(map(asdict, samples)) for name, samples in results.items()}
    with LOG.open("a") as lines:
        line = {"shape": shape, "row": row, "limit": limit, "results": samples_of}
        print(json.dumps(line), file=lines)
