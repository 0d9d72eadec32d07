"""Checks that another library has what an adapter relies on, and patches it where it has no
hook.
"""

import contextlib
import inspect
import re
from collections.abc import Iterator, Mapping
from types import ModuleType

from shardkeep._base._errors import UnsupportedError


def require_version(name: str, version: str, oldest: tuple[int, int], advice: str) -> None:
    """Raises unless `version` of the library `name` is `oldest` or a later minor version of it."""
    if not oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) < (oldest[0] + 1, 0):
        raise UnsupportedError(
            f"Shardkeep's adapter needs {name} {oldest[0]}.{oldest[1]} or a later "
            f"{oldest[0]}.x, and this is version {version}. {advice}"
        )


def require(
    library: ModuleType,
    oldest: tuple[int, int],
    tested: str,
    functions: Mapping[str, str],
) -> None:
    """Raises unless `library` is of the major version of `oldest`, and no older than that.

    `functions` has dotted names in the library, each with the names of its leading parameters.
    """
    name, version = library.__name__, str(library.__version__)
    advice = f"Install {name}=={tested}, with which Shardkeep is tested."
    require_version(name, version, oldest, advice)
    for path, parameters in functions.items():
        found: object = library
        for part in path.split("."):
            found = getattr(found, part, None)
        expected = parameters.split()
        actual = list(inspect.signature(found).parameters) if callable(found) else None
        if actual is None or actual[: len(expected)] != expected:
            raise UnsupportedError(
                f"Shardkeep's adapter needs {path}({', '.join(expected)}), which {name} {version} "
                f"does not have in that form. {advice}"
            )


@contextlib.contextmanager
def replaced(owner: object, attribute: str, value: object) -> Iterator[None]:
    """Sets `attribute` to `value` on the instance `owner`, not its class, during the block."""
    own = {name: each for name, each in vars(owner).items() if name == attribute}
    vars(owner)[attribute] = value
    try:
        yield
    finally:
        del vars(owner)[attribute]
        vars(owner).update(own)
