"""Every rank hears of exceptions, signals and exits, and nothing is lost."""

import os
import resource
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import harness
import shardkeep
from interrupts import interrupted_soon
from jobs import on_ranks, script
from shardkeep import Sharded
from states import flip_payload_bit


def piece(rank, value=1, size=1000):
    return {"w": Sharded(np.full(size, value), (3 * size,), (rank * size,))}


def blocking_async_save(*args, **options):
    shardkeep.async_save(*args, **options).wait()


class Breaks:
    def __init__(self, method):
        self.method = method

    def state_dict(self):
        return {"n": 1 // (self.method != "state_dict")}

    def load_state_dict(self, state):
        return 1 // (self.method != "load_state_dict")


def exceptions_and_bad_paths(rank):
    expected = ZeroDivisionError if rank == 1 else shardkeep.Error
    saying = "by zero" if rank == 1 else "rank 1: ZeroDivisionError"

    def breaking(method):
        return piece(rank) | {"b": Breaks(method if rank == 1 else None)}

    Path(f"file{rank}").touch()
    dist.barrier()
    for save in [shardkeep.save, blocking_async_save]:
        with pytest.raises(expected, match=saying):
            save(breaking("state_dict"), "saved")
        with pytest.raises(shardkeep.InvalidArgumentError, match="cannot be saved"):
            save({"x": print if rank == 2 else 0}, "saved")
        with pytest.raises(shardkeep.InvalidArgumentError, match="a path was expected"):
            save(piece(rank), None if rank == 0 else "saved")
        with pytest.raises(shardkeep.InvalidArgumentError, match="different paths"):
            save(piece(rank), f"saved{rank}")
        with pytest.raises(shardkeep.Error, match="file0"):
            save(piece(rank), "file0/saved")
    with pytest.raises(FileNotFoundError, match="saved"):
        shardkeep.load(piece(rank), "saved")
    shardkeep.save(breaking(None), "saved")
    for method in ["state_dict", "load_state_dict"]:
        with pytest.raises(expected, match=saying):
            shardkeep.load(breaking(method), "saved")


def test_one_ranks_exception_or_a_bad_path_raises_on_all_and_the_job_goes_on():
    on_ranks(3, exceptions_and_bad_paths)


def values_that_differ(rank):
    state = piece(rank) | {"loss": rank / 2, "log": bytes([rank]) * 10**5 * rank}
    if rank == 0:
        del state["log"]
        torch.save({"old": 1}, "saved")
    dist.barrier()
    with pytest.raises(ValueError, match="'log' differs"):
        shardkeep.save(state, "saved", overwrite=True, take_first="log" if rank == 1 else ())
    shardkeep.save(state, "saved", overwrite=True, take_first=["loss", "log"])
    assert shardkeep.load("saved", include="lo*") == {"loss": 0, "log": b"\1" * 10**5}


def test_only_the_first_copy_is_saved_if_all_ranks_ask_for_that():
    on_ranks(3, values_that_differ)


def unheard_error(rank):
    shardkeep.save(piece(rank), "saved")
    handle = shardkeep.async_save(piece(rank), "saved")
    if rank == 0:
        with pytest.raises(FileExistsError):
            handle.wait()
    with pytest.raises(FileExistsError, match=r"asynchronous save to .*saved failed"):
        shardkeep.save(piece(rank), "next")
    shardkeep.save(piece(rank), "next")


def test_error_that_some_rank_has_not_heard_is_raised_by_the_next_save():
    on_ranks(3, unheard_error)


FULL_DISK = """
    import multiprocessing, numpy, shardkeep, torch.distributed as dist

    def work(rank):
        dist.init_process_group("gloo", "file://{store}", rank=rank, world_size=2)
        shardkeep.save({{"w": numpy.arange(10)}}, "disk/saved")
        large = {{"large": numpy.ones(10**6)}} if rank == 1 else {{}}
        for save in [shardkeep.save, lambda *a, **k: shardkeep.async_save(*a, **k).wait()]:
            try:
                save(large, "disk/saved", overwrite=True)
            except shardkeep.NoSpaceError as error:
                assert "disk is full" in str(error)
                print(f"{{rank}} {{error.errno}};", end="", flush=True)
        assert shardkeep.load("disk/saved")["w"].sum() == 45

    ranks = [multiprocessing.Process(target=work, args=(rank,)) for rank in range(2)]
    [rank.start() for rank in ranks], [rank.join() for rank in ranks]
    assert [rank.exitcode for rank in ranks] == [0, 0]
"""


def test_full_disk_raises_on_all_ranks_and_keeps_the_old_checkpoint(tmp_path):
    Path("disk").mkdir()
    mount = 'mount -t tmpfs -o size=1m tmpfs disk && exec "$@"'
    under = [harness.need_tool("unshare"), "-rm", "sh", "-c", mount, "sh"]
    if subprocess.run([*under, "true"], check=False).returncode != 0:
        harness.unavailable("a tmpfs cannot be mounted in a private namespace here")
    said = script(FULL_DISK.format(store=tmp_path / "store"), under=under).stdout
    assert sorted(said.split(";")) == ["", *["0 28"] * 2, *["1 28"] * 2]


def one_leaves(rank):
    shardkeep.save(piece(rank), "saved")
    if rank == 2:
        os._exit(3)
    with pytest.raises(shardkeep.RankTimeoutError, match="rank 2 has exited"):
        shardkeep.save(piece(rank, 2), "saved", overwrite=True)


def test_rank_that_exits_is_noticed_without_the_time_out():
    on_ranks(3, one_leaves, statuses=[0, 0, 3])
    assert shardkeep.load("saved")["w"].max() == 1


def one_stays_away(rank):
    if rank != 2:
        with pytest.raises(TimeoutError, match=r"did not come within 0\.5 s"):
            shardkeep.save(piece(rank), "saved", timeout=0.5)
    dist.barrier()
    shardkeep.save(piece(rank), "saved")


def test_rank_that_does_not_call_costs_the_time_out():
    on_ranks(3, one_stays_away)


def interrupted_while_waiting(rank):
    def save(value):
        shardkeep.save(piece(rank, value), "saved", overwrite=True)

    if rank == 0:
        with interrupted_soon():
            save(0)  # The ranks have not met before this save.
    dist.barrier()
    save(1)
    if rank == 0:
        with interrupted_soon():
            save(2)
    dist.barrier()
    if rank != 0:
        with pytest.raises(shardkeep.RankTimeoutError, match="rank 0 stopped waiting"):
            save(2)
    save(3)


def test_ctrl_c_ends_a_wait_for_other_ranks_who_hear_of_it():
    on_ranks(3, interrupted_while_waiting)
    assert set(shardkeep.load("saved")["w"]) == {3}


def test_ctrl_c_stops_a_save_while_other_threads_run():
    shardkeep.save({"w": np.arange(3)}, "saved")
    # Only a second Python thread can send the signal, and only a save without the GIL lets it.
    script(
        """
        import glob, os, signal, threading, time, numpy, shardkeep

        def interrupt():
            while len(glob.glob("saved/shard-*")) < 2:
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        large = numpy.broadcast_to(numpy.ones(2**17), (2**13, 2**17))  # 8 GiB
        threading.Thread(target=interrupt).start()
        try:
            shardkeep.save({"w": large}, "saved", overwrite=True)
        except KeyboardInterrupt:
            raise SystemExit(7)
        """,
        status=7,
    )
    assert shardkeep.load("saved")["w"].tolist() == [0, 1, 2]
    assert len(os.listdir("saved")) == 2


def test_process_finishes_its_save_before_it_ends():
    script("""
        import os, sys, numpy, shardkeep
        shardkeep.async_save({"w": numpy.ones(10**7)}, "saved")
        shardkeep.Run("run").async_save(1, {"w": numpy.ones(10**7)})
        os.chdir("/")
        if os.fork() == 0:
            sys.exit()
        assert os.wait()[1] == 0
        assert "torch" not in sys.modules
        """)
    assert shardkeep.verify("saved")
    assert shardkeep.verify("run/step-00000001")


def test_process_reports_a_failure_that_nobody_waited_for():
    shardkeep.save({}, "saved")
    start = "import shardkeep; handle = shardkeep.async_save({'n': 1}, 'saved')\n"
    assert "saved failed" in script(start, status=1).stderr
    assert script(start + "try: handle.wait()\nexcept FileExistsError: pass").stderr == ""


def leave_in_flight(rank, largest_file):
    if rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    shardkeep.async_save(piece(rank, size=10**6), "saved")
    dist.destroy_process_group()


@pytest.mark.parametrize(("largest_file", "status"), [(10**9, 0), (10**6, 1)])
def test_ranks_that_leave_with_a_save_in_flight_finish_it_or_all_fail(largest_file, status):
    on_ranks(3, leave_in_flight, largest_file, statuses=[status] * 3)
    assert Path("saved/manifest").exists() == (status == 0)


def with_workers(rank):
    handle = shardkeep.async_save(piece(rank), "saved")
    loader = torch.utils.data.DataLoader(range(3), num_workers=1, multiprocessing_context="fork")
    assert [int(each) for each in loader] == [0, 1, 2]
    handle.wait()
    shardkeep.load(piece(rank), "saved")


def test_data_loader_may_fork_beside_a_save():
    on_ranks(3, with_workers)


def training_state(step):
    model = torch.nn.Linear(64, 64)
    optimizer = torch.optim.Adam(model.parameters())
    with torch.no_grad():
        model.weight.copy_(torch.arange(4096).view(64, 64) + step * 5000)
        model.bias.fill_(step)
    if step:
        optimizer.state[model.bias] = {"step": torch.tensor(1.0 * step), "exp_avg": model.bias * 2}
    return {"model": model, "optimizer": optimizer}


def long_run(rank):
    with shardkeep.Run("run", keep=2, keep_every=2) as run:
        assert run.resume(training_state(0)) is None
        for step in range(1, 6):
            state = training_state(step)
            handle = run.async_save(step, state, background_copy=step % 2)
            handle.wait_until_copied()
            state["model"].weight.detach().zero_()
    assert run.latest() == 5
    if rank == 0:
        assert sorted(os.listdir("run")) == [f"step-0000000{step}" for step in (2, 4, 5)]
        flip_payload_bit(
            Path(run.path(5)), training_state(5)["model"].weight.detach().numpy().tobytes()
        )
    dist.barrier()
    fresh = training_state(0)
    assert shardkeep.Run("run").resume(fresh) == 4
    assert torch.equal(fresh["model"].weight, training_state(4)["model"].weight)
    assert fresh["optimizer"].state[fresh["model"].bias]["exp_avg"][0] == 8
    with pytest.raises(FileExistsError, match="did not resume"):
        shardkeep.Run("run").save(1, fresh)


def test_run_keeps_what_it_is_told_and_passes_over_damage(caplog):
    on_ranks(2, long_run)
    assert shardkeep.Run("run").resume(training_state(0)) == 4
    assert "passed over" in caplog.text


def test_new_run_resumes_the_save_that_this_process_has_in_flight():
    state = {"w": np.ones(10**7)}
    first = shardkeep.Run("run")
    first.async_save(1, state)
    assert shardkeep.Run("run").resume(state) == 1
