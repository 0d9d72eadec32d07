"""Times PyTorch on GPU 0 at what gpu_trainer.py times for the built-in trainer.

`adam` times the fused AdamW. `step` times a step of GPT-2 124M, and `dropout` one with dropout. The
model is compiled as one graph. Its weights and AdamW's moments are bf16, which is PyTorch's fastest
way, while our trainer keeps FP32 master weights and moments.
"""

import math
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from gpu_gpt2 import Gpt2, milliseconds
from gpu_setting import SMALL, Setting, parse, print_figure
from gpu_trainer import DROPOUT, batch_of, steps_per_round, train


def measure_adam(setting: Setting) -> None:
    count = setting.shape(SMALL).parameters()
    weights = torch.randn(count, device=setting.device, requires_grad=True)
    weights.grad = torch.randn_like(weights)
    optimizer = torch.optim.AdamW([weights], weight_decay=0.1, fused=True)
    times = [milliseconds(optimizer.step, setting.device, 20) for _ in range(1 + setting.rounds)]
    moved = 7 * weights.nbytes  # A step reads four vectors, and writes three.
    print_figure("PyTorch's fused AdamW", (moved / time / 1e6 for time in times[1:]), "GB/s")


def require_same_step(setting: Setting, weights: object, loss: float, grad_norm: float) -> None:
    """Fails unless our trainer's first step from `weights` has this loss and gradient norm."""
    with tempfile.TemporaryDirectory(dir=setting.storage) as directory:
        torch.save(weights, path := Path(directory, "weights.pt"))
        (ours,) = train(setting, {"model.from": path, "train.steps": 1})
    found = (
        f"the first step's loss and gradient norm are {ours['loss']:.4f} and "
        f"{ours['grad_norm']:.4f} in our trainer, and {loss:.4f} and {grad_norm:.4f} in PyTorch"
    )
    # Both sides round every activation to bf16, and PyTorch also rounds the norm.
    if not (
        abs(ours["loss"] - loss) < 0.02 and math.isclose(ours["grad_norm"], grad_norm, rel_tol=0.05)
    ):
        raise SystemExit(f"The two do not compute the same step: {found}.")
    print(f"The two compute the same step: {found}.")


def measure_step(setting: Setting, name: str, dropout: float) -> None:
    torch.manual_seed(0)
    with torch.device(setting.device):
        model = Gpt2(setting.shape(SMALL), dropout).bfloat16()
    weights = {key: value.clone() for key, value in model.transformers_weights().items()}
    ids = torch.from_numpy(batch_of(setting)).to(setting.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.1, fused=True)
    # On a CPU, Inductor would need a C++ compiler. The other back end traces the same graph.
    backend = "aot_eager" if setting.is_rehearsal else "inductor"
    compiled = torch.compile(model, backend=backend, fullgraph=True)

    def step() -> tuple[torch.Tensor, torch.Tensor]:
        loss = compiled(ids)
        loss.backward()
        grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach(), grad_norm

    loss, grad_norm = (each.item() for each in step())
    steps = steps_per_round(setting)
    times = [milliseconds(step, setting.device, steps) for _ in range(1 + setting.rounds)]
    print_figure(name, times[1:], "ms", f"{ids.numel()} tokens, compiled by {backend}")
    if dropout == 0:  # The two sides draw different masks.
        torch.cuda.empty_cache()
        require_same_step(setting, weights, loss, grad_norm)


def main() -> None:
    measures: dict[str, Callable[[Setting], None]] = {
        "adam": measure_adam,
        "step": lambda setting: measure_step(setting, "PyTorch's step", 0.0),
        "dropout": lambda setting: measure_step(setting, "PyTorch's step with dropout", DROPOUT),
    }
    setting = parse(__doc__, measures)
    for name in setting.names:
        measures[name](setting)


if __name__ == "__main__":
    main()
