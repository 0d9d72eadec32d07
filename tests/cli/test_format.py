"""docs/format.md describes what is written, and what was written once stays readable."""

import json
import math
import random
import re
import struct
from pathlib import Path

import pytest

import reference_reader
from checkpoints import (
    every_dtype,
    expected_hashes,
    files_under,
    flip_bit,
    hashes_of,
    inspected_hashes,
    names_in,
    normal,
    random_bits,
    read_tensors,
    shards_of,
    stored_pieces,
    write_hf,
    write_safetensors,
)
from harness import CASES, FORMAT_V1, FORMAT_V1_COPIES, fixture, refused, report, shardkeep
from reference_reader import DTYPE_BITS, Box, Tagged, crc64


def as_inspect_shows(value):
    match value:
        case bytes():
            return {"bytes": len(value)}
        case float() if not math.isfinite(value):
            return json.dumps(value)
        case list() | tuple():
            return [as_inspect_shows(item) for item in value]
        case dict():
            return {str(key): as_inspect_shows(item) for key, item in value.items()}
        case Tagged():
            return {"type": value.tag, "value": as_inspect_shows(value.value)}
    return value


def assert_readers_agree(path):
    checkpoint = reference_reader.read(path)
    assert hashes_of(checkpoint.tensors) == inspected_hashes(path)
    assert {name: dict(t.pieces) for name, t in checkpoint.tensors.items()} == stored_pieces(path)
    listing = report("inspect", path)
    assert as_inspect_shows(checkpoint.objects) == listing["objects"]
    assert checkpoint.metadata == listing["metadata"]
    return checkpoint


def rewrite_envelope(path, version, features):
    data = Path(path, "manifest").read_bytes()
    data = data[:8] + struct.pack("<II", version, features) + data[16:-8]
    Path(path, "manifest").write_bytes(data + struct.pack("<Q", crc64(data)))


def test_reference_reader_cuts_the_documented_example():
    assert reference_reader.range_pieces(Box((0, 0), (4, 5)), 2, 13) == [
        Box((0, 2), (1, 3)),
        Box((1, 0), (1, 5)),
        Box((2, 0), (1, 3)),
    ]


def test_reference_reader_notices_damage(native):
    flip_bit(shards_of(native)[1], 100)
    with pytest.raises(reference_reader.FormatError):
        reference_reader.read(native)


@pytest.mark.parametrize("case", CASES)
def test_reference_reader_reads_what_the_command_writes(case):
    layout = "tp=2,pp=2,dp=3" if case in ("hf_gpt2", "hf_llama_gqa") else "dp=3"
    shardkeep("reshard", fixture(case), "cut", "--layout", layout)
    assert hashes_of(assert_readers_agree("cut").tensors) == expected_hashes(case)


def test_every_dtype_has_its_documented_code():
    source = write_safetensors("in.safetensors", every_dtype())
    shardkeep("reshard", source, "cut", "--layout", "dp=3")
    assert read_tensors("cut") == every_dtype()


@pytest.mark.parametrize("seed", range(10))
def test_random_tensors_survive_random_layouts(seed):
    rng = random.Random(seed)
    tensors = {}
    for i in range(20):
        dtype = rng.choice(list(DTYPE_BITS))
        shape = [rng.randrange(9) for _ in range(rng.randrange(5))]
        if math.prod(shape) * DTYPE_BITS[dtype] % 8 == 0:
            tensors[f"t{i}"] = random_bits(dtype, *shape, seed=rng.random())
    write_safetensors("in.safetensors", tensors)
    shardkeep("reshard", "in.safetensors", "a", "--layout", f"dp={rng.randint(1, 9)}")
    shardkeep("reshard", "a", "b", "--layout", f"dp={rng.randint(1, 9)}")
    shardkeep("convert", "b", "out.safetensors")
    for path in ["a", "b", "out.safetensors"]:
        assert read_tensors(path) == tensors, path


