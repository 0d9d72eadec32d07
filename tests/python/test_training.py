"""Stops and resumes real FSDP2, tensor-parallel and DDP training on Gloo."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import harness
import shardkeep
import shardkeep.dcp
from jobs import on_ranks
from launching import free_port
from states import exact


class Model(torch.nn.Module):
    """A model whose sizes leave some ranks with short shards, and some with none."""

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(5, 7)
        self.up = torch.nn.Linear(7, 12)
        self.down = torch.nn.Linear(12, 7)
        self.head = torch.nn.Linear(7, 5, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.down(self.up(self.embedding(tokens)).relu()))


def build(layout, seed):
    torch.manual_seed(seed)
    model, size = Model(), dist.get_world_size()
    if layout == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif layout == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    elif layout == "hsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "dp")))
    else:
        mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("dp", "tp"))
        parallelize_module(model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 * (1 + seed), foreach=False)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10 + seed)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state, steps):
    for _ in range(steps):
        tokens = (torch.arange(6) * (1 + state["scheduler"].last_epoch) + dist.get_rank() // 2) % 5
        torch.nn.functional.cross_entropy(state["model"](tokens), tokens.roll(1)).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()


def whole(state):
    """Returns the whole values of `state`, gathered with torch alone."""
    model, optimizer = getattr(state["model"], "module", state["model"]), state["optimizer"]
    return {
        "weights": exact(dict(model.state_dict())),
        "moments": {
            name: exact(dict(sorted(optimizer.state[parameter].items())))
            for name, parameter in model.named_parameters()
        },
        "groups": [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups],
        "scheduler": state["scheduler"].state_dict(),
    }


def train_and_save(rank, layout, path):
    state = build(layout, seed=0)
    train(state, 3)
    at_save = whole(state)
    handle = shardkeep.async_save(state, path)
    train(state, 2)
    handle.wait()
    return at_save, whole(state)


def resume(rank, layout, path, steps_before=0):
    state = build(layout, seed=1)
    train(state, steps_before)
    shardkeep.load(state, path)
    loaded = whole(state)
    train(state, 2)
    return loaded, whole(state)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("fsdp") / "saved"
    return path, *on_ranks(4, train_and_save, "fsdp", path)[0]


@pytest.mark.parametrize("steps_before", [0, 1])
def test_same_layout_goes_on_bit_for_bit(saved, steps_before):
    path, at_save, later = saved
    assert at_save != later
    assert on_ranks(4, resume, "fsdp", path, steps_before) == [(at_save, later)] * 4
    assert shardkeep.open(path)["model.head.weight"].alias_of == "model.embedding.weight"


@pytest.mark.parametrize(
    ("size", "layout"), [(3, "fsdp"), (1, "fsdp"), (4, "fsdp x tp"), (4, "hsdp"), (2, "ddp")]
)
def test_fsdp_resumes_in_another_layout(saved, size, layout):
    path, at_save, _ = saved
    assert [loaded for loaded, _ in on_ranks(size, resume, layout, path)] == [at_save] * size


@pytest.mark.parametrize(("size", "layout"), [(2, "ddp"), (4, "fsdp x tp")])
def test_other_layout_resumes_exactly_and_as_fsdp(size, layout):
    at_save, later = on_ranks(size, train_and_save, layout, "saved")[0]
    assert on_ranks(size, resume, layout, "saved")[0] == (at_save, later)
    assert on_ranks(3, resume, "fsdp", "saved")[0][0] == at_save


def dcp_state(state):
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    return {"model": model, "optimizer": optimizer, "scheduler": state["scheduler"]}


def save_through_dcp(rank):
    state = build("fsdp x tp", seed=0)
    train(state, 2)
    dcp.save(dcp_state(state), checkpoint_id="theirs")
    dcp.save(dcp_state(state), storage_writer=shardkeep.dcp.StorageWriter("ours"))
    writer = shardkeep.dcp.StorageWriter()
    dcp.async_save(dcp_state(state), checkpoint_id="later", storage_writer=writer).result()
    return whole(state)


def load_through_dcp(rank, path):
    state = build("fsdp", seed=1)
    parts = dcp_state(state)
    parts["optimizer"]["param_groups"][0]["initial_lr"] = None
    dcp.load(parts, storage_reader=shardkeep.dcp.StorageReader(path))
    loaded = {"model_state_dict": parts["model"], "optim_state_dict": parts["optimizer"]}
    set_state_dict(state["model"], state["optimizer"], **loaded)
    return whole(state)


def test_storage_classes_stand_in_for_dcps_own():
    expected = on_ranks(4, save_through_dcp)[0]
    assert shardkeep.open("ours").format == "shardkeep"
    for path in ["ours", "later"]:
        assert shardkeep.diff(path, "theirs").differences == []
    for path in ["ours", "theirs"]:
        assert on_ranks(3, load_through_dcp, path)[0] == expected
        assert on_ranks(2, resume, "fsdp", path)[0][0] == expected


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_storage_classes_work_in_one_process():
    state = {"w": torch.randn(3, 2), "nested": {"list": [{"a": 1}], "text": "b"}}
    dcp.save(state, storage_writer=shardkeep.dcp.StorageWriter("saved"))
    assert exact(shardkeep.load("saved")) == exact(state)
    target = {"w": torch.zeros(3, 2, dtype=torch.float64), "nested": {"text": ""}}
    dcp.load(target, storage_reader=shardkeep.dcp.StorageReader("saved"))
    assert exact(target) == exact({"w": state["w"].double(), "nested": {"text": "b"}})
    with pytest.raises(dcp.CheckpointException, match="absent"):
        dcp.load(target, storage_reader=shardkeep.dcp.StorageReader("absent"))


def test_example_resumes_on_another_world_size_under_torchrun():
    def example(size, steps):
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        command += [harness.ROOT / "examples/fsdp2_resume.py", "run", f"--steps={steps}"]
        options = {"capture_output": True, "text": True, "timeout": harness.HANG_SECONDS}
        result = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    example(2, 20)
    assert "resumed from step 20 on 1 rank" in example(1, 40)
    assert sorted(path.name for path in Path("run").iterdir()) == [
        f"step-000000{step}" for step in (20, 30, 40)
    ]
