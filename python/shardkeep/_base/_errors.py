"""The exceptions, one for each of the engine's kinds of error."""

import errno
import traceback
from collections.abc import Iterable
from typing import Any

from shardkeep._base import _remedies
from shardkeep._base._remedies import Remedy


class Error(Exception):
    """The base of all that Shardkeep raises. A collective call raises one kind on all ranks.

    Its text is `message`, followed by those of the `remedies` that the failed call has keywords
    for. A program should branch on the class and on `remedies`, since the wording may change.

    Attributes:
        message: What went wrong, without the remedies.
        remedies: A tuple of `Remedy`, with the ways past the error that involve an option.
    """

    __module__ = "shardkeep"

    def __init__(self, message: object = "", *, remedies: Iterable[Remedy] = ()) -> None:
        self.message = str(message)
        self.remedies = tuple(remedies)
        super().__init__(_remedies.current_wording().with_advice(self.message, self.remedies))

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "shardkeep"


class InvalidArgumentError(Error, ValueError):
    """The request cannot be met with the given arguments."""


class NotFoundError(Error, FileNotFoundError):
    """A path, a tensor or an object does not exist."""

    errno = errno.ENOENT


class AlreadyExistsError(Error, FileExistsError):
    """Something is at the target's path already."""

    errno = errno.EEXIST


class PermissionDeniedError(Error, PermissionError):
    """Access was refused, or the file system is read-only."""

    errno = errno.EACCES


class CorruptError(Error):
    """Stored data is damaged or incomplete."""


class UnsupportedError(Error):
    """The request is valid, but this version or this file system cannot meet it."""


class ReplacedError(Error):
    """Another process replaced what was being read or written."""


class NoSpaceError(Error, OSError):
    """The disk or the quota is full."""

    errno = errno.ENOSPC


class IoError(Error, OSError):
    """The operating system has failed in a way that no other class covers."""


class RankTimeoutError(Error, TimeoutError):
    """Another rank has gone, or did not come in time."""


class CancelledError(Error):
    """Another rank was interrupted."""


class DeviceError(Error):
    """A GPU, its driver or one of its libraries has failed."""


# These are in the order of the engine's ErrorKind, whose numbers index them.
_KINDS = (
    InvalidArgumentError,
    NotFoundError,
    AlreadyExistsError,
    PermissionDeniedError,
    CorruptError,
    UnsupportedError,
    ReplacedError,
    NoSpaceError,
    IoError,
    RankTimeoutError,
    CancelledError,
    DeviceError,
)


def from_engine(kind: int | None, message: bytes, remedies: Iterable[Any]) -> Error:
    """Returns the exception for the three parts that the engine or `to_engine` gives.

    Without a `kind`, the result represents an exception that the user's code has raised on another
    rank.
    """
    text = message.decode(errors="backslashreplace")
    return (Error if kind is None else _KINDS[kind])(text, remedies=_remedies.from_plain(remedies))


def to_engine(error: BaseException) -> tuple[int | None, bytes, list[Any]]:
    """Returns the kind, the message and the remedies of `error`, for the engine or another rank.

    The kind is None unless `error` is one of the subclasses of `Error`.
    """
    kind = next((i for i, known in enumerate(_KINDS) if isinstance(error, known)), None)
    if isinstance(error, Error) and kind is not None:
        text, remedies = error.message, error.remedies
    else:
        text, remedies = traceback.format_exception_only(error)[0].strip(), ()
    return kind, text.encode(errors="backslashreplace"), _remedies.to_plain(remedies)


def about(name: str, error: Error) -> Error:
    """Returns a copy of `error` whose message starts with `name`, the value that it concerns."""
    return type(error)(f"{name!r}: {error.message}", remedies=error.remedies)
