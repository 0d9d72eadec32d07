"""Tests odd, damaged or hostile torch.save files and distributed checkpoints, without torch."""

import hashlib
import pickle
import random
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest

import reference_reader
from checkpoints import (
    expected_hashes,
    flip_bit,
    inspected_hashes,
    names_in,
    normal,
    read_tensors,
    small_model,
    tensor,
    writable_copy,
    write_hf,
    write_safetensors,
)
from harness import ROOT, fixture, refused, report, shardkeep
from pickles import SIX_FLOATS, call, data_offset, group, mapping, name, plain, view, write_torch
from test_bad_input import LFS_POINTER, assert_damaged

ERROR_PAGE = b"<!DOCTYPE html><html>404</html>"


def converted(path):
    shardkeep("convert", path, "out.safetensors", "--overwrite")
    return read_tensors("out.safetensors")


@pytest.fixture
def dcp():
    return writable_copy(fixture("dcp_fsdp2_torch2_13"), "dcp")


@pytest.mark.parametrize("seed", range(4))
def test_any_view_of_a_storage_reads_as_numpy_reads_it(seed):
    rng = random.Random(seed)
    stored = np.arange(400_000, dtype="f4")
    views, expected = {}, {}
    for number in range(60):
        shape = [rng.choice([1, 2, 3, 7, 20]) for _ in range(rng.randrange(4))]
        strides = [rng.choice([0, 1, 2, 5, 20, 21, 400, 6000]) for _ in shape]
        offset = rng.randrange(1000)
        views[f"v{number}"] = view(shape, strides, offset, count=len(stored))
        strided = np.lib.stride_tricks.as_strided(stored[offset:], shape, [4 * s for s in strides])
        expected[f"v{number}"] = tensor(strided)
    write_torch("views.pt", mapping(**views), [stored.tobytes()])
    assert converted("views.pt") == expected
    shardkeep("reshard", "views.pt", "cut", "--layout", "dp=3")
    assert read_tensors("cut") == expected


def test_only_equal_views_are_tied():
    write_torch("tied.pt", mapping(a=view(), b=view(), c=view((3, 2), (1, 3))))
    aliases = {t["name"]: t.get("alias_of") for t in report("inspect", "tied.pt")["tensors"]}
    assert aliases == {"a": None, "b": "a", "c": None}


def test_big_endian_file_is_swapped():
    write_torch("big.pt", mapping(w=view()), [struct.pack(">6f", *range(6))], byteorder="big")
    assert converted("big.pt") == {"w": tensor(np.arange(6).reshape(2, 3))}


def test_deflated_archive_is_read_in_any_order():
    values = tensor(np.random.default_rng(0).integers(9, size=(2000, 3000)))
    views = mapping(
        rows=view((2000, 3000), (3000, 1), count=6_000_000),
        columns=view((3000, 2000), (1, 3000), count=6_000_000),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zipfile.zlib, "Z_DEFAULT_COMPRESSION", 1)
        write_torch("packed.pt", views, [values.data], zipfile.ZIP_DEFLATED)
    assert converted("packed.pt") == {"rows": values, "columns": tensor(values.array().T)}
    flip_bit("packed.pt", data_offset("packed.pt", "data/0") + 99_999)
    shardkeep("verify", "packed.pt", status=1)


