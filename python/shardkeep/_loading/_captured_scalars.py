"""Keeps an optimizer's scalars on a GPU at their addresses through load_state_dict.

That method gives the optimizer new tensors for its step counts and for settings such as the
learning rate. A CUDA graph that has captured the optimizer's step would go on with the old ones.
"""

from collections.abc import Iterator
from typing import Any

from shardkeep._state import _arrays
from shardkeep._state._optimizers import parameters_of


class CapturedScalars:
    """The scalar tensors that an optimizer has on GPUs before a load."""

    def __init__(self, optimizer: Any) -> None:
        # A setting may be the caller's own tensor, which changes only if a graph can depend on it.
        self._old = [
            {key: value for key, value in each.items() if _is_scalar_on_gpu(value)}
            if "params" not in each or each.get("capturable")
            else {}
            for each in _dicts_of(optimizer)
        ]

    def put_back(self, optimizer: Any, taken: set[int]) -> None:
        """Gives the old scalars the loaded values, and puts them in the place of the new ones.

        Two places in one optimizer share a tensor afterwards only if the loaded ones do. `taken`
        has the ids of the old scalars that the load has put back for other optimizers, and gains
        this one's. Such a scalar stays shared if it has the value that was loaded here.
        """
        kept: dict[int, tuple[Any, Any]] = {}  # The id of a new scalar gives it and the old one.
        own: set[int] = set()
        for old_values, values in zip(self._old, _dicts_of(optimizer), strict=False):
            for key, old in old_values.items():
                new = values.get(key)
                is_free = id(new) not in kept and id(old) not in own and _are_alike(new, old)
                if is_free and (id(old) not in taken or old.equal(new)):
                    _arrays.assign(old, (...,), new)
                    kept[id(new)] = new, old
                    own.add(id(old))
                if id(new) in kept:
                    values[key] = kept[id(new)][1]
        taken |= own


def _dicts_of(optimizer: Any) -> Iterator[dict[Any, Any]]:
    """Yields the optimizer's parameter groups, and then the state of each parameter."""
    yield from optimizer.param_groups
    for parameter in parameters_of(optimizer):
        state = optimizer.state.get(parameter)
        yield state if isinstance(state, dict) else {}


def _is_scalar_on_gpu(value: Any) -> bool:
    return getattr(value, "is_cuda", False) and _arrays.is_torch(value) and value.numel() == 1


def _are_alike(new: Any, old: Any) -> bool:
    if type(new) is not type(old):
        return False
    return (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device)
