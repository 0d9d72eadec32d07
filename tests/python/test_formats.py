"""Tests loads of checkpoints that other tools wrote."""

import argparse
import hashlib
import json
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

import harness
import shardkeep
from checkpoints import expected_hashes
from jobs import on_ranks
from states import bits, exact


def leaves(value, name=None):
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, str(key) if name is None else f"{name}.{key}")
    elif torch.is_tensor(value) or isinstance(value, np.ndarray):
        yield name, value


@pytest.mark.parametrize("case", harness.ALL_CASES)
def test_every_fixture_loads_whole_and_in_place(case):
    path = harness.fixture(case)
    listed = harness.report("inspect", path, "--sha256")["tensors"]
    expected = {tensor["name"]: tensor["sha256"] for tensor in listed}
    loaded = dict(leaves(shardkeep.load(path)))

    def hashes(tensors):
        return {name: hashlib.sha256(bits(tensors[name])).hexdigest() for name in tensors}

    assert hashes({name: loaded[name] for name in expected}) == expected
    target = {n: torch.empty_like(loaded[n]) for n in expected if torch.is_tensor(loaded[n])}
    assert shardkeep.load(target, path, strict=False).missing == []
    assert hashes(target) == {name: expected[name] for name in target}


def test_torch_file_loads_as_torch_load_would_give_it():
    state = {
        "model": torch.nn.BatchNorm1d(3).state_dict(),
        "array": np.arange(6.0).reshape(2, 3),
        "rng": np.random.RandomState(0).get_state(),
        "args": argparse.Namespace(dtype=torch.float16, shape=torch.Size([1])),
    }
    torch.save(state, "theirs.pt")
    assert exact(shardkeep.load("theirs.pt")) == exact(state)
    target = {"array": np.zeros((2, 3)), "rng": np.random.RandomState(1).get_state()}
    shardkeep.load(target, "theirs.pt")
    assert exact(target) == exact({key: state[key] for key in target})
    with pytest.raises(shardkeep.InvalidArgumentError, match=r"'array'.*another shape"):
        shardkeep.load({"array": np.zeros((1, 3))}, "theirs.pt")


class Exits:
    def __reduce__(self):
        return sys.exit, (json.dumps("ran"),)


def test_pickled_call_is_inert_and_survives_a_save():
    torch.save({"hook": Exits()}, "theirs.pt")
    loaded = shardkeep.load("theirs.pt")
    assert loaded == {"hook": shardkeep.Opaque("sys.exit", {"call": ('"ran"',)})}
    shardkeep.save(loaded, "saved")
    assert shardkeep.diff("theirs.pt", "saved").equal


def test_real_architecture_loads_from_its_hugging_face_directory():
    transformers = harness.need_module("transformers")
    path = harness.fixture("hf_gpt2")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config.from_pretrained(path))
    shardkeep.load(model, path)
    stored = safetensors.torch.load_file(path / "model.safetensors")
    assert exact({name: model.state_dict()[name] for name in stored}) == exact(stored)
    assert model.lm_head.weight is model.transformer.wte.weight


def load_stage(rank, path, shape):
    name = ["embed", "lm_head"][rank] + ".weight"
    state = {"model": {name: torch.zeros(shape, dtype=torch.float16)}}
    shardkeep.load(state, path, strict=False)
    return hashlib.sha256(state["model"][name].numpy().tobytes()).hexdigest()


def test_head_that_zero_tied_is_stored_once_and_reaches_both_stages():
    case, embedding, head = "deepspeed_zero2", "model.embed.weight", "model.lm_head.weight"
    shardkeep.convert(harness.fixture(case), "native")
    tensors = {each["name"]: each for each in harness.report("inspect", "native")["tensors"]}
    assert tensors[head]["alias_of"] == embedding
    expected = expected_hashes(case)[embedding][-1]
    assert on_ranks(2, load_stage, "native", tensors[head]["shape"]) == [expected, expected]
