"""Tests `shardkeep train` as a process: its configuration, its log, signals and launchers."""

import json
import random
import re
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from checkpoints import names_in, stored_pieces
from harness import BIN, HANG_SECONDS, ROOT, refused, report, shardkeep, ulimit
from launching import by_hand, outputs
from training import (
    RUN,
    SMALL_ESM,
    SMALL_GPT2,
    SMALL_LLAMA,
    SMALL_T5,
    metrics,
    train,
    train_arguments,
    write_run,
)


@pytest.fixture(autouse=True)
def _run(_in_empty_directory):
    write_run()


def test_run_logs_each_step_and_keeps_the_last_checkpoints():
    printed = train("train.steps=5", "data.validation_fraction=0.1").stdout
    assert re.search(r"step 3/5 +loss \d.*tokens/s.*left.*lost to checkpoints", printed)
    assert names_in("run") == ["metrics.jsonl", "step-00000004", "step-00000005", "tensorboard"]
    lines = metrics()
    assert [(line["step"], line["lr"]) for line in lines] == [(step, 1e-3) for step in range(1, 6)]
    assert ["validation_loss" in line for line in lines] == [False] * 4 + [True]
    assert report("inspect", "run")["objects"]["step"] == 5
    shardkeep("verify", "run", "--all")
    assert "already" in train("train.steps=5", "data.validation_fraction=0.1").stdout
    assert metrics() == lines


def test_steps_with_the_best_validation_loss_stay():
    keys = ["checkpoint.keep=1", "checkpoint.keep_best=1", "optimizer.lr=0.05"]
    refused(*train_arguments(*keys), saying=["keep_best", "data.validation_path"])
    for run, choose in ("min", min), ("max", max):
        train(
            *keys, "data.validation_fraction=0.1", f"checkpoint.best={run}", f"checkpoint.dir={run}"
        )
        losses = {line["step"]: line["validation_loss"] for line in metrics(run)[1::2]}
        kept = {each["step"]: each["metric"] for each in report("list", run)["steps"]}
        assert kept == pytest.approx({s: losses[s] for s in (choose(losses, key=losses.get), 6)})


def test_a_restart_goes_on_ranking_steps_by_the_rule_that_the_run_remembers():
    keys = ["checkpoint.keep=1", "data.validation_fraction=0.1"]
    train(*keys, "checkpoint.keep_best=2", "train.stop_after=2")
    train(*keys)
    losses = {line["step"]: line["validation_loss"] for line in metrics()[1::2]}
    kept = {each["step"] for each in report("list", "run")["steps"]}
    assert (list(losses), kept) == ([2, 4, 6], {*sorted(losses, key=losses.get)[:2], 6})


def test_run_moves_between_layouts_under_mpi():
    train("checkpoint.dir=alone")
    train("parallel.layout=tp=2,pp=2", "train.stop_after=2", ranks=4)
    train("train.stop_after=4", ranks=3)
    # The state is stored as the ranks held it.
    assert any(len(pieces) > 1 for pieces in stored_pieces("run/step-00000004").values())
    train()
    assert metrics() == [pytest.approx(line, abs=1e-4) for line in metrics("alone")]


def test_ranks_train_through_gloo(start):
    train("checkpoint.dir=alone")
    arguments = train_arguments("parallel.layout=pp=2")
    outputs(start(by_hand(4), *arguments, program=BIN / "shardkeep"))
    assert metrics() == [pytest.approx(line, abs=1e-4) for line in metrics("alone")]


def wait_for_line(process, start):
    assert any(line.startswith(start) for line in process.stdout), "the job ended before that"


