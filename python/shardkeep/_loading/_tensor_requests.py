"""Collects the tensors that a load fills in place, and finds those that are tied."""

import operator
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from shardkeep import _core
from shardkeep._loading._stored import Names
from shardkeep._state import _arrays
from shardkeep._state._description import Description
from shardkeep._state._layout import Local
from shardkeep._state._names import Name, child


class TensorRequests:
    """The tensors of one load that are not per rank.

    Ordinary tensors and DTensors are described by the bindings, at a small part of the cost.
    Those give back any that is unusual or may be tied, so the rules exist only here.
    """

    def __init__(self, stored: Names, claimed: set[str], options: _core.LoadOptions) -> None:
        """`claimed` has the names that the state has used, and gains those that are taken."""
        self._stored = stored
        self._ordinary = _core.OrdinaryTensors(stored.entries, claimed, options)
        # Takes an ordinary tensor under the name of a stored one, and returns False for all else.
        self.take = self._ordinary.take
        # Each of the other tensors, after its place in the walk: the ordinary tensor number n has
        # the place 2n + 1, and those just before it 2n.
        self._located: list[tuple[int, str, Any, Local]] = []

    def others(self, parent: Name, items: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
        """Takes what it can of a container's keys and `items`, and yields the others in turn."""
        prefix, pairs = child(parent, ""), iter(items)
        while pair := self._ordinary.take_until_other(prefix, pairs):
            yield pair

    def add(self, name: str, value: Any, local: Local) -> None:
        """Adds a tensor that `take` has declined."""
        self._located.append((2 * self._ordinary.count, name, value, local))

    def describe(self, description: Description) -> None:
        """Adds all tensors to `description`, with aliases for tied names. This ends the walk."""
        self._locate(self._ordinary.locate())
        if self._ordinary.count:
            arrays = [local.array for *_, local in self._located]
            addresses = [array.data_ptr() for array in arrays if _arrays.is_torch(array)]
            self._locate(self._ordinary.give_back_shared(addresses))
            on_host, on_gpus = self._ordinary.add_to(description.core)
            description.add_loaded(on_host)
            for name, array, form in on_gpus:
                description.add_tensor(name, Local(array, form.shape, form.parts))
        tied: dict[Hashable, list[tuple[str, Local]]] = {}
        for _, name, value, local in sorted(self._located, key=operator.itemgetter(0)):
            tied.setdefault(_arrays.identity(value, local), []).append((name, local))
        for group in tied.values():
            if len(group) > 1:
                # Hugging Face stores only one of the names.
                group.sort(key=lambda each: not self._stored.find(each[0]))
            target, local = group[0]
            description.add_tensor(target, if_stored(self._stored, target, local))
            for name, _ in group[1:]:
                description.core.add_alias(name, target)

    def _locate(self, given_back: list[tuple[int, str, Any]]) -> None:
        for number, name, value in given_back:
            self._located.append((2 * number + 1, name, value, _arrays.locate(name, value)))


def if_stored(names: Names, name: str, local: Local) -> Local:
    """Returns `local`, without parts if `name` is missing: its memory then stays as it is."""
    return local if names.find(name) else local._replace(parts=())
