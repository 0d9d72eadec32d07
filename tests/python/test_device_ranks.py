"""Ranks compare their replicas on the GPU, and only the stored copy goes to the host."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import devices
import shardkeep
from devices import assert_same, bits, random_bits
from jobs import on_ranks
from shardkeep._ranks import _session

SAVES = {
    "blocking": shardkeep.save,
    "asynchronous": lambda *args: shardkeep.async_save(*args).wait(),
    "background": lambda *args: shardkeep.async_save(*args, background_copy=True).wait(),
}


def save_one_replica(_rank, directory, kind):
    with devices.opened(kind) as device:
        state = device.put_all(values := {"w": random_bits((1000, 700)).T})
        shardkeep.prepare(state)
        pinned, downloaded = device.pins.bytes, []
        for name, save in SAVES.items():
            before = device.bytes_to_host
            save(state, directory / name)
            downloaded.append(device.bytes_to_host - before)
            assert_same(shardkeep.load(directory / name), values)
        return pinned, device.pins.peak_bytes, downloaded


def test_second_replica_pins_nothing_and_copies_no_payload(tmp_path, device_kind):
    size = 1000 * 700 * 4
    checksums = 8 * -(-size // 16384) + 2 * 16 * 4  # These are the rows' sums and a spot check.
    second, first = sorted(on_ranks(2, save_one_replica, tmp_path, device_kind))
    assert second[:2] == (0, 0)
    assert max(second[2]) <= checksums
    assert size <= first[0] <= 1.02 * size
    assert size <= min(first[2]) <= max(first[2]) <= size + checksums


def save_many_replicas(rank, directory, kind):
    with devices.opened(kind) as device:
        values = {f"t{n}": random_bits((100 + n, 300 if n % 2 else 3)) for n in range(30)}
        # The last rank holds its replicas on the host, and the others in different strides.
        own = {name: each.T.contiguous().T if rank else each for name, each in values.items()}
        state = own if rank == 2 else device.put_all(own)
        shardkeep.prepare(state)
        run = shardkeep.Run(directory / "run")
        run.async_save(1, state, background_copy=True).wait()
        pins = device.pins.calls, device.pins.peak_bytes
        del run
        shardkeep.save(state, directory / "saved")
        for path in ("run", "saved"):
            assert_same(shardkeep.load(directory / path), values)
            assert not _session.alone().open(bytes(directory / path)).has_copies
        return pins


def test_equal_replicas_are_stored_once_wherever_they_lie(tmp_path, device_kind):
    pins = on_ranks(3, save_many_replicas, tmp_path, device_kind)
    assert [calls for calls, _ in pins] == [1, 1, 0]
    size = sum(each.nbytes for each in shardkeep.load(tmp_path / "saved").values())
    assert sum(peak for _, peak in pins) < 0.8 * size


def save_differing_replicas(rank, directory, kind):
    with devices.opened(kind) as device:
        values = {name: random_bits((300, 200)) for name in ("same", "large")}
        values["small"] = random_bits((5,), torch.bfloat16)
        values["large"].view(torch.int32)[299, 123] ^= rank << 30
        values["small"].view(torch.int16)[4] ^= rank
        for name, save in SAVES.items():
            save(device.put_all(values), directory / name)
            targets = device.put_all({name: torch.zeros_like(t) for name, t in values.items()})
            shardkeep.load(targets, directory / name)
            assert_same(targets, values)


def test_replicas_that_differ_in_one_bit_are_all_kept(tmp_path, device_kind):
    on_ranks(2, save_differing_replicas, tmp_path, device_kind)
    for name in SAVES:
        assert shardkeep.load(tmp_path / name, include="same").keys() == {"same"}
        with pytest.raises(shardkeep.InvalidArgumentError, match="'large'"):
            shardkeep.load(tmp_path / name, include="large")


def train_and_resume(rank, directory, backend):
    dist.destroy_process_group()
    where = "cuda" if backend == "nccl" else "cpu"
    if backend == "nccl":
        # NCCL lets two ranks share a GPU if it takes them to be on different hosts.
        os.environ |= {"NCCL_HOSTID": f"host{rank}", "NCCL_SOCKET_IFNAME": "lo"}
        os.environ |= {"NCCL_IB_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group(backend, f"file://{directory}/store", rank=rank, world_size=2)

    def make(wrapper, seed):
        torch.manual_seed(seed)
        layers = torch.nn.Linear(150, 201), torch.nn.Tanh(), torch.nn.Linear(201, 130)
        model = wrapper(torch.nn.Sequential(*layers).to(where))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        return {"model": model, "optimizer": optimizer, "rng": shardkeep.Rng()}

    def step(state):
        state["model"](torch.randn(8, 150, device=where) + rank).square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        return [bits(getattr(p, "_local_tensor", p)) for p in state["model"].parameters()]

    wrappers = {
        "ddp": torch.nn.parallel.DistributedDataParallel,
        "fsdp": lambda model: fully_shard(model, mesh=init_device_mesh(where, (2,))),
    }
    for name, wrapper in wrappers.items():
        state = make(wrapper, 0)
        step(state)
        shardkeep.prepare(state)
        with shardkeep.Run(directory / name) as run:
            step(state)
            run.async_save(2, state, background_copy=True)
            expected = step(state)
        resumed = make(wrapper, 1)
        assert shardkeep.Run(directory / name).resume(resumed) == 2
        assert all(map(torch.equal, step(resumed), expected))
    dist.destroy_process_group()


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_ddp_and_fsdp_resume_with_this_default_group(tmp_path, backend):
    if backend == "nccl" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    on_ranks(2, train_and_resume, tmp_path, backend)
    assert shardkeep.load(tmp_path / "fsdp", include="model.*")["model"]["0.weight"].shape[0] == 201
