"""Puts loaded values into the caller's own containers."""

import contextlib
import copy
import dataclasses
import itertools
import re
from collections import deque
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from typing import Any, TypeAlias

import numpy as np

from shardkeep import _generators
from shardkeep._base._errors import InvalidArgumentError
from shardkeep._markers import Opaque
from shardkeep._state import _arrays, _copies, _dataclasses, _nesting
from shardkeep._state._layout import Local

# A function that runs after the engine's load. It returns the value that takes the place of the one
# in the state.
Finish: TypeAlias = Callable[[], Any]

MUTABLE = (dict, list, set, deque)
_INTEGER = re.compile(r"-?[0-9]+")


def after(value: Any, *steps: Callable[[], Any]) -> Finish:
    """Returns a `Finish` that runs `steps`, and then returns `value`."""

    def finish() -> Any:
        for step in steps:
            step()
        return value

    return finish


def updated(container: Any, items: dict[Any, Any]) -> Any:
    """Returns `container` with `items` set. It is changed in place if it is mutable."""
    old = dict(_nesting.entries(container))
    changed = {key: item for key, item in items.items() if key not in old or item is not old[key]}
    if isinstance(container, MutableMapping | list):
        for key, item in changed.items():
            container[key] = item
        return container
    if not changed:
        return container
    if isinstance(container, Mapping):
        return items
    return getattr(type(container), "_make", tuple)(items.values())


def with_keys_like(old: dict[Any, Any], new: dict[Any, Any]) -> dict[Any, Any]:
    """Returns `new` with integer keys if `old` has those. DCP turns them into strings."""
    if set(map(type, old)) == {int} and all(_INTEGER.fullmatch(str(key)) for key in new):
        return {int(key): item for key, item in new.items()}
    return new


def has_only_empty_dicts(value: Any) -> bool:
    """Returns whether `value` is only empty dicts, nested in dicts or lists. DCP drops these."""
    if isinstance(value, list):
        return bool(value) and all(map(has_only_empty_dicts, value))
    return isinstance(value, dict) and all(map(has_only_empty_dicts, value.values()))


def with_empty_dicts(old: Any, new: Any) -> Any:
    """Returns `new`, which DCP has stored, with the empty dicts that `old` has at any depth."""
    if not (isinstance(old, dict | list) and isinstance(new, dict | list)):
        return new
    own = dict(_nesting.entries(old))
    stored = with_keys_like(own, new) if isinstance(new, dict) else dict(enumerate(new))
    items = {key: with_empty_dicts(own.get(key), item) for key, item in stored.items()}
    if isinstance(new, list):
        return list(items.values())
    if empty := {
        key: item for key, item in own.items() if key not in items and has_only_empty_dicts(item)
    }:
        items = {key: None for key in own if key in items or key in empty} | items | empty
    return items


