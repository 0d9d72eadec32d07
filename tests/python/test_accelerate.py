"""Tests Accelerator.save_state() and load_state() in the loop of Accelerate's own examples."""

import collections
import itertools
import os
import pickle
import resource
import shutil
import signal
import sys
import weakref

import pytest
import torch

import shardkeep
from hugging_face import (
    Killed,
    Samples,
    accelerate,
    die_when_writing_a_shard,
    digest,
    dying,
    flat,
    force_fsdp2,
    language_model,
    launch,
    masking,
    record_samples,
    with_lora,
)
from jobs import on_ranks
from states import Keeper

NO_GPUS = pytest.mark.skipif(torch.cuda.device_count() < 3, reason="it needs three CUDA devices")


class Job:
    """An Accelerate job. `kind` is "ddp", "fsdp2" or "cuda-fsdp2", and may have "+lora"."""

    def __init__(self, folder, kind="ddp", *, enable=True, limit=None, loader=(), **settings):
        launch(torch.distributed.get_rank())
        samples = Samples(settings.pop("samples", 22))
        project = accelerate.utils.ProjectConfiguration(
            str(folder), automatic_checkpoint_naming=True, total_limit=limit
        )
        plugin = "cuda" in kind and accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
        self.accelerator = accelerator = accelerate.Accelerator(
            cpu="cuda" not in kind,
            fsdp_plugin=plugin or None,
            project_config=project,
            dataloader_config=accelerate.DataLoaderConfiguration(**settings),
        )
        if kind.startswith("fsdp2"):
            force_fsdp2(accelerator)
        if enable:
            shardkeep.accelerate.enable(accelerator)
        model = with_lora(language_model()) if "lora" in kind else language_model()
        self.samples = record_samples(model)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        options = {"shuffle": True, "collate_fn": masking} | dict(loader)
        data = torch.utils.data.DataLoader(samples, batch_size=2, **options)
        prepared = accelerator.prepare(model, optimizer, data, scheduler)
        self.model, self.optimizer, self.loader, self.scheduler = prepared
        self.place = Keeper(epoch=0, batch=0, step=0)
        accelerator.register_for_checkpointing(self.place)
        torch.rand(100 * accelerator.process_index)
        self.states = {}

    def resume(self, path=None, **options):
        self.accelerator.load_state(path, **options)
        self.states[self.place.fields["step"]] = digest(self.model, self.optimizer)
        return self

    def train(self, saves=(), dies_at=None, epochs=3, by_steps=False):
        accelerator, place = self.accelerator, self.place.fields
        start, skip = place["epoch"], place["batch"]
        if by_steps:
            start, skip = divmod(place["step"], len(self.loader))
        for epoch in range(start, epochs):
            first = skip if epoch == start else 0
            loader = self.loader
            if self.states and epoch == start and not accelerator.use_stateful_dataloader:
                loader = accelerator.skip_first_batches(loader, first)
            elif first == len(loader):
                continue
            for number, batch in enumerate(loader, first + 1):
                accelerator.backward(self.model(**batch).loss)
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
                place |= {"epoch": epoch, "batch": number, "step": place["step"] + 1}
                self.states[place["step"]] = digest(self.model, self.optimizer)
                if place["step"] == dies_at:
                    shardkeep.accelerate.wait(accelerator)
                    die_when_writing_a_shard()
                if place["step"] in saves:
                    accelerator.save_state()
        if hasattr(accelerator, "_shardkeep"):
            shardkeep.accelerate.wait(accelerator)
        torch.distributed.barrier()
        return self.states, self.samples, torch.rand(()).item()


def killed_in_second_save(rank, folder, kind):
    with dying():
        Job(folder, kind).train(saves=(8, 10), dies_at=10)


def unbroken_and_resumed(rank, folder, kind):
    return Job(folder, kind).train(), Job(folder, kind).resume().train()


def resume_and_save(rank, folder, kind):
    moved = Job(folder, kind).resume().train(saves=[9])
    return moved, Job(folder, kind).resume().train()


@pytest.mark.parametrize(
    "kind", ["ddp+lora", "fsdp2", pytest.param("cuda-fsdp2", marks=[pytest.mark.gpu, NO_GPUS])]
)
def test_job_that_is_killed_in_a_save_resumes_on_two_ranks_and_on_three(tmp_path, kind):
    on_ranks(2, killed_in_second_save, tmp_path, kind, statuses=[Killed()] * 2)
    assert list(tmp_path.glob("checkpoints/checkpoint_1/pending-*"))
    assert not (tmp_path / "checkpoints/checkpoint_1/manifest").exists()
    stored = shardkeep.open(tmp_path / "checkpoints/checkpoint_0").tensors
    assert any("wte" in name for name in stored) == ("lora" not in kind)

    two = on_ranks(2, unbroken_and_resumed, tmp_path, kind)
    for (states, samples, draw), resumed in two:
        assert resumed == ({step: states[step] for step in range(8, 19)}, samples[8:], draw)

    three = on_ranks(3, resume_and_save, tmp_path, kind)
    assert three[0][0][0][8] == two[0][0][0][8]
    assert len({moved[2] for moved, _ in three}) == 3
    before = flat(whole[1][6:8] for whole, _ in two)
    assert set(flat(moved[1][:3] for moved, _ in three)) == set(range(22)) - set(before)
    assert all(again[1:] == (moved[1][1:], moved[2]) for moved, again in three)


