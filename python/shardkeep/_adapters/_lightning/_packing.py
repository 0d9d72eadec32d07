"""Turns Lightning's checkpoint, which may hold anything that pickles, into a state and back.

A value that is not plain data is usually stored twice. Its own place has its data, which every
reader gets and which runs no code. Under `PICKLES` is what torch.save makes of it, which only
`unpack` reads, through torch.load and under the caller's `weights_only`. A value that does not
pickle is stored only as data if it is a hyperparameter or the engine takes it as it is, and is
otherwise an error.
"""

import collections
import contextlib
import functools
import io
import operator
import pickle
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from shardkeep import _core
from shardkeep._base._errors import Error
from shardkeep._markers import Opaque, Sharded
from shardkeep._state import _arrays, _dataclasses, _nesting, _values

Keys = tuple[Any, ...]  # The keys that lead from the top of a checkpoint to a value.

MODEL, OPTIMIZERS = "state_dict", "optimizer_states"
PICKLES = "shardkeep_pickles"
RANKS = "shardkeep_ranks"  # This key lists each rank's own generators and positions.
# This key lists the Keys of each OrderedDict, which is stored as a dict.
ORDERED = "shardkeep_ordered"
# This key has what torch.save makes of a tensor on the weights' device.
DEVICE = "shardkeep_device"
# These keys hold whatever a constructor was given, and a Trainer that resumes does not read them.
SETTINGS = (
    "hyper_parameters",
    "hparams_type",
    "datamodule_hyper_parameters",
    "datamodule_hparams_type",
)

_PLAIN = (type(None), bool, int, float, str, bytes, torch.dtype, Sharded)
_NOT_PICKLED = (pickle.PicklingError, AttributeError, TypeError)
_CONTAINERS = (dict, collections.OrderedDict, list, tuple)


def _is_container(value: Any) -> bool:
    return type(value) in _CONTAINERS and _nesting.has_plain_keys(value)


def _names(value: Any, above: Keys = ()) -> Iterator[str]:
    """Yields what the flat names of the leaves would add to the name of `value`."""
    if not _nesting.is_container(value) or not value or id(value) in above:
        yield ""
        return
    for key, item in _nesting.entries(value):
        yield from (f".{key}{rest}" for rest in _names(item, (*above, id(value))))


def _has_colliding_keys(value: Any) -> bool:
    """Returns whether two entries give one name, as 1 and "1" do, or "a.b" and "b" within "a"."""
    if not isinstance(value, Mapping):
        return False
    keys = {str(key) for key in value}
    if len(keys) < len(value):
        return True
    nested = tuple(f"{key}." for key, item in value.items() if _nesting.is_container(item))
    if not any("." in key and key.startswith(nested) for key in keys):
        return False
    names = list(_names(value))
    return len(set(names)) < len(names)


def _kept_whole(value: Any) -> set[int]:
    """Returns the ids of the containers in `value` that hold themselves or have colliding keys."""
    found: set[int] = set()

    def visit(each: Any, above: Keys) -> None:
        if id(each) in above or _has_colliding_keys(each):
            found.add(id(each))
            return
        for _, item in _nesting.entries(each):
            if type(item) in _CONTAINERS:
                visit(item, (*above, id(each)))

    if isinstance(value, dict | list | tuple):
        visit(value, ())
    return found


def mapped(
    value: Any,
    change: Callable[[Keys, Any], Any],
    keys: Keys = (),
    ordered: list[Keys] | None = None,
) -> Any:
    """Returns a copy of the containers in `value`, with `change(keys, leaf)` for each leaf.

    A container that flat names cannot represent is a leaf. `ordered` gets the keys of each
    OrderedDict that a load would give as a dict.
    """
    whole = _kept_whole(value)

    def visit(each: Any, at: Keys) -> Any:
        if not _is_container(each) or id(each) in whole:
            return change(at, each)
        items = {key: visit(item, (*at, key)) for key, item in _nesting.entries(each)}
        if not isinstance(each, dict):
            return type(each)(items.values())
        if versions := _nesting.versions_of(each):
            return _nesting.with_versions(items, versions)
        if ordered is not None and type(each) is collections.OrderedDict:
            ordered.append(at)
        return type(each)(items)

    return visit(value, keys)


def find(
    value: Any, matches: Callable[[Any], bool], keys: Keys = (), above: Keys = ()
) -> Iterator[tuple[Keys, Any]]:
    """Yields the outermost values that match, with the keys that lead to them."""
    if id(value) in above:
        return
    if matches(value):
        yield keys, value
    elif _dataclasses.is_instance(value):
        yield from find(_dataclasses.attributes(value), matches, keys, (*above, id(value)))
    elif isinstance(value, dict | list | tuple):
        above = (*above, id(value))
        for key, item in _nesting.entries(value):
            yield from find(item, matches, (*keys, key), above)


def _get(container: Any, keys: Keys) -> Any:
    return functools.reduce(operator.getitem, keys, container)


def put(container: Any, keys: Keys, value: Any) -> Any:
    """Sets the value that `keys` lead to, and returns `container`, or a copy if it is a tuple."""
    if not keys:
        return value
    items = list(container) if isinstance(container, tuple) else container
    items[keys[0]] = put(items[keys[0]], keys[1:], value) if keys[1:] else value
    return tuple(items) if isinstance(container, tuple) else items


def is_opaque(value: Any) -> bool:
    """Returns whether `value` is an `Opaque`, or an argparse namespace that holds one."""
    if type(value).__module__ == "argparse":
        return any(find(vars(value), is_opaque))
    return isinstance(value, Opaque)


