"""Tests the pack that scripts/gpu-check makes."""

import subprocess
import tarfile
from pathlib import Path

import pytest

from harness import BIN, HANG_SECONDS, ROOT, fixture, unavailable


@pytest.mark.slow
@pytest.mark.peer
@pytest.mark.usefixtures("transformers")
def test_gpu_check_packs_what_another_machine_needs(monkeypatch):
    if not (BIN / "libshardkeep_cuda.so").exists():
        unavailable("this build has no libshardkeep_cuda.so")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    fixture("hf_gpt2")
    monkeypatch.setenv("SHARDKEEP_BUILD_DIR", str(BIN.parent))
    subprocess.run([ROOT / "scripts/gpu-check", "."], check=True, timeout=HANG_SECONDS)
    archive = Path("shardkeep-gpu-check.tar.gz")
    assert archive.stat().st_size < 60e6
    with tarfile.open(archive) as files:
        files.extractall()
    pack = Path("shardkeep-gpu-check").resolve()

    files = [*pack.glob("bin/*"), *pack.glob("lib/*")]
    linked = subprocess.check_output(
        ["env", f"LD_LIBRARY_PATH={pack}/lib", "ldd", *files], text=True
    )
    outside = {
        line.split(".so")[0].strip()
        for line in linked.splitlines()
        if "=>" in line and f"=> {pack}" not in line
    }
    glibc = {"libc", "libm", "libdl", "librt", "libpthread", "libresolv"}
    assert outside - glibc == {"libcublasLt", "libnccl"}

    assert subprocess.run([pack / "run"], timeout=HANG_SECONDS, check=False).returncode == 2
    assert "GPU: FAILED" in Path("gpu-report.txt").read_text()
    subprocess.run([pack / "run", "--rehearse"], timeout=HANG_SECONDS, check=True)
    report = Path("gpu-report.txt").read_text()
    for line in [
        "REHEARSAL",
        "OK ] CudaTrainingTest.Fixtures",
        "Tests: passed",
        "Benchmarks: passed",
    ]:
        assert line in report
    assert report.count("target") == 7
