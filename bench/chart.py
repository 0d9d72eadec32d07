"""Draws the times that compare.py measured, beside the hardware's limits.

Usage: chart.py RESULTS.jsonl OUT.svg
"""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from race import OURS, Sample, counted

COLORS = {
    OURS: "#0b5cad",
    "DCP": "#e69f00",
    "torch.save": "#8c8c8c",
    "safetensors": "#009e73",
    "Orbax": "#cc79a7",
}
ROWS = ["durable save", "cold load", "warm load", "warm load, rows to columns"]


def draw(axes: Axes, race: dict[str, Any]) -> None:
    times = {name: counted([Sample(**s) for s in all_]) for name, all_ in race["results"].items()}
    axes.axvline(statistics.median(times[race["limit"]]), color="black", linestyle=":")
    for place, (name, color) in enumerate(COLORS.items()):
        if seconds := times.get(name):
            median = statistics.median(seconds)
            axes.hlines(place, min(seconds), max(seconds), color=color)
            axes.plot(median, place, "o", color=color)
            axes.annotate(
                f"  {median:.{2 if median < 10 else 1}f}", (max(seconds), place), va="center"
            )
    axes.set_title(race["row"], fontsize="medium", loc="left")
    axes.set(xscale="log", yticks=[], ylim=(len(COLORS) - 0.4, -0.6))
    low, high = axes.get_xlim()
    axes.set_xlim(low, high * (high / low) ** 0.2)  # This leaves room for the labels.
    axes.xaxis.set_major_formatter("{x:g} s")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.spines[["top", "right", "left"]].set_visible(False)


def main(results: Path, out: Path) -> None:
    races = [json.loads(line) for line in results.read_text().splitlines()]
    races = [race for race in races if race["row"] in ROWS]
    shapes = list(dict.fromkeys(race["shape"] for race in races))
    mpl.rcParams.update({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "chart"})
    figure = Figure(figsize=(10, 0.4 + 1.5 * len(shapes)), layout="constrained")
    grid = figure.add_gridspec(len(shapes), len(ROWS))
    for race in races:
        axes = figure.add_subplot(grid[shapes.index(race["shape"]), ROWS.index(race["row"])])
        draw(axes, race)
        if race["row"] == ROWS[0]:
            axes.set_ylabel(race["shape"].replace(", ", "\n"), fontweight="bold")
    legend = [Line2D([], [], color=color, marker="o", label=name) for name, color in COLORS.items()]
    legend.append(Line2D([], [], color="black", linestyle=":", label="O_DIRECT or memcpy"))
    figure.legend(handles=legend, loc="outside upper center", ncols=len(legend), frameon=False)
    figure.savefig(out, metadata={"Date": None, "Creator": None} if out.suffix == ".svg" else None)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
