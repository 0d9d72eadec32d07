"""Asks for the state of an object with state_dict() and load_state_dict() that is no module."""

from typing import Any

from shardkeep import _generators
from shardkeep._loading._filling import Finish, after, unshared
from shardkeep._loading._optimizer_dtypes import load_state_dict
from shardkeep._loading._optimizer_request import OptimizerRequest
from shardkeep._loading._request import Request
from shardkeep._loading._stored_shapes import with_stored_shapes
from shardkeep._state import _loaders
from shardkeep._state._modules import is_optimizer
from shardkeep._state._names import ROOT_NAME, Name, child
from shardkeep._state._nesting import Scope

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


def ask_stateful(request: Request, name: Name, value: Any, scope: Scope) -> Finish:
    """Asks for the state of `value`, and returns what calls its load_state_dict()."""
    is_rng = isinstance(value, _generators.Rng)
    is_own = is_rng or _loaders.is_loader(value) or name in request.stored.positions
    if is_own and (own := _ask_own(request, name, value, scope)):
        if not is_rng:
            return own
        # Another object's load_state_dict() may draw random numbers.
        request.last_steps.append(own)
        return lambda: value
    state = None
    if is_optimizer(value) and not scope.per_rank:
        state = OptimizerRequest(request, name, value).ask()
    is_matched = state is not None
    if state is None:
        with _generators.globals_kept():
            fresh = unshared(value.state_dict())
        scope = scope._replace(per_rank=scope.per_rank or is_rng)
        state = _ask_known_keys(request, name, value, fresh, scope)
    return after(value, lambda: load_state_dict(request, value, state(), is_matched=is_matched))


def ask_all_of(request: Request, name: Name, scope: Scope) -> Finish | None:
    """Asks for all that is stored of a data loader's position or an Rng, as it is.

    Returns None if the patterns select none of it.
    """
    selected = list(filter(request.options.selects, _stored_names(request, name)))
    if not selected:
        return None
    check_ranks(request, name)
    scope = scope._replace(per_rank=selected[0] in request.stored.by_rank)
    if not request.names(scope).below(name):
        return request.ask_plain(name, None, scope)
    return request.take_below(name, scope)


def check_ranks(request: Request, name: Name) -> None:
    """Raises if the patterns select any of `name`, and another number of ranks has saved it."""
    selected = next(filter(request.options.selects, _stored_names(request, name)), None)
    if selected is None:
        return
    saved_on, here = _ranks_then_and_now(request, name, selected)
    if saved_on != here:
        raise _loaders.other_ranks_error(request.stored.path, name, saved_on, here)


def is_partly_selected(request: Request, name: Name) -> bool:
    """Returns whether the patterns select some of the names at or below `name`, but not all."""
    return len(set(map(request.options.selects, _stored_names(request, name)))) > 1


def _stored_names(request: Request, name: Name) -> list[str]:
    names = request.stored.any_rank
    own = [name] if name is not None and names.find(name) else []
    return [child(name, rest) for rest in names.below(name)] + own


def _ranks_then_and_now(request: Request, name: Name, one_name: str) -> tuple[int, int]:
    """Returns how many ranks saved `name`, and how many load it.

    The two are equal if the checkpoint does not tell. `one_name` is any stored name at or below
    `name`.
    """
    stored, in_job = request.stored, _loaders.job_size()
    if places := stored.by_rank.get(one_name):
        return next(iter(places))[1], request.size
    if marker := stored.hidden.get(child(name, _loaders.RANKS_KEY)):
        return stored.read(marker), in_job
    if sizes := {size for places in stored.by_rank.values() for _, size in places}:
        return max(sizes), request.size
    if stored.traits.has_file_per_rank:
        return _loaders.ranks_of_dcp(stored.path) or in_job, in_job
    return in_job, in_job


def _ask_own(request: Request, name: Name, value: Any, scope: Scope) -> Finish | None:
    """Asks for a loader's position or an Rng, without calling the object's state_dict().

    That call would make a fresh loader start an iterator.

    Returns None if nothing is stored, or if the patterns select only a part of a loader.
    """
    if not _stored_names(request, name):
        return None
    if not isinstance(value, _generators.Rng) and is_partly_selected(request, name):
        check_ranks(request, name)
        return None
    state = ask_all_of(request, name, scope)

    def finish() -> Any:
        # The state is None if a load that is not strict has reported it as missing.
        if state is not None and (loaded := state()) is not None:
            value.load_state_dict(loaded)
        return value

    return finish


def _ask_known_keys(request: Request, name: Name, owner: Any, state: Any, scope: Scope) -> Finish:
    """Asks for `state`, without the keys that an older torch did not store for `owner`."""
    names, kept = request.names(scope), {}
    for kind in type(owner).__mro__ if isinstance(state, dict) and names.below(name) else ():
        for key in _OPTIONAL_KEYS.get(kind.__module__, ()):
            if key in state and not names.holds(child(name, key)):
                kept[key] = state.pop(key)
    asked = _ask_state(request, name, state, scope)
    return (lambda: asked() | kept) if kept else asked


def _ask_state(request: Request, name: Name, state: Any, scope: Scope) -> Finish:
    """Asks for `state`, and for stored keys that the fresh object does not have yet.

    Tensors count only if they are this rank's own, since nothing says how others are to be cut.
    """
    if (
        not isinstance(state, dict)
        or not request.has_parts(name, state, scope)
        or request.is_object(name, scope)
    ):
        if scope.per_rank:
            state = with_stored_shapes(request, name or ROOT_NAME, state, scope)
        return request.ask(name, state, scope)
    names, node, own = request.names(scope), request.stored.own_node(name), set(map(str, state))
    if scope.per_rank:
        state.update(
            {k: with_stored_shapes(request, child(name, k), v, scope) for k, v in state.items()}
        )

    def is_gained(key: Any) -> bool:
        new = child(name, key)
        if str(key) in own or not request.options.selects(new):
            return False
        if scope.per_rank:
            return names.holds(new)
        if names.below(new) or new in request.stored.positions:
            return new in request.stored.positions or not names.has_tensors(new)
        return request.is_object(new, scope)

    stored_keys = node if isinstance(node, dict) else ()
    return request.ask_parts(name, state, scope, filter(is_gained, stored_keys))
