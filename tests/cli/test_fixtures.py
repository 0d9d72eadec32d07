"""Checkpoints that the real tools wrote keep their contents in every layout and format."""

import json
import lzma
import re
import struct
from pathlib import Path

import pytest

from checkpoints import (
    expected_hashes,
    hashes_of,
    inspected_hashes,
    normal,
    read_tensors,
)
from harness import (
    ALL_CASES,
    CASES,
    DCP_CASES,
    HF_CASES,
    fixture,
    fixture_file,
    need_module,
    report,
    shardkeep,
)
from reference_reader import crc64


def test_reference_crc_is_the_one_in_xz_files():
    assert crc64(b"123456789") == 0x995DC9BBDF1939FA
    data = normal(1000).data
    assert struct.pack("<Q", crc64(data)) in lzma.compress(data, check=lzma.CHECK_CRC64)


@pytest.mark.parametrize("case", ALL_CASES)
def test_fixture_reads_as_expected(case):
    assert inspected_hashes(fixture(case)) == expected_hashes(case)
    family = re.match("[a-z]+", case)[0].replace("lightning", "torch")
    assert report("inspect", fixture(case))["format"] == family
    shardkeep("verify", fixture(case))


@pytest.mark.parametrize("case", DCP_CASES)
def test_other_items_of_a_distributed_checkpoint_are_objects(case):
    items = json.loads(fixture_file(case, "expected.json").read_text())["bytes_items"]
    assert report("inspect", fixture(case))["objects"].keys() == set(items)


@pytest.mark.parametrize("case", ALL_CASES)
def test_fixture_survives_every_format_that_takes_any_names(case):
    previous = fixture(case)
    for to in ["torch", "hdf5", "dcp"]:
        shardkeep("convert", previous, to, "--to", to)
        assert inspected_hashes(to) == expected_hashes(case), to
        shardkeep("verify", to)
        shardkeep("diff", fixture(case), to)
        previous = to


@pytest.mark.parametrize("case", ALL_CASES)
def test_fixture_survives_a_chain_of_reshards_and_an_export(case):
    previous = fixture(case)
    for layout in ["dp=3", "dp=2", "dp=16", "dp=1"]:
        shardkeep("reshard", previous, layout, "--layout", layout)
        assert inspected_hashes(layout) == expected_hashes(case), layout
        shardkeep("verify", layout)
        shardkeep("diff", fixture(case), layout)
        previous = layout
    shardkeep("convert", "dp=16", "out.safetensors")
    assert inspected_hashes("out.safetensors") == expected_hashes(case)
    assert hashes_of(read_tensors("out.safetensors")) == expected_hashes(case)


@pytest.mark.parametrize("case", CASES)
def test_digests_are_the_crc_of_the_whole_tensor(case):
    crcs = {name: f"{crc64(each.data):016x}" for name, each in read_tensors(fixture(case)).items()}
    shardkeep("reshard", fixture(case), "cut", "--layout", "dp=5")
    for args in [(fixture(case), "--sha256"), ("cut",), ("cut", "--sha256")]:
        assert {t["name"]: t["digest"] for t in report("inspect", *args)["tensors"]} == crcs


@pytest.mark.parametrize("case", HF_CASES)
def test_hf_export_has_the_weights_and_the_files_that_came_with_them(case):
    shardkeep("reshard", fixture(case), "cut", "--layout", "dp=3")
    shardkeep("convert", "cut", "out", "--to", "hf")
    assert inspected_hashes("out") == expected_hashes(case)
    assert hashes_of(read_tensors("out")) == expected_hashes(case)
    for file in fixture(case).glob("*config.json"):
        assert Path("out", file.name).read_bytes() == file.read_bytes()


@pytest.mark.parametrize("case", CASES)
def test_safetensors_library_reads_the_export(case):
    safetensors = need_module("safetensors")
    shardkeep("reshard", fixture(case), "cut", "--layout", "dp=3")
    shardkeep("convert", "cut", "out.safetensors")
    theirs = dict(safetensors.deserialize(Path("out.safetensors").read_bytes()))
    assert theirs == {
        name: {"dtype": each.dtype, "shape": list(each.shape), "data": each.data}
        for name, each in read_tensors(fixture(case)).items()
    }


def test_safetensors_metadata_survives_the_native_format():
    safe_open = need_module("safetensors").safe_open
    shardkeep("convert", fixture("safetensors_dtypes"), "native")
    shardkeep("convert", "native", "out.safetensors")
    with safe_open("out.safetensors", "np") as export:
        assert export.metadata() == {
            "format": "pt",
            "note": 'naïve "quoted"\nsecond line',
            "step": "1200",
        }
