"""The forms in which the public functions take paths and patterns."""

import os
import re
from collections.abc import Iterable
from typing import TypeAlias

from shardkeep import _steps
from shardkeep._errors import InvalidArgumentError

PathLike: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Patterns: TypeAlias = str | Iterable[str]

# pathlib folds the two slashes of a URL into one, and may put the working directory in front.
_URL = re.compile(
    rb"(^|/|::)[a-z][a-z0-9+.-]+://"
    rb"|(^|/|::)(s3[an]?|gs|gcs|az|abfss?|adl|wasbs?|oss|r2|hdfs|hf|https?|s?ftp|file):(/|$)",
    re.IGNORECASE,
)
_FOLDED_URL = re.compile(rb"[a-z][a-z0-9+.-]+:(?=/)", re.IGNORECASE)


def is_path(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def absolute(path: PathLike) -> bytes:
    """Saves and lazy reads go on after the call, when the working directory may have changed."""
    if not is_path(path):
        raise InvalidArgumentError(
            f"a path was expected, not a {type(path).__name__}. The state comes first, and the "
            "path second."
        )
    given = os.fsencode(path)
    if not given or b"\0" in given:
        raise InvalidArgumentError(f"{path!r} is not a path.")
    # Any other scheme is a local name only if a directory has that name already.
    if _URL.search(given) or (
        (scheme := _FOLDED_URL.match(given)) and not os.path.isdir(scheme[0])
    ):
        raise InvalidArgumentError(
            f"{os.fsdecode(given)}: this is a URL. Give a path on a file system. If a local "
            "directory has the name of the URL's scheme, rename it so that it has no colon."
        )
    return given if os.path.isabs(given) else os.path.join(os.getcwdb(), given)


def target(path: PathLike) -> bytes:
    """Returns the absolute form of a path that is to be written."""
    where = absolute(path)
    _steps.refuse_link_to_step(where)
    return where


def patterns(given: Patterns) -> list[str]:
    return [given] if isinstance(given, str) else list(given)
