"""Damage to a native checkpoint is found and located, and never passes for data."""

import random
import shutil
from pathlib import Path

import pytest

import reference_reader
from checkpoints import (
    flip_bit,
    names_in,
    normal,
    read_tensors,
    shards_of,
    write_hf,
)
from harness import refused, report, shardkeep
from reference_reader import FOOTER_BYTES, OBJECT, PIECE

# Aligning the second large piece of a shard leaves padding after the first.
TENSORS = {
    "large": normal(300, 127),
    "other": normal(270, 129, seed=1),
    "small": normal(6, 5, seed=2),
}
FILES = ["manifest", "shard 0", "shard 1"]
SHARD_REGIONS = ["header", "between", "payload", "index", "footer"]


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pristine")
    source = write_hf(directory / "source", TENSORS)
    (source / "merges.txt").write_text("a b\n" * 300_000)
    for name in ["cut", "twin"]:
        shardkeep("reshard", source, directory / name, "--layout", "dp=2")
    return directory


@pytest.fixture(scope="module")
def anatomy(pristine):
    return reference_reader.read(pristine / "cut")


@pytest.fixture
def cut(pristine):
    return shutil.copytree(pristine / "cut", Path("cut"))


def file_of(path, which):
    return [path / "manifest", *shards_of(path)][FILES.index(which)]


def regions_of(anatomy, number):
    """Divides a shard into ranges, each with its kind and the name of what it holds."""
    shard = anatomy.shards[number]
    names = {PIECE: list(anatomy.tensors), OBJECT: list(anatomy.objects)}
    regions, reached = [], 0
    for (kind, place, _), (offset, size) in sorted(shard.entries.items(), key=lambda e: e[1]):
        regions.append(("between" if reached else "header", range(reached, offset), ""))
        regions.append(("payload", range(offset, offset + size), names[kind][place]))
        reached = offset + size
    footer = len(shard.data) - FOOTER_BYTES
    regions.append(("between", range(reached, shard.index_offset), ""))
    regions.append(("index", range(shard.index_offset, footer), ""))
    regions.append(("footer", range(footer, len(shard.data)), ""))
    return [region for region in regions if region[1]]


def samples(offsets, count):
    rng = random.Random(offsets.start)
    chosen = {offsets[0], offsets[-1], *rng.choices(offsets, k=count)}
    return [(offset, rng.randrange(8)) for offset in sorted(chosen)]


def assert_verify_blames(file, *options, name="", **how):
    result = report("verify", "cut", *options, status=1, **how)
    assert result["ok"] is False
    messages = [damage["message"] for damage in result["damage"]]
    assert any(str(file) in message and name in message for message in messages), messages


def assert_no_wrong_bytes(pristine, must_fail):
    """Asserts that no reader gives wrong bytes.

    A reader may miss damage to bytes that it does not need.
    """
    allowed = [2] if must_fail else [0, 2]
    assert shardkeep("diff", "cut", pristine / "source", status=None).returncode in allowed
    status = shardkeep("convert", "cut", "out", "--to", "hf", status=None).returncode
    assert status in allowed
    if status == 0:
        assert read_tensors("out") == TENSORS
        assert Path("out/merges.txt").read_bytes() == (pristine / "source/merges.txt").read_bytes()
        shutil.rmtree("out")
    assert names_in(".") == ["cut"]


def test_flipped_bit_in_the_manifest_is_found(cut, pristine):
    manifest = cut / "manifest"
    size = manifest.stat().st_size
    bounds = [0, 8, 12, 16, 24, size - 8, size]
    for offsets in map(range, bounds, bounds[1:]):
        for offset, bit in samples(offsets, 2):
            flip_bit(manifest, offset, bit)
            assert_verify_blames(manifest)
            assert_no_wrong_bytes(pristine, must_fail=True)
            flip_bit(manifest, offset, bit)
    shardkeep("verify", cut)


@pytest.mark.parametrize("kind", SHARD_REGIONS)
def test_flipped_bit_in_a_shard_is_found_and_located(cut, pristine, anatomy, kind):
    regions = [
        (shard, offsets, name)
        for number, shard in enumerate(shards_of(cut))
        for its_kind, offsets, name in regions_of(anatomy, number)
        if its_kind == kind
    ]
    assert regions
    if kind == "payload":
        assert {name for _, _, name in regions} == {*TENSORS, "files/merges.txt"}
    for shard, offsets, name in regions:
        for offset, bit in samples(offsets, 2):
            flip_bit(shard, offset, bit)
            assert_verify_blames(shard, name=name)
            if kind in ("index", "footer"):
                assert_verify_blames(shard, "--quick")
            assert_no_wrong_bytes(pristine, must_fail=kind in ("payload", "index"))
            flip_bit(shard, offset, bit)
    shardkeep("verify", cut)


