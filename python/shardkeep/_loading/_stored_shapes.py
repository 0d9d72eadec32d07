"""Adapts values whose keys and shapes may have changed in training, such as extra state.

Their owner's load_state_dict takes them, so they need not be filled in place.
"""

from collections import OrderedDict
from typing import Any

import numpy as np

from shardkeep._loading._filling import has_only_empty_dicts, with_keys_like
from shardkeep._loading._request import Request
from shardkeep._loading._stored import TensorRecord
from shardkeep._state import _arrays, _dataclasses, _nesting
from shardkeep._state._modules import is_plain_tensor
from shardkeep._state._names import child
from shardkeep._state._nesting import Scope


def with_stored_shapes(request: Request, name: str, value: Any, scope: Scope) -> Any:
    """Returns what to ask with in place of `value`, so as to get the stored keys and shapes.

    A None in the result asks for whatever is stored there.
    """
    stored, names = request.stored, request.names(scope)
    if entry := names.find(name):
        if not request.options.selects(name):
            return value
        if entry.tensor is not None:
            return _tensor_with_stored_shape(request, name, value, entry.tensor)
        if not _is_replaceable(value, scope):
            return value
        if hasattr(value, "_make"):
            return value._make(None if _nesting.loads_in_place(item) else item for item in value)
        return None if _nesting.loads_in_place(value) else value
    node, below = stored.own_node(name), names.below(name)
    is_selected = all(request.options.selects(child(name, rest)) for rest in below)
    if node is None or not below or not is_selected:
        return value
    if not _nesting.is_container(value) and not _dataclasses.is_instance(value):
        return None if _is_unsharded(value) else value
    own = {} if _dataclasses.is_instance(value) else dict(_nesting.entries(value))
    is_named_tuple = hasattr(value, "_make") and type(node) is tuple and len(node) == len(value)
    if type(value) not in (dict, OrderedDict, list, tuple) and not is_named_tuple:
        return value
    keys = {str(key): key for key in own}
    if stored.traits.stringifies_keys and isinstance(value, dict) and isinstance(node, dict):
        node = with_keys_like(value, node)
    stored_keys = [keys.get(str(key), key) for key, _ in _nesting.entries(node)]
    parts = {
        key: with_stored_shapes(request, child(name, key), own.get(key), scope)
        for key in stored_keys
    }
    # DCP drops empty dicts, so their absence says nothing.
    empty = {
        key: item for key, item in own.items() if key not in parts and has_only_empty_dicts(item)
    }
    if empty and stored.traits.drops_empty_dicts:
        parts = {key: None for key in own if key in parts or key in empty} | parts | empty
        return parts if isinstance(value, dict) else [parts[key] for key in sorted(parts)]
    if is_named_tuple:
        return value._make(parts.values())
    is_plain = not any(
        _nesting.loads_in_place(part) or _keeps_its_form(part) for part in parts.values()
    )
    if is_plain and names.has_tensors(name):
        return None
    return parts if isinstance(node, dict) else type(node)(parts.values())


def _tensor_with_stored_shape(request: Request, name: str, value: Any, tensor: TensorRecord) -> Any:
    """Does what `with_stored_shapes` does, for a name that is stored as `tensor`."""
    stored = request.stored
    if stored.was_numpy(name) and is_plain_tensor(value):
        return None
    if isinstance(value, np.ndarray) and not stored.was_numpy(name):
        return None if stored.traits.records_array_types else value
    if is_plain_tensor(value) and value.shape != tensor.shape:
        dtype = _arrays.torch_side().dtype_of(tensor.dtype)
        return value.detach().new_empty(tensor.shape, dtype=dtype)
    fits = _arrays.is_array(value) and getattr(value, "shape", None) == tensor.shape
    return None if not fits and _is_unsharded(value) else value


def _keeps_its_form(value: Any) -> bool:
    """Returns whether `value` holds a named tuple or an empty dict, which a load into None
    loses.
    """
    if not _nesting.is_container(value):
        return False
    inside = (item for _, item in _nesting.entries(value))
    return (
        hasattr(value, "_make") or has_only_empty_dicts(value) or any(map(_keeps_its_form, inside))
    )


def _is_replaceable(value: Any, scope: Scope) -> bool:
    """Returns whether a stored object may replace `value`. Under PerRank, even a shard may go."""
    if _nesting.is_container(value):
        return all(_is_replaceable(item, scope) for _, item in _nesting.entries(value))
    return _is_unsharded(value) or (scope.per_rank and _arrays.is_array(value))


def _is_unsharded(value: Any) -> bool:
    """Returns whether `value` holds only plain values, whole tensors and NumPy arrays."""
    if _nesting.is_container(value):
        return all(_is_unsharded(item) for _, item in _nesting.entries(value))
    return (
        not _nesting.loads_in_place(value)
        or is_plain_tensor(value)
        or isinstance(value, np.ndarray)
    )
