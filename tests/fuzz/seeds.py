"""Sorts small files by the fuzz target that reads them, in the form that it takes.

Usage: seeds.py CORPUS DIRECTORY...
"""

import hashlib
import io
import struct
import sys
import zipfile
from pathlib import Path

SEPARATOR = b"\n--part--\n"  # It must equal kSeparator in targets.h.
MOST_BYTES = 48 << 10
TEXT = "It's 12,345 o'clock:  naïve\tcafé \n\n<|endoftext|> 权重 <extra_id_0>!".encode()
LAYOUTS = ["tp=2,pp=2,dp=4", "dp=3", " TP = 2 , cp=2,", "pp=2,vpp=1,ep=1", "tp=3"]


def without_checksums(archive):
    """Returns `archive` without CRCs, as PyTorch can write it, so that mutations get past them."""
    for entry in zipfile.ZipFile(io.BytesIO(archive)).infolist():
        if entry.CRC:
            archive = archive.replace(struct.pack("<I", entry.CRC), bytes(4))
    return archive


def seeds_of_zip(data):
    yield "zip", data
    try:
        yield "zip", without_checksums(data)
        archive = zipfile.ZipFile(io.BytesIO(data))
        yield from (("pickle", archive.read(n)) for n in archive.namelist() if n.endswith(".pkl"))
    except Exception:  # Tests damage files on purpose, and zipfile's errors have no common base.
        return


def seeds_of(path, data):
    if path.name == "manifest":
        yield "manifest", data[24:-8]
    elif data.endswith(b"SHKINDEX"):
        (size,) = struct.unpack("<Q", data[-24:-16])
        yield "shard_index", data[-24 - size : -24]
    elif path.suffix == ".safetensors" and len(data) > 8:
        (size,) = struct.unpack("<Q", data[:8])
        yield "safetensors", data
        yield "safetensors", data[8 : 8 + size] + SEPARATOR + data[8 + size :]
    elif data.startswith(b"PK"):
        yield from seeds_of_zip(data)
    elif data.startswith(b"\x80"):
        yield "pickle", data
    elif path.suffix == ".toml" and b"[[tensors]]" in data:
        yield "rules", data
    elif data.startswith(b"\x93NUMPY"):
        yield "npy", data
    elif path.suffix == ".idx" and path.with_suffix(".bin").is_file():
        yield "idx", data + SEPARATOR + path.with_suffix(".bin").read_bytes()
    elif ".fa" in path.name:
        yield "fasta", data
    elif path.name == "tokenizer.json":
        yield "tokenizer", data + SEPARATOR + TEXT


def main(corpus, *directories):
    seeds = [("layout", layout.encode()) for layout in LAYOUTS]
    for path in (path for each in directories for path in Path(each).rglob("*")):
        if path.is_file() and path.stat().st_size <= 4 * MOST_BYTES:
            seeds += seeds_of(path, path.read_bytes())
    for target, seed in seeds:
        if len(seed) <= MOST_BYTES:
            Path(corpus, target).mkdir(parents=True, exist_ok=True)
            Path(corpus, target, hashlib.sha1(seed).hexdigest()).write_bytes(seed)


if __name__ == "__main__":
    main(*sys.argv[1:])
