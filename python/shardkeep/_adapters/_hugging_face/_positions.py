"""Follows Accelerate's data loaders, so that a resumed epoch goes on as the saved one would have.

A program resumes with skip_first_batches(), which knows a number of batches and nothing else. The
same samples also need the generators as they were when the epoch began, and on other ranks the
number has to be turned into samples. Accelerate has no hook for that, so `__iter__` is wrapped.
"""

import contextlib
import dataclasses
import functools
import itertools
import random
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard

from shardkeep._adapters import _libraries
from shardkeep._adapters._hugging_face import _batches
from shardkeep._base._errors import InvalidArgumentError

_Iterate = Callable[[Any], Iterator[Any]]
_END = object()


@dataclasses.dataclass
class Position:
    """Where one rank's loader is in an epoch. A checkpoint holds it as a dict."""

    batching: tuple[int, int | None]
    order: str | None
    iteration: int = 0  # Accelerate's number of the epoch.
    epochs_begun: int = 0
    batches: int = 0  # The batches that the program has taken in this epoch.
    # After a resume with other batches, the batch `first_batch` begins at this sample.
    first_sample: int = 0
    first_batch: int = 0
    is_finished: bool = False
    is_running: bool = False
    # The states of the loader's own generator, now and at the start of the epoch. The two `draws`
    # are states of the global generators, at the start and before the last batch was fetched.
    generator: Any = None
    generator_at_start: Any = None
    draws_at_start: Any = None
    draws_at_last_fetch: Any = None

    @property
    def is_inside_epoch(self) -> bool:
        return not self.is_finished and (self.batches > 0 or self.first_sample > 0)

    @property
    def samples(self) -> int:
        """The number of samples that all ranks together have taken in this epoch."""
        return self.first_sample + (self.batches - self.first_batch) * (self.batching[1] or 0)

    def at_start(self) -> "Position":
        """Returns the position at the start of the same epoch."""
        return dataclasses.replace(
            self, batches=0, first_sample=0, first_batch=0, is_finished=False, is_running=False
        )


def _draws() -> tuple[Any, ...]:
    """Returns the states of the host's global generators, as plain values."""
    numpy: Any = np.random.get_state(legacy=False)
    numpy["state"] = {key: np.asarray(each).tolist() for key, each in numpy["state"].items()}
    return random.getstate(), numpy, _state_of(torch.default_generator)


def _set_draws(draws: tuple[Any, ...]) -> None:
    """Sets the host's global generators to the states that `_draws` has returned."""
    random.setstate(draws[0])
    np.random.set_state(draws[1])
    _set_state(torch.default_generator, draws[2])


def _state_of(generator: Any) -> bytes | None:
    return None if generator is None else bytes(generator.get_state().numpy())


def _set_state(generator: Any, state: bytes | None) -> None:
    if generator is not None and state is not None:
        generator.set_state(_as_tensor(state))


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def check_can_move(position: Position, loader: Any, path: str, advice: str) -> None:
    """Raises unless `loader` can go on after the samples of `position` with other batches.

    `advice` says how the user can restart the epoch instead.
    """
    order = _batches.order_of(loader)
    if order is None:
        cause = "this loader's order of samples may depend on that"
    elif position.order is None:
        cause = "the checkpoint does not say in which order they came"
    elif order != position.order:
        cause = f"the loader had {position.order}, and now has {order}"
    elif _batches.is_stream(loader) and position.samples % loader.batch_size:
        cause = f"a stream cannot leave out {position.samples} samples by {loader.batch_size}"
    else:
        return
    (ranks, _), (now, _) = position.batching, _batches.batching_of(loader)
    raise InvalidArgumentError(
        f"{path}: it was saved inside an epoch, on {ranks} rank{'s' * (ranks != 1)}. The "
        f"{'size of a batch' if ranks == now else 'number of ranks'} has changed, and the samples "
        f"that are left cannot be found, since {cause}. Resume with the ranks and batch sizes that "
        f"saved it. To begin the epoch again, and so repeat its samples, {advice}."
    )


