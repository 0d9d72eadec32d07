"""The places where Lightning does not ask its checkpoint plug-in, and is made to.

A plug-in is told of no Trainer and no strategy, so these hooks wrap Lightning's classes. One that
writes acts only for a Trainer that has the plug-in, and one that reads only for Shardkeep's
checkpoints. All else goes to the original.
"""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from shardkeep import _lightning_files as files
from shardkeep import _lightning_ranks as ranks
from shardkeep import _lightning_reading as reading
from shardkeep import _lightning_sharded as sharded
from shardkeep import _lightning_values as values
from shardkeep._errors import InvalidArgumentError, UnsupportedError

_LEAST_VERSION, _FIRST_UNKNOWN_VERSION = (2, 6), (3, 0)
_FABRIC = ("lightning.fabric", "lightning_fabric")
_TRAINER = ("lightning.pytorch", "pytorch_lightning")
_MODEL_PARALLEL = "strategies.model_parallel:ModelParallelStrategy"
_FSDP = "strategies.fsdp:FSDPStrategy"
_CONNECTOR = "trainer.connectors.checkpoint_connector:_CheckpointConnector"
_CALLBACK = "callbacks.model_checkpoint:ModelCheckpoint"

_Hook = Callable[..., Any]  # It takes the original, and then the original's arguments.

_hooks: dict[tuple[str, ...], list[tuple[str, _Hook]]] = {_FABRIC: [], _TRAINER: []}
_installed: set[str] = set()
_plugin_class: Any = None


def _hook(packages: tuple[str, ...], *places: str) -> Callable[[_Hook], _Hook]:
    """Registers a hook for each place, which is given as "module:Class.method"."""

    def register(hook: _Hook) -> _Hook:
        _hooks[packages] += [(place, hook) for place in places]
        return hook

    return register


def install(plugin_class: type) -> None:
    """Hooks each of Lightning's packages that is imported. A package is changed wholly or not."""
    global _plugin_class
    _plugin_class = plugin_class
    for packages, hooks in _hooks.items():
        for package in packages:
            if package in sys.modules and package not in _installed:
                _check_version(package)
                for (owner, name), hook in [(_find(package, at), hook) for at, hook in hooks]:
                    _wrap(owner, name, hook)
                importlib.import_module(f"{package}.plugins").CheckpointIO.register(plugin_class)
                _installed.add(package)


def _version(package: str) -> str:
    return str(getattr(sys.modules[package.partition(".")[0]], "__version__", "unknown"))


def _check_version(package: str) -> None:
    version = tuple(map(int, re.findall(r"\d+", _version(package))[:2]))
    if not _LEAST_VERSION <= version < _FIRST_UNKNOWN_VERSION:
        raise UnsupportedError(
            f"shardkeep.lightning needs Lightning 2.6 or a later 2.x, but {package} is version "
            f"{_version(package)}. Install such a version."
        )


def _find(package: str, place: str) -> tuple[Any, str]:
    module, _, path = place.partition(":")
    *owners, name = path.split(".")
    try:
        owner = functools.reduce(getattr, owners, importlib.import_module(f"{package}.{module}"))
        getattr(owner, name)
    except (ImportError, AttributeError) as error:
        raise UnsupportedError(
            f"shardkeep.lightning needs {package}.{module}.{path}, which Lightning "
            f"{_version(package)} lacks. Install Lightning 2.6, or a newer Shardkeep."
        ) from error
    return owner, name


def _wrap(owner: Any, name: str, hook: _Hook) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        return hook(original, *arguments, **keywords)

    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(wrapper) if is_static else wrapper)


def _plugin(strategy: Any) -> Any:
    """Returns the strategy's plug-in if it is Shardkeep's, and otherwise None."""
    found = getattr(strategy, "_checkpoint_io", None)
    return found if isinstance(found, _plugin_class) else None


def _is_a(value: object, name: str) -> bool:
    """Returns whether `value` is of Lightning's class `name`, from either of its packages."""
    return any(kind.__name__ == name for kind in type(value).__mro__)


@dataclasses.dataclass
class _Job:
    """What the hooks remember about one Trainer."""

    own: dict[str, Any] | None = None  # The generators that a resume is still to set.
    epoch_start: dict[str, Any] | None = None  # The generators before this epoch's iterator.
    is_resumed_epoch: bool = False
    is_saving: bool = False
    is_requeuing: bool = False
    requeue: Callable[[], None] | None = None  # SLURM's signal came during a save.


_jobs: "weakref.WeakKeyDictionary[Any, _Job]" = weakref.WeakKeyDictionary()


