"""Inspects an Accelerator, for the adapters of both Accelerate and transformers' Trainer."""

from typing import Any

import accelerate
from accelerate.optimizer import AcceleratedOptimizer

from shardkeep._adapters import _libraries
from shardkeep._base._errors import UnsupportedError
from shardkeep._checkpoint import open as open_checkpoint
from shardkeep._saving._selection import exactly
from shardkeep._state._modules import ModuleState

_OWN_STATE = {
    "DEEPSPEED": "DeepSpeed keeps the optimizer's state to itself",
    "MEGATRON_LM": "Megatron-LM keeps the optimizer's state to itself",
    "XLA": "XLA's tensors cannot be read where they lie",
}


def check(accelerator: Any, saves_on_each_node: bool = False) -> None:
    """Raises unless Shardkeep can save all that `accelerator` trains."""
    _libraries.require(
        accelerate,
        (1, 16),  # Older ones misplace a resumed loader.
        "1.16.0",
        {
            "Accelerator.save_state": "self output_dir",
            "Accelerator.load_state": "self input_dir",
            "Accelerator.prepare_data_loader": "self data_loader",
            "data_loader.DataLoaderShard.__init__": "self dataset device rng_types "
            "synchronized_generator skip_batches use_stateful_dataloader",
            "data_loader.SkipBatchSampler": "batch_sampler skip_batches",
        },
    )
    kind, advice = accelerator.distributed_type.value, "Leave enable() out."
    if kind in _OWN_STATE:
        cause = _OWN_STATE[kind]
    elif kind == "FSDP" and not accelerator.is_fsdp2:
        cause, advice = "FSDP1's flat parameters belong to one layout", "Set fsdp_version to 2."
    elif accelerator.device.type not in ("cpu", "cuda"):
        cause = f"the generators of the device {accelerator.device.type!r} would not be saved"
    elif saves_on_each_node or accelerator.project_configuration.save_on_each_node:
        cause, advice = "save_on_each_node is set", "Save to storage that all ranks share."
    else:
        return
    raise UnsupportedError(f"Shardkeep cannot save this job, since {cause}. {advice}")


def bare_optimizer(optimizer: Any) -> Any:
    """Returns `optimizer` without Accelerate's wrappers."""
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def bare_model(accelerator: Any, model: Any) -> Any:
    """Returns `model` without the wrappers of DDP and torch.compile."""
    return accelerator.unwrap_model(model, keep_torch_compile=False)


def has_scaler(path: str) -> bool:
    """Returns whether the checkpoint at `path` has a gradient scaler.

    A run that changes to float16 begins with a new scaler, as it does under the trainers.
    """
    return any(name.startswith("scaler.") for name in open_checkpoint(path))


def buffer_patterns(parent: str, model: Any) -> list[str]:
    """Returns `take_first` patterns for the buffers of the model that is stored as `parent`.

    The first rank's copy of a buffer is all that the trainers keep in their own checkpoints.
    """
    return [exactly(f"{parent}.{name}") for name in ModuleState(model).buffer_names()]


def replica_of(accelerator: Any) -> int:
    """Returns a number that the ranks of one tensor-parallel group share, and no others."""
    config = accelerator.parallelism_config
    return int(accelerator.process_index // (config.tp_size if config else 1))
