"""Provides small jobs for the tests of transformers' Trainer and of Accelerate."""

import contextlib
import gc
import hashlib
import os
import resource
import signal
import sys

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from harness import need_module

transformers = need_module("transformers")
accelerate = need_module("accelerate")

VOCABULARY, LENGTH = 96, 6


class Killed:
    """A value that is equal to the exit status of any process that a signal has ended."""

    def __eq__(self, status):
        return status < 0


def launch(rank):
    """Sets what torchrun sets, and forgets the job that this process has run before."""
    size = str(dist.get_world_size())
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank)}
    os.environ |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "HF_HUB_OFFLINE": "1"}
    # Accelerate imports DeepSpeed wherever it is installed, which takes each rank seconds.
    sys.modules.setdefault("deepspeed", None)
    gc.freeze()  # Trainer collects garbage before each run, which then takes no time.
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def force_fsdp2(accelerator, **options):
    """Turns FSDP2 on. Accelerate does so for GPUs only, although its code also runs on CPUs."""
    accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", **options
    )
    accelerator.state.distributed_type = accelerate.DistributedType.FSDP


@contextlib.contextmanager
def dying():
    """Keeps a rank that outlives the others by a moment from cleaning up after them."""
    try:
        yield
    finally:
        os.kill(os.getpid(), signal.SIGKILL)


def die_when_writing_a_shard():
    """Has the kernel end this process in the middle of its next write of more than a small file."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (48 << 10, 48 << 10))


def language_model(seed=0):
    torch.manual_seed(seed)
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_positions=16, n_embd=48, n_layer=1, n_head=2
    )
    return transformers.GPT2LMHeadModel(config)


def with_lora(model, **options):
    peft = need_module("peft")
    config = peft.LoraConfig(r=4, target_modules=["c_attn"], lora_dropout=0.1, **options)
    return peft.get_peft_model(model, config)


class Samples(torch.utils.data.Dataset):
    """A data set in which each sample's first token is its number."""

    def __init__(self, count):
        self.tokens = torch.randint(
            VOCABULARY, (count, LENGTH), generator=torch.Generator().manual_seed(1)
        )
        self.tokens[:, 0] = torch.arange(count)

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, number):
        return {"input_ids": self.tokens[number], "labels": self.tokens[number]}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.samples = Samples(count)

    def __iter__(self):
        return (self.samples[number] for number in range(len(self.samples)))


def masking(samples):
    """Collates `samples` with draws from the global generator, as masked-LM collators do."""
    batch = torch.utils.data.default_collate(samples)
    batch["input_ids"][:, 1:] *= torch.rand(len(samples), LENGTH - 1) > 0.3
    return batch


def record_samples(model):
    """Returns the list to which each forward pass in training adds its samples' numbers."""
    seen = []

    def note(module, inputs):
        if module.training:
            seen.append(inputs[0][:, 0].tolist())

    model.get_input_embeddings().register_forward_pre_hook(note)
    return seen


def digest(model, optimizer=None):
    """Returns a digest of the state that is the same in every layout. This call is collective."""
    tensors = list(model.state_dict().values())
    for group in optimizer.param_groups if optimizer else ():
        for parameter in group["params"]:
            tensors += (value for _, value in sorted(optimizer.state[parameter].items()))
    sha = hashlib.sha256()
    for tensor in tensors:
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        sha.update(whole.detach().cpu().numpy().tobytes())
    return sha.hexdigest()


def flat(batches_by_rank):
    return [sample for batches in batches_by_rank for batch in batches for sample in batch]
