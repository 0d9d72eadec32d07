"""Provides objects that hold any state, and compares nested states by types, order and bits."""

import struct

import numpy as np
import torch
from torch.distributed.tensor import DTensor


class Keeper:
    def __init__(self, **fields):
        self.fields = fields

    def state_dict(self):
        return dict(self.fields)

    def load_state_dict(self, state):
        self.fields = state


class Extra(torch.nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra = extra


def bits(array):
    if isinstance(array, np.ndarray):
        return array.astype(array.dtype.newbyteorder("=")).tobytes()
    plain = array.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    if not plain.numel():
        return b""
    stored = torch.empty(0, dtype=torch.uint8).set_(plain.untyped_storage().cpu())
    return stored[: plain.nbytes].numpy().tobytes()


def exact(value):
    """Returns a picklable value that is equal only for equal states.

    If `value` has DTensors, all ranks must call this together.
    """
    if isinstance(value, DTensor):
        value = value.full_tensor()
    if isinstance(value, np.ndarray):
        return "numpy", value.dtype.newbyteorder("=").name, value.shape, bits(value)
    if isinstance(value, torch.Tensor):
        return "torch", str(value.dtype), tuple(value.shape), bits(value)
    if isinstance(value, dict):
        return "dict", [(exact(key), exact(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value).__name__, [exact(item) for item in value]
    if isinstance(value, float):
        return "float", struct.pack("d", value)
    return type(value).__name__, value


def flip_payload_bit(directory, payload):
    (shard,) = (path for path in directory.glob("shard-*") if payload in path.read_bytes())
    data = bytearray(shard.read_bytes())
    data[data.index(payload) + len(payload) // 2] ^= 1
    shard.write_bytes(data)
