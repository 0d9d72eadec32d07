"""transformers' Trainer resumes the run that was saved, on the same ranks or on others."""

import itertools
import json
import os

import pytest
import torch

import shardkeep
from hugging_face import Killed, Samples, Stream, dying, flat, transformers
from jobs import on_ranks
from trainer_jobs import train

NO_GPUS = pytest.mark.skipif(torch.cuda.device_count() < 3, reason="it needs three CUDA devices")


def run(rank, folder, kind, options):
    return train(folder, kind, **options)


def run_all(rank, jobs):
    return [train(folder, kind, **options) for folder, kind, options in jobs]


def killed_in_second_save(rank, folder, kind):
    with dying():
        train(folder, kind, dies_at=4)


def unbroken_and_resumed(rank, folder, kind):
    whole = train(folder / "unbroken", kind)
    return whole, train(folder / "killed", kind, resume=True, save_strategy="no")


@pytest.mark.parametrize(
    "kind",
    [
        "ddp",
        "fsdp2",
        "fsdp2+lora",
        pytest.param("cuda-fsdp2", marks=[pytest.mark.gpu, NO_GPUS]),
    ],
)
def test_job_that_is_killed_in_a_save_resumes_on_two_ranks_and_on_three(tmp_path, kind):
    killed = tmp_path / "killed"
    on_ranks(2, killed_in_second_save, killed, kind, statuses=[Killed()] * 2)
    assert sorted(os.listdir(killed)) == ["_shardkeep", "checkpoint-2"]
    assert list(killed.glob("_shardkeep/checkpoint-4/pending-*"))

    two = on_ranks(2, unbroken_and_resumed, tmp_path, kind)
    for whole, resumed in two:
        assert resumed.first_step == 2
        assert resumed.states == {step: whole.states[step] for step in range(2, 13)}
        assert (resumed.samples, resumed.draw) == (whole.samples[2:], whole.draw)

    three = on_ranks(3, run, killed, kind, {"resume": True})
    assert three[0].states[2] == two[0][0].states[2]
    assert len({each.draw for each in three}) == 3
    before = flat(whole.samples[:2] for whole, _ in two)
    rest = flat(each.samples[:3] for each in three)  # 14 samples are left, and 4 are repeated.
    assert set(rest) == set(range(22)) - set(before)
    assert max(three[0].states) == 2 + 3 + 4


# An epoch has three batches, and a run two epochs.
SETUPS = {
    "accumulation": {"gradient_accumulation_steps": 2, "save_steps": 1},
    "steps": {"max_steps": 7, "save_steps": 2, "dataloader_drop_last": True},
    "evaluation": {"eval_strategy": "epoch", "eval_dataset": Samples(2), "save_steps": 3},
    "epochs": {"save_strategy": "epoch", "eval_strategy": "epoch", "eval_dataset": Samples(2)},
    "lengths": {"train_sampling_strategy": "group_by_length"},
    "unseeded": {"accelerator_config": {"use_seedable_sampler": False}},
    "dispatched": {"accelerator_config": {"dispatch_batches": True}},
    "stream": {"data": Stream(12), "max_steps": 9, "save_steps": 4},
}


def resume_from_each_checkpoint(rank, folder, samples):
    found = {}
    for name, setup in SETUPS.items():
        options = {"data": Samples(samples - 1 + ("max_steps" in setup))} | setup
        whole = train(folder / name, **options)
        last = max(whole.states)
        saved = [step for step in whole.states if (folder / f"{name}/checkpoint-{step}").exists()]
        for step in saved[:-1][-2:]:
            path, quiet = f"{folder}/{name}/checkpoint-{step}", options | {"save_strategy": "no"}
            resumed = train(folder / "elsewhere", resume=path, **quiet)
            found[name, step] = resumed.states.get(last) == whole.states[last]
    return found


@pytest.mark.parametrize("ranks", [1, 2])
def test_resume_is_exact_inside_and_between_epochs_with_any_loader(tmp_path, ranks):
    found = on_ranks(ranks, resume_from_each_checkpoint, tmp_path, 6 * ranks)[0]
    assert {name for name, _ in found} == set(SETUPS)
    assert [case for case, is_exact in found.items() if not is_exact] == []


def test_other_ranks_finish_the_epochs_and_the_schedule_and_can_be_resumed_again(tmp_path):
    options = {"data": Samples(48), "num_train_epochs": 3, "gradient_accumulation_steps": 2}
    first = on_ranks(2, run, tmp_path / "a", "ddp", options)  # An epoch has 6 steps of 8.
    start = str(tmp_path / "a/checkpoint-8")
    jobs = [
        (tmp_path / "b", "ddp", options | {"resume": start, "save_steps": 2}),
        (tmp_path / "c", "ddp", options | {"resume": str(tmp_path / "b/checkpoint-10")}),
        (tmp_path / "c", "ddp", options | {"resume": str(tmp_path / "b/checkpoint-12")}),
    ]
    moved, *again = zip(*on_ranks(3, run_all, jobs), strict=True)

    taken = flat(each.samples[12:16] for each in first)
    assert len(taken) == 16
    assert set(flat(each.samples[:6] for each in moved)) == set(range(48)) - set(taken)
    assert sorted(flat(each.samples[6:] for each in moved)) == list(range(48))
    rates = moved[0].rates
    assert list(rates) == list(range(9, 16))
    assert rates[9] == first[0].rates[9]
    falls = [a - b for a, b in itertools.pairwise([*rates.values(), 0])]
    assert falls == pytest.approx([rates[9] / 7] * 7)
    for each in again:
        assert each[1].samples == moved[1].samples[-len(each[1].samples) :]
        assert each[0].rates.items() <= rates.items()
        assert (max(each[0].rates), each[1].draw) == (15, moved[1].draw)


