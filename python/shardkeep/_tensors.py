"""The half of `_arrays` that needs torch."""

import functools
import sys
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch
from torch._C import _to_dlpack as to_dlpack  # torch.utils.dlpack has it under this name.

from shardkeep import _dtypes
from shardkeep._errors import InvalidArgumentError, UnsupportedError
from shardkeep._layout import Cut, Dims, Local, Part, after_cuts, whole

_DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, spelling)
    for name, spelling in _dtypes.TORCH_NAMES.items()
    if hasattr(torch, spelling)
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_places: dict[int, tuple[Dims, Dims | None]] = {}


def locate(tensor: torch.Tensor) -> Local:
    distributed = sys.modules.get("torch.distributed.tensor")
    if distributed is not None and isinstance(tensor, distributed.DTensor):
        return _locate_distributed(tensor)
    return whole(_plain(tensor))


def _plain(tensor: Any) -> Any:
    kind = type(tensor)
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        if kind.__name__ == "AsyncCollectiveTensor":
            return _plain(tensor.wait())
        raise UnsupportedError(
            f"a {kind.__name__} wraps other tensors. Give those, or go through shardkeep.dcp."
        )
    if kind is not torch.Tensor and torch.nn.parameter.is_lazy(tensor):
        raise InvalidArgumentError("it is lazy, and has no shape yet. Run a forward pass first.")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise UnsupportedError("sparse and nested tensors are not stored. Make it dense.")
    if tensor.is_meta:
        raise InvalidArgumentError("it is on the meta device, and has no memory. Use to_empty().")
    return tensor


def _locate_distributed(tensor: Any) -> Local:
    array, spec = _plain(tensor._local_tensor), tensor._spec
    shape = tuple(spec.shape)
    local_shape, parts = _share(shape, spec.placements, *_place_in(spec.mesh))
    if local_shape not in (array.shape, None) and (parts or array.numel()):
        raise InvalidArgumentError(
            f"its local shape is {tuple(array.shape)}, but {tensor.placements} of {shape} gives "
            f"this rank {local_shape}. Give DTensor.from_local the true shape and stride."
        )
    return Local(array, shape, parts)


def _place_in(mesh: Any) -> tuple[Dims, Dims | None]:
    """Asking a mesh takes as long as all else that is done for a tensor."""
    place = _places.get(id(mesh))
    if place is None:
        coordinate = mesh.get_coordinate()
        place = _places[id(mesh)] = tuple(mesh.shape), coordinate and tuple(coordinate)
        weakref.finalize(mesh, _places.pop, id(mesh))
    return place


@functools.lru_cache(4096)
def _share(
    shape: Dims, placements: tuple[Any, ...], mesh_shape: Dims, coordinate: Dims | None
) -> tuple[Dims | None, tuple[Part, ...]]:
    """A rank outside the mesh has no local shape."""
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
            raise UnsupportedError(f"its placement {placement} is unknown. Redistribute it.")
        groups = getattr(placement, "split_factor", 1)
        cuts.append(Cut(placement.dim, mesh_shape[axis], coordinate[axis], groups))
    return (None, ()) if coordinate is None else after_cuts(shape, cuts)


def identity(tensor: torch.Tensor) -> Hashable:
    # An empty shard has no address, but still has its storage.
    memory = tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.stride()
    return memory, tensor.dtype, tensor.is_conj(), tensor.is_neg()


def dtype_name(tensor: torch.Tensor) -> str:
    name = _NAMES.get(tensor.dtype)
    if name is None:
        raise _dtypes.unsupported(tensor.dtype)
    return name


def dtype_of(name: str) -> torch.dtype | None:
    return _DTYPES.get(name)


def shape_of(dtype: str, shape: Dims) -> Dims:
    """One element of torch's F4 is two of the engine's."""
    return (*shape[:-1], shape[-1] // 2) if dtype == "F4" else shape


def export(tensor: torch.Tensor) -> Any | None:
    if tensor.untyped_storage().nbytes() == 0:
        raise InvalidArgumentError("its memory has been freed, as FSDP does between steps.")
    if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
        return None
    # DLPack learnt of the narrow floats later than torch.
    return to_dlpack(tensor.detach().view(torch.uint8) if tensor.itemsize == 1 else tensor)


def stage(tensor: torch.Tensor, fill: bool) -> torch.Tensor:
    """torch keeps freed pinned memory, so later saves reuse it."""
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    return host.copy_(tensor.detach(), non_blocking=tensor.is_cuda) if fill else host


def assign(tensor: torch.Tensor, where: tuple[Any, ...], values: Any) -> None:
    source = values if isinstance(values, torch.Tensor) else from_numpy(np.array(values))
    # Only inference mode may write to the tensors that were made under it.
    with torch.inference_mode(tensor.is_inference()):
        tensor.detach()[where].copy_(source, non_blocking=tensor.is_cuda)


def await_copies(tensors: Iterable[torch.Tensor]) -> None:
    """They were queued on each device's current stream, behind the caller's own work."""
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()


def mark_changed(tensors: Iterable[torch.Tensor]) -> None:
    """So that autograd refuses a backward pass that needs their old values."""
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
