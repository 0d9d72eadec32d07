"""The half of `_arrays` that needs torch. Functions of the same name are explained there."""

import functools
import itertools
import re
import sys
import weakref
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._C import _to_dlpack as to_dlpack  # torch.utils.dlpack has it under this name.

from shardkeep._base._errors import Error, InvalidArgumentError, UnsupportedError
from shardkeep._state import _dtypes
from shardkeep._state._layout import Cut, Dims, Local, Part, after_cuts, in_nested_order, whole

_LEAST_TORCH = (2, 6)  # pyproject.toml states it too.
if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _LEAST_TORCH:
    raise UnsupportedError(
        f"Shardkeep needs torch {_LEAST_TORCH[0]}.{_LEAST_TORCH[1]} or later, but this is torch "
        f"{torch.__version__}. Upgrade torch. load(path, framework='numpy') works without it."
    )

_ORDINARY = frozenset({torch.Tensor, torch.nn.Parameter})
_DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, spelling)
    for name, spelling in _dtypes.TORCH_NAMES.items()
    if hasattr(torch, spelling)
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# With this table of C functions, which recent versions of torch have, no capsule has to be made.
DLPACK_EXCHANGE = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)

# The result of `_place_in` for each live device mesh, by its id().
_places: dict[int, tuple[Dims, Dims | None]] = {}


def is_distributed(tensor: object) -> bool:
    distributed = sys.modules.get("torch.distributed.tensor")
    return distributed is not None and isinstance(tensor, distributed.DTensor)


def locate(tensor: Any) -> Local:
    if type(tensor) not in _ORDINARY:
        tensor = unwrapped(tensor)
        if is_distributed(tensor):
            array = _plain(unwrapped(tensor._local_tensor))
            return Local(array, tuple(tensor._spec.shape), parts_of(tensor))
    return whole(_plain(tensor))


class Form(NamedTuple):
    """All that describes a tensor but its address, for python/bindings/tensor_reader.h."""

    dtype: str
    shape: Dims
    local_shape: Dims
    strides: Dims
    parts: tuple[Part, ...]
    is_on_gpu: bool
    identity: Hashable  # The second half of what `_arrays.identity` returns.


def form_of(tensor: Any) -> Form | None:
    """Returns the form of a tensor, or None if it is unusual or cannot be stored.

    The answer is used for all tensors that are alike in what TensorReader reads of them, so it
    must depend on nothing else.
    """
    try:
        array, shape, parts = local = locate(tensor)
        dtype = dtype_name(array)
    except Error:
        return None
    if not parts or dtype == "F4" or not (array.is_cpu or array.is_cuda):
        return None
    local_shape, (_, layout) = tuple(array.shape), identity(local)
    return Form(dtype, shape, local_shape, array.stride(), parts, array.is_cuda, layout)


def reader_kind(kind: type) -> int:
    if kind in _ORDINARY:
        return 1
    types = sys.modules.get("torch.distributed.tensor.placement_types")
    known = [getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)]
    known += [getattr(types, name, None) for name in ("Replicate", "Shard", "_StridedShard")]
    return known.index(kind) + 2 if kind in known else 0


def unwrapped(tensor: Any) -> Any:
    """Returns the tensor inside a wrapper that adds nothing to its values, or else `tensor`.

    torchao trains in low precision with such wrappers around ordinary weights.
    """
    kind = type(tensor)
    if kind in _ORDINARY:
        return tensor
    if kind.__name__ == "AsyncCollectiveTensor":
        return unwrapped(tensor.wait())
    if kind.__module__.startswith("torchao.") and hasattr(kind, "__tensor_flatten__"):
        # This scale is derived from the weight after each step.
        names = [name for name in tensor.__tensor_flatten__()[0] if name != "_precomputed_scale"]
        inner = getattr(tensor, names[0]) if len(names) == 1 else None
        if inner is not None and (inner.shape, inner.dtype) == (tensor.shape, tensor.dtype):
            return unwrapped(inner)
    return tensor


def local_of(tensor: Any) -> Any:
    """Returns what this rank holds of `tensor`, which may be of a subclass."""
    tensor = unwrapped(tensor)
    return unwrapped(tensor._local_tensor) if is_distributed(tensor) else tensor


def is_composite(tensor: Any) -> bool:
    """Returns whether this rank's share of `tensor` is a subclass that is made of other tensors."""
    if type(getattr(tensor, "_local_tensor", tensor)) in _ORDINARY:
        return False
    local = local_of(tensor)
    return _wraps_others(local) and hasattr(local, "__tensor_flatten__") and not local.is_nested


def unusual_keys(entries: Iterable[tuple[Any, Any]]) -> list[Any]:
    """Returns the keys of all values but ordinary tensors, and DTensors of such."""
    distributed = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return [
        key
        for key, value in entries
        if type(value._local_tensor if type(value) is distributed else value) not in _ORDINARY
    ]


