"""A save keeps every copy of what differs between ranks, and no reader picks one unasked."""

import logging
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import shardkeep
from harness import FORMAT_V1_COPIES, need_module, refused, report
from harness import shardkeep as command
from jobs import on_ranks
from shardkeep.dcp import StorageReader, StorageWriter
from states import exact


class Warnings(logging.Handler):
    def __init__(self):
        super().__init__()
        self.messages = []
        logging.getLogger("shardkeep").addHandler(self)

    def emit(self, record):
        self.messages.append(record.getMessage())


def own_values(number):
    queue = torch.full([200, 200], float(number))
    return {
        "same": torch.ones(3),
        "queue": queue,
        "queue_again": queue,
        "counts": np.array([7, number // 2]),
        "log": {"loss": number / 4, "files": ["a"] * number, "raw": b"x" * number},
    }


def save_in_every_way(rank):
    warnings = Warnings()
    shardkeep.save(own_values(rank), "blocking")
    state = own_values(rank)
    handle = shardkeep.async_save(state, "later")
    state["queue"] += 10
    handle.wait()
    shardkeep.async_save(own_values(rank), "background", background_copy=True).wait()
    assert len(warnings.messages) == (rank == 0)
    assert all("'queue'" in text and "'same'" not in text for text in warnings.messages)
    with shardkeep.Run("run") as run:
        run.async_save(5, own_values(rank))

    for path in ["blocking", "later", "background"]:
        state = own_values(9)
        shardkeep.load(state, path)
        assert exact(state) == exact(own_values(rank))
    state = own_values(9)
    assert shardkeep.Run("run").resume(state) == 5
    assert exact(state) == exact(own_values(rank))


def load_on_fewer(rank):
    state = own_values(9)
    for options in [{}, {"strict": False}, {"take_first": "queue*"}]:
        with pytest.raises(shardkeep.InvalidArgumentError, match=r"different copies.*take_first="):
            shardkeep.Run("run").resume(state, **options)
    assert exact(state) == exact(own_values(9))
    shardkeep.load(state, "run", include="same")
    shardkeep.Run("run").resume(state, take_first=["queue_again", "counts", "log.*"])
    assert exact(state) == exact(own_values(0))


def test_each_rank_gets_its_own_and_other_readers_must_choose():
    on_ranks(3, save_in_every_way)
    on_ranks(2, load_on_fewer)
    with pytest.raises(shardkeep.InvalidArgumentError, match="same 3 ranks"):
        shardkeep.load("later")
    assert exact(shardkeep.load("later", take_first="*")) == exact(own_values(0))
    assert exact(shardkeep.load("later", include="same")) == exact({"same": torch.ones(3)})
    stored = shardkeep.open("later")
    assert [name for name in stored if name.startswith("counts")] == [
        "counts@copy0",
        "counts@copy1",
    ]
    assert (stored["counts@copy1"][:].tolist(), stored["log.loss@copy2"]) == ([7, 1], 0.5)
    assert shardkeep.verify("later", finite=True)
    assert shardkeep.diff("later", "blocking").equal


def sharded_and_replicated(rank):
    def gain(dims, value):
        mesh = init_device_mesh("cpu", (2, 2))
        return {"gain": DTensor.from_local(torch.full([2], value), mesh, dims, run_check=False)}

    def loaded(dims, **options):
        state = gain(dims, 0.0)
        shardkeep.load(state, "saved", **options)
        through_dcp = gain(dims, 0.0)
        dcp.load(through_dcp, storage_reader=StorageReader("dcp", **options))
        assert exact(through_dcp["gain"].to_local()) == exact(state["gain"].to_local())
        return state["gain"].to_local().tolist()

    saved, other = [Shard(0), Replicate()], [Replicate(), Shard(0)]
    value = [1.0, 1.0, 2.0, 2.5][rank]
    shardkeep.save(gain(saved, value), "saved")
    for _ in range(2):  # The second time, the planner leaves its plan out.
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        dcp.save(gain(saved, value), storage_writer=StorageWriter("dcp"), planner=planner)
    assert loaded(saved) == loaded(saved, take_first="gain") == [value] * 2
    with pytest.raises(shardkeep.InvalidArgumentError, match="'gain'"):
        shardkeep.load(gain(other, 0.0), "saved")
    with pytest.raises(dcp.CheckpointException, match="different copies of 'gain'"):
        dcp.load(gain(other, 0.0), storage_reader=StorageReader("dcp"))
    assert loaded(other, take_first="gain") == [1.0 + rank % 2] * 2


def test_a_shard_that_drifted_loads_only_in_its_layout_also_through_dcp():
    on_ranks(4, sharded_and_replicated)


def whole_value_in_another_layout(rank):
    def state(cut, own):
        mesh = init_device_mesh("cpu", (2, 2))
        weight = distribute_tensor(torch.ones(4, 4), mesh, cut)
        return {"weight": weight, "norm": torch.full([2], own), "seen": int(own)}

    shardkeep.save(state([Replicate(), Shard(0)], rank % 2 + 1.0), "saved")
    for cut in [Replicate(), Replicate()], [Shard(0), Replicate()], [Replicate(), Shard(1)]:
        with pytest.raises(shardkeep.InvalidArgumentError, match="'norm', 'seen'"):
            shardkeep.load(state(cut, 0.0), "saved")
        shardkeep.load(loaded := state(cut, 0.0), "saved", take_first=["norm", "seen"])
        assert (loaded["norm"].tolist(), loaded["seen"]) == ([1, 1], 1)

    alone = {"norm": torch.zeros(2)} if rank == 1 else {"seen": 0}
    with pytest.raises(shardkeep.InvalidArgumentError, match="'norm'"):
        shardkeep.load(alone, "saved")
    shardkeep.load(alone, "saved", strict=False)
    assert exact(alone) == exact(
        {"norm": torch.full([2], 2.0)} if rank == 1 else {"seen": rank % 2 + 1}
    )

    def tied(own, other=None):
        local = shardkeep.Sharded(torch.full([2], own), (4,), (rank % 2 * 2,))
        return {"a": local, "b": other or local}

    shardkeep.save(tied(rank + 0.0, tied(rank + 0.0)["a"]), "twice")
    shardkeep.load(loaded := tied(9.0), "twice")
    assert loaded["b"].local.tolist() == [rank, rank]
    shardkeep.save(tied(rank + 0.0, tied(rank + (rank == 3) + 0.0)["a"]), "unequal")
    with pytest.raises(shardkeep.InvalidArgumentError, match="different values"):
        shardkeep.load(tied(9.0), "unequal", take_first="*")

    for name, first in [("one", 1), ("three", 3)]:
        values = {"x": torch.tensor(rank >= first), "y": rank >= first, "z": 1}
        shardkeep.save(values | {"own": shardkeep.PerRank(rank)}, name)


def test_layout_is_that_of_all_requested_tensors_and_diff_compares_the_holders():
    on_ranks(4, whole_value_in_another_layout)

    def differing(**options):
        return [each.name for each in shardkeep.diff("one", "three", **options).differences]

    assert (differing(), differing(include=["x", "z"]), differing(exclude="x")) == (
        ["x", "y"],
        ["x"],
        ["y"],
    )
    assert not shardkeep.diff("twice", "unequal", include="b").equal
    shardkeep.convert("one", "first", take_first="*")
    assert shardkeep.load("first")["own"] == [0, 1, 2, 3]


def objects_through_dcp(rank):
    dcp.async_save({"seen": 10 + rank, "step": 3}, storage_writer=StorageWriter("saved")).result()
    state = {"seen": 0, "step": 0}
    dcp.load(state, storage_reader=StorageReader("saved"))
    return state


def test_objects_that_differ_go_through_dcp():
    assert on_ranks(2, objects_through_dcp) == [{"seen": 10 + r, "step": 3} for r in range(2)]


def local_momentum():
    torch.manual_seed(0)
    model = nn.Linear(2, 2)
    return {"model": model, "trainer": {"inner": torch.optim.SGD(model.parameters(), 0, 0.9)}}


def save_local_momentum(rank):
    state = local_momentum() | {"rng": shardkeep.Rng(), "loss": rank}
    state["model"](torch.full([2], rank + 1.0)).sum().backward()
    state["trainer"]["inner"].step()
    torch.manual_seed(50 + rank)
    shardkeep.save(state, "saved")


def test_no_error_advises_the_first_copy_of_an_optimizers_state():
    on_ranks(2, save_local_momentum)
    for read in [
        lambda: shardkeep.load(local_momentum(), "saved"),
        lambda: shardkeep.load("saved", exclude="loss"),
        lambda: shardkeep.convert("saved", "out.pt", dry_run=True),
    ]:
        with pytest.raises(shardkeep.InvalidArgumentError, match="momentum_buffer") as raised:
            read()
        assert "first" not in str(raised.value)
    shardkeep.convert("saved", "model.safetensors", include="model.*")

    rng = {"rng": shardkeep.Rng()}
    with pytest.raises(shardkeep.InvalidArgumentError, match="per rank"):
        shardkeep.load(rng, "saved")
    shardkeep.load(rng, "saved", take_first=["rng.*"])
    assert torch.initial_seed() == 50


class LocalMomentum(torch.optim.Optimizer):
    """An optimizer that keeps ordinary tensors for each rank's own shard."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            state, gradient = self.state[each], each.grad.to_local()
            state["sum"] = state.get("sum", 0) + gradient
            state["factors"] = [state.get("factors", [0])[0] + torch.ones(each.shape)]
            each.to_local().sub_(state["sum"] / state["factors"][0].sum())


def resume_local_momentum(rank):
    def build(seed):
        torch.manual_seed(seed)
        model = fully_shard(nn.Linear(3, 4), mesh=init_device_mesh("cpu", (2,)))
        return {"model": model, "optimizer": LocalMomentum(model.parameters())}

    saved, loaded = build(0), build(1)
    train(saved, 2)
    shardkeep.save(saved, "saved")
    shardkeep.load(loaded, "saved")
    assert train(loaded, 2) == train(saved, 2)


def test_ordinary_tensors_beside_sharded_parameters_come_back_as_they_were():
    on_ranks(2, resume_local_momentum)


def resume_stages_and_idle_experts(rank):
    def build(seed):
        torch.manual_seed(seed + rank)
        model = nn.ModuleDict({"expert": nn.Linear(3, 3, bias=False)})
        model[f"stage{rank}"] = nn.Linear(3, 3, bias=rank > 0)
        groups = [[each for each in model.parameters() if each.ndim == ndim] for ndim in (2, 1)]
        optimizer = torch.optim.Adam([{"params": each, "lr": seed + 1} for each in groups if each])
        return {"model": model, "optimizer": optimizer}

    saved, loaded = build(0), build(5)
    layer = saved["model"]["expert" if rank == 0 else "stage1"]
    layer(torch.ones(3)).sum().backward()
    saved["optimizer"].step()
    shardkeep.save(saved, "saved")
    shardkeep.load(loaded, "saved")
    assert exact(loaded["optimizer"].state_dict()) == exact(saved["optimizer"].state_dict())


def test_rank_gets_neither_the_state_nor_the_groups_that_only_other_ranks_had():
    on_ranks(2, resume_stages_and_idle_experts)


def muon_state(seed):
    import muon

    torch.manual_seed(seed)
    model = nn.Sequential(*[nn.Linear(3, 3) for _ in range(4)])
    groups = [
        {"params": [layer.weight for layer in model], "use_muon": True},
        {"params": [layer.bias for layer in model], "use_muon": False},
    ]
    model = nn.parallel.DistributedDataParallel(model)
    return {"model": model, "optimizer": muon.MuonWithAuxAdam(groups)}


def train(state, count):
    for _ in range(count):
        state["optimizer"].zero_grad()
        state["model"](torch.ones(3)).square().sum().backward()
        state["optimizer"].step()
    return exact(state["model"].state_dict())


def resume_muon_again_and_again(rank):
    for job in range(3):
        state = muon_state(job)
        with shardkeep.Run("run") as run:
            run.resume(state)
            weights = train(state, 2)
            run.async_save(job, state)
    assert weights == train(muon_state(0), 6)


def test_muon_which_updates_each_weight_on_one_rank_resumes_as_an_unbroken_run():
    need_module("muon")
    on_ranks(2, resume_muon_again_and_again)


def test_commands_show_and_check_every_copy_and_convert_only_a_chosen_one():
    shutil.copytree(FORMAT_V1_COPIES, "saved")
    listed = [(c["stored_as"], c["ranks"]) for c in report("inspect", "saved")["copies"]]
    assert listed == [
        ("gain@copy0", [1]),
        ("gain@copy1", [3]),
        ("seen@copy0", [0, 1, 2]),
        ("seen@copy1", [3]),
    ]
    command("verify", "saved")
    command("view", "saved", "view.h5")
    for target in ["out.pt", "native", "out.safetensors"]:
        refused("convert", "saved", target, "--dry-run", saying=["'gain'", "--take-first"])
    refused("convert", "saved", "out.pt", "--take-first", "gain", saying=["'seen'"])
    refused("reshard", "saved", "out", "--layout", "dp=2", saying=["different copies"])
    first = {"gain": torch.tensor([1.0, 1.0, 2.0, 2.0]), "seen": 0, "step": 7}
    command("convert", "saved", "out.pt", "--take-first", "gain", "--take-first", "s*")
    assert exact(torch.load("out.pt")) == exact(first)
    shardkeep.convert("saved", "native", take_first="*")
    assert exact(shardkeep.load("native")) == exact(first)


def load_stored_copies(rank):
    state = {"gain": shardkeep.Sharded(torch.zeros(2), (4,), (rank % 2 * 2,)), "seen": 9, "step": 0}
    shardkeep.load(state, FORMAT_V1_COPIES)
    return state["gain"].local[0].item(), state["seen"], state["step"]


def test_checkpoint_with_copies_as_it_was_released_loads():
    assert on_ranks(4, load_stored_copies) == [(1, 0, 7), (2, 0, 7), (1, 0, 7), (2.5, 1, 7)]


def load_buffer_stored_per_rank(rank):
    shardkeep.save({"model": {"queue": shardkeep.PerRank(torch.full([2], rank + 1))}}, "saved")
    model = nn.Module()
    model.register_buffer("queue", torch.zeros(2, dtype=torch.int64))
    shardkeep.load({"model": model}, "saved")
    return model.queue.tolist()


def test_buffer_that_was_stored_per_rank_loads_into_its_module():
    assert on_ranks(2, load_buffer_stored_per_rank) == [[1, 1], [2, 2]]


def change_during_the_copy(rank):
    start = shardkeep._writer.Writer.start

    def start_after_the_change(*arguments, **keywords):
        dist.barrier()
        return start(*arguments, **keywords)

    mesh = init_device_mesh("cpu", (2,))
    state = {
        "plain": torch.ones(50_000),
        "numpy": np.ones(50_000),
        "cut": DTensor.from_local(torch.ones(50_000), mesh, [Shard(0)]),
    }
    shardkeep.async_save(state, "saved").wait()
    if rank == 1:  # No copy begins before all ranks have started the save.
        shardkeep._writer.Writer.start = start_after_the_change
    changes = [
        ("plain", lambda: state["plain"][1234].add_(1)),
        ("plain", lambda: state["plain"].data.mul_(0.5)),
        ("numpy", lambda: np.negative(state["numpy"], out=state["numpy"])),
        ("cut", lambda: state["cut"].to_local()[1234].add_(1)),
    ]
    for name, change in changes:
        handle = shardkeep.async_save(state, "saved", overwrite=True, background_copy=True)
        if rank == 0:
            change()
            dist.barrier()
        with pytest.raises(shardkeep.InvalidArgumentError, match=f"'{name}' was changed before"):
            handle.wait()


def test_tensor_changed_during_a_background_copy_fails_the_save_on_all_ranks():
    on_ranks(2, change_during_the_copy)
    assert all((value == 1).all() for value in shardkeep.load("saved").values())