@pytest.mark.parametrize(("dtype", "ranks"), [("f32", 1), ("bf16", 1), ("bf16", 2)])
def test_run_killed_at_random_moments_ends_as_an_unbroken_one(start, dtype, ranks):
    changes = [f"model.dtype={dtype}", "train.steps=40", "schedule.kind=cosine", "train.seed=7"]

    def launch(directory):
        arguments = train_arguments(*changes, f"checkpoint.dir={directory}")
        return start(by_hand(ranks), *arguments, "--threads", 1, program=BIN / "shardkeep")

    outputs(launch("whole"))
    choose = random.Random(ranks)
    # Counting steps, and not seconds, brings the kills into the run on a machine of any speed.
    for step in [0, *sorted(choose.sample(range(1, 30), 6))]:
        job = launch("run")
        for line in job[0].stdout if step > 0 else []:
            if (match := re.match(r"step (\d+)/", line)) and int(match[1]) >= step:
                break
        time.sleep(choose.uniform(0, 0.02))
        for process in job:
            process.kill()
            process.wait()
    outputs(launch("run"))
    shardkeep("diff", "whole", "run")
    assert metrics() == metrics("whole")
    assert len(metrics()) == 40


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_signal_to_one_rank_saves_the_current_step_and_stops(start, number):
    arguments = train_arguments("train.steps=1000000", "checkpoint.every=0")
    job = start(by_hand(2), *arguments, program=BIN / "shardkeep")
    wait_for_line(job[0], "step 2/")
    job[1].send_signal(number)
    outputs(job)
    last = metrics()[-1]["step"]
    assert names_in("run") == ["metrics.jsonl", f"step-{last:08}", "tensorboard"]
    assert f"step {last + 1}/" in train(f"train.steps={last + 1}").stdout


def test_lines_after_the_last_checkpoint_are_replaced():
    train("checkpoint.dir=whole")
    train("train.stop_after=3")
    shutil.rmtree("run/step-00000003")
    with Path("run/metrics.jsonl").open("a") as log:
        log.write('{"step": 4, "lo')
    train()
    assert metrics() == metrics("whole")


def test_resume_needs_neither_the_first_model_nor_its_configuration():
    train("checkpoint.dir=base")
    changes = ["model.from=base", "optimizer.load_state=false"]
    train(*changes, "train.stop_after=2")
    shutil.rmtree("base")
    Path("config.json").unlink()
    train(*changes)
    assert report("inspect", "run")["objects"]["optimizer.step"] == 6


def test_another_model_in_an_old_run_does_not_pass_in_silence():
    train("train.stop_after=2")
    write_run(SMALL_LLAMA)
    refused(*train_arguments(), saying=["config.json", "another checkpoint.dir"])
    train("checkpoint.dir=llama")
    shardkeep("convert", "llama", "hf", "--to", "hf")
    assert "hf is not the model of run" in train("model.config=", "model.from=hf").stderr


def test_optimizer_state_beside_a_model_must_be_given_up():
    train()
    shardkeep("convert", "run", "hf", "--to", "hf")
    Path("hf/optimizer.pt").touch()
    settings = ["model.from=hf", "checkpoint.dir=next"]
    refused(*train_arguments(*settings), saying=["hf/optimizer.pt", "optimizer.load_state"])
    train(*settings, "optimizer.load_state=false")


def test_given_tokenizer_replaces_all_files_of_the_models():
    files = {"tokenizer.json": "old", "merges.txt": "old", "generation_config.json": "{}"}
    files |= {"new/tokenizer.json": "new", "new/tokenizer_config.json": "new"}
    Path("new").mkdir()
    for name, text in files.items():
        Path(name).write_text(text)
    train("data.tokenizer=new")
    shardkeep("convert", "run", "hf", "--to", "hf")
    assert "merges.txt" not in names_in("hf")
    assert "generation_config.json" in names_in("hf")
    assert [path.read_text() for path in Path("hf").glob("tokenizer*")] == ["new", "new"]


def test_closed_output_saves_and_stops(start):
    arguments = train_arguments("train.steps=1000000", "checkpoint.every=0")
    (job,) = start([{}], *arguments, program=BIN / "shardkeep")
    wait_for_line(job, "step 2/")
    job.stdout.close()
    job.stdout = None
    assert job.wait(HANG_SECONDS) == 2
    assert names_in("run") == ["metrics.jsonl", f"step-{len(metrics()):08}", "tensorboard"]


def test_another_programs_log_is_left_alone():
    Path("run").mkdir()
    Path("run/metrics.jsonl").write_text('{"step": 1, "loss": 2.5}\n')
    refused(*train_arguments(), saying=["run/metrics.jsonl", "another program"])
    assert metrics() == [{"step": 1, "loss": 2.5}]


