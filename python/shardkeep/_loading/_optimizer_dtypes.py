"""Keeps an optimizer's state as it was stored, through torch's load_state_dict.

That method casts all tensors but `step` to their parameter's dtype, and rebuilds whatever it can
iterate over, which garbles a string and drops the bound of a deque.
"""

import contextlib
from collections import deque
from collections.abc import Iterable
from typing import Any

from shardkeep._base._errors import InvalidArgumentError
from shardkeep._loading._captured_scalars import CapturedScalars
from shardkeep._loading._optimizer_order import in_own_order
from shardkeep._loading._request import Request
from shardkeep._loading._stored import Stored
from shardkeep._state import _arrays
from shardkeep._state._modules import is_optimizer
from shardkeep._state._names import LAYOUT_KEY, LOCAL_KEY
from shardkeep._state._optimizers import NAMES_KEY, is_torchs_own, parameters_of


def load_state_dict(request: Request, stateful: Any, state: Any, *, is_matched: bool) -> None:
    """Calls `stateful.load_state_dict(state)`, and undoes what torch does to optimizer state.

    `is_matched` says that `state` has the optimizer's own names and order already.
    """
    renamed = request.stored if request.options.renames and not is_matched else None
    names = None
    if is_optimizer(stateful) and isinstance(state, dict):
        names = state.pop(NAMES_KEY, None)
    with contextlib.ExitStack() as hooks:
        for optimizer in _optimizers_in(stateful):
            preserver = _StatePreserver(request, names, renamed)
            # Between these two hooks runs only torch's own code, and none of the user's hooks.
            before = optimizer.register_load_state_dict_pre_hook(preserver.remember)
            hooks.callback(before.remove)
            after = optimizer.register_load_state_dict_post_hook(preserver.restore, prepend=True)
            hooks.callback(after.remove)
        stateful.load_state_dict(state)


def _optimizers_in(stateful: Any) -> list[Any]:
    """Returns the object itself if it is an optimizer, and the optimizers that it wraps."""
    found = {}
    for value in (stateful, *getattr(stateful, "__dict__", {}).values()):
        for each in value if type(value) in (list, tuple) else (value,):
            if is_optimizer(each) and "_optimizer_load_state_dict_pre_hooks" in vars(each):
                found[id(each)] = each
    return list(found.values())


class _Keys(list[Any]):
    """The keys of a group's parameters, among which torch searches once for each tensor."""

    def __init__(self, keys: Iterable[Any]) -> None:
        super().__init__(keys)
        self._set = frozenset(self)

    def __contains__(self, key: object) -> bool:
        return key in self._set

    def __deepcopy__(self, _: object) -> list[Any]:
        return list(self)


class _StatePreserver:
    """The hooks before and after torch's load_state_dict of one optimizer."""

    def __init__(
        self, request: Request, names: list[str | None] | None, renamed: Stored | None
    ) -> None:
        self._request = request
        self._names = names
        self._renamed = renamed
        self._states: list[Any] = []
        self._settings: list[dict[str, Any]] = []
        self._scalars: CapturedScalars | None = None

    def remember(self, optimizer: Any, state: Any) -> Any:
        """Notes the loaded `state`, and returns it in the order in which torch is to load it."""
        state = in_own_order(optimizer, state, self._names, self._request.parameters, self._renamed)
        keys = [key for group in state["param_groups"] for key in group["params"]]
        where = self._where(optimizer)
        made = {
            key: _with_tensors(where, state["state"][key], parameter)
            for key, parameter in zip(keys, parameters_of(optimizer), strict=False)
            if key in state["state"]
        }
        groups = [group | {"params": _Keys(group["params"])} for group in state["param_groups"]]
        state = state | {"state": state["state"] | made, "param_groups": groups}
        self._states = [state["state"].get(key) for key in keys]
        self._settings = list(optimizer.param_groups)
        self._scalars = CapturedScalars(optimizer)
        return state

    def restore(self, optimizer: Any) -> None:
        """Gives the optimizer's state the dtypes and types that `remember` has noted."""
        where, states = self._where(optimizer), optimizer.state
        for parameter, stored in zip(parameters_of(optimizer), self._states, strict=True):
            if stored is not None and parameter in states:
                follows = self._follows_cast(optimizer, parameter)
                states[parameter] = _restored(where, states[parameter], stored, follows)
        # A setting that is newer than the checkpoint keeps its value, unless the class gave it one.
        for group, own in zip(optimizer.param_groups, self._settings, strict=True):
            for key in optimizer.defaults:
                if key in own:
                    group.setdefault(key, own[key])
        if self._scalars is not None:
            self._scalars.put_back(optimizer, self._request.kept_scalars)

    def _where(self, optimizer: Any) -> str:
        return f"{self._request.stored.path}: the state of this {type(optimizer).__name__}"

    def _follows_cast(self, optimizer: Any, parameter: Any) -> bool:
        """Returns whether cast=True has changed the parameter's dtype, and so that of its state."""
        if not self._request.options.cast:
            return False
        place = self._request.parameters.place_of(parameter)
        entry = self._request.stored.common.find(place.path) if place else None
        if entry is None or entry.tensor is None:
            return is_torchs_own(optimizer)
        return bool(_arrays.torch_side().dtype_of(entry.tensor.dtype) != parameter.dtype)


