"""Finds out how one of Accelerate's data loaders forms its batches, and makes it start later."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher, SeedableRandomSampler, SkipBatchSampler
from torch.utils.data import BatchSampler, IterableDataset, RandomSampler, SequentialSampler

from shardkeep._adapters._libraries import replaced
from shardkeep._state._loaders import job_size


class RememberingSampler(RandomSampler):
    """Shuffles as a RandomSampler without a generator does, and can repeat an epoch's order."""

    state_at_start: Any = None  # The last epoch's own generator began with this state.
    state_to_repeat: Any = None

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
        if self.state_to_repeat is not None:
            generator.set_state(self.state_to_repeat)
        self.state_at_start, self.state_to_repeat = generator.get_state(), None
        yield from RandomSampler(self.data_source, self.replacement, self._num_samples, generator)


def make_repeatable(loader: Any) -> None:
    """Makes the loader decide each epoch's order where `_positions` can record it."""
    sampler = sampler_of(loader)
    if type(sampler) is RandomSampler and sampler.generator is None:
        sampler.__class__ = RememberingSampler
    if getattr(loader.base_dataloader, "_initial_iter_for_state_dict", False):
        loader.load_state_dict({})  # This drops the iterator that Accelerate has made in advance.


def is_stream(loader: Any) -> bool:
    """Returns whether the loader reads an IterableDataset."""
    return isinstance(loader.dataset, IterableDataset)


def batch_samplers(loader: Any) -> list[Any]:
    """Returns the loader's batch sampler and those that it wraps, the outermost first."""
    found = [loader.sampler if isinstance(loader.sampler, BatchSampler) else loader.batch_sampler]
    while (inner := getattr(found[-1], "batch_sampler", None)) is not None:
        found.append(inner)
    return found


def sampler_of(loader: Any) -> Any:
    """Returns the sampler that chooses the loader's samples, or None."""
    return getattr(batch_samplers(loader)[-1], "sampler", None)


def generator_of(loader: Any) -> Any:
    """Returns the torch.Generator by which the loader shuffles, if it has one."""
    synchronized = getattr(loader, "synchronized_generator", None)
    return synchronized or getattr(sampler_of(loader), "generator", None) or loader.generator


def _fetches_per_batch(loader: Any) -> int:
    """Returns how many batches the loader fetches for each that it yields.

    A dispatcher's first rank fetches a batch for each rank, and then deals them out.
    """
    deals = isinstance(loader, DataLoaderDispatcher) and not loader.split_batches
    return int(loader.state.num_processes) if deals and not loader.submesh_tp else 1


def samples_per_batch(loader: Any) -> int | None:
    """Returns how many samples all ranks together take for one batch, if that is fixed."""
    samplers = batch_samplers(loader)
    size: int | None = getattr(samplers[-1], "batch_size", None)
    shards = [each for each in samplers if not getattr(each, "split_batches", True)]
    return size and size * _fetches_per_batch(loader) * (shards[0].num_processes if shards else 1)


def batching_of(loader: Any) -> tuple[int, int | None]:
    """Returns the number of ranks, and the number of samples that they take for one batch.

    A count of batches means the same samples only in loaders for which this is equal.
    """
    return job_size(), samples_per_batch(loader)


def order_of(loader: Any) -> str | None:
    """Describes the order of the samples. None means that it may depend on the ranks or batches."""
    if is_stream(loader):
        if not isinstance(loader, DataLoaderDispatcher) or loader.use_stateful_dataloader:
            return None
        workers: int = loader.num_workers  # They take turns, batch by batch.
        return "a stream" + f" from {workers} workers by {loader.batch_size}" * (workers > 1)
    sampler = sampler_of(loader)
    if type(batch_samplers(loader)[-1]) is not BatchSampler:
        return None
    if type(sampler) is SequentialSampler:
        return f"{len(sampler)} samples in sequence"
    if type(sampler) is SeedableRandomSampler:
        return f"{len(sampler)} samples shuffled by the seed {sampler.initial_seed}"
    if type(sampler) in (RandomSampler, RememberingSampler):
        return f"{len(sampler)} samples shuffled by a generator"
    return None


def skip_of(loader: Any) -> int:
    """Returns the number that skip_first_batches() was given for this loader."""
    outermost = batch_samplers(loader)[0]
    return int((outermost if isinstance(outermost, SkipBatchSampler) else loader).skip_batches)


@contextlib.contextmanager
def starting_at(loader: Any, samples: int, batches: int) -> Iterator[None]:
    """Makes the loader leave out the epoch's first `samples`, and then `batches` of the rest."""
    samplers = batch_samplers(loader)
    with contextlib.ExitStack() as stack:
        if isinstance(samplers[0], SkipBatchSampler):
            skip = replaced(samplers[0], "skip_batches", batches * _fetches_per_batch(loader))
        else:
            skip = replaced(loader, "skip_batches", batches)
        stack.enter_context(skip)
        if samples and is_stream(loader):
            rest = _Rest(loader.base_dataloader, samples // loader.batch_size)
            stack.enter_context(replaced(loader, "base_dataloader", rest))
        elif samples:
            rest = _Rest(samplers[-1].sampler, samples)
            stack.enter_context(replaced(samplers[-1], "sampler", rest))
        yield


class _Rest:
    """A sampler or a loader without its first items."""

    def __init__(self, whole: Any, count: int) -> None:
        self._whole, self._count = whole, count

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._whole, self._count, None)

    def __len__(self) -> int:
        return max(len(self._whole) - self._count, 0)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)
