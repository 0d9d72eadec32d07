"""What one rank saves or loads, as flat names with their memory, in the form the engine takes."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shardkeep import _core
from shardkeep._base._errors import Error, InvalidArgumentError, about
from shardkeep._state import _arrays
from shardkeep._state._layout import Local, Part

if TYPE_CHECKING:
    from shardkeep._devices._tensors import DeviceTensors


class ChangeWatch:
    """Finds torch tensors that were changed in place while a background copy was due."""

    def __init__(self) -> None:
        self.on_gpus: DeviceTensors | None = None
        # Each name has the local tensor, the value in the state, and their count of changes.
        self._counts: dict[str, tuple[Any, Any, int]] = {}

    def __bool__(self) -> bool:
        return bool(self._counts) or self.on_gpus is not None

    def add(self, name: str, local: Any, given: Any) -> None:
        """Starts to watch `local`, this rank's memory of the tensor `given`.

        Both are watched, since a DTensor counts its changes apart from its shard's.
        """
        if not local.is_inference():
            self._counts[name] = local, given, local._version + getattr(given, "_version", 0)

    def discard(self, name: str) -> None:
        self._counts.pop(name, None)

    def __call__(self) -> str | None:
        """Returns the name of a tensor that has been changed since it was added.

        The engine calls this once the copy has ended, so the tensors are let go of here.
        """
        try:
            for name, (local, given, count) in self._counts.items():
                if local._version + getattr(given, "_version", 0) != count:
                    return name
            return self.on_gpus.find_changed() if self.on_gpus else None
        finally:
            self._counts.clear()
            if self.on_gpus:
                self.on_gpus.release()


class Description:
    """The tensors and objects that one rank saves or loads.

    The engine works on host memory in place, and streams that of CUDA and ROCm GPUs. Any other
    memory, such as a big-endian array's or another accelerator's, goes through a staging buffer.
    """

    def __init__(self, *, loading: bool, record: _core.StateRecord | None = None) -> None:
        """With the `record` of a save that has ended, what has not changed is not made again."""
        self.core = _core.State() if record is None else _core.State(record)
        self.on_gpus: DeviceTensors | None = None
        # The containers of the state. A leaf is True for a NumPy array, and else False.
        self.tree: Any = None
        # The tensors that no forward pass changes. A background copy takes all others at once.
        self.steady: set[str] = set()
        self.watch = ChangeWatch()  # The tensors that are left to a background copy.
        self.metric: float | None = None
        self.part = ""  # The id of the patterns of a partial save, or empty for a whole one.
        # The engine calls this after the commit, but does not keep it alive.
        self.on_saved: Callable[[Any], None] | None = None
        self.size_bytes = 0  # The size of this rank's memory of all tensors.
        self.on_host: list[Any] = []  # The torch tensors on which the engine works in place.
        self._loading = loading
        self._loaded: list[Any] = []
        self._staged: list[tuple[Local, Any]] = []

    @property
    def size_to_pin(self) -> int:
        """The size of this rank's memory of all tensors if any is on a GPU, and otherwise 0."""
        return self.size_bytes if self.on_gpus else 0

    def add_tensor(
        self, name: str, local: Local, *, per_rank: bool = False, take_first: bool = False
    ) -> bool:
        """Adds a tensor, and returns whether the engine gets its own memory and no staging
        buffer.
        """
        array, memory, is_staged = local.array, None, False
        if self._loading and _arrays.is_torch(array):
            self._loaded.append(array)
        try:
            dtype = _arrays.dtype_name(array)
            self.size_bytes += array.nbytes
            if local.parts and (memory := _arrays.export(array, self._loading)) is None:
                if getattr(array, "is_cuda", False):
                    self._add_from_gpu(name, dtype, local, per_rank, take_first)
                    return True
                host = _arrays.staging_buffer(array, fill=not self._loading)
                memory, is_staged = _arrays.export(host, self._loading), True
                if self._loading:
                    self._staged.append((local, host))
        except Error as error:
            raise about(name, error) from None
        self.core.add_tensor(
            name, dtype, local.shape, memory, local.parts, per_rank, take_first, is_staged
        )
        is_own_memory = memory is not None and not is_staged
        if is_own_memory and _arrays.is_torch(array):
            self.on_host.append(array)
        return is_own_memory

    def _add_from_gpu(
        self, name: str, dtype: str, local: Local, per_rank: bool, take_first: bool
    ) -> None:
        if self._loading and any(
            stride == 0 and extent > 1
            for stride, extent in zip(local.array.stride(), local.array.shape, strict=True)
        ):
            raise InvalidArgumentError(
                "it has a stride of 0, so it cannot be loaded into. Load into a clone of it."
            )
        tensors = self.hold_on_gpu(name, local.array, local.parts)
        self.core.add_device_tensor(
            name, dtype, local.shape, tensors, local.parts, per_rank, take_first
        )

    def hold_on_gpu(self, name: str, array: Any, parts: tuple[Part, ...]) -> "DeviceTensors":
        """Appends the `parts` of a tensor to `on_gpus`, and returns that."""
        if self.on_gpus is None:
            self.on_gpus = _arrays.device_side().DeviceTensors(self.on_host)
        self.on_gpus.append(name, array, parts)
        return self.on_gpus

    def set_object(
        self, name: str, value: object = None, *, per_rank: bool = False, take_first: bool = False
    ) -> None:
        """Adds a value that is not a tensor. A load gives only its name."""
        try:
            self.core.set_object(name, value, per_rank, take_first)
        except Error as error:
            raise about(name, error) from None

    def guard_gpus(self) -> None:
        """Readies the tensors on GPUs that have been added so far for a background copy."""
        if self.on_gpus:
            self.on_gpus.guard(self.steady)
            self.watch.on_gpus = self.on_gpus

    def copied_later(self) -> list[str]:
        """Returns the tensors that the engine need not copy before a background copy begins."""
        return list(self.steady.union(self.on_gpus.names if self.on_gpus else ()))

    def add_loaded(self, tensors: list[Any]) -> None:
        """Notes torch tensors on the host that the bindings have added to `core` for a load."""
        self._loaded += tensors
        self.on_host += tensors

    def deliver(self) -> None:
        """Copies the staging buffers into their tensors after a load, and tells autograd."""
        for local, host in self._staged:
            for part in local.parts:
                _arrays.assign(local.array, part.local_slices(), host[part.local_slices()])
        if self._loaded:
            _arrays.torch_side().mark_changed(self._loaded)
