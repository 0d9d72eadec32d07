"""Tests the pack that scripts/gpu-check makes, and rehearses it."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from harness import BIN, HANG_SECONDS, ROOT, call, fixture, need_module, unavailable

sys.path.append(str(ROOT / "scripts/lib"))
from gpu_check.comparisons import COMPARISONS
from gpu_check.parts import parts_of
from gpu_check.suite import figures_in

pytestmark = [pytest.mark.slow, pytest.mark.peer]

DEVICE_TESTS = """
import pytest, shardkeep, harness

@pytest.mark.parametrize("kind", ["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_comes_from_the_pack(kind):
    assert shardkeep.__file__.startswith(str(harness.ROOT / "python"))
    harness.shardkeep("--version")
"""

# The header and the row of units are those of ncu 2025.3.
NCU_LOG = """==PROF== Connected to process 7
"ID","Kernel Name","Block Size","Grid Size","gpu__time_duration.sum"
"","","","","ns"
"0","Trial()","(1, 1, 1)","(1, 1, 1)","9000000"
"1","cuda::<unnamed>::PrepareAdamKernel(double *)","(1, 1, 1)","(1, 1, 1)","1000000"
"2","void cuda::<unnamed>::Adam<(Master)3, float>(Job)","(8, 1, 1)","(2, 1, 1)","1,500,000"
"3","void cuda::<unnamed>::Adam<(Master)3, float>(Job)","(8, 1, 1)","(2, 1, 1)","1500000"
"4","cuda::<unnamed>::PrepareAdamKernel(double *)","(1, 1, 1)","(1, 1, 1)","1000000"
"""


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    """Returns the unpacked pack. Its wheel is the build's package, as a real one takes minutes."""
    need_module("torch")
    fixture("hf_gpt2")
    package = BIN.parent / "python"
    if not (BIN / "libshardkeep_cuda.so").exists() or not list(package.glob("shardkeep/*.so")):
        unavailable("this build lacks the CUDA plug-in or the Python package")
    here = tmp_path_factory.mktemp("pack")
    with zipfile.ZipFile(here / "shardkeep.whl", "w") as wheel:
        for file in [*package.glob("shardkeep/**/*.py"), *package.glob("shardkeep/*.so")]:
            wheel.write(file, file.relative_to(package))
    variables = os.environ | {"SHARDKEEP_BUILD_DIR": str(BIN.parent), "GZIP": "-1"}
    call(ROOT / "scripts/gpu-check", "--wheel", here / "shardkeep.whl", here, env=variables)
    call("tar", "xf", "shardkeep-gpu-check.tar.gz", cwd=here)
    yield here / "shardkeep-gpu-check"
    shutil.rmtree(here)


@pytest.fixture(autouse=True)
def _without_a_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def run(pack, *arguments, status):
    command = [sys.executable, pack / "run", "--out=out", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=HANG_SECONDS)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def provide_tool(monkeypatch, name, script):
    tool = Path("tools", name).absolute()
    tool.parent.mkdir(exist_ok=True)
    tool.write_text(f"#!/bin/bash\n{script}")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tool.parent}:{os.environ['PATH']}")


def test_pack_needs_only_glibc_and_cudas_libraries(pack):
    linked = call("ldd", *pack.glob("bin/*"), *pack.glob("lib/*"))
    outside = {
        line.split(".so")[0].strip()
        for line in linked.splitlines()
        if "=>" in line and f"=> {pack}" not in line
    }
    glibc = {"libc", "libm", "libdl", "librt", "libpthread", "libresolv"}
    assert outside - glibc == {"libcublasLt", "libnccl"}


def test_run_without_a_gpu_fails(pack):
    output = run(pack, "cpp/NormalizeTest", "step/bandwidth", status=1)
    assert "FAILED NormalizeTest: it skipped all of its tests" in output
    assert "FAILED bandwidth: it exited" in output
    assert "there is no part 'cuda'" in run(pack, "cuda", status=2)


def test_sanitizers_name_tests_that_exist(pack):
    listing = call(pack / "bin/shardkeep_train_tests", "--gtest_list_tests")
    suites = re.findall(r"^  (?:mem|race)check/(\w+)\.?(\w*)$", run(pack, "--list", status=0), re.M)
    assert len(suites) > 20
    for suite, test in suites:
        assert re.search(rf"^{suite}\.\n(  .*\n)*  {test or '.*'}$", listing, re.M), (suite, test)


@pytest.mark.parametrize(("summary", "status"), [("0 hazards", 0), ("1 hazard", 1)])
def test_racecheck_fails_on_a_mere_warning(pack, monkeypatch, summary, status):
    script = f'echo RACECHECK SUMMARY: {summary}; SHARDKEEP_TEST_DEVICE=emulated "${{@: -3}}"'
    provide_tool(monkeypatch, "compute-sanitizer", script)
    run(pack, "racecheck/AdamTest", status=status)


def test_profile_sums_one_steps_launches_by_kernel(pack, monkeypatch):
    Path("ncu.log").write_text(NCU_LOG)
    script = f"""
        while [[ $1 != --log-file=* ]]; do shift; done
        cp {Path("ncu.log").absolute()} "${{1#*=}}"
        mkdir "${{4%/*}}/run" && touch "${{4%/*}}/run/metrics.jsonl"
    """
    provide_tool(monkeypatch, "ncu", script)
    run(pack, "profile", status=0)
    assert (
        "  all kernels of a step: 4 ms; launches: 3\n"
        "  Adam<(Master)3, float>: 3 ms; 75.0%, launches: 2\n"
        "  PrepareAdamKernel: 1 ms; 25.0%, launches: 1\n"
    ) in Path("out/gpu-report.txt").read_text()
    assert len(Path("out/gpu-kernels.csv").read_text().splitlines()) == 4

    provide_tool(
        monkeypatch, "ncu", 'for x; do [[ $x != --log* ]] || echo Refused >"${x#*=}"; done; exit 9'
    )
    assert "| Refused" in run(pack, "profile", status=1)


def test_rehearsal_passes_and_measures_all_that_is_compared(pack):
    """The package's own tests run elsewhere, so a small file takes their place."""
    for file in pack.glob("tests/python/test_device_*.py"):
        file.unlink()
    (pack / "tests/python/test_device_small.py").write_text(DEVICE_TESTS)
    cpp = ["cpp/plug-in", "cpp/CudaNetworkTest", "memcheck/*Fixtures*", "nccl/*Nccl*", "profile"]
    steps = ["step/bandwidth", "step/shardkeep", "step/saving"]
    output = run(pack, "--rehearse", "python", *cpp, *steps, status=0)
    assert "Summary of a REHEARSAL" in output
    assert "python: 2 of 2 suites passed; tests: 1 passed, 0 skipped" in output
    assert re.search(
        r"memcheck: 1 of \d+ suites passed, \d+ NOT RUN; tests: 1 passed, 0 sk", output
    )
    records = map(json.loads, Path("out/gpu-results.jsonl").read_text().splitlines())
    measured = {figure["name"] for each in records for figure in each["outcome"]["figures"]}

    # Importing torch takes most of the time, so one process runs all the suites of a script.
    suites = [each for part in parts_of(pack, True, Path()) for each in part.suites]
    for script in ["gpu_saves.py", "gpu_pytorch.py"]:
        alike = [each for each in suites if each.command[1].endswith(script)]
        names = [word for each in alike for word in each.command[2:] if not word.startswith("--")]
        options = [f"--programs={pack}/bin", "--storage=.", "--rehearse"]
        command = [*alike[0].command[:2], *names, *options]
        output = call(*command, env=os.environ | alike[0].variables, timeout=HANG_SECONDS)
        measured |= {figure.name for figure in figures_in(output)}
    compared = {name for each in COMPARISONS for name in [each.figure, *each.peers]}
    assert compared - measured == {"all kernels of a step"}
