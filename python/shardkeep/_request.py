"""From a nested state to the description of a load, and back into the state afterwards."""

from collections.abc import Hashable, Iterable, MutableMapping, Sequence
from typing import Any

import numpy as np

from shardkeep import _arrays, _core, _dataclasses, _generators, _loaders, _nesting
from shardkeep._description import Description
from shardkeep._errors import InvalidArgumentError, NotFoundError, UnsupportedError
from shardkeep._filling import (
    Finish,
    adopted,
    after,
    is_same,
    reordered,
    replaced,
    unshared,
    updated,
)
from shardkeep._layout import Local, whole
from shardkeep._markers import PerRank
from shardkeep._module_request import ModuleRequest
from shardkeep._modules import Modules, is_module, is_optimizer
from shardkeep._nesting import Name, Scope, child
from shardkeep._optimizer_dtypes import load_state_dict
from shardkeep._optimizer_request import OptimizerRequest
from shardkeep._parameter_names import ParameterNames
from shardkeep._stored import Names, Stored
from shardkeep._subclass_request import ask_composite, forget_derived_values

# These keys were added to torch's classes over time, or are settings that the constructor has made.
# An object keeps its own value for one that the checkpoint lacks.
_OPTIONAL_KEYS = {
    "torch.optim.lr_scheduler": {
        *("_is_initial", "_get_lr_called_within_step", "_last_lr", "_step_count", "verbose"),
        *("default_min_lr", "mode_worse", "use_beta1", "_anneal_func_type", "_scale_fn_custom"),
    },
    "torch.amp.grad_scaler": {
        "growth_factor",
        "backoff_factor",
        "growth_interval",
        "_growth_tracker",
    },
}


class Options(_core.LoadOptions):
    """The engine's options, with the settings that it does not give back."""

    strict: bool
    cast: bool
    renames: bool


