"""Turns a value that is not plain data into a tag and plain data, and back.

convert/containers/pickle/python.h lists the tags.

Nothing is pickled, and nothing that a checkpoint names is imported or called.
"""

import argparse
import collections
import contextlib
import enum
import inspect
import io
import pathlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from shardkeep import _generators
from shardkeep._base._errors import InvalidArgumentError, UnsupportedError
from shardkeep._markers import Opaque
from shardkeep._state import _arrays, _dataclasses, _dtypes, _nesting

_MADE_FROM_ARGUMENTS: dict[str, Callable[..., Any]] = {
    "builtins.complex": complex,
    "builtins.range": range,
    "collections.Counter": collections.Counter,
    "pathlib.PosixPath": pathlib.Path,
    "pathlib._local.PosixPath": pathlib.Path,
}
_MADE_FROM_CONTENT: dict[str, Callable[[Any], Any]] = {
    "int": int,
    "set": set,
    "frozenset": frozenset,
    "bytearray": bytearray,
    "surrogates": lambda data: data.decode(errors="surrogatepass"),
    "state dict": lambda parts: _nesting.with_versions(
        parts[0], {name: each["version"] for name, each in parts[1].items()}
    ),
    "argparse.Namespace": lambda parts: argparse.Namespace(**parts.get("state", {})),
    "collections.deque": lambda parts: collections.deque(
        parts.get("items", ()), *parts.get("call", ())[1:]
    ),
    "_io.BytesIO": lambda parts: io.BytesIO(parts["state"][0]),
}


def _call(tag: str, *arguments: object) -> tuple[str, Any]:
    """Returns the tag and content of a value that is made by calling its class with `arguments`."""
    return tag, {"call": arguments}


def take_apart(value: Any) -> tuple[str | None, Any]:
    """Returns a tag and its content, or None and a plainer value that stands for `value`.

    The bindings call this for each value that they cannot convert themselves.
    """
    kind = type(value)
    torch = sys.modules.get("torch")
    match value:
        case Opaque():
            return value.type, value.data
        case enum.Enum():
            return _call(f"{kind.__module__}.{kind.__qualname__}", value.value)
        case np.generic() if type(value.item()) in (bool, int, float, complex, str, bytes):
            return None, value.item()
        case int():
            return ("int", str(value)) if kind is int else (None, int(value))
        case float():
            return None, float(value)
        case str() if kind is str:
            return "surrogates", value.encode(errors="surrogatepass")
        case str():
            return None, "".join(value)
        case bytearray():
            return "bytearray", bytes(value)
        case set() | frozenset():
            # Hashes of strings differ by process, and the ranks must agree.
            return "set" if isinstance(value, set) else "frozenset", sorted(value, key=repr)
        case complex():
            return _call("builtins.complex", value.real, value.imag)
        case range():
            return _call("builtins.range", value.start, value.stop, value.step)
        case collections.Counter():
            return _call("collections.Counter", dict(value))
        case collections.deque():
            return "collections.deque", {"call": ((), value.maxlen), "items": list(value)}
        case pathlib.PurePath():
            return _call("pathlib.PosixPath", str(value))
        case argparse.Namespace():
            return "argparse.Namespace", {"state": vars(value)}
        case io.BytesIO():
            return "_io.BytesIO", {"state": (value.getvalue(), 0, None)}
        case _ if torch and isinstance(value, torch.Size):
            return _call("torch.Size", tuple(value))
        case _ if torch and isinstance(value, torch.device):
            return _call("torch.device", str(value))
        case _ if torch and isinstance(value, torch.dtype):
            return "global", str(value)
        case Mapping():
            return None, dict(value)
        case list() | tuple():
            return None, list(value) if isinstance(value, list) else tuple(value)
        case _ if _arrays.is_array(value):
            return _inline(value)
        case _ if tag := _generators.tag_of(value):
            return tag, _generators.content_of(value)
        case _ if _dataclasses.is_instance(value):
            content = {"state": _dataclasses.attributes(value), "dataclass": True}
            return f"{kind.__module__}.{kind.__qualname__}", content
    raise InvalidArgumentError(
        f"a {kind.__module__}.{kind.__qualname__} cannot be saved, since nothing is pickled. Give "
        "it state_dict() and load_state_dict(), or turn it into plain values."
    )


