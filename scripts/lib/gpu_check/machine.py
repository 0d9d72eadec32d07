"""Describes the machine for the report, and chooses where the benchmarks save."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

from gpu_check.parts import library_path

_SHARED_MEMORY = Path("/dev/shm")
_NEEDED_BYTES = 8 * 10**9  # The largest benchmark keeps this much at once.


def cores() -> int:
    return len(os.sched_getaffinity(0))


def default_storage() -> Path:
    """Returns /dev/shm, so that no benchmark measures a disk, or TMPDIR if that lacks the room."""
    if (
        os.access(_SHARED_MEMORY, os.W_OK)
        and shutil.disk_usage(_SHARED_MEMORY).free > _NEEDED_BYTES
    ):
        return _SHARED_MEMORY
    return Path(tempfile.gettempdir())


def _output_of(*command: str) -> str:
    variables = os.environ | {"LD_LIBRARY_PATH": library_path()}
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=20, env=variables)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"unknown ({error})"
    return (result.stdout + result.stderr).strip()


def describe(pack: Path, storage: Path) -> str:
    """Returns indented lines about the GPUs, the software and `storage`."""
    query = "--query-gpu=name,driver_version,memory.total"
    gpus = _output_of("nvidia-smi", query, "--format=csv,noheader").splitlines()
    torch = next((each.version for each in importlib.metadata.distributions(name="torch")), None)
    linked = _output_of("ldd", str(pack / "bin/libshardkeep_cuda.so")).splitlines()
    file_system = _output_of("stat", "--file-system", "--format=%T", str(storage))
    warning = "" if file_system == "tmpfs" else "; NOT IN MEMORY, so the disk may limit them"
    lines = [
        *(f"GPU: {gpu}" for gpu in gpus),
        f"Linux {platform.release()} with {cores()} cores, Python {platform.python_version()}, "
        f"torch {torch or 'missing'}",
        *(line.strip().split(" (")[0] for line in linked if "cublasLt" in line or "nccl." in line),
        f"Benchmarks save to {storage}: {file_system}, "
        f"{shutil.disk_usage(storage).free / 1e9:.0f} GB free{warning}",
    ]
    return "\n".join(f"  {line}" for line in lines)
