"""A small file that exceeds a limit of docs/limits.md is refused clearly and cheaply."""

import json
import os
import struct
import zipfile
from pathlib import Path

import pytest

from checkpoints import framed, header_for, small_model, write_hf
from harness import refused, report, shardkeep, ulimit
from pickles import mapping, plain, view, write_torch
from training import train_arguments, write_run

pytestmark = pytest.mark.slow

MIB = 1 << 20
# The limits are seconds of processor time, which a busy machine does not use up, and KiB of
# writable memory.
CAPPED = {"under": ulimit("-t", 10, "-d", 200 * 1024)}


def one_byte(name="w", dimensions=1):
    header = header_for({name: ("U8", [1] * dimensions)})
    Path("w.safetensors").write_bytes(framed(header) + b"\0")
    return "w.safetensors"


def grown(path, size):
    """Extends `path` to `size` bytes with a hole, which takes no room, and returns `path`."""
    os.truncate(path, size)
    return path


def with_config(text):
    (write_hf("model", small_model()) / "config.json").write_text(text)
    return "model"


def nested_config(depth):
    return with_config('{"a":' * depth + "1" + "}" * depth)


def nested_pickle(depth):
    return write_torch("w.pt", mapping(w=view(), deep=b"N" + b"\x85" * depth))


@pytest.mark.parametrize(
    "make",
    [
        lambda: one_byte(dimensions=32),
        lambda: one_byte("w" * 16_000),
        lambda: nested_config(200),
        lambda: nested_pickle(90),
    ],
)
def test_file_at_a_limit_converts(make):
    source = make()
    shardkeep("convert", source, "out")
    shardkeep("diff", source, "out")


def long_header():
    Path("w.safetensors").write_bytes(struct.pack("<Q", 100_000_001) + b'{"')
    return grown("w.safetensors", 100_000_009)


def long_config():
    grown(Path(with_config("{}"), "config.json"), 256 * MIB + 1)
    return "model"


def long_manifest():
    shardkeep("convert", one_byte(), "native")
    grown("native/manifest", 1024 * MIB + 1)
    return "native"


def deflated_pickle():
    return write_torch("w.pt", b"]" * (80 * MIB), compression=zipfile.ZIP_DEFLATED)


def lying_about_its_size():
    path = write_torch("w.pt", mapping(w=view(count=10**9)), compression=zipfile.ZIP_DEFLATED)
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, 4 * 10**9)
    path.write_bytes(data)
    return path


def repeated_key():
    leaves = mapping(**{f"k{n}": b"N" for n in range(900)}, w=view())
    return write_torch("w.pt", b"}" + plain("k" * 16_000) + leaves + b"s")


PAST = {
    "dimensions": (lambda: one_byte(dimensions=33), ["32 dimensions"]),
    "many dimensions": (lambda: one_byte(dimensions=10**6), ["32 dimensions"]),
    "name": (lambda: one_byte("w" * 16_001), ["16001 bytes", "limit is 16000"]),
    "name of nested keys": (repeated_key, ["too long"]),
    "elements": (lambda: write_torch("w.pt", mapping(w=view((2**28, 2**29), (0, 0)))), ["shape"]),
    "header": (long_header, ["header", "limit is 100000000"]),
    "json": (long_config, ["config.json", "256 MiB"]),
    "manifest": (long_manifest, ["manifest", "1.00 GiB"]),
    "nested json": (lambda: nested_config(201), ["config.json", "200 deep"]),
    "nested pickle": (lambda: nested_pickle(10**6), ["deep"]),
    "deflated pickle": (deflated_pickle, ["data.pkl", "past the limit"]),
    "deflated tensor": (lying_about_its_size, ["data/0"]),
}


@pytest.mark.parametrize("kind", PAST)
def test_file_past_a_limit_is_refused(kind):
    make, saying = PAST[kind]
    source = make()
    assert len(refused("convert", source, "out", saying=[source, *saying], **CAPPED)) < 400
    assert not Path("out").exists()


def test_layout_of_too_many_ranks_is_refused():
    refused("reshard", one_byte(), "out", "--layout", "dp=1048577", saying=["1,048,576"], **CAPPED)


def test_long_header_of_token_ids_is_refused():
    write_run()
    Path("tokens.npy").write_bytes(b"\x93NUMPY\2\0" + struct.pack("<I", 2**31))
    grown("tokens.npy", 2**32)
    refused(*train_arguments(), saying=["tokens.npy", "header", "64 KiB"], **CAPPED)


@pytest.mark.large
def test_a_quarter_of_a_million_tensors_are_no_problem():
    count = 250_000
    header = header_for({f"experts.{n}.weight": ("U8", [1]) for n in range(count)})
    Path("w.safetensors").write_bytes(framed(json.dumps(header).encode()) + bytes(count))
    shardkeep("convert", "w.safetensors", "out.safetensors")
    assert report("diff", "w.safetensors", "out.safetensors")["tensors_compared"] == count
