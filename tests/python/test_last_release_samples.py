"""The last release's Python samples and its Python example run unchanged."""

import contextlib
import io
import os
import runpy
import sys
from unittest import mock

from jobs import on_ranks
from last_release import released_samples, write_released_examples
from test_manual_samples import run_sample


def test_samples_run(tmp_path, monkeypatch):
    for name, text in released_samples("python").items():
        print(name)  # This is shown after a failure.
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        on_ranks(1, run_sample, text)


def run_fsdp2_example(_rank, steps):
    sys.argv = ["fsdp2_resume.py", "run", f"--steps={steps}"]
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # on_ranks has already made the process group.
    with (
        mock.patch("torch.distributed.init_process_group"),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        runpy.run_path("examples/fsdp2_resume.py", run_name="__main__")
    return output.getvalue()


def test_example_resumes_on_another_number_of_ranks():
    write_released_examples()
    on_ranks(2, run_fsdp2_example, 10)
    assert "resumed from step 10 on 1 rank" in on_ranks(1, run_fsdp2_example, 20)[0]
    assert sorted(os.listdir("run")) == ["step-00000010", "step-00000020"]
