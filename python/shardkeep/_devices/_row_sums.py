"""Computes on a GPU the sums from which the engine makes fingerprints to compare replicas.

ckpt/digest/fingerprint.h defines them. There are 8 bytes of sums for each 16 KiB of a tensor.
"""

from collections.abc import Iterator, Sequence

import torch

from shardkeep import _core
from shardkeep._devices import _ranges

_KEYS = torch.frombuffer(bytearray(_core.fingerprint_keys), dtype=torch.int64)
_ROW_BYTES = 4 * len(_KEYS)


def row_count(tensor: torch.Tensor) -> int:
    return -(-tensor.nbytes // _ROW_BYTES)


def row_sums(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Returns the sums of the rows of `tensors`, one tensor after the other.

    The tensors are on one GPU, and so is the result, whose work is queued on the current stream.
    """
    sums = tensors[0].new_empty(sum(map(row_count, tensors)), dtype=torch.int64)
    keys = sums.new_empty(len(_KEYS)).copy_(_KEYS)
    done = 0
    for batch in _batches(_padded_bytes(tensors)):
        words = batch.view(torch.int32).view(-1, len(keys))
        torch.sum(words * keys, 1, out=sums[done : done + len(words)])
        done += len(words)
    return sums


def _padded_bytes(tensors: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Yields the bytes of each tensor, followed by the zeros that fill its last row."""
    zeros = tensors[0].new_zeros(_ROW_BYTES, dtype=torch.uint8)
    for tensor in tensors:
        yield from _ranges.read(tensor, 0, tensor.nbytes)
        yield zeros[: -tensor.nbytes % _ROW_BYTES]


def _batches(chunks: Iterator[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Yields the bytes of `chunks` in batches of one size, so that small tensors share kernels."""
    batch: list[torch.Tensor] = []
    room = _ranges.CHUNK_BYTES
    for chunk in chunks:
        taken = 0
        while taken < len(chunk):
            batch.append(chunk[taken : taken + room])
            taken += len(batch[-1])
            room -= len(batch[-1])
            if not room:
                yield _joined(batch)
                batch, room = [], _ranges.CHUNK_BYTES
    if batch:
        yield _joined(batch)


def _joined(chunks: list[torch.Tensor]) -> torch.Tensor:
    """Returns the bytes of `chunks` in one tensor that can be viewed as 32-bit words."""
    first = chunks[0]
    is_aligned = first.data_ptr() % 4 == 0 and first.storage_offset() % 4 == 0
    return first if len(chunks) == 1 and is_aligned else torch.cat(chunks)
