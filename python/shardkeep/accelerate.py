"""Shardkeep under Accelerate.

shardkeep.accelerate.enable(accelerator)
accelerator.save_state(path)
accelerator.load_state(path)
"""

import os
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.scheduler import AcceleratedScheduler

from shardkeep import _accelerate_directory as _directory
from shardkeep import (
    _accelerators,
    _arrays,
    _batches,
    _errors,
    _frozen,
    _loaders,
    _nesting,
    _positions,
    _reseeding,
)
from shardkeep._callers import Callers
from shardkeep._errors import InvalidArgumentError
from shardkeep._follow_up import FollowUp, from_first_rank, together
from shardkeep._frozen import FrozenWeights
from shardkeep._generators import Rng
from shardkeep._load import load
from shardkeep._markers import ALONE, PerRank
from shardkeep._modules import is_module, is_optimizer
from shardkeep._positions import Position
from shardkeep._save import async_save

__all__ = ["enable", "wait"]

_REMEDY = "give load_state() restart_loaders=True"


def enable(accelerator: Any, *, asynchronous: bool = True) -> None:
    """Makes `save_state` write in the background, and `load_state` work on any number of ranks.

    Call it on every rank, before the training begins. It may come before or after `prepare`.

    Args:
        asynchronous: Whether `save_state` returns once the state is copied. See also `wait`.
    """
    if not isinstance(accelerator, Accelerator):
        raise InvalidArgumentError(
            f"enable() takes an Accelerator, not a {type(accelerator).__name__}."
        )
    _accelerators.check(accelerator)
    if "_shardkeep" not in vars(accelerator):
        vars(accelerator)["_shardkeep"] = _Adapter(accelerator)
    vars(accelerator)["_shardkeep"].is_asynchronous = asynchronous


def wait(accelerator: Any) -> None:
    """Returns once this rank's last save is on disk, or raises its error. It is not collective."""
    accelerator._shardkeep.wait()


def _key(kind: str, number: int) -> str:
    """The first of a kind has no number, as in Accelerate's file names."""
    return f"{kind}_{number}" if number else kind


def _numbered(kind: str, values: list[Any]) -> dict[str, Any]:
    return {_key(kind, number): value for number, value in enumerate(values)}


def _loads_in_place(value: Any) -> bool:
    """Any other registered object gets what is stored, whatever its state_dict() has now."""

    def is_sharded(part: Any) -> bool:
        if _nesting.is_container(part):
            return any(is_sharded(item) for _, item in _nesting.entries(part))
        return _arrays.is_distributed(part)

    is_known = is_module(value) or is_optimizer(value) or _loaders.is_loader(value)
    return is_known or is_sharded(value.state_dict())


