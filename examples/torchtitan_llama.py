"""A tiny Llama for torchtitan's trainer, which Shardkeep saves and resumes.

From the repository's root:

    torchrun --nproc-per-node 2 -m torchtitan.train --module examples.torchtitan_llama \\
        --config tiny_llama --override.imports shardkeep.torchtitan.checkpointer

The last option is all that Shardkeep needs. This file is an ordinary configuration of torchtitan's,
with stand-ins that let its trainer run on torch 2.13, and where there is no GPU.
"""

import sys
import types
from pathlib import Path
from typing import Any

import datasets
import torch
from torch.distributed.fsdp import FSDPModule
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.hf_datasets import DatasetConfig, text_datasets
from torchtitan.models.common.attention import ScaledDotProductAttention
from torchtitan.models.llama3.config_registry import llama3_debugmodel

EXAMPLES = Path(__file__).parent


def read_lines(path: str) -> Any:
    return datasets.Dataset.from_dict({"text": Path(path).read_text().splitlines()})


def tiny_llama() -> Any:
    text_datasets.DATASETS["lines"] = DatasetConfig(
        path=str(EXAMPLES / "data/text.txt"),
        loader=read_lines,
        sample_processor=lambda sample: sample["text"],
    )
    config = llama3_debugmodel()
    del config.model_spec.model.layers[2:]
    config.hf_assets_path = str(EXAMPLES / "models/gpt2")
    config.dump_folder = "examples/runs/torchtitan"
    config.dataloader.dataset = "lines"
    config.training.local_batch_size = 2
    config.training.seq_len = 16
    config.training.steps = 6
    config.debug.seed = 1
    config.checkpoint = CheckpointManager.Config(
        enable=True, interval=2, keep_latest_k=2, async_mode="async", last_save_model_only=False
    )
    if not hasattr(torch.distributed, "set_timeout"):
        use_older_torch(config)
    if not torch.accelerator.is_available():
        use_cpus(config)
    return config


def use_older_torch(config: Any) -> None:
    """Avoids the two things in torchtitan 0.3 that need a later torch than 2.13."""
    config.parallelism.spmd_backend = "partial_dtensor"
    vars(torch.distributed)["set_timeout"] = torch.distributed.distributed_c10d._set_pg_timeout


def use_cpus(config: Any) -> None:
    """Makes torchtitan compute on CPUs and talk over Gloo, which it has no option for."""
    # torchtitan calls these functions on its device module, and torch.cpu lacks most of them.
    cpu = types.SimpleNamespace(
        set_device=lambda _: None,
        current_device=lambda: 0,
        synchronize=lambda: None,
        empty_cache=lambda: None,
        reset_peak_memory_stats=lambda: None,
        memory_stats=lambda _: {},
        get_device_name=lambda _: "CPU",
        get_device_properties=lambda _: types.SimpleNamespace(total_memory=2**40),
    )
    stand_ins = {"device_type": "cpu", "device_module": cpu}
    for name, module in list(sys.modules.items()):
        if name.startswith("torchtitan."):
            vars(module).update({k: v for k, v in stand_ins.items() if k in vars(module)})
    config.training.disable_cuda_graphs = True
    config.training.mixed_precision_param = "float32"
    # torchtitan sums gradients with a factor of 1, and Gloo has no sum with a factor.
    parallelize = config.model_spec.parallelize_fn

    def parallelize_with_plain_sums(*args: Any, **kwargs: Any) -> Any:
        model = parallelize(*args, **kwargs)
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(True)
        return model

    config.model_spec.parallelize_fn = parallelize_with_plain_sums
    # FlexAttention has no backward pass on CPUs.
    for layer in config.model_spec.model.layers:
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
