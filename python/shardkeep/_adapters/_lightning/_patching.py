"""Wraps methods of Lightning's classes, under either of its package names.

A plug-in is told of no Trainer and no strategy, so the functions in `_hooks` and `_resuming` are
put around Lightning's own code.
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

from shardkeep._adapters import _libraries
from shardkeep._base._errors import UnsupportedError

_OLDEST_VERSION = (2, 6)
FABRIC = ("lightning.fabric", "lightning_fabric")
TRAINER = ("lightning.pytorch", "pytorch_lightning")
MODEL_PARALLEL = "strategies.model_parallel:ModelParallelStrategy"
FSDP = "strategies.fsdp:FSDPStrategy"

Hook = Callable[..., Any]  # It takes the original, and then the original's arguments.

_hooks: dict[tuple[str, ...], list[tuple[str, Hook]]] = {FABRIC: [], TRAINER: []}
_installed: set[str] = set()
_plugin_class: Any = None


def hook(packages: tuple[str, ...], *places: str) -> Callable[[Hook], Hook]:
    """Registers a hook for each place, which is given as "module:Class.method"."""

    def register(function: Hook) -> Hook:
        _hooks[packages] += [(place, function) for place in places]
        return function

    return register


def install(plugin_class: type) -> None:
    """Hooks each of Lightning's packages that is imported. A package gets all hooks or none."""
    global _plugin_class
    _plugin_class = plugin_class
    for packages, hooks in _hooks.items():
        for package in packages:
            if package in sys.modules and package not in _installed:
                _libraries.require_version(
                    package, _version(package), _OLDEST_VERSION, "Install such a version."
                )
                for (owner, name), function in [
                    (_find(package, at), function) for at, function in hooks
                ]:
                    _wrap(owner, name, function)
                importlib.import_module(f"{package}.plugins").CheckpointIO.register(plugin_class)
                _installed.add(package)


def _version(package: str) -> str:
    return str(getattr(sys.modules[package.partition(".")[0]], "__version__", "unknown"))


def _find(package: str, place: str) -> tuple[Any, str]:
    """Returns the owner and the name of the function at `place`. Raises if Lightning lacks it."""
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


def _wrap(owner: Any, name: str, function: Hook) -> None:
    """Replaces the function `name` of `owner` by the hook `function`, which gets the original."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        return function(original, *arguments, **keywords)

    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(wrapper) if is_static else wrapper)


def plugin_of(strategy: Any) -> Any:
    """Returns the strategy's plug-in if it is Shardkeep's, and otherwise None."""
    found = getattr(strategy, "_checkpoint_io", None)
    return found if isinstance(found, _plugin_class) else None


def is_a(value: object, name: str) -> bool:
    """Returns whether `value` is of Lightning's class `name`, from either of its packages."""
    return any(kind.__name__ == name for kind in type(value).__mro__)


def wraps_plugin(strategy: Any) -> bool:
    """Returns whether Shardkeep's plug-in is inside another, such as AsyncCheckpointIO."""
    inner = getattr(strategy, "_checkpoint_io", None)
    return inner is not None and bool(plugin_of(inner) or wraps_plugin(inner))
