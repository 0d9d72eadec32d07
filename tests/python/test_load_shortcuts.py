"""A load takes shortcuts for ordinary tensors, keys and modules. None of them changes its outcome.

SHARDKEEP_SHORTCUT_SEEDS=100:400 runs those seeds instead of the first few.
"""

import collections
import contextlib
import os
import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import shardkeep
from jobs import on_ranks
from shardkeep import _core
from shardkeep._loading._stored import Stored
from shardkeep._state import _self_copies, _tensors

SEEDS = range(*map(int, os.environ.get("SHARDKEEP_SHORTCUT_SEEDS", "0:60").split(":")))
SHAPES = [(), (1,), (0, 2), (4,), (3, 4), (1, 4), (4, 3, 2)]
DTYPES = [torch.float32, torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.complex64]
KEYS = ["a", "b", "c", "w", "a.b", "x@y", "é", 0, 7]
OPTIONS = [
    *[{}] * 3,
    *[{"strict": False}] * 3,
    {"strict": False, "cast": True},
    {"exclude": "*.b"},
    {"strict": False, "include": "*a*"},
    {"strict": False, "rename": {"p.": "q.", "q.": "p."}},
]


class NoOrdinaryTensors(_core.OrdinaryTensors):
    def take(self, name, value):
        return False

    def take_until_other(self, prefix, pairs):
        return next(pairs, None)


@contextlib.contextmanager
def without_shortcuts():
    with (
        mock.patch.object(_core, "OrdinaryTensors", NoOrdinaryTensors),
        mock.patch.object(Stored, "_recorded_keys", {}),
        mock.patch.object(_self_copies, "drop_from"),
    ):
        yield


class RandomState:
    """Builds a state by `seed`. A `variant` has other values, cuts and orders, and some faults."""

    def __init__(self, seed, variant, mesh):
        self.plan, self.own = random.Random(seed), random.Random(f"{seed} {variant}")
        self.fault_rate = 0.04 if variant and seed % 2 else 0
        self.mesh, self.made = mesh, []
        torch.manual_seed(2 * seed + variant)
        self.state = {key: self.value(0) for key in "pqr"}

    def is_faulty(self):
        return self.own.random() < self.fault_rate

    def value(self, depth):
        kind = self.plan.randrange(0 if depth == 0 else -8, 4 if depth < 2 else 0)
        if kind < 0:
            return self.leaf()
        if kind == 0:
            return self.model()
        if kind == 1:
            return self.plan.choice([list, tuple])(self.value(depth + 1) for _ in range(3))
        items = [(key, self.value(depth + 1)) for key in self.plan.sample(KEYS, 4)]
        items = [("new" if self.is_faulty() else key, item) for key, item in items]
        if self.own.random() < 0.3:
            self.own.shuffle(items)
        return self.plan.choice([dict, collections.OrderedDict])(items)

    def leaf(self):
        kind, earlier = self.plan.randrange(10), self.plan.random()
        if kind == 0:
            return self.own.random()
        whole = (torch.rand(self.plan.choice(SHAPES)) * 100).to(self.plan.choice(DTYPES))
        if self.made and (kind == 1 or self.is_faulty()):
            tied = self.made[int(earlier * len(self.made))]
            if type(tied) is torch.Tensor and self.own.random() < 0.3:
                return shardkeep.Sharded(tied, tied.shape, (0,) * tied.ndim)
            return tied.detach()
        if self.is_faulty():
            freed = whole.clone()
            freed.untyped_storage().resize_(0)
            expanded = whole.new_zeros(()).expand(whole.shape)
            other = [whole.to("meta"), expanded, torch.zeros(whole.shape), whole[None]]
            return self.own.choice([*other, None, freed])
        if kind == 2:
            return shardkeep.PerRank(whole)
        self.made.append(self.in_some_form(whole))
        return self.made[-1]

    def in_some_form(self, whole):
        form = self.own.randrange(6)
        if form == 0 and whole.ndim > 1:
            return whole.mT.contiguous().mT
        if form == 1 and whole.is_complex():
            return whole.conj()
        if form == 2:
            return nn.Parameter(whole, requires_grad=False)
        if form > 2 and not whole.is_complex():
            cut = self.own.choice([Replicate(), *map(Shard, range(whole.ndim))])
            return distribute_tensor(whole, self.mesh, [cut], src_data_rank=None)
        return whole

    def model(self):
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
        if self.plan.random() < 0.5:
            model[2].weight = model[0].weight
        if self.own.random() < 0.5:
            model[2].bias = nn.Parameter(
                distribute_tensor(model[2].bias.data, self.mesh, [Shard(0)], src_data_rank=None)
            )
        if self.own.random() < 0.3:
            model.register_load_state_dict_pre_hook(double_the_bias)
        return model