def refusal(folder, **options):
    with pytest.raises(shardkeep.InvalidArgumentError) as caught:
        train(folder, **options)
    return str(caught.value)


def stream_and_lengths(rank, folder, resume):
    stream = {"data": Stream(40), "max_steps": 5}
    lengths = {"train_sampling_strategy": "group_by_length", "drifts": False}
    if not resume:
        train(folder / "lengths", **lengths)
        train(folder / "own", enable=False)
        return train(folder / "stream", **stream)
    path = str(folder / "lengths/checkpoint-8")
    return (
        train(folder / "new", resume=str(folder / "stream/checkpoint-2"), **stream),
        refusal(folder / "new", resume=path, **lengths),
        train(folder / "new", resume=path, ignore_data_skip=True, **lengths),
        refusal(folder / "new", resume=str(folder / "own/checkpoint-2"), data_seed=5, **lengths),
    )


def test_other_ranks_go_on_in_a_stream_and_refuse_an_order_that_they_cannot_know(tmp_path):
    on_ranks(2, stream_and_lengths, tmp_path, False)
    streams, message, restarted, old = zip(
        *on_ranks(3, stream_and_lengths, tmp_path, True), strict=True
    )
    assert sorted(flat(each.samples for each in streams)) == list(range(8, 26))
    assert all("checkpoint-8" in each and "ignore_data_skip=True" in each for each in message)
    assert set(flat(each.samples for each in restarted)) == set(range(22))
    # The ranks had equal generators at the save.
    assert len({each.draw for each in restarted}) == 1
    assert list(restarted[0].rates) == [9, 10, 11, 12]
    assert "ignore_data_skip=True" in old[0]


def test_trainers_own_checkpoint_resumes_and_its_killed_save_is_passed_over(tmp_path):
    options = {"save_steps": 4, "num_train_epochs": 1}
    (whole,) = on_ranks(1, run, tmp_path, "ddp", options | {"enable": False})
    for step in (8, 11):
        (tmp_path / f"checkpoint-{step}/trainer_state.json").unlink()
    (tmp_path / "checkpoint-8/notes.txt").write_text("mine")
    moved = on_ranks(
        2, run, tmp_path / "new", "ddp", options | {"resume": f"{tmp_path}/checkpoint-4"}
    )
    (resumed,) = on_ranks(1, run, tmp_path, "ddp", options | {"resume": True})

    assert resumed.first_step == 4
    assert resumed.states[4] == moved[0].states[4] == whole.states[4]
    assert resumed.samples == whole.samples[4:]
    assert set(flat(each.samples for each in moved)) == set(flat([whole.samples[4:]]))
    replaced = set(os.listdir(tmp_path / "checkpoint-8"))
    assert {"notes.txt", "manifest", "model.safetensors"} <= replaced
    assert not {"optimizer.pt", "scheduler.pt"} & replaced


class WithWeightedLoss(transformers.Trainer):
    """A Trainer that learns the weight of its loss beside the model."""

    def create_optimizer(self, model=None):
        self.weight = torch.nn.Parameter(torch.ones(()))
        optimizer = super().create_optimizer(model)
        optimizer.add_param_group({"params": [self.weight]})
        return optimizer

    def compute_loss(self, model, *args, **kwargs):
        self.weight.grad = None  # Trainer clears only the model's gradients.
        result = super().compute_loss(model, *args, **kwargs)
        return self.weight * result if model.training else result


class Interrupts(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 6:
            raise KeyboardInterrupt


def extend_and_retry(rank, folder):
    options = {"data": Samples(6), "eval_dataset": Samples(2), "eval_strategy": "epoch"}
    options |= {"save_strategy": "epoch", "lr_scheduler_type": "constant"}
    options |= {"trainer_class": WithWeightedLoss}
    whole = train(folder / "whole", num_train_epochs=3, **options)
    train(folder / "run", num_train_epochs=1, **options)
    options |= {"num_train_epochs": 3, "resume": True}
    with pytest.raises(KeyboardInterrupt):
        train(folder / "run", callbacks=[Interrupts()], **options)
    return whole, train(folder / "run", **options)


def test_finished_run_is_extended_and_an_interrupted_one_is_tried_again(tmp_path):
    ((whole, resumed),) = on_ranks(1, extend_and_retry, tmp_path)
    assert resumed.states == {step: whole.states[step] for step in range(6, 10)}
    state = json.loads((tmp_path / "run/checkpoint-9/trainer_state.json").read_text())
    assert [entry["step"] for entry in state["log_history"]] == [3, 6, 9]
