"""The walk in C++ describes a state as Python's does, and a later save notices every change."""

import collections
import contextlib
import random
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.multiprocessing.reductions import StorageWeakRef

import shardkeep
from jobs import on_ranks
from shardkeep import PerRank, Sharded, _core
from shardkeep._ranks import _session
from shardkeep._saving._flatten import Flattener
from shardkeep._saving._keys_by_rank import RECORD
from shardkeep._saving._selection import Selection
from shardkeep._state import _arrays, _modules, _tensors
from states import exact

DTYPES = [torch.float32, torch.bfloat16, torch.uint8, torch.bool, torch.complex64]
KEYS = ["a", "b", "w.1", 'q"\\', "é\n", "", "_steps_since_snapshot", "_snapshot", 0, 7, -3]


@contextlib.contextmanager
def only_python():
    """Leaves every value to the Flattener's own methods, and to a state_dict() that detaches."""
    with (
        mock.patch.object(_arrays, "reader_kind", return_value=0),
        mock.patch.object(_modules, "_has_stock_state_dict", return_value=False),
    ):
        yield


class Marked(torch.Tensor):
    """A subclass that the walk in C++ does not know, over memory that it may."""


class RandomStates:
    def __init__(self, seed, put=lambda tensor: tensor, meshes=()):
        self.rng, self._put, self._meshes, self._made = random.Random(seed), put, meshes, []
        torch.manual_seed(seed)

    def tensor(self):
        rng = self.rng
        if self._made and rng.random() < 0.3:
            old = rng.choice(self._made)
            if isinstance(old, DTensor):
                return rng.choice([old, old.detach()])
            views = [old, old.detach(), old.as_subclass(Marked), old.conj(), old[None]]
            return rng.choice([*views, Sharded(old, old.shape, (0,) * old.ndim)])
        shape = [rng.choice([0, 1, 2, 2, 5, 5]) for _ in range(rng.randrange(3))]
        shape = [150, 150] if rng.random() < 0.1 else shape
        new = (torch.rand(shape) * 2).to(rng.choice(DTYPES))
        if self._meshes and new.dtype.is_floating_point and new.ndim:
            mesh, dim = rng.choice(self._meshes), rng.randrange(new.ndim)
            choices = [Replicate(), Shard(0), Shard(dim), _StridedShard(dim, split_factor=2)]
            placements = rng.choices(choices, k=mesh.ndim)
            new = distribute_tensor(new, mesh, placements, src_data_rank=None)
        else:
            new = self._put(new) if rng.random() < 0.7 else new
            views = [new, new, new.expand(2, *shape), nn.Parameter(new, requires_grad=False)]
            views += [new.t(), new[1::2]] if shape else []
            new = rng.choice(views + ([torch._neg_view(new)] if new.is_floating_point() else []))
        self._made.append(new)
        return new

    def module(self):
        first, second = nn.Linear(150, 150), nn.Linear(2, 2)
        second.register_buffer("own", torch.ones(150, 150))
        second.register_buffer("hidden", first.weight.detach(), persistent=False)
        if self.rng.random() < 0.5:
            second.register_buffer("tied", first.weight.detach())
        wrapped = checkpoint_wrapper(second) if self.rng.random() < 0.5 else second
        module = nn.Sequential(first, wrapped, second)
        optimizer = torch.optim.SGD(module.parameters(), momentum=0.5)
        optimizer.state[first.bias]["momentum_buffer"] = torch.ones(150)
        return {"net": module, "sgd": optimizer}

    def value(self, depth):
        rng = self.rng
        choice = rng.random()
        if depth == 0 or choice < 0.3:
            others = [None, 3, {}, np.arange(3), {"x": 1}]
            return rng.choice(others) if rng.random() < 0.2 else self.tensor()
        if choice < 0.35:
            return self.module()
        if choice < 0.4:
            return PerRank(self.value(depth - 1))
        return self.container(depth, rng.choice([dict, dict, collections.OrderedDict, list, tuple]))

    def container(self, depth, kind=dict):
        keys = self.rng.sample(KEYS, self.rng.randint(1, 4))
        items = {key: self.value(depth - 1) for key in keys}
        return kind(items.values() if kind in (list, tuple) else items)


def described(state, exclude, take_first, record=None):
    """Returns all that a walk over `state` finds, or its error."""
    selection = Selection(None, exclude)
    try:
        walk = Flattener(state, selection, take_first, {0, 1}, lists_buffers=True, record=record)
    except shardkeep.Error as error:
        return str(error)
    found = walk.description
    return {
        "contents": found.core.listing(),
        "shares": _core.digest_shares(found.core),
        "tree": repr(found.tree),
        "outline": walk.keys_by_rank.outline.text(),
        "lists": walk.lists(),
        "later": sorted(found.copied_later()),
        "watched": list(found.watch._counts),
        "sizes": (found.size_bytes, len(found.on_host)),
        "names": (selection.taken, selection.left_out),
    }


