"""Runs a Megatron-Core job of four CPU ranks, which saves and loads checkpoints as it is told.

Usage: megatron_job.py DIRECTORY TASKS, where TASKS is a JSON list of the fields of `Task`.
Every task leaves NAME/live, in which Megatron itself has laid out by parameter the weights and the
optimizer state that were in memory.
"""

import argparse
import dataclasses
import gc
import json
import multiprocessing
import multiprocessing.connection
import os
import queue
import sys
import warnings
from pathlib import Path

warnings.simplefilter("ignore")

import numpy as np  # noqa: E402
import torch  # noqa: E402
from megatron.core import dist_checkpointing, parallel_state  # noqa: E402
from megatron.core.dist_checkpointing.dict_utils import nested_values  # noqa: E402
from megatron.core.dist_checkpointing.mapping import ShardedObject  # noqa: E402
from megatron.core.dist_checkpointing.optimizer import make_sharded_optimizer_tensor  # noqa: E402
from megatron.core.dist_checkpointing.strategies import filesystem_async  # noqa: E402
from megatron.core.distributed import (  # noqa: E402
    DistributedDataParallel,
    DistributedDataParallelConfig,
)
from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec  # noqa: E402
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer  # noqa: E402
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402

RANKS = 4
ITERATION = 7


@dataclasses.dataclass
class Task:
    name: str
    # Each entry is "legacy" or the name of an optimizer format.
    save: list[str] = dataclasses.field(default_factory=list)
    load: str | None = None
    tp: int = 1
    pp: int = 1
    vpp: int | None = None
    ep: int = 1
    layers: int = 4
    last_stage_layers: int | None = None
    hidden: int = 24
    ffn: int = 36
    vocabulary: int = 48
    experts: int | None = None
    gpt2: bool = False  # GPT-2 has biases, LayerNorm, GELU, learned positions and a tied head.
    engine_order: bool = False
    bucket_size: int | None = None
    distributed: bool = True
    random_state: bool = False


def without_cuda(make):
    def call(*args, **options):
        return make(*args, **options | ({"device": "cpu"} if "device" in options else {}))

    return call


def run_on_cpu():
    torch.tensor = without_cuda(torch.tensor)
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    plain_type = torch.Tensor.type
    torch.Tensor.type = lambda tensor, *args: (
        plain_type(tensor, *args) if args else plain_type(tensor).replace("torch.", "torch.cuda.")
    )


def load_with_torchs_adam():
    """Lets Megatron load into torch's Adam, whose state has a step that the GPU optimizers lack."""
    set_states = DistributedOptimizer._set_main_param_and_optimizer_states

    def keeping_the_step(optimizer, parameter, tensors):
        step = optimizer._get_main_param_and_optimizer_states(parameter)["step"]
        set_states(optimizer, parameter, tensors | {"step": step})

    DistributedOptimizer._set_main_param_and_optimizer_states = keeping_the_step


def register_as_transformer_engine(layer):
    """Orders the modules of `layer` as Transformer Engine, which needs a GPU, would.

    Its first norm lies inside linear_qkv, and so between the two projections.
    """
    attention = layer.self_attention
    attention._modules = {
        "linear_proj": attention.linear_proj,
        "norm": layer.input_layernorm,
    } | attention._modules
    layer.submodules_config.sharded_state_dict_keys_map["self_attention.norm."] = (
        "self_attention.linear_qkv.layer_norm_"
    )
    del layer._modules["input_layernorm"]


def build_model(task, config, stage):
    first = parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage)
    last = parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage)
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(num_experts=task.experts, normalization=config.normalization),
        vocab_size=task.vocabulary,
        max_sequence_length=10,
        pre_process=first,
        post_process=last,
        share_embeddings_and_output_weights=task.gpt2,
        position_embedding_type="learned_absolute" if task.gpt2 else "none",
        vp_stage=stage,
    ).bfloat16()
    for layer in model.decoder.layers if task.engine_order else []:
        register_as_transformer_engine(layer)
    return model


