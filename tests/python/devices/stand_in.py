"""Two make-believe GPUs, on which work runs only when something waits for it.

Their tensors are CPU tensors whose storage is marked. An operation on one is put on the current
stream, and its result holds poison until the stream gets that far. So a missing wait gives wrong
bytes every time. The package is not changed: `torch.cuda` and `Tensor.is_cuda` are replaced.
"""

import collections
import contextlib
import sys
import threading
from pathlib import Path

import torch
import torch._dynamo  # Optimizers import it, and it must meet the real `torch.cuda`.
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import shardkeep

aten = torch.ops.aten
PACKAGE = str(Path(shardkeep.__file__).parent)
_POISON = 0xA5
_ONLY_METADATA = {aten._unsafe_view.default, aten.set_.source_Storage_storage_offset}


def gpu_of(tensor):
    return getattr(tensor.untyped_storage(), "gpu", None)


def _leaves(tree):
    return [each for each in _pytree.tree_leaves(tree) if isinstance(each, torch.Tensor)]


def _all_bytes(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class Machine:
    """The streams and the pinned memory of the two GPUs, with counts of what was done."""

    def __init__(self):
        self.lock = threading.RLock()
        self.bytes_to_host = 0
        self.most_pinned_bytes = None  # Pinning more than this at once fails.
        self.misuses = []
        # A wait is known by the two innermost lines of the package that lead to it.
        self.waits = set()
        self.skipped_wait = None
        self.pinned = {}  # The size of each pinned range, by its address.
        self.under_way = collections.Counter()  # The queued copies, by their pinned range.
        self.streams = []
        self._defaults = [Stream(self, gpu) for gpu in range(2)]
        self._thread = threading.local()

    def is_wait_made(self):
        """Notes the caller's wait, and returns False if it is the one to be taken out."""
        frame, lines = sys._getframe(), []
        while frame and len(lines) < 2:
            if frame.f_code.co_filename.startswith(PACKAGE):
                lines.append((frame.f_code.co_filename[len(PACKAGE) + 1 :], frame.f_lineno))
            frame = frame.f_back
        if lines:
            self.waits.add(tuple(lines))
        return tuple(lines) != self.skipped_wait

    def current_stream(self, gpu=None):
        gpu = getattr(self._thread, "gpu", 0) if gpu is None else gpu
        return getattr(self._thread, f"stream{gpu}", self._defaults[gpu])

    @contextlib.contextmanager
    def _with(self, name, value):
        before = dict(vars(self._thread))
        setattr(self._thread, name, value)
        try:
            yield
        finally:
            vars(self._thread).clear()
            vars(self._thread).update(before)

    @contextlib.contextmanager
    def lazily(self):
        """Makes this thread's operations on the GPUs' tensors wait on their streams."""
        if getattr(self._thread, "is_lazy", False):
            yield
        else:
            with self._with("is_lazy", True), _Lazy(self):
                yield

    @contextlib.contextmanager
    def using(self, stream):
        with self._with(f"stream{stream.gpu}", stream), self.lazily():
            yield

    def synchronize(self):
        for stream in self.streams:
            stream.run_to(stream.queued)

    def put(self, tensor, gpu):
        """Returns a tensor on `gpu` with the storage and the strides that `tensor` has."""
        with _disable_current_modes():
            storage = _all_bytes(tensor).clone().untyped_storage()
            storage.gpu = gpu
            place = tensor.storage_offset(), tensor.shape, tensor.stride()
            return torch.empty(0, dtype=tensor.dtype).set_(storage, *place)

    def pinned_range_of(self, tensor):
        begin = tensor.data_ptr()
        for address, size in self.pinned.items():
            if address <= begin and begin + tensor.nbytes <= address + size:
                return address
        raise AssertionError("a copy that does not block has host memory that is not pinned")

    def cudaHostRegister(self, address, size, _flags):
        with self.lock:
            if self.most_pinned_bytes is not None and size > self.most_pinned_bytes:
                return 2
            if any(at < address + size and address < at + n for at, n in self.pinned.items()):
                self.misuses.append("memory was pinned twice")
            self.pinned[address] = size
            return 0

    def cudaHostUnregister(self, address):
        with self.lock:
            if self.under_way.pop(address, 0):
                self.misuses.append("memory was unpinned during a copy")
                for stream in self.streams:  # The copy would write to memory that is gone.
                    stream.work.clear()
            del self.pinned[address]
            return 0

    def cudaGetErrorString(self, _status):
        return "out of memory"

    def install(self, patch):
        """Replaces torch's CUDA by this machine, through `patch`, a MonkeyPatch."""

        def on_gpu(tensor):
            return tensor.layout == torch.strided and gpu_of(tensor) is not None

        def cpu(tensor):
            if not on_gpu(tensor):
                return tensor
            with self.lazily():
                return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)

        def numpy(tensor, real=torch.Tensor.numpy):
            assert not on_gpu(tensor), "NumPy cannot view a GPU's memory"
            return real(tensor)

        methods = {
            "is_cuda": property(on_gpu),
            "is_cpu": property(lambda each: each.device.type == "cpu" and not on_gpu(each)),
            "get_device": lambda each: gpu_of(each) if on_gpu(each) else -1,
            "cpu": cpu,
            "numpy": numpy,
            "tolist": lambda each, real=torch.Tensor.tolist: real(cpu(each)),
        }
        functions = {
            "Stream": lambda gpu=0: Stream(self, gpu),
            "Event": lambda blocking=False: Event(),
            "cudart": lambda: self,
            "current_stream": self.current_stream,
            "device": lambda gpu: self._with("gpu", gpu),
            "stream": self.using,
            "synchronize": self.synchronize,
        }
        for name, method in methods.items():
            patch.setattr(torch.Tensor, name, method, raising=False)
        for name, function in functions.items():
            patch.setattr(torch.cuda, name, function)
        # torch allows a capturable optimizer only on accelerators.
        adam = sys.modules["torch.optim.adam"]
        patch.setattr(adam, "_get_capturable_supported_devices", lambda **_: ["cpu"])


