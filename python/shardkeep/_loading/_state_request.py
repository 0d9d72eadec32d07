"""Walks a nested state to describe a load, and puts the loaded values back into the state."""

from collections.abc import Iterable, MutableMapping, Sequence
from typing import Any

import numpy as np

from shardkeep import _core, _generators
from shardkeep._base._errors import InvalidArgumentError, NotFoundError, UnsupportedError
from shardkeep._base._notes import quoted_list
from shardkeep._base._remedies import setting
from shardkeep._loading._filling import (
    MUTABLE,
    Filler,
    Finish,
    after,
    has_only_empty_dicts,
    is_same,
    reordered,
    unshared,
    updated,
    with_empty_dicts,
)
from shardkeep._loading._module_request import ModuleRequest
from shardkeep._loading._request import Options, Request
from shardkeep._loading._stateful_request import (
    ask_all_of,
    ask_stateful,
    check_ranks,
    is_partly_selected,
)
from shardkeep._loading._stored import Names, Stored, TensorRecord
from shardkeep._loading._subclass_request import ask_composite, forget_derived_values
from shardkeep._loading._tensor_requests import TensorRequests, if_stored
from shardkeep._markers import PerRank
from shardkeep._state import _arrays, _dataclasses, _loaders, _nesting
from shardkeep._state._description import Description
from shardkeep._state._layout import Local, whole
from shardkeep._state._modules import Modules, is_module
from shardkeep._state._names import LAYOUT_KEY, LOCAL_KEY, ROOT_NAME, Name, child
from shardkeep._state._nesting import Scope
from shardkeep._state._parameter_names import ParameterNames


