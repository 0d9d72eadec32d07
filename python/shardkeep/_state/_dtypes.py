"""Translates between the engine's names of dtypes and those of NumPy and torch."""

from typing import Any

import ml_dtypes  # noqa: F401  It teaches NumPy the names of bfloat16 and the 8-bit floats.
import numpy as np

from shardkeep._base._errors import UnsupportedError

_SHARED = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
TORCH_NAMES = _SHARED | {"F4": "float4_e2m1fn_x2"}
_NUMPY = {name: np.dtype(spelling) for name, spelling in _SHARED.items()}
_OF_NUMPY = {dtype: name for name, dtype in _NUMPY.items()}


def unsupported(dtype: object) -> UnsupportedError:
    """Returns the error for a dtype that cannot be stored."""
    return UnsupportedError(
        f"Shardkeep has no dtype for {dtype}. Put a view of its memory in the state, such as one "
        "of real numbers or of bytes, or make it a list."
    )


def name_of(dtype: np.dtype[Any]) -> str:
    """Returns the engine's name for a NumPy dtype of either byte order."""
    name = _OF_NUMPY.get(dtype if dtype.isnative else dtype.newbyteorder())
    if name is None:
        raise unsupported(dtype)
    return name


def numpy_dtype(name: str) -> np.dtype[Any] | None:
    """Returns NumPy's dtype for the engine's `name`, or None if it is narrower than a byte."""
    return _NUMPY.get(name)
