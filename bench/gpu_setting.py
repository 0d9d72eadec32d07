"""What the GPU benchmarks share: their options, their sizes, and how they print a figure."""

import argparse
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Shape:
    """The shape of a GPT-2, and of a batch for it."""

    layers: int
    width: int
    heads: int
    vocabulary: int = 50304  # GPT-2's own 50,257 would misalign PyTorch's largest products.
    length: int = 1024
    batch: int = 16

    def parameters(self) -> int:
        block = 12 * self.width**2 + 13 * self.width
        return (self.vocabulary + self.length + 2) * self.width + self.layers * block


SMALL = Shape(layers=12, width=768, heads=12)
MEDIUM = Shape(layers=24, width=1024, heads=16)
TINY = Shape(layers=1, width=16, heads=2, vocabulary=64, length=8, batch=2)


@dataclass(frozen=True)
class Setting:
    names: list[str]  # What the caller has asked for.
    programs: Path
    storage: Path
    is_rehearsal: bool

    @property
    def device(self) -> str:
        """Where torch's tensors lie."""
        return "cpu" if self.is_rehearsal else "cuda"

    @property
    def rounds(self) -> int:
        return 1 if self.is_rehearsal else 4

    def shape(self, full: Shape) -> Shape:
        return TINY if self.is_rehearsal else full


def parse(description: str | None, choices: Iterable[str] | None = None) -> Setting:
    """Returns the setting on the command line: any of `choices`, or else one free argument."""
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("names", nargs="+" if choices else 1, choices=choices and list(choices))
    add("--programs", type=Path, default="build/release/bin", help="where shardkeep is")
    add("--storage", type=Path, default="/dev/shm", help="where to save; it needs 8 GB")
    add("--rehearse", action="store_true", help="take tiny sizes, and leave torch on the CPU")
    options = parser.parse_args()
    programs, storage = options.programs.resolve(), options.storage.resolve()
    return Setting(options.names, programs, storage, options.rehearse)


def print_figure(name: str, values: Iterable[float], unit: str, note: str = "") -> None:
    """Prints a figure with a value for each round, as scripts/lib/gpu_check reads it."""
    figure = {"name": name, "values": list(values), "unit": unit, "note": note}
    print("\n" + json.dumps({"figure": figure}), flush=True)  # A warning may have begun a line.
