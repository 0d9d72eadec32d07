"""Tests sizes past 32 bits, bounded memory, more shards than open files, and thousands of ranks."""

import filecmp
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from checkpoints import (
    flip_bit,
    framed,
    header_for,
    normal,
    read_header,
    read_tensors,
    shards_of,
    tensor,
    to_bf16,
    write_safetensors,
)
from harness import need_module, need_tool, report, run, shardkeep, ulimit, unavailable

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("_remove_files_afterwards")]

MIB = 2**20
GIB = 2**30


def need_space(size_bytes):
    if shutil.disk_usage(".").free < size_bytes:
        unavailable(f"the temporary directory has less than {size_bytes // GIB} GiB free")


def run_within(limit_mib, *args):
    # A child of this process would start with this process's peak memory, which torch makes large.
    meter = [need_tool("time"), "--format=%M", "--output=peak_kib"]
    shardkeep(*args, "--max-memory", f"{limit_mib}MiB", under=meter)
    peak_mib = int(Path("peak_kib").read_text()) / 1024
    print(f"peak resident memory of {' '.join(map(str, args))}: {peak_mib:.0f} MiB")
    assert peak_mib < limit_mib


def nonzero_bytes(path, name):
    """Returns the nonzero bytes, by offset, of a safetensors tensor that is nearly all zeros."""
    header, start = read_header(path)
    begin, end = header[name]["data_offsets"]
    found = {}
    for at in range(begin, end, 16 * MIB):
        chunk = np.fromfile(path, "u1", min(16 * MIB, end - at), offset=start + at)
        if chunk.max():
            found |= {at - begin + int(i): int(chunk[i]) for i in np.flatnonzero(chunk)}
    return found


@pytest.mark.large
def test_tensor_of_more_than_2_to_the_32_elements_converts_in_256_mib():
    h5py = need_module("h5py")
    need_space(10 * GIB)
    size = 2**32 + 8
    places = [0, *range(2**31 - 2, 2**31 + 2), *range(2**32 - 2, 2**32 + 2), size - 1]
    marks = {place: value for value, place in enumerate(places, 1)}
    tail = dict(enumerate(range(101, 117)))
    header = framed(header_for({"huge": ("U8", [size]), "tail": ("U8", [len(tail)])}))
    with open("in.safetensors", "wb", buffering=0) as file:
        file.write(header)
        for place, value in marks.items():
            os.pwrite(file.fileno(), bytes([value]), len(header) + place)
        os.pwrite(file.fileno(), bytes(tail.values()), len(header) + size)

    run_within(256, "convert", "in.safetensors", "native")
    (shard,) = shards_of("native")
    assert shard.stat().st_size > 4 * GIB
    shardkeep("verify", "native")
    shardkeep("view", "native", "view.h5")
    for path in [shard, "view.h5"]:
        with h5py.File(path, "r") as file:
            assert {place: file["huge"][place] for place in marks} == marks
            assert dict(enumerate(file["tail"][:])) == tail

    run_within(256, "convert", "native", "out.safetensors")
    assert nonzero_bytes("out.safetensors", "huge") == marks
    assert nonzero_bytes("out.safetensors", "tail") == tail

    out_header, start = read_header("out.safetensors")
    flip_bit("out.safetensors", start + out_header["huge"]["data_offsets"][0] + 2**32 + 4)
    (difference,) = report("diff", "native", "out.safetensors", status=1)["differences"]
    assert (difference["name"], difference["count"]) == ("huge", 1)


@pytest.mark.large
def test_cast_of_2_gib_in_256_mib_equals_one_with_ample_memory():
    need_space(5 * GIB)
    block = normal(1024, 4096).array()
    blocks = {"big": 32} | {f"layer.{i}": 8 for i in range(12)}
    types = {name: ("F32", [count * 1024, 4096]) for name, count in blocks.items()}

    def numbered_block(name, index):
        return tensor(block + np.float32(list(blocks).index(name) + index / 32))

    with open("in.safetensors", "wb") as file:
        file.write(framed(header_for(types)))
        for name, count in blocks.items():
            for index in range(count):
                file.write(numbered_block(name, index).data)

    cast = ["in.safetensors", "--dtype", "bf16"]
    run_within(256, "convert", *cast, "tight.safetensors")
    shardkeep("convert", *cast, "ample.safetensors", "--max-memory", "8G")
    assert filecmp.cmp("tight.safetensors", "ample.safetensors", shallow=False)
    Path("ample.safetensors").unlink()
    run_within(256, "reshard", *cast, "cut", "--layout", "dp=7", "--threads", 32)
    shardkeep("diff", "cut", "tight.safetensors")

    header, start = read_header("tight.safetensors")
    for name, count in blocks.items():
        expected = to_bf16(numbered_block(name, count - 1)).data
        offset = start + header[name]["data_offsets"][1] - len(expected)
        stored = np.fromfile("tight.safetensors", "u1", len(expected), offset=offset)
        assert np.array_equal(stored, np.frombuffer(expected, "u1")), name


def test_rows_become_columns_in_64_mib():
    rules = '[[tensors]]\nnames = ["w"]\ntp = { dim = 1 }\n'
    Path("rules.toml").write_text(rules)
    write_safetensors("in.safetensors", {"w": tensor(np.arange(2**25).reshape(4096, -1), "I32")})
    run_within(64, "reshard", "in.safetensors", "rows", "--layout", "dp=5")
    run_within(64, "reshard", "rows", "columns", "--layout", "tp=64", "--rules", "rules.toml")
    run_within(64, "convert", "columns", "out.safetensors")
    assert read_tensors("out.safetensors") == read_tensors("in.safetensors")


def test_more_than_a_thousand_shards_need_only_256_open_files():
    tensors = {"a": normal(1100, 3), "b": normal(2200, seed=1)}
    write_safetensors("in.safetensors", tensors)
    limited = {"under": ulimit("-n", 256)}
    shardkeep("reshard", "in.safetensors", "many", "--layout", "dp=1100", **limited)
    assert len(shards_of("many")) == 1100
    shardkeep("verify", "many", **limited)
    shardkeep("reshard", "many", "others", "--layout", "dp=550", **limited)
    shardkeep("diff", "many", "others", **limited)
    shardkeep("view", "many", "view.h5", **limited)
    shardkeep("convert", "many", "out.safetensors", "--threads", 64, **limited)
    assert read_tensors("out.safetensors") == tensors
    shardkeep("reshard", "many", "many", "--layout", "dp=2", "--overwrite", **limited)
    assert len(shards_of("many")) == 2
    assert read_tensors("many") == tensors


def test_four_times_the_ranks_take_about_four_times_the_instructions_to_plan():
    callgrind = [need_tool("valgrind"), "--tool=callgrind", "--toggle-collect=shardkeep::PlanJob*"]
    few, many = (
        int(re.search(r"Collected : (\d+)", run("plan_once", ranks, under=callgrind).stderr)[1])
        for ranks in [1024, 4096]
    )
    assert few < many < 5 * few
    assert many < 10**10  # So many instructions take a few seconds on any processor.
