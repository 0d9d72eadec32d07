"""The report of what a save has cost, and its line in the log."""

from typing import NamedTuple

from shardkeep._base._notes import log


class SaveReport(NamedTuple):
    """The cost of a save. The sizes are the whole job's, and the times are this rank's.

    Attributes:
        bytes: The size of the stored tensors and objects. Replicas and tied names count once.
        bytes_written: The size of the files that the save committed, with headers and manifest.
        seconds: The time from the call until the checkpoint was on disk, and a run's old steps
            were removed.
        stall_seconds: The part of `seconds` in which the caller could not go on. That is all of a
            blocking save. Of an asynchronous one it is the call, which waits for the previous
            save and describes the state, and any later wait for a background copy. A call of
            `wait` does not count.
    """

    bytes: int
    bytes_written: int
    seconds: float
    stall_seconds: float


def format_bytes(size: float) -> str:
    """Returns `size` as the command prints it, such as "512 B" or "1.50 GiB"."""
    units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]
    while size >= 1024 and len(units) > 1:
        size, units = size / 1024, units[1:]
    decimals = 0 if units[0] == "B" or size >= 100 else 1 if size >= 10 else 2
    return f"{size:.{decimals}f} {units[0]}"


def log_save(path: str, report: SaveReport) -> None:
    log.info(
        "shardkeep: saved %s: %s in %.2f s (%s/s), with a stall of %.3f s.",
        path,
        format_bytes(report.bytes_written),
        report.seconds,
        format_bytes(report.bytes_written / max(report.seconds, 1e-9)),
        report.stall_seconds,
    )