class Stream:
    def __init__(self, machine, gpu):
        self.machine, self.gpu = machine, gpu
        self.work = collections.deque()
        self.queued = 0
        machine.streams.append(self)

    def enqueue(self, work):
        with self.machine.lock:
            self.work.append(work)
            self.queued += 1

    def run_to(self, count):
        """Runs the first `count` operations that were ever queued, and no more."""
        with self.machine.lock, _disable_current_modes(), torch.inference_mode():
            while self.work and self.queued - len(self.work) < count:
                self.work.popleft()()

    def query(self):
        return not self.work

    def synchronize(self):
        if self.machine.is_wait_made():
            self.run_to(self.queued)

    def wait_stream(self, other):
        if self.machine.is_wait_made():
            self.enqueue(lambda count=other.queued: other.run_to(count))

    def record_event(self, event):
        event.stream, event.count = self, self.queued
        return event


class Event:
    def synchronize(self):
        if self.stream.machine.is_wait_made():
            self.stream.run_to(self.count)


class _Lazy(TorchDispatchMode):
    def __init__(self, machine):
        super().__init__()
        self._machine = machine

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(each.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for each in types):
            return NotImplemented  # A subclass such as DTensor comes back with plain tensors.
        gpus = {gpu_of(each) for each in _leaves((args, kwargs))} - {None}
        if not gpus:
            return operation(*args, **kwargs)
        assert len(gpus) == 1, f"{operation} has tensors on two GPUs"
        with self:
            if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if operation.is_view or operation in _ONLY_METADATA:
            return operation(*args, **kwargs)
        stream, schema = self._machine.current_stream(gpus.pop()), operation._schema
        if operation is aten.copy_.default and None in map(gpu_of, args[:2]):
            return self._transfer(stream, *args, **kwargs)
        if not schema.is_mutable and "Tensor" not in str(schema.returns[0].type):
            stream.run_to(stream.queued)
            return operation(*args, **kwargs)

        # A kernel gets the host's values when it is launched, and counts as no change when it runs.
        kept_args, kept_kwargs = _pytree.tree_map_only(torch.Tensor, _kept, (args, kwargs))
        if schema.is_mutable:
            stream.enqueue(lambda: operation(*kept_args, **kept_kwargs))
            return kwargs.get("out", args[0]) if schema.returns else None
        result = operation(*args, **kwargs)  # This is run only for the shapes.
        for each in _leaves(result):
            _all_bytes(each).fill_(_POISON)
            each.untyped_storage().gpu = stream.gpu
        outputs = [_kept(each) for each in _leaves(result)]

        def run():
            values = _leaves(operation(*kept_args, **kept_kwargs))
            for output, value in zip(outputs, values, strict=True):
                _all_bytes(output).copy_(_all_bytes(value))

        if "empty" not in schema.name:
            stream.enqueue(run)
        return result

    def _transfer(self, stream, target, source, non_blocking=False):
        machine, to_host = self._machine, gpu_of(target) is None
        machine.bytes_to_host += target.nbytes if to_host else 0
        if not non_blocking:
            if not to_host or machine.is_wait_made():
                stream.run_to(stream.queued)
            return target.copy_(source)
        with machine.lock:
            pinned = machine.pinned_range_of(target if to_host else source)
            machine.under_way[pinned] += 1

        def run(target=_alias(target), source=_alias(source)):  # noqa: B008
            target.copy_(source)
            machine.under_way[pinned] -= 1

        stream.enqueue(run)
        return target


def _alias(tensor):
    """Returns a tensor of the same memory that has its own count of changes."""
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    alias = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage(), *place)
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def _kept(tensor):
    return tensor.clone() if gpu_of(tensor) is None else _alias(tensor)
