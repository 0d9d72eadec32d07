"""GPT-2 in plain PyTorch, for the GPU benchmarks.

It calls SDPA with `is_causal` and no mask, so PyTorch takes its fastest attention. Its parameters
have transformers' names.
"""

import time
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from gpu_setting import Shape


class _Block(nn.Module):
    def __init__(self, shape: Shape, dropout: float) -> None:
        super().__init__()
        width = shape.width
        self.heads, self.dropout = shape.heads, dropout
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.ModuleDict(
            {"c_attn": nn.Linear(width, 3 * width), "c_proj": nn.Linear(width, width)}
        )
        self.mlp = nn.ModuleDict(
            {"c_fc": nn.Linear(width, 4 * width), "c_proj": nn.Linear(4 * width, width)}
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            each.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for each in self.attn["c_attn"](self.ln_1(x)).chunk(3, -1)
        )
        mixed = functional.scaled_dot_product_attention(
            query, key, value, dropout_p=self.dropout, is_causal=True
        )
        projected = self.attn["c_proj"](mixed.transpose(1, 2).flatten(2))
        x = x + functional.dropout(projected, self.dropout)
        hidden = functional.gelu(self.mlp["c_fc"](self.ln_2(x)), approximate="tanh")
        return x + functional.dropout(self.mlp["c_proj"](hidden), self.dropout)


class Gpt2(nn.Module):
    def __init__(self, shape: Shape, dropout: float = 0) -> None:
        super().__init__()
        self.dropout = dropout
        self.wte = nn.Embedding(shape.vocabulary, shape.width)
        self.wpe = nn.Embedding(shape.length, shape.width)
        self.h = nn.Sequential(*(_Block(shape, dropout) for _ in range(shape.layers)))
        self.ln_f = nn.LayerNorm(shape.width)
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """Returns the loss of predicting each next token of `ids`, whose rows are full length."""
        x = functional.dropout(self.wte(ids) + self.wpe.weight, self.dropout)
        logits = functional.linear(self.ln_f(self.h(x)), self.wte.weight)
        labels = functional.pad(ids[:, 1:], (0, 1), value=-100)
        return functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())

    def transformers_weights(self) -> dict[str, torch.Tensor]:
        """Returns the weights on the CPU as transformers has them, with the blocks' transposed."""
        return {
            f"transformer.{name}": (
                weight.T.contiguous() if name.startswith("h.") and weight.dim() == 2 else weight
            ).cpu()
            for name, weight in self.state_dict().items()
        }


def milliseconds(work: Callable[[], object], device: str, repeats: int = 1) -> float:
    """Returns the mean time of calls of `work`, until the current stream has done what they queue.

    Other streams may still be busy then, as they are during a background copy.
    """
    wait = torch.cuda.current_stream().synchronize if device == "cuda" else torch.cpu.synchronize
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return 1000 * (time.perf_counter() - start) / repeats
