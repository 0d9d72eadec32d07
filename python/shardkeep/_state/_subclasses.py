"""Stores a tensor subclass, such as a quantized weight, as the tensors inside it.

The tensors are stored below its name, beside a record of its class and attributes. Inside a DTensor
they are joined across the ranks where their shapes show how. Otherwise each shard is stored below a
key of its own, and loads only into a tensor that is cut in the same way.
"""

import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardkeep._base._errors import Error, InvalidArgumentError, UnsupportedError, about
from shardkeep._markers import Sharded
from shardkeep._state import _subclass_attributes, _tensors
from shardkeep._state._layout import Dims
from shardkeep._state._names import ROOT_NAME, Name

RECORD = "__subclass__"
_PLAIN = "values"  # The key of a shard that is an ordinary tensor, while other ranks' are not.
_LEAST_QUANTIZED = 4096  # torchao's optimizers keep smaller shards as ordinary tensors.


def stored_form(name: Name, tensor: Any, *, is_optimizer_state: bool = False) -> dict[str, Any]:
    """Returns the dict that is saved in place of `tensor`. All ranks choose the same form."""
    try:
        local = _tensors.local_of(tensor)
        if is_optimizer_state:  # A load has to make it from its record alone.
            _subclass_attributes.make(_record(tensor)["attributes"], local.shape, local.device)
        if not _tensors.cuts_of(tensor):
            can_join = True
        elif _has_flat_blocks(type(local)):
            can_join = _are_all_quantized(tensor, local.block_size)
        else:
            shapes = {each.shape for each in _inner(local).values()}
            can_join = _tensors.is_composite(local) and (
                shapes == {local.shape} or not is_optimizer_state
            )
        return (joined(tensor) if can_join else None) or {shard_key(tensor): shard(tensor)}
    except Error as error:
        raise about(name or ROOT_NAME, error) from None


def is_partly_quantized(moment: Any, block: int) -> bool:
    """Returns whether a torchao optimizer quantizes some ranks' shares of `moment`, but not all."""
    sizes = map(math.prod, _tensors.local_shapes(moment))
    return len({size >= _LEAST_QUANTIZED and size % block == 0 for size in sizes}) > 1


def _are_all_quantized(moment: Any, block: int) -> bool:
    """Returns whether a torchao optimizer treats all ranks' shards of `moment` alike.

    That is so if their sizes are equal, or if it quantizes each of them.
    """
    sizes = set(map(math.prod, _tensors.local_shapes(moment)))
    return len(sizes) == 1 or all(size >= _LEAST_QUANTIZED and size % block == 0 for size in sizes)


def _has_flat_blocks(kind: type) -> bool:
    """Returns whether `kind` is one of the quantized classes of torchao's optimizers.

    These scale blocks of the flattened shard, and all ranks share their `qmap`.
    """
    return kind.__module__.startswith("torchao.optim.")


def _inner(local: Any) -> dict[str, Any]:
    """Returns the tensors that __tensor_flatten__ lists, by name, or else `local` itself."""
    if not _tensors.is_composite(local):
        return {_PLAIN: local}
    return {name: getattr(local, name) for name in local.__tensor_flatten__()[0]}


def _record(tensor: Any) -> dict[str, Any]:
    """Returns the class, shape and attributes of `tensor`, which are stored as `RECORD`."""
    local = _tensors.local_of(tensor)
    is_composite = _tensors.is_composite(local)
    attributes = local.__tensor_flatten__()[1] if is_composite else None
    return {
        "class": type(local).__qualname__ if is_composite else None,
        "module": type(local).__module__,
        "shape": list(tensor.shape),
        "tensors": list(_inner(local)),
        "attributes": _subclass_attributes.describe(attributes, local.shape),
    }


def shard_key(tensor: Any) -> str:
    """Returns a key that is equal on the ranks that hold replicas of one shard."""
    return "_".join(["shard", *(f"{cut.chunk}of{cut.chunks}" for cut in _tensors.cuts_of(tensor))])


def shard(tensor: Any) -> dict[str, Any]:
    """Returns the record and the inner tensors of this rank's share of a DTensor."""
    place = [[part.offset, part.shape] for part in _tensors.parts_of(tensor)]
    record = json.dumps(_record(tensor) | {"place": place})
    return {RECORD: record} | _inner(_tensors.local_of(tensor))


def joined(tensor: Any) -> dict[str, Any] | None:
    """Returns the record and this rank's boxes of the whole inner tensors, or None if unknown."""
    local, dims = _tensors.local_of(tensor), {cut.dim for cut in _tensors.cuts_of(tensor)}
    inner = _inner(local)
    if dims:
        parts = _tensors.parts_of(tensor)
        if len(parts) > 1 or any(map(_tensors.is_composite, inner.values())):
            return None
        offset = parts[0].offset if parts else (0,) * tensor.ndim
        for key, each in inner.items():
            if _has_flat_blocks(type(local)):
                box = _box_of_blocks(key, each, tensor, offset) if dims == {0} else None
            else:
                box = _box_along(dims, each, tensor, offset)
            if box is None:
                return None
            inner[key] = box
    return {RECORD: json.dumps(_record(tensor))} | inner


