"""The last release's C++ samples and examples work unchanged with today's installed package."""

import os
from pathlib import Path

import pytest

from harness import HANG_SECONDS, MPI_ENVIRONMENT, call, need_tool
from last_release import released_samples, write_released_examples
from launching import need_gloo
from test_packages import build_project, run_samples

pytestmark = pytest.mark.large


def test_samples_compile_and_run(installed):
    run_samples(released_samples("cpp"), installed)


def test_programs_compile_and_run(installed):
    write_released_examples()
    (lines,) = (text for text in released_samples("cmake").values() if "find_package" in text)
    lines += "add_subdirectory(../examples examples)\n"
    build_project(lines, "int main() {}", f"-DCMAKE_PREFIX_PATH={installed}")

    def on_ranks(ranks, name, *args):
        command = [need_tool("mpirun"), "-n", ranks, f"built/examples/{name}", *args]
        return call(*command, env=os.environ | MPI_ENVIRONMENT, timeout=HANG_SECONDS)

    on_ranks(2, "save_and_load", "save", "checkpoint")
    assert on_ranks(3, "save_and_load", "load", "checkpoint").count("correct") == 3
    on_ranks(2, "resumable_loop", "run", 20)
    assert on_ranks(3, "resumable_loop", "run", 40).count("from step 20 to 40: correct") == 3
    call("built/examples/make_small_gpt2", "gpt2")
    assert "OK" in call(installed / "bin/shardkeep", "verify", "gpt2")


@pytest.mark.peer
def test_run_files_train(installed):
    need_tool("torchrun")
    need_gloo()
    write_released_examples()
    path = f"{installed}/bin{os.pathsep}{os.environ['PATH']}"
    options = {"env": os.environ | {"PATH": path}, "timeout": HANG_SECONDS}
    for family in ["gpt2", "llama", "t5", "esm2"]:
        train = ["bash", "examples/torchrun.sh"] if family == "gpt2" else ["shardkeep", "train"]
        call(*train, f"examples/{family}.toml", "--set", "train.steps=2", **options)
        assert Path(f"examples/runs/{family}/step-00000002/manifest").is_file()
