import contextlib
import operator
import os
from collections.abc import Mapping
from typing import Any

from shardkeep import _arguments, _core, _session
from shardkeep._arguments import PathLike, Patterns
from shardkeep._load import LoadReport, explaining_mismatches, finish, load_options
from shardkeep._request import Request
from shardkeep._save import describe
from shardkeep._session import DEFAULT_TIMEOUT
from shardkeep._writer import SaveHandle, Writer, await_copies, await_saves_to


class Run:
    """The checkpoints of one training run, as `step-<8 digits>` in a directory.

    The constructor and all methods but `path` are collective, as `save` is. As a context manager it
    waits for the save in flight.

    Args:
        keep: How many of the newest steps stay after a save. By default all do.
        keep_every: With `keep`, also each step that is a multiple of this.
    """

    def __init__(
        self,
        directory: PathLike,
        keep: int | None = None,
        *,
        keep_every: int | None = None,
        process_group: Any = None,
        timeout: float = DEFAULT_TIMEOUT,
        threads: int = 0,
    ) -> None:
        self._session = session = _session.of(process_group, timeout, threads)
        with session.exclusive():
            path, last, every = session.together(
                lambda: (_arguments.absolute(directory), _count(keep), _count(keep_every))
            )
            self._core = _core.Run(session.core, path, last, every)
        self._directory = path
        self._writer = Writer(self._core, session.channel)
        self.report = LoadReport([], [])  # Of the last resume.

    def path(self, step: int) -> str:
        return self._core.step_path(operator.index(step))

    def _checked_step(self, step: int) -> int:
        _core.refuse_link_to_step(os.fsencode(self.path(step)))
        return operator.index(step)

    def save(
        self,
        step: int,
        state: Any,
        *,
        overwrite: bool = False,
        include: Patterns = (),
        exclude: Patterns = (),
        take_first: Patterns = (),
    ) -> None:
        """Saves, and then removes the steps that `keep` lets go.

        Without `overwrite`, it replaces only the step that this Run has last saved or resumed, and
        later ones that are damaged or abandoned. Nor does it save below the step that the job has
        reached, or below the run's newest step if the job did not resume. With `overwrite`, the
        first save of a job that did not resume abandons the later steps.
        """
        with self._session.exclusive():
            self._writer.settle()
            step, description = describe(
                self._session, lambda: self._checked_step(step), state, include, exclude, take_first
            )
            self._writer.save(step, description, overwrite)

    def async_save(
        self,
        step: int,
        state: Any,
        *,
        overwrite: bool = False,
        include: Patterns = (),
        exclude: Patterns = (),
        take_first: Patterns = (),
        background_copy: bool = False,
    ) -> SaveHandle:
        """As `save`, in the way of `shardkeep.async_save`."""
        with self._session.exclusive():
            self._writer.settle()
            step, description = describe(
                self._session,
                lambda: self._checked_step(step),
                state,
                include,
                exclude,
                take_first,
                background_copy,
            )
            path = os.fsencode(self.path(step))
            return self._writer.start(step, path, description, overwrite, background_copy)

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
    ) -> int | None:
        """Loads the newest step that is complete and intact, as `load` does, and returns it.

        Each step that it passes over gets a warning. None means that no save of this run has ever
        finished; if some have and none loads, it raises CorruptError. If none has, and the
        directory holds checkpoints under other names, it raises InvalidArgumentError.

        Args:
            step: Goes back to this step, and raises if it does not load. The job's first save
                beyond it abandons the later steps, which resumes and retention then pass over.
                After a resume of an abandoned step, the job can save only into a new Run.
        """
        session = self._session
        request: Request | None = None

        def request_from(source: _core.Source) -> _core.State:
            nonlocal request
            stack.close()  # An earlier attempt's memory goes first.
            request = session.together(
                lambda: stack.enter_context(
                    contextlib.closing(Request(state, source, options, session.rank, session.size))
                )
            )
            return request.description.core

        with session.exclusive(), contextlib.ExitStack() as stack:
            self._writer.settle()
            options = session.together(
                lambda: load_options(strict, include, exclude, rename, cast, take_first)
            )
            await_copies()
            await_saves_to(self._directory)
            chosen = session.together(lambda: None if step is None else operator.index(step))
            with explaining_mismatches():
                resumed = self._core.resume(request_from, options, chosen)
            if resumed is None or request is None:
                return None
            self.report = finish(session, request, *resumed[1:])
        return resumed[0]

    def latest(self) -> int | None:
        """The newest complete step that is not abandoned, without reading its tensors."""
        with self._session.exclusive():
            return self._core.latest()

    def wait(self) -> None:
        """Returns once no save is in flight, or raises an error that no handle has raised."""
        with self._session.exclusive():
            self._writer.settle()

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # After an exception the other ranks may be elsewhere. The process's end waits instead.
        if kind is None:
            self.wait()


def _count(number: Any) -> int:
    return 0 if number is None else operator.index(number)
