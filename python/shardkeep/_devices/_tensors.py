"""The tensors of one save or load that are on GPUs, and the work that the engine asks for on them.

The engine decides what is copied and when, and owns the host memory. It calls the methods of
`DeviceTensors` through python/bindings/torch_memory.h, on any thread.
"""

from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

from shardkeep._devices import _ranges, _row_sums
from shardkeep._devices._gpu import Gpu, gpu_at
from shardkeep._devices._spot_check import SpotCheck
from shardkeep._state._layout import Part

# The number of a tensor, the begin and the end of a range of its row-major bytes, and the offset of
# those bytes in the host's buffer.
_Copy: TypeAlias = tuple[int, int, int, int]
_Item = TypeVar("_Item")

# The most GPU memory that a background copy takes for clones of tensors that may change at once.
_MOST_CLONED_BYTES = 256 << 20


class DeviceTensors:
    """The parts of tensors that one rank saves from GPUs or loads into them, in numbered order."""

    def __init__(self, on_host: Sequence[torch.Tensor]) -> None:
        """`on_host` is the list, which may still grow, of the state's other torch tensors."""
        self._on_host = on_host
        self.names: list[str] = []  # The name of the tensor that each is a part of.
        # Whether the caller must wait for a background copy, because too much would be cloned.
        self.needs_wait = False
        self.has_failed_to_pin = False
        self._tensors: list[torch.Tensor] = []
        self._gpus: list[Gpu] = []
        self._guarded = 0
        self._cloned_bytes = 0
        self._spot_check: SpotCheck | None = None

    def append(self, name: str, array: torch.Tensor, parts: Sequence[Part]) -> None:
        """Adds the `parts` of `array`, and keeps their memory even if its `.data` is replaced."""
        array = array.detach()
        for part in parts:
            self.names.append(name)
            self._tensors.append(array if part.shape == array.shape else array[part.local_slices()])
            self._gpus.append(gpu_at(array.get_device()))

    def guard(self, steady: Set[str]) -> None:
        """Readies the tensors that were appended since the last call for a background copy.

        Those named in `steady` get a spot check, and the others are cloned on their GPUs. Both
        are queued on the caller's streams, so the caller does not wait.
        """
        new = range(self._guarded, len(self._tensors))
        self._guarded = new.stop
        cloned = {n: self._tensors[n] for n in new if self.names[n] not in steady}
        self._cloned_bytes += sum(tensor.nbytes for tensor in cloned.values())
        self.needs_wait = self._cloned_bytes > _MOST_CLONED_BYTES
        if self.needs_wait:
            return
        for number, clone in _ranges.clones(cloned).items():
            self._tensors[number] = clone
        self._spot_check = self._spot_check or SpotCheck()
        self._spot_check.add({n: self._tensors[n] for n in new if self.names[n] in steady})

    def find_changed(self) -> str | None:
        """Returns the name of a tensor that the spot check sees to have changed since `guard`."""
        number = self._spot_check.find_changed() if self._spot_check else None
        return None if number is None else self.names[number]

    def release(self) -> None:
        """Lets go of the GPUs' memory. The engine must have ended its copies."""
        self._tensors, self._spot_check = [], None

    def order_after_caller(self) -> None:
        """Makes the work that is started later wait for this thread's current streams.

        Those may still be copying to or from a pinned tensor of the state, as with offloading. The
        engine works on that memory directly, so the thread itself then waits.
        """
        with_host = any(tensor.is_pinned() for tensor in self._on_host)
        for gpu in set(self._gpus):
            gpu.order_after_caller(with_host)

    def pin(self, address: int, size_bytes: int) -> Callable[[], None]:
        """Pins host memory, and returns the function that unpins it."""
        try:
            return self._gpus[0].pin(address, size_bytes, self._tensors[0])
        except Exception:
            self.has_failed_to_pin = True
            raise

    def start_downloads(self, buffer: memoryview, copies: Sequence[_Copy]) -> Callable[[], None]:
        """Starts `copies` into the pinned `buffer`, and returns a function that waits for them."""
        host = torch.frombuffer(buffer, dtype=torch.uint8)

        def queue(tensor: torch.Tensor, begin: int, end: int, at: int) -> None:
            for chunk in _ranges.read(tensor, begin, end):
                host[at : at + len(chunk)].copy_(chunk, non_blocking=True)
                at += len(chunk)

        ends = self._start(copies, queue)

        def wait() -> None:
            _await(ends)
            if self._spot_check:  # Only a snapshot has one, and it copies tensors whole.
                self._spot_check.read_copies({n: host[at : at + end] for n, _, end, at in copies})

        return wait

    def start_uploads(self, buffer: memoryview, copies: Sequence[_Copy]) -> Callable[[], None]:
        """Starts `copies` from the pinned `buffer`, and returns a function that waits for them."""
        host = torch.frombuffer(buffer, dtype=torch.uint8)

        def queue(tensor: torch.Tensor, begin: int, end: int, at: int) -> None:
            _ranges.write(tensor, begin, host[at : at + end - begin])

        ends = self._start(copies, queue)
        return lambda: _await(ends)

    def start_row_sums(self, numbers: Sequence[int]) -> Callable[[], list[np.ndarray[Any, Any]]]:
        """Starts to sum the rows of tensors. The result waits, and returns each tensor's sums."""
        started = []
        for gpu, own in self._by_gpu((number, number) for number in numbers).items():
            with gpu.queuing_on(gpu.checksums):
                started.append((gpu, own, _row_sums.row_sums([self._tensors[n] for n in own])))

        def wait() -> list[np.ndarray[Any, Any]]:
            found: dict[int, np.ndarray[Any, Any]] = {}
            for gpu, own, sums in started:
                with gpu.queuing_on(gpu.checksums):
                    host = sums.cpu().numpy().view(np.uint64)
                ends = np.cumsum([_row_sums.row_count(self._tensors[number]) for number in own])
                found.update(zip(own, np.split(host, ends[:-1]), strict=True))
            return [found[number] for number in numbers]

        return wait

    def _start(
        self, copies: Sequence[_Copy], queue: Callable[[torch.Tensor, int, int, int], None]
    ) -> list[Callable[[], None]]:
        """Has `queue` put each of `copies` on its GPU's stream. Returns what waits for each GPU."""
        ends = []
        try:
            for gpu, own in self._by_gpu((copy[0], copy) for copy in copies).items():
                with gpu.queuing_on(gpu.copies):
                    for number, begin, end, at in own:
                        queue(self._tensors[number], begin, end, at)
                    ends.append(gpu.end_of_copies())
        except BaseException:
            _await(ends)
            raise
        return ends

    def _by_gpu(self, items: Iterable[tuple[int, _Item]]) -> dict[Gpu, list[_Item]]:
        """Groups items, each of which comes after the number of a tensor, by that tensor's GPU."""
        groups: dict[Gpu, list[_Item]] = {}
        for number, item in items:
            groups.setdefault(self._gpus[number], []).append(item)
        return groups


def _await(ends: Iterable[Callable[[], None]]) -> None:
    for wait in ends:
        wait()
