"""Reads and writes ranges of the row-major bytes of a tensor that has any strides.

These functions only queue work on the current stream. Values are moved as integers, so that every
bit is kept, also of dtypes for which torch has no kernels.
"""

from collections.abc import Iterator, Mapping

import torch

# The bytes of a strided tensor are gathered or scattered on its GPU in chunks of at most this size.
CHUNK_BYTES = 16 << 20

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # Keys are widths.
# torch.cat keeps every bit of these in all versions of torch.
_JOINED_AS_THEY_ARE = frozenset({torch.float32, torch.bfloat16, torch.float16, torch.int64})


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the bits of the values of `tensor`. That is a view, unless a negation is pending."""
    return tensor.resolve_conj().resolve_neg().view(INTEGERS[tensor.itemsize])


def clones(tensors: Mapping[int, torch.Tensor]) -> dict[int, torch.Tensor]:
    """Returns for each of `tensors` a new one with the same row-major bytes, in any shape.

    Most share one kernel, since to launch one costs more than to copy a small tensor.
    """
    made: dict[int, torch.Tensor] = {}
    groups: dict[tuple[int, torch.dtype], dict[int, torch.Tensor]] = {}
    for number, tensor in tensors.items():
        if tensor.dtype in _JOINED_AS_THEY_ARE and _is_dense(tensor):
            group = groups.setdefault((tensor.get_device(), tensor.dtype), {})
            group[number] = tensor if tensor.ndim == 1 else tensor.view(-1)
        else:
            made[number] = as_integers(tensor).clone()
    for group in groups.values():
        flat = list(group.values())
        joined = torch.cat(flat).split_with_sizes([each.numel() for each in flat])
        made.update(zip(group, joined, strict=True))
    return made


def read(tensor: torch.Tensor, begin: int, end: int) -> Iterator[torch.Tensor]:
    """Yields the bytes from `begin` to `end`, as consecutive dense tensors on the same GPU."""
    if _is_dense(tensor):
        yield _bytes_of(tensor)[begin:end]
        return
    width = tensor.itemsize
    at = begin - begin % width
    for box in _boxes(tensor, begin // width, -(-end // width)):
        yield _bytes_of(as_integers(box).contiguous())[max(begin - at, 0) : end - at]
        at += box.nbytes


def write(tensor: torch.Tensor, begin: int, host: torch.Tensor) -> None:
    """Copies `host`, the pinned bytes of whole elements, to the bytes from `begin` on."""
    end = begin + len(host)
    if _is_dense(tensor):
        _bytes_of(tensor)[begin:end].copy_(host, non_blocking=True)
        return
    for box in _boxes(tensor, begin // tensor.itemsize, end // tensor.itemsize):
        dense = box.new_empty(box.nbytes, dtype=torch.uint8)
        dense.copy_(host[: box.nbytes], non_blocking=True)
        target = box if box.is_conj() or box.is_neg() else as_integers(box)
        target.copy_(dense.view(target.dtype).view(box.shape))
        host = host[box.nbytes :]


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _bytes_of(dense: torch.Tensor) -> torch.Tensor:
    # Unlike view(-1), this raises if the tensor's storage has been freed, as FSDP does.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _boxes(tensor: torch.Tensor, begin: int, end: int) -> Iterator[torch.Tensor]:
    """Yields views of at most CHUNK_BYTES that hold the elements from `begin` to `end` in order."""
    if end - begin == tensor.numel() and tensor.nbytes <= CHUNK_BYTES:
        yield tensor
        return
    row = tensor.numel() // len(tensor)
    while begin < end:
        index, skipped = divmod(begin, row)
        rows = min((end - begin) // row, CHUNK_BYTES // (row * tensor.itemsize))
        if rows and not skipped:
            yield tensor[index : index + rows]
            begin += rows * row
        else:
            taken = min(row - skipped, end - begin)
            yield from _boxes(tensor[index], skipped, skipped + taken)
            begin += taken
