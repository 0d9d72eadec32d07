"""Matches parameters by name for an optimizer that is stored as its own state_dict().

An optimizer under PerRank is stored in that form.
"""

from typing import Any

from shardkeep._base._errors import InvalidArgumentError
from shardkeep._loading._parameter_matching import names_before_rename, refuse_shifted_names
from shardkeep._loading._stored import Stored
from shardkeep._state._optimizers import names_of, parameters_of
from shardkeep._state._parameter_names import ParameterNames, given_names


def in_own_order(
    optimizer: Any,
    state: Any,
    stored: list[str | None] | None,
    parameters: ParameterNames,
    renamed: Stored | None,
) -> Any:
    """Returns `state` with the keys of its groups in the order of the optimizer's parameters.

    `stored` is what was saved as `NAMES_KEY`. Without it, `param_names` are compared. `renamed` is
    the checkpoint, if those names are from before a rename.
    """
    groups = state["param_groups"]
    keys = [key for group in groups for key in group["params"]]
    own = given_names(optimizer)
    if stored is None:
        stored = [name for group in groups for name in group.get("param_names", ())]
        if stored and not any(own):
            own = names_of(optimizer, parameters)
    else:
        own = names_of(optimizer, parameters)
    if renamed is not None:
        places = list(map(parameters.place_of, parameters_of(optimizer)))
        own = names_before_rename(renamed, places, stored) or own
    common = (set(stored) & set(own)) - {None}
    if own == stored or not common or not len(own) == len(stored) == len(keys):
        return state
    number_of = {name: number for number, name in enumerate(stored) if name in common}
    refuse_shifted_names(type(optimizer).__name__, own, stored, list(map(number_of.get, own)))
    key_of = dict(zip(stored, keys, strict=True))
    others = (key for name, key in zip(stored, keys, strict=True) if name not in common)
    ordered = [key_of[name] if name in common else next(others, None) for name in own]
    result, start = [], 0
    for group in groups:
        listed = ordered[start : start + len(group["params"])]
        if set(listed) != set(group["params"]):
            raise InvalidArgumentError(
                f"the parameter groups of this {type(optimizer).__name__} hold other parameters "
                "than when it was saved. Build it as it was saved."
            )
        # Without stored names, torch keeps the optimizer's own.
        result.append({k: v for k, v in group.items() if k != "param_names"} | {"params": listed})
        start += len(listed)
    return state | {"param_groups": result}
