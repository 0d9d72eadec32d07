"""Files from downloads and editors are read correctly, or refused with a reason."""

import json
import os
import struct
from pathlib import Path

import pytest

from checkpoints import (
    INDEX,
    expected_hashes,
    framed,
    inspected_hashes,
    names_in,
    read_tensors,
    shards_of,
    small_model,
    tensor,
    writable_copy,
    write_hf,
)
from harness import fixture, refused, report, shardkeep

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
SECOND_FILE = "model-00002-of-00003.safetensors"


def entry(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def one_tensor(payload_bytes=8, **fields):
    return framed({"w": entry(**fields)}) + bytes(payload_bytes)


ENTRY = json.dumps(entry()).encode()
MALFORMED = {
    "empty": (b"", "empty"),
    "short": (b"\x10\0\0", "cut off"),
    "lfs pointer": (LFS_POINTER, "git lfs pull"),
    "error page": (b"<!DOCTYPE html><html>404</html>", "HTML"),
    "huge header": (struct.pack("<Q", 2**63) + b"{}", "header"),
    "cut in header": (one_tensor()[:20], "cut off"),
    "cut in data": (one_tensor(7), "cut off"),
    "trailing bytes": (one_tensor(9), "too long"),
    "not json": (framed(b'{"w": oops}'), "JSON"),
    "not an object": (framed(b"[1, 2]"), "JSON"),
    "not utf-8": (framed(b'{"\xff":' + ENTRY + b"}") + bytes(8), "JSON"),
    "deep nesting": (framed(b'{"w":' + b"[" * 100_000), "'w'"),
    "duplicate name": (framed(b'{"w":' + ENTRY + b',"w":' + ENTRY + b"}") + bytes(8), "'w'"),
    "missing field": (framed({"w": {"dtype": "F32"}}), "'w'"),
    "unknown dtype": (one_tensor(dtype="F33"), "F33"),
    "negative extent": (one_tensor(shape=[-2]), "'w'"),
    "fractional extent": (one_tensor(shape=[2.5]), "'w'"),
    "overflowing shape": (one_tensor(0, shape=[2**32, 2**32], offsets=[0, 0]), "'w'"),
    "wrong size": (one_tensor(shape=[3]), "'w'"),
    "half a byte": (one_tensor(2, dtype="F4", shape=[3], offsets=[0, 2]), "'w'"),
    "backward offsets": (one_tensor(offsets=[8, 0]), "'w'"),
    "gap": (one_tensor(12, offsets=[4, 12]), "'w'"),
    "overlap": (framed({"v": entry(), "w": entry(offsets=[4, 12])}) + bytes(12), "'w'"),
    "metadata not text": (framed({"__metadata__": {"step": 1}}), "__metadata__"),
}


def assert_damaged(path, saying):
    text = shardkeep("verify", path, status=1).stdout
    assert all(phrase in text for phrase in saying), text
    refused("inspect", path, saying=saying)
    refused("convert", path, "out", saying=saying)
    assert not Path("out").exists()


@pytest.fixture
def llama():
    return writable_copy(fixture("hf_llama_gqa"), "llama")


@pytest.mark.parametrize("kind", MALFORMED)
def test_malformed_safetensors_is_damage_with_a_reason(kind):
    data, reason = MALFORMED[kind]
    Path("bad.safetensors").write_bytes(data)
    assert_damaged("bad.safetensors", ["bad.safetensors", reason])


def test_unusual_but_valid_safetensors_is_read():
    header = {"late": entry(offsets=[9, 17]), "early": entry("U8", [9], [0, 9]) | {"extra": 1}}
    early, late = tensor(range(9), "U8"), tensor([1.5, -2])
    text = json.dumps(header, indent=1).encode() + b"   "
    Path("odd.safetensors").write_bytes(framed(text) + early.data + late.data)
    shardkeep("convert", "odd.safetensors", "out")
    assert read_tensors("out") == {"early": early, "late": late}


def test_safetensors_without_tensors_converts():
    Path("none.safetensors").write_bytes(framed({}))
    shardkeep("convert", "none.safetensors", "out")
    assert report("inspect", "out")["tensors"] == []


@pytest.mark.parametrize(
    ("name", "data", "saying"),
    [
        (INDEX, b'{"weight_map": {', [INDEX]),
        (INDEX, b"{}", [INDEX, "weight_map"]),
        (INDEX, b'{"weight_map": {"w": 1}}', [INDEX, "weight_map"]),
        (INDEX, b'{"weight_map": {"w": "../outside.safetensors"}}', [INDEX, "../outside"]),
        (INDEX, b'{"weight_map": {"ghost": "%s"}}' % SECOND_FILE.encode(), [SECOND_FILE, "ghost"]),
        (SECOND_FILE, LFS_POINTER, [SECOND_FILE, "git lfs pull"]),
        (SECOND_FILE, None, [SECOND_FILE, "missing"]),
        ("config.json", b'{"model_type": "llama",}', ["config.json"]),
        ("config.json", b"[]", ["config.json"]),
        ("config.json", b"", ["config.json"]),
        ("config.json", LFS_POINTER, ["config.json", "git lfs pull"]),
    ],
)
def test_broken_file_of_a_model_directory_is_named(llama, name, data, saying):
    if data is None:
        (llama / name).unlink()
    else:
        (llama / name).write_bytes(data)
    assert_damaged(llama, saying)


def test_swapped_weight_files_are_found(llama):
    first, second = llama / SECOND_FILE.replace("2", "1"), llama / SECOND_FILE
    first.rename("aside")
    second.rename(first)
    Path("aside").rename(second)
    assert_damaged(llama, ["-of-00003.safetensors", "swapped"])


def test_json_saved_by_a_windows_editor_is_read(llama):
    for file in [llama / INDEX, llama / "config.json"]:
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    shardkeep("reshard", llama, "cut", "--layout", "tp=2")
    shardkeep("convert", "cut", "out", "--to", "hf")
    assert inspected_hashes("out") == expected_hashes("hf_llama_gqa")
    # transformers reads config.json in this way, which refuses a byte-order mark.
    assert json.loads(Path("out/config.json").read_text("utf-8"))["model_type"] == "llama"
    shardkeep("diff", llama, "out")


def test_rule_file_saved_by_a_windows_editor_is_read(source):
    rules = '[[tensors]]\nnames = ["embed.weight", "head.weight", "head.bias"]\ntp = { dim = 0 }\n'
    Path("rules.toml").write_text(rules, encoding="utf-8-sig", newline="\r\n")
    shardkeep("reshard", source, "cut", "--layout", "tp=3", "--rules", "rules.toml")
    assert len(shards_of("cut")) == 3


@pytest.fixture
def hub_snapshot():
    """Makes a model as the hub's cache keeps it: links to blobs that other revisions may share."""
    snapshot = Path("models--toy/snapshots/abc123")
    snapshot.mkdir(parents=True)
    for number, file in enumerate(sorted(write_hf("models--toy/blobs", small_model()).iterdir())):
        file.rename(file.with_name(str(number)))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    Path("models--toy/refs").mkdir()
    Path("models--toy/refs/main").write_text("abc123")
    return snapshot


def test_hub_cache_is_read_through_its_links(hub_snapshot):
    shardkeep("convert", hub_snapshot, "out", "--to", "hf")
    assert read_tensors("out") == small_model()
    assert not any(file.is_symlink() for file in Path("out").iterdir())
    shardkeep("diff", "models--toy", "out")


def test_overwriting_a_hub_snapshot_is_refused(hub_snapshot):
    new = write_hf("new", small_model(1))
    refused("convert", new, hub_snapshot, "--to", "hf", "--overwrite", saying=["cache"])
    refused("convert", new, hub_snapshot / "model.safetensors", "--overwrite", saying=["cache"])
    assert read_tensors(hub_snapshot) == small_model()


def test_link_without_its_blob_is_named(hub_snapshot):
    Path("models--toy/blobs/1").unlink()
    assert_damaged(hub_snapshot, ["model.safetensors", "missing"])


@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_what_is_no_checkpoint_is_an_error_with_a_hint(native, command):
    Path("empty").mkdir()
    Path("notes.txt").write_text("no tensors here")
    os.mkfifo("pipe")
    before = names_in(".")
    for path, hint in [
        ("absent", "no such file"),
        ("", "empty"),
        ("empty", "is empty"),
        ("notes.txt", "not a checkpoint"),
        ("pipe", "not a regular file"),
        (native / "manifest", "directory"),
        (shards_of(native)[0], "directory"),
    ]:
        refused(command, path, saying=[path, hint])
    refused("inspect", ".", saying=["native"])
    assert "OK. Checked 2 checkpoints" in shardkeep("verify", ".").stdout
    assert names_in(".") == before