def _wraps_others(tensor: Any) -> bool:
    """Returns whether `tensor` is of a subclass that has its own __torch_dispatch__."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _plain(tensor: Any) -> Any:
    """Returns `tensor` if it is dense and has memory of its own, and otherwise raises."""
    kind = type(tensor)
    if kind not in _ORDINARY and _wraps_others(tensor) and not tensor.is_nested:
        if kind.__name__ == "ShardedTensor":
            advice = "Save and load it with torch.distributed.checkpoint and shardkeep.dcp."
        elif hasattr(kind, "__tensor_flatten__"):
            advice = "Give it to shardkeep.save or load, under keys that are strings or integers."
        else:
            advice = "Give its class __tensor_flatten__(), or put those tensors in the state."
        raise UnsupportedError(f"a {kind.__name__} wraps other tensors. {advice}")
    if kind is not torch.Tensor and torch.nn.parameter.is_lazy(tensor):
        raise InvalidArgumentError("it is lazy, and has no shape yet. Run a forward pass first.")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise UnsupportedError("sparse and nested tensors are not stored. Make it dense.")
    if tensor.is_meta:
        raise InvalidArgumentError(
            "it is on the meta device, and has no memory. Build it on a real device. to_empty() is "
            "enough only if you then initialise what no checkpoint holds, such as a module's "
            "non-persistent buffers."
        )
    return tensor


def parts_of(tensor: Any) -> tuple[Part, ...]:
    """Returns where this rank's share of a DTensor lies in the whole tensor."""
    local, spec = tensor._local_tensor, tensor._spec
    shape = tuple(spec.shape)
    layouts = _possible_layouts(shape, spec.placements, _is_nested(spec), *_place_in(spec.mesh))
    for local_shape, parts in layouts:
        if local_shape in (local.shape, None) or not (parts or local.numel()):
            return parts
    raise InvalidArgumentError(
        f"its local shape is {tuple(local.shape)}, but {tensor.placements} of {shape} gives "
        f"this rank {layouts[0][0]}. Give DTensor.from_local the true shape and stride."
    )


def _is_nested(spec: Any) -> bool:
    """Returns whether the strided shards in a DTensor's `spec` stand for an order of cuts.

    torch turns this off where a strided shard comes from a view, and not from FSDP2.
    """
    return getattr(spec, "use_strided_shard_as_shard_order", True) is not False


def cuts_of(tensor: Any) -> list[Cut]:
    """Returns the cuts that leave this rank's share. A tensor that is whole here has none."""
    if not is_distributed(tensor):
        return []
    cuts = _cuts(tensor._spec.placements, *_place_in(tensor._spec.mesh))
    return [cut for cut in cuts if cut.chunks > 1]


def local_shapes(tensor: Any) -> frozenset[Dims]:
    """Returns the shapes of all ranks' shares of `tensor`."""
    return _local_shapes(tuple(tensor.shape), tuple(cuts_of(tensor)))


@functools.lru_cache(4096)
def _local_shapes(shape: Dims, cuts: tuple[Cut, ...]) -> frozenset[Dims]:
    order = in_nested_order(cuts) or cuts
    choices = ([cut._replace(chunk=chunk) for chunk in range(cut.chunks)] for cut in order)
    return frozenset(after_cuts(shape, each)[0] for each in itertools.product(*choices))


def distributed_like(model: Any, local: Any) -> Any:
    """Returns a DTensor that is cut as `model` is, and has `local` as this rank's share."""
    meta = model._spec.tensor_meta._replace(dtype=local.dtype)
    return type(model)(local, model._spec.shallow_copy_with_tensor_meta(meta), requires_grad=False)


def empty_beside(parameter: Any, dtype: torch.dtype, shape: Dims | None = None) -> Any:
    """Returns memory for an optimizer's state, which is of no subclass but DTensor.

    It is cut as `parameter` is. With a `shape` of its own, it is whole on each rank.
    """
    model = parameter
    if type(getattr(parameter, "_local_tensor", parameter)) not in _ORDINARY:
        local = local_of(parameter)
        model = torch.empty(local.shape, dtype=dtype, device=local.device)
        if is_distributed(parameter):
            model = distributed_like(parameter, model)
    if shape is None:
        return torch.empty_like(model, dtype=dtype, requires_grad=False)
    return model.detach().new_empty(shape, dtype=dtype)


def _place_in(mesh: Any) -> tuple[Dims, Dims | None]:
    """Returns the shape of `mesh`, and this rank's coordinate in it or None.

    The answer is cached, since asking a mesh takes as long as all else that is done for a tensor.
    """
    place = _places.get(id(mesh))
    if place is None:
        coordinate = mesh.get_coordinate()
        place = _places[id(mesh)] = tuple(mesh.shape), coordinate and tuple(coordinate)
        weakref.finalize(mesh, _places.pop, id(mesh))
    return place


