"""The package's own streams on a GPU, and the pinning of host memory for it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardkeep._base._errors import DeviceError

_PORTABLE = 1  # cudaHostRegisterPortable pins the memory for all GPUs.


class Gpu:
    """One GPU, with a stream for copies and one for checksums, so that the two overlap."""

    def __init__(self, index: int) -> None:
        self._index = index
        self.copies: Any = torch.cuda.Stream(index)  # type: ignore[no-untyped-call]
        self.checksums: Any = torch.cuda.Stream(index)  # type: ignore[no-untyped-call]

    def order_after_caller(self) -> None:
        """Makes both streams wait for what is on this thread's current stream of the GPU."""
        with torch.cuda.device(self._index):
            current = torch.cuda.current_stream()
            self.copies.wait_stream(current)
            self.checksums.wait_stream(current)

    @contextlib.contextmanager
    def queuing_on(self, stream: Any) -> Iterator[None]:
        """Queues the block's operations on `stream`, one of this GPU's.

        If the block raises, what it has queued ends first, since its memory may then be freed.
        """
        # Without the device, leaving the stream would make a context on a new thread's GPU 0.
        with torch.cuda.device(self._index), torch.cuda.stream(stream), torch.inference_mode():
            try:
                yield
            except BaseException:
                stream.synchronize()
                raise

    def end_of_copies(self) -> Any:
        """Returns an event behind the copies that are queued. A thread that waits for it sleeps."""
        return self.copies.record_event(
            torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        )

    def pin(self, address: int, size_bytes: int, any_tensor: torch.Tensor) -> Callable[[], None]:
        """Pins exactly the given host memory, and returns the function that unpins it.

        torch's own pinned memory is rounded up to a power of two, and is never given back.
        `any_tensor` is a tensor on this GPU.
        """
        runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        with torch.cuda.device(self._index):
            status = runtime.cudaHostRegister(address, size_bytes, _PORTABLE)
            if int(status) != 0:
                # The runtime would report the error again at the thread's next kernel.
                with contextlib.suppress(RuntimeError):
                    any_tensor.new_ones(1, dtype=torch.int32)
                raise DeviceError(
                    f"{size_bytes / 2**20:.0f} MiB of host memory cannot be pinned for GPU "
                    f"{self._index}: {runtime.cudaGetErrorString(status)}. Free some memory. An "
                    "asynchronous save pins all that the rank stores, and a blocking one little."
                )

        def unpin() -> None:
            with torch.cuda.device(self._index):
                runtime.cudaHostUnregister(address)

        return unpin


gpu_at: Callable[[int], Gpu] = functools.cache(Gpu)