def _job(trainer: Any) -> _Job:
    return _jobs.setdefault(trainer, _Job())


@contextlib.contextmanager
def _set(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _wait_on_all_ranks(strategy: Any) -> None:
    """Only rank 0 knows when an asynchronous save has taken its name."""
    files.wait()
    if (plugin := _plugin(strategy)) and plugin.asynchronous:
        strategy.barrier("shardkeep")


# These hooks refuse what would otherwise go wrong in silence.


@_hook(_TRAINER, "strategies.strategy:Strategy.connect")
def _connect(original: _Hook, strategy: Any, model: Any) -> None:
    if _plugin(strategy):
        if _is_a(strategy, "DeepSpeedStrategy"):
            raise UnsupportedError(
                "DeepSpeedStrategy writes its own checkpoints, and cannot use Shardkeep's "
                "CheckpointIO. Remove the plug-in. Shardkeep reads and converts those checkpoints."
            )
        for logger in getattr(getattr(model, "_trainer", None), "loggers", ()):
            if getattr(logger, "_log_model", False):
                raise UnsupportedError(
                    f"{type(logger).__name__} uploads only checkpoints that are single files, and "
                    "Shardkeep's are directories. Give it log_model=False, or remove the plug-in."
                )
    original(strategy, model)


@_hook(_TRAINER, "core.saving:_load_state")
def _load_state(original: _Hook, cls: Any, checkpoint: Any, /, *rest: Any, **given: Any) -> Any:
    settings = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_KEY)
    if type(settings) is dict:
        for keys, _ in values.find(settings, values.is_opaque):
            raise InvalidArgumentError(
                f"the checkpoint has the hyperparameter {keys[0]!r} only as data, from which no "
                f"object can be made. Give it to {cls.__name__}.load_from_checkpoint again."
            )
        if values.is_opaque(checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_TYPE)):
            del checkpoint[cls.CHECKPOINT_HYPER_PARAMS_TYPE]
    return original(cls, checkpoint, *rest, **given)


# These hooks read a checkpoint outside the plug-in.


@_hook(_TRAINER, "core.saving:pl_load")
def _load_for_class(
    original: _Hook, path: Any, map_location: Any = None, weights_only: bool | None = None
) -> Any:
    files.wait()
    if not files.is_native(path):
        return original(path, map_location=map_location, weights_only=weights_only)
    checkpoint = reading.read(path, map_location, weights_only, may_keep_data=False)
    checkpoint.pop(values.RANKS, None)
    return checkpoint


@_hook(_FABRIC, "plugins.io.torch_io:pl_load")
def _load_without_plugin(
    original: _Hook, path: Any, map_location: Any = None, weights_only: bool | None = None
) -> Any:
    if not files.is_native(path):
        return original(path, map_location=map_location, weights_only=weights_only)
    return reading.read(path, map_location, weights_only, may_keep_data=True)


@_hook(_TRAINER, "cli:LightningCLI._parse_ckpt_path")
def _parse_ckpt_path(original: _Hook, cli: Any) -> None:
    """Lightning would pass over a directory, and build the model with the default settings."""
    command = cli.config.get("subcommand")
    path = command and cli.config[command].get("ckpt_path")
    files.wait()
    if not files.is_native(path):
        original(cli)
        return
    settings = dict(reading.read_hyperparameters(path))
    settings.pop("_instantiator", None)
    if "_class_path" in settings:
        settings = {"class_path": settings.pop("_class_path"), "dict_kwargs": settings}
    if settings:
        try:
            cli.config = cli.parser.parse_object({command: {"model": settings}}, cli.config)
        except SystemExit:
            print(f"{path}: its hyperparameters do not fit the model.", file=sys.stderr)
            raise


# These hooks save.


def _with_ranks(strategy: Any, checkpoint: dict[str, Any], is_sharded: bool) -> dict[str, Any]:
    trainer = getattr(strategy.lightning_module, "_trainer", None)
    if trainer is None:
        return checkpoint
    in_step = is_sharded or not (trainer.interrupted or _job(trainer).is_requeuing)
    return ranks.with_ranks(checkpoint, trainer, _job(trainer).epoch_start, in_step=in_step)


@_hook(_TRAINER, "trainer.trainer:Trainer.save_checkpoint")
def _save_from_trainer(original: _Hook, trainer: Any, *arguments: Any, **keywords: Any) -> None:
    if not (plugin := _plugin(trainer.strategy)):
        original(trainer, *arguments, **keywords)
        return
    job = _job(trainer)
    # Outside a run there is nothing to overlap with, and the job may be about to end.
    overlaps = trainer.state.status == "running" and not job.is_requeuing
    with (
        _set(job, "is_saving", True),
        _set(plugin, "asynchronous", plugin.asynchronous and overlaps),
    ):
        original(trainer, *arguments, **keywords)
    requeue, job.requeue = job.requeue, None
    if requeue is not None:
        requeue()


