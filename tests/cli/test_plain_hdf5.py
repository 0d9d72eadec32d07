"""Shardkeep reads the plain HDF5 that h5py writes, and h5py reads what Shardkeep writes."""

import itertools
import os
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest

from checkpoints import (
    NUMPY_DTYPES,
    Tensor,
    every_dtype,
    flip_bit,
    framed,
    hashes_of,
    inspected_hashes,
    names_in,
    normal,
    read_tensors,
    shards_of,
    tensor,
    to_bf16,
    write_hf,
    write_safetensors,
)
from harness import (
    CASES,
    FORMAT_V1,
    fixture,
    need_module,
    need_tool,
    refused,
    report,
    shardkeep,
)
from tracing import traced

DTYPES = {code: name for name, code in NUMPY_DTYPES.items()}
LAYOUTS = {
    "contiguous": {},
    "chunked": {"chunks": (3, 4, 2)},
    "gzip": {"chunks": (2, 9, 3), "compression": "gzip"},
    "lzf": {"chunks": (4, 4, 4), "compression": "lzf", "shuffle": True},
    "checked": {"chunks": (5, 1, 3), "fletcher32": True},
    "all": {"chunks": (3, 5, 3), "compression": "gzip", "shuffle": True, "fletcher32": True},
    "growing": {"chunks": (2, 2, 8), "maxshape": (7, None, 8), "compression": "gzip"},
    "unbounded": {"chunks": (4, 2, 2), "maxshape": (None, None, None)},
    "one_chunk": {"chunks": (7, 9, 5), "compression": "gzip"},
}


@pytest.fixture(scope="module")
def h5py():
    return need_module("h5py")


def as_tensor(array):
    array = np.asarray(array)
    return tensor(array, DTYPES["?" if array.dtype == bool else array.dtype.str[1:]])


def values(code, *shape):
    """Returns an array of dtype `code` with so few different values that it compresses."""
    numbers = np.random.default_rng(len(shape)).integers(0, 5, shape) * 3
    return (numbers + 1j * (numbers + 1) if "c" in code else numbers).astype(code)


def assert_reads_as(path, arrays):
    assert inspected_hashes(path) == hashes_of({k: as_tensor(v) for k, v in arrays.items()})


def aliases_in(path):
    return {t["name"]: t["alias_of"] for t in report("inspect", path)["tensors"] if "alias_of" in t}


def create_compact(h5py, group, name, array):
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_layout(h5py.h5d.COMPACT)
    group.create_dataset(name, data=array, dcpl=properties)


@pytest.mark.parametrize("user_block", [None, 2048])
@pytest.mark.parametrize("version", ["earliest", "v110"])
def test_every_type_is_read_from_every_layout(h5py, version, user_block):
    arrays = {}
    with h5py.File("in.h5", "w", libver=(version, "v110"), userblock_size=user_block) as file:
        for code, order in itertools.product(DTYPES, "<>"):
            array = values(order + code, 7, 9, 5)
            group = file.create_group(f"{DTYPES[code]}/{order}")
            for name, options in LAYOUTS.items():
                group.create_dataset(name, data=array, **options)
            create_compact(h5py, group, "compact", array)
            group.create_dataset("scalar", data=array[1, 2, 3], dtype=array.dtype)
            group.create_dataset("empty", (3, 0), array.dtype)
            group.create_dataset("no_rows", (0, 2), array.dtype, maxshape=(None, 2))
            arrays |= {f"{DTYPES[code]}.{order}.{name}": group[name][()] for name in group}
    assert_reads_as("in.h5", arrays)
    result = shardkeep("reshard", "in.h5", "cut", "--layout", "dp=3")
    assert "left out" not in result.stderr
    assert read_tensors("cut") == {name: as_tensor(array) for name, array in arrays.items()}
    assert report("inspect", "in.h5")["format"] == "hdf5"
    assert report("verify", "in.h5")["ok"]


@pytest.mark.parametrize("version", ["earliest", "v110"])
def test_what_was_never_written_reads_as_the_fill_value_with_a_note(h5py, version):
    with h5py.File("in.h5", "w", libver=(version, "v110"), userblock_size=512) as file:
        file.create_dataset("unallocated", (4, 5), "f4")
        file.create_dataset("filled", (4, 5), ">i4", fillvalue=-7)
        file.create_dataset("no_chunks", (4, 5), "f2", chunks=(2, 2), fillvalue=1.5)
        file.create_dataset("some", (9, 9), ">f8", chunks=(2, 2), fillvalue=3)[3:6, 4] = 8
        sparse = file.create_dataset("sparse", (300, 400), "u2", chunks=(1, 2), compression="gzip")
        sparse[299, 7] = sparse[5, 399] = 9
        arrays = {name: file[name][()] for name in file}
    assert_reads_as("in.h5", arrays)
    assert "fill value" in shardkeep("inspect", "in.h5").stderr


