"""Stores a DTensor under PerRank as this rank's shard, beside a record of where that lies."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardkeep._base._errors import Error, InvalidArgumentError, about
from shardkeep._state import _tensors
from shardkeep._state._names import LAYOUT_KEY, LOCAL_KEY, ROOT_NAME, Name


def stored_form(name: Name, tensor: Any) -> dict[str, Any]:
    """Returns the dict that is saved in place of `tensor`."""
    try:
        layout = _place(tensor) | {"cut_dims": [getattr(p, "dim", None) for p in tensor.placements]}
    except Error as error:
        raise about(name or ROOT_NAME, error) from None
    return {LOCAL_KEY: _tensors.local_of(tensor), LAYOUT_KEY: layout}


def check_layout(where: str, layout: dict[str, Any], tensor: Any) -> None:
    """Raises unless this rank holds the same elements of `tensor` as it did at the save."""
    if any(layout[key] != value for key, value in _place(tensor).items()):
        raise InvalidArgumentError(
            f"{where} was saved in PerRank as this rank's shard, and is cut in another way now. "
            "Load it in the layout that saved it. Without PerRank, it is saved for any layout."
        )


def rebuilt(where: str, layout: dict[str, Any], local: Any, parameter: Any) -> Any:
    """Returns the optimizer state of `parameter` that has `local` as this rank's shard."""
    shape, dims = layout["shape"], layout["cut_dims"]
    if not _tensors.is_distributed(parameter):
        check_layout(where, layout, local)
        return local
    if shape == list(parameter.shape) or len(dims) != parameter.device_mesh.ndim:
        check_layout(where, layout, parameter)
        return _tensors.distributed_like(parameter, local)
    tensor = DTensor.from_local(
        local,
        parameter.device_mesh,
        [Replicate() if dim is None else Shard(dim) for dim in dims],
        shape=torch.Size(shape),
        stride=torch.empty(shape, device="meta").stride(),
    )
    check_layout(where, layout, tensor)
    return tensor


def _place(tensor: Any) -> dict[str, Any]:
    """Returns the whole shape of `tensor` and the boxes of it that this rank holds, as plain
    data.
    """
    whole = [[[0] * tensor.ndim, list(tensor.shape)]] if tensor.numel() else []
    if not _tensors.is_distributed(tensor):
        return {"shape": list(tensor.shape), "boxes": whole}
    boxes = [[list(part.offset), list(part.shape)] for part in _tensors.parts_of(tensor)]
    return {"shape": list(tensor.shape), "boxes": boxes}