def compare_walks(seeds, **options):
    record, refused = _core.StateRecord(), 0
    for seed in seeds:
        states = RandomStates(seed, **options)
        state = states.container(4)
        patterns = [states.rng.choice([[], [], ["*a*"], ["7.*"]]) for _ in range(2)]
        with only_python():
            expected = described(state, *patterns)
        refused += isinstance(expected, str)
        # The record holds another state at first, then this one, and then this one with less.
        assert described(state, *patterns, record) == expected, seed
        assert described(state, *patterns, record) == expected, seed
        del state[states.rng.choice(list(state))]
        assert described(state, *patterns, record) == described(state, *patterns), seed
    assert refused < len(seeds) / 3


@pytest.mark.parametrize("has_exchange", [True, False])
def test_both_walks_describe_random_states_alike(monkeypatch, has_exchange):
    if not has_exchange:
        monkeypatch.setattr(_tensors, "DLPACK_EXCHANGE", None)
    compare_walks(range(100) if has_exchange else range(100, 140))


def test_both_walks_describe_tensors_on_a_gpu_alike(device):
    compare_walks(range(10), put=device.put)


def experts(count):
    layers = (nn.Linear(4, 4, bias=False) for _ in range(count))
    return nn.Sequential(*layers)


def python_calls_about_tensors(state):
    """Returns how often a walk over `state` asks Python to locate or to detach a tensor."""
    calls = []

    def note(frame, event, function):
        if event == "c_call" and function.__name__ == "detach":
            calls.append(function)
        elif event == "call" and frame.f_code.co_name == "locate":
            calls.append(frame.f_code)

    sys.setprofile(note)
    try:
        Flattener(state, Selection(), [], {0, 1}, lists_buffers=True)
    finally:
        sys.setprofile(None)
    return len(calls)


def distributed_states(rank):
    line = init_device_mesh("cpu", (2,))
    meshes = [line, init_device_mesh("cpu", (2, 1)), DeviceMesh("cpu", [1])]
    compare_walks(range(40), meshes=meshes)

    counts = []
    for size in (3, 30):
        model = fully_shard(experts(size), mesh=line)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        counts.append(python_calls_about_tensors({"model": model, "optimizer": optimizer}))
    assert counts[0] == counts[1] < 5

    # Only the spec differs between these saves, or only the local tensor.
    values = torch.arange(16.0).view(4, 4)
    state = {"w": distribute_tensor(values, line, [Shard(0)])}
    local = state["w"].to_local()
    for change in (
        lambda: None,
        lambda: state.update(w=DTensor.from_local(local, line, [Shard(1)])),
        lambda: setattr(state["w"], "_spec", DTensor.from_local(local, line, [Shard(0)])._spec),
        lambda: setattr(state["w"], "_local_tensor", local + 1),
    ):
        change()
        shardkeep.save(state, "saved", overwrite=True)
        assert exact(shardkeep.load("saved")) == exact(state)

    # The ranks' keys differ in the same way twice, and then in the opposite way.
    for shift in (0, 0, 1):
        own = {"stage": {f"layer{(rank + shift) % 2}": torch.ones(2)}}
        shardkeep.save(own, "stages", overwrite=True)
        record = _session.alone().open(b"stages").read_object(RECORD, False)
        assert ([rank], list(own["stage"])) in record["containers"]["stage"]
        dist.barrier()


def test_dtensors_are_described_alike_and_python_sees_one_of_each_form():
    on_ranks(2, distributed_states)


def swap(state):
    state["a"], state["b"] = state["b"], state["a"]


CHANGES = {
    "values": lambda state: state["a"].add_(1),
    "data": lambda state: setattr(state["a"], "data", torch.ones(3, 3)),
    "set_": lambda state: state["a"].set_(state["b"].untyped_storage(), 3, (2, 3), (3, 1)),
    "shrunk": lambda state: state["a"].resize_(2, 3),
    "grown": lambda state: state["a"].resize_(90, 3).fill_(2),
    "t_": lambda state: state["a"].t_(),
    "unsqueeze_": lambda state: state["a"].unsqueeze_(0),
    "dtype": lambda state: state.update(a=state["a"].view(torch.int32)),
    "narrow dtype": lambda state: state.update(bytes=state["bytes"].view(torch.int8)),
    "conj": lambda state: torch._C._set_conj(state["complex"], True),
    "neg": lambda state: torch._C._set_neg(state["a"], True),
    "numpy": lambda state: state.update(a=state["a"].numpy()),
    "swapped": swap,
    "tied": lambda state: state.update(b=state["a"]),
    "tied to another": lambda state: state.update(tied=state["b"]),
    "untied": lambda state: state.update(tied=state["a"].clone().add_(1)),
    "renamed": lambda state: state["inner"].update(d=state["inner"].pop("c")),
    "added": lambda state: state["inner"].update(d=torch.ones(2)),
    "first removed": lambda state: state.pop("step"),
    "last removed": lambda state: state["inner"].pop("c"),
    "object": lambda state: state.update(step=2),
    "object to tensor": lambda state: state.update(step=torch.tensor(2)),
    "tensor to object": lambda state: state.update(b=None),
}