def test_links_become_aliases_and_cycles_end(h5py):
    with h5py.File("in.h5", "w") as file:
        file["model/embed"] = weights = values("f4", 3, 4)
        file["model/head"] = file["model/embed"]
        file["a_soft"] = h5py.SoftLink("/model/embed")
        file["shortcut"] = h5py.SoftLink("model")
        file["model/up"] = file["/"]
        file["model/itself"] = h5py.SoftLink("/model")
        file["dangling"] = h5py.SoftLink("/nowhere")
        file["loop"] = h5py.SoftLink("/loop")
    aliases = ["model.head", "a_soft", "shortcut.embed", "shortcut.head"]
    assert_reads_as("in.h5", dict.fromkeys(["model.embed", *aliases], weights))
    assert aliases_in("in.h5") == dict.fromkeys(aliases, "model.embed")
    assert "'dangling', 'loop'" in shardkeep("inspect", "in.h5").stderr


def test_names_that_double_at_every_level_are_refused(h5py):
    with h5py.File("in.h5", "w") as file:
        group = file
        for _ in range(3):
            below = group.create_group("first")
            for i in range(400):
                group[str(i)] = below
            group = below
    refused("inspect", "in.h5", saying=["in.h5", "too many ways"])


def test_paths_that_dots_would_merge_keep_their_slashes(h5py):
    arrays = {"a.b": values("i4", 2), "a/b": values("i4", 3)}
    with h5py.File("in.h5", "w") as file:
        file.update(arrays)
        file["a"].attrs["b"] = 1
    assert_reads_as("in.h5", arrays)
    assert report("inspect", "in.h5")["objects"] == {"a@b": 1}


def test_strings_and_attributes_become_objects(h5py):
    with h5py.File("in.h5", "w") as file:
        file.attrs.update(step=1000, rate=np.float16(0.5), done=True, none=h5py.Empty("f4"))
        file.attrs["layer_names"] = np.array([b"dense", b"d"])
        file["dense/kernel:0"] = values("f4", 2, 2)
        file["dense"].attrs["sizes"] = np.array([[1, 2], [3, 4]], ">u2")
        file["dense/kernel:0"].attrs["unit"] = "µm"
        file["config"] = '{"layers": 2}'
        file.create_dataset("words", data=["a", "", "ü"], compression="gzip")
        file["blob"] = np.void(b"\0\xff\0")
    assert report("inspect", "in.h5")["objects"] == {
        "step": 1000,
        "rate": 0.5,
        "done": True,
        "none": None,
        "layer_names": ["dense", "d"],
        "dense.sizes": [[1, 2], [3, 4]],
        "dense.kernel:0.unit": "µm",
        "config": '{"layers": 2}',
        "words": ["a", "", "ü"],
        "blob": {"bytes": 3},
    }
    shardkeep("convert", "in.h5", "out.h5")
    shardkeep("diff", "in.h5", "out.h5")


def test_bfloat16_as_keras_stores_it(h5py):
    weights = to_bf16(normal(3, 4))
    with h5py.File("in.h5", "w") as file:
        file["vars/0"] = np.frombuffer(weights.data, "V2").reshape(3, 4)
        file["vars/0"].attrs["dtype"] = "bfloat16"
    assert inspected_hashes("in.h5") == hashes_of({"vars.0": weights})


def test_types_without_a_dtype_are_left_out_with_a_note(h5py):
    with h5py.File("in.h5", "w") as file:
        file["kept"] = kept = values("f4", 3)
        file["wide"] = np.ones(2, "c16")
        file["record"] = np.zeros(2, [("x", "f4"), ("y", "f4")])
        file["long"] = np.ones(2, np.longdouble)
        file["reference"] = file["kept"].ref
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("i4"))
        file["named_type"] = np.dtype("f4")
    assert_reads_as("in.h5", {"kept": kept})
    notes = shardkeep("inspect", "in.h5").stderr
    assert all(f"'{name}'" in notes for name in ["wide", "record", "long", "reference", "ragged"])