@pytest.mark.parametrize("which", FILES)
@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda data: data[:-1], id="one byte short"),
        pytest.param(lambda data: data[: len(data) // 2], id="half"),
        pytest.param(lambda data: b"", id="empty"),
        pytest.param(lambda data: data + b"\0", id="one byte longer"),
        pytest.param(lambda data: data + data, id="doubled"),
        pytest.param(lambda data: bytes(len(data)), id="zeroed"),
        pytest.param(None, id="missing"),
    ],
)
def test_file_that_is_not_whole_is_named(cut, pristine, which, change):
    file = file_of(cut, which)
    if change:
        file.write_bytes(change(file.read_bytes()))
    else:
        file.unlink()
    blamed = "manifest" if which == "manifest" else file
    assert_verify_blames(blamed)
    assert_verify_blames(blamed, "--quick")
    assert_no_wrong_bytes(pristine, must_fail=True)


def test_swapped_shards_of_equal_size_are_both_named(native):
    first, second, _ = shards_of(native.rename("cut"))
    a, b = first.read_bytes(), second.read_bytes()
    assert len(a) == len(b)
    first.write_bytes(b)
    second.write_bytes(a)
    assert_verify_blames(first, "--quick")
    assert_verify_blames(second)
    refused("convert", "cut", "out", saying=["cut/shard-"])


@pytest.mark.parametrize("which", FILES)
def test_file_of_another_save_is_refused_even_with_equal_values(cut, pristine, which):
    file = file_of(cut, which)
    shutil.copyfile(file_of(pristine / "twin", which), file)
    assert_verify_blames("cut/shard-" if which == "manifest" else file)
    assert_no_wrong_bytes(pristine, must_fail=True)


def damage_tensor(cut, anatomy, name, number):
    offsets = next(offsets for _, offsets, held in regions_of(anatomy, number) if held == name)
    flip_bit(shards_of(cut)[number], offsets[len(offsets) // 2])
    return shards_of(cut)[number]


@pytest.mark.parametrize("ranks", [None, 3])
def test_verify_lists_every_damaged_place_once(cut, anatomy, ranks):
    places = [(str(damage_tensor(cut, anatomy, n, i)), n) for i, n in enumerate(["small", "large"])]
    damage = report("verify", cut, status=1, ranks=ranks)["damage"]
    assert sorted((each["file"], each["name"]) for each in damage) == places


@pytest.mark.parametrize("which", ["manifest", "shard 1"])
def test_cut_off_file_is_named_under_mpirun(cut, which):
    file = file_of(cut, which)
    file.write_bytes(file.read_bytes()[:-1])
    assert_verify_blames(file, ranks=2)


@pytest.mark.parametrize("ranks", [None, 2])
def test_reshard_of_a_damaged_tensor_names_it_and_commits_nothing(cut, anatomy, ranks):
    shard = damage_tensor(cut, anatomy, "large", 1)
    refused("reshard", cut, "out", "--layout", "dp=2", ranks=ranks, saying=[shard, "large"])
    assert not Path("out/manifest").exists()


def test_undamaged_tensors_can_be_rescued(cut, anatomy):
    shard = damage_tensor(cut, anatomy, "large", 0)
    refused("inspect", cut, "--sha256", saying=[shard, "large"])
    shardkeep("convert", cut, "rest.safetensors", "--exclude", "large")
    assert read_tensors("rest.safetensors") == {name: TENSORS[name] for name in ["other", "small"]}


def test_quick_verify_does_not_claim_to_have_read_the_payload(cut, anatomy):
    shard = damage_tensor(cut, anatomy, "large", 0)
    assert "manifest, sizes and indexes" in shardkeep("verify", cut, "--quick").stdout
    text = shardkeep("verify", cut, status=1).stdout
    assert all(phrase in text for phrase in [str(shard), "large", "DAMAGED"])


def test_inspect_warns_of_a_missing_shard(cut):
    shard = shards_of(cut)[1]
    shard.unlink()
    assert str(shard) in shardkeep("inspect", cut).stderr
