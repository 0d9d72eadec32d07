"""Tests state dicts of apex's DistributedFusedAdam. It needs a GPU, so the tests build them."""

import dataclasses
import io

import pytest

from checkpoints import inspected_hashes
from harness import refused, report, shardkeep

pytestmark = pytest.mark.peer

SHARD = 64
SIZES = [40, 100, 10]
# Each fragment of this two-rank job has the parameter, its first and last element, the bucket, and
# the place in the bucket. Buckets are filled in the order of the backward pass, and fragments start
# at multiples of 32.
FRAGMENTS = [(2, 0, 10, 0, 0), (1, 0, 96, 0, 32), (1, 96, 100, 1, 0), (0, 0, 40, 1, 32)]
GROUPS = [{"lr": 0.5, "params": [0]}, {"lr": 0.25, "params": [1, 2]}]
PLACES = [(0, 0), (1, 0), (1, 1)]


class DistributedFusedAdam:
    """A stand-in whose classes are nested as apex's are, which changes how they are pickled."""

    @dataclasses.dataclass
    class ParameterFragment:
        param_group_id: int
        param_id: int
        param_range: tuple
        in_local_shard: bool
        shard_range: tuple | None
        shard_param_range: tuple | None

    class StateBucket:
        def __init__(self):
            self.fragments = []
            self.params_shard = None


@pytest.fixture
def state(torch):
    torch.manual_seed(0)
    keys = ["param", "exp_avg", "exp_avg_sq"]
    return [{key: torch.randn(size) for key in keys} for size in SIZES]


def rank_state(torch, state, rank, step=7):
    buckets = [DistributedFusedAdam.StateBucket() for _ in range(2)]
    attributes = {
        key: key.replace("param", "params", key == "param") + "_shard" for key in state[0]
    }
    for bucket in buckets:
        for key, attribute in attributes.items():
            setattr(bucket, attribute, torch.zeros(SHARD, dtype=state[0][key].dtype))
    for parameter, begin, end, number, place in FRAGMENTS:
        start = place - rank * SHARD
        low, high = max(start, 0), min(start + end - begin, SHARD)
        own = (begin + low - start, begin + high - start)
        local = [(low, high), own] if low < high else [None, None]
        fragment = DistributedFusedAdam.ParameterFragment(
            *PLACES[parameter], (begin, end), low < high, *local
        )
        buckets[number].fragments.append(fragment)
        for key, attribute in attributes.items() if low < high else []:
            getattr(buckets[number], attribute)[low:high] = state[parameter][key][slice(*own)]
    return {"state": {"buckets": buckets, "step": step}, "param_groups": GROUPS}


def save_gathered(torch, ranks, as_bytes=False):
    entries = []
    for rank in ranks:
        buffer = io.BytesIO()
        torch.save(rank, buffer)
        data = buffer.getvalue()
        entries.append(data if as_bytes else torch.frombuffer(bytearray(data), dtype=torch.uint8))
    torch.save({"optimizer": {"gathered_states": entries, "format": 1}}, "gathered.pt")
    return "gathered.pt"


def save_whole(torch, state, **others):
    optimizer = {
        "state": {"step": 7, **dict(enumerate(state))},
        "param_groups": GROUPS,
        "format": 2,
    }
    torch.save({"optimizer": optimizer, **others}, "whole.pt")
    return "whole.pt"


def test_both_forms_give_the_same_state(torch, state):
    gathered = save_gathered(torch, [rank_state(torch, state, rank) for rank in range(2)])
    assert len(inspected_hashes(gathered)) == 9
    shardkeep("diff", gathered, save_whole(torch, state), "--exclude", "optimizer.format")
    shardkeep("verify", gathered)


def test_remainders_are_given_as_stored(torch, state):
    for each in state:
        each["param_remainders"] = each.pop("param").view(torch.int32).to(torch.int16)
    gathered = save_gathered(torch, [rank_state(torch, state, rank) for rank in range(2)])
    assert inspected_hashes(gathered) == inspected_hashes(save_whole(torch, state))
    assert "low half" in shardkeep("inspect", gathered).stderr


def test_missing_repeated_or_stale_rank_is_refused(torch, state):
    first = rank_state(torch, state, 0)
    for ranks in [[first], [first, first]]:
        refused("inspect", save_gathered(torch, ranks), saying=["missing or stands twice"])
    stale = rank_state(torch, state, 1, step=6)
    refused("inspect", save_gathered(torch, [first, stale]), saying=["different steps"])


def test_what_cannot_be_put_together_is_kept_with_a_note(torch, state):
    ranks = [rank_state(torch, state, rank) for rank in range(2)]
    torch.save(ranks[1], "rank.pt")
    assert "one rank's share" in shardkeep("inspect", "rank.pt").stderr
    assert "pickled" in shardkeep("inspect", save_gathered(torch, ranks, as_bytes=True)).stderr


def test_whole_form_converts_to_a_universal_checkpoint(torch, state):
    model = {name: each["param"].bfloat16() for name, each in zip("cab", state, strict=True)}
    whole = save_whole(torch, state, model=model)
    shardkeep("convert", whole, "universal", "--to", "deepspeed-universal")
    master = inspected_hashes("universal")["optimizer.master.c"]
    assert master == inspected_hashes(whole)["optimizer.state.0.param"]
    assert report("inspect", "universal")["objects"]["optimizer.step"] == 7