def build(task):
    config = TransformerConfig(
        num_layers=task.layers,
        hidden_size=task.hidden,
        ffn_hidden_size=task.ffn,
        num_attention_heads=8 if task.hidden % 16 == 0 else 4,
        num_query_groups=None if task.gpt2 else 4 if task.hidden % 16 == 0 else 2,
        normalization="LayerNorm" if task.gpt2 else "RMSNorm",
        add_bias_linear=task.gpt2,
        gated_linear_unit=not task.gpt2,
        num_moe_experts=task.experts,
        tensor_model_parallel_size=task.tp,
        pipeline_model_parallel_size=task.pp,
        virtual_pipeline_model_parallel_size=task.vpp,
        expert_model_parallel_size=task.ep,
        num_layers_in_last_pipeline_stage=task.last_stage_layers,
        use_cpu_initialization=True,
        bf16=True,
        params_dtype=torch.bfloat16,
        pipeline_dtype=torch.bfloat16,
    )
    stages = range(task.vpp) if task.vpp else [None]
    models = [build_model(task, config, stage) for stage in stages]
    buckets = DistributedDataParallelConfig(
        use_distributed_optimizer=task.distributed,
        grad_reduce_in_fp32=True,
        overlap_grad_reduce=task.bucket_size is not None,
        bucket_size=task.bucket_size,
    )
    optimizer = get_megatron_optimizer(
        OptimizerConfig(lr=1e-3, bf16=True, use_distributed_optimizer=task.distributed),
        [DistributedDataParallel(config, buckets, model) for model in models],
    )
    return models, optimizer


def sharded_models(models):
    if len(models) == 1:
        return {"model": models[0].sharded_state_dict()}
    return {f"model{i}": model.sharded_state_dict() for i, model in enumerate(models)}


def parameters(models):
    """Yields each parameter with Megatron's description of its place in the checkpoint."""
    for sharded in nested_values(sharded_models(models)):
        if isinstance(sharded.data, torch.nn.Parameter):
            yield sharded.data, sharded


def local_state(optimizer, parameter):
    """Returns this rank's range of `parameter`, with its master weights and optimizer state."""
    for one in optimizer.chained_optimizers:
        if hasattr(one, "float16_groups"):
            if any(parameter is p for group in one.float16_groups for p in group):
                master = parameter.main_param
                return slice(None), master, one.optimizer.state[master]
        elif parameter in one.model_param_group_index_map:
            group, index = one.model_param_group_index_map[parameter]
            master = one.optimizer.param_groups[group]["params"][index]
            held = one._get_model_param_range_map(parameter)["param"]
            return slice(held.start, held.end), master, one.optimizer.state[master]
    return None


def pretend_to_train(models, optimizer):
    """Gives each parameter its own values, the same in all replicas.

    The norms' weights all round to 1, as early in a real run, so only their order tells them apart.
    """
    for parameter, sharded in parameters(models):
        built = sharded.build() if hasattr(sharded, "build") else [sharded]
        place = (sharded.key, next(iter(nested_values(built))).global_offset)
        random = torch.Generator().manual_seed(int.from_bytes(repr(place).encode()) % (2**61 - 1))
        values, mean, square = torch.rand(3, parameter.numel(), generator=random)
        if "norm" in sharded.key and sharded.key.endswith("weight"):
            values = 1 + values / 1024
        parameter.data.copy_(values.view_as(parameter))
        if local := local_state(optimizer, parameter):
            held, master, state = local
            master.data.copy_(values[held].view_as(master))
            state["step"] = torch.tensor(float(ITERATION))
            state["exp_avg"] = mean[held].view_as(master).clone()
            state["exp_avg_sq"] = square[held].view_as(master).clone()


def forget(models, optimizer):
    for parameter, _ in parameters(models):
        parameter.data.zero_()
        if local := local_state(optimizer, parameter):
            for values in [local[1], *local[2].values()]:
                values.data.zero_()


def live_state(task, models, optimizer):
    tensors = {}
    for parameter, sharded in parameters(models):
        whole = torch.zeros(3, parameter.numel())
        if local := local_state(optimizer, parameter):
            held, master, state = local
            assert state["step"] > 0
            for row, values in zip(
                whole, [master, state["exp_avg"], state["exp_avg_sq"]], strict=True
            ):
                row[held] = values.detach().flatten()
        if task.distributed:
            is_dense = getattr(parameter, "allreduce", True)
            group = (
                parallel_state.get_data_parallel_group()
                if is_dense
                else parallel_state.get_expert_data_parallel_group()
            )
            torch.distributed.all_reduce(whole, group=group)
        names = ["param" if task.distributed else "fp32_param", "exp_avg", "exp_avg_sq"]
        for name, row in zip(names, whole, strict=True):
            tensors[len(tensors)] = make_sharded_optimizer_tensor(
                sharded, row.view_as(parameter).clone(), f"optimizer.state.{name}"
            )
    return sharded_models(models) | {"state": tensors}


def common_state(task):
    args = argparse.Namespace(
        num_layers=task.layers,
        num_experts=task.experts,
        tensor_model_parallel_size=task.tp,
        pipeline_model_parallel_size=task.pp,
        virtual_pipeline_model_parallel_size=task.vpp,
        expert_model_parallel_size=task.ep,
        untie_embeddings_and_output_weights=not task.gpt2,
        use_distributed_optimizer=task.distributed,
        params_dtype=torch.bfloat16,
    )
    return {"args": args, "checkpoint_version": 3.0, "iteration": ITERATION}


