"""Stores a torch optimizer's state under its parameters' names, so that their order is free.

The names are those of torch.distributed.checkpoint.state_dict.get_state_dict.
"""

import itertools
import sys
from collections.abc import Set
from typing import Any

from shardkeep._state import _arrays, _sharded_optimizers
from shardkeep._state._names import ROOT_NAME, Name, child
from shardkeep._state._parameter_names import UNNAMED, ParameterNames, given_names, names_in_state

# These keys of a parameter group list its parameters. All others are settings.
LISTS = ("params", "param_names")
# This key lists the fields of the state that are ordinary tensors although their parameter is a
# DTensor.
PLAIN_FIELDS_KEY = "__plain_fields__"
# Under PerRank, this key lists the names of the parameters, beside "state" and "param_groups".
NAMES_KEY = "parameter_names"


class ParameterList(list[str]):
    """A list of names, as in a parameter group, that is merged with the other ranks' lists."""


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_torchs_own(optimizer: Any) -> bool:
    """Returns whether `optimizer` is, or derives from, one of the algorithms in torch.optim."""
    kind = type(_sharded_optimizers.local_optimizer(optimizer) or optimizer)
    packages = (base.__module__ for base in kind.__mro__)
    return any(
        package.startswith("torch.optim.") and package != "torch.optim.optimizer"
        for package in packages
    )


def own_state_dict(optimizer: Any) -> Any:
    """Returns the optimizer's state_dict(). A ZeRO optimizer gives only this rank's part."""
    if (local := _sharded_optimizers.local_optimizer(optimizer)) is None:
        return optimizer.state_dict()
    numbered = enumerate(parameters_of(optimizer))
    state = {number: local.state[each] for number, each in numbered if each in local.state}
    return sys.modules["torch"].optim.Optimizer.state_dict(optimizer) | {"state": state}


def numbers_in(packed: Any, optimizer: Any) -> list[int] | None:
    """Returns each parameter's key in a state_dict(), or None if that has a form of its own."""
    if not isinstance(packed, dict) or not {"state", "param_groups"} <= packed.keys():
        return None
    numbers = [number for group in packed["param_groups"] for number in group.get("params", ())]
    is_usual = len(numbers) == len(parameters_of(optimizer)) and set(map(type, numbers)) <= {int}
    return numbers if is_usual else None


def named_state(name: Name, optimizer: Any, names: ParameterNames, members: Set[int]) -> Any:
    """Returns what this rank saves of `optimizer`. `members` are the ranks that take part."""
    if _sharded_optimizers.lacks_ranks(optimizer, members):
        packed = _sharded_optimizers.consolidated_state(name or ROOT_NAME, optimizer)
    else:
        packed = own_state_dict(optimizer)
    numbers = numbers_in(packed, optimizer)
    if not numbers:
        return packed
    parameters = parameters_of(optimizer)
    _sharded_optimizers.refuse_flat_shards(name or ROOT_NAME, parameters, names)
    places, given = list(map(names.place_of, parameters)), given_names(optimizer)
    name_of = dict(zip(numbers, names_in_state(places, given), strict=True))
    if plain := _plain_fields(packed["state"], dict(zip(numbers, parameters, strict=True))):
        packed = packed | {PLAIN_FIELDS_KEY: ParameterList(plain)}
    if any(place and place.is_in_module for place in places):
        packed = _by_name(packed, name_of)
    elif any(places) and not any(given):
        packed = _with_param_names(packed, name_of)
    block = optimizer.block_size if hasattr(optimizer, "_subclass_zeros") else None
    if not block and _has_only_ordinary_tensors(packed["state"]):
        return packed
    return packed | {"state": _without_subclasses(child(name, "state"), packed["state"], block)}


def names_of(optimizer: Any, parameters: ParameterNames) -> list[str | None]:
    """Returns the name of each of the optimizer's parameters, or None where it has none."""
    places = list(map(parameters.place_of, parameters_of(optimizer)))
    return names_in_state(places, given_names(optimizer))


def state_with_names(optimizer: Any, parameters: ParameterNames) -> Any:
    """Returns the optimizer's state_dict(), with the names that the state gives its parameters."""
    packed = optimizer.state_dict()
    if not numbers_in(packed, optimizer):
        return packed
    names = names_of(optimizer, parameters)
    return packed | {NAMES_KEY: names} if names != given_names(optimizer) else packed


