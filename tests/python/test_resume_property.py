"""Random training set-ups resume exactly, or refuse what belongs to another number of ranks.

SHARDKEEP_RESUME_SEEDS=100:400 runs those seeds instead of the first few.
"""

import contextlib
import os

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import shardkeep
from jobs import on_ranks
from setups import DECLARED, Job, random_setup

SEEDS = range(*map(int, os.environ.get("SHARDKEEP_RESUME_SEEDS", "0:30").split(":")))
SIZES = [1, 2, 3]
LATER_STEPS = 4  # These steps reach into another epoch.


def sizes_of(seed):
    """Returns the number of ranks that saves, and the other one that loads."""
    return SIZES[seed % 3], SIZES[(seed + 1 + seed // 3 % 2) % 3]


@contextlib.contextmanager
def naming(seed):
    try:
        yield random_setup(seed)
    except BaseException as error:
        error.add_note(f"seed {seed}, on {sizes_of(seed)} ranks: {random_setup(seed)}")
        raise


def differences(got, expected):
    return [name for name in expected | got if got.get(name) != expected.get(name)]


def assert_same(got, expected):
    assert got == expected, differences(got, expected)


def save_and_train_on(job, path):
    saver, step = job.setup.saver, job.state["step"]
    with shardkeep.Run(path) if "run" in saver else contextlib.nullcontext() as run:
        if saver == "run":
            run.save(step, job.state)
        elif saver == "async run":
            run.async_save(step, job.state)
        elif saver == "save":
            shardkeep.save(job.state, path)
        else:
            handle = shardkeep.async_save(job.state, path, background_copy=saver == "background")
        job.train(LATER_STEPS)
        if saver in ("async", "background"):
            handle.wait()


def load(job, path, **options):
    if "run" in job.setup.saver:
        with shardkeep.Run(path) as run:
            assert run.resume(job.state, **options) == job.setup.steps
    else:
        shardkeep.load(job.state, path, **options)
    job.forget_iterator()


def resume_on_the_same_ranks(rank, folder):
    mesh, shots = init_device_mesh("cpu", (dist.get_world_size(),)), {}
    for seed in (seed for seed in SEEDS if sizes_of(seed)[0] == mesh.size()):
        with naming(seed) as setup:
            unbroken = Job(setup, mesh, 0).train(setup.steps + LATER_STEPS).snapshot()
            saved = Job(setup, mesh, 0).train(setup.steps)
            shots[seed] = saved.snapshot()
            assert differences(shots[seed], unbroken)
            save_and_train_on(saved, folder / str(seed))
            assert_same(saved.snapshot(), unbroken)
            fresh = Job(setup, mesh, 1).train(setup.steps_of_fresh)
            load(fresh, folder / str(seed))
            assert_same(fresh.snapshot(), shots[seed])
            assert_same(fresh.train(LATER_STEPS).snapshot(), unbroken)
    return shots


def load_what_fits(job, path, refusable):
    """Loads `path` without each name that an error gives, and returns those names.

    They must be in `refusable`.
    """
    refused = []
    while True:
        try:
            load(job, path, exclude=[each for name in refused for each in (name, f"{name}.*")])
        except shardkeep.Error as error:
            named = [name for name in refusable if f"'{name}" in str(error)]
            if not set(named) - set(refused):
                raise
            refused += named
        else:
            return refused


def resume_on_other_ranks(rank, folder, shots):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for seed in (seed for seed in SEEDS if sizes_of(seed)[1] == mesh.size()):
        with naming(seed) as setup:
            job = Job(setup, mesh, 1).train(setup.steps_of_fresh)
            differing = {name for each in shots[seed] for name in differences(each, shots[seed][0])}
            own = differing | (job.state.keys() & DECLARED)
            own |= {"optimizer"} if job.has_own_optimizer else set()
            refused = load_what_fits(job, folder / str(seed), own)
            assert set(refused) == own, (refused, own)
            changed = differences(job.snapshot(), shots[seed][0])
            assert set(changed) <= own, (changed, own)
            job.train(1)


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """Runs each set-up on its own ranks. Returns the folder, and each rank's state at the save."""
    folder, shots = tmp_path_factory.mktemp("setups"), {}
    for size in SIZES:
        ranks = on_ranks(size, resume_on_the_same_ranks, folder)
        shots |= {seed: [each[seed] for each in ranks] for seed in ranks[0]}
    return folder, shots


def test_same_ranks_go_on_as_an_unbroken_run(resumed):
    assert sorted(resumed[1]) == list(SEEDS)


@pytest.mark.parametrize("size", SIZES)
def test_other_ranks_get_the_exact_state_or_an_error_for_what_differed(resumed, size):
    on_ranks(size, resume_on_other_ranks, *resumed)
