"""Runs Megatron-Core's own model classes on the CPU, on one rank.

Usage: megatron_forward.py CASE...

Each CASE is a directory with megatron/, a checkpoint; tensors.safetensors, its tensors; and
batch.safetensors. The model is built from the stored arguments, and says itself which part of which
tensor each parameter is. Its logits go to logits.safetensors.
"""

import contextlib
import dataclasses
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.models.bert.bert_layer_specs import bert_layer_local_spec
from megatron.core.models.bert.bert_model import BertModel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.T5 import T5Model, t5_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from safetensors.torch import load_file, save_file


def tanh_gelu(x):
    return F.gelu(x, approximate="tanh")


def config_from(args):
    fields = {field.name for field in dataclasses.fields(TransformerConfig)}
    settings = {name: value for name, value in vars(args).items() if name in fields}
    activation = F.silu if args.swiglu else F.gelu
    feed_forward = getattr(args, "feed_forward_proj", None)
    if getattr(args, "bias_gelu_fusion", False) or feed_forward == "gated-gelu":
        activation = tanh_gelu
    settings.setdefault("gated_linear_unit", args.swiglu)
    return TransformerConfig(
        **settings,
        activation_func=F.relu if feed_forward == "relu" else activation,
        num_moe_experts=getattr(args, "num_experts", None),
        use_cpu_initialization=True,
    )


class BiasedAttention(torch.nn.Module):
    """Attention with T5's bias, which only Transformer Engine's takes.

    Like that one, it has no parameters.
    """

    def __init__(self, config, **_):
        super().__init__()
        self.scale = config.softmax_scale

    def forward(self, query, key, value, mask, attention_bias=None, **_):
        scores = torch.einsum("sbhd,tbhd->bhst", query, key) * self.scale
        scores = scores if attention_bias is None else scores + attention_bias
        weights = scores.masked_fill(mask, -torch.inf).softmax(-1)
        return torch.einsum("bhst,tbhd->sbhd", weights, value).flatten(2)


def t5_stack(layer, count):
    parts = layer.submodules
    for attention in [parts.self_attention, parts.cross_attention]:
        if hasattr(attention, "submodules"):
            attention.submodules.core_attention = BiasedAttention
    return TransformerBlockSubmodules([layer] * count, layer_norm=WrappedTorchNorm)


def fill(model, tensors):
    """Fills `model` from `tensors`.

    Every parameter must be there, and every tensor but the carried ones must be used.
    """
    used = set()
    for entry in model.sharded_state_dict().values():
        for shard in entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]:
            if not isinstance(shard, ShardedTensor):
                continue
            assert tensors[shard.key].shape == shard.global_shape, shard.key
            shard.data.copy_(tensors[shard.key][shard.global_slice()])
            used.add(shard.key)
    unused = {name for name in tensors.keys() - used if not name.startswith("hf_extra.")}
    assert unused <= {"decoder.layers.pre_mlp_layernorm.weight"}, unused
    return model.eval()


def logits_of(args, tensors, batch):
    config = config_from(args)
    common = {
        "vocab_size": args.padded_vocab_size,
        "max_sequence_length": args.max_position_embeddings,
        "position_embedding_type": args.position_embedding_type,
        "share_embeddings_and_output_weights": not args.untie_embeddings_and_output_weights,
    }
    ids = batch["input_ids"]
    future = torch.ones(1, 1, ids.shape[1], ids.shape[1], dtype=torch.bool).triu(1)
    if args.position_embedding_type == "relative":
        model = T5Model(
            dataclasses.replace(config, num_layers=args.decoder_num_layers),
            config,
            t5_stack(t5_spec.encoder_model_with_local_spec(), args.encoder_num_layers),
            t5_stack(t5_spec.decoder_model_with_local_spec(), args.decoder_num_layers),
            relative_attention_num_buckets=args.relative_attention_num_buckets,
            relative_attention_max_distance=args.relative_attention_max_distance,
            **common,
        )
        unmasked = torch.zeros_like(future)
        logits = fill(model, tensors)(ids, batch["decoder_input_ids"], unmasked, future, unmasked)
        return logits * (args.hidden_size**-0.5 if args.scale_decoder_outputs else 1)
    if hasattr(args, "bert_binary_head"):
        model = BertModel(config, 0, bert_layer_local_spec, add_binary_head=False, **common)
        return fill(model, tensors)(ids, torch.ones_like(ids))[0]
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(config.num_moe_experts, normalization=args.normalization),
        rotary_base=getattr(args, "rotary_base", 10000),
        rope_scaling=getattr(args, "use_rope_scaling", False),
        rope_scaling_factor=getattr(args, "rope_scaling_factor", 8),
        seq_len_interpolation_factor=getattr(args, "rotary_seq_len_interpolation_factor", None),
        **common,
    )
    mask = None if config.window_size else future
    return fill(model, tensors)(ids, torch.arange(ids.shape[1]).expand_as(ids), mask)


def on_cpu(function):
    return lambda *args, **options: function(*args, **options | {"device": "cpu"})


def main():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch.cuda.current_device = lambda: "cpu"
    torch.ones = on_cpu(torch.ones)
    tensor_parallel.get_cuda_rng_tracker = lambda: mock.Mock(fork=contextlib.nullcontext)
    moe_utils.te_general_gemm = None  # Megatron leaves it undefined without Transformer Engine.
    parallel_state.initialize_model_parallel()
    for case in map(Path, sys.argv[1:]):
        [common] = case.glob("megatron/*/common.pt")
        args = torch.load(common, weights_only=False)["args"]
        tensors, batch = (load_file(case / f"{name}.safetensors") for name in ["tensors", "batch"])
        with torch.no_grad():
            logits = logits_of(args, tensors, batch)
        save_file({"logits": logits.contiguous()}, case / "logits.safetensors")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