def test_large_objects_go_to_a_shard_and_come_back():
    source = write_hf("in", {"w": normal(300, 100)})
    tokenizer = json.dumps({"vocab": random.Random(0).randbytes(600_000).hex()}).encode()
    (source / "tokenizer.json").write_bytes(tokenizer)
    shardkeep("reshard", source, "cut", "--layout", "dp=2")
    assert reference_reader.read("cut").objects["files/tokenizer.json"] == tokenizer
    assert Path("cut/manifest").stat().st_size < 4096
    shardkeep("convert", "cut", "out", "--to", "hf")
    assert Path("out/tokenizer.json").read_bytes() == tokenizer


def test_checkpoint_is_a_manifest_and_numbered_shards(native):
    assert re.fullmatch(
        r"manifest shard-([0-9a-f]{16})-00000\.h5 shard-\1-00001\.h5 shard-\1-00002\.h5",
        " ".join(names_in(native)),
    )


def test_checkpoint_without_payload_is_only_a_manifest():
    tensors = {"empty": normal(0, 4)}
    shardkeep("convert", write_safetensors("in.safetensors", tensors), "native")
    assert names_in("native") == ["manifest"]
    assert read_tensors("native") == tensors
    shardkeep("verify", "native")


def test_version_1_reads_as_the_format_page_says():
    tensors = assert_readers_agree(FORMAT_V1).tensors.values()
    assert {each.dtype for each in tensors} == set(DTYPE_BITS)
    assert any(each.alias_of != -1 for each in tensors)


def test_copies_read_as_the_format_page_says():
    checkpoint = assert_readers_agree(FORMAT_V1_COPIES)
    halves = [reference_reader.layout_term(rank, Box((rank % 2 * 2,), (2,))) for rank in range(4)]
    assert checkpoint.copies == (
        4,
        {"gain": {Box((2,), (2,)): [[1], [3]]}},
        {"seen": [[0, 1, 2], [3]]},
        [sum(halves) % 2**64, 0],
    )
    assert {name: tensor.data for name, tensor in checkpoint.tensors.items()} == {
        "gain@copy0": struct.pack("<4f", 1, 1, 2, 2),
        "gain@copy1": struct.pack("<2f", 2.5, 2.5),
    }
    assert checkpoint.objects == {"seen@copy0": 0, "seen@copy1": 1, "step": 7}


def test_version_1_verifies_and_reshards_without_loss():
    before = files_under(FORMAT_V1)
    shardkeep("verify", FORMAT_V1)
    shardkeep("reshard", FORMAT_V1, "cut", "--layout", "dp=3")
    shardkeep("diff", FORMAT_V1, "cut")
    old, new = reference_reader.read(FORMAT_V1), reference_reader.read("cut")
    assert hashes_of(new.tensors) == hashes_of(old.tensors)
    for name, each in old.tensors.items():
        assert new.tensors[name].alias_of == each.alias_of
        assert new.tensors[name].attributes == each.attributes
    assert repr(new.objects) == repr(old.objects)  # As text, NaN equals NaN and True is not 1.
    assert files_under(FORMAT_V1) == before


def test_export_of_version_1_copies_aliases_and_says_so():
    result = shardkeep("convert", FORMAT_V1, "out.safetensors")
    assert read_tensors("out.safetensors") == read_tensors(FORMAT_V1)
    assert "aliases" in result.stderr


@pytest.mark.parametrize(
    "command", [["inspect"], ["verify"], ["diff", "native"], ["convert", "out"], ["view", "out.h5"]]
)
def test_future_version_is_refused_naming_both_versions(native, command):
    rewrite_envelope(native, version=73, features=0)
    message = refused(command[0], native, *command[1:], saying=["native/manifest", "version 73"])
    assert re.search(r"\b1\b", message)


def test_unknown_required_feature_is_refused(native):
    rewrite_envelope(native, version=1, features=4)
    refused("verify", native, saying=["native/manifest", "feature"])


def test_flipped_version_is_damage_and_not_a_newer_format(native):
    flip_bit(native / "manifest", 8, bit=1)
    assert "native/manifest" in shardkeep("verify", native, status=1).stdout
