"""Makes random training set-ups, each from a seed, that run on any number of ranks."""

import dataclasses
import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.optim import lr_scheduler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import shardkeep
from shardkeep import PerRank
from states import exact

OPTIMIZERS = {
    "AdamW": {},
    "Adam": {"amsgrad": True},
    "SGD": {"momentum": 0.9},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adagrad": {},
    "Adadelta": {},
    "NAdam": {},
    "RAdam": {},
}
SCHEDULERS = {
    "none": lambda each: None,
    "multistep": lambda each: lr_scheduler.MultiStepLR(each, [1, 4, 5]),
    "cosine": lambda each: lr_scheduler.CosineAnnealingWarmRestarts(each, 2, 2),
    "cycle": lambda each: lr_scheduler.OneCycleLR(each, 0.02, 20, cycle_momentum=False),
    "lambda": lambda each: lr_scheduler.LambdaLR(each, lambda step: 1 / (1 + step)),
    "plateau": lambda each: lr_scheduler.ReduceLROnPlateau(each, patience=1),
    "warm-up": lambda each: lr_scheduler.SequentialLR(
        each, [lr_scheduler.LinearLR(each, 0.1), lr_scheduler.ExponentialLR(each, 0.9)], [3]
    ),
}
# These entries of the state are tied to the number of ranks, whether or not they differ by rank.
DECLARED = ["rng", "loader", "feed", "own", "queue"]
# These entries differ by rank, and nothing in the state says so.
UNMARKED = ["noise", "samples", "statistics"]


@dataclasses.dataclass
class Setup:
    wrapper: str
    dtype: torch.dtype
    features: set
    optimizers: list
    schedulers: list
    values: list
    saver: str
    steps: int
    steps_of_fresh: int


def random_setup(seed):
    rng = random.Random(seed)

    def some(options):
        return [each for each in options if rng.random() < 0.35]

    features = {*some(["compiled", "checkpointed", "tied", "frozen", "unused", "loose", "groups"])}
    features |= {*some(["named", "zero", "batch norm", "silent buffers", "shuffled", "seeded"])}
    features |= {"own optimizer"} if rng.random() < 0.15 else set()
    count = rng.randint(1, 3)
    return Setup(
        wrapper=rng.choice(["none", "ddp", "ddp", "fsdp", "fsdp", "tp"]),
        dtype=rng.choice([torch.float32, torch.bfloat16, torch.float64]),
        features=features,
        optimizers=rng.choices(list(OPTIMIZERS), k=count),
        schedulers=rng.choices(list(SCHEDULERS), k=count),
        values=some([*DECLARED, "generators", *UNMARKED]),
        saver=rng.choice(["save", "async", "background", "run", "async run"]),
        steps=rng.randint(0, 4),
        steps_of_fresh=rng.choice([0, 0, 1]),
    )


class Model(nn.Module):
    """A model whose sizes leave some ranks with short shards, and some with none."""

    def __init__(self, features, has_norm):
        super().__init__()
        self.embedding = nn.Embedding(5, 4)
        self.norm = nn.BatchNorm1d(4) if has_norm else nn.LayerNorm(4)
        self.up, self.down = nn.Linear(4, 6), nn.Linear(6, 4)
        self.head = nn.Linear(4, 5, bias=False)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        if "tied" in features:
            self.head.weight = self.embedding.weight
        if "unused" in features:
            self.spare = nn.Linear(2, 1)
        self.norm.bias.requires_grad_("frozen" not in features)

    def forward(self, tokens, dropout):
        self.calls += 1
        hidden = nn.functional.dropout(self.norm(self.embedding(tokens)), dropout)
        return self.head(self.down(self.up(hidden).tanh())) * (1 + 1 / int(self.calls))


def sum_in_order(_, bucket):
    """Sums gradients in a fixed order.

    DDP rearranges its buckets after a job's first step, which changes how Gloo rounds a sum.
    """
    parts = [torch.empty_like(bucket.buffer()) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, bucket.buffer())
    (done := torch.futures.Future()).set_result(sum(parts))
    return done