@pytest.mark.parametrize("case", ["torch_zip_train", "torch_legacy_train"])
def test_numpy_arrays_are_objects_with_the_expected_bytes(case):
    shardkeep("convert", fixture(case), "native")
    stored = b"".join(file.read_bytes() for file in Path("native").iterdir())
    objects = report("inspect", "native")["objects"]
    weights = expected_hashes(case, "arrays")["class_weights"]
    assert objects["class_weights"]["type"] == "ndarray"
    assert objects["class_weights"]["value"]["shape"] == weights[1]
    windows = (stored[at : at + 4 * weights[1][0]] for at in range(len(stored)))
    assert weights[2] in {hashlib.sha256(window).hexdigest() for window in windows}


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_values_of_every_protocol(protocol):
    values = {"text": "naïve", "none": None, "real": -0.5, "flag": True, "pair": (1, [2, 70000])}
    values |= {"long": -(2**63), "mean": np.float32(0.25), "count": np.int16(-3)}
    odd = {"huge": -(10**30), "set": {7}, "grid": np.asfortranarray(np.eye(2, 3, 1, ">i2"))}
    write_torch("values.pt", pickle.dumps(values | odd, protocol)[2:-1])
    objects = report("inspect", "values.pt")["objects"]
    assert {key: objects[key] for key in values} == values | {"pair": [1, [2, 70000]]}
    assert objects["huge"] == {"type": "int", "value": str(-(10**30))}
    assert objects["set"] == {"type": "set", "value": [7]}
    shardkeep("convert", "values.pt", "native")
    assert np.eye(2, 3, 1, "<i2").tobytes() in Path("native/manifest").read_bytes()
    assert reference_reader.read(Path("native")).objects.keys() == objects.keys()


@pytest.mark.parametrize("target", ["out.pt", "dcp"])
def test_call_in_a_pickle_is_neither_run_nor_passed_on(target):
    attack = call("os.system", plain("touch marker"))
    write_torch("evil.pt", mapping(w=view(), hook=attack, key=b"}" + attack + plain(1) + b"s"))
    assert report("inspect", "evil.pt")["objects"]["hook"]["type"] == "os.system"
    shardkeep("verify", "evil.pt")
    to = ["--to", "dcp"] if target == "dcp" else []
    assert "'hook'" in shardkeep("convert", "evil.pt", target, *to).stderr
    shardkeep("diff", "evil.pt", target)
    written = Path("dcp/__0_0.distcp" if to else target).read_bytes()
    assert b"os.system" in written
    assert b"cos\nsystem" not in written
    assert not Path("marker").exists()


def test_call_in_dcp_metadata_is_not_run(dcp):
    metadata = (dcp / ".metadata").read_bytes()
    (dcp / ".metadata").write_bytes(
        metadata[:-1] + call("os.system", plain("touch marker")) + b"0."
    )
    assert inspected_hashes(dcp) == expected_hashes("dcp_fsdp2_torch2_13")
    shardkeep("verify", dcp)
    shardkeep("reshard", dcp, "cut", "--layout", "dp=2")
    shardkeep("diff", dcp, "cut")
    refused("eval", dcp, "--text", ROOT / "examples/data/text.txt", saying=["config.json"])
    assert not Path("marker").exists()


DOUBLING = b"]q\0" + b"".join(b"h%ch%c\x86q%c" % (i, i, i + 1) for i in range(60))
HOSTILE = {
    "long string": (b"\x8d" + struct.pack("<Q", 2**62), "cut off"),
    "far memo": (b"Nr\xff\xff\xff\x7f", "memo"),
    "empty stack": (b"R", "missing"),
    "text opcode": (b"I1\n", "opcode"),
    "doubling": (DOUBLING, "repeats"),
    "deep": (b"N" + b"\x85" * 100_000, "deep"),
    "past storage": (mapping(w=view((3, 3))), "past the end"),
    "wide strides": (mapping(w=view((2**20, 2**20), (2**55, 1))), "past the end"),
    "vast shape": (mapping(w=view((2**40, 2**40), (0, 0))), "shape"),
    "negative stride": (mapping(w=view(strides=(-3, 1))), "strides"),
    "no storage": (mapping(w=view(key="9")), "missing"),
    "short storage": (mapping(w=view(count=7)), "shorter"),
    "one name twice": (mapping(**{"a.b": view(), "a": mapping(b=view())}), "'a.b'"),
}


@pytest.mark.parametrize("kind", HOSTILE)
def test_hostile_pickle_is_refused_with_a_reason(kind):
    opcodes, reason = HOSTILE[kind]
    write_torch("bad.pt", opcodes)
    refused("convert", "bad.pt", "out", saying=["bad.pt", reason])
    assert not Path("out").exists()


