"""Trains a small model with the real DeepSpeed, on the CPU and over loopback.

    python deepspeed_job.py --save DIR --ranks 4 --stage 2 --vocab 32000 --hidden 1024 --ffn 4096

With --serve it runs one job for each line of standard input, a JSON list of such arguments, and
answers with its exit status. Ranks are forked, so DeepSpeed is imported only once.
"""

import argparse
import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
from itertools import chain

os.environ |= {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
os.environ |= {"TORCHDYNAMO_DISABLE": "1", "MASTER_ADDR": "127.0.0.1"}
# DeepSpeed prints as it is imported, and standard output is for the answers.
ANSWERS = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)

import deepspeed  # noqa: E402
import torch  # noqa: E402
from deepspeed.checkpoint import ds_to_universal  # noqa: E402
from deepspeed.utils import zero_to_fp32  # noqa: E402
from safetensors.torch import save_file  # noqa: E402
from torch import nn  # noqa: E402

# DeepSpeed would otherwise compile an all-reduce over shared memory.
importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
# The first optimizer imports this module, which would take seconds on every rank.
importlib.import_module("torch._dynamo")
# DeepSpeed asks for fast FP16 kernels, but slow ones will do here.
deepspeed.accelerator.get_accelerator().is_fp16_supported = lambda: True

POSITIONS = 7
MOMENTS = {"adamw": ["exp_avg", "exp_avg_sq"], "sgd": ["momentum_buffer"]}


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {
        "vocab": 37,
        "hidden": 13,
        "ffn": 29,
        "layers": 2,
        "ranks": 2,
        "stage": 2,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--groups", type=int, choices=[1, 2], default=2)
    parser.add_argument("--dtype", choices=["bf16", "fp16", "fp32"], default="bf16")
    parser.add_argument("--optimizer", choices=MOMENTS, default="adamw")
    parser.add_argument("--zero", type=json.loads, default={}, help="more of zero_optimization")
    parser.add_argument("--config", type=json.loads, default={}, help="more of the configuration")
    parser.add_argument("--load", help="a universal checkpoint to start from")
    parser.add_argument("--save", help="the run directory to save to after the steps")
    parser.add_argument("--record-before", help="a safetensors file for the live state")
    parser.add_argument("--record", help="the same, after the steps")
    parser.add_argument("--universal", help="where ds_to_universal converts the save to")
    parser.add_argument("--fp32", help="a safetensors file for what zero_to_fp32 makes of it")
    return parser.parse_args(map(str, arguments))


class Model(nn.Module):
    """A model with a tied weight, a frozen one, a scalar, and buffers of two dtypes."""

    def __init__(self, job):
        super().__init__()
        # ds_to_universal fails on a scalar.
        self.gain = nn.Parameter(torch.tensor([0.75] if job.universal else 0.75))
        self.register_buffer("scale", torch.rand(job.hidden) + 0.5)
        self.register_buffer("calls", torch.tensor(0))
        self.embed = nn.Embedding(job.vocab, job.hidden)
        self.pos = nn.Embedding(POSITIONS, job.hidden).requires_grad_(False)
        self.pos.weight.copy_(torch.linspace(-1, 1, POSITIONS * job.hidden).view(POSITIONS, -1))
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(job.hidden),
                nn.Linear(job.hidden, job.ffn),
                nn.GELU(),
                nn.Linear(job.ffn, job.hidden),
            )
            for _ in range(job.layers)
        )
        self.lm_head = nn.Linear(job.hidden, job.vocab, bias=False)
        self.lm_head.weight = self.embed.weight

    def forward(self, tokens):
        self.calls += 1
        x = self.embed(tokens) + self.pos(torch.arange(POSITIONS))
        for layer in self.layers:
            x = x + layer(x)
        logits = self.lm_head(x * self.scale.to(x.dtype) * self.gain).float()
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(1, 1).flatten())


