"""Trains transformers' models with other programs, which save in the middle and then go on.

    python foreign_job.py DIRECTORY

DIRECTORY has jobs.json, tokens.npy and a folder for each job, with its config.json. A job leaves
there its `checkpoint`, and the `losses.json` and `final.safetensors` of the steps after that.
"""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

# This import comes first, because it sets the environment that the others read.
import deepspeed_job  # isort: skip

import deepspeed
import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, GPT2LMHeadModel, LlamaForCausalLM

MODELS = {"gpt2": GPT2LMHeadModel, "llama": LlamaForCausalLM}


def adam(model, job):
    # The parameters are in two groups, as most training scripts have them.
    groups = [[each for each in model.parameters() if each.ndim == ndim] for ndim in (2, 1)]
    return torch.optim.AdamW([{"params": each} for each in groups], weight_decay=0, **job.adam)


class Plain:
    def __init__(self, model, job):
        self.model, self.optimizer = model, adam(model, job)

    def step(self, tokens):
        loss = self.model(tokens, labels=tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    def save(self, path):
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        torch.save(state, path)

    def weights(self):
        return {name: each.detach().clone() for name, each in self.model.named_parameters()}


class Fsdp(Plain):
    def __init__(self, model, job):
        super().__init__(fully_shard(model, mesh=init_device_mesh("cpu", (job.ranks,))), job)
        self.flatten = job.flatten

    def save(self, path):
        options = StateDictOptions(flatten_optimizer_state_dict=self.flatten)
        model, optimizer = get_state_dict(self.model, self.optimizer, options=options)
        # torchtitan saves the flat form, and PyTorch's manual shows the nested one.
        flat, nested = model | {"optimizer": optimizer}, {"model": model, "optim": optimizer}
        dcp.save(flat if self.flatten else {"app": nested}, checkpoint_id=path)

    def weights(self):
        return {name: each.full_tensor() for name, each in super().weights().items()}


class DeepSpeed(Plain):
    def __init__(self, model, job):
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 0.0,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"stage": job.stage, "reduce_bucket_size": 1 << 20},
            "checkpoint": {"load_universal": bool(job.load)},
        }
        self.model = deepspeed.initialize(model=model, optimizer=adam(model, job), config=config)[0]
        if job.load:
            assert self.model.load_checkpoint(job.load)[0]

    def step(self, tokens):
        loss = self.model(tokens, labels=tokens).loss
        self.model.backward(loss)
        self.model.step()
        return loss.item()

    def save(self, path):
        self.model.save_checkpoint(path)

    def weights(self):
        named = self.model.module.named_parameters()
        return {name: deepspeed.utils.safe_get_full_fp32_param(each) for name, each in named}


def train(job, rank, meeting_file):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(job.ranks)}
    os.environ["LOCAL_SIZE"] = str(job.ranks)
    dist.init_process_group("gloo", f"file://{meeting_file}", rank=rank, world_size=job.ranks)
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(job.folder)
    program = {"torch": Plain, "fsdp": Fsdp, "deepspeed": DeepSpeed}[job.program]
    trainer = program(MODELS[config.model_type](config), job)
    # All ranks get the same batch, so the result does not depend on their number.
    batches = torch.from_numpy(np.load(job.folder.parent / "tokens.npy")).long().split(job.batch)
    if not job.load:
        for batch in batches:
            trainer.step(batch)
        trainer.save(job.folder / "checkpoint")
    losses = [trainer.step(batch) for batch in batches]
    weights = trainer.weights()
    if rank == 0:
        (job.folder / "losses.json").write_text(json.dumps(losses))
        save_file(weights, job.folder / "final.safetensors")
    dist.barrier()


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    for name, options in json.loads((directory / "jobs.json").read_text()).items():
        job = SimpleNamespace(**{"folder": directory / name, "load": None} | options)
        if deepspeed_job.run(job, train):
            sys.exit(f"the job {name} failed")