SETUPS = {
    "shuffled": {},
    "seedable": {"use_seedable_sampler": True},
    "stateful": {"use_stateful_dataloader": True, "loader": {"collate_fn": None}},
    "workers": {"loader": {"collate_fn": None, "num_workers": 1, "persistent_workers": True}},
}


def resume_inside_and_between_epochs(rank, folder, names):
    inexact = []
    for name in names:
        options = SETUPS[name] | {"samples": 6 * torch.distributed.get_world_size() - 1}
        states, _, draw = Job(folder / name, **options).train(saves=(3, 4, 5))
        for number, by_steps in ((0, True), (0, False), (1, False), (2, False)):
            job = Job(folder / name, **options)
            job.resume(f"{folder}/{name}/checkpoints/checkpoint_{number}")
            resumed, _, last_draw = job.train(by_steps=by_steps)
            if (resumed[9], last_draw) != (states[9], draw):
                inexact.append((name, number, by_steps))
    return inexact


@pytest.mark.parametrize(
    ("ranks", "names"), [(1, ["shuffled", "stateful", "workers"]), (2, ["seedable", "stateful"])]
)
def test_resume_is_exact_with_any_loader(tmp_path, ranks, names):
    assert on_ranks(ranks, resume_inside_and_between_epochs, tmp_path, names) == [[]] * ranks


def save_for_other_ranks(rank, folder):
    Job(folder / "own", enable=False).train([2], epochs=1)
    return Job(folder / "stateful", **SETUPS["stateful"]).train([2, 6], epochs=1)[1]


def go_on_with_other_ranks(rank, folder):
    with pytest.raises(shardkeep.InvalidArgumentError, match=r"skips 2 batches.*after 6"):
        Job(folder / "stateful").resume().train(by_steps=True)

    inside = folder / "stateful/checkpoints/checkpoint_0"
    job = Job(folder / "stateful", **SETUPS["stateful"]).resume(inside)
    samples = [batch["input_ids"][:, 0].tolist() for batch in job.loader]

    job = Job(folder / "stateful").resume(inside)
    with pytest.raises(shardkeep.InvalidArgumentError, match=r"skips 3 batches.*after 2, or 8"):
        next(iter(accelerate.skip_first_batches(job.loader, 3)))

    job = Job(folder / "stateful", **SETUPS["stateful"], use_seedable_sampler=True)
    with pytest.raises(shardkeep.InvalidArgumentError, match=r"by the seed.*restart_loaders"):
        job.resume(inside)
    assert len(list(job.resume(inside, restart_loaders=True).loader)) == 4

    with pytest.raises(shardkeep.InvalidArgumentError, match=r"on 2 ranks.*restart_loaders"):
        Job(folder / "own").resume().train()
    return samples


def test_other_ranks_go_on_after_the_samples_that_were_taken_or_raise(tmp_path):
    before = flat(each[:2] for each in on_ranks(2, save_for_other_ranks, tmp_path))
    after = flat(on_ranks(3, go_on_with_other_ranks, tmp_path))
    assert set(after) == set(range(22)) - set(before)


def use_hooks_and_limits(rank, folder):
    Job(folder / "limit", limit=2).train([1, 2, 3], epochs=1)

    own = Job(folder, enable=False)
    own.train([3], epochs=1)
    job = Job(folder).resume()
    assert job.states[3] == own.states[3]
    job.accelerator.project_configuration.automatic_checkpoint_naming = False
    path = folder / "checkpoints/checkpoint_0"

    def save_model(models, weights, directory):
        if rank == 0:
            torch.save(weights.pop(), f"{directory}/by_hook.pt")

    def load_model(models, directory):
        models.pop().load_state_dict(torch.load(f"{directory}/by_hook.pt"))

    job.train(epochs=1)
    job.accelerator.register_save_state_pre_hook(save_model)
    job.place.fields |= {"history": torch.arange(3), "counts": {"seen": 2}}
    assert job.accelerator.save_state(str(path)) == path
    shardkeep.accelerate.wait(job.accelerator)
    torch.distributed.barrier()
    again = Job(folder)
    again.place.fields["counts"] = collections.defaultdict(int)
    again.accelerator.register_load_state_pre_hook(load_model)
    assert again.resume(path).states[6] == job.states[6]
    assert again.place.fields["history"].tolist() == [0, 1, 2]
    assert [again.place.fields["counts"][key] for key in ("seen", "absent")] == [2, 0]
    assert len(again.optimizer.state) == len(job.optimizer.state)


