from collections.abc import Callable
from typing import Any, TypeVar

from shardkeep import _arguments, _session
from shardkeep._arguments import PathLike, Patterns
from shardkeep._description import Description
from shardkeep._flatten import Flattener
from shardkeep._session import DEFAULT_TIMEOUT, Session
from shardkeep._writer import SaveHandle

_Target = TypeVar("_Target")


def save(
    state: Any,
    path: PathLike,
    *,
    overwrite: bool = False,
    take_first: Patterns = (),
    process_group: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
    threads: int = 0,
) -> None:
    """Writes what the ranks hold between them as one checkpoint, in the directory `path`.

    On return it is on disk. After any failure, `path` holds the whole old checkpoint or the whole
    new one. Collective when torch.distributed is initialised.

    Args:
        state: Nested dicts, lists and tuples of tensors, DTensors, NumPy arrays, plain values,
            `Sharded`, `PerRank`, and objects with `state_dict` and `load_state_dict`.
        overwrite: Replace a checkpoint that is at the path.
        take_first: Patterns of the names whose replicas differ by design. The lowest rank's is
            stored. All other replicas must be equal.
        process_group: The ranks that take part; by default all. See also `ALONE`.
        timeout: The longest wait for another rank, in seconds.
        threads: For copying and writing; 0 chooses.
    """
    session = _session.of(process_group, timeout, threads)
    with session.exclusive():
        session.writer.settle()
        target, description = describe(
            session, lambda: _arguments.absolute(path), state, take_first
        )
        session.writer.save(target, description, overwrite)


def async_save(
    state: Any,
    path: PathLike,
    *,
    overwrite: bool = False,
    take_first: Patterns = (),
    background_copy: bool = False,
    process_group: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
    threads: int = 0,
) -> SaveHandle:
    """As `save`, but returns once the state is copied, and writes it in the background.

    One save is in flight, and the next waits for it. An error that no `wait` has raised is raised
    by the next save, or reported when the process ends, which it does only after the save.

    Args:
        background_copy: Return before the copy is made. Tensors other than modules' buffers must
            then stay as they are until `SaveHandle.wait_until_copied` returns.
    """
    session = _session.of(process_group, timeout, threads)
    with session.exclusive():
        session.writer.settle()
        target, description = describe(
            session, lambda: _arguments.absolute(path), state, take_first, background_copy
        )
        return session.writer.start(target, target, description, overwrite, background_copy)


def describe(
    session: Session,
    target: Callable[[], _Target],
    state: Any,
    take_first: Patterns,
    background_copy: bool = False,
) -> tuple[_Target, Description]:
    """Collective, so that one rank's bad argument or state is an error on all."""

    def step() -> tuple[_Target, Flattener]:
        patterns = _arguments.patterns(take_first)
        return target(), Flattener(state, patterns, lists_buffers=background_copy)

    (where, flattener), lists = session.together_with_lists(step, lambda got: got[1].shared_lists)
    for name in flattener.shared_lists:
        flattener.description.set_object(name, lists[name][:])
    return where, flattener.description
