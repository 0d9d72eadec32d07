"""Draws the shares of the hardware's limits that compare.py measured.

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
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from race import OURS, Sample, ratios

COLORS = {
    OURS: "#0b5cad",
    "DCP": "#e69f00",
    "torch.save": "#8c8c8c",
    "safetensors": "#009e73",
    "Orbax": "#cc79a7",
}
ROWS = ["durable save", "cold load", "warm load", "warm load, rows to columns"]


def draw(axes: Axes, race: dict[str, Any]) -> None:
    results = {name: [Sample(**each) for each in all_] for name, all_ in race["results"].items()}
    for place, (name, color) in enumerate(COLORS.items()):
        if name in results:
            shares = ratios(results[race["limit"]], results[name])
            median = statistics.median(shares)
            axes.barh(place, median, color=color)
            axes.annotate(f" {median:.{0 if median > 0.1 else 1}%}", (median, place), va="center")
    axes.set_title(f"{race['row']}, of {race['limit']}", fontsize="medium", loc="left")
    axes.set(yticks=[], ylim=(len(COLORS) - 0.4, -0.6), xlim=(0, 1.25 * axes.get_xlim()[1]))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)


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
    legend = [Patch(color=color, label=name) for name, color in COLORS.items()]
    figure.legend(handles=legend, loc="outside upper center", ncols=len(legend), frameon=False)
    figure.savefig(out, metadata={"Date": None, "Creator": None} if out.suffix == ".svg" else None)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
