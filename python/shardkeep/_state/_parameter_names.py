"""Finds the names that a state gives to the parameters of its optimizers."""

import functools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from shardkeep._state import _arrays, _dataclasses, _nesting
from shardkeep._state._modules import Modules, is_module
from shardkeep._state._names import Name, child

UNNAMED = "unnamed_parameter_"  # With a number, it is the key of a parameter that has no name.


class Place(NamedTuple):
    """Where a state holds a parameter."""

    holder: Name  # The name of the module or dict that holds the parameter.
    key: str
    is_in_module: bool

    @property
    def path(self) -> str:
        return child(self.holder, self.key)


class ParameterNames:
    """Looks parameters up in the modules and tensors of one state."""

    def __init__(self, state: object, modules: Modules) -> None:
        self._root = state
        self._modules = modules

    def place_of(self, parameter: Any) -> Place | None:
        """Returns where the state has `parameter`: in a module, or else as a tensor."""
        return self._in_modules.get(id(parameter)) or self._as_tensors.get(_memory(parameter))

    def modules(self) -> list[Any]:
        """Returns the modules that the state holds."""
        return [value for _, _, value in _leaves(None, self._root) if is_module(value)]

    @functools.cached_property
    def _in_modules(self) -> dict[int, Place]:
        """The place of each module's parameters, by their id()."""
        held: list[tuple[Name, dict[int, str]]] = []
        for holder, key, value in _leaves(None, self._root):
            if is_module(value):
                # This calls state_dict() first, which makes FSDP2 show the shards that an optimizer
                # has.
                keys = self._modules.state_of(value).parameter_names()
                held.append((None if key is None else child(holder, key), keys))
        # The largest module names a parameter that several hold, whatever the order of the state.
        held.sort(key=lambda each: (len(each[1]), str(each[0])))
        return {at: Place(name, key, True) for name, keys in held for at, key in keys.items()}

    @functools.cached_property
    def _as_tensors(self) -> dict[Hashable, Place]:
        """The place of each bare tensor, by its memory, since a state_dict() detaches
        parameters.
        """
        places: dict[Hashable, Place] = {}
        for holder, key, value in _leaves(None, self._root):
            if key is not None and _arrays.is_torch(value):
                # A place in a list would pass for a parameter's number.
                place = Place(holder, key, False)
                if not isinstance(key, str):
                    place = Place(None, child(holder or "tensor", key), False)
                first = places.setdefault(memory := _memory(value), place)
                if first is not place and place.path < first.path:
                    places[memory] = place
        return places


def _leaves(name: Name, value: Any) -> Iterator[tuple[Name, Any, Any]]:
    """Yields the holder's name, the key and the value of all that is in nested containers."""
    if _is_record(value):
        value = _dataclasses.attributes(value)
    if not _nesting.is_container(value):
        yield None, None, value
    elif _nesting.loads_in_place(value):
        for key, item in _nesting.entries(value):
            if _nesting.is_container(item) or _is_record(item):
                yield from _leaves(child(name, key), item)
            else:
                yield name, key, item


def _is_record(value: object) -> bool:
    """Returns whether `value` is of a dataclass that is stored as its attributes."""
    return _dataclasses.is_instance(value) and not (
        _nesting.is_stateful(value) or _arrays.is_array(value)
    )


def _memory(tensor: Any) -> Hashable:
    """Returns a key that is equal for a tensor and its detached views of the same layout."""
    local = _arrays.torch_side().local_of(tensor)
    try:
        return local.untyped_storage()._cdata, local.storage_offset(), local.shape, local.stride()
    except (RuntimeError, ValueError):  # A sparse or lazy tensor has no storage.
        return id(tensor)


def given_names(optimizer: Any) -> list[str | None]:
    """Returns the names that an optimizer has if it was made from named_parameters()."""
    names: list[str | None] = []
    for group in optimizer.param_groups:
        count, given = len(group["params"]), group.get("param_names", ())
        names += given if len(given) == count else [None] * count
    return names


def names_in_state(places: list[Place | None], given: list[str | None]) -> list[str | None]:
    """Returns a name for each parameter that has one: its key, or its path if keys repeat."""
    distinct = set(places) - {None}
    keys = {place.key for place in distinct if place}
    use_keys = len(keys) == len(distinct)
    names = [place and (place.key if use_keys else place.path) for place in places]
    taken = set(names)
    for number, name in enumerate(given):
        if names[number] is None and name not in taken:
            names[number] = name
            taken.add(name)
    return names
