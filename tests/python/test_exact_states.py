"""Modules, loaders, generators and dataclasses come back as they were, or the load raises."""

import collections
import copy
import dataclasses
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchdata.stateful_dataloader import StatefulDataLoader

import shardkeep
from jobs import on_ranks
from states import Extra, exact


def stage(*names):
    return nn.ModuleDict({name: nn.Linear(3, 3) for name in names})


def test_module_is_as_strict_as_load_state_dict():
    shardkeep.save(stage("a", "b"), "root")
    fresh = stage("a")
    before = exact(fresh.state_dict())
    with pytest.raises(shardkeep.InvalidArgumentError, match=r"'b\.bias', 'b\.weight'"):
        shardkeep.load(fresh, "root")
    assert exact(fresh.state_dict()) == before
    assert shardkeep.load(fresh, "root", strict=False) == ([], ["b.bias", "b.weight"])
    assert shardkeep.load(fresh, "root", exclude="b.*") == ([], [])
    shardkeep.save({"head": stage("a"), "step": 1}, "nested")
    with pytest.raises(shardkeep.InvalidArgumentError, match=r"head\.a\.bias"):
        shardkeep.load({"head": nn.Identity(), "step": 0}, "nested")


def test_root_module_reports_stored_values_that_it_does_not_take():
    weights = stage("a").state_dict()
    shardkeep.save(weights | {"epoch": 3, "own": shardkeep.PerRank(torch.ones(1))}, "ours")
    torch.save(weights | {"epoch": 3, "own": 1}, "theirs.pt")
    for path in ["ours", "theirs.pt"]:
        with pytest.raises(shardkeep.InvalidArgumentError, match="'epoch'"):
            shardkeep.load(stage("a"), path)
        assert shardkeep.load(stage("a"), path, strict=False) == ([], ["epoch", "own"])
        assert shardkeep.load(stage("a"), path, exclude=["epoch", "own"]) == ([], [])
    shardkeep.save(weights | {"files/config.json": b"{}"}, "with files")
    assert shardkeep.load(stage("a"), "with files") == ([], [])


def test_modules_without_state_load_strictly():
    def weights(modules):
        return exact([p for each in modules for p in each.parameters()])

    saved = [stage("a"), nn.ReLU(), stage("b"), nn.ReLU()]
    shardkeep.save({"list": saved, "dict": dict(enumerate(saved))}, "saved")
    shardkeep.save(saved, "root")
    for fresh in [[stage("a"), nn.ReLU(), stage("b"), nn.ReLU()], [stage("a"), stage("b")]]:
        assert shardkeep.load({"list": fresh}, "saved") == ([], [])
        assert weights(fresh) == weights(saved)
        assert shardkeep.load(fresh, "root") == ([], [])
    assert shardkeep.load({"list": stage("a", "b")}, "saved") == ([], [])
    assert shardkeep.load({"dict": dict(enumerate(saved))}, "saved") == ([], [])


class Shifted(nn.Module):
    """A module whose parameters an older version called `first` and `second`."""

    def __init__(self, names=("second", "third")):
        super().__init__()
        for name in names:
            self.register_parameter(name, nn.Parameter(torch.randn(2)))

    def _load_from_state_dict(self, state, prefix, *rest):
        if prefix + "first" in state:
            state[prefix + "third"] = state[prefix + "second"]
            state[prefix + "second"] = state.pop(prefix + "first")
        super()._load_from_state_dict(state, prefix, *rest)


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel, torch.compile])
def test_hooks_translate_old_names(wrap):
    old, new = nn.Sequential(Shifted(["first", "second"])), nn.Sequential(Shifted())
    shardkeep.save({"model": old}, "old")
    assert shardkeep.load({"model": wrap(new)}, "old") == ([], [])
    assert exact([new[0].second, new[0].third]) == exact([old[0].first, old[0].second])


def test_names_that_no_hook_takes_are_still_mismatches():
    shardkeep.save({"model": Shifted(["second", "odd"])}, "old")
    with pytest.raises(shardkeep.NotFoundError, match=r"'model\.third'.*'model\.odd'"):
        shardkeep.load({"model": Shifted()}, "old")
    report = shardkeep.load({"model": Shifted()}, "old", strict=False)
    assert report == (["model.third"], ["model.odd"])


