"""The states of the random generators of Python, NumPy and torch, both single and global."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardkeep._base._errors import InvalidArgumentError

_PYTHON, _TORCH = "random.Random", "torch._C.Generator"
_NUMPY, _LEGACY, _BITS = (f"numpy.random.{n}" for n in ("Generator", "RandomState", "BitGenerator"))
_ALGORITHMS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")

TAGS = (_PYTHON, _TORCH, _NUMPY, _LEGACY, _BITS)


def tag_of(value: object) -> str | None:
    """Returns the tag under which a generator is stored, or None for any other value."""
    if isinstance(value, random.Random):
        return None if isinstance(value, random.SystemRandom) else _PYTHON
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return _NUMPY if isinstance(value, np.random.Generator) else _LEGACY
    if isinstance(value, np.random.BitGenerator):
        return _BITS
    torch = sys.modules.get("torch")
    return _TORCH if torch is not None and isinstance(value, torch.Generator) else None


def content_of(generator: Any) -> dict[str, Any]:
    """Returns a generator's state. Python's and torch's have the form that pickle gives them."""
    tag = tag_of(generator)
    if tag == _PYTHON:
        return {"call": (), "state": generator.getstate()}
    if tag == _TORCH:
        offset = None if generator.device.type == "cpu" else generator.get_offset()
        state = generator.initial_seed(), offset, generator.get_state()
        return {"call": (generator.device,), "state": state}
    if tag == _LEGACY:
        return {"state": generator.get_state(legacy=False)}
    bits = getattr(generator, "bit_generator", generator)
    # The seed sequence decides which generators spawn() makes.
    seeds = getattr(getattr(bits, "seed_seq", None), "state", None)
    return {"state": bits.state, "seeds": seeds}


def make(tag: str, content: Any) -> Any:
    """Returns a new generator with the state that `content_of` gave."""
    generator: Any
    if tag == _PYTHON:
        generator = random.Random()
    elif tag == _TORCH:
        import torch

        generator = torch.Generator(*content["call"])
    else:
        algorithm = _ALGORITHMS[_ALGORITHMS.index(content["state"]["bit_generator"])]
        seeds = content.get("seeds")
        generator = getattr(np.random, algorithm)(seeds and np.random.SeedSequence(**seeds))
        if tag != _BITS:
            generator = (np.random.Generator if tag == _NUMPY else np.random.RandomState)(generator)
    _set(generator, content)
    return generator


def restore(generator: Any, stored: Any) -> None:
    """Gives `generator` the state of the generator `stored`."""
    if _kind(generator) != _kind(stored):
        raise InvalidArgumentError(
            f"a {_kind(generator)} cannot take the state of a stored {_kind(stored)}. Make the "
            "generator as it was saved, or put None in its place to get what is stored."
        )
    _set(generator, content_of(stored))


def _kind(value: Any) -> str:
    """Describes a generator so that two with equal descriptions can take each other's state."""
    if (tag := tag_of(value)) is None:
        return type(value).__name__
    if tag == _TORCH:
        return f"torch.Generator on {value.device.type}"
    return tag if tag == _PYTHON else f"{tag} of {content_of(value)['state']['bit_generator']}"


def _set(generator: Any, content: Any) -> None:
    """Gives `generator` the state in `content`, which `content_of` has returned."""
    tag, state = tag_of(generator), content["state"]
    if tag == _PYTHON:
        generator.setstate(state)
    elif tag == _TORCH:
        generator.set_state(state[2])
    elif tag == _LEGACY:
        generator.set_state(state)
    else:
        bits = getattr(generator, "bit_generator", generator)
        bits.state = state
        if content.get("seeds") and isinstance(bits.__getstate__(), tuple):
            bits.__setstate__((state, np.random.SeedSequence(**content["seeds"])))


class Rng:
    """This rank's global random generators: Python's, NumPy's and torch's.

    Put one in the state, as in `{"model": model, "rng": shardkeep.Rng()}`. CUDA's generators are
    saved too if CUDA is initialised. Each rank gets its own generators back, so a load needs the
    same number of ranks, or else `exclude="rng.*"`.
    """

    def state_dict(self) -> dict[str, Any]:
        """Returns the present states of the global generators."""
        torch = sys.modules.get("torch")
        cuda = None
        if torch is not None and torch.cuda.is_initialized():
            cuda = torch.cuda.current_device(), torch.cuda.get_rng_state_all()
        return {
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),
            "torch": None if torch is None else torch.get_rng_state(),
            "cuda": cuda,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Sets the generators that `state` has a value for, and leaves the others."""
        if state.get("python") is not None:
            random.setstate(state["python"])
        if state.get("numpy") is not None:
            np.random.set_state(state["numpy"])
        if state.get("torch") is not None:
            import torch

            torch.set_rng_state(state["torch"])
        if state.get("cuda") is not None:
            _set_cuda(*state["cuda"])


def _set_cuda(current: int, states: list[Any]) -> None:
    """Sets the generators of the CUDA devices. `current` is the device that the saving rank
    used.
    """
    import torch

    if torch.cuda.is_available():
        torch.cuda.set_rng_state_all(states[: torch.cuda.device_count()])
        # A rank may have been given another device than it had.
        torch.cuda.set_rng_state(states[current], torch.cuda.current_device())


@contextlib.contextmanager
def globals_kept() -> Iterator[None]:
    """Undoes what the enclosed code draws from the global generators, except CUDA's."""
    before = Rng().state_dict() | {"cuda": None}
    try:
        yield
    finally:
        Rng().load_state_dict(before)