class StateRequest(Request):
    """One rank's walk over the state, which the constructor makes.

    Nothing in the state changes before the engine has checked the request and loaded it.
    """

    def __init__(
        self, state: Any, source: _core.Source, options: Options, rank: int, size: int
    ) -> None:
        self.description = Description(loading=True)
        self.options = options
        self.size = size
        self.stored = Stored(
            source, None, options.renamed if options.renames else str, (rank, size)
        )
        self.stored.check_exclusions(options)
        self.modules = Modules()
        self.parameters = ParameterNames(state, self.modules)
        self.optimizer_settings: dict[str, Finish] = {}  # Several optimizers may ask for each.
        self.kept_scalars: set[int] = set()
        self._generators: set[int] = set()  # The ids of the random generators that the load sets.
        self._claimed: set[str] = set()
        self._filler = Filler()
        self.tensors = TensorRequests(self.stored.common, self._claimed, options)
        self._watched: set[str] = set()
        self.last_steps: list[Finish] = []
        self._mismatches: dict[str, list[str]] = {"missing": [], "unexpected": []}
        is_mutable = isinstance(state, MutableMapping | list) or _dataclasses.is_instance(state)
        if not (is_mutable or _generators.tag_of(state) or _nesting.loads_in_place(state)):
            raise InvalidArgumentError(
                f"a {type(state).__name__} cannot be loaded into. Put it in a dict, or take what "
                "load(path) returns."
            )
        self._finish = self.ask(None, state, Scope())
        self.tensors.describe(self.description)
        self._ask_hidden()

    def finish(self) -> dict[str, list[str]]:
        """Fills the state. Returns the missing and unexpected names that the engine did not see."""
        self.description.deliver()
        forget_derived_values(self)
        with _loaders.resuming_exactly(self._generators):
            self._finish()
        for step in self.last_steps:
            step()
        return self._mismatches

    def add_mismatches(self, missing: list[str], unexpected: list[str]) -> None:
        """Reports these names, or raises if the load is strict."""
        if self.options.strict and (missing or unexpected):
            parts = ("Requested but not stored", missing), ("Stored but not taken", unexpected)
            listed = " ".join(f"{what}: {quoted_list(names)}." for what, names in parts if names)
            raise (NotFoundError if missing else InvalidArgumentError)(
                f"{self.stored.path}: the checkpoint does not match the module. {listed} Build the "
                "module as it was saved.",
                remedies=[setting("If names have changed", "rename")],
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

    def ask_if_empty(self, name: Name, scope: Scope) -> None:
        """Asks for the empty dict of a module without state, since some rank has to request it."""
        entry = None if name is None or name in self._claimed else self.names(scope).find(name)
        if name is not None and entry and not entry.tensor and self.stored.read(entry) == {}:
            self._ask_object(name, None, scope)

    def close(self) -> None:
        """Lets go of the state and the checkpoint.

        The steps that `finish` runs refer back to the request, so it would otherwise keep both
        until Python's cycle collector runs.
        """
        vars(self).clear()

    def ask(self, name: Name, value: Any, scope: Scope) -> Finish:
        if value is None and name not in self.stored.positions:
            return self.ask_plain(name, value, scope)
        if name is not None and not scope.per_rank and self.tensors.take(name, value):
            return lambda: value
        if isinstance(value, PerRank):
            inner = self.ask(name, value.value, scope._replace(per_rank=True))
            return after(value, lambda: setattr(value, "value", inner()))
        if _arrays.is_array(value):
            if scope.per_rank and (layout := self.stored.own.find(child(name, LAYOUT_KEY))):
                return self._ask_own_shard(name, value, self.stored.read(layout), scope)
            if _arrays.is_composite(value):
                return ask_composite(self, name, value, scope, self.names(scope))
            return self._ask_tensor(_leaf(name), value, scope)
        if is_module(value):
            return self._ask_module(name, value, scope._replace(in_stateful=True))
        if _nesting.is_stateful(value):
            return ask_stateful(self, name, value, scope._replace(in_stateful=True))
        if name in self.stored.positions:
            check_ranks(self, name)
            if not is_partly_selected(self, name):
                position = ask_all_of(self, name, scope)
                return lambda: self._filler.replaced(value, position()) if position else value
        if _dataclasses.is_instance(value) and not self.is_object(name, scope):
            return self._ask_dataclass(name, value, scope)
        if isinstance(value, MUTABLE) and not self._filler.claim(value):
            # The container occurs in a second place, which may be stored with other values.
            copy = self.ask(name, unshared(value, scalars=False), scope)
            return lambda: value if is_same(value, loaded := copy()) else loaded
        if not _nesting.loads_in_place(value):
            return self.ask_plain(name, value, scope)
        if self.is_object(name, scope) or not _nesting.has_plain_keys(value):
            return self._ask_inside_object(_leaf(name), value, scope)
        return self.ask_parts(name, value, scope)

    def names(self, scope: Scope) -> Names:
        return self.stored.own if scope.per_rank else self.stored.common

    def is_object(self, name: Name, scope: Scope) -> bool:
        """Returns whether `name` is stored as one object.

        The root counts as one only if nothing else is stored.
        """
        entry = self.names(scope).find(_leaf(name))
        if entry is None or entry.tensor is not None:
            return False
        return name is not None or isinstance(self.stored.node(None), str)

    def has_parts(self, name: Name, value: Any, scope: Scope) -> bool:
        """Returns whether the items of `value` are asked for under names of their own.

        A per-rank container is stored in parts if it held a tensor, which a fresh one may not hold
        yet.
        """
        if scope.per_rank and _nesting.is_container(value) and self.stored.own.below(name):
            return _nesting.has_plain_keys(value)
        return _nesting.is_taken_apart(value, scope.per_rank)

    def _claim(self, name: str) -> bool:
        """Returns whether the patterns select `name`. Raises if the state has that name twice."""
        if name in self._claimed:
            raise InvalidArgumentError(
                f"two paths of the state both give the name {name!r}. Rename a key of one."
            )
        self._claimed.add(name)
        return self.options.selects(name)

    def ask_parts(
        self, name: Name, container: Any, scope: Scope, new_keys: Iterable[Any] = ()
    ) -> Finish:
        items = dict(_nesting.entries(container)) | dict.fromkeys(new_keys)
        if isinstance(container, list | tuple) and container and all(map(is_module, container)):
            inner = scope._replace(in_stateful=True)
            asked = {
                k: self._ask_module(child(name, k), v, inner, container) for k, v in items.items()
            }
            self.expect_all_below(name)
            for key, _ in _nesting.entries(self.stored.node(name) or ()):
                self.ask_if_empty(child(name, key), scope)
        else:
            others = items.items() if scope.per_rank else self.tensors.others(name, items.items())
            asked = {key: self.ask(child(name, key), item, scope) for key, item in others}
        has_order = isinstance(container, dict) and len(items) > 1
        order = self.stored.key_order(name, items) if has_order else []

        def finish() -> Any:
            filled = updated(container, items | {key: value() for key, value in asked.items()})
            return reordered(filled, order) if order else filled

        return finish

    def _ask_module(
        self, name: Name, module: Any, scope: Scope, stage_of: Sequence[Any] = ()
    ) -> Finish:
        return ModuleRequest(self, name, module, scope, stage_of).ask()

    def _ask_dataclass(self, name: Name, value: Any, scope: Scope) -> Finish:
        if not _nesting.loads_in_place(value) and not self.names(scope).below(name):
            return self._ask_object(_leaf(name), value, scope)
        own = _dataclasses.attributes(value)
        parts = self.ask_parts(name, own, scope._replace(in_stateful=True))
        return lambda: _dataclasses.with_attributes(value, parts(), in_place=name is None)

    def _ask_own_shard(self, name: Name, tensor: Any, layout: Any, scope: Scope) -> Finish:
        """Asks for this rank's shard of a DTensor that was saved under PerRank with `layout`."""
        if self.options.selects(child(name, LOCAL_KEY)):
            _arrays.per_rank_shards().check_layout(f"{self.stored.path}: {name!r}", layout, tensor)
        self._ask_object(child(name, LAYOUT_KEY), None, scope)
        local = _arrays.torch_side().local_of(tensor)
        return after(tensor, self.ask(child(name, LOCAL_KEY), local, scope))

    def _ask_tensor(self, name: str, value: Any, scope: Scope) -> Finish:
        """Asks for the tensor `name` to be loaded into the memory of `value`."""
        if self.is_object(name, scope):
            return self._ask_inside_object(name, value, scope)
        if self._claim(name):
            local = _arrays.locate(name, value)
            entry = self.stored.own.find(name) if scope.per_rank else None
            if entry and entry.tensor and _has_grown(entry.tensor, local):
                raise InvalidArgumentError(
                    f"{self.stored.path}: this rank saved {name!r} with the shape "
                    f"{list(entry.tensor.shape)}, but it has {list(local.shape)} now. Give it the "
                    "stored shape, or put None in its place to get it as it is."
                )
            if not isinstance(value, np.ndarray) and isinstance(local.array, np.ndarray):
                _refuse_foreign(name, value)
            if scope.per_rank:
                local = if_stored(self.stored.own, name, local)
                self.description.add_tensor(name, local, per_rank=True)
            else:
                self.tensors.add(name, value, local)
        return lambda: value

    def _ask_hidden(self) -> None:
        """Asks for Shardkeep's own records below the requested keys, as a strict load must."""
        if self.stored.hidden:
            tops = {name.partition(".")[0] for name in self._claimed}
            for name in self.stored.hidden:
                if name.partition(".")[0] in tops:
                    self.description.set_object(name)

    def _ask_object(self, name: str, value: Any, scope: Scope) -> Finish:
        if not self._claim(name):
            return lambda: value
        self.description.set_object(name, per_rank=scope.per_rank)
        if not self.is_object(name, scope):
            return lambda: value
        return lambda: self._filler.replaced(
            value, self.description.core.object(name, self.stored.use_torch)
        )

    def ask_plain(self, name: Name, value: Any, scope: Scope) -> Finish:
        if value is not None and _generators.tag_of(value):
            if self.options.selects(_leaf(name)):
                self._generators.add(id(value))
            if _leaf(name) in self.stored.by_rank:
                scope = scope._replace(per_rank=True)
            return self._ask_object(_leaf(name), value, scope)
        names = self.names(scope)
        if self.is_object(name, scope):
            return self._ask_object(_leaf(name), value, scope)
        if name is not None and names.find(name):
            return self._take(name, value, scope)
        below = (names if scope.per_rank else self.stored.any_rank).below(name)
        drops_empty_dicts = self.stored.traits.drops_empty_dicts
        if below and name is not None and self._is_placeholder(name, value, scope, below):
            taken = self.take_below(name, scope)
            if drops_empty_dicts:
                return lambda: self._filler.replaced(value, with_empty_dicts(value, taken()))
            return lambda: self._filler.replaced(value, taken())
        parent = (name or "").rpartition(".")[0]
        if (
            has_only_empty_dicts(value)
            and not below
            and parent
            and (drops_empty_dicts or names.below(parent))
        ):
            return lambda: value  # PyTorch's distributed checkpoints drop empty dicts.
        if self.has_parts(name, value, scope) or (name is None and value):
            return self.ask_parts(name, value, scope)
        if name is None:
            raise InvalidArgumentError(
                "the state is empty. For all that is stored, use load(path)."
            )
        return self._ask_object(name, value, scope)

    def _is_placeholder(self, name: str, value: Any, scope: Scope, below: list[str]) -> bool:
        """Returns whether all that is stored below `name` takes the place of the plain `value`."""
        if not _nesting.is_container(value):
            return value is None
        node = self.stored.own_node(name)
        if node is None or not all(self.options.selects(child(name, rest)) for rest in below):
            return False
        if isinstance(value, list | tuple):
            return isinstance(node, list | tuple)
        if value and not (scope.in_stateful or scope.per_rank):
            return False
        # A fresh optimizer's empty state is no placeholder, since its tensors may be sharded.
        return scope.per_rank or not self.names(scope).has_tensors(name)

    def take_below(self, name: Name, scope: Scope) -> Finish:
        """Asks for all that is stored below `name`, in new memory."""
        node = self.stored.own_node(name)
        if node is None:
            node = {rest: child(name, rest) for rest in self.names(scope).below(name)}
        for position in self.stored.positions:
            if name is None or str(position).startswith(f"{name}."):
                check_ranks(self, position)
        return self._take(node, None, scope)

    def _take(self, node: Any, value: Any, scope: Scope) -> Finish:
        """Asks for the stored name `node`, or for all names in that container, in new memory."""
        if not isinstance(node, str):
            names = self.stored.own if scope.per_rank else self.stored.any_rank
            parts = {
                key: self._take(item, None, scope)
                for key, item in _nesting.entries(node)
                if not isinstance(item, str) or (names.find(item) and self.options.selects(item))
            }
            if isinstance(node, dict):
                versions = _nesting.versions_of(node)
                return lambda: _nesting.with_versions({k: v() for k, v in parts.items()}, versions)
            return lambda: type(node)(part() for part in parts.values())
        if not self.names(scope).find(node):
            scope = scope._replace(per_rank=True)
        entry = self.names(scope).find(node)
        if entry is None or (tensor := entry.tensor) is None:
            return self._ask_object(node, value, scope)
        if not self.options.selects(node):
            self._claim(node)
            return lambda: value
        use_torch = self.stored.use_torch and not self.stored.was_numpy(node)
        array = _arrays.empty(tensor.dtype, tensor.shape, use_torch)
        if array is None:
            raise UnsupportedError(f"{node!r}: no array here has the dtype {tensor.dtype}.")
        if scope.per_rank or not self.tensors.take(node, array):
            self._claim(node)
            self.description.add_tensor(node, whole(array), per_rank=scope.per_rank)
        return lambda: array

    def _ask_inside_object(self, name: str, value: Any, scope: Scope) -> Finish:
        """Asks for the object `name`, whose arrays are then copied into those of `value`.

        Other formats keep NumPy's arrays, and some small tensors, as parts of objects.
        """
        self._ask_object(name, None, scope)
        entry = self.names(scope).find(name)
        if entry is None or entry.tensor or not self.options.selects(name):
            return lambda: value
        return self._filler.adopted(f"{self.stored.path}: {name!r}", value, self.stored.read(entry))


def _leaf(name: Name) -> str:
    return ROOT_NAME if name is None else name


def _has_grown(stored: TensorRecord, local: Local) -> bool:
    """Returns whether a per-rank tensor has another shape now than it was saved with."""
    return stored.shape != local.shape and stored.dtype != "F4"  # torch packs F4 in pairs.


def _refuse_foreign(name: str, value: Any) -> None:
    """Raises for another library's array, such as JAX's, which must not be written to."""
    array = getattr(value, "local", value)
    if not isinstance(array, np.ndarray):
        raise UnsupportedError(
            f"{name!r}: a {type(array).__name__} may be immutable. Load into a NumPy array."
        )
