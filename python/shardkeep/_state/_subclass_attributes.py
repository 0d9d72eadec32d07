"""Turns the attributes of a tensor subclass into data that JSON can hold, and back.

Any attribute can be described, so that a load can compare it. Only plain ones can be made again.
"""

import enum
import inspect
from typing import Any

import torch

from shardkeep._base._errors import UnsupportedError

_SEQUENCES = {"tuple": tuple, "list": list, "Size": torch.Size}


def describe(value: Any, shape: torch.Size, above: tuple[int, ...] = ()) -> Any:
    """Returns `value` as data, without the local `shape` and the device, which differ by rank."""
    kind: Any = type(value)
    content: Any

    def inside(item: Any) -> Any:
        return describe(item, shape, (*above, id(value)))

    if value is None or kind in (bool, int, float, str):
        return value
    if kind is torch.Size and value == shape:
        return ["shape"]
    if kind is torch.device:
        return ["device"]
    if kind is torch.dtype:
        return ["dtype", str(value).removeprefix("torch.")]
    if kind in _SEQUENCES.values():
        return [kind.__name__, *map(inside, value)]
    if kind is dict:
        return ["dict", *([inside(key), inside(item)] for key, item in value.items())]
    if isinstance(value, torch.Tensor):
        raise UnsupportedError(
            "its __tensor_flatten__() gives a tensor as an attribute. List it among the tensors."
        )
    if isinstance(value, enum.Enum):
        content = value.name
    elif isinstance(value, type) or inspect.isroutine(value):
        content = value.__qualname__
    elif id(value) in above:
        content = None
    elif isinstance(value, tuple | list):
        content = inside(list(value))
    elif isinstance(value, set | frozenset):
        content = inside(sorted(value, key=repr))
    elif isinstance(value, dict) or getattr(value, "__dict__", None):
        content = inside(dict(value if isinstance(value, dict) else vars(value)))
    elif kind.__repr__ is object.__repr__:
        content = [inside(getattr(value, slot, None)) for slot in getattr(kind, "__slots__", ())]
    else:
        content = repr(value)
    return ["object", kind.__qualname__, content]


def make(data: Any, shape: torch.Size, device: torch.device) -> Any:
    """Returns the value that `data` describes, for a local tensor of `shape` on `device`."""
    match data:
        case ["shape"]:
            return shape
        case ["device"]:
            return device
        case ["dtype", name] if isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        case ["dict", *items]:
            return {make(key, shape, device): make(item, shape, device) for key, item in items}
        case [kind, *items] if kind in _SEQUENCES:
            return _SEQUENCES[kind]([make(item, shape, device) for item in items])
        case [_, kind, *_]:
            raise UnsupportedError(
                f"its class has a {kind} among its attributes, which a fresh optimizer cannot get "
                "back, since nothing is pickled. Make __tensor_flatten__() give plain values."
            )
    return data
