"""`open`, which reads a checkpoint name by name, without a state to load into."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shardkeep import _core
from shardkeep._base import _arguments
from shardkeep._base._arguments import PathLike
from shardkeep._base._errors import UnsupportedError
from shardkeep._loading._stored import Entry, Stored, TensorRecord
from shardkeep._ranks import _session
from shardkeep._state import _dtypes
from shardkeep._state._description import Description
from shardkeep._state._layout import Dims, Local, box_at


class LazyTensor:
    """A stored tensor. Indexing it reads and checks only what is needed, and gives a NumPy array.

    Integers, slices, `...` and None are understood. A slice with a step also reads what it skips.
    """

    def __init__(self, source: _core.Source, entry: Entry, record: TensorRecord) -> None:
        self._source = source
        self.name = entry.stored_name
        self.shape: Dims = record.shape
        # The dtype's name as safetensors spells it, such as "BF16".
        self.stored_dtype = record.dtype
        # The name of the tensor that this one is tied to, or None.
        self.alias_of = record.alias_of
        self.digest = entry.digest  # The CRC-64/XZ of the row-major bytes, if the format has one.

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype. It raises UnsupportedError if NumPy has none for this tensor."""
        dtype = _dtypes.numpy_dtype(self.stored_dtype)
        if dtype is None:
            raise UnsupportedError(
                f"{self.name!r} is {self.stored_dtype}, which NumPy cannot hold. Use tobytes()."
            )
        return dtype

    def tobytes(self) -> bytes:
        """Returns the bytes of the whole tensor, in row-major order and little-endian."""
        return bytes(self._source.read_bytes(self.name))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self.name!r} is a scalar, and has no length.")
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.asarray(self[...], dtype)

    def __getitem__(self, index: Any) -> Any:
        offset, shape, within = _select(self.shape, index if isinstance(index, tuple) else (index,))
        array = np.empty(shape, self.dtype)
        description = Description(loading=True)
        description.add_tensor(self.name, Local(array, self.shape, box_at(offset, shape)))
        self._source.read_tensors(description.core)
        return array[within]

    def __repr__(self) -> str:
        return f"LazyTensor({self.name!r}, {self.stored_dtype}, {self.shape})"


def _select(shape: Dims, index: tuple[Any, ...]) -> tuple[Dims, Dims, tuple[Any, ...]]:
    """Returns the offset and shape of the smallest box around `index`, and the index within it."""
    ellipses = sum(item is ... for item in index)
    left_whole = len(shape) - sum(item is not None for item in index) + ellipses
    if left_whole < 0 or ellipses > 1:
        raise IndexError(f"too many indices for the shape {shape}.")
    spans: list[range] = []
    within: list[Any] = []
    for item in index:
        if item is None or item is ...:
            spans += map(range, shape[len(spans) :][: left_whole if item is ... else 0])
            within.append(item)
        elif isinstance(item, slice):
            chosen = range(shape[len(spans)])[item]
            ends = sorted([chosen[0], chosen[-1]]) if chosen else [0, -1]
            spans.append(range(ends[0], ends[1] + 1))
            within.append(slice(None, None, chosen.step))
        elif isinstance(item, int | np.integer) and not isinstance(item, bool):
            extent = shape[len(spans)]
            if not -extent <= (at := operator.index(item)) < extent:
                raise IndexError(f"index {at} is outside axis {len(spans)} of the shape {shape}.")
            spans.append(range(at % extent, at % extent + 1))
            within.append(0)
        else:
            raise IndexError(f"a {type(item).__name__} cannot index a stored tensor. Slice first.")
    spans += map(range, shape[len(spans) :])
    return tuple(span.start for span in spans), tuple(map(len, spans)), tuple(within)


class Checkpoint(Mapping[str, Any]):
    """A mapping from each flat name to a LazyTensor or to an object's value. It is thread-safe.

    The copies of a value that differed between ranks have names of their own, such as "loss@copy1".
    """

    def __init__(self, source: _core.Source) -> None:
        self._stored = Stored(source.with_every_copy(), use_torch=False)
        self.path = source.path  # If a run was opened, this is the path of its step.
        self.format = source.format

    @property
    def tensors(self) -> list[str]:
        """The names of the stored tensors."""
        return [name for name, entry in self._stored.entries.items() if entry.tensor]

    @property
    def objects(self) -> list[str]:
        """The names of the stored values that are not tensors."""
        return [name for name, entry in self._stored.entries.items() if not entry.tensor]

    def __getitem__(self, name: str) -> Any:
        entry = self._stored.entries[name]
        if entry.tensor is None:
            return self._stored.read(entry)
        return LazyTensor(self._stored.source, entry, entry.tensor)

    def __contains__(self, name: object) -> bool:
        return name in self._stored.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored.entries)

    def __len__(self) -> int:
        return len(self._stored.entries)

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *_: object) -> None:
        """Does nothing. The files close when the checkpoint and its tensors are all freed."""

    def __repr__(self) -> str:
        return f"Checkpoint({self.path!r}, format={self.format!r}, {len(self)} names)"


def traits_of(checkpoint: Checkpoint) -> _core.SourceTraits:
    """Returns what the format of `checkpoint` keeps and loses."""
    return checkpoint._stored.traits


def open(path: PathLike, *, threads: int = 0) -> Checkpoint:
    """Opens a checkpoint of any supported format, and reads only its index.

    This call is not collective.
    """
    return Checkpoint(_session.alone(threads).open(_arguments.absolute(path)))