@_hook(_TRAINER, "trainer.connectors.signal_connector:_SignalConnector._slurm_sigusr_handler_fn")
def _requeue(original: _Hook, connector: Any, *arguments: Any) -> None:
    """SLURM ends the job as soon as this has run, and a save cannot begin within another."""
    job = _job(connector.trainer)

    def run() -> None:
        with _set(job, "is_requeuing", True):
            original(connector, *arguments)

    if job.is_saving:
        job.requeue = run
    else:
        run()


@_hook(_TRAINER, "strategies.strategy:Strategy.save_checkpoint")
def _save_whole(
    original: _Hook, strategy: Any, checkpoint: Any, filepath: Any, storage_options: Any = None
) -> None:
    if _plugin(strategy):
        checkpoint = _with_ranks(strategy, checkpoint, is_sharded=False)
    original(strategy, checkpoint, filepath, storage_options)


@_hook(_TRAINER, f"{_MODEL_PARALLEL}.save_checkpoint", f"{_FSDP}.save_checkpoint")
def _save_sharded(
    original: _Hook, strategy: Any, checkpoint: Any, filepath: Any, storage_options: Any = None
) -> None:
    if not (plugin := _plugin(strategy)):
        original(strategy, checkpoint, filepath, storage_options)
        return
    files.refuse_options(storage_options)
    checkpoint = _with_ranks(strategy, checkpoint, is_sharded=True)
    sharded.save(strategy, checkpoint, filepath, plugin.asynchronous)


@_hook(_TRAINER, f"{_MODEL_PARALLEL}.lightning_module_state_dict")
def _model_state(original: _Hook, strategy: Any) -> Any:
    return (sharded.model_state if _plugin(strategy) else original)(strategy)


@_hook(_TRAINER, f"{_MODEL_PARALLEL}.optimizer_state")
def _optimizer_state(original: _Hook, strategy: Any, optimizer: Any) -> Any:
    return (sharded.optimizer_state if _plugin(strategy) else original)(strategy, optimizer)


@_hook(_TRAINER, f"{_FSDP}.lightning_module_state_dict", f"{_FSDP}.optimizer_state")
def _fsdp_state(original: _Hook, strategy: Any, *arguments: Any, **keywords: Any) -> Any:
    kind = "sharded" if _plugin(strategy) else strategy._state_dict_type
    with _set(strategy, "_state_dict_type", kind):
        return original(strategy, *arguments, **keywords)


@_hook(_TRAINER, "trainer.trainer:Trainer._teardown")
def _teardown(original: _Hook, trainer: Any) -> None:
    """The sharded strategies do not tear their plug-in down."""
    try:
        if _plugin(trainer.strategy) and trainer.interrupted:
            files.wait()  # The other ranks may never come.
        elif _plugin(trainer.strategy):
            _wait_on_all_ranks(trainer.strategy)
    finally:
        original(trainer)


@_hook(_TRAINER, "loops.fit_loop:_FitLoop.on_run_end")
def _end_training(original: _Hook, loop: Any) -> None:
    """An `on_train_end` hook may read or upload the best checkpoint."""
    if _plugin(loop.trainer.strategy):
        _wait_on_all_ranks(loop.trainer.strategy)
    original(loop)


# These hooks keep ModelCheckpoint in step with a save that is still under way.


@_hook(_TRAINER, f"{_CALLBACK}.file_exists")
def _file_exists(original: _Hook, callback: Any, filepath: Any, trainer: Any) -> Any:
    exists = files.will_exist(filepath) if trainer.is_global_zero else None
    if exists is None:
        return original(callback, filepath, trainer)
    return trainer.strategy.reduce_boolean_decision(exists, all=False)


@_hook(_TRAINER, f"{_CALLBACK}._link_checkpoint")
def _link(original: _Hook, trainer: Any, filepath: str, linkpath: str) -> None:
    if not _plugin(trainer.strategy):
        original(trainer, filepath, linkpath)
        return
    if trainer.is_global_zero:
        files.link(filepath, linkpath)
    trainer.strategy.barrier()