def start_engine(job):
    # A job that loads must not find the right weights there already.
    torch.manual_seed(1 if job.load else 0)
    model = Model(job)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": trained, "weight_decay": 0.1}]
    if job.groups == 2:
        groups = [
            {"params": [each for each in trained if each.ndim > 1], "weight_decay": 0.1},
            {"params": [each for each in trained if each.ndim <= 1], "weight_decay": 0.0},
        ]
    if job.optimizer == "sgd":
        optimizer = torch.optim.SGD(groups, lr=0.01, momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(groups, lr=0.01)
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": job.stage, "reduce_bucket_size": 1 << 20} | job.zero,
        "scheduler": {
            "type": "WarmupLR",
            "params": {"warmup_min_lr": 0.001, "warmup_max_lr": 0.01, "warmup_num_steps": 8},
        },
        "checkpoint": {"load_universal": bool(job.load)},
        "bf16": {"enabled": job.dtype == "bf16"},
        "fp16": {"enabled": job.dtype == "fp16", "initial_scale_power": 4},
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config | job.config)[0]


def optimizer_state(engine, job, parameter):
    """Returns the optimizer state of `parameter` as DeepSpeed holds it in memory."""
    moments = MOMENTS[job.optimizer]
    if job.stage > 0:
        state = {
            key: deepspeed.utils.safe_get_full_optimizer_state(parameter, key) for key in moments
        }
        return state | {"master": deepspeed.utils.safe_get_full_fp32_param(parameter)}
    wrapper = engine.optimizer
    if job.dtype == "fp32":
        return {key: wrapper.state[parameter][key] for key in moments}
    masters = dict(zip(chain(*wrapper.fp16_groups), chain(*wrapper.fp32_groups), strict=True))
    master = masters[parameter]
    return {key: wrapper.optimizer.state[master][key] for key in moments} | {"master": master}


def record(engine, job, path):
    if job.stage in (1, 2):
        # DeepSpeed links the moments to the parameters when only the first group has any.
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    tensors = {}
    for name, parameter in engine.module.named_parameters():
        if parameter.requires_grad:
            for key, value in optimizer_state(engine, job, parameter).items():
                tensors[f"optimizer.{key}.{name}"] = value.detach().clone()
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        for name, value in engine.module.state_dict().items():
            tensors[f"model.{name}"] = value.clone()
    if engine.global_rank == 0:
        save_file(tensors, path)


def train(job, rank, meeting_file):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(job.ranks)}
    os.environ["LOCAL_SIZE"] = str(job.ranks)
    torch.distributed.init_process_group(
        "gloo", init_method=f"file://{meeting_file}", rank=rank, world_size=job.ranks
    )
    engine = start_engine(job)
    if job.load:
        assert engine.load_checkpoint(job.load)[0]
    if job.record_before:
        record(engine, job, job.record_before)
    for _ in range(job.steps):
        # All ranks get the same batch, so the result does not depend on their number.
        generator = torch.Generator().manual_seed(engine.global_steps)
        engine.backward(engine(torch.randint(job.vocab, (2, POSITIONS), generator=generator)))
        engine.step()
    if job.save:
        engine.save_checkpoint(job.save, client_state={"epoch": 3})
    if job.record:
        record(engine, job, job.record)
    torch.distributed.barrier()
    if rank == 0:
        convert(job, f"global_step{engine.global_steps}")


def convert(job, tag):
    if job.fp32:
        weights = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(job.save)
        save_file({name: value.clone() for name, value in weights.items()}, job.fp32)
    if job.universal:
        folders = ["--input_folder", os.path.join(job.save, tag), "--output_folder", job.universal]
        sys.argv[1:] = [*folders, "--num_extract_workers", "1", "--num_merge_workers", "1"]
        ds_to_universal.main(ds_to_universal.parse_arguments())


def run(job, work=train):
    """Returns the exit status of the first rank that fails, or 0."""
    with tempfile.TemporaryDirectory() as scratch:
        fork = multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=work, args=(job, rank, os.path.join(scratch, "meeting")))
            for rank in range(job.ranks)
        ]
        for process in ranks:
            process.start()
        running = {process.sentinel: process for process in ranks}
        status = 0
        while running and not status:
            process = running.pop(multiprocessing.connection.wait(list(running))[0])
            process.join()
            status = process.exitcode
        for process in running.values():
            process.kill()
            process.join()
        return status


if __name__ == "__main__":
    if sys.argv[1:] != ["--serve"]:
        sys.exit(run(parse(sys.argv[1:])))
    while line := sys.stdin.readline():
        print(run(parse(json.loads(line))), file=ANSWERS, flush=True)
