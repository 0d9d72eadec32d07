"""The examples for transformers' Trainer and for Accelerate do what they say."""

import contextlib
import io
import os
import runpy
import sys

import pytest

from harness import ROOT
from hugging_face import launch
from jobs import on_ranks


def run_example(rank, name, folder, steps):
    launch(rank)
    sys.argv = [name, str(folder), f"--steps={steps}"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(ROOT / "examples" / name, run_name="__main__")
    return output.getvalue()


@pytest.mark.parametrize(
    ("name", "saying", "folder", "left"),
    [
        ("transformers_resume.py", "resuming from", ".", "checkpoint-20 checkpoint-30 model"),
        ("accelerate_resume.py", "from step 10", "checkpoints", "checkpoint_1 checkpoint_2"),
    ],
)
def test_example_resumes_on_another_number_of_ranks(tmp_path, name, saying, folder, left):
    on_ranks(2, run_example, name, tmp_path / "run", 10)
    assert saying in on_ranks(1, run_example, name, tmp_path / "run", 30)[0]
    assert sorted(os.listdir(tmp_path / "run" / folder)) == left.split()
