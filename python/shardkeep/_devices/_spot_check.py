"""Notices that a tensor on a GPU was changed before its background copy had ended.

torch counts changes in place, but not those through `.data`, by a CUDA graph or by a kernel of an
extension. So a few elements of each tensor are compared, as the engine does on the host.
"""

import functools
import operator
from collections.abc import Mapping
from typing import NamedTuple

import torch

from shardkeep._devices import _ranges
from shardkeep._devices._gpu import gpu_at

_MOST_SPOTS = 16


class _Samples(NamedTuple):
    """The elements that are compared of some tensors, which are alike enough to share a kernel."""

    numbers: list[int]  # The tensors' numbers.
    values: torch.Tensor  # One row for each tensor, on their device.


class SpotCheck:
    """Compares tensors, which are known by their numbers, with what they held when added."""

    def __init__(self) -> None:
        self._tensors: dict[int, torch.Tensor] = {}
        self._before: list[_Samples] = []
        self._of_copies: list[_Samples] = []

    def add(self, tensors: Mapping[int, torch.Tensor]) -> None:
        """Queues the first reading of `tensors` on the caller's streams, and does not wait."""
        self._tensors |= tensors
        self._before += _sample(tensors)

    def read_copies(self, copies: Mapping[int, torch.Tensor]) -> None:
        """Reads the tensors' bytes on the host, which show a change that has been undone since."""
        shaped = {
            number: data.view(_ranges.INTEGERS[tensor.itemsize]).view(tensor.shape)
            for number, data in copies.items()
            if (tensor := self._tensors.get(number)) is not None
        }
        self._of_copies += _sample(shaped)

    def find_changed(self) -> int | None:
        """Returns the number of a tensor that differs now or in its copy, if one does."""
        before: dict[int, list[int]] = {}
        later = list(self._of_copies)
        for numbers, values in self._before:
            gpu = gpu_at(values.get_device())
            with gpu.queuing_on(gpu.checksums):
                (now,) = _sample({number: self._tensors[number] for number in numbers})
                both = torch.stack([values, now.values]).cpu()
            before.update(zip(numbers, both[0].tolist(), strict=True))
            later.append(_Samples(numbers, both[1]))
        for numbers, values in later:
            for number, row in zip(numbers, values.tolist(), strict=True):
                if row != before[number]:
                    return number
        return None


def _sample(tensors: Mapping[int, torch.Tensor]) -> list[_Samples]:
    """Reads evenly spaced elements on the diagonal of each tensor, whatever its strides."""
    groups: dict[tuple[int, int, int], dict[int, torch.Tensor]] = {}
    for number, tensor in tensors.items():
        spots, stride = _diagonal(tensor.shape, tensor.stride())
        line = tensor.as_strided((1, spots), (0, stride))
        group = groups.setdefault((tensor.get_device(), tensor.itemsize, spots), {})
        group[number] = _ranges.as_integers(line)
    return [_Samples(list(lines), torch.cat(list(lines.values()))) for lines in groups.values()]


@functools.lru_cache(4096)
def _diagonal(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int]:
    """Returns how many elements of a tensor are read, and their distance in memory."""
    spots = min(_MOST_SPOTS, max(shape, default=1))
    steps = [(extent - 1) // max(spots - 1, 1) for extent in shape]
    return spots, sum(map(operator.mul, steps, strides))