@functools.lru_cache(4096)
def _possible_layouts(
    shape: Dims,
    placements: tuple[Any, ...],
    is_nested: bool,
    mesh_shape: Dims,
    coordinate: Dims | None,
) -> list[tuple[Dims | None, tuple[Part, ...]]]:
    """Returns each local shape that the placements can stand for, with its parts.

    FSDP2 and full_tensor() read an uneven strided shard in one way, which comes first, and
    distribute_tensor() in another. A rank outside the mesh has no local shape.
    """
    cuts = _cuts(placements, mesh_shape, coordinate)
    if coordinate is None:
        return [(None, ())]
    nested = in_nested_order(cuts) if is_nested else None
    return [after_cuts(shape, order) for order in (nested, cuts) if order is not None]


def _cuts(placements: tuple[Any, ...], mesh_shape: Dims, coordinate: Dims | None) -> list[Cut]:
    """Returns the cut that each sharded placement makes for the rank at `coordinate`."""
    cuts = []
    for axis, placement in enumerate(placements):
        if placement.is_partial():
            raise InvalidArgumentError(
                f"its placement {placement} is a sum that is still to be made. Redistribute it to "
                "Shard or Replicate."
            )
        if placement.is_replicate() or coordinate is None:
            continue
        if type(placement).__name__ not in ("Shard", "_StridedShard"):
            raise UnsupportedError(
                f"its placement {placement} is unknown. Redistribute it to Shard or Replicate."
            )
        groups = getattr(placement, "split_factor", 1)
        cuts.append(Cut(placement.dim, mesh_shape[axis], coordinate[axis], groups))
    return cuts


def identity(local: Local) -> tuple[int, Hashable]:
    tensor = local.array
    address = tensor.data_ptr()
    # An empty shard has no address, but still has its storage.
    start = None if address else (tensor.untyped_storage()._cdata, tensor.storage_offset())
    view = tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return address, (start, view, local.shape, local.parts)


def is_same_view(a: Any, b: Any) -> bool:
    """Returns whether two ordinary tensors, or two DTensors, show the same memory in the same way.

    In doubt it is False.
    """
    if type(a) not in _ORDINARY and type(a) is type(b) and is_distributed(a) and a.shape == b.shape:
        a, b = a._local_tensor, b._local_tensor
    if type(a) not in _ORDINARY or type(b) not in _ORDINARY or a.dtype != b.dtype:
        return False
    try:
        return bool(a.is_set_to(b) and not (b.is_conj() or b.is_neg()))
    except RuntimeError:  # Some devices and layouts do not have that method.
        return False


def dtype_name(tensor: torch.Tensor) -> str:
    name = _NAMES.get(tensor.dtype)
    if name is None:
        raise _dtypes.unsupported(tensor.dtype)
    return name


def dtype_of(name: str) -> torch.dtype | None:
    """Returns torch's dtype for the engine's `name`, or None if this torch lacks it."""
    return _DTYPES.get(name)


def shape_of(dtype: str, shape: Dims) -> Dims:
    """Returns torch's shape for the engine's `shape`. torch packs two F4 values into one
    element.
    """
    return (*shape[:-1], shape[-1] // 2) if dtype == "F4" else shape


def export(tensor: torch.Tensor) -> Any | None:
    if tensor.untyped_storage().nbytes() == 0:
        raise InvalidArgumentError(
            "its memory has been freed, as FSDP does between steps. Put the module itself in the "
            "state, and not tensors that were taken from it earlier."
        )
    if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
        return None
    # Unlike the tensor itself, this alias keeps its memory when `tensor.data` is replaced.
    alias = tensor.detach()
    # DLPack learnt of the narrow floats later than torch.
    return to_dlpack(alias.view(torch.uint8) if tensor.itemsize == 1 else alias)


def staging_buffer(tensor: torch.Tensor, fill: bool) -> torch.Tensor:
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return host.copy_(tensor.detach()) if fill else host


def assign(tensor: torch.Tensor, where: tuple[Any, ...], values: Any) -> None:
    source = values if isinstance(values, torch.Tensor) else from_numpy(np.array(values))
    # Only inference mode may write to the tensors that were made under it.
    with torch.inference_mode(tensor.is_inference()):
        tensor.detach()[where].copy_(source)


def mark_changed(tensors: Iterable[torch.Tensor]) -> None:
    """Makes autograd refuse a backward pass that needs the old values of `tensors`."""
    torch.autograd.graph.increment_version([each for each in tensors if not each.is_inference()])


def empty(dtype: str, shape: Dims) -> torch.Tensor | None:
    known = _DTYPES.get(dtype)
    if known is None or (dtype == "F4" and shape[-1] % 2):
        return None
    return torch.empty(shape_of(dtype, shape), dtype=known, device="cpu")


def to_numpy(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    dtype = _dtypes.numpy_dtype(dtype_name(tensor))
    if dtype is None:
        raise _dtypes.unsupported(tensor.dtype)
    host = tensor.detach().cpu().resolve_conj().resolve_neg()
    return host.view(_SAME_WIDTH[tensor.itemsize]).numpy().view(dtype)


def from_numpy(array: np.ndarray[Any, Any]) -> torch.Tensor:
    dtype = _DTYPES[_dtypes.name_of(array.dtype)]
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
