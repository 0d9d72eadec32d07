"""Sets the global generators of a job that resumes, on the ranks that saved them or on others."""

import hashlib
import os
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from shardkeep._base._remedies import NO_KEYWORDS, worded_by
from shardkeep._checkpoint import open as open_checkpoint
from shardkeep._generators import Rng
from shardkeep._load import load
from shardkeep._state._loaders import job_size

_KINDS = ("python", "numpy", "torch", "cuda")
_SEED_BYTES = 8  # The state of torch's generator begins with the seed that it was given.


@worded_by(NO_KEYWORDS)
def restore(path: str, replica: int) -> None:
    """Loads the checkpoint's "rng", or seeds anew if other ranks saved it. It is collective.

    `replica` is the same on ranks that train on the same samples, as under tensor parallelism.
    """
    saved_by = sum(name.startswith("rng.python@") for name in open_checkpoint(path))
    if saved_by == job_size():
        load({"rng": Rng()}, path)
        return
    stored = load(path, include="rng.*", framework="torch")["rng"]
    reseed({kind: [_digest(kind, each) for each in stored[kind]] for kind in _KINDS}, replica)


def reseed(saved: Mapping[str, list[str]], replica: int) -> None:
    """Seeds the generators from digests of the saved ranks' states, so that no draws repeat.

    A program may count on its ranks to draw alike, as when they choose one task for a step. So
    generators stay equal between ranks if they are equal now and were so at the save.
    """
    now = Rng().state_dict()
    seeds = {}
    for kind in _KINDS:
        digests = saved[kind]
        own = replica if len(set(digests)) > 1 else 0
        text = f"{digests[0]} {_digest(kind, now[kind])} {own}"
        seeds[kind] = int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")
    random.seed(seeds["python"])
    np.random.seed(divmod(seeds["numpy"], 2**32))
    # Accelerate's samplers shuffle by torch.initial_seed(), on which the ranks must go on agreeing.
    state = torch.Generator().manual_seed(seeds["torch"]).get_state()
    state[:_SEED_BYTES] = now["torch"][:_SEED_BYTES]
    torch.set_rng_state(state)
    if now["cuda"] is not None:
        torch.cuda.manual_seed(seeds["cuda"])


def reseed_anew(path: str, replica: int) -> None:
    """Seeds the generators for another tool's checkpoint, whose ranks are taken to have
    differed.
    """
    name = os.path.basename(os.path.normpath(path))
    reseed({kind: [name, f"another rank of {name}"] for kind in _KINDS}, replica)


def _digest(kind: str, state: Any) -> str:
    """Returns a hash of the `state` of the generator `kind`."""
    if kind == "cuda" and state is not None:
        state = state[1][state[0]]
    if kind == "numpy":
        state = state["state"]["key"].tolist(), state["state"]["pos"]
    elif isinstance(state, torch.Tensor):
        state = state.tolist()
    return hashlib.sha256(repr(state).encode()).hexdigest()
