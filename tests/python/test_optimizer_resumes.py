"""An optimizer's state comes back exactly and with the right parameter, or the call raises."""

import collections
import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer

import shardkeep
from jobs import on_ranks, script
from shardkeep import PerRank
from states import exact


class Net(nn.ModuleDict):
    def __init__(self, order="abc", seed=0):
        torch.manual_seed(seed)
        super().__init__({name: nn.Linear(3, 3, bias=False) for name in order})

    def forward(self, x):
        return self.c(self.b(self.a(x).tanh()))


def train(model, optimizer, steps=2, extras=()):
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(torch.ones(3, dtype=next(model.parameters()).dtype)).square().sum()
        sum((loss * (extra * (2 + at)).sum() for at, extra in enumerate(extras)), loss).backward()
        optimizer.step()
    return exact([each.detach().clone() for each in model.parameters()])


def moments(model, optimizer):
    return exact({name: optimizer.state[each] for name, each in sorted(model.named_parameters())})


class Varied(torch.optim.Optimizer):
    """An optimizer whose state has dtypes and containers that torch's load_state_dict does not
    keep.
    """

    def __init__(self, parameters, **settings):
        super().__init__(parameters, {"lr": 0.1} | settings)

    def step(self):
        for each in reversed(self.param_groups[0]["params"]):
            self.state[each] = {
                "master": each.detach().double() / 3,
                "count": torch.tensor(1001),
                "mask": each.grad > 0,
                "factors": [torch.rand(3), {"inner": torch.rand(3, 3)}],
                "phase": "warm",
                "recent": collections.deque([0.5], 4),
            }
        self.state["shared"] = {"norm": torch.rand(2), "calls": 3}


class Holder:
    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.state_dict, self.load_state_dict = optimizer.state_dict, optimizer.load_state_dict


@pytest.mark.parametrize("wrap", [lambda each: each, PerRank, Holder])
def test_state_keeps_its_dtypes_and_containers(wrap):
    models = [Net().half(), Net(seed=1).half()]
    used, fresh = (Varied(model.parameters()) for model in models)
    train(models[0], used)
    if wrap is Holder:
        train(models[1], fresh)
    shardkeep.save({"model": models[0], "optimizer": wrap(used)}, "saved")
    seen = []
    first = next(models[1].parameters())
    fresh.register_load_state_dict_post_hook(
        lambda it: seen.append(it.state[first]["master"].dtype)
    )
    shardkeep.load({"model": models[1], "optimizer": wrap(fresh)}, "saved")
    assert exact(fresh.state_dict()) == exact(used.state_dict())
    assert list(fresh.state_dict()["state"]) == [2, 1, 0, "shared"]
    assert list(fresh.state[first]) == list(used.state[next(models[0].parameters())])
    assert (seen, fresh.state[first]["recent"].maxlen) == ([torch.float64], 4)


def test_moments_follow_only_a_parameter_that_is_cast():
    used, narrow = Net(), Net().bfloat16()
    optimizers = [torch.optim.NAdam(model.parameters()) for model in (used, narrow)]
    train(used, optimizers[0])
    shardkeep.save({"model": used, "optimizer": optimizers[0]}, "saved")
    shardkeep.load({"model": narrow, "optimizer": optimizers[1]}, "saved", cast=True)
    state = optimizers[1].state[narrow.a.weight]
    assert (state["exp_avg"].dtype, state["mu_product"].dtype) == (torch.bfloat16, torch.float32)
    train(narrow, optimizers[1])

    varied, fresh = Varied(narrow.parameters()), Varied(narrow.parameters())
    train(narrow, varied)
    shardkeep.save({"model": narrow, "optimizer": varied}, "varied")
    shardkeep.load({"model": narrow, "optimizer": fresh}, "varied", cast=True)
    assert moments(narrow, fresh) == moments(narrow, varied)


