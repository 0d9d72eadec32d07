"""Tests `include` and `exclude` on a save."""

import fnmatch
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import shardkeep
from harness import shardkeep as command
from jobs import on_ranks


def names_in(path):
    def leaves(name, node):
        if not isinstance(node, dict):
            return [name]
        return [leaf for key, item in node.items() for leaf in leaves(f"{name}.{key}", item)]

    return {name[1:] for name in leaves("", shardkeep.load(path))}


def trained(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 + seed)
    model(torch.randn(2, 3)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


class Untouchable:
    def state_dict(self):
        raise AssertionError("it was asked for its state")

    def load_state_dict(self, state):
        raise AssertionError("it was loaded")


def test_a_save_holds_what_the_patterns_select():
    state = {a: {b: np.arange(2) if b < "y" else b for b in "xyz"} for a in ("a", "ab", "b")}
    names = {f"{a}.{b}" for a in state for b in state[a]}
    pool = ["a.*", "a*", "*.x", "b.y", "?.z", "[ab].[xy]", "ab.x"]
    for seed in range(25):
        rng = random.Random(seed)
        include, exclude = (rng.sample(pool, rng.randint(0, 2)) for _ in range(2))
        wanted = {n for each in include or "*" for n in fnmatch.filter(names, each)}
        wanted -= {n for each in exclude for n in fnmatch.filter(names, each)}
        if wanted and all(fnmatch.filter(wanted, each) for each in include):
            shardkeep.save(state, f"{seed}", include=include or None, exclude=exclude)
            assert names_in(f"{seed}") == wanted, seed
        else:
            with pytest.raises(shardkeep.InvalidArgumentError, match="nothing"):
                shardkeep.save(state, f"{seed}", include=include or None, exclude=exclude)


def test_what_is_left_out_need_not_be_storable():
    state = {"w": torch.ones(2), "sparse": torch.eye(2).to_sparse(), "f": lambda: 0}
    state |= {"loader": Untouchable(), "list": [torch.zeros(1), object(), torch.ones(1)]}
    shardkeep.async_save(state, "a", exclude=["sparse", "f", "loader.*", "list.1"]).wait()
    assert names_in("a") == {"w", "list.0", "list.2"}
    shardkeep.Run("run").save(1, state, include="w")
    assert names_in("run") == {"w"}


@pytest.mark.parametrize("option", ["include", "exclude"])
@pytest.mark.parametrize("pattern", ["model", "modle.*", "model.0.wieght"])
def test_a_pattern_that_matches_nothing_is_refused(option, pattern, tmp_path):
    with pytest.raises(shardkeep.InvalidArgumentError, match=f"{option}='{pattern[:5]}"):
        shardkeep.save(trained(0), tmp_path / "a", **{option: ["*.bias", pattern]})
    assert not (tmp_path / "a").exists()


def test_the_remaining_name_of_a_tie_holds_the_data():
    tied = torch.arange(3.0)
    shardkeep.save({"a": tied, "b": tied, "c": tied}, "tied", exclude="a")
    loaded = shardkeep.load("tied")
    assert list(loaded) == ["b", "c"]
    assert loaded["b"] is loaded["c"]
    assert loaded["b"].equal(tied)


def test_a_tensor_subclass_is_saved_whole_or_not_at_all():
    state = {"two": TwoTensor(torch.ones(2), torch.ones(2)), "step": 1}
    shardkeep.save(state, "without", exclude=["two", "two.*"])
    assert names_in("without") == {"step"}
    shardkeep.save(state, "only", include="two")
    assert names_in("only") == {"two.__subclass__", "two.a", "two.b"}
    with pytest.raises(shardkeep.InvalidArgumentError, match="the whole tensor"):
        shardkeep.save(state, "half", exclude="*.b")


@pytest.mark.parametrize(
    "patterns",
    [{"exclude": "*.0.weight*"}, {"exclude": "optimizer.state.0.*"}, {"include": "*.1.*"}],
    ids=str,
)
def test_optimizer_state_that_is_left_out_is_missing_and_not_reset(patterns):
    saved, state = trained(0), trained(1)
    shardkeep.save(saved, "part", **patterns)
    with pytest.raises(shardkeep.NotFoundError, match=r"optimizer\."):
        shardkeep.load(state, "part", include="optimizer.*")

    def moment(of, layer):
        return of["optimizer"].state[of["model"][layer].weight]["exp_avg"]

    own = moment(state, 0).clone()
    shardkeep.load(state, "part", **patterns)
    assert moment(state, 0).equal(own)
    assert moment(state, 1).equal(moment(saved, 1))
    assert "__left_out__" not in shardkeep.load("part")["optimizer"]


def test_an_empty_include_and_a_part_of_a_ranks_own_optimizer_are_refused():
    state = trained(0)
    for empty in [], (), iter([]):
        with pytest.raises(shardkeep.InvalidArgumentError, match="nothing to save"):
            shardkeep.save(state, "a", include=empty)
    state["optimizer"] = shardkeep.PerRank(state["optimizer"])
    with pytest.raises(shardkeep.InvalidArgumentError, match="the whole optimizer"):
        shardkeep.save(state, "a", exclude="optimizer.state*")
    shardkeep.save(state, "a", exclude="optimizer.*")
    assert list(shardkeep.load("a")) == ["model"]


@pytest.mark.parametrize("seed", range(6))
def test_a_step_goes_only_once_enough_later_ones_hold_all_of_it(seed):
    rng, state = random.Random(seed), {"a": 1, "b": 2, "c": np.ones(1)}
    kinds = [{"exclude": "a"}] if seed == 0 else [{"exclude": "a"}, {"include": "a"}, {}]
    keep, saved = 1 + seed % 2, [rng.choice(kinds) for _ in range(12)]
    with shardkeep.Run("live", keep=keep) as live, shardkeep.Run("pruned") as pruned:
        for step, patterns in enumerate(saved):
            live.async_save(step, state, **patterns)
            pruned.save(step, state, **patterns)
    command("prune", "pruned", "--keep", str(keep))
    covering = [sum(each in ({}, own) for each in saved[at + 1 :]) for at, own in enumerate(saved)]
    assert live.steps() == pruned.steps() == [at for at, n in enumerate(covering) if n < keep]


def test_a_part_replaces_only_the_same_part_of_its_step():
    state, run = {"a": 1, "b": 2}, shardkeep.Run("run")
    for patterns in {"include": "a"}, {"include": "a"}, {}, {"include": "*"}:
        run.save(1, state, **patterns)
        for save in run.save, run.async_save:
            with pytest.raises(shardkeep.AlreadyExistsError, match="leaves out a part"):
                save(1, state, include="b")
    assert shardkeep.load("run") == state
    run.save(1, state, include="b", overwrite=True)
    assert shardkeep.load("run") == {"b": 2}


def save_stages(rank):
    frozen = [f"stage{rank}.frozen{number}" for number in range(3000)]
    stage = {name.partition(".")[2]: object() for name in frozen} | {"w": torch.full([2], rank)}
    state = {f"stage{rank}": stage, "rng": shardkeep.Rng(), "own": shardkeep.PerRank(rank)}
    with shardkeep.Run("run") as run:
        # Each stage's names match on one rank only.
        everyones = [f"stage{each}.frozen*" for each in range(2)]
        run.async_save(1, state, exclude=[*frozen, "rng.*", "own"])
        run.save(2, state, include="stage*", exclude=everyones)
        with pytest.raises(shardkeep.InvalidArgumentError, match=r"exclude='stage2\.\*'"):
            run.save(3, state, exclude=everyones + ["stage2.*"] * rank)
        run.save(3, state, include=["stage0.w"] if rank == 0 else [])
        assert names_in(run.path(3)) == {"stage0.w"}
    return names_in(run.path(1)), names_in(run.path(2))


def test_a_pattern_needs_a_match_on_one_rank_only():
    assert on_ranks(2, save_stages) == [({"stage0.w", "stage1.w"},) * 2] * 2
