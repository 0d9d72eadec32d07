"""Decides which stored parameter's state each parameter of an optimizer gets.

Parameters are matched by name wherever both sides have one. The rest of a group is matched by
order, as torch matches all.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TypeAlias

from shardkeep import _core
from shardkeep._base._errors import InvalidArgumentError
from shardkeep._base._notes import note
from shardkeep._base._remedies import setting
from shardkeep._loading._stored import Stored
from shardkeep._loading._stored_optimizers import StoredParameter
from shardkeep._state._parameter_names import UNNAMED, Place, names_in_state

Naming: TypeAlias = list[str | None]

_UNNAMED = re.compile(UNNAMED + r"\d+")


def match(
    where: str,
    stored: list[StoredParameter],
    groups: list[int],
    places: list[Place | None],
    given: Naming,
) -> list[StoredParameter | str]:
    """Returns the stored parameter for each of the optimizer's, or the name of one that is new.

    `groups`, `places` and `given` have each parameter's group, place in the state and own name.
    """
    own, numbers = _best_naming(stored, places, given)
    if all(isinstance(each.key, int) for each in stored):
        listed = [_real_name(each.given_name) for each in stored]
        refuse_shifted_names(where, own, listed, numbers)
    matched: list[StoredParameter | str] = [
        name or "" if number is None else stored[number]
        for name, number in zip(own, numbers, strict=True)
    ]
    open_by_group: dict[int, list[int]] = {}
    for index, number in enumerate(numbers):
        if number is None:
            open_by_group.setdefault(groups[index], []).append(index)
    taken = set(numbers)
    # An optimizer's own names that match nothing come from some other wrapper of the model.
    any_match = taken != {None}
    has_names = [bool(name and (at or any_match)) for name, at in zip(own, places, strict=True)]
    free_by_group: dict[int, list[StoredParameter]] = {}
    for number, each in enumerate(stored):
        if number not in taken:
            free_by_group.setdefault(each.group, []).append(each)
    for group, indexes in open_by_group.items():
        free = free_by_group.get(group, [])
        nameless = [each for each in free if _key_name(each) is None]
        takers = [index for index in indexes if not has_names[index]]
        if nameless and len(nameless) == len(indexes):
            takers, free = indexes, nameless
        elif nameless and len(nameless) == len(takers):
            free = nameless
        elif not takers and not any(isinstance(each.key, int) for each in free):
            continue
        elif len(takers) != len(indexes) or len(takers) != len(free):
            raise InvalidArgumentError(
                f"{where}: group {group} was saved with {len(free)} parameters that no name "
                f"matches, but has {len(indexes)} here. Build the optimizer as it was saved, and "
                "put its parameters or their modules in the state."
            )
        if len(free) > 1 and any(map(_key_name, free)):
            note(
                f"{where}: group {group} is matched to the parameters by their order. To match it "
                "by name, put the model in the state too."
            )
        for index, each in zip(takers, free, strict=True):
            matched[index] = each
    return matched


def refuse_shifted_names(
    where: str, own: Naming, stored: Naming, numbers: list[int | None]
) -> None:
    """Raises if the names and the order disagree, and either may be the true guide.

    `numbers` has each parameter's place in `stored` by its name. Where some names are new and
    others are gone, the rest may have passed to other parameters, as they do when a Sequential
    gains a layer without weights.
    """
    taken = set(numbers)
    have_shifted = (
        len(own) == len(stored)
        and any(number not in (None, index) for index, number in enumerate(numbers))
        and any(name and number is None for name, number in zip(own, numbers, strict=True))
        and any(name and number not in taken for number, name in enumerate(stored))
    )
    if have_shifted:
        purpose = "To state each layer's old and new name instead, with the model in the state too"
        raise InvalidArgumentError(
            f"{where}: some parameters have other names than when they were saved, and others have "
            "changed places, so it is not known whose state is whose. Build the model with the "
            "names that it was saved with.",
            remedies=[setting(purpose, "rename")],
        )


def names_before_rename(
    stored: Stored, places: list[Place | None], listed: list[str | None]
) -> list[str | None] | None:
    """Returns which name in `listed` each parameter had, or None if its present name will do.

    A rename does not reach the names that are stored as values, as `param_names` are. One of them
    may since have become another parameter's name.
    """
    paths = [stored.name_before_rename(place.path) if place else "" for place in places]
    moved = [(at, path) for at, path in zip(places, paths, strict=True) if at and at.path != path]
    if not moved:
        return None
    known = set(listed)
    names: list[str | None] = []
    for path in paths:
        while path and path not in known:
            path = path.partition(".")[2]
        names.append(path or None)
    if not any(names) and all(f".{path}".endswith(f".{at.key}") for at, path in moved):
        return None
    counts = Counter(names)
    return [name if counts[name] == 1 else None for name in names]


def _key_name(parameter: StoredParameter) -> str | None:
    return _real_name(parameter.key)


def _real_name(key: Any) -> str | None:
    """Returns `key` if it is a name, and None if it is a number or was made up by the save."""
    return key if isinstance(key, str) and not _UNNAMED.fullmatch(key) else None


def _best_naming(
    stored: list[StoredParameter], places: list[Place | None], given: Naming
) -> tuple[Naming, list[int | None]]:
    """Returns the parameters' names, and their places in `stored` by the best spelling."""
    names = names_in_state(places, given)
    best: list[int | None] = [None] * len(names)
    for ours, theirs in _spellings(stored, places, names, given):
        number_of = {name: number for number, name in enumerate(_unique(theirs)) if name}
        numbers = [number_of.get(name) if name else None for name in _unique(ours)]
        if numbers.count(None) < best.count(None):
            best = numbers
        if None not in best:
            break
    return _unique(names), best


def _spellings(
    stored: list[StoredParameter], places: list[Place | None], names: Naming, given: Naming
) -> Iterator[tuple[Naming, Naming]]:
    """Yields pairs of our names and the stored ones, with the most trustworthy first."""
    paths = [place.path if place else name for place, name in zip(places, names, strict=True)]
    if any(isinstance(each.key, str) for each in stored):
        keys = list(map(_key_name, stored))
        yield from ((names, keys), (paths, keys))
        yield _without_wrappers(names), _without_wrappers(keys)
        if not all(places):
            yield _without_wrappers(given), _without_wrappers(keys)
        return
    theirs = [_real_name(each.given_name) for each in stored]
    if any(theirs):
        yield from ((ours, theirs) for ours in (given, names, paths))
        for strip in (_without_wrappers, _without_common_prefix):
            yield from ((strip(ours), strip(theirs)) for ours in (given, names))


def _unique(names: Naming) -> Naming:
    """Returns `names` with None for each one that occurs twice, since it identifies nothing."""
    counts = Counter(names)
    return [name if counts[name] == 1 else None for name in names]


def _without_wrappers(names: Naming) -> Naming:
    wrappers = {"module", *_core.torch_wrappers}
    return [name and ".".join(p for p in name.split(".") if p not in wrappers) for name in names]


def _without_common_prefix(names: Naming) -> Naming:
    """Returns `names` without wrappers, and without the leading parts that all of them share."""
    names = _without_wrappers(names)
    levels = zip(*(name.split(".")[:-1] for name in names if name), strict=False)
    shared = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
    return [name and name.split(".", shared)[-1] for name in names]