class _Adapter:
    def __init__(self, accelerator: Any) -> None:
        self.is_asynchronous = True
        self._accelerator = accelerator
        self._in_flight: FollowUp | None = None
        self._callers = Callers()
        self._frozen: dict[int, FrozenWeights] = {}
        self._own_load_state = accelerator.load_state
        accelerator.save_state, accelerator.load_state = self.save_state, self.load_state
        prepare, prepare_loader = accelerator.prepare, accelerator.prepare_data_loader
        end_training = accelerator.end_training

        def then_follow(method: Any) -> Any:
            def followed(*args: Any, **kwargs: Any) -> Any:
                prepared = method(*args, **kwargs)
                self._follow(models=method is not prepare_loader)
                return prepared

            return followed

        def wait_and_end() -> None:
            self.wait()
            end_training()

        accelerator.prepare = then_follow(prepare)
        accelerator.prepare_data_loader = then_follow(prepare_loader)
        accelerator.end_training = wait_and_end
        self._follow(models=True)

    def _follow(self, models: bool) -> None:
        """Notes what has been prepared, before the training changes it."""
        accelerator = self._accelerator
        for loader in accelerator._dataloaders:
            _positions.follow(loader)
        if models:
            bare = [_accelerators.bare_model(accelerator, each) for each in accelerator._models]
            self._frozen = {id(m): self._frozen.get(id(m)) or FrozenWeights(m) for m in bare}

    def _frozen_of(self, model: Any) -> FrozenWeights | None:
        is_prepared = is_module(model)
        bare = _accelerators.bare_model(self._accelerator, model) if is_prepared else None
        return self._frozen.get(id(bare))

    def wait(self) -> None:
        in_flight, self._in_flight = self._in_flight, None
        if in_flight is not None:
            in_flight.wait()

    def _automatic_run(self) -> str | None:
        config = self._accelerator.project_configuration
        is_automatic = config.automatic_checkpoint_naming
        return os.path.join(config.project_dir, "checkpoints") if is_automatic else None

    def _is_sharded(self) -> bool:
        accelerator = self._accelerator
        parameters = (each for model in accelerator._models for each in model.parameters())
        return bool(accelerator.is_fsdp2) or any(map(_arrays.is_distributed, parameters))

    def _training_state(self) -> dict[str, Any]:
        accelerator = self._accelerator
        optimizers = list(map(_accelerators.bare_optimizer, accelerator._optimizers))
        schedulers = [
            each.scheduler if isinstance(each, AcceleratedScheduler) else each
            for each in accelerator._schedulers
        ]
        scaler = {} if accelerator.scaler is None else {"scaler": accelerator.scaler}
        return _numbered("optimizer", optimizers) | _numbered("scheduler", schedulers) | scaler

    def save_state(self, output_dir: Any = None, safe_serialization: bool = True) -> Path:
        """Takes the place of Accelerator.save_state(), and returns once the state is copied."""
        accelerator, run = self._accelerator, self._automatic_run()
        config = accelerator.project_configuration
        if run is not None:
            output_dir = os.path.join(run, f"checkpoint_{config.iteration}")
        elif output_dir is None:
            raise InvalidArgumentError(
                "give save_state() a directory, or turn on automatic naming."
            )
        path, group = os.path.abspath(output_dir), None
        if _loaders.job_size() > 1 and not self._is_sharded() and not self._callers.are_all(path):
            group = ALONE
        is_first = accelerator.is_main_process
        if group is ALONE and not is_first:
            _errors.note(f"{path}: this rank came too late, and the first has saved without it.")
            config.iteration += 1
            return Path(output_dir)
        together(self.wait, group)

        def prepare_directory() -> dict[str, int | None]:
            if run is not None and is_first:
                _directory.refuse_taken(path)
            os.makedirs(path, exist_ok=True)
            return _directory.own_files(path) if is_first else {}

        older = together(prepare_directory, group)
        models = together(lambda: self._models_to_save(os.fspath(output_dir)), group)
        frozen = {
            key: weights.unchanged(group) if (weights := self._frozen_of(model)) else []
            for key, model in models.items()
        }
        exclude = [each for key in frozen for each in _frozen.patterns(key, frozen[key])]
        state = models | self._training_state() | self._other_state(group is ALONE)
        state["frozen"] = list(frozen.values())
        handle = async_save(state, path, overwrite=True, exclude=exclude, process_group=group)
        limit = config.total_limit if run is not None else None

        def tidy() -> None:
            _directory.remove_unchanged(path, older)
            if limit is not None:
                _directory.rotate(path, limit)

        self._in_flight = FollowUp(path, handle, tidy if is_first else None)
        config.iteration += 1
        if not self.is_asynchronous:
            together(self.wait, group)
        return Path(output_dir)

    def _models_to_save(self, directory: str) -> dict[str, Any]:
        """A hook may save a model by itself and take its weights from the list, or change them."""
        accelerator = self._accelerator
        models, hooks = list(accelerator._models), accelerator._save_model_state_pre_hook.values()
        given = [] if accelerator.is_fsdp2 or not hooks else [m.state_dict() for m in models]
        before = [{key: id(value) for key, value in each.items()} for each in given]
        weights, kept_alive = list(given), [list(each.values()) for each in given]
        for hook in hooks:
            hook(accelerator._models, weights, directory)
        if given:
            by_id = {
                id(each): model
                for each, model, ids in zip(given, models, before, strict=True)
                if ids == {key: id(value) for key, value in each.items()}
            }
            models = [by_id.get(id(each), each) for each in weights]
        del kept_alive
        return _numbered("model", models)

    def _other_state(self, is_alone: bool) -> dict[str, Any]:
        accelerator = self._accelerator
        loaders, customs = accelerator._dataloaders, accelerator._custom_objects
        trackers = list(map(_positions.follow, loaders))
        return {
            "step": accelerator.step,
            "is_alone": is_alone,
            "rng": Rng(),
            "customs": len(customs),
            **_numbered("custom", [c if _loads_in_place(c) else c.state_dict() for c in customs]),
            "positions": PerRank([each and vars(each.position()) for each in trackers]),
            **{
                _key("loader", number): loader
                for number, loader in enumerate(loaders)
                if getattr(loader, "use_stateful_dataloader", False)
            },
        }

    def load_state(
        self,
        input_dir: Any = None,
        load_kwargs: Any = None,
        *,
        restart_loaders: bool = False,
        **options: Any,
    ) -> None:
        """Takes the place of Accelerator.load_state().

        `options` may have `strict`, for the models, and `cast`. With `restart_loaders`, the data
        loaders begin their epoch again.
        """
        accelerator, run = self._accelerator, self._automatic_run()
        together(self.wait)
        if input_dir is not None:
            path = os.path.expanduser(input_dir)
        elif run is not None:
            path = from_first_rank(lambda: _directory.newest(run))
        else:
            raise InvalidArgumentError(
                "give load_state() a directory, or turn on automatic naming."
            )
        if not os.path.isdir(path):
            raise InvalidArgumentError(f"{path}: there is no such directory. Correct the path.")
        if from_first_rank(lambda: "yes" * _directory.is_accelerates_own(path)):
            self._own_load_state(path, load_kwargs, **options)
            self._notice_other_ranks(path, restart_loaders)
        else:
            options.pop("map_location", None)  # All is loaded in place.
            self._load(path, restart_loaders, **options)
        if run is not None and (number := _directory.number_of(path)) is not None:
            config = accelerator.project_configuration
            config.iteration = max(config.iteration, number + 1)

    def _notice_other_ranks(self, path: str, restart_loaders: bool) -> None:
        """Accelerate's own checkpoint does not say where other ranks should go on in an epoch."""
        accelerator = self._accelerator
        ranks = int(from_first_rank(lambda: str(_directory.ranks_of_own(path))))
        has_moved = ranks not in (1, _loaders.job_size())  # The first of any number may save alone.
        if has_moved:
            _reseeding.reseed_anew(path, _accelerators.replica_of(accelerator))
        for loader in accelerator._dataloaders:
            if restart_loaders and getattr(loader, "use_stateful_dataloader", False):
                loader.load_state_dict({})
            if has_moved and not restart_loaders and (tracker := _positions.follow(loader)):
                tracker.resume(Position((ranks, None), None, batches=1), path, _REMEDY)

    def _load(
        self, path: str, restart_loaders: bool, strict: bool = True, cast: bool = False
    ) -> None:
        accelerator = self._accelerator
        about: dict[str, Any] = dict.fromkeys(("step", "is_alone", "customs", "frozen"))
        load(about, path)
        customs = accelerator._custom_objects
        if about["customs"] != len(customs):
            raise InvalidArgumentError(
                f"{path}: it holds {about['customs']} objects from register_for_checkpointing(), "
                f"and {len(customs)} are registered. Register those that were, in the same order."
            )
        remaining = [] if accelerator.is_fsdp2 else list(accelerator._models)
        for hook in accelerator._load_model_state_pre_hook.values():
            together(lambda: hook(remaining, path))  # noqa: B023
        models = _numbered("model", accelerator._models if accelerator.is_fsdp2 else remaining)
        self._load_models(models, about["frozen"], path, strict, cast)
        in_place = {k: c for k, c in _numbered("custom", customs).items() if _loads_in_place(c)}
        whole = {k: c for k, c in _numbered("custom", customs).items() if k not in in_place}
        state = self._training_state() | in_place | dict.fromkeys(whole)
        if "scaler" in state and not _accelerators.has_scaler(path):
            del state["scaler"]
        if state:
            # The models give their names to the optimizers' parameters.
            exclude = [pattern for key in models for pattern in (key, f"{key}.*")]
            firsts = [pattern for key in whole for pattern in (key, f"{key}.*")]
            load(state := state | models, path, exclude=exclude, cast=cast, take_first=firsts)
        for key, custom in whole.items():
            custom.load_state_dict(state[key])
        self._load_positions(path, restart_loaders, about["is_alone"])
        accelerator.step = about["step"]
        _reseeding.restore(path, _accelerators.replica_of(accelerator))

    def _load_models(
        self, models: dict[str, Any], frozen: list[Any], path: str, strict: bool, cast: bool
    ) -> None:
        exclude, buffers = [], []
        for (key, model), left_out in zip(models.items(), frozen, strict=False):
            weights = self._frozen_of(model)
            (weights or FrozenWeights(model)).check(path, left_out)
            exclude += _frozen.patterns(key, left_out)
            buffers += _accelerators.buffer_patterns(key, model)
        if models:
            load(models, path, strict=strict, cast=cast, exclude=exclude, take_first=buffers)

    def _load_positions(self, path: str, restart: bool, is_alone: bool) -> None:
        stored: PerRank[Any] = PerRank(None)
        load({"positions": stored}, path, take_first="positions*")
        pairs = zip(self._accelerator._dataloaders, stored.value, strict=False)
        for number, (loader, fields) in enumerate(pairs):
            if fields is None or (tracker := _positions.follow(loader)) is None:
                continue
            position = Position(**fields).at_start() if restart else Position(**fields)
            if is_alone:
                position.draws_at_start = position.draws_at_last_fetch = None
            if loader.use_stateful_dataloader:
                loader.load_state_dict({})  # It drops the iterator of an epoch that has begun.
                is_same = position.batching == _batches.batching_of(loader)
                if position.is_inside_epoch and not is_same:
                    _positions.check_can_move(position, loader, path, _REMEDY)
                elif position.is_inside_epoch or (
                    is_same and not restart and _batches.is_stream(loader)
                ):
                    load({_key("loader", number): loader}, path)
            tracker.resume(position, path, _REMEDY)
