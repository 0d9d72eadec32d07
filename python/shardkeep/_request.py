"""From a nested state to the description of a load, and back into the state afterwards."""

from collections.abc import Hashable, Iterable, MutableMapping
from typing import Any

import numpy as np

from shardkeep import _arrays, _core, _nesting
from shardkeep._description import Description
from shardkeep._errors import InvalidArgumentError, UnsupportedError
from shardkeep._filling import Finish, adopted, after, is_same, replaced, unshared, updated
from shardkeep._layout import Local, whole
from shardkeep._markers import PerRank
from shardkeep._modules import Modules, is_module, is_optimizer
from shardkeep._nesting import Name, Scope, child
from shardkeep._optimizer_dtypes import load_state_dict
from shardkeep._optimizer_request import OptimizerRequest
from shardkeep._parameter_names import ParameterNames
from shardkeep._stored import Names, Stored
from shardkeep._subclass_request import ask_composite, forget_derived_values


class Request:
    """Nothing in the state changes before the engine has checked the request and loaded it."""

    def __init__(
        self, state: Any, source: _core.Source, options: _core.LoadOptions, rank: int, size: int
    ) -> None:
        self.description = Description(loading=True)
        self.options = options
        self.stored = Stored(source, renamed=options.renamed)
        self.stored.check_exclusions(options)
        self.modules = Modules()
        self.parameters = ParameterNames(state, self.modules)
        self._of_rank = self.stored.of_rank(rank, size)
        self.optimizer_settings: dict[str, Finish] = {}  # Several optimizers may ask for each.
        self._claimed: set[str] = set()
        self._containers: dict[int, Any] = {}
        self._tied: dict[Hashable, list[tuple[str, Local]]] = {}
        if not (_nesting.is_live(state) or isinstance(state, MutableMapping | list)):
            raise InvalidArgumentError(
                f"a {type(state).__name__} cannot be loaded into. Put it in a dict, or take what "
                "load(path) returns."
            )
        self._finish = self.ask(None, state, Scope())
        self._add_tied()

    def finish(self) -> None:
        self.description.deliver()
        forget_derived_values(self)
        self._finish()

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
                return ask_composite(self, name, value, scope, self._names(scope))
            return self._ask_tensor(_leaf(name), value, scope)
        if _nesting.is_stateful(value):
            return self._ask_stateful(name, value, scope._replace(in_stateful=True))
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

    def _names(self, scope: Scope) -> Names:
        return self._of_rank if scope.per_rank else self.stored.common

    def _is_object(self, name: Name, scope: Scope) -> bool:
        """The root counts only if all of the checkpoint is that one object."""
        entry = self._names(scope).find(_leaf(name))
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
        asked = {key: self.ask(child(name, key), item, scope) for key, item in items.items()}
        return lambda: updated(container, {key: value() for key, value in asked.items()})

    def _ask_stateful(self, name: Name, value: Any, scope: Scope) -> Finish:
        if is_module(value):
            module = self.modules.state_of(value)
            module.keep_wrappers_if(lambda key: self._names(scope).find(child(name, key)))
            entries = self._ask_parts(name, module.entries, scope)
            versions = self._other_versions(name, _nesting.versions_of(module.entries), scope)
            return after(value, entries, lambda: module.load(versions))
        loaded = None
        if is_optimizer(value) and not scope.per_rank:
            loaded = OptimizerRequest(self, name, value).ask()
        state = loaded or self._ask_state(name, unshared(value.state_dict()), scope)
        return after(value, lambda: load_state_dict(self, value, state()))

    def _other_versions(self, name: Name, own: dict[str, int], scope: Scope) -> dict[str, int]:
        """Of the submodules that are loaded, and were saved by another version of their class."""

        def is_loaded(prefix: Name) -> bool:
            below = self._names(scope).below(prefix)
            return any(self.options.selects(child(prefix, rest)) for rest in below)

        return {
            key: version
            for key, version in _nesting.versions_of(self.stored.node(name)).items()
            if version != own.get(key) and is_loaded(child(name, key) if key else name)
        }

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
        names, node, own = self._names(scope), self.stored.node(name), set(map(str, state))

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
        if not self._names(scope).find(name):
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
        names = self._names(scope)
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
        return scope.per_rank or not self._names(scope).has_tensors(name)

    def _take(self, node: Any, value: Any, scope: Scope) -> Finish:
        """Asks for stored names as they are, in new memory."""
        names = self._names(scope)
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
        entry = self._names(scope).find(name)
        if entry is None or entry.tensor or not self.options.selects(name):
            return lambda: value
        return adopted(f"{self.stored.path}: {name!r}", value, self.stored.read(entry))


def _leaf(name: Name) -> str:
    return _nesting.ROOT_NAME if name is None else name


def _flat(name: str, below: list[str]) -> dict[str, str]:
    return {rest: child(name, rest) for rest in below}


def _refuse_foreign(name: str, value: Any) -> None:
    array = getattr(value, "local", value)
    if not isinstance(array, np.ndarray):
        raise UnsupportedError(
            f"{name!r}: a {type(array).__name__} may be immutable. Load into a NumPy array."
        )