def changing_state():
    a = torch.rand(3, 3)
    return {
        "step": 1,
        "a": a,
        "b": torch.rand(3, 3),
        "tied": a,
        "bytes": torch.arange(200, dtype=torch.uint8),
        "complex": torch.rand(2, dtype=torch.complex64),
        "inner": {"epoch": 4, "c": torch.rand(2)},
    }


@pytest.mark.parametrize("change", CHANGES)
def test_later_save_notices_a_change(change):
    state = changing_state()
    shardkeep.async_save(state, "first", background_copy=True).wait()
    CHANGES[change](state)
    shardkeep.async_save(state, "second", background_copy=True).wait()
    assert exact(shardkeep.load("second")) == exact(state)


def test_later_save_notices_a_move_to_a_gpu_and_back(device):
    values = torch.rand(5, 5)
    for tensor in (values, device.put(values + 1), device.put(values + 2), values):
        shardkeep.async_save({"w": tensor}, "saved", overwrite=True, background_copy=True).wait()
        assert torch.equal(shardkeep.load("saved")["w"], tensor.cpu())


def test_later_save_refuses_what_a_first_would():
    state = changing_state()
    shardkeep.save(state, "first")
    for wrong, message in (
        ({"bytes": state["bytes"].view(torch.uint4)}, "no dtype"),
        ({"b": state["b"].to_sparse()}, "sparse"),
        ({"b": state["b"].to("meta")}, "meta device"),
        ({"inner.c": state["b"]}, "two paths"),
    ):
        with pytest.raises(shardkeep.Error, match=message):
            shardkeep.save({"uint8": torch.ones(200, dtype=torch.uint8)} | state | wrong, "wrong")
    state["b"] = state["b"][1:]
    shardkeep.save(state, "second")
    assert exact(shardkeep.load("second")) == exact(state)
    state["b"].untyped_storage().resize_(0)
    with pytest.raises(shardkeep.InvalidArgumentError, match="freed"):
        shardkeep.save(state, "wrong")


@pytest.mark.parametrize("size", [3, 30])
def test_later_save_of_the_same_memory_adds_no_tensor_again(size):
    model = experts(size)
    shardkeep.prepare({"step": 0, "model": model})
    record = _session.of(None, 1, 0).writer.record
    before, run = record.added_count, shardkeep.Run("run")
    for step in (1, 2):
        run.async_save(step, {"step": step, "model": model}, background_copy=True).wait()
    assert run._writer.record is record
    assert record.added_count == before
    assert shardkeep.load("run")["step"] == 2


def test_hooks_and_overrides_of_state_dict_get_detached_tensors():
    def doubled(_module, state, prefix, _metadata):
        state[f"{prefix}weight"] = state[f"{prefix}weight"].numpy() * 2

    class Doubling(nn.Linear):
        def _save_to_state_dict(self, state, prefix, keep_vars):
            super()._save_to_state_dict(state, prefix, keep_vars)
            doubled(self, state, prefix, None)

    model = experts(2)
    shardkeep.save(model, "plain")
    model[1].register_state_dict_post_hook(doubled)
    for each in (model, nn.Sequential(nn.Identity(), Doubling(2, 2))):
        shardkeep.save(each, "saved", overwrite=True)
        assert np.array_equal(shardkeep.load("saved")["1.weight"], each[1].weight.detach() * 2)


@pytest.mark.parametrize("kind", ["plain", "subclass", "sharded"])
def test_background_save_holds_the_memory_of_a_parameter_whose_data_is_replaced(kind):
    class Own(torch.nn.Parameter):
        pass

    size = 1 << 20
    weight = (Own if kind == "subclass" else torch.nn.Parameter)(torch.ones(size))
    memory = StorageWeakRef(weight.untyped_storage())
    state = {"w": shardkeep.Sharded(weight, [size], [0]) if kind == "sharded" else weight}
    shardkeep.prepare(state)
    saving = shardkeep.async_save(state, "saved", background_copy=True)
    weight.data = torch.empty(1)
    assert not memory.expired()
    saving.wait()
    assert torch.equal(shardkeep.load("saved")["w"], torch.ones(size))