@_hook(_TRAINER, f"{_CALLBACK}._remove_checkpoint")
def _remove(original: _Hook, callback: Any, trainer: Any, filepath: str) -> None:
    """Lightning moves the link only after it has removed what the link points to."""
    link, newest = callback.last_model_path, callback._last_checkpoint_saved
    is_linked = callback.save_last == "link" and link and newest and filepath not in (link, newest)
    if is_linked and _plugin(trainer.strategy) and trainer.is_global_zero:
        files.link(newest, link)
    original(callback, trainer, filepath)


# These hooks resume.


@_hook(_FABRIC, "fabric:Fabric.load")
def _load_in_fabric(original: _Hook, fabric: Any, *arguments: Any, **keywords: Any) -> Any:
    if _plugin(fabric.strategy):
        _wait_on_all_ranks(fabric.strategy)
    return original(fabric, *arguments, **keywords)


@_hook(_TRAINER, f"{_MODEL_PARALLEL}.load_checkpoint", f"{_FSDP}.load_checkpoint")
def _load_sharded(
    original: _Hook, strategy: Any, checkpoint_path: Any, weights_only: bool | None = None
) -> Any:
    path = strategy.broadcast(checkpoint_path)
    if not strategy.broadcast(files.is_native(path)):
        return original(strategy, path, weights_only)
    return sharded.restore(strategy, path, weights_only, _is_a(strategy, "FSDPStrategy"))


@_hook(_TRAINER, f"{_CONNECTOR}.resume_start")
def _resume_start(
    original: _Hook, connector: Any, checkpoint_path: Any = None, weights_only: bool | None = None
) -> None:
    trainer = connector.trainer
    plugin, _job(trainer).own = _plugin(trainer.strategy), None
    if plugin and checkpoint_path:
        _wait_on_all_ranks(trainer.strategy)
    original(connector, checkpoint_path, weights_only)
    checkpoint = connector._loaded_checkpoint
    if checkpoint_path and (plugin or files.is_native(checkpoint_path)):
        resized = plugin.resized_loaders if plugin else "refuse"
        _job(trainer).own = ranks.take_own(checkpoint, checkpoint_path, trainer, resized)


@_hook(_TRAINER, f"{_CONNECTOR}.restore")
def _restore_after_tuning(
    original: _Hook, connector: Any, *arguments: Any, **keywords: Any
) -> None:
    """The tuner puts the weights back, and the job goes on with the generators as they are."""
    original(connector, *arguments, **keywords)
    _job(connector.trainer).own = None


@_hook(_TRAINER, "loops.fit_loop:_FitLoop._load_combined_loader_states")
def _load_positions(original: _Hook, loop: Any) -> None:
    """A loader draws its epoch's order again, and so needs the epoch and the generators of then."""
    trainer, job = loop.trainer, _job(loop.trainer)
    if job.own is not None:
        ranks.rewind(job.own, trainer)
        set_epoch = sys.modules[original.__module__]._set_sampler_epoch
        for loader in ranks.train_loaders(trainer):
            set_epoch(loader, loop.epoch_progress.current.processed)
    if _plugin(trainer.strategy):
        job.epoch_start = ranks.generators(trainer)
    original(loop)


@_hook(_FABRIC, "utilities.distributed:_DatasetSamplerWrapper.reset")
def _draw_order(original: _Hook, wrapper: Any) -> None:
    ranks.before_wrapper_draws(wrapper)
    original(wrapper)


@_hook(_TRAINER, "loops.fit_loop:_FitLoop.on_advance_start")
def _start_epoch(original: _Hook, loop: Any) -> None:
    """By now the Trainer has drawn all that it draws at the start of a job."""
    job = _job(loop.trainer)
    own, job.own, job.is_resumed_epoch = job.own, None, job.own is not None
    if own is not None:
        ranks.restore(own, loop.trainer)
    original(loop)


@_hook(_TRAINER, "loops.training_epoch_loop:_TrainingEpochLoop.on_run_start")
def _start_batches(original: _Hook, loop: Any, data_fetcher: Any) -> None:
    """An unbroken run makes an epoch's iterator here, with a seed from the generators."""
    trainer, job = loop.trainer, _job(loop.trainer)
    fetched = loop.batch_progress.current.ready
    if trainer.current_epoch > 0 and not fetched:
        if _plugin(trainer.strategy):
            job.epoch_start = ranks.generators(trainer)
        if job.is_resumed_epoch and all(map(ranks.can_start_again, ranks.train_loaders(trainer))):
            iter(data_fetcher)
    elif job.is_resumed_epoch and fetched and loop._num_ready_batches_reached():
        # Under max_steps, Lightning would add a batch to an epoch that had ended.
        data_fetcher.done = True
        getattr(data_fetcher, "batches", []).clear()
    original(loop, data_fetcher)