def test_bf16_gradient_of_many_micro_batches_keeps_its_size():
    np.save("tokens.npy", np.arange(9))  # Terms that are alike make the sum outgrow them.
    for dtype in ["f32", "bf16"]:
        changes = ["train.global_batch=1024", "train.steps=1", "data.seq_len=2", "model.dropout=0"]
        train(*changes, f"model.dtype={dtype}", f"checkpoint.dir={dtype}")
    assert metrics("bf16")[0] == pytest.approx(metrics("f32")[0], rel=0.02)


def test_renamed_step_is_refused():
    train("train.stop_after=2")
    Path("run/step-00000002").rename("run/step-00000004")
    refused(*train_arguments(), saying=["step-00000004", "saved as step 2"])
    assert len(metrics()) == 2


def test_save_that_fails_in_the_background_ends_the_job_and_loses_no_checkpoint():
    train("train.stop_after=2")
    result = train("train.steps=1000000", under=ulimit("-f", 64), status=2)
    assert "step-00000004" in result.stderr
    train()
    assert [line["step"] for line in metrics()] == [1, 2, 3, 4, 5, 6]


def test_file_as_windows_saves_it_works_from_another_directory():
    folder = Path("my rün")
    folder.mkdir()
    write_run(directory=folder)
    (folder / "run.toml").write_text(RUN, encoding="utf-8-sig", newline="\r\n")
    (folder / "config.json").write_text(json.dumps(SMALL_GPT2), encoding="utf-8-sig")
    shardkeep("train", folder / "run.toml", "--set", "model.dtype=F32")
    train()
    assert metrics(folder / "run") == metrics()


@pytest.mark.parametrize(
    ("change", "phrases"),
    [
        ("train.stpes=3", ["'train.stpes'", "nearest is 'train.steps'"]),
        ("train.learning_rate=3", ["nearest is 'optimizer.lr'"]),
        ("train.seq_len=3", ["nearest is 'data.seq_len'"]),
        ("train.steps", ["KEY=VALUE"]),
        ("train.steps=many", ["train.steps", "whole number"]),
        ("train.steps=0", ["at least 1"]),
        ("optimizer.lr=nan", ["optimizer.lr"]),
        ("optimizer.betas=[0.9, 1.0]", ["less than 1"]),
        ("optimizer.groups=[{names=['*.wet.*'], weight_decay=0}]", ["matches no weight"]),
        ("optimizer.groups=[{names=['*']}]", ["names and weight_decay"]),
        ("optimizer.master_weights=yes", ["'none', 'remainders' or 'stored'"]),
        ("optimizer.distributed_size=2", ["divide dp=1", "nearest that does is 1"]),
        ("model.dtype=f16", ["'bf16' or 'f32'"]),
        ("model.config=", ["model.from"]),
        ("model.from=nowhere", ["nowhere"]),
        ("data.path=nowhere.txt", ["nowhere.txt"]),
        ("data.token_budget=64", ["for proteins"]),
        ("data.mask_rate=0.2", ["predicts the next token"]),
        ("data.seq_len=33", ["at most 32"]),
        ("parallel.layout=tp=3", ["4 heads", "nearest that fits the model is tp=2"]),
        ("parallel.layout=pp=5", ["4 layers", "is pp=4"]),
        ("parallel.layout=pp=2,vpp=3", ["is vpp=2"]),
        ("parallel.layout=dp=2", ["needs 2 ranks", "mpirun -n 2"]),
        ("parallel.layout=cp=2", ["cp=2", "mpirun -n 2"]),
        ("parallel.layout=xp=2", ["unknown axis"]),
        ("train.micro_batch=4", ["multiple", "nearest is 4"]),
        ("schedule.min_lr=1e-5", ["schedule.kind"]),
        ("schedule.lr_decay=0.5", ["corrdiff"]),
        ("train.validate_every=2", ["data.validation_path"]),
        ("train.device=gpu", ["cuda"]),
        ("checkpoint.dir=config.json", ["config.json"]),
    ],
)
def test_mistake_is_refused_before_any_work(change, phrases):
    refused(*train_arguments(change), saying=phrases)
    assert names_in(".") == ["config.json", "run.toml", "tokens.npy"]


