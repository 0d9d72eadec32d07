"""How each tool saves and loads a State. All sync what they save, and load into the State."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_loader import load as dcp_load
from torch.distributed.checkpoint.state_dict_saver import async_save as dcp_async_save
from torch.distributed.checkpoint.state_dict_saver import save as dcp_save

import shardkeep
from race import OURS
from states import State


class Contender:
    """A tool to time. It works in the directory that has its name, which the caller makes."""

    name: str
    can_reshard = True

    def prepare(self, state: State) -> None:
        """Gets ready for `state`, before any other method is called with it. It is not timed."""

    def save(self, state: State) -> None:
        raise NotImplementedError

    def load(self, state: State) -> Callable[[], object] | None:
        """Loads `state`. It may return untimed work that a user of the tool would not need."""
        raise NotImplementedError


class Shardkeep(Contender):
    name = OURS

    def save(self, state: State) -> None:
        shardkeep.save(state.nested, self.name)

    def load(self, state: State) -> None:
        shardkeep.load(state.nested, self.name)

    def start(self, state: State, background_copy: bool = False) -> Callable[[], object]:
        return shardkeep.async_save(state.nested, self.name, background_copy=background_copy).wait


class Dcp(Contender):
    name = "DCP"

    def __init__(self) -> None:
        options = StagingOptions(
            use_pinned_memory=False,
            use_shared_memory=False,  # Shared memory keeps a file open for each tensor.
            use_async_staging=False,
            use_non_blocking_copy=False,
        )
        self._stager = DefaultStager(options)

    def save(self, state: State) -> None:
        dcp_save(state.nested, checkpoint_id=self.name)

    def load(self, state: State) -> None:
        dcp_load(state.nested, checkpoint_id=self.name)

    def start(self, state: State) -> Callable[[], object]:
        """Starts a save with the stager that reuses its memory, which is DCP's fastest way."""
        future: Any = dcp_async_save(
            state.nested, checkpoint_id=self.name, async_stager=self._stager
        )
        return lambda: future.result()


class FilePerRank(Contender):
    """A tool that saves each rank's local shards as a flat dict, without their offsets."""

    can_reshard = False

    def __init__(
        self, name: str, write: Callable[[Any, Path], None], read: Callable[[Path], Any]
    ) -> None:
        self.name, self._write, self._read = name, write, read
        self._file = Path(name, str(dist.get_rank()))

    def save(self, state: State) -> None:
        self._write(state.shards, self._file)
        for each in [self._file, self._file.parent]:
            descriptor = os.open(each, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)

    def load(self, state: State) -> None:
        loaded = self._read(self._file)
        for name, target in state.shards.items():
            target.copy_(loaded[name])


def torch_save() -> Contender:
    return FilePerRank("torch.save", torch.save, lambda path: torch.load(path, mmap=True))


def safetensors_files() -> Contender:
    return FilePerRank("safetensors", safetensors.torch.save_file, safetensors.torch.load_file)