class Tracker:
    """Follows the position of one loader, and of those that skip_first_batches() makes of it."""

    def __init__(self, loader: Any) -> None:
        _batches.make_repeatable(loader)
        self._loader = weakref.ref(loader)
        self._position = Position(_batches.batching_of(loader), _batches.order_of(loader))
        # The path and the advice of a resume, until the next iteration begins.
        self._resumed: tuple[str, str] | None = None

    def position(self) -> Position:
        """Returns a copy of the present position, for a save."""
        loader: Any = self._loader()
        generator = _state_of(_batches.generator_of(loader))
        position = dataclasses.replace(self._position, generator=generator)
        if (state := getattr(_batches.sampler_of(loader), "state_at_start", None)) is not None:
            position.generator_at_start = bytes(state.numpy())
        return position

    def resume(self, position: Position, path: str, advice: str) -> None:
        """Makes the next iteration go on from `position`. `path` and `advice` are for its
        errors.
        """
        loader: Any = self._loader()
        self._position, self._resumed = position, (path, advice)
        loader.iteration = position.iteration + position.is_finished
        _set_state(_batches.generator_of(loader), position.generator)
        if isinstance(sampler := _batches.sampler_of(loader), _batches.RememberingSampler):
            sampler.state_at_start = None
        if position.batching[0] != _batches.batching_of(loader)[0]:
            position.draws_at_start = position.draws_at_last_fetch = None

    def iterate(self, loader: Any, iterate: _Iterate) -> Iterator[Any]:
        """Yields the batches of `iterate(loader)`, from the resumed position if there is one."""
        resumed, self._resumed = self._resumed, None
        skip = _batches.skip_of(loader)
        if resumed and self._position.is_finished and skip and skip == self._position.batches:
            return  # The saved job began no such empty iteration, which would draw a seed.
        goes_on = resumed is not None and self._goes_on(loader, skip, *resumed)
        if not goes_on:
            self._begin_epoch(loader, skip)
        position = self._position
        position.is_running = True
        try:
            with contextlib.ExitStack() as stack:
                self._keep_seed_from_global_generator(loader, stack)
                batches = self._replayed(loader, iterate, stack) if goes_on else iterate(loader)
                while True:
                    draws = _draws()
                    if (batch := next(batches, _END)) is _END:
                        break
                    position.draws_at_last_fetch = draws
                    position.batches += 1
                    position.is_finished = loader.end_of_dataloader
                    yield batch
            position.is_finished = True
            if resumed and (original := self._loader()) is not None:
                original.iteration = position.iteration + 1
        finally:
            position.is_running = False

    def _begin_epoch(self, loader: Any, skip: int) -> None:
        self._position = Position(
            _batches.batching_of(loader),
            _batches.order_of(loader),
            iteration=loader.iteration,
            epochs_begun=self._position.epochs_begun + 1,
            batches=skip,
            generator_at_start=_state_of(_batches.generator_of(loader)),
            draws_at_start=_draws(),
        )

    def _goes_on(self, loader: Any, skip: int, path: str, advice: str) -> bool:
        """Returns whether the program asks for the rest of the saved epoch."""
        position, batching = self._position, _batches.batching_of(loader)
        if not position.is_inside_epoch:
            if not skip or (position.batching == batching and not position.first_sample):
                return False
        elif position.batching == batching:
            if loader.use_stateful_dataloader or skip == position.batches:
                return True
            if not skip or not position.first_sample:
                return False
        elif not skip and not position.is_running and not loader.use_stateful_dataloader:
            return False
        else:
            check_can_move(position, loader, path, advice)
            if skip in (0, position.batches, position.samples // (batching[1] or 1)):
                position.first_sample, position.batching = position.samples, batching
                position.first_batch = position.batches = skip
                return True
        raise InvalidArgumentError(
            f"{path}: the program skips {skip} batches, but the loader was saved after "
            f"{position.batches}, or {position.samples} samples, of epoch {position.iteration}. "
            "Epochs have had another length since the number of ranks or the size of a batch "
            "changed, so a count of steps does not give the place. Save the epoch and the number "
            f"of the batch with the checkpoint, and skip {position.batches} batches here."
        )

    def _keep_seed_from_global_generator(self, loader: Any, stack: contextlib.ExitStack) -> None:
        """Keeps persistent workers that start in a later epoch from drawing from the global
        generator.

        In an unbroken run they draw their seed in the first epoch, and never again.
        """
        base, epochs = loader.base_dataloader, self._position.epochs_begun
        if base.persistent_workers and base._iterator is None and epochs > 1:
            seed = (torch.initial_seed() + epochs) % 2**63
            stack.enter_context(
                _libraries.replaced(base, "generator", torch.Generator().manual_seed(seed))
            )

    def _replayed(
        self, loader: Any, iterate: _Iterate, stack: contextlib.ExitStack
    ) -> Iterator[Any]:
        """Returns the loader's iterator as it was at the save, with one batch fetched ahead.

        A collator or a data set may draw random numbers. So the last two batches are taken again,
        and the second with the generators as they were when it was taken first.
        """
        position, now = self._position, _draws()
        is_stateful = loader.use_stateful_dataloader
        taken = 0 if is_stateful else position.batches - position.first_batch
        again = min(taken, 2)
        stack.enter_context(_batches.starting_at(loader, position.first_sample, taken - again))
        sampler = _batches.sampler_of(loader)
        if isinstance(sampler, _batches.RememberingSampler) and position.generator_at_start:
            sampler.state_to_repeat = _as_tensor(position.generator_at_start)
        else:
            _set_state(_batches.generator_of(loader), position.generator_at_start)
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(loader.iteration)  # Accelerate does not reach it in every loader.
        position.draws_at_start = position.draws_at_start or now
        _set_draws(position.draws_at_start)
        batches = iterate(loader)
        if again == 2:
            next(batches, None)
            _set_draws(position.draws_at_last_fetch or now)
        first = next(batches, _END)
        _set_draws(now)
        return batches if again or first is _END else itertools.chain([first], batches)


_trackers: "weakref.WeakKeyDictionary[Any, Tracker]" = weakref.WeakKeyDictionary()


def follow(loader: Any) -> Tracker | None:
    """Returns the loader's tracker, which it makes if need be, or None for an unprepared loader."""
    if not isinstance(loader, DataLoaderShard | DataLoaderDispatcher):
        return None
    _wrap_iteration()
    if loader not in _trackers:
        _trackers[loader] = Tracker(loader)
    return _trackers[loader]


def _tracker_of(loader: Any) -> Tracker | None:
    """Returns the tracker of `loader`, or of the one that skip_first_batches() has made it from."""
    if loader in _trackers:
        return _trackers[loader]
    innermost = _batches.batch_samplers(loader)[-1]
    originals = (
        each
        for each in reversed(list(_trackers))
        if each.dataset is loader.dataset and each.collate_fn is loader.collate_fn
        if _batches.is_stream(loader) or _batches.batch_samplers(each)[-1] is innermost
    )
    return next((_trackers[each] for each in originals), None)


@functools.cache
def _wrap_iteration() -> None:
    """Makes Accelerate's loaders iterate through their trackers."""

    def wrapped(iterate: _Iterate) -> _Iterate:
        @functools.wraps(iterate)
        def followed(loader: Any) -> Iterator[Any]:
            tracker = _tracker_of(loader)
            return iterate(loader) if tracker is None else tracker.iterate(loader, iterate)

        return followed

    for kind in (DataLoaderShard, DataLoaderDispatcher):
        kind.__iter__ = wrapped(kind.__iter__)
