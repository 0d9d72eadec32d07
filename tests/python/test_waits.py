"""Every wait ends: beside a frozen store, after a restart, in a forked child and across hosts."""

import contextlib
import os
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import harness
import shardkeep
from interrupts import interrupted_soon
from jobs import on_ranks, script
from shardkeep._ranks import _rendezvous, _session

STATE = {"w": np.arange(6)}


@contextlib.contextmanager
def frozen(process):
    os.kill(process, signal.SIGSTOP)
    while Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] != "T":
        time.sleep(0.01)
    try:
        yield
    finally:
        os.kill(process, signal.SIGCONT)


def beside_a_frozen_store(rank):
    host, descriptor = [None, None], None
    if rank == 0:
        listener = socket.create_server(("127.0.0.1", 0))
        host = [os.getpid(), listener.getsockname()[1]]
        descriptor = listener.detach()
    dist.broadcast_object_list(host)
    process, port = host
    store = dist.TCPStore("127.0.0.1", port, 2, rank == 0, master_listen_fd=descriptor)
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    second = dist.new_group()
    shardkeep.save(STATE, "first")
    shardkeep.load(STATE, "first", process_group=second)
    dist.barrier()
    if rank == 1:
        with frozen(process):
            with pytest.raises(shardkeep.RankTimeoutError, match=r"rank 0 is stuck.* 0\.2 s"):
                shardkeep.load(STATE, "first", timeout=0.2)
            with pytest.raises(shardkeep.RankTimeoutError, match="store does not answer"):
                shardkeep.Run("run", timeout=0.2)
            with interrupted_soon(0.3):
                shardkeep.save(STATE, "connected", process_group=second)
            with interrupted_soon(0.3):
                shardkeep.save(STATE, "unconnected")
    dist.barrier()


def test_timeout_and_ctrl_c_hold_while_the_host_of_the_store_is_frozen():
    on_ranks(2, beside_a_frozen_store)


@pytest.mark.parametrize("count", [0, 1, 2, _rendezvous._CLOSED + 2])
def test_ranks_meet_whatever_a_killed_attempt_left_in_the_store(count):
    store = dist.HashStore()
    store.add(_rendezvous._NEWEST, 7)
    store.add("ranks-at/7", count)
    numbers = []

    def attend(rank):
        numbers.append(_rendezvous.rendezvous(store, rank, 3, harness.HANG_SECONDS))

    followers = [threading.Thread(target=attend, args=[rank]) for rank in (1, 2)]
    for follower in followers:
        follower.start()
    while store.add("ranks-at/7", 0) < count + 2:
        time.sleep(0.001)
    attend(0)
    for follower in followers:
        follower.join()
    assert numbers == [8, 8, 8]


def with_changing_options(rank):
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(5 * rank)
    run = shardkeep.Run("run", timeout=500)
    for number, threads in enumerate([0, 0, 2, 1]):
        shardkeep.async_save(STATE, f"saved{number}", timeout=600 + number, threads=threads)
    shardkeep.load({"w": np.zeros(6, int)}, "saved3", threads=3)
    shardkeep.async_save(STATE, "last", timeout=700, threads=1).wait()
    # One connection serves the calls, and one the single writer with its snapshot.
    session = _session.of(None, 700, 1)
    assert [session.channel.timeout, session.writer._background.timeout] == [700, 700]
    run.async_save(1, STATE).wait()
    channels = [session.channel, run._writer._background, session.writer._background]
    assert [channel.timeout for channel in channels] == [500, 500, 700]


def test_calls_share_one_writer_whatever_their_options_and_restart_counts():
    on_ranks(2, with_changing_options)


def test_handle_and_run_raise_in_a_forked_child_and_serve_the_parent():
    script("""
        import os, numpy, shardkeep
        state = {"w": numpy.ones(10**7)}
        run = shardkeep.Run("run")
        handle = run.async_save(1, state, background_copy=True)
        if os.fork() == 0:
            calls = [handle.wait, handle.done, handle.wait_until_copied, run.wait, run.latest]
            for call in [*calls, lambda: run.save(2, state), lambda: run.resume(state)]:
                try:
                    call()
                    os._exit(1)
                except shardkeep.InvalidArgumentError as error:
                    assert "forked" in str(error)
            shardkeep.async_save({"n": 1}, "own").wait()
            raise SystemExit
        assert os.wait()[1] == 0
        handle.wait()
        assert run.latest() == 1
        """)


ON_TWO_HOSTS = """
    import ctypes, os, subprocess, torch.distributed as dist, shardkeep
    from torch.testing._internal.distributed import fake_pg

    rank = int(os.fork() == 0)
    assert ctypes.CDLL(None).unshare(0x40000000) == 0  # Each rank gets a network of its own.
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    del os.environ["GLOO_SOCKET_IFNAME"]
    dist.init_process_group("fake", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    try:
        shardkeep.save({"n": 1}, "saved")
    except shardkeep.RankTimeoutError as error:
        os.write(1, f"{error}\\n".encode())
    if rank == 0:
        assert os.wait()[1] == 0
"""


def test_hostname_that_resolves_to_loopback_is_named_on_all_ranks():
    harness.need_tool("ip")
    rename = 'hostname localhost && exec "$@"'
    under = [harness.need_tool("unshare"), "-rnu", "sh", "-c", rename, "sh"]
    if subprocess.run([*under, "true"], check=False, capture_output=True).returncode != 0:
        harness.unavailable("a network namespace cannot be made here")
    said = script(ON_TWO_HOSTS, under=under).stdout.splitlines()
    assert ["its hostname 'localhost' resolves to" in line for line in said] == [True, True], said


@pytest.mark.parametrize("as_object", [True, False])
def test_optimizer_and_load_wait_for_a_background_copy(as_object):
    model = torch.nn.Linear(256, 256, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    model.weight.grad = torch.ones(256, 256)
    shardkeep.save({"model": model}, "initial")
    for change in [optimizer.step, lambda: shardkeep.load({"model": model}, "initial")]:
        before = model.weight.detach().clone()
        state = {"ahead": torch.ones(2**24), "model": model}
        state["optimizer"] = optimizer if as_object else optimizer.state_dict()
        handle = shardkeep.async_save(state, "saved", overwrite=True, background_copy=True)
        change()
        handle.wait()
        assert not torch.equal(model.weight, before)
        assert np.array_equal(shardkeep.open("saved")["model.weight"][...], before)
