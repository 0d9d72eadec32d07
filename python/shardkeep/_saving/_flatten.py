"""Walks a nested state, and describes the tensors and objects that this rank saves of it."""

from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from shardkeep import _core, _generators
from shardkeep._base._errors import InvalidArgumentError
from shardkeep._markers import PerRank
from shardkeep._saving._keys_by_rank import KeysByRank
from shardkeep._saving._selection import Selection
from shardkeep._state import _arrays, _copies, _dataclasses, _loaders, _nesting, _optimizers
from shardkeep._state._description import Description
from shardkeep._state._layout import Local
from shardkeep._state._modules import Modules, is_module, is_optimizer
from shardkeep._state._names import LEFT_OUT_KEY, ROOT_NAME, Name, child
from shardkeep._state._optimizers import state_with_names
from shardkeep._state._parameter_names import ParameterNames

# A state_dict() does not say which tensors are buffers, so all up to this size count as buffers.
_LIKELY_BUFFER_BYTES = 64 << 10
_LEFT_OUT = object()  # The tree's marker for a value that the patterns leave out.


class WalkRules(NamedTuple):
    """What python/bindings/state_walk.cc shares with a Flattener. The sets and the dict grow."""

    description: Description
    outline: _core.Outline
    buffers: set[str]
    from_first_rank: set[str]
    deferred: dict[str, _copies.Place]  # The tensors that it leaves to the Flattener.
    take_first: list[str]
    position_keys: list[str]  # It leaves a dict that has one of these keys to the Flattener.
    left_out: object  # The tree's marker, or None if the patterns take all names.
    small_bytes: int | None  # It reports larger tensors to `leave_to_background`.