def save_sharded(state, path, metadata=None):
    path.mkdir(parents=True, exist_ok=True)
    torch.distributed.barrier()
    dist_checkpointing.save(state, str(path), content_metadata=metadata)


def save_legacy(task, models, optimizer, iteration):
    """Names and fills the files as Megatron-LM's training code does, which is not on PyPI."""
    name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02}"
    if task.pp > 1:
        name += f"_{parallel_state.get_pipeline_model_parallel_rank():03}"
    if task.ep > 1:
        name += f"_{parallel_state.get_expert_model_parallel_rank():03}"
    (iteration / name).mkdir(parents=True, exist_ok=True)
    if task.distributed:
        optimizer.save_parameter_state(str(iteration / name / "distrib_optim.pt"))
    state = common_state(task) | {"optimizer": optimizer.state_dict()}
    state["rng_state"] = [{"torch_rng_state": torch.get_rng_state()}]
    for i, model in enumerate(models):
        state[f"model{i}" if task.vpp else "model"] = model.state_dict_for_save_checkpoint()
    if parallel_state.get_expert_data_parallel_rank() == 0:
        torch.save(state, iteration / name / "model_optim_rng.pt")


def save(task, models, optimizer, run, kind):
    iteration = run / f"iter_{ITERATION:07}"
    if kind == "legacy":
        save_legacy(task, models, optimizer, iteration)
    else:
        metadata = {"chained_optim_avoid_prefix": True}
        if task.distributed:
            metadata["distrib_optim_sharding_type"] = kind
        state = sharded_models(models)
        state["optimizer"] = optimizer.sharded_state_dict(state, metadata=dict(metadata))
        save_sharded(state | common_state(task), iteration, metadata)
    (run / "latest_checkpointed_iteration.txt").write_text(str(ITERATION))


def load(task, models, optimizer):
    tracked = (Path(task.load) / "latest_checkpointed_iteration.txt").read_text()
    path = f"{task.load}/{tracked if tracked == 'release' else f'iter_{int(tracked):07}'}"
    wanted = sharded_models(models)
    metadata = dist_checkpointing.load_content_metadata(path)
    wanted["optimizer"] = optimizer.sharded_state_dict(wanted, is_loading=True, metadata=metadata)
    if task.random_state:
        place = (0, parallel_state.get_tensor_model_parallel_rank())
        replica = parallel_state.get_data_parallel_rank()
        wanted["rng_state"] = ShardedObject("rng_state", None, (1, task.tp), place, replica)
    state = dist_checkpointing.load(wanted, path, strict="raise_unexpected")
    if task.random_state:
        np.random.set_state(state["rng_state"][0]["np_rng_state"])
        torch.set_rng_state(state["rng_state"][0]["torch_rng_state"])
    assert isinstance(state["args"], argparse.Namespace)
    assert state["args"].tensor_model_parallel_size == task.tp
    assert state["args"].pipeline_model_parallel_size == task.pp
    for i, model in enumerate(models):
        model.load_state_dict(state[f"model{i}" if task.vpp else "model"])
    optimizer.load_state_dict(state["optimizer"])


def run_task(task, directory):
    parallel_state.initialize_model_parallel(
        task.tp, task.pp, task.vpp, expert_model_parallel_size=task.ep
    )
    models, optimizer = build(task)
    pretend_to_train(models, optimizer)
    if task.load:
        forget(models, optimizer)
        load(task, models, optimizer)
    for kind in task.save:
        save(task, models, optimizer, directory / task.name / kind, kind)
    save_sharded(live_state(task, models, optimizer), directory / task.name / "live")
    parallel_state.destroy_model_parallel()


def run_rank(rank, directory, tasks, run):
    torch.set_num_threads(1)
    # Megatron would spawn a server for this queue, and import everything again in that server.
    filesystem_async._results_queue = queue.Queue()
    store = torch.distributed.FileStore(str(directory / "store"), RANKS)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    for task in tasks:
        run(Task(**task), directory)
    torch.distributed.barrier()


def main(directory, tasks, run=run_task):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    run_on_cpu()
    load_with_torchs_adam()
    gc.freeze()  # Megatron collects garbage at every save.
    # The ranks are forked, so that the imports are paid for once.
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(i, directory, tasks, run)) for i in range(RANKS)]
    for rank in ranks:
        rank.start()
    while running := [rank for rank in ranks if rank.exitcode is None]:
        multiprocessing.connection.wait([rank.sentinel for rank in running])
        if any(rank.exitcode for rank in ranks):
            for rank in running:
                rank.kill()
    return int(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), json.loads(sys.argv[2])))