def _box_along(dims: set[int], inner: Any, tensor: Any, offset: Dims) -> Sharded | None:
    """Returns `inner` as a shard that is cut along `dims` like the outer `tensor`.

    Returns None unless it is as long as the outer shard in each of those dimensions.
    """
    local_shape = tensor._local_tensor.shape
    if not all(dim < inner.ndim and inner.shape[dim] == local_shape[dim] for dim in dims):
        return None
    shape = [tensor.shape[dim] if dim in dims else size for dim, size in enumerate(inner.shape)]
    return Sharded(inner, shape, [offset[dim] if dim in dims else 0 for dim in range(inner.ndim)])


def _box_of_blocks(key: str, inner: Any, tensor: Any, offset: Dims) -> Any | None:
    """Returns a torchao optimizer's `inner` tensor as a shard of rows, or None if it is uneven."""
    if key == "qmap":
        return inner
    rows = tensor._local_tensor.shape[0]
    length, start = len(inner) * tensor.shape[0], len(inner) * offset[0]
    if not rows or length % rows or start % rows:
        return None
    return Sharded(
        inner, (length // rows, *inner.shape[1:]), (start // rows, *offset[1 : inner.ndim])
    )


def forget_precomputed_scales(module: Any) -> None:
    """Makes torchao's float8 weights derive their scales anew, since the weights have changed."""
    for parameter in module.parameters():
        local = getattr(parameter, "_local_tensor", parameter)
        if getattr(local, "_precomputed_scale", None) is not None:
            local._precomputed_scale = None


def other_cut() -> Error:
    """Returns the error for a subclass that is sharded in another way than at the save."""
    return InvalidArgumentError(
        "the tensors inside it cannot be cut as it is cut here. Load it on as many ranks, and in "
        "the same layout, as it was saved with."
    )


def check_record(stored: str, own: str) -> None:
    """Raises unless the stored inner tensors mean the same in the tensor that is loaded into."""
    if stored == own:
        return
    theirs, ours = json.loads(stored), json.loads(own)
    for key in ("class", "shape", "place", "tensors", "attributes"):
        if theirs.get(key) != ours.get(key):
            raise InvalidArgumentError(
                f"it was saved with the {key} {theirs.get(key)}, but has {ours.get(key)} here. "
                "Build, quantize and shard it as it was when it was saved."
            )


def rebuilt(text: str, parameter: Any, stored: Callable[[str], Any], is_shard: bool) -> Any:
    """Returns a tensor for an optimizer's state to be loaded into, as the record `text` has it.

    `stored` returns the dtype and shape of an inner tensor, or that tensor if it is a subclass too.
    """
    record = json.loads(text)
    kind = None if record["class"] is None else _imported_class(record["module"], record["class"])
    local = _tensors.local_of(parameter)
    is_cut_alike = _tensors.is_distributed(parameter) and record["shape"] == list(parameter.shape)
    shape = local.shape if is_cut_alike else torch.Size(record["shape"])
    inner = {}
    for key in record["tensors"]:
        inner[key] = found = stored(key)
        if isinstance(found, tuple):
            size = found[1]
            if is_cut_alike and not is_shard and _tensors.cuts_of(parameter):
                size = _local_size(kind, key, size, parameter)
            inner[key] = torch.zeros(size, dtype=found[0], device=local.device)
    if kind is None:
        made = inner[_PLAIN]
    else:
        attributes = _subclass_attributes.make(record["attributes"], shape, local.device)
        stride = torch.empty(shape, device="meta").stride()
        made = kind.__tensor_unflatten__(inner, attributes, shape, stride)
    if made.shape != shape:
        raise other_cut()
    return _tensors.distributed_like(parameter, made) if is_cut_alike else made


def from_parts(parts: dict[str, Any], parameter: Any) -> Any:
    """Returns the optimizer state of `parameter` that was loaded as the dict `parts`."""
    return rebuilt(parts[RECORD], parameter, lambda key: parts[key].to(parameter.device), False)


def _local_size(kind: Any, key: str, size: Dims, parameter: Any) -> Dims:
    """Returns the shape of this rank's box of an inner tensor that is stored whole, with `size`."""
    local_shape = tuple(parameter._local_tensor.shape)
    if not _has_flat_blocks(kind):
        if size == parameter.shape:
            return local_shape
    elif key == "qmap":
        return size
    elif local_shape[1:] == parameter.shape[1:]:
        length, rest = divmod(size[0] * local_shape[0], parameter.shape[0])
        if length and not rest:
            return (length, *size[1:])
    raise other_cut()


def _imported_class(module: str, name: str) -> Any:
    """Returns the tensor class `name` if the program has defined it. Nothing is imported."""

    def below(kind: Any) -> Iterator[Any]:
        for each in kind.__subclasses__():
            yield each
            yield from below(each)

    named = [
        kind
        for kind in below(torch.Tensor)
        if kind.__qualname__ == name and hasattr(kind, "__tensor_unflatten__")
    ]
    found = [kind for kind in named if kind.__module__ == module] or named
    if len({kind.__module__ for kind in found}) != 1:
        raise UnsupportedError(
            f"it is a {module}.{name}, which this program has not imported. Build the optimizer "
            "that it was saved from."
        )
    return found[-1]
