"""Asks for the tensors inside a tensor subclass. `_subclasses` describes how they are stored."""

import sys
from typing import Any

from shardkeep import _core
from shardkeep._base._errors import Error, InvalidArgumentError, NotFoundError, about
from shardkeep._loading._filling import Finish, after
from shardkeep._loading._request import Request
from shardkeep._loading._stored import Names
from shardkeep._state import _arrays
from shardkeep._state._names import ROOT_NAME, Name, child
from shardkeep._state._nesting import Scope


def is_stored_composite(below: list[str]) -> bool:
    """Returns whether the names `below` one are a tensor subclass's, whole or shard by shard."""
    record = _arrays.subclasses().RECORD
    return record in below or any(
        rest.partition(".")[2] == record for rest in below if rest.startswith("shard_")
    )


def ask_composite(request: Request, name: Name, tensor: Any, scope: Scope, names: Names) -> Finish:
    """Asks for the tensors inside `tensor`, which are filled in place."""
    subclasses = _arrays.subclasses()
    try:
        if not _is_selected(request.options, name, names):
            return lambda: tensor
        if name is not None and names.find(name):
            raise InvalidArgumentError(
                "it is stored as an ordinary tensor, but is of a subclass here. Load it before you "
                "quantize or convert it."
            )
        shard = _own_shard(names, name, tensor)
        parts = subclasses.shard(tensor) if shard else subclasses.joined(tensor)
        if parts is None and names.below(name):
            raise subclasses.other_cut()
        place, parts = shard or name, parts or subclasses.shard(tensor)
        if entry := names.find(child(place, subclasses.RECORD)):
            subclasses.check_record(request.stored.read(entry), parts[subclasses.RECORD])
    except Error as error:
        raise about(name or ROOT_NAME, error) from None
    return after(tensor, *(request.ask(child(place, k), part, scope) for k, part in parts.items()))


def ask_new_composite(request: Request, name: str, parameter: Any, scope: Scope) -> Finish | None:
    """Asks for the state of `parameter` in a new tensor, or returns None if it is excluded."""
    names = request.stored.common
    try:
        if not _is_selected(request.options, name, names):
            return None
        tensor = _rebuilt(request, name, parameter)
    except Error as error:
        raise about(name, error) from None
    return ask_composite(request, name, tensor, scope, names)


def forget_derived_values(request: Request) -> None:
    """After a load, drops what tensor subclasses had derived from their old values."""
    if "torchao.float8" in sys.modules:
        for module in request.parameters.modules():
            _arrays.subclasses().forget_precomputed_scales(module)


def _rebuilt(request: Request, name: str, parameter: Any) -> Any:
    """Returns a new tensor of the subclass that is stored as `name`, sharded as `parameter` is."""
    names, subclasses = request.stored.common, _arrays.subclasses()
    shard = _own_shard(names, name, parameter)

    def stored(key: str) -> Any:
        inner = child(shard or name, key)
        if (entry := names.find(inner)) and entry.tensor:
            return _arrays.torch_side().dtype_of(entry.tensor.dtype), entry.tensor.shape
        return _rebuilt(request, inner, _arrays.torch_side().local_of(parameter))

    entry = names.find(child(shard or name, subclasses.RECORD))
    if entry is None:
        raise NotFoundError(
            f"{name!r} is not stored. Load a checkpoint that has all of the tensor."
        )
    return subclasses.rebuilt(request.stored.read(entry), parameter, stored, shard is not None)


def _own_shard(names: Names, name: Name, tensor: Any) -> str | None:
    """Returns the name of this rank's shard, or None if the shards are not stored apart."""
    subclasses = _arrays.subclasses()
    if names.find(child(name, subclasses.RECORD)) or not is_stored_composite(names.below(name)):
        return None
    shard = child(name, subclasses.shard_key(tensor))
    if not names.below(shard):
        raise subclasses.other_cut()
    return shard


def _is_selected(options: _core.LoadOptions, name: Name, names: Names) -> bool:
    """Returns whether the patterns take the subclass `name`.

    It raises if they take only some of its parts, which mean nothing apart.
    """
    below = names.below(name) or [_arrays.subclasses().RECORD]
    verdicts = {options.selects(child(name, rest)) for rest in below}
    if name is not None and names.find(name):
        return options.selects(name)
    if name is not None and _core.matches_any(options.exclude, name):
        verdicts.add(False)
    elif name is not None and options.selects(name):
        verdicts.add(not _core.matches_any(options.exclude, child(name, below[0])))
    if len(verdicts) > 1:
        raise InvalidArgumentError(
            "it is a tensor subclass, whose parts are stored below its name, and the patterns do "
            f"not treat them all as they treat it. Add {child(name, '*')!r} to the patterns."
        )
    return verdicts.pop()
