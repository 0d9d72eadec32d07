"""A model in training on a GPU, and how each tool saves and loads its state."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_loader import load as dcp_load
from torch.distributed.checkpoint.state_dict_saver import async_save as dcp_async_save
from torch.distributed.checkpoint.state_dict_saver import save as dcp_save

import shardkeep
from gpu_gpt2 import Gpt2
from gpu_setting import Shape

Wait = Callable[[], object]


def _nothing() -> None:
    pass


class Job:
    """A model in FP32 with its fused AdamW, which has taken a step under bf16 autocast."""

    def __init__(self, shape: Shape, device: str) -> None:
        self.device = device
        torch.manual_seed(0)
        with torch.device(device):
            self.model = Gpt2(shape)
            self._ids = torch.randint(shape.vocabulary, (shape.batch, shape.length))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.step()

    def step(self, before_update: Wait = _nothing) -> None:
        for ids in self._ids.chunk(2):  # Two micro-batches fit a GPU of 40 GB.
            with torch.autocast(self.device, torch.bfloat16):
                loss = self.model(ids)
            loss.backward()
        before_update()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def objects(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizer}

    def state_dicts(self) -> dict[str, Any]:
        return {name: each.state_dict() for name, each in self.objects().items()}

    def tensors(self) -> list[torch.Tensor]:
        return [
            tensor.detach()
            for parameter in self.model.parameters()
            for _, tensor in sorted({"": parameter, **self.optimizer.state[parameter]}.items())
        ]


@dataclass(frozen=True)
class Started:
    """What a training loop calls after it has started an asynchronous save."""

    wait: Wait
    before_update: Wait = _nothing


class Saver:
    """A tool that saves and loads `job` at `path`, where nothing is when a save starts."""

    def __init__(self, job: Job, path: Path) -> None:
        self.job, self.path = job, path

    def save(self) -> None:
        raise NotImplementedError

    def start(self) -> Started:
        raise NotImplementedError

    def load(self) -> None:
        raise NotImplementedError


class Shardkeep(Saver):
    def save(self) -> None:
        shardkeep.save(self.job.objects(), self.path)

    def load(self) -> None:
        shardkeep.load(self.job.objects(), self.path)


class ShardkeepAsync(Shardkeep):
    background_copy = False

    def __init__(self, job: Job, path: Path) -> None:
        super().__init__(job, path)
        shardkeep.prepare(job.objects())

    def start(self) -> Started:
        state = self.job.objects()
        handle = shardkeep.async_save(state, self.path, background_copy=self.background_copy)
        return Started(handle.wait)


class ShardkeepBackground(ShardkeepAsync):
    background_copy = True  # The optimizer waits for the copy by itself.


class TorchSave(Saver):
    def save(self) -> None:
        self.path.mkdir()
        torch.save(self.job.state_dicts(), self.path / "state.pt")

    def load(self) -> None:
        """Maps the file, which spares torch a copy. The mapped pages count as host memory."""
        loaded = torch.load(self.path / "state.pt", map_location="cpu", mmap=True)
        for name, each in self.job.objects().items():
            each.load_state_dict(loaded[name])


class Dcp(Saver):
    """DCP is given plain state dicts, which cost it less than those of `get_state_dict`."""

    def save(self) -> None:
        dcp_save(self.job.state_dicts(), checkpoint_id=self.path)

    def load(self) -> None:
        dcp_load(self.job.state_dicts(), checkpoint_id=self.path)


class DcpStager(Dcp):
    """DCP's DefaultStager, with pinned memory and non-blocking copies."""

    in_background = False

    def __init__(self, job: Job, path: Path) -> None:
        super().__init__(job, path)
        options = StagingOptions(
            use_pinned_memory=job.device == "cuda",
            use_shared_memory=False,  # Only a writer in another process needs that.
            use_async_staging=self.in_background,
            use_non_blocking_copy=job.device == "cuda",
        )
        self._stager = DefaultStager(options)
        # torch 2.11 closes this after each save, which frees its buffers and makes the next save
        # raise KeyError. torch 2.13 keeps them, and that is DCP at its best.
        self._stager._state_dict_stager.close = _nothing  # type: ignore[method-assign]

    def start(self) -> Started:
        state = self.job.state_dicts()
        save: Any = dcp_async_save(state, checkpoint_id=self.path, async_stager=self._stager)
        if self.in_background:
            return Started(save.upload_completion.result, save.staging_completion.result)
        return Started(save.result)


class DcpBackground(DcpStager):
    in_background = True


class DcpCache(Dcp):
    """The other way in which DCP reuses pinned memory: a writer that is kept between saves."""

    def __init__(self, job: Job, path: Path) -> None:
        super().__init__(job, path)
        self._writer = FileSystemWriter(path, cache_staged_state_dict=job.device == "cuda")

    def start(self) -> Started:
        state = self.job.state_dicts()
        save: Any = dcp_async_save(state, checkpoint_id=self.path, storage_writer=self._writer)
        return Started(save.result)
