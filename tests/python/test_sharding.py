"""Tests pieces that several ranks hold between them."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import shardkeep
from jobs import on_ranks
from shardkeep import PerRank, Sharded
from shardkeep._ranks import _joining
from states import exact


def random_cuts(rank):
    meshes = [
        init_device_mesh("cpu", (4,)),
        init_device_mesh("cpu", (2, 2)),
        init_device_mesh("cpu", (2, 1, 2)),
        DeviceMesh("cpu", [[0, 2], [1, 3]]),
        DeviceMesh("cpu", [0, 1, 3]),
    ]
    rng = random.Random(0)

    def cut(tensor):
        def placement():
            if tensor.ndim == 0 or (choice := rng.randrange(4)) == 0:
                return Replicate()
            dim = rng.randrange(tensor.ndim)
            return Shard(dim) if choice > 1 else _StridedShard(dim, split_factor=rng.randint(2, 3))

        mesh = rng.choice(meshes)
        placements = [placement() for _ in range(mesh.ndim)]
        return distribute_tensor(tensor.clone(), mesh, placements, src_data_rank=None)

    torch.manual_seed(0)
    shapes = [
        [rng.choice([0, 1, 2, 5, 12, 13]) for _ in range(rng.randrange(4))] for _ in range(300)
    ]
    tensors = [torch.randn(shape) for shape in shapes]
    shardkeep.save([cut(tensor) for tensor in tensors], "saved")
    assert exact(shardkeep.load("saved")) == exact(tensors)

    expected = [cut(tensor) for tensor in tensors]
    loaded = [each.detach().clone() for each in expected]
    for each in loaded:
        each.to_local().zero_()
    shardkeep.load(loaded, "saved")
    for got, wanted in zip(loaded, expected, strict=True):
        if wanted.device_mesh.get_coordinate() is not None:
            assert torch.equal(got.to_local(), wanted.to_local()), wanted._spec

    with pytest.raises(shardkeep.InvalidArgumentError, match=r"'g'.*sum"):
        shardkeep.save({"g": DTensor.from_local(torch.ones(2), meshes[0], [Partial()])}, "partial")
    uneven = DTensor.from_local(torch.ones(1 + rank), meshes[0], [Shard(0)])
    with pytest.raises(shardkeep.InvalidArgumentError, match="'u'"):
        shardkeep.save({"u": uneven}, "uneven")


def test_any_placements_on_any_mesh():
    on_ranks(4, random_cuts)


def stage(rank, seed):
    torch.manual_seed(seed + rank)
    model = torch.nn.ModuleDict({f"layer{rank}": torch.nn.Linear(2, 2 + rank)})
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def pipeline(rank):
    state, fresh = stage(rank, 0), stage(rank, 10)
    state["model"][f"layer{rank}"](torch.ones(2)).sum().backward()
    state["optimizer"].step()
    shardkeep.save(state, "saved")
    shardkeep.load(fresh, "saved")
    for key in state:
        assert exact(fresh[key].state_dict()) == exact(state[key].state_dict())
    return exact(state["optimizer"].state[state["model"][f"layer{rank}"].bias]["exp_avg"])


def test_pipeline_stages_hold_different_names_and_load_as_one():
    moments = on_ranks(2, pipeline)
    assert list(shardkeep.load("saved")["model"]) == [
        f"layer{rank}.{name}" for rank in range(2) for name in ["weight", "bias"]
    ]
    model = torch.nn.ModuleDict({f"layer{rank}": torch.nn.Linear(2, 2 + rank) for rank in range(2)})
    optimizer = torch.optim.Adam(model.parameters())
    shardkeep.load({"model": model, "optimizer": optimizer}, "saved")
    assert [exact(optimizer.state[layer.bias]["exp_avg"]) for layer in model.values()] == moments


def by_hand(rank):
    rows = np.arange(12).reshape(6, 2)[[slice(0, 4), slice(4, 6), slice(6, 6)][rank]]
    own = {"seed": rank, "bits": torch.full([rank + 1], rank)}
    state = {"w": Sharded(rows, (6, 2), (min(4 * rank, 6), 0)), "own": PerRank(own)}
    shardkeep.save(state | {"place": PerRank({"file": rank})}, "saved")

    column = np.zeros((6, int(rank < 2)), int)
    fresh = PerRank({"seed": None, "bits": torch.zeros(rank + 1, dtype=torch.int64)})
    target = {"w": Sharded(column, (6, 2), (0, rank)), "own": fresh, "place": PerRank(None)}
    shardkeep.load(target, "saved")
    assert np.array_equal(column, np.arange(12).reshape(6, 2)[:, rank : rank + 1])
    assert (exact(fresh.value), target["place"].value) == (exact(own), {"file": rank})


def test_pieces_by_hand_and_values_by_rank():
    on_ranks(3, by_hand)
    whole = shardkeep.load("saved")
    assert (whole["own"]["seed"], whole["place"][2]) == ([0, 1, 2], {"file": 2})
    target = {"w": np.zeros((6, 2), int), "place": PerRank(None)}
    with pytest.raises(shardkeep.InvalidArgumentError, match="saved per rank by 3 ranks"):
        shardkeep.load(target, "saved")
    shardkeep.load(target, "saved", exclude="place")
    assert target["w"][5, 1] == 11


def replicas(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(2))
    model(torch.randn(3, 2) + rank)
    shardkeep.save({"w": torch.full([2], rank), "model": model}, "saved", take_first="w")
    return exact(model.module.running_mean)


def test_one_copy_is_saved_if_it_is_asked_for_or_ddp_broadcasts_it():
    means = on_ranks(2, replicas)
    whole = shardkeep.load("saved")
    assert exact(whole["model"]["running_mean"]) == means[0] != means[1]
    assert whole["w"].tolist() == [0, 0]


def subgroups(rank):
    group = [dist.new_group(ranks) for ranks in ([0, 2], [1])][rank % 2]
    piece = Sharded(torch.tensor([rank]), (group.size(),), (group.rank(),))
    shardkeep.save({"w": piece}, f"group{rank % 2}", process_group=group)
    if rank == 2:
        shardkeep.save({"w": torch.ones(1)}, "alone", process_group=shardkeep.ALONE)


def test_a_group_or_one_rank_saves_by_itself():
    on_ranks(3, subgroups)
    loaded = [shardkeep.load(path)["w"].tolist() for path in ["group0", "group1", "alone"]]
    assert loaded == [[0, 2], [1], [1]]


def collectives(rank):
    channel = _joining.join(dist.group.WORLD, "test", 60)
    assert channel.least(rank, 2**64 - 1 - rank) == [0, 2**64 - 3]
    messages = [random.Random(size).randbytes(size) for size in (0, 1, 300_000)]
    assert channel.gather(messages[rank]) == (messages if rank == 0 else [])
    assert [channel.broadcast(messages[rank], root) for root in range(3)] == messages


def test_channel_carries_short_and_long_messages():
    on_ranks(3, collectives)
