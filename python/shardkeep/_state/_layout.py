"""Works out where the elements of a rank's local array lie in the whole tensor."""

import functools
import itertools
from collections.abc import Sequence
from operator import mul
from typing import Any, NamedTuple, TypeAlias

Dims: TypeAlias = tuple[int, ...]
_Span: TypeAlias = tuple[int, int]  # A start and a length.


class Part(NamedTuple):
    """A box of elements that is contiguous both in the local array and in the whole tensor."""

    origin: Dims  # The index of its first element in the local array.
    offset: Dims  # The index of its first element in the whole tensor.
    shape: Dims

    def local_slices(self) -> tuple[Any, ...]:
        """Returns the index that selects this part from the local array."""
        return _slices(self.origin, self.shape)

    def global_slices(self) -> tuple[Any, ...]:
        """Returns the index that selects this part from the whole tensor."""
        return _slices(self.offset, self.shape)


class Local(NamedTuple):
    """A rank's shard of a tensor. Elements of `array` that no part covers are padding."""

    array: Any  # A NumPy array, or a torch tensor on any device.
    shape: Dims  # The shape of the whole tensor.
    parts: tuple[Part, ...]


class Cut(NamedTuple):
    """One step of sharding, which splits `dim` into `chunks` and keeps the one numbered `chunk`.

    With several `groups`, as in a strided shard, the dimension is first split into so many groups,
    and that chunk of each is kept.
    """

    dim: int
    chunks: int
    chunk: int
    groups: int = 1


def _slices(start: Dims, shape: Dims) -> tuple[Any, ...]:
    # The ellipsis makes even a scalar's selection a view.
    return (*(slice(at, at + extent) for at, extent in zip(start, shape, strict=True)), ...)


@functools.lru_cache(4096)
def box_at(offset: Dims, shape: Dims) -> tuple[Part, ...]:
    """Returns the parts of a local array of `shape` that lies at `offset` in the whole tensor."""
    return () if 0 in shape else (Part((0,) * len(shape), offset, shape),)


def whole(array: Any) -> Local:
    """Returns the layout of an array that is the whole tensor."""
    shape = tuple(array.shape)
    return Local(array, shape, box_at((0,) * len(shape), shape))


def _chunk(spans: Sequence[_Span], count: int, index: int) -> list[_Span]:
    """Lays `spans` end to end, splits them as torch.chunk does, and returns chunk `index`.

    The last of the `count` chunks may be empty.
    """
    size = -(-sum(length for _, length in spans) // count)
    begin, kept = size * index, []
    for start, length in spans:
        first, last = max(begin, 0), min(begin + size, length)
        if first < last:
            kept.append((start + first, last - first))
        begin -= length
    return kept


def _joined(spans: Sequence[_Span]) -> list[_Span]:
    """Returns `spans` with adjacent ones joined."""
    joined: list[_Span] = []
    for start, length in spans:
        if joined and sum(joined[-1]) == start:
            joined[-1] = (joined[-1][0], joined[-1][1] + length)
        else:
            joined.append((start, length))
    return joined


def in_nested_order(cuts: Sequence[Cut]) -> list[Cut] | None:
    """Returns plain cuts in the order in which they were made, or None if no order gives `cuts`.

    FSDP2 cuts what tensor parallelism has cut already, but lists its own cut first, and gives it as
    many groups as the earlier cuts made chunks. That is exact only if the chunks are equal.
    """
    orders: dict[int, list[Cut]] = {}
    for cut in reversed(cuts):
        order = orders.setdefault(cut.dim, [])
        counts = list(itertools.accumulate((each.chunks for each in order), mul, initial=1))
        if cut.groups not in counts:
            return None
        order.insert(counts.index(cut.groups), cut._replace(groups=1))
    return [cut for order in orders.values() for cut in order]


def after_cuts(shape: Dims, cuts: Sequence[Cut]) -> tuple[Dims, tuple[Part, ...]]:
    """Returns the local shape and the parts that `cuts` leave of a tensor of `shape`."""
    spans = [[(0, extent)] if extent else [] for extent in shape]
    for dim, chunks, chunk, groups in cuts:
        grouped = (_chunk(spans[dim], groups, group) for group in range(groups))
        spans[dim] = _joined([span for each in grouped for span in _chunk(each, chunks, chunk)])
    axes = []
    for along in spans:
        origins = itertools.accumulate((length for _, length in along), initial=0)
        axes.append([(origin, *span) for origin, span in zip(origins, along, strict=False)])
    parts = tuple(
        Part(*(tuple(axis[field] for axis in corner) for field in range(3)))
        for corner in itertools.product(*axes)
    )
    return tuple(sum(length for _, length in along) for along in spans), parts