def bookkeeping_names(name: Name, packed: Any) -> list[str]:
    """Returns the names in `packed` that a load of any other part of it needs."""
    groups = packed.get("param_groups", ()) if isinstance(packed, dict) else ()
    lists = (f"param_groups.{number}.{key}" for number in range(len(groups)) for key in LISTS)
    return [child(name, key) for key in (PLAIN_FIELDS_KEY, *lists)]


def stateless_names(name: Name, optimizer: Any, packed: Any) -> list[str]:
    """Returns the name that each parameter's state would have, if `packed` has none for it."""
    is_sharded = _sharded_optimizers.local_optimizer(optimizer) is not None
    if is_sharded or not isinstance(packed, dict) or not isinstance(packed.get("state"), dict):
        return []
    keys = (key for group in packed.get("param_groups", ()) for key in group.get("params", ()))
    return [f"{child(name, 'state')}.{key}" for key in keys if is_empty(packed["state"].get(key))]


def _plain_fields(state: dict[Any, Any], parameters: dict[int, Any]) -> list[str]:
    """Returns the fields of `state` that are ordinary tensors for a DTensor parameter.

    A load would otherwise make a DTensor for each of them.
    """
    if (distributed := sys.modules.get("torch.distributed.tensor")) is None:
        return []
    plain: set[str] = set()

    def visit(container: Any) -> None:
        for field, value in container.items() if type(container) is dict else enumerate(container):
            if type(value) is tensor:
                if field != "step" and value.ndim:
                    plain.add(str(field))
            elif type(value) in (dict, list, tuple):
                visit(value)

    tensor = sys.modules["torch"].Tensor
    for number, parameter in parameters.items():
        if isinstance(parameter, distributed.DTensor) and type(state.get(number)) is dict:
            visit(state[number])
    return sorted(plain)


def is_empty(state: Any) -> bool:
    """Returns whether one parameter's `state` is absent, as it is before the first step."""
    return state is None or (isinstance(state, dict) and not state)


def _filled(name_of: dict[int, str | None]) -> dict[int, str]:
    """Returns `name_of` with a made-up name for each parameter that has none."""
    count = itertools.count()
    return {number: name or f"{UNNAMED}{next(count)}" for number, name in name_of.items()}


def _by_name(packed: dict[str, Any], name_of: dict[int, str | None]) -> dict[str, Any]:
    """Returns the state_dict `packed` with names in place of the parameters' numbers."""
    keys, groups = _filled(name_of), []
    for group in packed["param_groups"]:
        listed = ParameterList(keys[number] for number in group["params"])
        groups.append(group | {key: listed for key in LISTS if key in group})
    state = {keys.get(key, key): value for key, value in packed["state"].items()}
    return packed | {"state": state, "param_groups": groups}


def _with_param_names(packed: dict[str, Any], name_of: dict[int, str | None]) -> dict[str, Any]:
    """Adds `param_names` to each group and keeps the numbers, for parameters in no module."""
    keys = _filled(name_of)
    groups = [
        group | {"param_names": [keys[number] for number in group["params"]]}
        for group in packed["param_groups"]
    ]
    return packed | {"param_groups": groups}


def _has_only_ordinary_tensors(state: Any) -> bool:
    """Returns whether `state` is a dict of dicts of ordinary tensors, or DTensors of such."""
    if type(state) is not dict or not {dict}.issuperset(map(type, state.values())):
        return False
    fields = itertools.chain.from_iterable(map(dict.items, state.values()))
    return not _arrays.torch_side().unusual_keys(fields)


def _without_subclasses(name: str, state: Any, block: int | None) -> Any:
    """Returns `state` with tensor subclasses in a form from which a load can make them.

    `block` is the size of the blocks that a torchao optimizer quantizes.
    """
    if type(state) is dict:
        return {
            key: _without_subclasses(child(name, key), item, block)
            if isinstance(item, dict | list) or hasattr(type(item), "__tensor_flatten__")
            else item
            for key, item in state.items()
        }
    if type(state) is list:
        return [_without_subclasses(child(name, at), item, block) for at, item in enumerate(state)]
    if _arrays.is_composite(state) or (
        block and _arrays.is_torch(state) and _arrays.subclasses().is_partly_quantized(state, block)
    ):
        return _arrays.subclasses().stored_form(name, state, is_optimizer_state=True)
    return state