def test_missing_filter_is_named_and_can_be_excluded(h5py):
    with h5py.File("in.h5", "w") as file:
        file["kept"] = values("f4", 3)
        options = {"chunks": (4,), "compression": 32015, "allow_unknown_filter": True}
        file.create_dataset("zstd", (4,), "u1", **options).id.write_direct_chunk((0,), b"abcd")
        file.create_dataset("scaled", data=values("i4", 9), scaleoffset=0)
    refused("convert", "in.h5", "out", "--exclude", "scaled", saying=["in.h5", "zstd", "32015"])
    refused("convert", "in.h5", "out", "--exclude", "zstd", saying=["'scaleoffset'"])
    shardkeep("convert", "in.h5", "out", "--include", "kept")


@pytest.mark.slow
def test_no_other_file_is_opened_and_no_plugin_sought(h5py, monkeypatch):
    with h5py.File("elsewhere.h5", "w") as file:
        file["group/data"] = values("u1", 8)
    with h5py.File("in.h5", "w") as file:
        file["kept"] = values("u1", 3)
        file["link"] = h5py.ExternalLink("elsewhere.h5", "/group")
        file["through"] = h5py.SoftLink("/link/data")
        file.create_dataset("stored", (8,), "u1", external=[("elsewhere.h5", 0, 8)])
        layout = h5py.VirtualLayout((8,), "u1")
        layout[:] = h5py.VirtualSource("elsewhere.h5", "group/data", (8,))
        file.create_virtual_dataset("virtual", layout)
        options = {"chunks": (1,), "compression": 32015, "allow_unknown_filter": True}
        file.create_dataset("text", (1,), "S4", **options).id.write_direct_chunk((0,), b"abcd")
    monkeypatch.setenv("HDF5_PLUGIN_PATH", "elsewhere")
    under = [need_tool("strace"), "-f", "--trace=%file", "-o", "calls"]
    traced("--version", calls=["open"])  # This skips the test where strace may not trace.
    result = shardkeep("convert", "in.h5", "out.safetensors", "--include", "kept", under=under)
    calls = Path("calls").read_text()
    assert "in.h5" in calls
    assert "elsewhere" not in calls
    assert list(read_tensors("out.safetensors")) == ["kept"]
    assert all(f"'{n}'" in result.stderr for n in ["link", "through", "stored", "virtual", "text"])


def test_file_from_a_newer_library_is_not_called_damaged(h5py):
    with h5py.File("in.h5", "w", libver="latest") as file:
        file["mask"] = values("?", 4)
    result = shardkeep("verify", "in.h5", status=None)
    assert result.returncode == 0 or "needs a newer libhdf5" in result.stderr


def test_endless_fill_is_listed_but_not_read(h5py):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("vast", (2**40, 3), "f4", chunks=(2, 2))[0] = 1
    assert report("inspect", "in.h5")["tensors"][0]["shape"] == [2**40, 3]
    refused("inspect", "in.h5", "--sha256", saying=["in.h5", "'vast'", "never written"])


def test_shard_and_view_say_what_to_give_instead(native):
    refused("inspect", shards_of(native)[0], saying=["shard", "directory"])
    shardkeep("view", native, "view.h5")
    refused("inspect", "view.h5", saying=["view.h5", "is a view", "'native'"])


@pytest.mark.parametrize("kept", [0.01, 0.5, 0.999])
def test_cut_off_file_is_called_that(h5py, kept):
    with h5py.File("in.h5", "w") as file:
        file["w"] = values("f4", 100, 100)
    os.truncate("in.h5", int(kept * Path("in.h5").stat().st_size))
    refused("inspect", "in.h5", saying=["in.h5", "cut off"])
    assert not report("verify", "in.h5", status=1)["ok"]


