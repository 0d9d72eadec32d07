"""The exceptions, one for each of the engine's kinds of error, and the log."""

import errno
import logging
import re
import traceback

_log = logging.getLogger("shardkeep")


class Error(Exception):
    """The base of all that Shardkeep raises. A collective call raises one kind on all ranks."""

    __module__ = "shardkeep"

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "shardkeep"


class InvalidArgumentError(Error, ValueError):
    """The request cannot be met as it stands."""


class NotFoundError(Error, FileNotFoundError):
    """No such path, tensor or object."""

    errno = errno.ENOENT


class AlreadyExistsError(Error, FileExistsError):
    """The target is taken."""

    errno = errno.EEXIST


class PermissionDeniedError(Error, PermissionError):
    """Access was refused, or the file system is read-only."""

    errno = errno.EACCES


class CorruptError(Error):
    """Stored data is damaged or incomplete."""


class UnsupportedError(Error):
    """Valid, but beyond this version or this file system."""


class ReplacedError(Error):
    """Another process replaced what was being read or written."""


class NoSpaceError(Error, OSError):
    """The disk or the quota is full."""

    errno = errno.ENOSPC


class IoError(Error, OSError):
    """Any other failure of the operating system."""


class RankTimeoutError(Error, TimeoutError):
    """Another rank has gone, or did not come in time."""


class CancelledError(Error):
    """Another rank was interrupted."""


class DeviceError(Error):
    """A GPU, its driver or one of its libraries has failed."""


# In the order of ErrorKind.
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


# The engine's advice, as it is spelled here. An option that loses state is named with its cost.
_ADVICE = {
    "Correct, rename or exclude them, or turn strict loading off": (
        "Correct or rename them. Only if they are meant to stay unloaded, exclude them or give "
        "strict=False"
    ),
    "Correct it, or turn strict loading off": "Correct it",
    "Exclude it, or read it as a list": (
        "Resume on as many ranks as saved it. Or exclude it, and set it from the list of all "
        "ranks' values that load(path) gives"
    ),
    "Give its global shape, not that of a shard; or exclude it": (
        "Give its global shape, not that of a shard. Exclude it only if it should stay unloaded"
    ),
    "ask to overwrite it": "give overwrite=True",
    "allow a cast": "give cast=True, which rounds the values if the requested dtype is narrower",
}
_ADVICE_PATTERN = re.compile(f"({'|'.join(_ADVICE)})(?=[.,])")


def from_engine(kind: int | None, message: bytes) -> Error:
    """Without a kind, it stands for an exception of the user's on another rank."""
    text = message.decode(errors="backslashreplace")
    if kind is None:
        return Error(text)
    return _KINDS[kind](_ADVICE_PATTERN.sub(lambda match: _ADVICE[match[1]], text))


def to_engine(error: BaseException) -> tuple[int | None, bytes]:
    kind = next((i for i, known in enumerate(_KINDS) if isinstance(error, known)), None)
    text = str(error) if kind is not None else traceback.format_exception_only(error)[0].strip()
    return kind, text.encode(errors="backslashreplace")


def about(name: str, error: Error) -> Error:
    return type(error)(f"{name!r}: {error}")


def note(message: str) -> None:
    _log.warning("shardkeep: %s", message.removeprefix("warning: "))
