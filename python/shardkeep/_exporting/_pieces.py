"""Rearranges a tensor of which this rank holds pieces, without copying any of them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from shardkeep._state._layout import Dims


class Piece(NamedTuple):
    """A box of a tensor that this rank holds."""

    offset: Dims  # The index of its first element in the whole tensor.
    array: Any  # A view of the model's own memory. It is not empty.


class Weight(NamedTuple):
    """A whole tensor, with the pieces of it that this rank holds."""

    shape: Dims
    dtype: str  # The engine's name of the dtype.
    pieces: list[Piece]
    origins: frozenset[str]  # The names in the model's state_dict() that it is made from.


def _replaced(dims: Dims, begin: int, end: int, *values: int) -> Dims:
    """Returns `dims` with `values` in place of `dims[begin:end]`."""
    return (*dims[:begin], *values, *dims[end:])


def narrowed(weight: Weight, dim: int, start: int, length: int) -> Weight:
    """Returns what torch.narrow would make of `weight`."""
    pieces = []
    for offset, array in weight.pieces:
        begin = max(start, offset[dim])
        end = min(start + length, offset[dim] + array.shape[dim])
        if begin < end:
            part = array.narrow(dim, begin - offset[dim], end - begin)
            pieces.append(Piece(_replaced(offset, dim, dim + 1, begin - start), part))
    return weight._replace(shape=_replaced(weight.shape, dim, dim + 1, length), pieces=pieces)


def permuted(weight: Weight, order: Sequence[int]) -> Weight:
    """Returns what torch.permute would make of `weight`."""

    def reordered(dims: Dims) -> Dims:
        return tuple(dims[dim] for dim in order)

    pieces = [Piece(reordered(offset), array.permute(*order)) for offset, array in weight.pieces]
    return weight._replace(shape=reordered(weight.shape), pieces=pieces)


def joined(weights: Sequence[Weight], dim: int) -> Weight:
    """Returns what torch.cat would make of `weights`, which have one dtype."""
    pieces, extent = [], 0
    for weight in weights:
        for offset, array in weight.pieces:
            pieces.append(Piece(_replaced(offset, dim, dim + 1, offset[dim] + extent), array))
        extent += weight.shape[dim]
    origins = frozenset(name for weight in weights for name in weight.origins)
    shape = _replaced(weights[0].shape, dim, dim + 1, extent)
    return Weight(shape, weights[0].dtype, pieces, origins)


def reshaped(weight: Weight, shape: Dims) -> Weight:
    """Returns `weight` in a new `shape`, with the same elements in the same row-major order."""
    if not weight.pieces:
        return weight._replace(shape=shape)
    # Dimensions of extent 1 are taken out first, and put in last.
    units = tuple(0 if extent == 1 else slice(None) for extent in weight.shape)
    old, new = (tuple(n for n in each if n != 1) for each in (weight.shape, shape))
    pieces = [
        Piece(tuple(at for at, n in zip(offset, weight.shape, strict=True) if n != 1), array[units])
        for offset, array in weight.pieces
    ]
    dim = 0
    for before, after in _matching_groups(old, new):
        if before != after:
            pieces = [each for piece in pieces for each in _regrouped(piece, dim, before, after)]
        dim += len(after)
    for dim, extent in enumerate(shape):
        if extent == 1:
            pieces = [Piece(_replaced(at, dim, dim, 0), a.unsqueeze(dim)) for at, a in pieces]
    return weight._replace(shape=shape, pieces=pieces)


def _matching_groups(old: Dims, new: Dims) -> Iterator[tuple[Dims, Dims]]:
    """Yields the shortest groups of dimensions that have as many elements in both shapes."""
    while old:
        i = j = 1
        while (difference := math.prod(old[:i]) - math.prod(new[:j])) != 0:
            i, j = (i + 1, j) if difference < 0 else (i, j + 1)
        yield old[:i], new[:j]
        old, new = old[i:], new[j:]


def _regrouped(piece: Piece, dim: int, before: Dims, after: Dims) -> Iterator[Piece]:
    """Turns the dimensions `before`, which start at `dim`, into `after`, one row at a time."""
    offset, array = piece
    end = dim + len(before)
    for index in itertools.product(*map(range, array.shape[dim : end - 1])):
        row = array[(slice(None),) * dim + index]
        start = 0
        for extent, first, step in zip(before, offset[dim:end], (*index, 0), strict=True):
            start = start * extent + first + step
        done = 0
        for corner, box in _boxes_of_range(after, start, start + row.shape[dim]):
            part = row.narrow(dim, done, math.prod(box)).unflatten(dim, box)
            yield Piece(_replaced(offset, dim, end, *corner), part)
            done += math.prod(box)


def _boxes_of_range(shape: Dims, begin: int, end: int) -> Iterator[tuple[Dims, Dims]]:
    """Yields the offsets and shapes of boxes that hold these row-major elements, in order."""
    steps = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    while begin < end:
        corner = tuple(begin // step % extent for step, extent in zip(steps, shape, strict=True))
        dim = next(d for d, step in enumerate(steps) if begin % step == 0 and step <= end - begin)
        count = min(shape[dim] - corner[dim], (end - begin) // steps[dim])
        yield corner, (*[1] * dim, count, *shape[dim + 1 :])
        begin += count * steps[dim]
