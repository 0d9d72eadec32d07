"""Tests containers and tensors whose keys, kinds or shapes differ by rank."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import shardkeep
from jobs import on_ranks
from shardkeep import PerRank
from states import Extra, Keeper, exact


def tables(rank):
    """The ranks have different keys, but equal values under each key that they share."""
    return {
        "disjoint": {f"file{rank}": rank},
        "growing": dict.fromkeys(range(rank), True),
        "ordered": dict.fromkeys("abc"[rank:] + "abc"[:rank], 1),
        "deep": {"by host": {f"host{rank % 2}": {"seen": {rank: "x"}}}, "all": 1},
        "metrics": None if rank else {"loss": 0.5},
        "records": [{"n": n} for n in range(rank)],
        "tensors": [torch.full([2], n) for n in range(2 - rank)],
    }


def keys_that_differ(rank):
    own = tables(rank)
    shardkeep.save(own, "top")
    for fresh in [
        dict.fromkeys(own),
        {key: [] if type(value) is list else {} for key, value in own.items()},
    ]:
        shardkeep.load(fresh, "top")
        assert exact(fresh) == exact(own)
    plain = {key: value for key, value in own.items() if key != "tensors"} | {f"only{rank}": 1}
    shardkeep.save({"all": own, "object": Keeper(**plain), "module": Extra(own)}, "nested")
    fresh = {"all": None, "object": Keeper(disjoint={"old": 1}), "module": Extra({})}
    shardkeep.load(fresh, "nested")
    assert exact([fresh["all"], fresh["module"].extra]) == exact([own, own])
    assert exact(fresh["object"].fields) == exact(plain)
    shardkeep.load(renamed := {"new": {}}, "top", rename={"disjoint.": "new."})
    assert renamed["new"] == own["disjoint"]


def unlike(rank):
    return {
        "last": torch.ones(2) if rank else None,
        "queue": torch.arange(rank),
        "best": {"loss": torch.ones(1)} if rank == 1 else 0.5,
    }


def kinds_that_differ(rank):
    for key, value in unlike(rank).items():
        for holder in [{key: value}, {"in": Keeper(**{key: value})}]:
            with pytest.raises(shardkeep.InvalidArgumentError, match=rf"{key}' is a.*PerRank"):
                shardkeep.save(holder, "refused")
    own = unlike(rank) | tables(rank) | {"by file": {rank: {"at": torch.ones(rank)}}}
    apart = {key: PerRank(value) for key, value in own.items()}
    shardkeep.save({"all": PerRank(own), "object": PerRank(Keeper(**own))} | apart, "own")
    for start in [{}, unlike((rank + 1) % 3)]:
        fresh = {key: PerRank(None) for key in ["all", *own]} | {"object": PerRank(Keeper(**start))}
        shardkeep.load(fresh, "own")
        assert exact(fresh.pop("all").value) == exact(own)
        assert exact(fresh.pop("object").value.fields) == exact(own)
        assert exact({key: each.value for key, each in fresh.items()}) == exact(own)
    kept = Keeper(**unlike(1))
    shardkeep.load({"object": PerRank(kept), "best": PerRank(None)}, "own", exclude="object.*")
    assert exact(kept.fields) == exact(unlike(1))
    with pytest.raises(shardkeep.InvalidArgumentError, match=r"'queue' with the shape.*None"):
        shardkeep.load({"queue": PerRank(torch.arange(7))}, "own")


def train(model, optimizer):
    model(torch.ones(1, 4)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return exact(list(model.parameters()))


def shards_in_per_rank(rank):
    mesh = init_device_mesh("cpu", (3,))

    def build(dim=0):
        torch.manual_seed(0)
        model = fully_shard(nn.Linear(4, 2), mesh=mesh)  # The last rank's shards are empty.
        if dim:
            model = nn.Linear(3, 3, bias=False)
            fully_shard(model, mesh=mesh, shard_placement_fn=lambda _: Shard(dim - 1))
        return model, torch.optim.Adam(model.parameters())

    for steps, steps_of_fresh in [(2, 0), (2, 1), (0, 1)]:
        used, fresh = build(), build()
        for job in [used] * steps + [fresh] * steps_of_fresh:
            train(*job)
        shardkeep.save({"job": PerRank(used)}, "shards", overwrite=True)
        shardkeep.load({"job": PerRank(fresh)}, "shards")
        assert train(*fresh) == train(*used)

    rows, columns = build(1), build(2)
    rows[0](torch.ones(1, 3)).sum().backward()
    rows[1].step()
    shardkeep.save({"model": PerRank(rows[0]), "optimizer": PerRank(rows[1])}, "rows")
    for key, value in zip(["model", "optimizer"], columns, strict=True):
        with pytest.raises(shardkeep.InvalidArgumentError, match="cut in another way"):
            shardkeep.load({key: PerRank(value)}, "rows")


@pytest.mark.parametrize("check", [kinds_that_differ, shards_in_per_rank])
def test_per_rank_keeps_whatever_a_rank_holds(check):
    on_ranks(3, check)


def test_each_rank_gets_its_own_keys_and_other_readers_get_all():
    on_ranks(3, keys_that_differ)
    whole = shardkeep.load("top")
    assert list(whole) == list(tables(0))
    assert whole["disjoint"] == {"file0": 0, "file1": 1, "file2": 2}
    shardkeep.load(fresh := {"growing": {}}, "top")
    assert fresh["growing"] == {0: True, 1: True}
