"""HDF5's own tools read the shards, and whole tensors through a view."""

import random
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from checkpoints import (
    Tensor,
    every_dtype,
    files_under,
    normal,
    read_tensors,
    shards_of,
    small_model,
    tensor,
    to_bf16,
    write_safetensors,
)
from harness import CASES, FORMAT_V1, fixture, need_module, need_tool, refused, shardkeep


@pytest.fixture
def h5py():
    return need_module("h5py")


def dataset_name(name):
    escaped = re.sub(r"[/%@\x00-\x1f\x7f]", lambda match: f"%{ord(match[0]):02X}", name)
    return {"": "%", ".": "%2E"}.get(name, escaped)


def assert_same_values(read, expected, name):
    read = np.asarray(read)
    assert (read.dtype, read.shape) == (expected.dtype, expected.shape), name
    # When HDF5 widens BF16, it does not keep the payload of a NaN.
    if read.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(read, expected, err_msg=name)


def assert_view_shows(h5py, view, tensors):
    with h5py.File(view, "r") as file:
        assert set(file) == set(map(dataset_name, tensors))
        for name, each in tensors.items():
            read, expected = file[dataset_name(name)][()], each.array()
            if each.dtype.startswith(("F4", "F6_")):
                read = read.ravel()
            elif each.dtype.startswith("F8"):
                expected = expected.reshape(each.shape)
            assert_same_values(read, expected, name)


@pytest.mark.parametrize(
    ("case", "layout"), [("hf_gpt2", "tp=2,pp=2,dp=2"), ("safetensors_dtypes", "dp=3")]
)
def test_h5py_finds_every_piece_by_its_attributes(h5py, case, layout):
    tensors = read_tensors(fixture(case))
    shardkeep("reshard", fixture(case), "cut", "--layout", layout)
    before = files_under("cut")
    seen = {name: np.zeros(each.shape, int) for name, each in tensors.items()}
    for shard in shards_of("cut"):
        with h5py.File(shard, "r") as file:
            for key, dataset in file.items():
                name, offset = dataset.attrs["name"], dataset.attrs["offset"]
                name = name.decode() if isinstance(name, bytes) else name
                plain = dataset_name(name)
                assert key in (plain, f"{plain}@{','.join(map(str, offset))}")
                assert tuple(dataset.attrs["global_shape"]) == tensors[name].shape
                assert dataset.attrs["dtype"] in (tensors[name].dtype, tensors[name].dtype.encode())
                box = tuple(slice(a, a + n) for a, n in zip(offset, dataset.shape, strict=True))
                assert_same_values(dataset[()], tensors[name].array()[box], name)
                seen[name][box] += 1
    assert all((count == 1).all() for count in seen.values())
    assert files_under("cut") == before


def test_h5dump_prints_the_values_of_a_piece_and_of_a_view():
    values = np.arange(12).reshape(4, 3) + 0.5
    tensors = {"f32": tensor(values), "bf16": to_bf16(tensor(values))}
    shardkeep("reshard", write_safetensors("in.safetensors", tensors), "cut", "--layout", "dp=2")
    shardkeep("view", "cut", "view.h5")
    for name in tensors:
        for path, row in [(shards_of("cut")[1], 0), ("view.h5", 2)]:
            command = [need_tool("h5dump"), "--dataset", name, path]
            dump = subprocess.check_output(command, text=True)
            rows = rf"\({row},0\): 6.5, 7.5, 8.5,\s+\({row + 1},0\): 9.5, 10.5, 11.5"
            assert re.search(rows, dump), dump


def test_h5dump_reads_shards_of_every_dtype_to_the_end():
    source = write_safetensors("in.safetensors", every_dtype())
    shardkeep("reshard", source, "cut", "--layout", "dp=2")
    for shard in shards_of("cut"):
        dump = subprocess.run([need_tool("h5dump"), shard], capture_output=True, text=True)
        assert (dump.returncode, dump.stderr) == (0, "")
        for name in every_dtype():
            assert not name.endswith("matrix") or f'DATASET "{name}"' in dump.stdout


@pytest.mark.parametrize("case", CASES)
def test_view_gives_the_whole_tensors_of_a_fixture(h5py, case):
    layout = "tp=2,pp=2,dp=2" if case in ("hf_gpt2", "hf_llama_gqa") else "dp=3"
    shardkeep("reshard", fixture(case), "cut", "--layout", layout)
    shardkeep("view", "cut", "view.h5")
    assert_view_shows(h5py, "view.h5", read_tensors(fixture(case)))


