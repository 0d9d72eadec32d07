"""Gives tests a real CUDA device or the stand-in, behind one interface."""

import contextlib
import gc
import threading

import pytest
import torch

import shardkeep
from devices import stand_in
from harness import HANG_SECONDS
from shardkeep._devices._gpu import gpu_at
from shardkeep._devices._tensors import DeviceTensors

MIB = 1 << 20
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def random_bits(shape, dtype=torch.float32):
    """Returns a host tensor of random bytes, which include NaNs with all kinds of payloads."""
    size = torch.Size(shape).numel() * dtype.itemsize
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    words = torch.empty(-(-size // 8), dtype=torch.int64).random_(-(2**63), None)
    return words.view(torch.uint8)[:size].view(dtype).view(shape)


def bits(tensor):
    """Returns the values of a tensor on any device as integers on the host, for comparisons."""
    resolved = tensor.detach().resolve_conj().resolve_neg()
    return resolved.view(INTEGERS[tensor.itemsize]).cpu().clone()


def assert_same(found, expected):
    """Asserts that two dicts of tensors, on any devices, have the same dtypes and bits."""
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype, name
        assert torch.equal(bits(found[name]), bits(tensor)), name


class _Pins:
    """Counts the memory that is pinned through `runtime`, which stands for torch.cuda.cudart()."""

    def __init__(self, runtime):
        self.cudaGetErrorString = runtime.cudaGetErrorString
        self.calls = self.peak_bytes = 0
        self._runtime, self._sizes, self._lock = runtime, {}, threading.Lock()

    @property
    def bytes(self):
        return sum(self._sizes.values())

    def cudaHostRegister(self, address, size, flags):
        status = self._runtime.cudaHostRegister(address, size, flags)
        with self._lock:
            self._sizes[address] = size if int(status) == 0 else 0
            self.calls, self.peak_bytes = self.calls + 1, max(self.peak_bytes, self.bytes)
        return status

    def cudaHostUnregister(self, address):
        with self._lock:
            del self._sizes[address]
        return self._runtime.cudaHostUnregister(address)


class Device:
    def __init__(self, machine, patch):
        self.machine = machine  # The stand-in, or None for a real device.
        self.pins = _Pins(torch.cuda.cudart())
        self._downloaded = 0
        self._may_copy = threading.Event()
        self._may_copy.set()
        start_downloads = DeviceTensors.start_downloads

        def counted(tensors, buffer, copies):
            assert self._may_copy.wait(HANG_SECONDS)
            self._downloaded += sum(end - begin for _, begin, end, _ in copies)
            return start_downloads(tensors, buffer, copies)

        patch.setattr(torch.cuda, "cudart", lambda: self.pins)
        patch.setattr(DeviceTensors, "start_downloads", counted)

    @property
    def bytes_to_host(self):
        """All bytes that have left the stand-in, or those that the engine asked a real GPU for."""
        return self.machine.bytes_to_host if self.machine else self._downloaded

    def put(self, tensor, gpu=0):
        """Returns a copy of a host tensor with its strides, on `gpu` if there are so many."""
        if self.machine:
            return self.machine.put(tensor, gpu)
        all_bytes = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        copy = all_bytes.to(f"cuda:{gpu % torch.cuda.device_count()}")
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return copy.new_empty(0, dtype=tensor.dtype).set_(copy.untyped_storage(), *place)

    def put_all(self, tensors):
        return {name: self.put(tensor) for name, tensor in tensors.items()}

    def put_module(self, module):
        for tensor in (*module.parameters(), *module.buffers()):
            tensor.data = self.put(tensor.data)
        return module

    def keep_busy(self, seconds=0.1):
        """Delays what is queued next on the current stream. The stand-in's is always delayed."""
        if not self.machine:
            torch.cuda._sleep(int(2e9 * seconds))

    @contextlib.contextmanager
    def holding_copies(self, seconds=HANG_SECONDS):
        """Lets no copy to the host begin until the block has ended, or `seconds` have passed."""
        self._may_copy.clear()
        timer = threading.Timer(seconds, self._may_copy.set)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            self._may_copy.set()


@contextlib.contextmanager
def opened(kind):
    """Yields the Device of this kind. At the end, nothing may be pinned or have been misused."""
    torch.manual_seed(0)
    machine = stand_in.Machine() if kind == "stand-in" else None
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        gpu_at.cache_clear()
        if machine:
            machine.install(patch)
            stack.enter_context(machine.lazily())
        device = Device(machine, patch)
        stack.callback(gpu_at.cache_clear)
        stack.callback(shardkeep.prepare, {})  # This frees the snapshot.
        yield device
    if device.pins.bytes:
        gc.collect()
    assert device.pins.bytes == 0
    assert not machine or machine.misuses == []
