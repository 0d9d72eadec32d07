"""Advice that involves an option, as data, and how each entry point puts it into words.

The engine and this package attach `Remedy` values to errors and notes. Whoever the user has called
decides how they read: `load` names its keywords, and an adapter names its own or none.
"""

import contextlib
import contextvars
import functools
import inspect
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# These options have another name in the engine than as keywords.
_KEYWORD_OF = {
    "config_path": "config",
    "format": "to",
    "max_memory_bytes": "max_memory",
    "naming": "names",
    "rules_path": "rules",
}
_ENGINE_NAME_OF = {keyword: name for name, keyword in _KEYWORD_OF.items()}
_SWITCHES = ("allow_incomplete", "cast", "master_weights", "overwrite", "strict")
_PATTERN_LISTS = ("exclude", "include", "keep_dtype", "take_first")
_NUMBERS = ("step", "timeout")


class OptionChange(NamedTuple):
    """One change to the keywords of a call.

    Attributes:
        option: The keyword, such as "overwrite" or "exclude".
        is_set: True if the keyword is to be given, and False if it is to be left out or turned off.
        values: The values to give, as text: patterns, "old=new" for `rename`, or a format's name.
            It is empty for a switch, and where only the user knows the value.
    """

    option: str
    is_set: bool = True
    values: tuple[str, ...] = ()


class Remedy(NamedTuple):
    """One way to get past an error.

    Attributes:
        purpose: What the changes achieve or cost, such as "To replace it".
        changes: The changes to make, all together.
        needs_conversion: True if the changes are for a call of `shardkeep.convert` that comes
            first, and not for the call that failed.
    """

    purpose: str
    changes: tuple[OptionChange, ...]
    needs_conversion: bool = False


def setting(purpose: str, option: str, *values: str) -> Remedy:
    """Returns the remedy of giving the keyword `option`, with `values` if they are known."""
    return Remedy(purpose, (OptionChange(option, True, values),))


def changes_in(remedies: Iterable[Remedy], *options: str) -> list[OptionChange]:
    """Returns the changes in `remedies` that concern one of `options`."""
    return [each for remedy in remedies for each in remedy.changes if each.option in options]


def to_plain(remedies: Iterable[Remedy]) -> list[Any]:
    """Returns `remedies` in the form that the bindings take, which JSON can also hold.

    Each is (purpose, changes, needs_conversion), and each change is (the engine's name of the
    option, is_set, values).
    """
    return [
        (
            purpose,
            [(_ENGINE_NAME_OF.get(name, name), *rest) for name, *rest in changes],
            needs_conversion,
        )
        for purpose, changes, needs_conversion in remedies
    ]


def from_plain(plain: Iterable[Any]) -> tuple[Remedy, ...]:
    """Returns the remedies that `plain` has in the form that `to_plain` gives."""
    return tuple(
        Remedy(
            purpose,
            tuple(
                OptionChange(_KEYWORD_OF.get(name, name), is_set, tuple(values))
                for name, is_set, values in changes
            ),
            needs_conversion,
        )
        for purpose, changes, needs_conversion in plain
    )


class Wording:
    """Puts remedies into words for one entry point, and leaves out those that it cannot offer.

    Args:
        own: The keywords of the call that the user has made.
        elsewhere: Keywords that belong to another call, each with that call, such as "Run()".
    """

    def __init__(self, own: Iterable[str] = (), elsewhere: Mapping[str, str] | None = None) -> None:
        self._places = dict.fromkeys(own, "") | dict(elsewhere or {})

    def with_advice(self, message: str, remedies: Sequence[Remedy]) -> str:
        """Returns `message`, followed by the sentences for `remedies`."""
        if not (sentences := self.sentences(remedies)):
            return message
        return " ".join([message if message.endswith(".") else f"{message}.", *sentences])

    def sentences(self, remedies: Sequence[Remedy]) -> list[str]:
        """Returns a sentence for each of `remedies` that this entry point's user can follow."""
        return [f"{each.purpose}, {action}." for each in remedies if (action := self.action(each))]

    def action(self, remedy: Remedy) -> str | None:
        """Returns what the user has to do for `remedy`, or None if a keyword is lacking."""
        if remedy.needs_conversion:
            parts = (
                f"with {_argument(each)}" if each.is_set else f"without {each.option}="
                for each in remedy.changes
            )
            return f"first call shardkeep.convert(...) {' and '.join(parts)}".rstrip()
        if any(each.option not in self._places for each in remedy.changes):
            return None
        return " and ".join(map(self._instruction, remedy.changes))

    def _instruction(self, change: OptionChange) -> str:
        place = self._places[change.option]
        if change.values and change.option in (*_PATTERN_LISTS, "rename"):
            # The call may have values of its own for this keyword, and those must stay.
            values = _argument(change).partition("=")[2]
            return f"add {values} to {change.option}={f' of {place}' if place else ''}"
        if change.option in _SWITCHES or change.values:
            return " ".join(filter(None, ["give", place, _argument(change)]))
        if change.is_set:
            return f"use {_argument(change)}{f' of {place}' if place else ''}"
        return f"leave {change.option}= out of {place}" if place else f"leave out {change.option}="


def _argument(change: OptionChange) -> str:
    """Returns the keyword argument for `change`, as it would be typed."""
    option, values = change.option, change.values
    if option in _SWITCHES:
        return f"{option}={change.is_set}"
    if not values:
        return f"{option}={'[...]' if option in _PATTERN_LISTS else ''}"
    if option in _NUMBERS:
        return f"{option}={values[0]}"
    value: object = values if option in _PATTERN_LISTS else values[0]
    if option == "rename":
        value = dict(each.partition("=")[::2] for each in values)
    return f"{option}={json.dumps(value, ensure_ascii=False)}"


NO_KEYWORDS = Wording()  # This serves an entry point that has none of the options.
_current: contextvars.ContextVar[Wording | None] = contextvars.ContextVar("wording", default=None)


def current_wording() -> Wording:
    """Returns the wording of the entry point that is running on this thread."""
    return _current.get() or NO_KEYWORDS


@contextlib.contextmanager
def worded_by(wording: Wording) -> Iterator[None]:
    """Makes the errors and notes that arise in the block use `wording`."""
    token = _current.set(wording)
    try:
        yield
    finally:
        _current.reset(token)


def advises_own_keywords(
    kind: type[Wording] = Wording, **elsewhere: str
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Makes a public function word remedies with its own keyword-only parameters.

    If an adapter calls the function, the adapter's wording stays, since the user cannot reach these
    keywords. `kind` and `elsewhere` are the class and the second argument of the `Wording`.
    """

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        wording = kind(inspect.getfullargspec(function).kwonlyargs, elsewhere)

        @functools.wraps(function)
        def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
            with worded_by(_current.get() or wording):
                return function(*arguments, **keywords)

        return call

    return decorate
