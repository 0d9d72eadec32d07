"""`Run`, which saves, resumes and prunes the numbered checkpoints of one training run."""

import contextlib
import operator
import os
from collections.abc import Mapping
from typing import Any, Literal, SupportsFloat

from shardkeep import _core
from shardkeep._base import _arguments, _collector
from shardkeep._base._arguments import PathLike, Patterns
from shardkeep._base._errors import InvalidArgumentError
from shardkeep._base._progress import Progress
from shardkeep._base._remedies import advises_own_keywords
from shardkeep._load import LoadReport, LoadWording, finish, load_options
from shardkeep._loading._state_request import StateRequest
from shardkeep._ranks import _session
from shardkeep._ranks._session import DEFAULT_TIMEOUT
from shardkeep._report import SaveReport
from shardkeep._save import describe
from shardkeep._saving import _loader_workers
from shardkeep._saving._save_options import SaveOptions
from shardkeep._saving._signals import Signals
from shardkeep._state._description import Description
from shardkeep._writer import SaveHandle, Writer, await_copies, await_saves_to


class Run:
    """The checkpoints of one training run, as `step-<8 digits>` in a directory.

    The constructor and all methods but `path` are collective, as `save` is. As a context manager it
    waits for the save in flight, and gives back the signals that `should_stop` has taken.

    Args:
        keep: How many of the newest steps stay after a save. By default all do.
        keep_every: With `keep`, each step that is a multiple of this stays too.
        keep_best: With `keep`, this many steps with the best metrics stay too. By default it is as
            many as the run's last job kept, or none.
        best: Whether the lowest metric is the best or the highest. By default as the run's last
            job had it, or "min". A run that has metrics refuses the opposite.
    """

    @advises_own_keywords()
    def __init__(
        self,
        directory: PathLike,
        keep: int | None = None,
        *,
        keep_every: int | None = None,
        keep_best: int | None = None,
        best: Literal["min", "max"] | None = None,
        process_group: Any = None,
        timeout: float = DEFAULT_TIMEOUT,
        threads: int = 0,
    ) -> None:
        self._session = session = _session.of(process_group, timeout, threads)
        with session.exclusive():
            path, retention = session.together(
                lambda: (
                    _arguments.absolute(directory),
                    _retention(keep, keep_every, keep_best, best),
                )
            )
            self._core = _core.Run(session.core, path, *retention)
        _loader_workers.expect()
        self._directory = path
        self._writer = Writer(self._core, session.core, session.channel)
        self._signals = Signals(self._core)
        self.report = LoadReport([], [])  # The names that did not match in the last resume.

    def path(self, step: int) -> str:
        """Returns the path of the checkpoint of `step`, whether or not it exists."""
        return self._core.step_path(operator.index(step))

    def _checked_step(self, step: int) -> int:
        """Returns `step` as an int. Raises if its path is a link to another step."""
        _core.refuse_link_to_step(os.fsencode(self.path(step)))
        return operator.index(step)

    @advises_own_keywords(step="Run.resume()", best="Run()", timeout="Run()")
    def save(
        self,
        step: int,
        state: Any,
        *,
        metric: SupportsFloat | None = None,
        overwrite: bool = False,
        include: Patterns | None = None,
        exclude: Patterns = (),
        take_first: Patterns = (),
        progress: Progress = None,
    ) -> SaveReport:
        """Saves as `shardkeep.save` does, and then removes the steps that `keep` lets go.

        Without `overwrite`, it replaces only the step that this Run has last saved or resumed, and
        later ones that are damaged or abandoned. Nor does it save below the step that the job has
        reached, or below the run's newest step if the job did not resume. With `overwrite`, the
        first save of a job that did not resume abandons the later steps.

        A save that `include` or `exclude` make partial takes the place only of saves with the same
        patterns, both at its own step and in what `keep` counts.

        Args:
            metric: A number, or a tensor of one element, by which `keep_best` and `best` rank this
                step. The ranks that give one must give the same. NaN is never the best. If the
                step that the job has reached is saved again without one, it keeps its metric.
        """
        options = SaveOptions(
            overwrite=overwrite,
            include=include,
            exclude=exclude,
            take_first=take_first,
            metric=metric,
            progress=progress,
        )
        with self._session.exclusive():
            self._writer.finish_last_save()
            return self._writer.save(*self._describe(step, state, options), options)

    @advises_own_keywords(step="Run.resume()", best="Run()", timeout="Run()")
    def async_save(
        self,
        step: int,
        state: Any,
        *,
        metric: SupportsFloat | None = None,
        overwrite: bool = False,
        include: Patterns | None = None,
        exclude: Patterns = (),
        take_first: Patterns = (),
        background_copy: bool = False,
    ) -> SaveHandle:
        """Saves as `save` does, but writes in the background as `shardkeep.async_save` does."""
        options = SaveOptions(
            overwrite=overwrite,
            include=include,
            exclude=exclude,
            take_first=take_first,
            metric=metric,
            background_copy=background_copy,
        )
        with self._session.exclusive():
            self._writer.finish_last_save()
            if prepared := self._session.take_prepared_writer():
                self._writer.take_preparation(prepared)
            return self._writer.start(*self._describe(step, state, options), options)

    def _describe(
        self, step: int, state: Any, options: SaveOptions
    ) -> tuple[int, bytes, Description]:
        """Returns the step, its path and what to save there. No save may be in flight."""
        step, description = describe(
            self._session, self._writer.record, lambda: self._checked_step(step), state, options
        )
        return step, os.fsencode(self.path(step)), description

    @advises_own_keywords(LoadWording, best="Run()", timeout="Run()")
    def resume(
        self,
        state: Any,
        *,
        step: int | None = None,
        strict: bool = True,
        include: Patterns = (),
        exclude: Patterns = (),
        rename: Mapping[str, str] | None = None,
        cast: bool = False,
        take_first: Patterns = (),
        progress: Progress = None,
    ) -> int | None:
        """Loads the newest complete and intact step, as `load` does, and returns its number.

        Each step that it passes over gets a warning. None means that no save of this run has ever
        finished; if some have and none loads, it raises CorruptError. If none has, and the
        directory holds checkpoints under other names, it raises InvalidArgumentError.

        Args:
            step: Goes back to this step, and raises if it does not load. The job's first save
                beyond it abandons the later steps, which resumes and retention then pass over.
                After a resume of an abandoned step, the job can save only into a new Run.
        """
        session = self._session
        request: StateRequest | None = None

        def request_from(source: _core.Source) -> _core.State:
            nonlocal request
            stack.close()  # This frees the memory of an attempt at a later step.
            request = session.together(
                lambda: stack.enter_context(
                    contextlib.closing(
                        StateRequest(state, source, options, session.rank, session.size)
                    )
                )
            )
            return request.description.core

        with session.exclusive(), _collector.paused(), contextlib.ExitStack() as stack:
            self._writer.finish_last_save()
            options = session.together(
                lambda: load_options(strict, include, exclude, rename, cast, take_first)
            )
            await_copies()
            await_saves_to(self._directory)
            chosen = session.together(lambda: None if step is None else operator.index(step))
            with session.reporting("resuming", self._directory, progress):
                resumed = self._core.resume(request_from, options, chosen)
                if resumed is None or request is None:
                    return None
                self.report = finish(session, request, *resumed[1:])
        return resumed[0]

    def latest(self) -> int | None:
        """Returns the newest complete step that is not abandoned, or None. It reads no tensor."""
        with self._session.exclusive():
            return self._core.latest()

    def steps(self) -> list[int]:
        """Waits for the save in flight, and returns the complete steps that are not abandoned."""
        with self._session.exclusive():
            self._writer.finish_last_save()
            return self._core.steps()

    def best(self) -> int | None:
        """Returns the one of `steps` with the best metric, or None. The earliest wins a tie."""
        with self._session.exclusive():
            self._writer.finish_last_save()
            return self._core.best()

    def should_stop(self) -> bool:
        """Returns True on all ranks once any has received SIGTERM or SIGUSR1, and from then on.

        The first call begins to catch those signals; until then they end the process. The program's
        own handlers still run. The signals are given back at the end of a `with` block, or when
        the Run is freed, and one that came after the last call then has its usual effect, once
        the saves in flight have ended. Each call costs one all-reduce of a word, and does not wait
        for the save in flight.
        """
        with self._session.exclusive():
            return self._signals.should_stop()

    def wait(self) -> None:
        """Returns once no save is in flight, or raises an error that no handle has raised."""
        with self._session.exclusive():
            self._writer.finish_last_save()

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        # After an exception the other ranks may be elsewhere. The process's end waits instead.
        try:
            if kind is None:
                self.wait()
        except BaseException as failure:
            self._signals.release(failure)
            raise
        self._signals.release(error)


def _retention(
    keep: Any, keep_every: Any, keep_best: Any, best: Any
) -> tuple[int, int, int | None, str | None]:
    """Returns the keywords that say which steps stay, in the form that the engine takes."""
    if best not in (None, "min", "max"):
        raise InvalidArgumentError(f"best is {best!r}. Give 'min' or 'max'.")
    return _count(keep) or 0, _count(keep_every) or 0, _count(keep_best), best


def _count(number: Any) -> int | None:
    return None if number is None else operator.index(number)
