"""The classes with which a user marks values in a state, and `ALONE`.

Pickles in Lightning checkpoints can name these classes, so this module must keep its path.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final, Generic, TypeVar

_T = TypeVar("_T")


@dataclass(eq=False)
class Sharded:
    """This rank's part of a tensor: `local` lies at `offset` in a tensor of `global_shape`."""

    local: Any
    global_shape: Sequence[int]
    offset: Sequence[int]


@dataclass
class PerRank(Generic[_T]):
    """Marks a value that differs by rank. On as many ranks, each loads its own into `value`."""

    value: _T


@dataclass(frozen=True)
class Opaque:
    """The data of a pickled instance whose class was not called. It can be saved again."""

    type: str
    data: Any

    def __hash__(self) -> int:
        return hash(self.type)


class Alone(enum.Enum):
    """The type of `ALONE`."""

    ALONE = enum.auto()


ALONE: Final = Alone.ALONE
"""As `process_group`: this process by itself, although torch.distributed is initialised."""