def _with_tensors(where: str, state: Any, parameter: Any) -> Any:
    """Returns `state` with the DTensors and subclasses in it made from their stored parts.

    Under PerRank, a fresh optimizer gets them as dicts.
    """
    if type(state) is list:
        return [_with_tensors(where, item, parameter) for item in state]
    if type(state) is not dict:
        return state
    if LAYOUT_KEY in state:
        model = _arrays.torch_side().local_of(parameter)
        local = _with_tensors(where, state[LOCAL_KEY], model).to(model.device)
        return _arrays.per_rank_shards().rebuilt(where, state[LAYOUT_KEY], local, parameter)
    parts = {
        key: _with_tensors(where, item, parameter) if type(item) in (list, dict) else item
        for key, item in state.items()
    }
    is_composite = _arrays.subclasses().RECORD in parts
    return _arrays.subclasses().from_parts(parts, parameter) if is_composite else parts


def _restored(where: str, value: Any, stored: Any, follows_cast: bool) -> Any:
    """Returns `value`, which torch made from `stored`, with the dtypes and types of `stored`."""
    if value is stored:
        return value
    if _arrays.is_torch(stored):
        if not _arrays.is_torch(value) or value.dtype == stored.dtype:
            return value
        if value.shape != stored.shape:
            return value
        if follows_cast and stored.is_floating_point() and stored.ndim:
            _refuse_overflow(where, value, stored)
            return value
        return stored.to(value.device)
    if isinstance(stored, dict) and isinstance(value, dict):
        for key in value.keys() & stored.keys():
            if key != "step":  # torch gives it the dtype and device that its kernels need.
                value[key] = _restored(where, value[key], stored[key], follows_cast)
        return value
    if type(stored) in (list, tuple) and type(value) is type(stored) and len(value) == len(stored):
        pairs = zip(value, stored, strict=True)
        return type(stored)(_restored(where, item, old, follows_cast) for item, old in pairs)
    if isinstance(stored, deque) and isinstance(value, deque):
        return deque(_restored(where, list(value), list(stored), follows_cast), stored.maxlen)
    return stored if isinstance(stored, str) else value


def _refuse_overflow(where: str, cast: Any, stored: Any) -> None:
    """Raises if this rank's share of `cast` has infinities that `stored` does not have."""
    after, before = map(_arrays.torch_side().local_of, (cast, stored))
    if _arrays.torch_side().is_composite(stored) or after.itemsize > before.itemsize:
        return
    if int(after.isinf().sum()) > int(before.isinf().sum()):
        raise InvalidArgumentError(
            f"{where} has values that are too large for {cast.dtype}, the dtype of their "
            "parameter, and became infinite. Do not use the tensors that this load has written. "
            "Give the model a dtype with a wider range, or load it without the optimizer."
        )
