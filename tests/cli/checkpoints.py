"""Makes and reads checkpoints without the program under test."""

import hashlib
import json
import math
import random
import shutil
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

import reference_reader
from harness import fixture_file, report
from reference_reader import DTYPE_BITS, Box

NUMPY_DTYPES = {
    "BOOL": "?", "U8": "u1", "I8": "i1", "U16": "u2", "I16": "i2", "U32": "u4", "I32": "i4",
    "U64": "u8", "I64": "i8", "F16": "f2", "F32": "f4", "F64": "f8", "C64": "c8",
}  # fmt: skip
INDEX = "model.safetensors.index.json"


class Tensor(NamedTuple):
    dtype: str
    shape: tuple
    data: bytes

    def __repr__(self):
        return f"{self.dtype}{list(self.shape)} {hashlib.sha256(self.data).hexdigest()[:12]}"

    def array(self):
        """Returns the tensor as an array.

        BF16 is widened to float32, and other dtypes that NumPy lacks are flat bytes.
        """
        if self.dtype == "BF16":
            bits = np.frombuffer(self.data, "u2").astype("u4") << 16
            return bits.view("f4").reshape(self.shape)
        if self.dtype in NUMPY_DTYPES:
            return np.frombuffer(self.data, NUMPY_DTYPES[self.dtype]).reshape(self.shape)
        return np.frombuffer(self.data, "u1")


def tensor(values, dtype="F32"):
    array = np.asarray(values, NUMPY_DTYPES[dtype])
    return Tensor(dtype, array.shape, array.tobytes())


def normal(*shape, seed=0):
    return tensor(np.random.default_rng(seed).standard_normal(shape))


def random_bits(dtype, *shape, seed=0):
    data = random.Random(seed).randbytes(math.prod(shape) * DTYPE_BITS[dtype] // 8)
    return Tensor(dtype, shape, bytes(byte & 1 for byte in data) if dtype == "BOOL" else data)


def small_model(seed=0):
    return {
        "embed.weight": normal(12, 8, seed=3 * seed),
        "head.bias": normal(12, seed=3 * seed + 1),
        "head.weight": normal(12, 8, seed=3 * seed + 2),
    }


def every_dtype():
    tensors = {}
    for seed, (dtype, bits) in enumerate(DTYPE_BITS.items()):
        tensors[f"{dtype}.matrix"] = random_bits(dtype, 7, 12, seed=seed)
        tensors[f"{dtype}.empty"] = random_bits(dtype, 3, 0, 4)
        if bits >= 8:
            tensors[f"{dtype}.scalar"] = random_bits(dtype, seed=seed)
    return tensors


def to_bf16(weights):
    """Rounds finite F32 `weights` to BF16, with ties going to even."""
    bits = np.frombuffer(weights.data, "u4")
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return Tensor("BF16", weights.shape, rounded.astype("u2").tobytes())


def framed(header):
    """Returns the start of a safetensors file for `header`, which is a dict or bytes."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text


def header_for(types):
    """Returns a safetensors header for `types`, which maps each name to (dtype, shape)."""
    header, offset = {}, 0
    for name, (dtype, shape) in types.items():
        end = offset + math.prod(shape) * DTYPE_BITS[dtype] // 8
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    return header


def write_safetensors(path, tensors):
    header = header_for({name: each[:2] for name, each in tensors.items()})
    Path(path).write_bytes(framed(header) + b"".join(each.data for each in tensors.values()))
    return Path(path)


def write_hf(path, tensors, **config):
    path = Path(path)
    path.mkdir()
    write_safetensors(path / "model.safetensors", tensors)
    (path / "config.json").write_text(json.dumps({"model_type": "toy"} | config))
    return path


def read_header(path):
    """Returns the tensors' entries of a safetensors file, and where its data starts."""
    with open(path, "rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return header, 8 + length


def read_safetensors(path):
    header, start = read_header(path)
    data = Path(path).read_bytes()[start:]
    return {
        name: Tensor(entry["dtype"], tuple(entry["shape"]), data[slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }


def read_tensors(path):
    """Returns all tensors of a native, safetensors or Hugging Face checkpoint."""
    path = Path(path)
    if path.is_file():
        return read_safetensors(path)
    if (path / "manifest").exists():
        stored = reference_reader.read(path).tensors
        return {name: Tensor(each.dtype, each.shape, each.data) for name, each in stored.items()}
    if not (path / INDEX).exists():
        return read_safetensors(path / "model.safetensors")
    weight_map = json.loads((path / INDEX).read_text())["weight_map"]
    files = {file: read_safetensors(path / file) for file in set(weight_map.values())}
    return {name: files[file][name] for name, file in weight_map.items()}


def _by_name(listing):
    hashes = {each["name"]: (each["dtype"], each["shape"], each["sha256"]) for each in listing}
    assert len(hashes) == len(listing)
    return hashes


def expected_hashes(case, kind="tensors"):
    return _by_name(json.loads(fixture_file(case, "expected.json").read_text())[kind])


def inspected_hashes(path, **options):
    return _by_name(report("inspect", path, "--sha256", **options)["tensors"])


def hashes_of(tensors):
    return {
        name: (each.dtype, list(each.shape), hashlib.sha256(each.data).hexdigest())
        for name, each in tensors.items()
    }


def stored_pieces(path):
    """Returns the boxes of each tensor of a native checkpoint, each with its shard's number."""
    return {
        each["name"]: {
            Box(tuple(piece["offset"]), tuple(piece["shape"])): shard_number(piece["file"])
            for piece in each["stored"]
        }
        for each in report("inspect", path, "--pieces")["tensors"]
    }


def shard_number(name):
    return int(Path(name).stem.rpartition("-")[2])


def shards_of(path):
    return sorted(Path(path).glob("shard-*.h5"))


def names_in(path):
    return sorted(entry.name for entry in Path(path).iterdir())


def files_under(path):
    path = Path(path)
    return {str(f.relative_to(path)): f.read_bytes() for f in path.rglob("*") if f.is_file()}


def writable_copy(source, path):
    """Copies a file or a tree without its permissions, since the fixtures may be read-only."""
    if Path(source).is_file():
        return Path(shutil.copyfile(source, path))
    Path(path).mkdir()
    for entry in Path(source).iterdir():
        writable_copy(entry, Path(path, entry.name))
    return Path(path)


def flip_bit(path, offset, bit=0):
    with open(path, "r+b") as file:
        file.seek(offset)
        (byte,) = file.read(1)
        file.seek(offset)
        file.write(bytes([byte ^ 1 << bit]))