@pytest.mark.parametrize("in_state", ["both", "save", "load", "neither"])
def test_names_match_beside_parameters_outside_the_model(in_state):
    def build(order, side):
        model, loose = Net(order), {key: nn.Parameter(torch.ones(2)) for key in "xy"}
        listed = list(loose.values())[:: -1 if (in_state, side) == ("both", "load") else 1]
        optimizer = torch.optim.Adam([listed[0], *model.parameters(), listed[1]])
        state = {"model": model, "optimizer": optimizer}
        return state | (loose if in_state in ("both", side) else {}), loose

    (used, used_loose), (fresh, fresh_loose) = build("abc", "save"), build("cab", "load")
    train(used["model"], used["optimizer"], extras=used_loose.values())
    shardkeep.save(used, "saved")
    shardkeep.load(fresh, "saved", exclude=["x", "y"] if in_state == "load" else ())
    both = [
        (moments(state["model"], optimizer), exact([optimizer.state[p] for p in loose.values()]))
        for state, loose in ((used, used_loose), (fresh, fresh_loose))
        for optimizer in [state["optimizer"]]
    ]
    assert both[0] == both[1]


@pytest.mark.parametrize("form", ["torch.save", "prefixed", "alone", "state_dict"])
def test_names_match_where_the_state_is_stored_by_number(form):
    used, fresh = Net(), Net("bca")
    prefix = "module.net" if form == "prefixed" else ""
    first = torch.optim.Adam(
        used.parameters() if form == "state_dict" else used.named_parameters(prefix)
    )
    second = torch.optim.Adam(fresh.named_parameters() if form == "alone" else fresh.parameters())
    train(used, first)
    if form == "alone":
        shardkeep.save({"optimizer": first}, "saved")
        shardkeep.load({"optimizer": second}, "saved")
    elif form == "state_dict":
        shardkeep.save({"model": used.state_dict(), "optimizer": first}, "saved")
        shardkeep.load({"model": fresh.state_dict(), "optimizer": second}, "saved")
    else:
        torch.save({"model": used.state_dict(), "optimizer": first.state_dict()}, "saved")
        shardkeep.load({"model": fresh, "optimizer": second}, "saved")
    assert moments(fresh, second) == moments(used, first)


@pytest.mark.parametrize("steps", [(0, 0), (2, 0), (2, 1)])
@pytest.mark.parametrize("has_own_names", [False, True])
def test_names_match_under_per_rank(has_own_names, steps):
    def build(order):
        model = Net(order)
        listed = model.named_parameters() if has_own_names else model.parameters()
        return model, torch.optim.Adam(listed)

    used, fresh = build("abc"), build("cab")
    train(*used, steps[0])
    train(*fresh, steps[1])
    shardkeep.save({"model": used[0], "optimizer": PerRank(used[1])}, "saved")
    shardkeep.load({"model": fresh[0], "optimizer": PerRank(fresh[1])}, "saved")
    assert moments(*fresh) == moments(*used)


@pytest.mark.parametrize("form", ["torch.save", "state_dict", "per rank"])
@pytest.mark.parametrize("has_own_names", [False, True])
@pytest.mark.parametrize("names", ["bcd", "bca"])
@pytest.mark.parametrize("order", [1, -1])
def test_state_follows_a_parameter_that_is_renamed_to_anothers_name(
    form, has_own_names, names, order
):
    def build(order):
        model = Net(order)
        listed = model.named_parameters() if has_own_names else model.parameters()
        return model, torch.optim.Adam(listed)

    (used, first), (fresh, second) = build("abc"), build(names[::order])
    train(used, first)
    wrap = PerRank if form == "per rank" else lambda optimizer: optimizer
    if form == "torch.save":
        torch.save({"model": used.state_dict(), "optimizer": first.state_dict()}, "saved")
    else:
        shardkeep.save({"model": used.state_dict(), "optimizer": wrap(first)}, "saved")
    pairs = list(zip("abc", names, strict=True))
    rename = {f"model.{old}.": f"model.{new}." for old, new in pairs}
    shardkeep.load({"model": fresh, "optimizer": wrap(second)}, "saved", rename=rename)
    if form == "torch.save" and not has_own_names:  # Without stored names, only the order counts.
        pairs = list(zip("abc", names[::order], strict=True))
    for old, new in pairs:
        assert exact(second.state[fresh[new].weight]) == exact(first.state[used[old].weight])


