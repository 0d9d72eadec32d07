"""Counts the connections between the ranks, and tests what is said if they cannot be made."""

import contextlib
import gc
import json
import os
import resource
import subprocess

import pytest
import torch.distributed as dist

import harness
import shardkeep
from jobs import on_ranks, script

# The ranks are forked, so that torch is imported once. Their backend opens no socket, and like NCCL
# it cannot carry the host's bytes.
COUNT_SOCKETS = """
    import ctypes, gc, json, os, traceback, numpy, shardkeep, torch, torch.distributed as dist
    from torch.testing._internal.distributed import fake_pg

    def sockets():
        return sum(os.readlink(each).startswith("socket:") for each in os.scandir("/proc/self/fd"))

    def be_rank(rank, size):
        store = dist.FileStore(f"store{size}", size)
        dist.init_process_group("fake", store=store, rank=rank, world_size=size)
        before = sockets()
        state = {"w": shardkeep.Sharded(numpy.full(1, rank), (size,), (rank,))}
        shardkeep.async_save(state, f"saved{size}").wait()
        os.write(1, json.dumps([size, sockets() - before]).encode() + b"\\n")
        shardkeep.load(state, f"saved{size}")

    def run(size):
        for rank in range(size):
            if os.fork() == 0:
                try:
                    be_rank(rank, size)
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
                os._exit(0)
        assert [os.wait()[1] for _ in range(size)] == [0] * size

    del os.environ["GLOO_SOCKET_IFNAME"]
    gc.freeze()
    run(9)
    # From here on, the names of torch's own Gloo come first for any library that is loaded.
    ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so", ctypes.RTLD_GLOBAL)
    run(36)
"""


def test_sockets_of_a_rank_do_not_grow_with_the_job_and_torchs_gloo_is_left_alone():
    # On an address that is not loopback, the ranks also watch each other's hosts.
    harness.need_tool("ip")
    setup = 'ip link set lo up && ip address add $0 dev lo && hostname $0 && exec "$@"'
    under = [harness.need_tool("unshare"), "-rnu", "sh", "-c", setup, "10.9.0.1"]
    if subprocess.run([*under, "true"], check=False, capture_output=True).returncode != 0:
        harness.unavailable("a network namespace cannot be made here")
    said = [json.loads(line) for line in script(COUNT_SOCKETS, under=under).stdout.splitlines()]
    for size in 9, 36:
        counts = [count for of, count in said if of == size]
        # Each link of the tree has one connection for calls, one for the background, and one watch.
        assert sum(counts) == 3 * 2 * (size - 1)
        assert max(counts) <= 3 * 9


@contextlib.contextmanager
def with_free_descriptors(count):
    gc.collect()
    taken = []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.dup(0))
    for _ in range(count):
        os.close(taken.pop())
    try:
        yield
    finally:
        for descriptor in taken:
            os.close(descriptor)


def short_of_descriptors(rank):
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
    # Each step of connecting, up to the connection for the background, runs out in its turn.
    for free in range(2, 20):
        group = dist.new_group()
        with with_free_descriptors(free) if rank == 0 else contextlib.nullcontext():
            try:
                shardkeep.prepare({}, process_group=group)
                break
            except shardkeep.RankTimeoutError as error:
                said = str(error)
        assert "rank 0: the limit of 200 open files" in said
        assert "ulimit -n" in said
        dist.destroy_process_group(group)
    shardkeep.save({"free": free}, "saved")


def test_limit_on_descriptors_is_named_on_all_ranks():
    on_ranks(3, short_of_descriptors)
    assert 4 < shardkeep.load("saved")["free"] < 19


def with_a_low_soft_limit(_):
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 400))
    with with_free_descriptors(2):
        shardkeep.save({"n": 1}, "saved")


def test_soft_limit_on_descriptors_is_raised():
    on_ranks(2, with_a_low_soft_limit)


def beside_an_unknown_interface(rank):
    if rank == 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    with pytest.raises(shardkeep.RankTimeoutError, match=r"rank 1 cannot start Gloo.*absent0"):
        shardkeep.save({}, "saved")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    shardkeep.save({}, "saved")


def test_rank_that_cannot_listen_is_named_on_all_ranks():
    on_ranks(3, beside_an_unknown_interface)