def as_data(value: Any, above: tuple[int, ...] = ()) -> Any:
    """Returns `value` with an `Opaque` for each class, function or instance that cannot be saved.

    `above` has the ids of the enclosing values, by which a cycle is found.
    """
    if id(value) in above:
        return Opaque("cycle", None)
    above = (*above, id(value))
    if isinstance(value, type) or inspect.isroutine(value):
        return Opaque("global", f"{getattr(value, '__module__', '')}.{value.__qualname__}")
    if value is None or isinstance(value, int | float | str | bytes) or _arrays.is_array(value):
        return value
    if isinstance(value, Mapping):
        return {key: as_data(item, above) for key, item in value.items()}
    if isinstance(value, argparse.Namespace):
        return argparse.Namespace(**as_data(vars(value), above))
    with contextlib.suppress(InvalidArgumentError):
        is_whole = take_apart(value)[0] is not None or not isinstance(value, Sequence)
        if is_whole and not _dataclasses.is_instance(value):
            return value
    if isinstance(value, Sequence):
        items = [as_data(item, above) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    attributes = getattr(value, "__dict__", None)
    state = as_data(attributes, above) if attributes else repr(value)
    return Opaque(f"{type(value).__module__}.{type(value).__qualname__}", {"state": state})


def _inline(value: Any) -> tuple[str, Any]:
    """Returns the tag and content of a tensor that is stored inside an object."""
    local = _arrays.locate(type(value).__name__, value)
    if local.shape != local.array.shape:
        raise UnsupportedError("only strings and integers can be keys above a sharded tensor.")
    is_torch = _arrays.is_torch(local.array)
    array = _arrays.torch_side().to_numpy(local.array) if is_torch else local.array
    return "tensor" if is_torch else "ndarray", {
        "dtype": _dtypes.name_of(array.dtype),
        "shape": list(array.shape),
        "data": array.astype(array.dtype.newbyteorder("="), copy=False).tobytes(),
    }


def put_together(tag: str, content: Any, use_torch: bool) -> Any:
    """Returns the value for a `tag` and its `content`, or an `Opaque` if none can be made safely.

    The bindings call this. `use_torch` says whether the result may be of torch's types.
    """
    # Content that does not fit its tag is still data, and is handed over as that.
    with contextlib.suppress(TypeError, ValueError, LookupError, AttributeError, RuntimeError):
        if tag in _MADE_FROM_CONTENT:
            return _MADE_FROM_CONTENT[tag](content)
        if tag in _MADE_FROM_ARGUMENTS:
            return _MADE_FROM_ARGUMENTS[tag](*content["call"])
        if (
            tag in ("ndarray", "tensor")
            and (dtype := _dtypes.numpy_dtype(content["dtype"])) is not None
        ):
            array = np.frombuffer(content["data"], dtype).reshape(content["shape"]).copy()
            is_torch = use_torch and tag == "tensor"
            return _arrays.torch_side().from_numpy(array) if is_torch else array
        if use_torch and (value := _torch_value(tag, content)) is not None:
            return value
        if tag in _generators.TAGS and (use_torch or not tag.startswith("torch.")):
            return _generators.make(tag, content)
        if isinstance(kind := _already_imported(tag), enum.EnumMeta):
            return kind(*content["call"][:1])
        # Only Shardkeep sets this mark, so the instances in a pickle stay inert.
        if (
            content["dataclass"]
            and (value := _dataclasses.make(kind, content["state"])) is not None
        ):
            return value
    return Opaque(tag, content)


def _torch_value(tag: str, content: Any) -> Any | None:
    """Returns the torch dtype, Size or device that `tag` stands for, or None for any other tag."""
    if not (content if tag == "global" else tag).startswith("torch."):
        return None
    import torch

    if tag == "global":
        found = vars(torch).get(content.removeprefix("torch."))
        return found if isinstance(found, torch.dtype) else None
    make = {"torch.Size": torch.Size, "torch.device": torch.device}.get(tag)
    return make and make(*content["call"])


def _already_imported(name: str) -> object:
    """Returns what the dotted `name` refers to, or None if its module is not imported."""
    owner, _, last = name.rpartition(".")
    holder = sys.modules.get(owner) or (_already_imported(owner) if owner else None)
    return None if holder is None else vars(holder).get(last)
