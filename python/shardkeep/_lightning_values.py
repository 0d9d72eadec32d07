"""Lightning's checkpoint, which may hold anything that pickles, as a state and back.

A value that is not plain data is stored twice. In its place stands its data, which every reader
gets and which runs nothing. Under `PICKLES` is what torch.save makes of it, which only `unpack`
reads, through torch.load and under the caller's `weights_only`.
"""

import collections
import contextlib
import io
import pickle
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch

from shardkeep import _arrays, _core, _dataclasses, _nesting, _values
from shardkeep._errors import Error
from shardkeep._markers import Opaque, Sharded

Keys = tuple[Any, ...]  # They lead from the top of a checkpoint to a value.

PICKLES = "shardkeep_pickles"
RANKS = "shardkeep_ranks"  # The list of what each rank has of its own.
BUFFERS = "shardkeep_buffers"  # The names of a sharded model's buffers.
DEVICE = "shardkeep_device"  # What torch.save makes of a tensor on the device of the weights.
# They hold whatever a constructor was given, and a Trainer that resumes does not read them.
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


def mapped(value: Any, change: Callable[[Keys, Any], Any], keys: Keys = ()) -> Any:
    """Returns a copy of the containers in `value`, with `change(keys, leaf)` for each leaf."""
    if not _is_container(value):
        return change(keys, value)
    items = {key: mapped(item, change, (*keys, key)) for key, item in _nesting.entries(value)}
    if isinstance(value, dict):
        return _nesting.with_versions(items, _nesting.versions_of(value))
    return type(value)(items.values())


def find(value: Any, matches: Callable[[Any], bool], keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Yields the outermost values that match, with the keys that lead to them."""
    if matches(value):
        yield keys, value
    elif _dataclasses.is_instance(value):
        yield from find(_dataclasses.attributes(value), matches, keys)
    elif isinstance(value, dict | list | tuple):
        for key, item in _nesting.entries(value):
            yield from find(item, matches, (*keys, key))


def put(container: Any, keys: Keys, value: Any) -> Any:
    """Sets the value that `keys` lead to, and returns `container`, or a copy if it is a tuple."""
    if not keys:
        return value
    items = list(container) if isinstance(container, tuple) else container
    items[keys[0]] = put(items[keys[0]], keys[1:], value) if keys[1:] else value
    return tuple(items) if isinstance(container, tuple) else items


def is_opaque(value: Any) -> bool:
    if type(value).__module__ == "argparse":
        return any(find(vars(value), is_opaque))
    return isinstance(value, Opaque)


def _is_plain(value: Any) -> bool:
    """Returns whether a load gives `value` back as it is."""
    if type(value) in _PLAIN or _arrays.is_distributed(value):
        return True
    if isinstance(value, torch.Tensor) or type(value) is np.ndarray:
        with contextlib.suppress(Error):
            return bool(_arrays.dtype_name(_arrays.locate("", value).array))
    return False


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
            _core.State().set_object("", data, False, False)
            return data
    return Opaque(f"{type(value).__module__}.{type(value).__qualname__}", None)


def pack(checkpoint: dict[str, Any], as_they_are: Collection[str] = ()) -> dict[str, Any]:
    """Returns the state to save. The top-level keys in `as_they_are` are left to the engine."""
    pickles: list[tuple[Keys, bytes]] = []

    def leaf(keys: Keys, value: Any) -> Any:
        if _is_plain(value):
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
        """They are pickled together, since two of them may share an object."""
        if not any(find(value, lambda each: not _is_container(each) and not _is_plain(each))):
            return value
        # If they do not pickle, their data still tells load_from_checkpoint what to ask for.
        with contextlib.suppress(*_NOT_PICKLED):
            pickles.append(((key,), _pickled(value)))
        if not isinstance(value, dict):
            return _data_of(value, [_values.as_data])
        return {name: _data_of(item, [_values.as_data]) for name, item in value.items()}

    state = {
        key: value
        if key in as_they_are
        else settings(key, value)
        if key in SETTINGS
        else mapped(value, leaf, (key,))
        for key, value in checkpoint.items()
    }
    state = _nesting.with_versions(state, _nesting.versions_of(checkpoint))
    if RANKS in state:
        # A deque is stored as one object, so no export takes a generator's state for a weight.
        state[RANKS] = collections.deque(state[RANKS])
    if pickles:
        state[PICKLES] = dict(enumerate(pickles))
    first = next((tensor for _, tensor in find(state.get("state_dict"), _arrays.is_torch)), None)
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
    checkpoint.pop(BUFFERS, None)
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
    probe = checkpoint.pop(DEVICE, None)
    if map_location is not None:
        # torch.load says where each kind of map_location sends a tensor from that device.
        probe = io.BytesIO(probe or _pickled(torch.zeros(1, device="cpu")))
        device = torch.load(probe, map_location, weights_only=True).device
        for keys, tensor in list(find(checkpoint.get("state_dict"), _arrays.is_torch)):
            put(checkpoint, ("state_dict", *keys), tensor.to(device))
    return checkpoint


def is_enough_to_resume(checkpoint: dict[str, Any], keys: Keys) -> bool:
    """Returns whether the data that `keys` lead to can stand for the value that was saved."""
    value: Any = checkpoint
    for key in keys:
        value = value[key]
    return keys[0] in SETTINGS or not any(find(value, is_opaque))