@pytest.mark.parametrize("wrap", [PerRank, lambda optimizer: optimizer])
def test_names_that_have_shifted_are_refused(wrap):
    used, fresh = Net("abc"), Net("bcd")
    first, second = (torch.optim.Adam(each.named_parameters()) for each in (used, fresh))
    train(used, first)
    shardkeep.save({"optimizer": wrap(first)}, "saved")
    with pytest.raises(shardkeep.InvalidArgumentError, match="whose state is whose"):
        shardkeep.load({"optimizer": wrap(second)}, "saved")
    assert not second.state


def test_other_count_of_unnamed_parameters_is_refused_unless_excluded():
    model = Net()
    shardkeep.save({"optimizer": torch.optim.Adam(model.parameters()), "step": 1}, "saved")
    state = {"optimizer": torch.optim.Adam(model.a.parameters()), "step": 0}
    with pytest.raises(shardkeep.InvalidArgumentError, match="3 parameters that no name matches"):
        shardkeep.load(state, "saved")
    shardkeep.load(state, "saved", exclude="optimizer.*")
    assert state["step"] == 1


@pytest.mark.parametrize("rate", [0.25, torch.tensor(0.25)])
def test_groups_may_lack_newer_settings(rate):
    used, fresh = Net(), Net(seed=1)
    first = torch.optim.AdamW(used.parameters(), copy.copy(rate), foreach=False)
    second = torch.optim.AdamW(fresh.parameters(), rate * 2, maximize=True)
    second.defaults["clip"] = second.param_groups[0]["clip"] = 5
    train(used, first)
    old = first.state_dict()
    old["param_groups"][0]["initial_lr"] = 0.5
    del old["param_groups"][0]["maximize"], old["param_groups"][0]["decoupled_weight_decay"]
    torch.save({"model": used.state_dict(), "optimizer": old}, "saved")
    shardkeep.load({"model": fresh, "optimizer": second}, "saved")
    assert (second.param_groups[0]["clip"], second.param_groups[0]["initial_lr"]) == (5, 0.5)
    assert train(fresh, second) == train(used, first)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_flattened_dcp_optimizer_gives_each_group_its_settings():
    def build(order, groups, rate):
        model = Net(order)
        listed = [
            {"params": [model[key].weight for key in keys], "lr": rate * (1 + at)}
            for at, keys in enumerate(groups)
        ]
        return model, torch.optim.Adam(listed, betas=(rate, 0.9))

    used = build("abc", ["ab", "c"], 0.1)
    train(*used)
    flat = get_state_dict(*used, options=StateDictOptions(flatten_optimizer_state_dict=True))
    dcp.save(dict(zip("mo", flat, strict=True)), checkpoint_id="saved")
    fresh, regrouped = build("abc", ["c", "ba"], 0.3), build("abc", ["a", "bc"], 0.3)
    with pytest.raises(shardkeep.InvalidArgumentError, match="Put the model in the state"):
        shardkeep.load({"o": fresh[1]}, "saved")
    with pytest.raises(shardkeep.InvalidArgumentError, match="different values of 'lr'"):
        shardkeep.load(dict(zip("mo", regrouped, strict=True)), "saved")
    shardkeep.load(dict(zip("mo", fresh, strict=True)), "saved")
    assert train(*fresh) == train(*used)


def pipeline(split, seed=0):
    """Returns a model, and a state with an optimizer for each of its pipeline stages."""
    model = Net(seed=seed)
    stages = [nn.ModuleDict({key: model[key] for key in keys}) for keys in split.split()]
    optimizers = [
        torch.optim.Adam([{"params": stage.parameters()}, {"params": []}], 0.1 + seed)
        for stage in stages
    ]
    return model, {"model": model, "optimizer": optimizers if " " in split else optimizers[0]}


