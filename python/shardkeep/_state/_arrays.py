"""One set of functions for NumPy's arrays and torch's tensors.

torch is imported only once one of its tensors is met or asked for.
"""

import functools
import importlib.util
import operator
import sys
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any

import numpy as np

from shardkeep._base._errors import Error, InvalidArgumentError, UnsupportedError, about
from shardkeep._markers import Sharded
from shardkeep._state import _dtypes
from shardkeep._state._layout import Dims, Local, box_at, whole


@functools.cache
def torch_side() -> ModuleType:
    """Returns the module `_tensors`, which imports torch."""
    return importlib.import_module("shardkeep._state._tensors")


@functools.cache
def device_side() -> ModuleType:
    """Returns the module that moves tensors on GPUs, which imports torch."""
    return importlib.import_module("shardkeep._devices._tensors")


def has_torch() -> bool:
    """Returns whether torch is installed, without importing it."""
    return sys.modules.get("torch") is not None or importlib.util.find_spec("torch") is not None


# hasattr is cached, since it is slow for an attribute that a class lacks.
_has: Callable[[type, str], bool] = functools.lru_cache(256)(hasattr)


def is_array(value: object) -> bool:
    """Returns whether `value` is stored as a tensor."""
    if _has(type(value), "__dlpack__"):
        return not isinstance(value, np.generic)  # Recent NumPy's scalars have the method too.
    return isinstance(value, Sharded)


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def reader_kind(kind: type) -> int:
    """Returns the number of a type among the kinds of python/bindings/tensor_reader.h."""
    return torch_side().reader_kind(kind) if str(kind.__module__).split(".")[0] == "torch" else 0


def is_composite(value: object) -> bool:
    """Returns whether `value` is of a tensor subclass that is stored as the tensors inside it."""
    return _has(type(value), "__tensor_flatten__") and torch_side().is_composite(value)


@functools.cache
def subclasses() -> ModuleType:
    """Returns the module `_subclasses`, which imports torch."""
    return importlib.import_module("shardkeep._state._subclasses")


def is_distributed(value: object) -> bool:
    """Returns whether `value` is a DTensor."""
    return is_torch(value) and torch_side().is_distributed(value)


@functools.cache
def per_rank_shards() -> ModuleType:
    """Returns the module `_per_rank_shards`, which imports torch."""
    return importlib.import_module("shardkeep._state._per_rank_shards")


def locate(name: str, value: Any) -> Local:
    """Returns this rank's memory of the tensor `value`, and where it lies in the whole tensor.

    `name` is for the error that is raised if the tensor cannot be stored.
    """
    try:
        return _locate(value)
    except Error as error:
        raise about(name, error) from None


def _locate(value: Any) -> Local:
    if isinstance(value, Sharded):
        return _locate_sharded(value)
    if is_torch(value):
        local: Local = torch_side().locate(value)
        return local
    if isinstance(value, np.ndarray):
        if hasattr(value, "mask"):
            raise UnsupportedError("a masked array would lose its mask. Give its data and mask.")
        return whole(value)
    try:
        return whole(np.from_dlpack(value))
    except (BufferError, RuntimeError) as error:
        raise UnsupportedError(f"NumPy cannot view this {type(value).__name__}: {error}") from None


def _locate_sharded(piece: Sharded) -> Local:
    if not is_array(piece.local) or (local := _locate(piece.local)).shape != local.array.shape:
        raise InvalidArgumentError("the local part of a Sharded must be a plain tensor or array.")
    shape = tuple(map(operator.index, piece.global_shape))
    offset = tuple(map(operator.index, piece.offset))
    if not len(shape) == len(offset) == len(local.shape):
        raise InvalidArgumentError(
            f"the local shape {local.shape}, the global shape {shape} and the offset {offset} "
            "must have the same number of dimensions."
        )
    return Local(local.array, shape, box_at(offset, local.shape))


def identity(value: Any, local: Local) -> tuple[int, Hashable]:
    """Returns an address and a layout that are equal for two names of one tensor, as tied weights.

    That also holds on a rank that has no element of the tensor.
    """
    array = local.array
    if not local.parts and (isinstance(value, Sharded) or isinstance(array, np.ndarray)):
        return id(value), None
    if isinstance(array, np.ndarray):
        address = array.__array_interface__["data"][0]
        return address, (array.strides, array.dtype, local.shape, local.parts)
    found: tuple[int, Hashable] = torch_side().identity(local)
    return found


def dtype_name(array: Any) -> str:
    """Returns the engine's name for the dtype of `array`, such as "BF16"."""
    if isinstance(array, np.ndarray):
        return _dtypes.name_of(array.dtype)
    name: str = torch_side().dtype_name(array)
    return name


def export(array: Any, writable: bool) -> Any | None:
    """Returns the array's own memory for DLPack, or None if the engine cannot work on it."""
    if not isinstance(array, np.ndarray):
        return torch_side().export(array)
    if writable and not array.flags.writeable:
        raise InvalidArgumentError("the array is read-only. Load into a copy of it.")
    if not array.dtype.isnative or any(stride % array.itemsize for stride in array.strides):
        return None
    return array.view(f"u{array.itemsize}", np.ndarray)


def staging_buffer(array: Any, fill: bool) -> Any:
    """Returns host memory of the shape of `array`, which is a copy of it if `fill` is true."""
    if not isinstance(array, np.ndarray):
        return torch_side().staging_buffer(array, fill)
    dtype = array.dtype.newbyteorder("=")
    return np.array(array, dtype, order="C") if fill else np.empty(array.shape, dtype)


def assign(array: Any, where: tuple[Any, ...], values: Any) -> None:
    """Sets `array[where]` to `values`."""
    if not isinstance(array, np.ndarray):
        torch_side().assign(array, where, values)
    else:
        array[where] = torch_side().to_numpy(values) if is_torch(values) else values


def empty(dtype: str, shape: Dims, use_torch: bool) -> Any | None:
    """Returns a new torch tensor or NumPy array, or None if that library lacks `dtype`."""
    if use_torch:
        return torch_side().empty(dtype, shape)
    known = _dtypes.numpy_dtype(dtype)
    return None if known is None else np.empty(shape, known)