def test_torchs_own_translations():
    norm = nn.BatchNorm1d(2)
    norm(torch.randn(4, 2))
    shardkeep.save({k: v for k, v in norm.state_dict().items() if "num_" not in k}, "old")
    shardkeep.load(fresh := nn.BatchNorm1d(2), "old")
    assert exact(fresh.running_var) == exact(norm.running_var)
    used, unused = (torch.ao.quantization.PerChannelMinMaxObserver() for _ in "ab")
    used(torch.randn(3, 4))
    shardkeep.save({"observer": used}, "grown")
    shardkeep.load({"observer": unused}, "grown")
    assert exact(unused.state_dict()) == exact(used.state_dict())


def test_advice_for_meta_names_what_no_checkpoint_fills():
    shardkeep.save(stage("a"), "saved")
    with torch.device("meta"):
        model = stage("a")
        model.a.register_buffer("mask", torch.ones(3), persistent=False)
        model.a.table = torch.ones(3)
    with pytest.raises(shardkeep.InvalidArgumentError, match=r"to_empty.*'a\.mask', 'a\.table'"):
        shardkeep.load(model, "saved")


def extras():
    return [
        *(None, b"", torch.empty(0), torch.arange(5), np.ones(2), {}, {"n": 1}, [torch.ones(1)]),
        {"amax": torch.ones(2), "n": 2},
        {"n": 3, "amax": torch.ones(3), "past": [torch.ones(1), torch.zeros(2)]},
    ]


def test_extra_state_comes_back_whatever_a_fresh_module_has():
    for number, stored in enumerate(extras()):
        shardkeep.save({"model": Extra(stored)}, str(number))
        for fresh in map(Extra, extras()):
            shardkeep.load({"model": fresh}, str(number))
            assert exact(fresh.extra) == exact(stored)