def test_mistake_in_the_file_names_its_line():
    Path("run.toml").write_text(RUN.replace("keep", "kep"))
    refused(*train_arguments(), saying=["run.toml:14", "'checkpoint.keep'"])
    Path("run.toml").write_text(RUN.replace('"run"', "run"))
    refused(*train_arguments(), saying=["run.toml:12", "TOML"])
    Path("run.toml").write_text(RUN, encoding="utf-16")
    refused(*train_arguments(), saying=["run.toml:1", "Save the file as UTF-8"])


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (SMALL_GPT2, {"model_type": "bert"}),
        (SMALL_GPT2, {"add_cross_attention": True}),
        (SMALL_GPT2, {"activation_function": "mish"}),
        (SMALL_GPT2, {"architectures": ["GPT2ForSequenceClassification"]}),
        (SMALL_GPT2, {"n_head": 3}),
        (SMALL_GPT2, {"n_layer": "4"}),
        (SMALL_GPT2, {"attn_pdrop": 1.0}),
        (SMALL_LLAMA, {"rope_scaling": {"rope_type": "yarn", "factor": 2}}),
        (SMALL_LLAMA, {"rope_parameters": {"partial_rotary_factor": 0.5}}),
        (SMALL_LLAMA, {"quantization_config": {"bits": 4}}),
        (SMALL_LLAMA, {"num_key_value_heads": 3}),
        (SMALL_LLAMA, {"is_encoder_decoder": True}),
        (SMALL_T5, {"feed_forward_proj": "gated-mish"}),
        (SMALL_T5, {"architectures": ["T5ForQuestionAnswering"]}),
        (SMALL_T5, {"relative_attention_max_distance": 16}),
        (SMALL_ESM, {"position_embedding_type": "absolute"}),
        (SMALL_ESM, {"emb_layer_norm_before": True}),
        (SMALL_ESM, {"mask_token_id": 2}),
    ],
)
def test_model_option_that_is_not_supported_is_an_error(model, options):
    write_run(model | options)
    refused(*train_arguments(), saying=["config.json", *options])


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5", "esm2"])
def test_example_runs_as_it_stands_and_learns(family):
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("runs"))
    assert "warning" not in shardkeep("train", f"examples/{family}.toml").stderr
    losses = [line["loss"] for line in metrics(f"examples/runs/{family}")]
    assert sum(losses[-5:]) < 0.9 * sum(losses[:5])


@pytest.mark.parametrize("ranks", [2, 8])
def test_samples_after_a_resume_are_those_of_an_unbroken_run(ranks):
    """Weights stay as they are, and nothing is random, so a step's loss tells its samples."""
    write_run(SMALL_GPT2 | {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0})
    np.save("tokens.npy", np.load("tokens.npy")[: 64 * 16 + 1])
    job = ["optimizer.lr=1e-30", "train.global_batch=8", "train.steps=8"]
    train(*job, "checkpoint.dir=unbroken")
    train(*job, "train.stop_after=3", ranks=4)
    train(*job, ranks=ranks)
    expected = [line["loss"] for line in metrics("unbroken")]
    assert min(np.diff(sorted(expected))) > 1e-4
    assert [line["loss"] for line in metrics()] == pytest.approx(expected, abs=2e-6)


def test_manual_has_exactly_the_keys_that_there_are():
    def keys(path, pattern):
        return set(re.findall(pattern, (ROOT / path).read_text(), re.MULTILINE))

    known = keys("train/config/config.cc", r'^ +\{"(\w+\.\w+)",')
    assert len(known) > 40
    assert keys("docs/training.md", r"^\| `(\w+\.\w+)` \|") == known


def test_run_of_the_first_release_resumes_on_its_curve():
    """The state's names, the order of samples and the dropout masks must still mean the same."""
    shutil.copytree(ROOT / "tests/data/run-v1", ".", dirs_exist_ok=True)
    assert "step 1/" not in train().stdout
    # In bf16, another processor's order of additions shows in the fourth digit.
    for line, expected in zip(metrics(), metrics("unbroken"), strict=True):
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=2e-3)