def test_value_that_holds_itself_is_cut_there():
    write_torch("loop.pt", mapping(w=view(), loop=b"]q\x63h\x63a"))
    assert report("inspect", "loop.pt")["objects"] == {"loop": [{"type": "cycle", "value": None}]}


def test_tensor_of_an_unknown_kind_is_named_and_the_rest_is_read():
    sparse = call("torch._utils._rebuild_sparse_tensor", name("torch.sparse_coo"), group(view()))
    write_torch(
        "mixed.pt", mapping(w=view(), s=sparse, z=view((1,), (1,), count=1, kind="ComplexDouble"))
    )
    refused("convert", "mixed.pt", "out.safetensors", saying=["'s'", "'z'", "--exclude"])
    notes = shardkeep("convert", "mixed.pt", "out.safetensors", "--exclude", "[sz]").stderr
    assert "left out 's': it is sparse" in notes
    assert "left out 'z'" in notes
    assert list(read_tensors("out.safetensors")) == ["w"]


@pytest.mark.parametrize("case", ["torch_zip_train", "torch_legacy_train"])
@pytest.mark.parametrize("share", [0.01, 0.1, 0.5, 0.9999])
def test_cut_off_file_says_so(case, share):
    data = fixture(case).read_bytes()
    Path("cut.pt").write_bytes(data[: int(len(data) * share)])
    assert_damaged("cut.pt", ["cut.pt", "cut off"])


@pytest.mark.parametrize(
    ("data", "reason"), [(b"", "empty"), (LFS_POINTER, "git lfs pull"), (ERROR_PAGE, "HTML")]
)
def test_failed_download_is_named(dcp, data, reason):
    for file in ["model.pt", "last.ckpt", "model.bin", "model.h5"]:
        Path(file).write_bytes(data)
        assert_damaged(file, [file, reason])
    Path("hf").mkdir()
    Path("hf/pytorch_model.bin").write_bytes(data)
    assert_damaged("hf", ["pytorch_model.bin", reason])
    for file in ["__1_0.distcp", ".metadata"]:
        (dcp / file).write_bytes(data)
        assert_damaged(dcp, [file, reason])


def test_wrong_kinds_of_file_are_named():
    write_torch("script.pt", plain(1), **{"constants.pkl": b""})
    refused("inspect", "script.pt", saying=["TorchScript"])
    np.savez("arrays.npz", a=np.zeros(3))
    refused("inspect", "arrays.npz", saying=["zip archive", "a.npy"])
    Path("plain.pt").write_bytes(pickle.dumps(list(range(99))))
    refused("inspect", "plain.pt", saying=["plain pickle"])


def test_flipped_bit_fails_verify_and_every_use_of_its_record():
    data = normal(300_000).data
    write_torch(
        "big.pt",
        mapping(head=view((9,), (1,), count=300_000), other=view(key="1")),
        [data, SIX_FLOATS],
    )
    assert "CRC-32" in report("verify", "big.pt")["checked"]
    shutil.copy("big.pt", "good.pt")
    # The flipped bit lies outside the view, so reading the view alone would not show it.
    flip_bit("big.pt", data_offset("big.pt", "data/0") + len(data) - 1)
    (damage,) = report("verify", "big.pt", status=1)["damage"]
    assert (damage["file"], damage["name"]) == ("big.pt", "head")
    for command in [
        ["convert", "big.pt", "out"],
        ["convert", "big.pt", "out.safetensors"],
        ["inspect", "big.pt", "--sha256"],
        ["diff", "big.pt", "good.pt"],
    ]:
        refused(*command, saying=["big.pt", "'head'", "CRC-32"])
    assert names_in(".") == ["big.pt", "good.pt"]
    shardkeep("convert", "big.pt", "out", "--include", "other")


def test_legacy_file_is_verified_for_structure_only():
    assert report("verify", fixture("torch_legacy_train"))["checked"] == "structure only"


