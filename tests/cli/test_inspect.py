"""Tests what inspect and verify say about sound checkpoints."""

import hashlib
import re
from pathlib import Path

import pytest

from checkpoints import names_in, normal, shards_of, small_model, write_hf, write_safetensors
from harness import fixture, report, shardkeep
from reference_reader import crc64


def rows(*args):
    return [re.split(r" {2,}", line) for line in shardkeep(*args).stdout.splitlines()]


def test_json_has_the_promised_fields(native):
    listing = report("inspect", native)
    assert (listing["format"], listing["objects"]) == ("shardkeep", {})
    assert {file["path"]: file["bytes"] for file in listing["files"]} == {
        name: (native / name).stat().st_size for name in names_in(native)
    }
    for entry, (name, each) in zip(listing["tensors"], small_model().items(), strict=True):
        digest = f"{crc64(each.data):016x}"
        promised = {"name": name, "dtype": "F32", "shape": [*each.shape], "digest": digest}
        assert entry == entry | promised | {"pieces": 3}
        assert "sha256" not in entry


def test_other_formats_have_digests_only_on_request(source):
    assert all("digest" not in entry for entry in report("inspect", source)["tensors"])


def test_table_folds_repeated_layers_and_shows_the_cut():
    shardkeep("reshard", fixture("hf_gpt2"), "cut", "--layout", "tp=2,pp=2")
    table = {row[0]: row[1:] for row in rows("inspect", "cut")}
    fused = table["transformer.h.{0..3}.attn.c_attn.weight"]
    assert fused == ["F32", "[48, 144]", "4 x 27.0 KiB", "dim 1: 6 x 24"]
    assert table["transformer.wte.weight"] == ["F32", "[257, 48]", "48.2 KiB", "dim 0: 129 + 128"]
    assert sum(name.startswith("transformer.") for name in table) == 16
    assert "files/config.json" in table


def test_folding_does_not_hide_a_layer_that_differs_or_is_missing():
    tensors = {f"h.{i}.w": normal(3 if i == 4 else 2) for i in [0, 1, 2, 4, 5, 6, 7]}
    text = shardkeep("inspect", write_safetensors("in.safetensors", tensors)).stdout
    assert re.search(r"h\.4\.w +F32 +\[3\]", text)
    assert not re.search(r"[0-2]\.\.[3-7]", text)


def test_table_shows_hashes_and_pieces_on_request(native):
    data = small_model()["head.bias"].data
    hashes = [f"{crc64(data):016x}", hashlib.sha256(data).hexdigest()]
    assert ["head.bias", "F32", "[12]", *hashes] in rows("inspect", native, "--sha256")
    assert ["head.bias", "[4:8]", shards_of(native)[1].name] in rows("inspect", native, "--pieces")


def test_control_characters_in_names_do_not_reach_the_terminal():
    name = "red\x1b[31m\nline"
    source = write_safetensors("in.safetensors", {name: normal(2)})
    assert "\x1b" not in shardkeep("inspect", source, "--pieces").stdout
    assert report("inspect", source)["tensors"][0]["name"] == name


@pytest.mark.parametrize(
    ("path", "options", "checked"),
    [
        ("native", [], "every byte and every digest"),
        ("native", ["--all"], "every byte and every digest"),
        ("native", ["--quick"], "manifest, sizes and indexes"),
        ("source.safetensors", [], "structure only"),
        ("hf", [], "structure only"),
    ],
)
@pytest.mark.usefixtures("native")
def test_verify_says_how_much_it_checked(path, options, checked):
    write_hf(Path("hf"), small_model())
    result = shardkeep("verify", path, *options)
    assert result.stdout.startswith(f"{path}: OK")
    assert checked in result.stdout
    assert result.stderr == ""
    assert report("verify", path, *options)["ok"] is True