def test_hooks_limits_and_accelerates_own_checkpoints_work_as_before(tmp_path):
    on_ranks(2, use_hooks_and_limits, tmp_path)
    assert sorted(os.listdir(tmp_path / "limit/checkpoints")) == ["checkpoint_1", "checkpoint_2"]
    path = tmp_path / "checkpoints/checkpoint_0"
    assert {name for name in os.listdir(path) if name[:6] != "shard-"} == {"by_hook.pt", "manifest"}
    assert not [name for name in shardkeep.open(path) if name.startswith("model")]


def save_with_hook(rank, folder, dies_at):
    job = Job(folder)
    job.accelerator.project_configuration.automatic_checkpoint_naming = False
    job.accelerator.register_save_state_pre_hook(
        lambda _, weights, path: torch.save(weights.pop(), f"{path}/by_hook.pt")
    )
    job.accelerator.register_load_state_pre_hook(
        lambda models, path: models.pop().load_state_dict(torch.load(f"{path}/by_hook.pt"))
    )
    if dies_at is None:
        (state,) = job.resume(folder / "last").states.items()
        return state

    def die(event, arguments):
        if event == "os.rename" and "by_hook" in arguments[0]:
            os.kill(os.getpid(), signal.SIGKILL)

    job.accelerator.save_state(folder / "last")
    job.train(epochs=1)
    if dies_at == "moving":
        sys.addaudithook(die)
    else:
        job.accelerator.register_save_state_pre_hook(lambda *_: die_when_writing_a_shard())
    with dying():
        job.accelerator.save_state(folder / "last")
        shardkeep.accelerate.wait(job.accelerator)


def states_of_one_epoch(rank, folder):
    job = Job(folder)
    return {0: digest(job.model, job.optimizer)} | job.train(epochs=1)[0]


def test_files_of_a_hook_change_with_the_commit(tmp_path):
    (states,) = on_ranks(1, states_of_one_epoch, tmp_path)
    for dies_at, step in (("writing", 0), ("moving", 11)):
        on_ranks(1, save_with_hook, tmp_path / dies_at, dies_at, statuses=[Killed()])
        assert on_ranks(1, save_with_hook, tmp_path / dies_at, None) == [(step, states[step])]


def handle_the_files(rank, folder):
    job = Job(folder)
    accelerator = job.accelerator
    accelerator.project_configuration.automatic_checkpoint_naming = False
    accelerator.register_for_checkpointing(Keeper(ballast=torch.zeros(8 << 20)))
    accelerator.save_model(job.model, folder / "new")
    accelerator.save_state(folder / "new")
    os.rename(folder / "new", folder / "first")
    accelerator.save_state(folder / "second")
    shutil.copytree(folder / "second", folder / "copy")

    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    accelerator.save_state(folder / "third")
    for older in ("first", "second"):
        with pytest.raises(shardkeep.Error, match="third"):
            shutil.rmtree(folder / older)
    with pytest.raises(shardkeep.Error, match="third"):
        shardkeep.accelerate.wait(accelerator)

    model = weakref.ref(accelerator.unwrap_model(job.model))
    del job
    accelerator.free_memory()
    assert model() is None
    assert pickle.loads(pickle.dumps(accelerator)).step == 0


def test_programs_own_renames_copies_and_removals_wait_for_the_save(tmp_path):
    on_ranks(1, handle_the_files, tmp_path)
    assert all(shardkeep.verify(tmp_path / name) for name in ("first", "second", "copy"))
    assert {"manifest", "model.safetensors"} <= set(os.listdir(tmp_path / "first"))


def save_on_some_ranks(rank, folder):
    job = Job(folder)
    shardkeep._adapters._accelerate._callers._PATIENCE_SECONDS = 0.1
    for batch in itertools.islice(job.loader, 2):
        job.accelerator.backward(job.model(**batch).loss)
        job.optimizer.step()
        if rank != 1:
            job.accelerator.save_state()
    shardkeep.accelerate.wait(job.accelerator)
    torch.distributed.barrier()
    return digest(job.model, job.optimizer) == Job(folder).resume().states[0]


def test_first_rank_saves_alone_under_ddp_if_not_all_call(tmp_path):
    assert on_ranks(3, save_on_some_ranks, tmp_path) == [True] * 3