@pytest.mark.parametrize(
    ("case", "file"),
    [
        ("torch_zip_lazy_bits", None),
        ("dcp_hsdp_torch2_13", "__1_0.distcp"),
        ("torch_legacy_views", None),
        ("dcp_hsdp_torch2_13", ".metadata"),
    ],
)
def test_no_flipped_bit_crashes_or_where_there_are_checksums_changes_a_tensor(case, file):
    path = writable_copy(fixture(case), "dcp") if file else shutil.copyfile(fixture(case), "a.pt")
    damaged = Path(path, file or "")
    has_checksums = case != "torch_legacy_views" and file != ".metadata"
    rng = random.Random(0)
    refusals = 0
    for _ in range(40):
        place = (
            rng.randrange(min(damaged.stat().st_size, 4000 if not file else 10**9)),
            rng.randrange(8),
        )
        flip_bit(damaged, *place)
        result = shardkeep("convert", path, "out.safetensors", "--overwrite", status=None)
        assert result.returncode in (0, 2), place
        assert "internal error" not in result.stderr
        refusals += result.returncode == 2
        if result.returncode == 0 and has_checksums:
            assert inspected_hashes("out.safetensors") == expected_hashes(case), place
        flip_bit(damaged, *place)
    assert refusals > 5


def test_ranks_share_a_verification_and_all_damage_is_listed(dcp):
    for file in ["__0_0.distcp", "__2_0.distcp"]:
        data = (dcp / file).read_bytes()
        start = data.index(b"archive/data/0FB")
        flip_bit(dcp / file, data.index(b"PK\7\x08", start) - 1)
    for ranks in [None, 2]:
        damage = report("verify", dcp, status=1, ranks=ranks)["damage"]
        assert [each["file"] for each in damage] == ["dcp/__0_0.distcp", "dcp/__2_0.distcp"]


@pytest.mark.parametrize(("file", "reason"), [("__2_0.distcp", "missing"), (".metadata", "hidden")])
def test_missing_file_of_a_distributed_checkpoint_is_named(dcp, file, reason):
    (dcp / file).unlink()
    assert_damaged(dcp, [file, reason])


def test_metadata_cannot_name_a_file_outside(dcp):
    (dcp / "__1_0.distcp").rename("__1_0.dis")
    metadata = (dcp / ".metadata").read_bytes()
    (dcp / ".metadata").write_bytes(metadata.replace(b"__1_0.distcp", b"../__1_0.dis"))
    assert_damaged(dcp, ["../__1_0.dis", "outside"])


def test_future_version_is_refused_by_number(dcp):
    (dcp / ".metadata").write_bytes((dcp / ".metadata").read_bytes().replace(b"1.0.0", b"2.0.0"))
    refused("inspect", dcp, saying=["2.0.0", "newest"])


def test_path_a_level_too_high_or_too_low_names_the_right_one(dcp):
    Path("runs/seven").mkdir(parents=True)
    dcp.rename("runs/seven/dcp")
    for path in ["runs", "runs/seven", "runs/seven/dcp/__0_0.distcp", "runs/seven/dcp/.metadata"]:
        refused("inspect", path, saying=["'runs/seven/dcp'"])


def test_overwrite_replaces_a_checkpoint_and_nothing_else(dcp, source):
    (dcp / "notes.txt").write_text("mine")
    refused("convert", source, dcp, "--to", "dcp", saying=["--overwrite"])
    shardkeep("convert", source, dcp, "--to", "dcp", "--overwrite")
    assert names_in(dcp) == [".metadata", "__0_0.distcp", "notes.txt"]
    shardkeep("convert", dcp, dcp, "--overwrite")
    assert not list(dcp.glob("*.distcp"))
    assert read_tensors(dcp) == small_model()

    with zipfile.ZipFile("photos.pt", "w") as archive:
        archive.writestr("photo.jpg", "mine")
    refused("convert", source, "photos.pt", "--overwrite", saying=["no torch file"])
    shardkeep("convert", source, "model.pt")
    shardkeep(
        "convert", write_safetensors("new.safetensors", small_model(1)), "model.pt", "--overwrite"
    )
    assert converted("model.pt") == small_model(1)


def test_dtype_that_torch_lacks_is_refused():
    write_hf("hf", {"w": normal(3)._replace(dtype="F6_E2M3", shape=(16,))})
    for to in ["torch", "dcp"]:
        refused("convert", "hf", "out", "--to", to, saying=["'w'", "F6_E2M3", "--exclude"])