def test_view_gives_every_dtype_and_any_name(h5py):
    names = ["", ".", "..", "a/b", "a%2Fb", "w@0,0", "%b", "tab\there", "größe"]
    tensors = every_dtype() | {name: normal(5, 2, seed=i) for i, name in enumerate(names)}
    tensors["BF16.all"] = Tensor("BF16", (256, 256), np.arange(2**16, dtype="u2").tobytes())
    shardkeep("reshard", write_safetensors("in.safetensors", tensors), "cut", "--layout", "dp=3")
    shardkeep("view", "cut", "view.h5")
    assert_view_shows(h5py, "view.h5", tensors)


@pytest.mark.parametrize("count", [45, 46, 1150])
def test_tools_walk_the_shards_and_the_view_of_a_random_state(h5py, count):
    """The counts are those around which the B-tree of names gains a level."""
    rng = random.Random(count)
    tensors = {}
    for i in range(count):
        name = f"{i}." + "".join(rng.choices("wé/%@ ", k=rng.choice([0, 5, 20, 300])))
        shape = [rng.randint(2, 5), *(rng.randint(1, 2) for _ in range(rng.randrange(4)))]
        values = np.arange(np.prod(shape)).reshape(shape) + i % 50
        tensors[name] = tensor(values, rng.choice(["I8", "U16", "I64", "F16", "F32", "F64"]))
    shardkeep("reshard", write_safetensors("in.safetensors", tensors), "cut", "--layout", "dp=2")
    shardkeep("view", "cut", "view.h5")
    assert_view_shows(h5py, "view.h5", tensors)
    for path in [*shards_of("cut"), "view.h5"]:
        dump = subprocess.run([need_tool("h5dump"), "-H", path], capture_output=True)
        assert (dump.returncode, dump.stderr) == (0, b"")
        assert dump.stdout.count(b'ATTRIBUTE "global_shape"') == count


def test_view_joins_regions_and_follows_aliases(h5py):
    shardkeep("view", FORMAT_V1, "view.h5")
    assert_view_shows(h5py, "view.h5", read_tensors(FORMAT_V1))


def test_view_reads_nan_where_a_shard_is_gone(h5py):
    values = np.arange(12.0).reshape(6, 2)
    tensors = {dtype: tensor(values, dtype) for dtype in ["F16", "F32", "F64"]}
    tensors["BF16"] = to_bf16(tensors["F32"])
    shardkeep("reshard", write_safetensors("in.safetensors", tensors), "cut", "--layout", "dp=3")
    assert "unchecked" in shardkeep("view", "cut", "view.h5").stdout
    shards_of("cut")[1].unlink()
    values[2:4] = np.nan
    with h5py.File("view.h5", "r") as file:
        for name in tensors:
            np.testing.assert_array_equal(file[name][()], values, err_msg=name)


def test_view_finds_its_shards_from_any_working_directory(h5py, source, monkeypatch):
    Path("views").mkdir()
    shardkeep("reshard", source, "100%b cut", "--layout", "dp=3")
    shardkeep("view", "100%b cut", "views/view.h5")
    monkeypatch.chdir("views")
    assert_view_shows(h5py, "view.h5", small_model())


def test_view_moves_with_the_directory_that_holds_its_checkpoint(h5py, source):
    shardkeep("reshard", source, "before/100%b cut", "--layout", "dp=3")
    shardkeep("view", "before/100%b cut", "before/view.h5")
    Path("before").rename("after")
    assert_view_shows(h5py, "after/view.h5", small_model())


def test_view_replaces_only_a_view_and_only_when_asked(h5py, native):
    shardkeep("view", native, "view.h5")
    refused("view", native, "view.h5", saying=["view.h5", "--overwrite"])
    shardkeep("view", native, "view.h5", "--overwrite")
    for precious in ["source.safetensors", shards_of(native)[0]]:
        refused("view", native, precious, "--overwrite", saying=[precious])
    shardkeep("diff", native, "source.safetensors")
    assert_view_shows(h5py, "view.h5", small_model())


def test_view_needs_a_native_checkpoint(source):
    refused("view", source, "view.h5", saying=[source, "convert"])
    assert not Path("view.h5").exists()
