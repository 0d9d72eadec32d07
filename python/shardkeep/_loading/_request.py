"""The interface through which each kind of value asks for its part of a load.

A load has two phases. First it walks the state and asks for names, which changes nothing. Once the
engine has checked and read those, it runs the `Finish` that each call returned, which puts the
loaded values in their places. `StateRequest` does the walk, and leaves modules, optimizers and
tensor subclasses to their own files, which call back through `Request`.
"""

import abc
from collections.abc import Iterable
from typing import Any

from shardkeep import _core
from shardkeep._loading._filling import Finish
from shardkeep._loading._stored import Names, Stored
from shardkeep._loading._tensor_requests import TensorRequests
from shardkeep._state._description import Description
from shardkeep._state._modules import Modules
from shardkeep._state._names import Name
from shardkeep._state._nesting import Scope
from shardkeep._state._parameter_names import ParameterNames


class Options(_core.LoadOptions):
    """The engine's options of a load, with copies of the settings that it does not give back."""

    strict: bool
    cast: bool
    renames: bool  # True if the user has given `rename`.


class Request(abc.ABC):
    """What one rank asks for in one load."""

    description: Description  # The names that have been asked for so far, with their memory.
    options: Options
    size: int  # The number of ranks that take part in the load.
    stored: Stored
    tensors: TensorRequests
    modules: Modules
    parameters: ParameterNames
    optimizer_settings: dict[str, Finish]  # By name, the values that several optimizers may need.
    kept_scalars: set[int]  # The ids of the optimizers' scalars on GPUs that have been loaded into.
    last_steps: list[Finish]  # These run after all other values are in their places.

    @abc.abstractmethod
    def ask(self, name: Name, value: Any, scope: Scope) -> Finish:
        """Asks for what `value`, which may be of any kind, needs at and below `name`."""

    @abc.abstractmethod
    def ask_parts(
        self, name: Name, container: Any, scope: Scope, new_keys: Iterable[Any] = ()
    ) -> Finish:
        """Asks for each item of `container`, and for what is stored under its `new_keys`."""

    @abc.abstractmethod
    def ask_plain(self, name: Name, value: Any, scope: Scope) -> Finish:
        """Asks for what is to replace `value`, which holds nothing that loads in place."""

    @abc.abstractmethod
    def ask_if_empty(self, name: Name, scope: Scope) -> None:
        """Asks for `name` if it is stored as an empty dict, as a module without state is."""

    @abc.abstractmethod
    def take_below(self, name: Name, scope: Scope) -> Finish:
        """Asks for all that is stored below `name`, in new memory."""

    @abc.abstractmethod
    def expect_all_below(self, name: Name) -> None:
        """Makes each stored name below `name` unexpected, unless some rank requests it."""

    @abc.abstractmethod
    def add_mismatches(self, missing: list[str], unexpected: list[str]) -> None:
        """Adds these names to the load's report, or raises if there are any and it is strict."""

    @abc.abstractmethod
    def names(self, scope: Scope) -> Names:
        """Returns this rank's own stored names under PerRank, and otherwise the common ones."""

    @abc.abstractmethod
    def is_object(self, name: Name, scope: Scope) -> bool:
        """Returns whether `name` is stored as one object, and not as a tensor or in parts."""

    @abc.abstractmethod
    def has_parts(self, name: Name, value: Any, scope: Scope) -> bool:
        """Returns whether the items of `value` are to be asked for under names of their own."""
