"""Tests targets whose names suggest another format, and sound but unusual files and runs."""

import argparse
import collections
import pickle
import tarfile
import zipfile
from pathlib import Path

import pytest

from checkpoints import names_in, read_tensors, shards_of, small_model
from harness import need_module, refused, report, shardkeep


def test_extension_chooses_the_format(source):
    shardkeep("convert", source, "w.pth.tar")
    assert report("inspect", "w.pth.tar")["format"] == "torch"


@pytest.mark.parametrize(
    ("target", "saying"),
    [
        (["w.Q4.GGUF"], ".gguf"),
        (["w.safetensors", "--to", "torch"], "--to"),
    ],
)
def test_misleading_extension_is_refused(source, target, saying):
    refused("convert", source, *target, saying=[saying])
    assert names_in(".") == [source.name]


def test_native_checkpoint_with_an_extension_stays_native(source):
    shardkeep("convert", source, "last.ckpt", "--to", "shardkeep")
    shardkeep("convert", "last.ckpt", "last.ckpt", "--overwrite")
    assert read_tensors("last.ckpt") == small_model()


class Table(dict):
    pass


def objects_pickled(value, protocol):
    with zipfile.ZipFile(f"{protocol}.pt", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(value, protocol))
    return report("inspect", f"{protocol}.pt")["objects"]


@pytest.mark.parametrize("protocol", [0, 1])
def test_early_protocols_give_the_values_of_the_later_ones(protocol):
    shared = [1.5, None]
    value = {
        "numbers": [True, False, 0, -1, 128, 2**31, -(2**63), 2**63, -(2**70), 10**30],
        "floats": [0.1, -1e300, 5e-324, float("inf"), float("nan")],
        "text": ["", "a\\u0041\n\r\0", "größe 模型 😀", "x" * 5000],
        "bytes": b"\0\xff",
        "shared": (shared, shared, ()),
        "set": {3},
        "ordered": collections.OrderedDict(a=1),
        "args": argparse.Namespace(lr=0.1),
        "table": Table(a=1),
    }
    assert objects_pickled(value, protocol) == objects_pickled(value, 2)


def test_sound_files_of_other_kinds_are_not_called_damaged():
    Path("plain.pt").write_bytes(pickle.dumps({"a": [1]}, 0))
    refused("verify", "plain.pt", saying=["plain pickle"])
    with tarfile.open("packed.pth", "w") as archive:
        archive.add("plain.pt")
    refused("verify", "packed.pth", saying=["tar archive"])
    with zipfile.ZipFile("keys.pt", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"a.b": 1, "a": {"b": 2}}))
    refused("verify", "keys.pt", saying=["'a.b'"])


@pytest.mark.peer
@pytest.mark.parametrize("is_zip", [True, False])
def test_torch_files_in_early_protocols(torch, is_zip):
    module = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    state = {"weights": module.state_dict(), "module": module, "step": 2**40}
    for protocol in [0, 1, 2]:
        options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
        torch.save(state, f"{protocol}.pt", **options)
    shardkeep("diff", "1.pt", "2.pt")
    refused("verify", "0.pt", saying=["protocol 0"])


@pytest.mark.peer
def test_parameters_of_early_versions_of_torch(torch):
    class Reduced:
        def __init__(self, *parts):
            self.parts = parts

        def __reduce__(self):
            return self.parts

    a, b = torch.randn(2, 3).t(), torch.randn(4)
    parameter = torch.nn.Parameter
    old = {
        "a": Reduced(parameter, (a, False)),
        "b": Reduced(parameter, (), (b, None, None, True, False)),
    }
    torch.save({"model": old}, "old.pt")
    torch.save({"model": {"a": a, "b": b}}, "new.pt")
    assert shardkeep("diff", "old.pt", "new.pt").stderr == ""


def test_hdf5_groups_are_read_to_the_stated_depth():
    with need_module("h5py").File("in.h5", "w") as file:
        group = file
        for _ in range(1000):
            group = group.create_group("g")
        group["w"] = [1.0]
        file.flush()
        Path("deepest.h5").write_bytes(Path("in.h5").read_bytes())
        group.create_group("g")
    assert [each["name"] for each in report("inspect", "deepest.h5")["tensors"]] == [
        "g." * 1000 + "w"
    ]
    refused("verify", "in.h5", saying=["nested", "1000"])


def test_hdf5_dataset_behind_many_soft_links_is_read():
    h5py = need_module("h5py")
    with h5py.File("in.h5", "w") as file:
        for i in range(20):
            file[f"g{i}/next"] = h5py.SoftLink(f"/g{i + 1}")
        file["g20/w"] = [1.0]
    assert shardkeep("verify", "in.h5").stderr == ""
    assert len(report("inspect", "in.h5")["tensors"]) == 21


@pytest.fixture
def old_step(source):
    for step in [1, 2]:
        shardkeep("convert", source, f"run/step-{step:08}")
    return Path("run/step-00000001")


@pytest.mark.parametrize("name", ["manifest", "pending-0123456789abcdef", "shard"])
def test_prune_does_not_claim_a_step_that_it_cannot_remove(old_step, name):
    path = shards_of(old_step)[0] if name == "shard" else old_step / name
    path.unlink(missing_ok=True)
    (path / "mine").mkdir(parents=True)
    before = names_in(old_step)
    result = shardkeep("prune", "run", "--keep", "1", status=None)
    assert "removed 1" not in result.stdout
    assert name in result.stdout + result.stderr
    assert names_in(old_step) == before


def test_prune_says_what_stays_of_a_removed_step(old_step):
    (shard,) = shards_of(old_step)
    shard.symlink_to(shard.rename("elsewhere.h5").absolute())
    (old_step / "eval.json").touch()
    size = (old_step / "manifest").stat().st_size
    listing = shardkeep("prune", "run", "--keep", "1").stdout
    assert f"removed 1 of 2 steps, {size} B" in listing
    assert "its directory stays" in listing