class Feed:
    """A user's own object around a loader."""

    def __init__(self, loader):
        self.loader, self.epoch, self.batches = loader, 0, None

    def __next__(self):
        while True:
            if self.batches is None:
                if hasattr(self.loader.sampler, "set_epoch"):
                    self.loader.sampler.set_epoch(self.epoch)
                self.batches = iter(self.loader)
            if (batch := next(self.batches, None)) is not None:
                return batch
            self.epoch, self.batches = self.epoch + 1, None

    def state_dict(self):
        return {"epoch": self.epoch, "inner": {"loader": self.loader.state_dict()}}

    def load_state_dict(self, state):
        self.epoch, self.batches = state["epoch"], None
        self.loader.load_state_dict(state["inner"]["loader"])


class Queue:
    """A queue that grows at a different pace on each rank."""

    def __init__(self):
        self.items = torch.zeros(0)

    def state_dict(self):
        return {"items": self.items}

    def load_state_dict(self, state):
        self.items = state["items"]


class Job:
    """A training job.

    `state` is all that a resume needs, and `seed` decides the values that a load has to replace.
    """

    def __init__(self, setup, mesh, seed):
        self.setup, self.size = setup, dist.get_world_size()
        # Under tensor parallelism all ranks see the same data.
        self.replica = 0 if setup.wrapper == "tp" else dist.get_rank()
        torch.manual_seed(seed)
        self.state = {"step": 0}
        self._build_model(mesh)
        self._build_optimizers(seed)
        own_seed = 10 * seed + self.replica
        for reseed in (random.seed, np.random.seed, torch.manual_seed):
            reseed(own_seed)
        self._build_values(own_seed)

    def _build_model(self, mesh):
        setup, features = self.setup, self.setup.features
        broadcasts = not ("silent buffers" in features and "statistics" in setup.values)
        self.shares_buffers = setup.wrapper == "ddp" and broadcasts
        has_norm = "statistics" in setup.values or (
            "batch norm" in features and (self.shares_buffers or setup.wrapper == "tp")
        )
        self.model = model = Model(features, has_norm).to(setup.dtype)
        if setup.wrapper == "tp":
            parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        if "checkpointed" in features:
            model.down = checkpoint_wrapper(model.down)
        if setup.wrapper == "fsdp":
            fully_shard(model.up, mesh=mesh)
            fully_shard(model, mesh=mesh)
        elif setup.wrapper == "ddp":
            model = nn.parallel.DistributedDataParallel(
                model, broadcast_buffers=broadcasts, find_unused_parameters="unused" in features
            )
            model.register_comm_hook(None, sum_in_order)
        # The state holds the compiled wrapper, but the steps bypass it, as compiling would take too
        # long.
        self.forward = model
        self.state["model"] = torch.compile(model) if "compiled" in features else model
        self.parameters = dict(self.model.named_parameters())
        if "loose" in features:
            self.parameters["gain"] = nn.Parameter(1 + torch.rand(5, dtype=setup.dtype))
            self.state["gain"] = self.parameters["gain"]

    def _build_optimizers(self, seed):
        setup, features, named = self.setup, self.setup.features, list(self.parameters.items())
        is_zero = "zero" in features and setup.wrapper in ("none", "ddp")
        self.optimizers, self.schedulers = [], []
        for number, kind in enumerate(setup.optimizers):
            own = named[number :: len(setup.optimizers)]
            if is_zero or "named" not in features:
                own = [parameter for _, parameter in own]
            groups = [{"params": own}]
            if "groups" in features:
                groups = [{"params": own[:1]}, {"params": own[1:], "weight_decay": 0.1}]
            settings = OPTIMIZERS[kind] | {"lr": 0.01 / (1 + seed), "foreach": False}
            if is_zero:
                optimizer = ZeroRedundancyOptimizer(groups, getattr(optim, kind), **settings)
            else:
                optimizer = getattr(optim, kind)(groups, **settings)
            self.optimizers.append(optimizer)
            self.schedulers.append(SCHEDULERS[setup.schedulers[number]](optimizer))
        self.has_own_optimizer = "own optimizer" in features and not is_zero
        held = self.optimizers if len(self.optimizers) > 1 else self.optimizers[0]
        self.state["optimizer"] = PerRank(held) if self.has_own_optimizer else held
        self.state["schedulers"] = self.schedulers

    def _build_values(self, seed):
        values, state = self.setup.values, self.state
        self.feed = None
        if "feed" in values or "loader" in values:
            self.feed = Feed(self._loader(seed))
        if "feed" in values:
            state["feed"] = self.feed
        elif "loader" in values:
            state |= {"loader": self.feed.loader, "epoch": 0}
        made = {
            "rng": shardkeep.Rng(),
            "generators": {0: random.Random(seed), 1: torch.Generator().manual_seed(seed)},
            "own": PerRank({"losses": [], "last": torch.zeros(1)}),
            "queue": PerRank(Queue()),
            "noise": torch.rand(3),
            "samples": seed,
        }
        state |= {key: value for key, value in made.items() if key in values}

    def _loader(self, seed):
        """Returns a loader of three batches, so a save may fall before, inside or at the end of an
        epoch.
        """
        features = self.setup.features
        if "shuffled" in features:
            generator = torch.Generator().manual_seed(seed) if "seeded" in features else None
            return StatefulDataLoader(range(12), 4, shuffle=True, generator=generator)
        samples = range(12 * self.size)
        sampler = StatefulDistributedSampler(samples, self.size, self.replica)
        return StatefulDataLoader(samples, 4, sampler=sampler)

    def train(self, steps):
        for _ in range(steps):
            self._step()
        return self

    def _step(self):
        state = self.state
        tokens = self._batch() % 5
        logits = self.forward(tokens, 0.25 if "rng" in state else 0.0) * state.get("gain", 1)
        loss = nn.functional.cross_entropy(logits, tokens.roll(1)) * self._weight()
        loss.backward()
        for name, parameter in self.parameters.items():
            if parameter.grad is not None and (name == "gain" or self.setup.wrapper == "none"):
                dist.all_reduce(parameter.grad)
        for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
                scheduler.step(state["step"])
            elif scheduler:
                scheduler.step()
        state["step"] += 1
        self._record(loss.item())

    def _batch(self):
        if self.feed is None:
            return torch.arange(4) * (1 + self.state["step"]) + self.replica
        self.feed.epoch = self.state.get("epoch", self.feed.epoch)
        batch = next(self.feed)
        if "epoch" in self.state:
            self.state["epoch"] = self.feed.epoch
        return batch

    def _weight(self):
        weight = 1.0
        if "rng" in self.state:
            weight += random.random() + np.random.rand()
        if generators := self.state.get("generators"):
            weight += generators[0].random() + torch.rand((), generator=generators[1]).item()
        return weight

    def _record(self, loss):
        state, rank = self.state, dist.get_rank()
        if "own" in state:
            state["own"].value["losses"].append(loss)
            state["own"].value["last"].fill_(loss)
        if "queue" in state:
            queue = state["queue"].value
            queue.items = torch.cat([queue.items, torch.full([1 + rank], loss)])
        if "noise" in state:
            state["noise"].mul_(0.5).add_(loss + rank)
        if "samples" in state:
            state["samples"] += 1 + rank

    def forget_iterator(self):
        if self.feed:
            self.feed.batches = None

    def snapshot(self):
        """Returns the state by its names in a checkpoint, using only torch.

        This call is collective.

        It has no generator and no loader, which show in the steps that follow.
        """
        shot = {}
        for key, value in self.model.state_dict().items():
            if self.shares_buffers and "running" in key:
                dist.broadcast(value := value.clone(), 0)  # The next forward pass does this too.
            shot[f"model.{key}"] = exact(value)
        shot["optimizer"] = [self._optimizer_snapshot(each) for each in self.optimizers]
        shot["schedulers"] = exact([each and each.state_dict() for each in self.schedulers])
        state = self.state
        for key in ["step", "epoch", "gain", "noise", "samples"]:
            shot[key] = exact(state.get(key))
        shot["own"] = exact(state["own"].value) if "own" in state else None
        shot["queue"] = exact(state["queue"].value.items) if "queue" in state else None
        if generators := state.get("generators"):
            shot["generators"] = generators[0].getstate(), exact(generators[1].get_state())
        return shot

    def _optimizer_snapshot(self, optimizer):
        local = getattr(optimizer, "optim", optimizer).state
        moments = {
            name: exact(dict(sorted(local[parameter].items())))
            for name, parameter in self.parameters.items()
            if local.get(parameter)
        }
        for name, parameter in self.parameters.items():
            for value in local.get(parameter, {}).values():
                if value.shape == parameter.shape:
                    assert isinstance(value, DTensor) == isinstance(parameter, DTensor), name
        if isinstance(optimizer, ZeroRedundancyOptimizer):
            dist.all_gather_object(parts := [None] * self.size, moments)
            moments = {name: each for part in parts for name, each in part.items()}
        groups = [
            {key: value for key, value in group.items() if key != "params"}
            for group in optimizer.param_groups
        ]
        return moments, groups
