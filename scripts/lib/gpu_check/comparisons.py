"""Sets each of our figures beside its limit or its peer. The benchmarks give the figures' names."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from gpu_check.suite import Figure


@dataclass(frozen=True)
class Comparison:
    """A figure beside the best of `peers`. The target bounds their ratio, or else the figure."""

    figure: str
    peers: tuple[str, ...] = ()
    at_most: float | None = None
    at_least: float | None = None

    def describe(self, figures: Mapping[str, Figure], judges: bool) -> tuple[str, bool]:
        """Returns a line for the summary, and whether the target is missed."""
        ours = figures[self.figure]
        value = statistics.median(ours.values)
        line = f"{ours.name}: {number(value)} {ours.unit}"
        if lacking := [name for name in self.peers if name not in figures]:
            return f"{line}; NOT COMPARED, since '{lacking[0]}' is not measured", False
        if self.peers:
            best = max if ours.unit == "GB/s" else min
            theirs, name = best((statistics.median(figures[n].values), n) for n in self.peers)
            line += f"\n    beside {name}: {number(theirs)} {ours.unit}"
            if theirs > 0:  # A difference of two times can come out below zero.
                value /= theirs
                line += f"; ratio {value:.3f}"
            else:
                return line, False
        if self.at_most is not None:
            bound, is_missed = f"at most {self.at_most:g}", not value <= self.at_most
        elif self.at_least is not None:
            bound, is_missed = f"at least {self.at_least:g}", not value >= self.at_least
        else:
            return line, False
        verdict = "not judged" if not judges else "MISSED" if is_missed else "met"
        return f"{line}; target {bound}: {verdict}", judges and is_missed


def number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _of(measure: str, *contenders: str) -> tuple[str, ...]:
    return tuple(f"{contender}, {measure}" for contender in contenders)


_STAGERS = ("dcp-stager", "dcp-cache")
_BLOCKING = ("torch.save", "dcp")

COMPARISONS = [
    Comparison("shardkeep-async, stall", _of("to the host", "pinned-copy"), at_most=1.1),
    Comparison("shardkeep-async, stall", _of("stall", *_STAGERS), at_most=1),
    Comparison("shardkeep-async, first save", _of("first save", *_STAGERS)),
    Comparison("shardkeep-async, host memory", _of("host memory", *_STAGERS)),
    Comparison("shardkeep-background, stall", at_most=5),
    Comparison("shardkeep-background, stall", _of("stall", "dcp-background")),
    Comparison("shardkeep-background, lost in a step", _of("lost in a step", "dcp-background")),
    Comparison("shardkeep, save", _of("save", *_BLOCKING)),
    Comparison("shardkeep, load", _of("load", *_BLOCKING)),
    Comparison("shardkeep, host memory to save", _of("host memory to save", *_BLOCKING)),
    Comparison("shardkeep, host memory to load", _of("host memory to load", *_BLOCKING)),
    Comparison("Adam in f32", ("device copy",), at_least=0.85),
    Comparison("Adam in bf16", ("device copy",), at_least=0.85),
    Comparison("Adam in f32", ("PyTorch's fused AdamW",), at_least=1),
    Comparison("C++ snapshot", ("C++ pinned copy",), at_least=0.9),
    Comparison("C++ digest", ("C++ pinned copy",)),
    Comparison("step", ("PyTorch's step",), at_most=1),
    Comparison("step with dropout", ("PyTorch's step with dropout",), at_most=1),
    Comparison("cost of saves to training"),
    Comparison("all kernels of a step", ("step",)),
]
