"""What one rank saves or loads, as flat names with their memory, in the form the engine takes."""

from collections.abc import Callable
from typing import Any

from shardkeep import _core
from shardkeep._base._errors import Error, about
from shardkeep._state import _arrays
from shardkeep._state._layout import Local


class ChangeWatch(dict[str, tuple[Any, Any, int]]):
    """Finds torch tensors that were changed in place while a background copy was due.

    It maps each name to the local tensor, the value in the state, and their count of changes.
    """

    def add(self, name: str, local: Any, given: Any) -> None:
        """Starts to watch `local`, this rank's memory of the tensor `given`.

        Both are watched, since a DTensor counts its changes apart from its shard's.
        """
        if not local.is_inference():
            self[name] = local, given, local._version + getattr(given, "_version", 0)

    def __call__(self) -> str | None:
        """Returns the name of a tensor that has been changed since it was added."""
        for name, (local, given, count) in self.items():
            if local._version + getattr(given, "_version", 0) != count:
                return name
        return None


class Description:
    """The tensors and objects that one rank saves or loads.

    Memory that the engine cannot reach, such as a GPU's, goes through a staging buffer on the host.
    """

    def __init__(self, *, loading: bool) -> None:
        self.core = _core.State()
        # The containers of the state. A leaf is True for a NumPy array, and else False.
        self.tree: Any = None
        # The tensors that a forward pass may change, which are copied at once.
        self.changing: list[str] = []
        self.watch = ChangeWatch()  # The tensors that are left to a background copy.
        self.metric: float | None = None
        self.part = ""  # The id of the patterns of a partial save, or empty for a whole one.
        # The engine calls this after the commit, but does not keep it alive.
        self.on_saved: Callable[[Any], None] | None = None
        self._loading = loading
        self._arrays: list[Any] = []
        self._staged: list[tuple[Local, Any]] = []

    def add_tensor(
        self, name: str, local: Local, *, per_rank: bool = False, take_first: bool = False
    ) -> bool:
        """Adds a tensor, and returns whether the engine gets its own memory and no staging
        buffer.
        """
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
        """Adds a value that is not a tensor. A load gives only its name."""
        try:
            self.core.set_object(name, value, per_rank, take_first)
        except Error as error:
            raise about(name, error) from None

    def await_devices(self) -> None:
        """Waits for the copies between devices and staging buffers."""
        if tensors := [local.array for local, _ in self._staged if _arrays.is_torch(local.array)]:
            _arrays.torch_side().await_copies(tensors)

    def deliver(self) -> None:
        """Copies the staging buffers into their tensors after a load, and tells autograd."""
        for local, host in self._staged:
            for part in local.parts:
                _arrays.assign(local.array, part.local_slices(), host[part.local_slices()])
        self.await_devices()
        if tensors := [array for array in self._arrays if _arrays.is_torch(array)]:
            _arrays.torch_side().mark_changed(tensors)