Range = collections.namedtuple("Range", ["low", "high"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("save", [shardkeep.save, lambda s, path: dcp.save(s, checkpoint_id=path)])
@pytest.mark.parametrize(
    ("fresh", "stored"),
    [
        ({1: 0}, {1: 2, 2: 3}),
        ({"cache": {}, "amax": torch.zeros(1)}, {"cache": {}, "amax": torch.ones(1)}),
        ([{}, torch.zeros(1)], [{}, torch.ones(1)]),
        ({"a": {"b": {}}, "n": 0}, {"a": {"b": {}}, "n": 1}),
        ({"a": {"b": {}, "n": 0}}, {"a": {"b": {}, "n": 1, "new": 2}}),
        ({"a": {"b": {}}, "t": torch.zeros(1)}, {"a": {"b": {}}, "t": torch.ones(3)}),
        ({"a": {"b": {}}}, {"a": {"b": {}}}),
        (Range(0, 0), Range(1, 2)),
        (Range(torch.zeros(1), 0), Range(torch.ones(2), 2)),
        ({"r": Range(torch.zeros(1), None)}, {"r": Range(torch.ones(2), 2), "n": 1}),
        ({"r": Range(0, 0), "t": None}, {"r": Range(1, 2), "t": torch.ones(1)}),
    ],
)
def test_extra_state_keeps_its_integer_keys_empty_dicts_and_named_tuples(save, fresh, stored):
    save({"model": Extra(stored).state_dict(), "step": 1}, "saved")
    module = Extra(copy.deepcopy(fresh))
    shardkeep.load({"model": module}, "saved")
    assert exact(module.extra) == exact(stored)


def test_extra_state_of_a_submodule_that_is_gone_is_unexpected():
    shardkeep.save(nn.ModuleDict({"a": nn.Linear(3, 3), "b": Extra({"n": 1})}), "saved")
    with pytest.raises(shardkeep.InvalidArgumentError, match=r"b\._extra_state\.n"):
        shardkeep.load(stage("a"), "saved")


def test_stages_load_on_another_split():
    def weights(stages):
        return exact({k: v for each in stages for k, v in each.state_dict().items()})

    saved = [stage("a"), stage("b", "c")]
    shardkeep.save({"model": saved}, "saved")
    for fresh in [[stage("a", "b"), stage("c")], [stage("a"), stage("b"), stage("c")]]:
        shardkeep.load({"model": fresh}, "saved")
        assert weights(fresh) == weights(saved)
    shardkeep.load({"model": (whole := stage("a", "b", "c"))}, "saved")
    assert weights([whole]) == weights(saved)
    with pytest.raises(shardkeep.InvalidArgumentError, match=r"model\.1\.c\.bias"):
        shardkeep.load({"model": [stage("a", "b")]}, "saved")


def test_order_of_dicts_comes_back():
    state = {"recent": {"z": 1, "m": torch.ones(1), "a": 3}, "odd": {0.5: torch.ones(1), 0.1: 2}}
    fresh = {"odd": {0.1: 0, 0.5: torch.zeros(1)}, "recent": {"a": 0, "m": torch.zeros(1), "z": 0}}
    shardkeep.save(state, "saved")
    shardkeep.load(target := copy.deepcopy(fresh), "saved")
    assert exact(target) == exact(state)
    torch.save(state["recent"], "saved.pt")
    shardkeep.load(fresh["recent"], "saved.pt")
    assert exact(fresh["recent"]) == exact(state["recent"])


def test_objects_from_an_older_torch_keep_their_newer_keys():
    def build(steps):
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1)
        return torch.optim.lr_scheduler.StepLR(optimizer, steps)

    old = {k: v for k, v in build(7).state_dict().items() if k != "_is_initial"}
    torch.save({"scheduler": old | {"verbose": False}, "scaler": {"scale": 8.0}}, "old.pt")
    state = {"scheduler": build(2), "scaler": torch.amp.GradScaler("cpu")}
    shardkeep.load(state, "old.pt")
    assert (state["scheduler"].step_size, state["scaler"].get_scale()) == (7, 8)
    del old["last_epoch"]
    torch.save({"scheduler": old}, "broken.pt")
    with pytest.raises(shardkeep.NotFoundError, match="last_epoch"):
        shardkeep.load({"scheduler": build(2)}, "broken.pt")


def generators(seed):
    return {
        "python": random.Random(seed),
        "torch": torch.Generator().manual_seed(seed),
        "legacy": np.random.RandomState(seed),
        "pair": (np.random.Generator(np.random.Philox(seed)), np.random.default_rng(seed)),
    }


def draws(state):
    return [
        state["python"].gauss(0, 1),
        torch.rand((), generator=state["torch"]).item(),
        state["legacy"].randn(),
        *((each.random(), each.spawn(1)[0].random()) for each in state["pair"]),
    ]


def test_generators_go_on_where_they_were():
    state, fresh = generators(1), generators(2)
    draws(state)
    shardkeep.save(state, "saved")
    shardkeep.load(dict(fresh), "saved")
    assert draws(fresh) == draws(shardkeep.load("saved")) == draws(state)
    with pytest.raises(shardkeep.InvalidArgumentError, match="cannot take the state"):
        shardkeep.load({"legacy": np.random.default_rng()}, "saved")


@dataclasses.dataclass(frozen=True, slots=True)
class Score:
    step: int = 0
    loss: float = 9.0


@dataclasses.dataclass
class Job:
    model: nn.Module
    best: Score = Score()
    scores: list = dataclasses.field(default_factory=list)
    average: torch.Tensor | None = None


def test_dataclasses_come_back():
    job, fresh = Job(stage("a"), Score(3, 0.5), [Score(1, 2.0)], torch.ones(2)), Job(stage("a"))
    shardkeep.save(job, "saved")
    shardkeep.load(fresh, "saved")
    assert (fresh.best, fresh.scores, Job.best) == (job.best, job.scores, Score())
    assert exact([fresh.average, fresh.model.a.bias]) == exact([job.average, job.model.a.bias])


def test_generators_and_dataclasses_go_through_a_torch_file():
    state = generators(1) | {"job": Job(stage("a"), Score(3, 0.5), [Score(1, 2.0)])}
    draws(state)
    shardkeep.save(state, "saved")
    shardkeep.convert("saved", "saved.pt")
    assert torch.load("saved.pt", weights_only=True).keys() == state.keys()
    fresh = generators(2) | {"job": Job(stage("a"))}
    shardkeep.load(fresh, "saved.pt")
    whole = shardkeep.load("saved.pt")
    assert draws(fresh) == draws(whole) == draws(state)
    assert fresh["job"].best == whole["job"]["best"] == Score(3, 0.5)
    assert fresh["job"].scores == [Score(1, 2.0)]
    assert exact(fresh["job"].model.a.bias) == exact(state["job"].model.a.bias)


def loader(seed):
    generator = torch.Generator().manual_seed(seed)
    return StatefulDataLoader(range(20), batch_size=2, shuffle=True, generator=generator)


def resume_loader(path, seed):
    used, fresh = loader(seed), loader(seed + 10)
    batches = iter(used)
    next(batches)
    shardkeep.save({"loader": used}, path)
    fresh.state_dict = lambda: pytest.fail("That would start an iterator.")
    shardkeep.load({"loader": fresh}, path)
    assert exact(list(fresh)) == exact(list(batches))


class Drawing:
    def state_dict(self):
        return {"drawn": torch.rand(()).item()}

    def load_state_dict(self, _):
        pass


def test_asking_an_object_draws_no_random_numbers():
    shardkeep.save({"object": Drawing()}, "saved")
    before = torch.get_rng_state()
    shardkeep.load({"object": Drawing()}, "saved")
    assert torch.equal(torch.get_rng_state(), before)


def with_buffers(value, **options):
    model = nn.Linear(2, 2)
    for name in ["seen", "mine", "same"]:
        model.register_buffer(name, torch.zeros(2))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["mine", "same"])
    wrapped = DistributedDataParallel(model, **options)
    for each in model.parameters():
        each.data.fill_(1)
    model.seen += value
    model.mine += value
    model.same += value > 0
    return wrapped