class Filler:
    """Puts the stored values of one load into the caller's containers, at any depth.

    A container or an array that occurs in two places may be stored with two values. So only its
    first place fills it.
    """

    def __init__(self) -> None:
        self._containers: dict[int, Any] = {}
        self._filled: set[int] = set()
        self._arrays: dict[Hashable, tuple[str, str]] = {}

    def claim(self, container: Any) -> bool:
        """Notes that `container` is being filled, and returns False if an earlier place has it."""
        is_first = id(container) not in self._containers
        self._containers[id(container)] = container
        return is_first

    def replaced(self, old: Any, new: Any) -> Any:
        """Returns the loaded value `new`, put into the containers of `old` where those match.

        So a Counter stays a Counter, and other references to a container see the loaded values.
        """
        if old is new:
            return old
        if isinstance(old, MUTABLE):
            self._filled.add(id(old))
            self.claim(old)
            return self._refilled(old, new)
        if hasattr(old, "_make") and (items := _stored_items(old, new)) is not None:
            return old._make(map(self._inner, old, items))
        if type(old) is tuple and type(new) is tuple and len(old) == len(new):
            return tuple(map(self._inner, old, new))
        if isinstance(old, np.number | np.bool_) and type(new) is type(old.item()):
            return _as_scalar(type(old), new)
        if _generators.tag_of(old):
            _generators.restore(old, new)
            return old
        if _dataclasses.is_instance(old) and (stored := _stored_attributes(old, new)) is not None:
            own = _dataclasses.attributes(old)
            if lacking := [f.name for f in dataclasses.fields(old) if f.name not in stored]:
                raise InvalidArgumentError(
                    f"the stored {type(old).__name__} has no field {lacking[0]!r}. Put None in its "
                    "place to get the fields that are stored."
                )
            parts = {key: self._inner(own.get(key), item) for key, item in stored.items()}
            return _dataclasses.with_attributes(old, parts)
        return old if _is_reference_to(new, old) else new

    def _refilled(self, old: Any, new: Any) -> Any:
        """Gives the container `old` the items of `new`, or returns `new` if their kinds differ."""
        if isinstance(old, dict) and isinstance(new, dict):
            new = with_keys_like(old, new)
            parts = {key: self._inner(old.get(key), item) for key, item in new.items()}
            old.clear()
            return updated(old, parts)
        if isinstance(old, list) and isinstance(new, list):
            old[:] = list(map(self._inner, itertools.chain(old, itertools.repeat(None)), new))
        elif isinstance(old, set) and isinstance(new, set):
            old.clear()
            old.update(new)
        elif isinstance(old, deque) and isinstance(new, deque) and old.maxlen == new.maxlen:
            old.clear()
            old.extend(new)
        else:
            return new
        return old

    def _inner(self, old: Any, new: Any) -> Any:
        """Does what `replaced` does, but leaves alone a container that an earlier place has
        claimed.
        """
        is_record = _dataclasses.is_instance(old)
        if not (is_record or isinstance(old, MUTABLE)):
            return self.replaced(old, new)
        if self.claim(old):
            return self.replaced(old, new)
        loaded = self.replaced(copy.copy(old), new)
        return old if id(old) in self._filled and is_same(old, loaded) else loaded

    def adopted(self, where: str, value: Any, stored: Any) -> Finish:
        """Checks that the object `stored` fits `value`, and returns what copies it into its
        tensors.
        """
        if not _nesting.loads_in_place(value):
            return lambda: self._inner(value, stored)
        if _dataclasses.is_instance(value) and (fields := _stored_attributes(value, stored)):
            inner = self.adopted(where, _dataclasses.attributes(value), fields)
            return lambda: _dataclasses.with_attributes(value, inner())
        if hasattr(value, "_make"):
            stored = _stored_items(value, stored) or stored
        if _nesting.is_container(value) and _nesting.is_container(stored):
            own, theirs = dict(_nesting.entries(value)), dict(_nesting.entries(stored))
            if own.keys() == theirs.keys():
                parts = {
                    key: self.adopted(f"{where}[{key!r}]", own[key], theirs[key]) for key in own
                }
                order = list(map(str, theirs))

                def finish() -> Any:
                    filled = updated(value, {key: part() for key, part in parts.items()})
                    return reordered(filled, order) if isinstance(filled, dict) else filled

                return finish
        elif _arrays.is_array(value) and (
            _arrays.is_array(stored) or isinstance(stored, int | float)
        ):
            local = _arrays.locate(where, value)
            array = stored if _arrays.is_array(stored) else np.array(stored)
            same_dtype = _arrays.dtype_name(array) == _arrays.dtype_name(local.array)
            if local.shape == tuple(array.shape) and (
                same_dtype or (array is not stored and _can_hold(local.array, stored))
            ):
                self._claim_array(where, _arrays.identity(value, local), array)
                return after(value, lambda: _copy_parts(array, local))
        raise InvalidArgumentError(
            f"{where} is stored with other keys, another shape or another dtype than it is "
            "requested with. Put None in its place to get it as it is."
        )

    def _claim_array(self, where: str, identity: Hashable, stored: Any) -> None:
        """Raises if another name with the same memory is stored with other values than `stored`."""
        checksum = _copies.checksum(stored)
        first, known = self._arrays.setdefault(identity, (where, checksum))
        if known != checksum:
            raise InvalidArgumentError(
                f"{where} shares its memory with {first}, but they are stored with different "
                "values. Give each an array of its own."
            )