def double_the_bias(module, state, *_):
    if "0.bias" in state:
        state["0.bias"] = state["0.bias"] * 2


def picture(value):
    """Returns all that a load may have changed of `value`, in a form that can be compared."""
    if isinstance(value, nn.Module):
        return picture(value.state_dict(keep_vars=True))
    if isinstance(value, dict):
        return type(value), [(key, picture(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(picture, value))
    if isinstance(value, shardkeep.PerRank | shardkeep.Sharded):
        return picture(value.value if isinstance(value, shardkeep.PerRank) else value.local)
    if not isinstance(value, torch.Tensor):
        return value
    local = value._local_tensor if isinstance(value, DTensor) else value
    has_memory = not local.is_meta and local.untyped_storage().nbytes()
    return type(value), value._version > 0, local.tolist() if has_memory else None


def outcome(seed, mesh):
    state = RandomState(seed, 1, mesh).state
    try:
        result = shardkeep.load(state, str(seed), **OPTIONS[seed // 2 % len(OPTIONS)])
    except shardkeep.Error as error:
        result = type(error), str(error)
    return result, picture(state)


def compare_outcomes(rank):
    mesh, loaded = init_device_mesh("cpu", (2,)), 0
    for seed in SEEDS:
        # Two paths of the state may give one name, which the load then finds too.
        with contextlib.suppress(shardkeep.InvalidArgumentError):
            shardkeep.save(RandomState(seed, 0, mesh).state, str(seed))
        with without_shortcuts():
            expected = outcome(seed, mesh)
        assert outcome(seed, mesh) == expected, f"seed {seed}"
        loaded += isinstance(expected[0], shardkeep.LoadReport)
    return loaded


def test_random_loads_end_alike_with_and_without_shortcuts():
    loaded, _ = on_ranks(2, compare_outcomes)
    assert len(SEEDS) / 2 < loaded < len(SEEDS)


@pytest.mark.parametrize("count", [10, 300])
def test_python_places_no_more_tensors_in_a_larger_state(count):
    model = nn.ModuleList(nn.Linear(2, 2) for _ in range(count))
    optimizer = torch.optim.Adam(model.parameters())
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    state = {"model": model, "optimizer": optimizer, "averages": list(torch.ones(count, 2))}
    shardkeep.save(state, "saved")
    with mock.patch.object(_tensors, "locate", wraps=_tensors.locate) as locate:
        shardkeep.load(state, "saved")
    assert locate.call_count == 3  # There are matrices, vectors and scalars.


def test_memory_that_is_freed_later_in_the_walk_is_refused():
    class Freeing(nn.Linear):
        def state_dict(self, *args, **options):
            early.untyped_storage().resize_(0)
            return super().state_dict(*args, **options)

    shardkeep.save({"early": np.ones(4, np.float32), "model": nn.Linear(2, 2)}, "saved")
    early = torch.zeros(4)
    with pytest.raises(shardkeep.InvalidArgumentError, match="freed"):
        shardkeep.load({"early": early, "model": Freeing(2, 2)}, "saved")


def test_children_that_the_extra_state_rebuilds_get_their_weights():
    class Rebuilt(nn.Module):
        def __init__(self):
            super().__init__()
            self.set_extra_state(2)

        def get_extra_state(self):
            return self.body.in_features

        def set_extra_state(self, width):
            self.body = nn.Linear(width, width)

    saved, loaded = Rebuilt(), Rebuilt()
    shardkeep.save({"model": saved}, "saved")
    shardkeep.load({"model": loaded}, "saved")
    assert torch.equal(loaded.body.weight, saved.body.weight)


def test_patch_of_torchs_own_load_method_sees_the_tensors(monkeypatch):
    seen, stock = [], nn.Module._load_from_state_dict

    def patched(module, state, *rest):
        seen.extend(state)
        stock(module, state, *rest)

    shardkeep.save({"model": nn.Linear(2, 2)}, "saved")
    monkeypatch.setattr(nn.Module, "_load_from_state_dict", patched)
    shardkeep.load({"model": nn.Linear(2, 2)}, "saved")
    assert seen == ["weight", "bias"]
