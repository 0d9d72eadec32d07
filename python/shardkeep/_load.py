"""`load`, which fills a state from a checkpoint, or returns the whole stored state."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, overload

from shardkeep import _core
from shardkeep._base import _arguments, _collector
from shardkeep._base._arguments import PathLike, Patterns
from shardkeep._base._errors import InvalidArgumentError
from shardkeep._base._progress import Progress
from shardkeep._base._remedies import Remedy, Wording, advises_own_keywords, changes_in
from shardkeep._loading._request import Options
from shardkeep._loading._state_request import StateRequest
from shardkeep._loading._stored import Stored
from shardkeep._loading._whole import read_whole
from shardkeep._ranks import _session
from shardkeep._ranks._session import DEFAULT_TIMEOUT

_Framework = Literal["torch", "numpy"]


class LoadReport(NamedTuple):
    """The names that did not match in a load.

    It is the same on all ranks, and both lists are empty after a strict load.
    """

    missing: list[str]  # The names that some rank has requested, but that are not stored.
    unexpected: list[str]  # The names below a requested top-level key that no rank has requested.


class LoadWording(Wording):
    """Also names the usual causes when a strict load finds names that nobody has requested."""

    def sentences(self, remedies: Sequence[Remedy]) -> list[str]:
        sentences = super().sentences(remedies)
        # Only that error can be passed both by excluding names and by a load that is not strict.
        if changes_in(remedies, "exclude") and changes_in(remedies, "strict"):
            sentences.append(
                "For an optimizer, put the object itself in the state, and not its state_dict(). "
                "For anything else that gains tensors, exclude it, and give its load_state_dict() "
                "what load(path, include=...) returns."
            )
        return sentences


@overload
def load(
    path: PathLike,
    *,
    include: Patterns = ...,
    exclude: Patterns = ...,
    take_first: Patterns = ...,
    progress: Progress = ...,
    framework: _Framework | None = ...,
    threads: int = ...,
) -> Any: ...


@overload
def load(
    state: Any,
    path: PathLike,
    *,
    strict: bool = ...,
    include: Patterns = ...,
    exclude: Patterns = ...,
    rename: Mapping[str, str] | None = ...,
    cast: bool = ...,
    take_first: Patterns = ...,
    progress: Progress = ...,
    process_group: Any = ...,
    timeout: float = ...,
    threads: int = ...,
) -> LoadReport: ...


@advises_own_keywords(LoadWording)  # type: ignore[misc]
def load(
    state: Any = None,
    path: PathLike | None = None,
    *,
    strict: bool = True,
    include: Patterns = (),
    exclude: Patterns = (),
    rename: Mapping[str, str] | None = None,
    cast: bool = False,
    take_first: Patterns = (),
    progress: Progress = None,
    framework: _Framework | None = None,
    process_group: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
    threads: int = 0,
) -> Any:
    """Loads a checkpoint of any supported format, or the latest one of a run.

    `load(state, path)` fills `state` in place, however the checkpoint was cut, and is collective
    when torch.distributed is initialised. Names, dtypes and shapes are checked on all ranks before
    any memory is written. `load(path)` returns the whole nested state, and is not collective.

    Args:
        strict: Whether missing and unexpected names are an error. If not, they are returned.
        include: Patterns over the state's names, such as "model.*". By default, all.
        exclude: Patterns of names to leave as they are.
        rename: From prefixes of stored names to those of the state's.
        cast: Let float16, bfloat16, float32 and float64 load into each other.
        take_first: Patterns of names whose values differed between the ranks that saved them. If
            the ranks cannot each get their own back, because their number or the layout has
            changed, all get the lowest rank's. Without a matching pattern that is an error.
        progress: A function that is given the bytes done and their total, as in `save`.
        framework: Whose tensors `load(path)` returns; by default torch's, if it is installed.
    """
    if state is None or path is None:
        given = state if path is None else path
        if not _arguments.is_path(given) or rename or cast or framework not in _FRAMEWORKS:
            raise InvalidArgumentError(
                "call load(state, path); or load(path), which takes include, exclude, take_first, "
                "and 'torch' or 'numpy' as its framework."
            )
        wanted = _arguments.patterns(include)
        session, where = _session.alone(threads), _arguments.absolute(given)
        source = session.open(where).with_first_copies(_arguments.patterns(take_first))
        stored = Stored(source, _FRAMEWORKS[framework])
        with session.reporting("loading", where, progress):
            return read_whole(stored, load_options(strict, wanted, exclude), wanted)

    session = _session.of(process_group, timeout, threads)
    with session.exclusive(), _collector.paused():
        where, options = session.together(
            lambda: (
                _arguments.absolute(path),
                load_options(strict, include, exclude, rename, cast, take_first),
            )
        )
        source = session.open(where).for_load(session.core, options)
        with session.reporting("loading", where, progress):
            return _load_into(state, source, options, session)


def _load_into(
    state: Any, source: _core.Source, options: Options, session: _session.Session
) -> LoadReport:
    """Loads `source` into `state`. This call is collective.

    The request is freed before this returns, so the cycle collector never has to visit its objects.
    """
    with contextlib.ExitStack() as stack:
        request = session.together(
            lambda: stack.enter_context(
                contextlib.closing(StateRequest(state, source, options, session.rank, session.size))
            )
        )
        missing, unexpected = _core.load(request.description.core, source, options)
        return finish(session, request, missing, unexpected)


def finish(
    session: _session.Session, request: StateRequest, missing: list[str], unexpected: list[str]
) -> LoadReport:
    """Fills the state on all ranks, and adds what the modules' hooks found to the report."""
    _, found = session.together_with_lists(request.finish, lambda lists: lists)
    return LoadReport(
        sorted({*missing, *found["missing"]}), sorted({*unexpected, *found["unexpected"]})
    )


# For each value of `framework`, whether tensors become torch's. None means if torch is installed.
_FRAMEWORKS = {None: None, "torch": True, "numpy": False}


def load_options(
    strict: bool,
    include: Patterns = (),
    exclude: Patterns = (),
    rename: Mapping[str, str] | None = None,
    cast: bool = False,
    take_first: Patterns = (),
) -> Options:
    """Returns the keywords of `load` in the form that the engine takes."""
    selection = _arguments.patterns(include), _arguments.patterns(exclude)
    options = Options(
        bool(strict),
        *selection,
        list((rename or {}).items()),
        bool(cast),
        _arguments.patterns(take_first),
    )
    options.strict = bool(strict)
    options.cast = bool(cast)
    options.renames = bool(rename)
    return options
