"""Reaching into another library where it has no hook, and checking that this can still be done."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from types import ModuleType

from shardkeep._errors import UnsupportedError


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
    major, minor = (int(part) for part in version.split(".")[:2])
    if major != oldest[0] or minor < oldest[1]:
        raise UnsupportedError(
            f"Shardkeep's adapter needs {name} {oldest[0]}.{oldest[1]} or a later "
            f"{oldest[0]}.x, and this is {version}. {advice}"
        )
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
    """Gives one object another attribute or method for a while."""
    own = {name: each for name, each in vars(owner).items() if name == attribute}
    vars(owner)[attribute] = value
    try:
        yield
    finally:
        del vars(owner)[attribute]
        vars(owner).update(own)