def _is_plain(value: Any, is_weight: bool = False) -> bool:
    """Returns whether a load gives `value` back as it is. Of a weight, only the data counts."""
    if type(value) in _PLAIN or _arrays.is_distributed(value):
        return True
    if isinstance(value, torch.Tensor):
        is_array = is_weight or (type(value) is torch.Tensor and not value.requires_grad)
    else:
        is_array = type(value) is np.ndarray
    if is_array:
        with contextlib.suppress(Error):
            return bool(_arrays.dtype_name(_arrays.locate("", value).array))
    return False


def _needs_pickle(value: Any) -> bool:
    """Returns whether a load would give `value` back as another type."""
    return type(value) is collections.OrderedDict or not (_is_container(value) or _is_plain(value))


def _pickled(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _data_of(value: Any, forms: Collection[Callable[[Any], Any]]) -> Any:
    """Returns the first form of `value` that can be stored, or else only the name of its class."""
    for form in forms:
        # A form runs the value's own code, as in a configuration that lacks a mandatory entry.
        with contextlib.suppress(Exception):
            data = form(value)
            if not _kept_whole(data) and not any(find(data, _has_colliding_keys)):
                _core.State().set_object("", data, False, False)
                return data
    return Opaque(f"{type(value).__module__}.{type(value).__qualname__}", None)


def pack(checkpoint: dict[str, Any], as_they_are: Collection[str] = ()) -> dict[str, Any]:
    """Returns the state to save. The top-level keys in `as_they_are` are left to the engine."""
    pickles: list[tuple[Keys, bytes]] = []
    ordered: list[Keys] = []

    def leaf(keys: Keys, value: Any) -> Any:
        if _is_plain(value, is_weight=keys[0] in (MODEL, OPTIMIZERS)):
            return value
        data = value
        if not _arrays.is_composite(value):
            data = _data_of(value, (lambda same: same, _values.as_data))
        try:
            pickles.append((keys, _pickled(value)))
        except _NOT_PICKLED:
            if data is not value:
                raise
        return data

    def settings(key: str, value: Any) -> Any:
        """Returns the data of a set of hyperparameters.

        They are pickled together, since two of them may share an object.
        """
        if not _kept_whole(value) and not any(find(value, _needs_pickle)):
            return value
        # If they do not pickle, their data still tells load_from_checkpoint what to ask for.
        with contextlib.suppress(*_NOT_PICKLED):
            pickles.append(((key,), _pickled(value)))
        if not isinstance(value, dict) or _has_colliding_keys(value):
            return _data_of(value, [_values.as_data])
        return {name: _data_of(item, [_values.as_data]) for name, item in value.items()}

    state = {
        key: value
        if key in as_they_are
        else settings(key, value)
        if key in SETTINGS
        else mapped(value, leaf, (key,), None if key in (MODEL, OPTIMIZERS) else ordered)
        for key, value in checkpoint.items()
    }
    state = _nesting.with_versions(state, _nesting.versions_of(checkpoint))
    if RANKS in state:
        # A deque is stored as one object, so no export takes a generator's state for a weight.
        state[RANKS] = collections.deque(state[RANKS])
    if pickles:
        state[PICKLES] = dict(enumerate(pickles))
    if ordered:
        state[ORDERED] = ordered
    first = next((tensor for _, tensor in find(state.get(MODEL), _arrays.is_torch)), None)
    if first is not None and not first.is_cpu and not as_they_are:
        state[DEVICE] = _pickled(torch.zeros(1, device=first.device))
    return state


def unpack(
    state: Any, map_location: Any, weights_only: bool | None, *, may_keep_data: bool
) -> dict[str, Any]:
    """Returns the checkpoint that was packed, as far as `state` has its top-level keys.

    With `may_keep_data`, a value that `weights_only` refuses stays data if that is enough to
    resume. Otherwise torch.load's error is raised.
    """
    checkpoint: dict[str, Any] = state
    if not isinstance(state, dict):
        return checkpoint
    if isinstance(checkpoint.get(RANKS), collections.deque):
        checkpoint[RANKS] = list(checkpoint[RANKS])
    for keys, data in checkpoint.pop(PICKLES, {}).values():
        if keys[0] not in checkpoint:
            continue
        try:
            value = torch.load(io.BytesIO(data), map_location or "cpu", weights_only=weights_only)
        except pickle.UnpicklingError:
            if not may_keep_data or not is_enough_to_resume(checkpoint, keys):
                raise
        else:
            put(checkpoint, keys, value)
    for keys in checkpoint.pop(ORDERED, ()):
        if keys[0] in checkpoint:
            put(checkpoint, keys, collections.OrderedDict(_get(checkpoint, keys)))
    probe = checkpoint.pop(DEVICE, None)
    if map_location is not None:
        # torch.load says where each kind of map_location sends a tensor from that device.
        probe = io.BytesIO(probe or _pickled(torch.zeros(1, device="cpu")))
        device = torch.load(probe, map_location, weights_only=True).device
        for keys, tensor in list(find(checkpoint.get(MODEL), _arrays.is_torch)):
            put(checkpoint, (MODEL, *keys), tensor.to(device))
    return checkpoint


def is_enough_to_resume(checkpoint: dict[str, Any], keys: Keys) -> bool:
    """Returns whether the data that `keys` lead to can replace the value that was saved."""
    return keys[0] in SETTINGS or not any(find(_get(checkpoint, keys), is_opaque))
