"""Flat names with their memory, as the engine takes them."""

from collections.abc import Callable
from typing import Any

from shardkeep import _core
from shardkeep._base._errors import Error, about
from shardkeep._state import _arrays
from shardkeep._state._layout import Local


class ChangeWatch(dict[str, tuple[Any, Any, int]]):
    """By name, torch's tensors with their counts of changes in place."""

    def add(self, name: str, local: Any, given: Any) -> None:
        """`given` is the value in the state. A DTensor counts changes apart from its shard."""
        if not local.is_inference():
            self[name] = local, given, local._version + getattr(given, "_version", 0)

    def __call__(self) -> str | None:
        """Returns the name of a tensor that has been changed since it was added."""
        for name, (local, given, count) in self.items():
            if local._version + getattr(given, "_version", 0) != count:
                return name
        return None


class Description:
    """What one rank saves or loads. Memory that the engine cannot reach is staged on the host."""

    def __init__(self, *, loading: bool) -> None:
        self.core = _core.State()
        self.tree: Any = None  # The state's containers; a leaf is True for a NumPy array.
        self.changing: list[str] = []  # Tensors that a forward pass may write to.
        self.watch = ChangeWatch()  # Tensors that are left to a background copy.
        self.metric: float | None = None
        self.part = ""  # The mark of a save that leaves something out.
        self.on_saved: Callable[[Any], None] | None = None  # The engine only borrows it.
        self._loading = loading
        self._arrays: list[Any] = []
        self._staged: list[tuple[Local, Any]] = []

    def add_tensor(
        self, name: str, local: Local, *, per_rank: bool = False, take_first: bool = False
    ) -> bool:
        """Returns whether the engine gets the tensor's own memory, and not a staged copy."""
        memory, is_staged = None, False
        try:
            dtype = _arrays.dtype_name(local.array)
            if local.parts and (memory := _arrays.export(local.array, self._loading)) is None:
                host = _arrays.staging_buffer(local.array, fill=not self._loading)
                memory, is_staged = _arrays.export(host, self._loading), True
                self._staged.append((local, host))
        except Error as error:
            raise about(name, error) from None
        self._arrays.append(local.array)
        self.core.add_tensor(
            name, dtype, local.shape, memory, local.parts, per_rank, take_first, is_staged
        )
        return memory is not None and not is_staged

    def set_object(
        self, name: str, value: object = None, *, per_rank: bool = False, take_first: bool = False
    ) -> None:
        try:
            self.core.set_object(name, value, per_rank, take_first)
        except Error as error:
            raise about(name, error) from None

    def await_devices(self) -> None:
        if tensors := [local.array for local, _ in self._staged if _arrays.is_torch(local.array)]:
            _arrays.torch_side().await_copies(tensors)

    def deliver(self) -> None:
        """After a load: moves what was staged to where it belongs."""
        for local, host in self._staged:
            for part in local.parts:
                _arrays.assign(local.array, part.local_slices(), host[part.local_slices()])
        self.await_devices()
        if tensors := [array for array in self._arrays if _arrays.is_torch(array)]:
            _arrays.torch_side().mark_changed(tensors)
