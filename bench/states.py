"""The training states that are saved and loaded, as DTensors over two ranks."""

import os
from collections.abc import Sequence
from typing import TypeAlias

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

RANKS = 2
KINDS = {
    "model": torch.bfloat16,
    "master": torch.float32,
    "exp_avg": torch.float32,
    "exp_avg_sq": torch.float32,
}

Shapes: TypeAlias = dict[str, Sequence[int]]


def gpt2(layers: int = 12) -> Shapes:
    """Returns GPT-2's shapes, 124M with 12 layers. The vocabulary is even so JAX can cut it."""
    width = 768
    shapes: Shapes = {"wte.weight": (50258, width), "wpe.weight": (1024, width)}
    matrices = {"c_attn": (1, 3), "attn_proj": (1, 1), "c_fc": (1, 4), "mlp_proj": (4, 1)}
    for layer in range(layers):
        for name, (rows, columns) in matrices.items():
            shapes[f"h.{layer}.{name}.weight"] = rows * width, columns * width
            shapes[f"h.{layer}.{name}.bias"] = (columns * width,)
    norms = ["ln_f", *(f"h.{layer}.ln_{n}" for layer in range(layers) for n in (1, 2))]
    return shapes | {f"{norm}.{part}": (width,) for norm in norms for part in ("weight", "bias")}


def size_bytes(shapes: Shapes) -> int:
    elements = sum(torch.Size(shape).numel() for shape in shapes.values())
    return elements * sum(dtype.itemsize for dtype in KINDS.values())


def gpt2_of_about(wanted_bytes: float) -> Shapes:
    fixed = size_bytes(gpt2(0))
    return gpt2(round((wanted_bytes - fixed) / (size_bytes(gpt2(1)) - fixed)))


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def tiny() -> Shapes:
    """Returns the shapes for a state of 50,000 tensors of 256 elements."""
    return {f"experts.{number}.weight": (16, 16) for number in range(50_000 // len(KINDS))}


class State:
    """A training state whose matrices are cut along `matrix_dim`. Any cut has the same values."""

    def __init__(self, shapes: Shapes, matrix_dim: int = 0) -> None:
        mesh = init_device_mesh("cpu", (RANKS,))
        most = max(torch.Size(shape).numel() for shape in shapes.values()) + len(shapes)
        generator = torch.Generator().manual_seed(0)
        self.nested: dict[str, dict[str, DTensor]] = {kind: {} for kind in KINDS}
        self.shards: dict[str, torch.Tensor] = {}
        for kind, dtype in KINDS.items():
            noise = torch.randn(most, generator=generator).to(dtype)
            for number, (name, shape) in enumerate(shapes.items()):
                whole = noise[number : number + torch.Size(shape).numel()].view(shape)
                dim = matrix_dim if len(shape) == 2 else 0
                local = whole.chunk(RANKS, dim)[dist.get_rank()]
                local = local.clone(memory_format=torch.contiguous_format)
                self.shards[f"{kind}.{name}"] = local
                self.nested[kind][name] = DTensor.from_local(
                    local, mesh, [Shard(dim)], shape=whole.shape, stride=whole.stride()
                )
        self.size_bytes = sum(tensor.nbytes for tensor in self.shards.values())
        self._sums = self._sum()

    def _sum(self) -> list[int]:
        return [int(each.view(-1).view(torch.int64).sum()) for each in self.shards.values()]

    def clear(self) -> None:
        for tensor in self.shards.values():
            tensor.zero_()

    def is_intact(self) -> bool:
        return self._sum() == self._sums