def test_what_cannot_be_read_is_neither_called_equal_nor_destroyed():
    sparse = call("torch._utils._rebuild_sparse_tensor", name("torch.sparse_coo"), group(view()))
    before = write_torch("in.pt", mapping(w=view(), s=sparse)).read_bytes()
    shardkeep("convert", "in.pt", "out.pt", "--exclude", "s")
    (difference,) = report("diff", "in.pt", "out.pt", status=1)["differences"]
    assert (difference["name"], difference["kind"]) == ("s", "unreadable")
    shardkeep("diff", "in.pt", "out.pt", "--exclude", "s")

    refused("convert", "in.pt", "./in.pt", "--overwrite", saying=["'s'", "--exclude"])
    assert Path("in.pt").read_bytes() == before
    Path("model").mkdir()
    inside = shutil.copy("in.pt", "model/pytorch_model.bin")
    refused("convert", inside, "model", "--overwrite", saying=["'s'", "--exclude"])
    shardkeep("convert", "in.pt", "in.pt", "--overwrite", "--exclude", "s")
    shardkeep("diff", "in.pt", "out.pt")


@pytest.mark.parametrize("to", ["hf", "shardkeep"])
def test_overwriting_a_model_spares_the_training_state_beside_it(dcp, to):
    before = {path: path.read_bytes() for path in dcp.iterdir()}
    writable_copy(fixture("hf_gpt2"), "model")
    shutil.copytree("model", dcp, dirs_exist_ok=True)
    shardkeep("convert", fixture("hf_llama_gqa"), dcp, "--to", to, "--overwrite")
    shardkeep("diff", fixture("hf_llama_gqa"), dcp)
    assert {path: path.read_bytes() for path in before} == before


def test_files_that_only_have_the_names_of_dcp_stay(source):
    Path("out").mkdir()
    for file in [".metadata", "meta.pt"]:
        Path("out", file).write_text("mine")
    shardkeep("convert", source, "out", "--overwrite")
    assert {".metadata", "meta.pt"} <= set(names_in("out"))


def test_overwrite_that_older_weights_would_hide_is_refused(source):
    writable_copy(fixture("hf_gpt2"), "out")
    write_torch("out/pytorch_model.bin", mapping(w=view()))
    refused("convert", source, "out", "--to", "dcp", "--overwrite", saying=["pytorch_model.bin"])
    shardkeep("diff", fixture("hf_gpt2"), "out")


def test_another_model_in_dcp_does_not_inherit_the_tokenizer():
    shardkeep("convert", fixture("hf_gpt2"), "out", "--to", "dcp")
    Path("out/merges.txt").write_text("a b")
    shardkeep("convert", fixture("hf_llama_gqa"), "out", "--to", "dcp", "--overwrite")
    assert "merges.txt" not in names_in("out")
    shardkeep("diff", fixture("hf_llama_gqa"), "out")


def test_every_distributed_checkpoint_of_a_run_is_verified():
    Path("run").mkdir()
    for step in [9, 10]:
        writable_copy(fixture("dcp_fsdp2_torch2_13"), f"run/step-{step}")
    Path("run/step-9/__1_0.distcp").unlink()
    steps = report("verify", "run", "--all", status=1)["steps"]
    assert [(step["path"], step["ok"]) for step in steps] == [
        ("run/step-9", False),
        ("run/step-10", True),
    ]


def test_steps_inside_a_models_directory_are_verified_with_their_optimizers():
    for path in ["run", "run/checkpoint-5"]:
        writable_copy(fixture("hf_gpt2"), path)
    Path("run/checkpoint-5/optimizer.pt").write_bytes(fixture("torch_zip_train").read_bytes()[:99])
    steps = report("verify", "run", "--all", status=1)["steps"]
    assert [(step["path"], step["ok"]) for step in steps] == [
        ("run", True),
        ("run/checkpoint-5", True),
        ("run/checkpoint-5/optimizer.pt", False),
    ]