def _is_reference_to(stored: Any, value: Any) -> bool:
    """Returns whether `stored` is the name under which a pickle refers to a function or class."""
    if not isinstance(stored, Opaque) or not callable(value):
        return False
    name = f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', '')}"
    return stored == Opaque("global", name)


def _as_scalar(kind: Any, number: Any) -> Any:
    """Returns `number` as NumPy's `kind`, whose arithmetic differs, unless that rounds it."""
    with contextlib.suppress(OverflowError), np.errstate(all="ignore"):
        if repr((scalar := kind(number)).item()) == repr(number):
            return scalar
    return number


def _stored_items(old: Any, new: Any) -> tuple[Any, ...] | None:
    """Returns the items in `new`, if it represents a named tuple such as `old`."""
    if isinstance(new, Opaque) and new.type.rpartition(".")[2] == type(old).__name__:
        new = new.data.get("new", new.data.get("call")) if isinstance(new.data, dict) else None
    return new if isinstance(new, tuple) and len(new) == len(old) else None


def _stored_attributes(old: Any, new: Any) -> dict[str, Any] | None:
    """Returns the attributes in `new`, if it represents an instance of the dataclass of `old`."""
    if type(new) is type(old):
        return _dataclasses.attributes(new)
    if isinstance(new, Opaque) and new.type.rpartition(".")[2] == type(old).__name__:
        new = new.data.get("state") if isinstance(new.data, dict) else None
    return new if isinstance(new, dict) else None


def reordered(container: Any, order: list[str]) -> Any:
    """Puts the keys of a dict that are in `order` into that order. Others keep their places."""
    keys = list(container)
    if keys == order:
        return container
    places = {key: place for place, key in enumerate(order)}
    known = iter(sorted((k for k in keys if str(k) in places), key=lambda k: places[str(k)]))
    wanted = [next(known) if str(key) in places else key for key in keys]
    if wanted != keys:
        for key in wanted:
            container[key] = container.pop(key)
    return container


def unshared(state: Any, *, scalars: bool = True) -> Any:
    """Returns `state` with its containers copied, and with `scalars` also its scalar tensors.

    A fresh object may have one of them in two places, which are stored with different values.
    """
    if isinstance(state, dict | list):
        items = {key: unshared(item, scalars=scalars) for key, item in _nesting.entries(state)}
        return updated(copy.copy(state), items)
    if isinstance(state, set | deque):
        return copy.copy(state)
    is_scalar = scalars and _arrays.is_torch(state) and state.ndim == 0
    return state.detach().clone() if is_scalar else state


def is_same(a: Any, b: Any) -> bool:
    """Returns whether `a` and `b` are one object or equal plain values. In doubt it is False."""
    if a is b or type(a) is not type(b):
        return a is b
    if not _nesting.is_container(a):
        return isinstance(a, int | float | str | bytes) and a == b
    if isinstance(a, Mapping):
        return is_same(list(a.items()), list(b.items()))
    return len(a) == len(b) and all(map(is_same, a, b))


def _can_hold(array: Any, number: float) -> bool:
    """Returns whether the dtype of `array` can hold `number`. A floating-point one always can."""
    dtype = _arrays.dtype_name(array)
    if dtype == "BOOL":
        return number in (0, 1)
    if dtype[0] not in "IU":
        return True
    limits = np.iinfo(f"{dtype[0].lower()}{array.itemsize}")
    return limits.min <= number <= limits.max and number == int(number)


def _copy_parts(whole: Any, local: Local) -> None:
    """Copies this rank's parts of the tensor `whole` into `local`."""
    for part in local.parts:
        _arrays.assign(local.array, part.local_slices(), whole[part.global_slices()])