class Request:
    """Nothing in the state changes before the engine has checked the request and loaded it."""

    def __init__(
        self, state: Any, source: _core.Source, options: Options, rank: int, size: int
    ) -> None:
        self.description = Description(loading=True)
        self.options = options
        self.size = size
        self.stored = Stored(source, renamed=options.renamed if options.renames else str)
        self.stored.check_exclusions(options)
        self.modules = Modules()
        self.parameters = ParameterNames(state, self.modules)
        self._of_rank = self.stored.of_rank(rank, size)
        self.optimizer_settings: dict[str, Finish] = {}  # Several optimizers may ask for each.
        self._claimed: set[str] = set()
        self._containers: dict[int, Any] = {}
        self._tied: dict[Hashable, list[tuple[str, Local]]] = {}
        self._watched: set[str] = set()
        self._last_steps: list[Finish] = []
        self._mismatches: dict[str, list[str]] = {"missing": [], "unexpected": []}
        is_mutable = isinstance(state, MutableMapping | list) or _dataclasses.is_instance(state)
        if not (is_mutable or _generators.tag_of(state) or _nesting.is_live(state)):
            raise InvalidArgumentError(
                f"a {type(state).__name__} cannot be loaded into. Put it in a dict, or take what "
                "load(path) returns."
            )
        self._finish = self.ask(None, state, Scope())
        self._add_tied()

    def finish(self) -> dict[str, list[str]]:
        """Fills the state. Returns the missing and unexpected names that the engine did not see."""
        self.description.deliver()
        forget_derived_values(self)
        self._finish()
        for step in self._last_steps:
            step()
        return self._mismatches

    def add_mismatches(self, missing: list[str], unexpected: list[str]) -> None:
        """Reports these names, or raises if the load is strict."""
        if self.options.strict and (missing or unexpected):
            parts = ("Requested but not stored", missing), ("Stored but not taken", unexpected)
            listed = " ".join(
                f"{what}: {', '.join(map(repr, names))}." for what, names in parts if names
            )
            raise (NotFoundError if missing else InvalidArgumentError)(
                f"{self.stored.path}: the checkpoint does not match the module. {listed} Build the "
                "module as it was saved, or give rename= for names that have changed."
            )
        self._mismatches["missing"] += missing
        self._mismatches["unexpected"] += unexpected

    def expect_all_below(self, name: Name) -> None:
        """Makes each stored name below `name` unexpected, unless some rank requests it.

        The engine checks only the top-level keys that a request names. An alias names the key of
        its target without requesting anything, so each key gets one that is not stored.
        """
        names = self.stored.common
        for rest in names.below(name):
            stored = child(name, rest)
            top = stored.partition(".")[0]
            if (
                top not in self._watched
                and names.entries[stored].tensor
                and self.options.selects(stored)
            ):
                self._watched.add(top)
                self.description.core.add_alias(f"{top}.<any other name>", stored)

    def close(self) -> None:
        """Lets go of the state and the checkpoint.

        The steps that `finish` runs refer back to the request, so it would otherwise keep both
        until Python's cycle collector runs.
        """
        vars(self).clear()

    def ask(self, name: Name, value: Any, scope: Scope) -> Finish:
        if isinstance(value, PerRank):
            inner = self.ask(name, value.value, scope._replace(per_rank=True))
            return after(value, lambda: setattr(value, "value", inner()))
        if _arrays.is_array(value):
            if _arrays.is_composite(value):
                return ask_composite(self, name, value, scope, self.names(scope))
            return self._ask_tensor(_leaf(name), value, scope)
        if _nesting.is_stateful(value):
            return self._ask_stateful(name, value, scope._replace(in_stateful=True))
        if _dataclasses.is_instance(value) and not self._is_object(name, scope):
            return self._ask_dataclass(name, value, scope)
        if isinstance(value, dict | list):
            if id(value) in self._containers:
                # It stands in a second place, which may be stored with other values.
                copy = self.ask(name, unshared(value, scalars=False), scope)
                return lambda: value if is_same(value, loaded := copy()) else loaded
            self._containers[id(value)] = value
        if not _nesting.is_live(value):
            return self._ask_plain(name, value, scope)
        if self._is_object(name, scope) or not _nesting.has_plain_keys(value):
            return self._ask_inside_object(_leaf(name), value, scope)
        return self._ask_parts(name, value, scope)

    def names(self, scope: Scope) -> Names:
        return self._of_rank if scope.per_rank else self.stored.common

    def _is_object(self, name: Name, scope: Scope) -> bool:
        """The root counts only if all of the checkpoint is that one object."""
        entry = self.names(scope).find(_leaf(name))
        if entry is None or entry.tensor is not None:
            return False
        return name is not None or isinstance(self.stored.node(None), str)

    def _has_parts(self, name: Name, value: Any, scope: Scope) -> bool:
        """A per-rank container is stored in parts if it holds a tensor, as a fresh one may not."""
        if scope.per_rank and _nesting.is_container(value) and self._of_rank.below(name):
            return _nesting.has_plain_keys(value)
        return _nesting.is_taken_apart(value, scope.per_rank)

    def _claim(self, name: str) -> bool:
        """False if the patterns leave it out."""
        if name in self._claimed:
            raise InvalidArgumentError(
                f"two paths of the state both give the name {name!r}. Rename a key of one."
            )
        self._claimed.add(name)
        return self.options.selects(name)

    def _ask_parts(
        self, name: Name, container: Any, scope: Scope, new_keys: Iterable[Any] = ()
    ) -> Finish:
        items = dict(_nesting.entries(container)) | dict.fromkeys(new_keys)
        if isinstance(container, list | tuple) and container and all(map(is_module, container)):
            inner = scope._replace(in_stateful=True)
            asked = {
                k: self._ask_module(child(name, k), v, inner, container) for k, v in items.items()
            }
            self.expect_all_below(name)
        else:
            asked = {key: self.ask(child(name, key), item, scope) for key, item in items.items()}
        order = (
            self.stored.key_order(name) if isinstance(container, dict) and len(items) > 1 else []
        )

        def finish() -> Any:
            filled = updated(container, {key: value() for key, value in asked.items()})
            return reordered(filled, order) if order else filled

        return finish

    def _ask_module(
        self, name: Name, module: Any, scope: Scope, stage_of: Sequence[Any] = ()
    ) -> Finish:
        return ModuleRequest(self, name, module, scope, stage_of).ask()

    def _ask_dataclass(self, name: Name, value: Any, scope: Scope) -> Finish:
        if not _nesting.is_live(value) and not self.names(scope).below(name):
            return self._ask_object(_leaf(name), value, scope)
        own = unshared(_dataclasses.attributes(value), scalars=False)
        parts = self._ask_parts(name, own, scope._replace(in_stateful=True))
        return lambda: _dataclasses.with_attributes(value, parts(), in_place=name is None)

    def _ask_stateful(self, name: Name, value: Any, scope: Scope) -> Finish:
        if is_module(value):
            return self._ask_module(name, value, scope)
        is_rng = isinstance(value, _generators.Rng)
        if (is_rng or _loaders.is_loader(value)) and (own := self._ask_own(name, value, scope)):
            if not is_rng:
                return own
            # Another object's load_state_dict() may draw random numbers.
            self._last_steps.append(own)
            return lambda: value
        state = None
        if is_optimizer(value) and not scope.per_rank:
            state = OptimizerRequest(self, name, value).ask()
        is_matched = state is not None
        if state is None:
            with _generators.globals_kept():
                fresh = unshared(value.state_dict())
            state = self._ask_known_keys(
                name, value, fresh, scope._replace(per_rank=scope.per_rank or is_rng)
            )
        return after(value, lambda: load_state_dict(self, value, state(), is_matched=is_matched))

    def _ask_own(self, name: Name, value: Any, scope: Scope) -> Finish | None:
        """Asks for all that is stored for a data loader or an Rng, without its state_dict().

        A fresh loader would start an iterator for that. Returns None if nothing is stored, or if
        the patterns select only a part of a loader.
        """
        stored = self.stored
        names = [child(name, rest) for rest in stored.any_rank.below(name)]
        if name is not None and stored.any_rank.find(name):
            names.append(name)
        selected = list(filter(self.options.selects, names))
        if not selected:
            return (lambda: value) if names else None
        marker = stored.common.find(child(name, _loaders.RANKS_KEY))
        saved_on, here = self.size, self.size
        if places := stored.by_rank.get(selected[0]):
            saved_on, scope = next(iter(places))[1], scope._replace(per_rank=True)
        elif marker:
            saved_on, here = stored.read(marker), _loaders.job_size()
        if saved_on != here:
            raise InvalidArgumentError(
                f"{stored.path}: {_leaf(name)!r} was saved per rank by {saved_on} "
                f"rank{'s' * (saved_on != 1)}, and does not say how {here} should go on. "
                f"Resume on {saved_on}. To start it anew, give exclude={child(name, '*')!r}."
            )
        if len(selected) < len(names) and _loaders.is_loader(value):
            return None
        if not self.names(scope).below(name):
            state = self.ask(name, None, scope)
        else:
            state = self._take(
                stored.node(name) or _flat(name, self.names(scope).below(name)), None, scope
            )

        def finish() -> Any:
            if (loaded := state()) is None:
                return value  # The load is not strict, and has reported it as missing.
            if marker:
                del loaded[_loaders.RANKS_KEY]
            value.load_state_dict(loaded)
            return value

        return finish

    def _ask_known_keys(self, name: Name, owner: Any, state: Any, scope: Scope) -> Finish:
        """Leaves out the keys that an older torch did not store for an object such as `owner`."""
        names, kept = self.names(scope), {}
        for kind in type(owner).__mro__ if isinstance(state, dict) and names.below(name) else ():
            for key in _OPTIONAL_KEYS.get(kind.__module__, ()):
                if key in state and not names.holds(child(name, key)):
                    kept[key] = state.pop(key)
        asked = self._ask_state(name, state, scope)
        return (lambda: asked() | kept) if kept else asked

    def _ask_state(self, name: Name, state: Any, scope: Scope) -> Finish:
        """A fresh object may lack values that it gains later. load_state_dict judges them.

        Tensors count only if they are this rank's own, since nothing says how others are to be cut.
        """
        if (
            not isinstance(state, dict)
            or not self._has_parts(name, state, scope)
            or self._is_object(name, scope)
        ):
            return self.ask(name, state, scope)
        names, node, own = self.names(scope), self.stored.node(name), set(map(str, state))

        def is_gained(key: Any) -> bool:
            new = child(name, key)
            if str(key) in own or not self.options.selects(new):
                return False
            if scope.per_rank:
                return bool(names.find(new) or names.below(new))
            if names.below(new):
                return not names.has_tensors(new)
            return self._is_object(new, scope)

        stored_keys = node if isinstance(node, dict) else ()
        return self._ask_parts(name, state, scope, filter(is_gained, stored_keys))

    def _ask_tensor(self, name: str, value: Any, scope: Scope) -> Finish:
        if self._is_object(name, scope):
            return self._ask_inside_object(name, value, scope)
        if self._claim(name):
            local = _arrays.locate(name, value)
            if not isinstance(value, np.ndarray) and isinstance(local.array, np.ndarray):
                _refuse_foreign(name, value)
            if scope.per_rank:
                self._add_tensor(name, local, scope)
            else:
                self._tied.setdefault(_arrays.identity(value, local), []).append((name, local))
        return lambda: value

    def _add_tensor(self, name: str, local: Local, scope: Scope) -> None:
        if not self.names(scope).find(name):
            local = local._replace(parts=())  # It is reported, and its memory stays as it is.
        self.description.add_tensor(name, local, per_rank=scope.per_rank)

    def _add_tied(self) -> None:
        scope = Scope()
        for group in self._tied.values():
            if len(group) > 1:
                # Hugging Face stores only one of the names.
                group.sort(key=lambda each: not self.stored.common.find(each[0]))
            target, local = group[0]
            self._add_tensor(target, local, scope)
            for name, _ in group[1:]:
                self.description.core.add_alias(name, target)

    def _ask_object(self, name: str, value: Any, scope: Scope) -> Finish:
        if not self._claim(name):
            return lambda: value
        self.description.set_object(name, per_rank=scope.per_rank)
        if not self._is_object(name, scope):
            return lambda: value
        return lambda: replaced(value, self.description.core.object(name, self.stored.use_torch))

    def _ask_plain(self, name: Name, value: Any, scope: Scope) -> Finish:
        if _generators.tag_of(value):
            if _leaf(name) in self.stored.by_rank:
                scope = scope._replace(per_rank=True)
            return self._ask_object(_leaf(name), value, scope)
        names = self.names(scope)
        if self._is_object(name, scope):
            return self._ask_object(_leaf(name), value, scope)
        if name is not None and names.find(name):
            return self._take(name, value, scope)
        below = names.below(name)
        if below and name is not None and self._is_placeholder(name, value, scope, below):
            taken = self._take(self.stored.node(name) or _flat(name, below), None, scope)
            return lambda: replaced(value, taken())
        if self._has_parts(name, value, scope) or (name is None and value):
            return self._ask_parts(name, value, scope)
        if name is None:
            raise InvalidArgumentError(
                "the state is empty. For all that is stored, use load(path)."
            )
        parent = name.rpartition(".")[0]
        if value == {} and not below and parent and names.below(parent):
            return lambda: value  # PyTorch's distributed checkpoints drop empty dicts.
        return self._ask_object(name, value, scope)

    def _is_placeholder(self, name: str, value: Any, scope: Scope, below: list[str]) -> bool:
        """Whether all that is stored below `name` takes the place of this plain value."""
        if not _nesting.is_container(value):
            return value is None
        node = self.stored.node(name)
        if node is None or not all(self.options.selects(child(name, rest)) for rest in below):
            return False
        if isinstance(value, list | tuple):
            return isinstance(node, list | tuple)
        if value and not scope.in_stateful:
            return False
        # The empty state of a fresh optimizer must not pass for one, since it may have to be cut.
        return scope.per_rank or not self.names(scope).has_tensors(name)

    def _take(self, node: Any, value: Any, scope: Scope) -> Finish:
        """Asks for stored names as they are, in new memory."""
        names = self.names(scope)
        if not isinstance(node, str):
            parts = {
                key: self._take(item, None, scope)
                for key, item in _nesting.entries(node)
                if not isinstance(item, str) or (names.find(item) and self.options.selects(item))
            }
            if isinstance(node, dict):
                versions = _nesting.versions_of(node)
                return lambda: _nesting.with_versions({k: v() for k, v in parts.items()}, versions)
            return lambda: type(node)(part() for part in parts.values())
        tensor = names.entries[node].tensor
        if tensor is None:
            return self._ask_object(node, value, scope)
        if not self._claim(node):
            return lambda: value
        use_torch = self.stored.use_torch and not self.stored.was_numpy(node)
        array = _arrays.empty(tensor.dtype, tensor.shape, use_torch)
        if array is None:
            raise UnsupportedError(f"{node!r}: no array here has the dtype {tensor.dtype}.")
        self.description.add_tensor(node, whole(array), per_rank=scope.per_rank)
        return lambda: array

    def _ask_inside_object(self, name: str, value: Any, scope: Scope) -> Finish:
        """Other formats keep NumPy's arrays, and some small tensors, as parts of objects."""
        self._ask_object(name, None, scope)
        entry = self.names(scope).find(name)
        if entry is None or entry.tensor or not self.options.selects(name):
            return lambda: value
        return adopted(f"{self.stored.path}: {name!r}", value, self.stored.read(entry))


def _leaf(name: Name) -> str:
    return _nesting.ROOT_NAME if name is None else name


def _flat(name: Name, below: list[str]) -> dict[str, str]:
    return {rest: child(name, rest) for rest in below}


def _refuse_foreign(name: str, value: Any) -> None:
    array = getattr(value, "local", value)
    if not isinstance(array, np.ndarray):
        raise UnsupportedError(
            f"{name!r}: a {type(array).__name__} may be immutable. Load into a NumPy array."
        )