def train_stages(model, state):
    optimizers = state["optimizer"]
    model.zero_grad()
    model(torch.ones(3)).square().sum().backward()
    for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
        optimizer.step()
    return exact(model.state_dict())


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(
    "splits", ["ab c/a bc", "a b c/abc ", "a bc/abc", "abc/c a b", "ab c/c ab"]
)
def test_optimizers_of_pipeline_stages_load_on_another_split(splits, steps):
    used, fresh = map(pipeline, splits.split("/"), (0, 1))
    for _ in range(steps):
        train_stages(*used)
    shardkeep.save(used[1], "saved")
    shardkeep.load(fresh[1], "saved")
    assert train_stages(*fresh) == train_stages(*used)


def test_stages_with_other_settings_are_not_joined():
    _, used = pipeline("a bc")
    used["optimizer"][1].param_groups[0]["eps"] = 0.5
    shardkeep.save(used, "saved")
    with pytest.raises(shardkeep.InvalidArgumentError, match="different values of 'eps'"):
        shardkeep.load(pipeline("ab c")[1], "saved")


def zero_saved_by_one_rank(rank):
    def build(seed, kind=torch.optim.Adam, **settings):
        model = Net(seed=seed)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), kind, lr=0.1, **settings)
        return {"model": model, "optimizer": optimizer}

    def refused(state, reason):
        if rank == 1:
            with pytest.raises(shardkeep.InvalidArgumentError, match=reason):
                shardkeep.save(state, "refused", process_group=shardkeep.ALONE)

    used, fresh, uncounted = build(0), build(1), build(0, torch.optim.SGD, momentum=0.9)
    train(*used.values())
    refused(used, "only its own part")
    used["optimizer"].consolidate_state_dict(to=1)
    train(*used.values(), steps=1)
    refused(used, "from an earlier step")
    used["optimizer"].consolidate_state_dict(to=1)
    if rank == 1:
        shardkeep.save(used, "zero", process_group=shardkeep.ALONE)
    dist.barrier()
    shardkeep.load(fresh, "zero")
    shardkeep.load(fresh, "zero", exclude="optimizer.*")
    assert train(*fresh.values()) == train(*used.values())
    train(*uncounted.values())
    uncounted["optimizer"].consolidate_state_dict(to=1)
    refused(uncounted, "no count of steps")


def fsdp1(use_orig_params, strategy):
    def build(seed):
        model = FullyShardedDataParallel(
            Net(seed=seed),
            sharding_strategy=strategy,
            device_id=torch.device("cpu"),
            use_orig_params=use_orig_params,
        )
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    used, fresh = build(0), build(1)
    train(*used.values())
    states = [used, fresh]
    if strategy != ShardingStrategy.NO_SHARD:
        with pytest.raises(shardkeep.UnsupportedError, match="PerRank"):
            shardkeep.save(used, "refused")
        states = [each | {"optimizer": PerRank(each["optimizer"])} for each in states]
    shardkeep.save(states[0], "fsdp1", overwrite=True)
    shardkeep.load(states[1], "fsdp1")
    assert train(*fresh.values()) == train(*used.values())


def sharded_optimizers(rank):
    zero_saved_by_one_rank(rank)
    for use_orig_params in (False, True):
        for strategy in (ShardingStrategy.FULL_SHARD, ShardingStrategy.NO_SHARD):
            fsdp1(use_orig_params, strategy)


def test_zero_and_fsdp1_resume_exactly_or_are_refused_at_the_save():
    on_ranks(2, sharded_optimizers)


def test_old_torch_is_named():
    script("""
        import pytest, torch, shardkeep
        torch.__version__ = "2.5.1+cpu"
        with pytest.raises(shardkeep.UnsupportedError, match="torch 2.6 or later.*2.5.1"):
            shardkeep.save({"w": torch.ones(1)}, "saved")
    """)