@pytest.mark.parametrize("options", [{"fletcher32": True}, {"compression": "gzip"}], ids=str)
def test_damaged_chunk_is_found_and_placed(h5py, options):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("good", data=normal(8, 8).array(), chunks=(4, 4), **options)
        bad = file.create_dataset("layer/bad", data=normal(8, 8).array(), chunks=(4, 4), **options)
        chunk = bad.id.get_chunk_info_by_coord((4, 0))
    assert report("verify", "in.h5")["ok"]
    flip_bit("in.h5", chunk.byte_offset + chunk.size // 2)
    (damage,) = report("verify", "in.h5", status=1)["damage"]
    assert "layer.bad" in damage.values()
    refused("convert", "in.h5", "out", saying=["in.h5", "[4:8, 0:4]", "layer/bad"])


@pytest.mark.parametrize("version", ["earliest", "v110", "ours"])
def test_no_flipped_byte_crashes_or_hangs_the_process(h5py, version):
    with h5py.File("in.h5", "w", libver="earliest" if version == "ours" else version) as file:
        file.attrs.update(name="text", names=["a", "b"], step=3)
        file["a/plain"] = values("f4", 3, 2)
        file["a/complex"] = values("c8", 2)
        file["b"] = h5py.SoftLink("a")
        file.create_dataset("packed", data=values("i2", 7, 9, 5), **LAYOUTS["all"])
        file.create_dataset("lzf", data=values("?", 7, 9, 5), **LAYOUTS["lzf"])
    if version == "ours":
        shardkeep("convert", "in.h5", "in.h5", "--overwrite")
    whole = Path("in.h5").read_bytes()
    rng = random.Random(version)
    # Most of the file is room to grow.
    used = [at for at in range(8, len(whole)) if any(whole[at - 2 : at + 1])]
    statuses = set()
    for at in rng.sample(used, 50):
        damaged = bytearray(whole)
        damaged[at] ^= rng.randrange(1, 256)
        Path("bad.h5").write_bytes(damaged)
        result = shardkeep("diff", "bad.h5", "in.h5", status=None)
        assert result.returncode in (0, 1, 2), (at, result.stderr)
        assert result.returncode != 2 or "error: bad.h5: " in result.stderr, (at, result.stderr)
        statuses.add(result.returncode)
    assert 2 in statuses
    assert len(statuses) > 1


def test_file_on_which_libhdf5_loops_is_given_up(h5py):
    with h5py.File("in.h5", "w") as file:
        file.attrs["text"] = "abc"
    data = bytearray(Path("in.h5").read_bytes())
    # This puts an entry of size zero into the heap of strings, on which the HDF5 library loops
    # forever.
    heap = data.index(b"GCOL")
    data[heap + 16 : heap + 32] = bytes(16)
    Path("in.h5").write_bytes(data)
    refused("inspect", "in.h5", saying=["in.h5", "damaged", "libhdf5"])


@pytest.mark.slow
@pytest.mark.parametrize("chunks", [(100, 700), (2048, 32)], ids=["tiles", "columns"])
def test_chunks_are_read_once_in_bounded_memory(h5py, chunks, monkeypatch):
    array = np.add.outer(np.arange(2048, dtype="i4") // 64, np.arange(12288, dtype="i4") // 32)
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("w", data=array, chunks=chunks, compression="lzf")
    Path("scratch").mkdir()
    monkeypatch.setenv("TMPDIR", "scratch")
    convert = ["convert", "in.h5", "out.safetensors", "--max-memory", "72MiB", "--overwrite"]
    shardkeep(*convert, under=[need_tool("time"), "--format=%M", "--output=peak_kib"])
    assert int(Path("peak_kib").read_text()) < 72 * 1024 < array.nbytes // 1024
    assert read_tensors("out.safetensors") == {"w": as_tensor(array)}
    _, reads = traced(*convert, calls=["pread64"], only_path=Path("in.h5"))
    read_bytes = sum(int(call.text.rpartition("= ")[2]) for call in reads)
    assert 0.9 < read_bytes / Path("in.h5").stat().st_size < 1.2
    assert names_in("scratch") == []


def test_columns_come_through_the_temporary_file(h5py, monkeypatch):
    array = values("i4", 1500, 1500)
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("w", data=array, chunks=(1500, 100), fletcher32=True)
    assert_reads_as("in.h5", {"w": array})
    monkeypatch.setenv("TMPDIR", "missing")
    refused("convert", "in.h5", "out", saying=["missing", "TMPDIR"])


def test_h5py_reads_every_dtype_by_name_and_lists_nothing_else(h5py):
    tensors = every_dtype() | {"large": normal(300, 127), "larger": normal(700, 1600)}
    source = write_hf("in", tensors)
    shardkeep("convert", source, "out.h5")
    with h5py.File("out.h5") as file:
        listed = []
        file.visit(listed.append)
        assert sorted(listed) == sorted(tensors)
        for name, expected in tensors.items():
            assert file[name].chunks is None
            np.testing.assert_array_equal(file[name][()].ravel(), expected.array().ravel(), name)
            assert file[name].shape == expected.shape or expected.dtype[:2] in ("F4", "F6")
    assert inspected_hashes("out.h5") == hashes_of(tensors)
    subprocess.run([need_tool("h5dump"), "-H", "out.h5"], check=True, capture_output=True)


def test_any_name_survives():
    names = ["", ".", "..", "a/b", "a.b", "/", "%", "%2F", "a@1", "\0", "tab\t", "é", "/" * 16000]
    tensors = {name: tensor([i], "I32") for i, name in enumerate(names)}
    shardkeep("convert", write_safetensors("in.safetensors", tensors), "out.h5")
    assert inspected_hashes("out.h5") == hashes_of(tensors)


@pytest.mark.parametrize("case", [*CASES, "native", "no tensors"])
def test_export_equals_its_source(case):
    made = {"native": lambda: FORMAT_V1, "no tensors": lambda: write_hf("in", {})}
    source = made[case]() if case in made else fixture(case)
    assert "cannot hold" not in shardkeep("convert", source, "out.h5").stderr
    assert not report("diff", source, "out.h5")["notes"]
    before, after = report("inspect", source), report("inspect", "out.h5")
    assert (after["objects"], after["metadata"]) == (before["objects"], before["metadata"])
    assert aliases_in("out.h5") == aliases_in(source)


def test_aliases_are_hard_links(h5py):
    shardkeep("convert", FORMAT_V1, "out.h5")
    aliases = aliases_in(FORMAT_V1)
    assert aliases
    with h5py.File("out.h5") as file:
        assert all(file[alias] == file[original] for alias, original in aliases.items())


def test_model_keeps_its_files_even_when_h5py_changes_the_export(h5py):
    source = write_hf("in", {"w": normal(30, 10)}, model_type="mine")
    (source / "tokenizer.json").write_text(f'"{random.Random(0).randbytes(700_000).hex()}"')
    shardkeep("convert", source, "out.h5")
    with h5py.File("out.h5", "r+") as file:
        file["added/bias"] = np.ones(5000, "u1")
        file.move("w", "renamed")
    shardkeep("convert", "out.h5", "back", "--to", "hf")
    for name in ["config.json", "tokenizer.json"]:
        assert Path("back", name).read_bytes() == (source / name).read_bytes()
    added = Tensor("U8", (5000,), b"\1" * 5000)
    assert read_tensors("back") == {"renamed": normal(30, 10), "added.bias": added}


def test_bookkeeping_too_large_for_a_header_survives_a_change(h5py):
    metadata = {"notes": "n" * 70_000}
    Path("in.safetensors").write_bytes(framed({"__metadata__": metadata}))
    shardkeep("convert", "in.safetensors", "out.h5")
    with h5py.File("out.h5", "r+") as file:
        file.attrs["added"] = 1
    assert report("inspect", "out.h5")["metadata"] == metadata


def test_repacked_export_keeps_its_tensors_and_names_what_it_lost():
    source = write_hf("in", {"w": to_bf16(normal(300, 100)), "a/b": normal(4)})
    shardkeep("convert", source, "out.h5")
    subprocess.run([need_tool("h5repack"), "-f", "GZIP=1", "out.h5", "packed.h5"], check=True)
    assert inspected_hashes("packed.h5") == inspected_hashes(source)
    assert "'files/config.json'" in shardkeep("inspect", "packed.h5").stderr


def test_ranks_share_the_work_both_ways(native):
    shardkeep("convert", native, "out.h5", ranks=2)
    subprocess.run(
        [need_tool("h5repack"), "-m", "1", "-f", "GZIP=1", "out.h5", "packed.h5"], check=True
    )
    shardkeep("reshard", "packed.h5", "cut", "--layout", "dp=3", ranks=2)
    assert read_tensors("cut") == read_tensors(native)


def test_dataset_that_cannot_be_read_is_neither_called_equal_nor_destroyed(h5py):
    for name, value in [("a.h5", 1j), ("b.h5", 2j)]:
        with h5py.File(name, "w") as file:
            file["w"], file["g/z"] = np.ones(2), np.full(2, value, "c16")
    shardkeep("diff", "a.h5", "b.h5", status=1)
    shardkeep("diff", "a.h5", "b.h5", "--exclude", "g.z")
    refused("convert", "a.h5", "a.h5", "--overwrite", saying=["'g.z'"])
