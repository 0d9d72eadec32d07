"""Times each kernel of the step that gpu_trainer.py times, with ncu, and sums the times by kernel.

The argument names a CSV file, which gets each launch of that step. A rehearsal runs the trainer
without ncu, which needs a driver.
"""

import csv
import re
import shutil
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

from gpu_setting import Setting, parse, print_figure
from gpu_trainer import train

_METRIC = "gpu__time_duration.sum"
_COLUMNS = ["Kernel Name", "Grid Size", "Block Size", _METRIC]
_ONCE_IN_A_STEP = "PrepareAdamKernel"
_NCU = [
    "ncu",
    f"--metrics={_METRIC}",
    # The GPU's clocks and caches stay as they are in training.
    "--clock-control=none",
    "--cache-control=none",
    "--pipeline-boost-state=dynamic",
    "--csv",
    "--page=raw",
    "--print-units=base",
]


def launches_of_one_step(log: str) -> list[dict[str, str]]:
    """Returns the rows of ncu's `log` from the first step's update to the second's.

    That leaves out the first forward pass, in which the trainer tries its kernels.
    """
    rows = list(csv.DictReader(line for line in log.splitlines() if line.startswith('"')))
    updates = [index for index, row in enumerate(rows) if _ONCE_IN_A_STEP in row["Kernel Name"]]
    if len(updates) < 2:
        raise SystemExit(f"{log[-2000:]}\nncu's log, which ends as above, has no whole step.")
    return rows[updates[0] : updates[1]]


def short_name(kernel: str) -> str:
    """Returns a kernel's name with its template's arguments, but no namespaces or parameters."""
    name = re.sub(r"^void |(\w+|<unnamed>|\(anonymous namespace\))::", "", kernel)
    return re.sub(r"\((?:[^()]|\([^()]*\))*\)$", "", name)


def print_sums(launches: list[dict[str, str]]) -> None:
    times = defaultdict(list)
    for row in launches:
        nanoseconds = float(row[_METRIC].replace(",", ""))
        times[short_name(row["Kernel Name"])].append(nanoseconds / 1e6)
    total = sum(map(sum, times.values()))
    print_figure("all kernels of a step", [total], "ms", f"launches: {len(launches)}")
    for name, each in sorted(times.items(), key=lambda item: -sum(item[1])):
        print_figure(name, [sum(each)], "ms", f"{sum(each) / total:.1%}, launches: {len(each)}")


def main(setting: Setting) -> None:
    steps = {"train.steps": 2}
    if setting.is_rehearsal:
        train(setting, steps)
        return
    if not shutil.which(_NCU[0]):
        raise SystemExit("ncu is not on PATH. Install Nsight Compute, or add its directory.")
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        try:
            train(setting, steps, under=[*_NCU, f"--log-file={log}"])
        except subprocess.CalledProcessError as error:
            notes = [line for line in log.read_text().splitlines() if not line.startswith('"')]
            raise SystemExit("\n".join([*notes, f"ncu exited with {error.returncode}."])) from None
        launches = launches_of_one_step(log.read_text())
    with open(setting.names[0], "w", newline="") as file_of_launches:
        writer = csv.DictWriter(file_of_launches, _COLUMNS, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(launches)
    print_sums(launches)


if __name__ == "__main__":
    main(parse(__doc__))
