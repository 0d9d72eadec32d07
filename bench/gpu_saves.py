"""Times how each tool saves and loads GPT-2 355M and its AdamW on GPU 0: 4.3 GB in 1,168 tensors.

Name one tool at a time, or its host memory will include what another has left behind. Each tool's
last checkpoint is loaded after a further step, and must restore every bit.
"""

import contextlib
import resource
import shutil
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch

import gpu_savers
from gpu_gpt2 import milliseconds
from gpu_savers import Job, Saver
from gpu_setting import MEDIUM, Setting, parse, print_figure

_PINNED_COPY = "pinned-copy"
_ASYNCHRONOUS: dict[str, type[Saver]] = {
    "shardkeep-async": gpu_savers.ShardkeepAsync,
    "shardkeep-background": gpu_savers.ShardkeepBackground,
    "dcp-stager": gpu_savers.DcpStager,
    "dcp-background": gpu_savers.DcpBackground,
    "dcp-cache": gpu_savers.DcpCache,
}
_BLOCKING: dict[str, type[Saver]] = {
    "shardkeep": gpu_savers.Shardkeep,
    "torch.save": gpu_savers.TorchSave,
    "dcp": gpu_savers.Dcp,
}


class HostMemory:
    """Measures how far this process's resident memory rises above what it is at first."""

    def __init__(self) -> None:
        self._base = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
        self._forget_peak()

    def print_peak(self, name: str) -> None:
        """Prints the peak since the last call, or since the start."""
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        note = "" if self._was_reset else "an upper bound, since this kernel cannot reset the peak"
        print_figure(name, [(peak - self._base) / 2**20], "MiB", note)
        self._forget_peak()

    def _forget_peak(self) -> None:
        self._was_reset = False
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
            self._was_reset = True


def _copy_of(job: Job) -> list[torch.Tensor]:
    copy = [tensor.clone() for tensor in job.tensors()]
    _has_bits(job, copy)  # This loads kernels, whose host memory must not count as a tool's.
    return copy


def _has_bits(job: Job, expected: list[torch.Tensor]) -> bool:
    pairs = zip(job.tensors(), expected, strict=True)
    return all(torch.equal(a.view(torch.int32), b.view(torch.int32)) for a, b in pairs)


def _load_and_check(name: str, saver: Saver, saved: list[torch.Tensor]) -> float:
    """Returns the milliseconds of a load, which must turn the state back into `saved`."""
    if _has_bits(saver.job, saved):
        raise SystemExit(f"the state has not changed since {name} saved it, so no load can fail.")
    load = milliseconds(saver.load, saver.job.device)
    if not _has_bits(saver.job, saved):
        raise SystemExit(f"{name} has loaded another state than the one that it was to save.")
    return load


def measure_pinned_copy(job: Job, setting: Setting) -> None:
    state = torch.cat([tensor.flatten() for tensor in job.tensors()])
    pinned = torch.empty(state.shape, pin_memory=job.device == "cuda")
    back = torch.empty_like(state)
    copies = {
        "to the host": lambda: pinned.copy_(state, non_blocking=True),
        "to the device": lambda: back.copy_(pinned, non_blocking=True),
    }
    note = f"{state.nbytes / 2**20:.0f} MiB, which the state has in {len(job.tensors())} tensors"
    for way, copy in copies.items():
        times = [milliseconds(copy, job.device) for _ in range(1 + setting.rounds)]
        print_figure(f"{_PINNED_COPY}, {way}", times[1:], "ms", note)
    if not torch.equal(back, state):
        raise SystemExit("the state has changed on its way to pinned memory and back.")


def _time_round(saver: Saver) -> tuple[float, float]:
    """Returns the milliseconds of starting a save, and of the training step that follows it."""
    job, started = saver.job, []
    shutil.rmtree(saver.path, ignore_errors=True)
    stall = milliseconds(lambda: started.append(saver.start()), job.device)
    step = milliseconds(lambda: job.step(started[0].before_update), job.device)
    started[0].wait()
    return stall, step


def measure_asynchronous(name: str, job: Job, path: Path, setting: Setting) -> None:
    alone = statistics.median(milliseconds(job.step, job.device) for _ in range(5))
    saved = _copy_of(job)
    memory = HostMemory()
    start = time.perf_counter()
    saver = _ASYNCHRONOUS[name](job, path)
    preparation = 1000 * (time.perf_counter() - start)
    first = _time_round(saver)[0]
    parts = f"{preparation:.0f} ms of preparation, and a stall of {first:.0f} ms"
    print_figure(f"{name}, first save", [preparation + first], "ms", parts)
    rounds = []
    for _ in range(setting.rounds):
        for copy, tensor in zip(saved, job.tensors(), strict=True):
            copy.copy_(tensor)
        rounds.append(_time_round(saver))
    print_figure(f"{name}, stall", (stall for stall, _ in rounds), "ms")
    lost = (stall + step - alone for stall, step in rounds)
    print_figure(f"{name}, lost in a step", lost, "ms", f"a step alone takes {alone:.0f} ms")
    memory.print_peak(f"{name}, host memory")
    _load_and_check(name, saver, saved)


def measure_blocking(name: str, job: Job, path: Path, setting: Setting) -> None:
    saved, rounds = _copy_of(job), min(3, setting.rounds)
    memory = HostMemory()
    saver = _BLOCKING[name](job, path)
    saves, loads = [], []
    for _ in range(rounds):
        shutil.rmtree(path, ignore_errors=True)
        saves.append(milliseconds(saver.save, job.device))
    print_figure(f"{name}, save", saves, "ms")
    memory.print_peak(f"{name}, host memory to save")
    for _ in range(rounds):
        job.step()
        loads.append(_load_and_check(name, saver, saved))
    print_figure(f"{name}, load", loads, "ms")
    memory.print_peak(f"{name}, host memory to load")


def main(setting: Setting) -> None:
    warnings.simplefilter("ignore", UserWarning)  # DCP warns in each call that it has one rank.
    job = Job(setting.shape(MEDIUM), setting.device)
    size, free = sum(each.nbytes for each in job.tensors()), shutil.disk_usage(setting.storage).free
    if free < 1.1 * size:
        raise SystemExit(
            f"{setting.storage} has {free / 1e9:.1f} GB free, and the state has {size / 1e9:.1f} "
            "GB. Give --storage a directory with more room."
        )
    for name in setting.names:
        with tempfile.TemporaryDirectory(dir=setting.storage) as directory:
            if name == _PINNED_COPY:
                measure_pinned_copy(job, setting)
            elif name in _ASYNCHRONOUS:
                measure_asynchronous(name, job, Path(directory, "checkpoint"), setting)
            else:
                measure_blocking(name, job, Path(directory, "checkpoint"), setting)


if __name__ == "__main__":
    main(parse(__doc__, [_PINNED_COPY, *_ASYNCHRONOUS, *_BLOCKING]))