def own_state(rank):
    def resumed(path, key, **options):
        shardkeep.save({key: with_buffers(rank + 1, **options)}, path)
        shardkeep.load({key: (fresh := with_buffers(0, **options))}, path)
        return [int(each[0]) for each in fresh.module.buffers()]

    group = [dist.new_group([0, 1]), dist.new_group([2])][rank // 2]
    assert resumed("world", "model") == [1, rank + 1, 1]
    assert resumed("silent", "model", broadcast_buffers=False) == [rank + 1, rank + 1, 1]
    assert resumed("groups", "model", process_group=group) == [rank + 1, rank + 1, 1]
    assert resumed("stages", f"stage{rank // 2}", process_group=group)[0] == [1, 1, 3][rank]

    resume_loader("loader", rank)
    with pytest.raises(shardkeep.InvalidArgumentError, match="by 1 rank,"):
        shardkeep.load({"loader": loader(0)}, "single")

    def draw():
        return random.random(), np.random.randn(), torch.rand(()).item(), state["own"].random()

    state = {"rng": shardkeep.Rng(), "own": random.Random(rank), "equal": random.Random(7)}
    torch.manual_seed(rank)
    shardkeep.save(state, "random")
    expected = draw()
    shardkeep.load(state, "random")
    assert draw() == expected

    optimizer = torch.optim.SGD([weight := nn.Parameter(torch.ones(1))], 0.1, momentum=0.9)
    weight.grad = torch.full([1], float(rank))
    optimizer.step()
    for wrap in [shardkeep.PerRank, lambda each: each]:
        shardkeep.save({"sgd": wrap(optimizer)}, "optimizer", overwrite=True)
        fresh = torch.optim.SGD([weight], 0.1)
        shardkeep.load({"sgd": wrap(fresh)}, "optimizer")
        assert fresh.state[weight]["momentum_buffer"] == rank


def test_each_rank_gets_what_is_its_own():
    resume_loader("single", 0)
    on_ranks(3, own_state)
    assert sorted(shardkeep.open("world").tensors)[1:] == [
        *(f"model.mine@copy{rank}" for rank in range(3)),
        *("model.same", "model.seen", "model.weight"),
    ]
    for state, path in [({"loader": loader(0)}, "loader"), ({"rng": shardkeep.Rng()}, "random")]:
        with pytest.raises(shardkeep.InvalidArgumentError, match="by 3 ranks"):
            shardkeep.load(state, path)
        shardkeep.load(state, path, exclude=f"{next(iter(state))}.*")
    shardkeep.load({"equal": (equal := random.Random())}, "random")
    assert equal.random() == random.Random(7).random()
