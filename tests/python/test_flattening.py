"""Python's saves and the C++ reader of torch files give a state the same names."""

import collections

import pytest
import torch

import shardkeep

T = torch.ones(1)
LIMIT = shardkeep._core.most_entries_taken_apart

# Each case has a state, and the names under which both sides must store it.
CASES = {
    "root that is a tensor": (T, ["value"]),
    "root that is a plain list": ([1, 2], ["value"]),
    "root that is a list of tensors": ([T, 1], ["0", "1"]),
    "nested dicts": ({"a": {"b": T, "c": {"d": 1}}}, ["a.b", "a.c.d"]),
    "ordered dict": ({"a": collections.OrderedDict(b=1)}, ["a.b"]),
    "integer keys": ({"a": {0: T, -1: 2}}, ["a.0", "a.-1"]),
    "key with a dot": ({"a.b": {"c": 1}}, ["a.b.c"]),
    "empty containers": ({"a": {}, "b": [], "c": ()}, ["a", "b", "c"]),
    "plain sequences": ({"a": [1, [2]], "b": (1, 2)}, ["a", "b"]),
    "sequences with tensors": ({"a": [1, T], "b": (T, [2])}, ["a.0", "a.1", "b.0", "b.1"]),
    "list of dicts": ({"a": [{"b": 1}, 2]}, ["a.0.b", "a.1"]),
    "list of empty dicts": ({"a": [{}]}, ["a"]),
    "tuple of dicts": ({"a": ({"b": 1},)}, ["a"]),
    "keys that give one name": ({"a": {1: 1, "1": 2}}, ["a"]),
    "keys that are not plain": ({"a": {(1, 2): 1}, "b": {True: 1}, "c": {2**63: 1}}, [*"abc"]),
    "counter": ({"a": collections.Counter(b=1)}, ["a"]),
    "largest dict": ({"a": dict.fromkeys(range(LIMIT))}, [f"a.{n}" for n in range(LIMIT)]),
    "dict that is too large": ({"a": dict.fromkeys(range(LIMIT + 1))}, ["a"]),
    "list that is too large": ({"a": [{"b": n} for n in range(LIMIT + 1)]}, ["a"]),
    "large root": (dict.fromkeys(range(LIMIT + 1)), [str(n) for n in range(LIMIT + 1)]),
    "large list with a tensor": ({"a": [T, *[0] * LIMIT]}, [f"a.{n}" for n in range(LIMIT + 1)]),
}


@pytest.mark.parametrize("save", [shardkeep.save, torch.save], ids=["python", "c++"])
@pytest.mark.parametrize("case", CASES)
def test_state_gets_the_names_in_the_table(case, save):
    state, names = CASES[case]
    save(state, "saved")
    assert sorted(shardkeep.open("saved")) == sorted(names)