class Flattener:
    """One rank's walk over a state, which the constructor makes.

    It fills `description`, except for what depends on the other ranks; see `lists`. Each `_add`
    method that returns something returns the value's part of the tree of containers.

    The loop over a container's items is `_core.StateWalk`, which adds ordinary tensors and plain
    dicts of them by itself. It calls `add_item`, `add_alias`, `leave_to_background` and `takes`.
    """

    def __init__(
        self,
        state: object,
        selection: Selection,
        take_first: list[str],
        members: Set[int],
        *,
        lists_buffers: bool,
        record: _core.StateRecord | None = None,
    ) -> None:
        """Walks `state`.

        `take_first` has the patterns of that option, and `members` the global ranks of the save.
        With `lists_buffers`, it also works out which tensors cannot be left to a background copy.
        """
        self.description = Description(loading=False, record=record)
        # Lists of which each pipeline stage has a part. They are not in the description yet.
        self.shared_lists: dict[str, list[str]] = {}
        # What this rank tells the others about values that may be its own. See `add_copies`.
        self.summaries: dict[str, list[str]] = {}
        self._undecided: dict[str, Any] = {}
        self._places: dict[str, _copies.Place] = {}
        self._rngs: list[tuple[Name, _generators.Rng]] = []
        self._size = len(members) or 1
        self._take_first = take_first
        self.selection = selection
        self._in_optimizer = False
        self._whole: str | None = None  # The tensor whose parts are being added.
        self._always_taken: set[str] = set()
        self._lists_buffers = lists_buffers
        self._modules = Modules(only_read=True)
        self._parameters = ParameterNames(state, self._modules)
        self._members = members
        self._held: list[Any] = []  # A tensor's address identifies it only while it lives.
        self._from_first_rank: set[str] = set()
        self._buffers: set[str] = set()
        self._depth = 0
        self._in_stateful = False
        self.keys_by_rank = KeysByRank()
        self.unstepped: list[str] = []  # The names of the optimizers that have no state.
        self._records_keys = self._size > 1
        self._walk = _core.StateWalk(
            WalkRules(
                self.description,
                self.keys_by_rank.outline,
                self._buffers,
                self._from_first_rank,
                self._places,
                take_first,
                [first for first, _ in _loaders.POSITION_KEYS],
                None if selection.is_all else _LEFT_OUT,
                _LIKELY_BUFFER_BYTES if lists_buffers else None,
            )
        )
        tree = self._add(None, state, False)
        self.description.size_bytes += self._walk.size_bytes
        self.description.tree = {} if tree is _LEFT_OUT else tree
        # These come last, since another object's state_dict() may draw random numbers.
        for name, rng in self._rngs:
            self._add_own(name, rng.state_dict())
        if lists_buffers:
            self.description.guard_gpus()

    def lists(self) -> dict[str, list[str]]:
        """Returns the lists that the ranks have to merge before the description is complete."""
        return (
            self.shared_lists
            | self.summaries
            | self.keys_by_rank.lists_to_merge()
            | self.selection.lists_to_merge()
        )

    def add_copies(self, merged: dict[str, list[str]]) -> None:
        """Adds the values that `_defer` has put off. `merged` has all ranks' summaries of them."""
        for name, value in self._undecided.items():
            key = _copies.KEY_PREFIX + name
            deciding = _copies.deciding(merged[key])
            differ = _copies.differ(deciding)
            if not _arrays.is_array(value):
                self.description.set_object(name, value, per_rank=differ, take_first=not differ)
            elif differ or self.summaries[key][0] in deciding:
                self._add_tensor(name, value, False)
        if self._lists_buffers:
            self.description.guard_gpus()

    def _defer(self, name: str, value: Any) -> bool:
        """Leaves `value` to `add_copies`, and returns True, unless it is known which copy is
        stored.
        """
        if self._size == 1 or self._takes_first(name):
            return False
        self._undecided[name] = value
        self.summaries[_copies.KEY_PREFIX + name] = [
            _copies.summary(name, value, self._places.get(name))
        ]
        return True

    def _add_own(self, name: Name, state: dict[Any, Any]) -> Any:
        """Stores each entry of `state` whole, as this rank's own."""
        for key, item in state.items():
            if self.takes(own := self._claim(child(name, key))):
                self.description.set_object(own, item, per_rank=True)
        return dict.fromkeys(state, False)

    def _add_loader(self, name: Name, state: Any) -> Any:
        """Adds a data loader's `state`, which is stored per rank if there are several."""
        if not isinstance(state, dict) or not state or not _nesting.has_plain_keys(state):
            return self._add(name, state, self._size > 1)
        if self._size > 1:
            return self._add_own(name, state)
        return self._add_parts(name, state | {_loaders.RANKS_KEY: _loaders.job_size()}, False)

    def _add(self, name: Name, value: Any, per_rank: bool) -> Any:
        """Adds `value` under `name`, in the way that its kind needs."""
        if _arrays.is_array(value):
            if (per_rank and _arrays.is_distributed(value)) or _arrays.is_composite(value):
                return self._add_in_parts(name, value, per_rank)
            name = self._claim(name)
            if not self.takes(name):
                return _LEFT_OUT
            if name in self._places and not per_rank and self._defer(name, value):
                return False
            local = self._add_tensor(name, value, per_rank)
            if self._records_keys and not per_rank:
                self.keys_by_rank.add_tensor(name, local.shape)
            return isinstance(local.array, np.ndarray)
        if isinstance(value, PerRank):
            return self._add(name, value.value, True)
        if not self.selection.is_all and _nesting.is_stateful(value) and self._skips(name):
            return _LEFT_OUT
        if is_module(value):
            return self._add_module(name, value, per_rank)
        if is_optimizer(value) and not per_rank:
            return self._add_optimizer(name, value)
        if is_optimizer(value):
            return self._add_own_optimizer(name, value)
        if _nesting.is_stateful(value):
            return self._add_stateful(name, value, per_rank)
        if _dataclasses.is_instance(value) and (name is None or _nesting.loads_in_place(value)):
            return self._add_parts(name, _dataclasses.attributes(value), per_rank)
        if self._in_stateful and not per_rank and self._size > 1 and _loaders.is_position(value):
            return self._add_own(name, value)
        if not per_rank and _loaders.is_position(value):
            value = value | {_loaders.RANKS_KEY: _loaders.job_size()}
        if isinstance(value, _optimizers.ParameterList):
            if not self.takes(name := self._claim(name)):
                return _LEFT_OUT
            self.shared_lists[name] = value
        elif _nesting.is_taken_apart(value, per_rank) or (name is None and _is_root(value)):
            return self._add_parts(name, value, per_rank)
        else:
            name = self._claim(name)
            if not self.takes(name):
                return _LEFT_OUT
            if per_rank or not _generators.tag_of(value) or not self._defer(name, value):
                first = self._takes_first(name)
                self.description.set_object(name, value, per_rank=per_rank, take_first=first)
            if self._records_keys and not per_rank and not self._takes_first(name):
                self.keys_by_rank.add_object(name, value)
        return False

    def _add_in_parts(self, name: Name, tensor: Any, per_rank: bool) -> Any:
        """Adds a tensor that is stored as several names, of which none is of use alone."""
        selection, outer = self.selection, self._whole
        whole = ROOT_NAME if name is None else name
        if selection.excludes(whole) or self._skips(name):
            return _LEFT_OUT
        taken, left_out = len(selection.taken), len(selection.left_out)
        self._whole = outer or whole
        if per_rank and _arrays.is_distributed(tensor):
            tree = self._add_parts(name, _arrays.per_rank_shards().stored_form(name, tensor), True)
        else:
            form = _arrays.subclasses().stored_form(name, tensor)
            tree = self._add_without_recording_keys(name, form, per_rank)
        self._whole = outer
        if selection.taken[taken:] and selection.left_out[left_out:]:
            raise InvalidArgumentError(
                f"{whole!r} is stored in parts, and the patterns take {selection.taken[taken]!r} "
                f"but not {selection.left_out[left_out]!r}. Include or exclude the whole tensor."
            )
        return tree

    def _add_optimizer(self, name: Name, optimizer: Any) -> Any:
        """Adds an optimizer's state under the names of its parameters."""
        state = _optimizers.named_state(name, optimizer, self._parameters, self._members)
        selection = self.selection
        if not selection.is_all:
            if not selection.takes_any(_leaf_names(name, state)):
                return _LEFT_OUT
            self._always_taken.update(_optimizers.bookkeeping_names(name, state))
        if isinstance(state, dict) and state.get("state") == {}:
            self.unstepped.append(name or ROOT_NAME)
        if self._size > 1:
            self.keys_by_rank.add_stateless(_optimizers.stateless_names(name, optimizer, state))
        before, self._in_optimizer = len(selection.left_out), True
        tree = self._add_without_recording_keys(name, state, False)
        self._in_optimizer = False
        # Without this record, a load would take state that is left out for state not yet made.
        if left_out := selection.left_out[before:]:
            record, start = (
                child(name, LEFT_OUT_KEY),
                len(child(name, "")),
            )
            self.shared_lists[self._claim(record)] = [each[start:] for each in left_out]
        return tree

    def _add_own_optimizer(self, name: Name, optimizer: Any) -> Any:
        """Adds an optimizer that is inside PerRank, and refuses to leave out a part of it.

        It is loaded as it is stored, so a missing part would pass for state that is not yet made.
        """
        selection = self.selection
        taken, left_out = len(selection.taken), len(selection.left_out)
        outer, self._in_optimizer = self._in_optimizer, True
        tree = self._add(name, state_with_names(optimizer, self._parameters), True)
        self._in_optimizer = outer
        if selection.taken[taken:] and selection.left_out[left_out:]:
            raise InvalidArgumentError(
                f"{name or ROOT_NAME!r} is an optimizer inside PerRank, and the patterns "
                f"take {selection.taken[taken]!r} but not {selection.left_out[left_out]!r}. "
                "Include or exclude the whole optimizer."
            )
        return tree

    def _add_stateful(self, name: Name, value: Any, per_rank: bool) -> Any:
        if isinstance(value, _generators.Rng):
            self._rngs.append((name, value))
            return dict.fromkeys(value.state_dict(), False)
        if _loaders.is_loader(value) and not per_rank:
            return self._add_loader(name, value.state_dict())
        outer, self._in_stateful = self._in_stateful, True
        tree = self._add(name, value.state_dict(), per_rank)
        self._in_stateful = outer
        return tree

    def _add_without_recording_keys(self, name: Name, state: Any, per_rank: bool) -> Any:
        """Adds `state` without noting which keys this rank held.

        An optimizer or a tensor subclass asks for its own names, whichever names other ranks have.
        """
        outer, self._records_keys = self._records_keys, False
        tree = self._add(name, state, per_rank)
        self._records_keys = outer
        return tree

    def _add_parts(self, name: Name, container: Any, per_rank: bool) -> Any:
        """Adds each item of `container` under a name of its own."""
        self._depth += 1
        if self._depth > (limit := _core.max_nesting_depth):
            raise InvalidArgumentError(
                f"{str(name)[:60]!r}: it holds itself, or is nested more than {limit} deep."
            )
        if name in self._buffers:  # A tensor subclass is stored as the tensors inside it.
            self._buffers.update(child(name, key) for key, _ in _nesting.entries(container))
        depth, entries = self._depth, _nesting.entries(container)
        parts = self._walk.add_items(self, name, entries, per_rank, self._records_keys, depth)
        self._depth = depth - 1
        kept = parts
        if not self.selection.is_all:
            kept = {key: part for key, part in parts.items() if part is not _LEFT_OUT}
            if parts and not kept:
                return _LEFT_OUT
        versions = _nesting.versions_of(container)
        if self._records_keys and not versions and (name is not None or self._in_stateful):
            self.keys_by_rank.add_container(name, kept)
        if isinstance(container, list | tuple):
            items = [kept.get(key, False) for key in parts]  # The others keep their numbers.
            return items if isinstance(container, list) else tuple(items)
        return _nesting.Versioned(kept, versions) if versions else kept

    def add_item(self, name: str, value: Any, per_rank: bool, depth: int) -> Any:
        """Adds a value that lies in `depth` containers, and returns its part of the tree."""
        self._depth = depth
        return self._add(name, value, per_rank)

    def _add_module(self, name: Name, module: Any, per_rank: bool) -> Any:
        state = self._modules.state_of(module)
        if self._lists_buffers:
            self._buffers.update(child(name, key) for key in state.buffer_names())
        everywhere, others = state.replicated_buffers()
        self._from_first_rank.update(child(name, key) for key in everywhere)
        self._places.update((child(name, key), place) for key, place in others.items())
        return self._add(name, state.entries, per_rank)

    def _add_tensor(self, name: str, value: Any, per_rank: bool) -> Local:
        """Adds a tensor, or an alias if the same memory has been added under another name."""
        local = _arrays.locate(name, value)
        first = name
        if not per_rank:
            first = self._walk.first_name(name, _arrays.identity(value, local))
            self._held += value, local.array
        if first != name:
            self.add_alias(name, first)
        else:
            take_first = self._takes_first(name)
            is_own_memory = self.description.add_tensor(
                name, local, per_rank=per_rank, take_first=take_first
            )
            if self._lists_buffers and is_own_memory and local.array.nbytes > _LIKELY_BUFFER_BYTES:
                self.leave_to_background(name, value, local.array)
        return local

    def add_alias(self, name: str, first: str) -> None:
        """Adds `name` as a second name of the tensor `first`."""
        self.description.core.add_alias(name, first)
        if name in self._buffers:
            self.description.steady.discard(first)
            self.description.watch.discard(first)

    def leave_to_background(self, name: str, value: Any, local: Any) -> None:
        """Lists a large tensor to be watched and copied later, unless it is a buffer."""
        if name not in self._buffers:
            self.description.steady.add(name)
            if not isinstance(local, np.ndarray):
                self.description.watch.add(name, local, value)

    def takes(self, name: str) -> bool:
        """Returns whether the patterns take `name`."""
        return name in self._always_taken or self.selection.takes(name, self._whole)

    def _skips(self, name: Name) -> bool:
        """Returns whether the patterns take nothing at or below `name`, so that it need not be
        walked.

        Nothing is skipped in an optimizer, which lists each name that it leaves out, or in a
        tensor's parts.
        """
        if name is None or self._in_optimizer or self._whole is not None:
            return False
        return self.selection.skips(name)

    def _takes_first(self, name: str) -> bool:
        """Returns whether only the lowest rank's copy of `name` is stored."""
        return name in self._from_first_rank or (
            bool(self._take_first) and _core.matches_any(self._take_first, name)
        )

    def _claim(self, name: Name) -> str:
        """Returns `name` as it is stored. Raises if another value of the state has it already."""
        name = ROOT_NAME if name is None else name
        if not self._walk.claim(name):
            raise InvalidArgumentError(
                f"two paths of the state both give the name {name!r}. Rename a key of one."
            )
        return name


def _leaf_names(name: Name, value: Any) -> list[str]:
    """Returns the flat names that `value` would be stored under."""
    if not _nesting.is_taken_apart(value, False):
        return [ROOT_NAME if name is None else name]
    parts = _nesting.entries(value)
    return [leaf for key, item in parts for leaf in _leaf_names(child(name, key), item)]


def _is_root(value: object) -> bool:
    """Returns whether `value`, as the root of a state, is taken apart whatever it holds."""
    return isinstance(value, Mapping) and _nesting.has_plain_keys(value)
