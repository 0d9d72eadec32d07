"""PyTorch reads our torch.save files and distributed checkpoints, and we read PyTorch's."""

import argparse
import collections
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from checkpoints import INDEX, every_dtype, names_in, read_tensors, write_safetensors
from harness import HANG_SECONDS, fixture, need_module, refused, report, shardkeep

pytestmark = [
    pytest.mark.peer,
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:TypedStorage"),
]


@pytest.fixture(scope="module")
def dcp(torch):
    need_module("torch.distributed.checkpoint.format_utils")
    return need_module("torch.distributed.checkpoint")


def comparable(value, order=list):
    """Returns `value` with its tensors as bytes. Containers keep their types and their order."""
    if hasattr(value, "untyped_storage"):
        flat = value.detach().resolve_conj().resolve_neg().contiguous().reshape(-1).clone()
        return value.dtype, value.shape, bytes(flat.untyped_storage())
    if isinstance(value, dict):
        return [(key, comparable(value[key], order)) for key in order(value)]
    if isinstance(value, list | tuple):
        return type(value), [comparable(item, order) for item in value]
    return type(value), value


def dcp_job(*args):
    need_module("torch")
    command = [sys.executable, Path(__file__).with_name("dcp_job.py"), *map(str, args)]
    subprocess.run(command, check=True, timeout=HANG_SECONDS)


@pytest.fixture
def training(torch):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Embedding(9, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 9)
    )
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5])
    model(torch.arange(5)).square().sum().backward()
    optimizer.step()
    return model, optimizer, scheduler


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("protocol", [2, 5])
def test_state_comes_back_nested_as_it_was_after_a_reshard(torch, training, legacy, protocol):
    state = dict(
        zip(["model", "optimizer", "scheduler"], (x.state_dict() for x in training), strict=True)
    )
    state["other"] = (torch.get_rng_state(), {}, [], b"\0\xff", {3}, 2**70, 1j, bytearray(b"a"))
    state["types"] = [
        torch.bfloat16,
        torch.device("cpu"),
        torch.Size([2]),
        collections.Counter("aa"),
    ]
    torch.save(state, "in.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=not legacy)
    shardkeep("reshard", "in.pt", "cut", "--layout", "dp=3")
    assert shardkeep("convert", "cut", "out.pt").stderr == ""
    shardkeep("diff", "in.pt", "out.pt")
    assert zipfile.ZipFile("out.pt").testzip() is None
    for mmap in [False, True]:
        loaded = torch.load("out.pt", weights_only=True, mmap=mmap)
        assert comparable(loaded) == comparable(state)
    assert loaded["model"]["0.weight"].data_ptr() == loaded["model"]["2.weight"].data_ptr()
    for part, key in zip(training, loaded, strict=False):
        part.load_state_dict(loaded[key])


def test_optimizer_comes_back_from_dcp_with_its_integer_keys(torch, dcp, training):
    state = {"optimizer": training[1].state_dict(), "pair": (torch.ones(1), 2)}
    torch.save(state, "in.pt")
    shardkeep("convert", "in.pt", "between", "--to", "dcp")
    shardkeep("convert", "between", "out.pt")
    assert comparable(torch.load("out.pt")) == comparable(state)
    dcp.format_utils.dcp_to_torch_save("between", "theirs.pt")
    shardkeep("diff", "in.pt", "theirs.pt")


def test_lightnings_file_beside_dcp_keeps_its_nesting(torch, dcp):
    state, small = {"state_dict": {"a.weight": torch.ones(2)}}, {"loops": {"fit": {"epoch": 3}}}
    dcp.save(state, checkpoint_id="in")
    torch.save(small, "in/meta.pt")
    shardkeep("convert", "in", "out.pt")
    assert comparable(torch.load("out.pt")) == comparable(state | small)


@pytest.mark.parametrize("key", ["opt", "optimizer_G", "g_optim", "sgd", None])
@pytest.mark.parametrize("kind", ["AdamW", "Adagrad", "NAdam"])
def test_cast_spares_an_optimizer_under_any_key(torch, key, kind):
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = getattr(torch.optim, kind)([weight])
    weight.grad = torch.full([3], 0.3)
    optimizer.step()
    state = {key: optimizer.state_dict()} if key else optimizer.state_dict()
    torch.save(state | {"w": weight}, "in.pt")
    shardkeep("convert", "in.pt", "out.pt", "--dtype", "bf16")
    assert comparable(torch.load("out.pt")) == comparable(state | {"w": weight.bfloat16()})


@pytest.mark.parametrize("keys", [["model"], ["app", "model"], ["net"], ["state_dict"]])
@pytest.mark.parametrize("own", ["model.", "encoder."])
def test_dicts_around_a_state_dict_are_none_of_its_names(torch, dcp, keys, own):
    state = weights = {f"{own}{i}.weight": torch.ones(2) * i for i in range(3)}
    for key in reversed(keys):
        state = {key: state}
    dcp.save(state, checkpoint_id="in")
    Path("config.json").write_text('{"model_type": "unheard-of"}')
    shardkeep("convert", "in", "out", "--to", "hf", "--config", "config.json")
    assert read_tensors("out").keys() == weights.keys()


def test_of_several_state_dicts_only_the_model_is_taken_unasked(torch):
    small, large = ({f"{i}.weight": torch.ones(2) * n for i in range(n)} for n in [2, 5])
    Path("config.json").write_text('{"model_type": "unheard-of"}')
    options = ["--to", "hf", "--config", "config.json"]
    torch.save({"teacher": large, "ema": {"model": large}, "model": small}, "in.pt")
    shardkeep("convert", "in.pt", "out", *options)
    assert read_tensors("out").keys() == small.keys()
    torch.save({"net": small, "net_ema": large}, "in.pt")
    refused("convert", "in.pt", "chosen", *options, saying=["'net.', 'net_ema.'", "--include"])
    shardkeep("convert", "in.pt", "chosen", *options, "--include", "net.*")
    shardkeep("diff", "out", "chosen")


def test_state_of_pytorchs_manual_becomes_a_universal_checkpoint(torch, dcp):
    moments = {"exp_avg": torch.ones(2), "exp_avg_sq": torch.ones(2), "step": torch.tensor(3.0)}
    app = {"model": {"a.weight": torch.ones(2)}, "optim": {"state": {"a.weight": moments}}}
    dcp.save({"app": app}, checkpoint_id="in")
    shardkeep("convert", "in", "out", "--to", "deepspeed-universal")
    names = {each["name"] for each in report("inspect", "out")["tensors"]}
    assert names >= {"model.a.weight", "optimizer.exp_avg.a.weight"}


def test_selection_keeps_what_is_left_of_the_nesting(torch):
    one = torch.ones(1)
    torch.save({"model": {"a": one}, "list": [one * 2, one * 3], "step": 4}, "in.pt")
    shardkeep("convert", "in.pt", "out.pt", "--exclude", "list.0", "--rename", "model.=")
    assert comparable(torch.load("out.pt")) == comparable(
        {"list": {1: one * 3}, "step": 4, "a": one}
    )


def test_bare_tensor_stays_bare(torch):
    torch.save(torch.arange(3), "in.pt")
    shardkeep("convert", "in.pt", "out.pt")
    assert torch.load("out.pt").tolist() == [0, 1, 2]


def test_every_dtype_goes_both_ways(torch, dcp, load_file):
    tensors = {name: each for name, each in every_dtype().items() if not name.startswith("F6")}
    write_safetensors("in.safetensors", tensors)
    expected = comparable(dict(sorted(load_file("in.safetensors").items())))
    shardkeep("convert", "in.safetensors", "ours.pt")
    loaded = torch.load("ours.pt", weights_only=True)
    assert comparable(dict(sorted(loaded.items()))) == expected
    shardkeep("convert", "in.safetensors", "ours", "--to", "dcp", "--layout", "dp=3")
    dcp.format_utils.dcp_to_torch_save("ours", "through.pt")
    torch.save(loaded, "theirs.pt")
    dcp.save(loaded, checkpoint_id="theirs")
    for path in ["through.pt", "theirs.pt", "theirs"]:
        shardkeep("diff", "in.safetensors", path)


def test_classes_become_plain_dicts_that_load_safely(torch):
    torch.save({"args": argparse.Namespace(lr=0.5)}, "in.pt")
    assert "'args'" in shardkeep("convert", "in.pt", "out.pt").stderr
    assert torch.load("out.pt", weights_only=True)["args"] == {
        "__shardkeep_type__": "argparse.Namespace",
        "value": {"state": {"lr": 0.5}},
    }


@pytest.mark.parametrize(
    "case", ["torch_zip_train", "lightning", "megatron_tp2_pp2", "deepspeed_zero3"]
)
def test_export_of_a_fixture_loads_with_weights_only(torch, case):
    shardkeep("convert", fixture(case), "out.pt")
    torch.save(torch.load("out.pt", weights_only=True), "again.pt")
    shardkeep("convert", fixture(case), "direct.safetensors")
    shardkeep("convert", "again.pt", "again.safetensors")
    assert read_tensors("again.safetensors").items() >= read_tensors("direct.safetensors").items()


def test_pickled_module_gives_its_state_dict(torch, training, load_file):
    model = training[0]
    model.register_buffer("scratch", torch.ones(2), persistent=False)
    torch.save(model, "in.pt")
    shardkeep("convert", "in.pt", "out.safetensors")
    assert dict(comparable(load_file("out.safetensors"))) == dict(comparable(model.state_dict()))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_that_are_not_dense_are_named(torch):
    dense = torch.eye(2)
    state = {"dense": dense, "sparse": dense.to_sparse(), "meta": dense.to("meta")}
    state["quantized"] = torch.quantize_per_tensor(dense, 0.1, 0, torch.qint8)
    for modern in [False, True]:
        torch.save(state, "in.pt", _use_new_zipfile_serialization=modern)
        result = shardkeep("inspect", "in.pt", "--json")
        assert [each["name"] for each in json.loads(result.stdout)["tensors"]] == ["dense"]
        assert all(f"left out '{name}'" in result.stderr for name in list(state)[1:])


def test_file_saved_without_checksums_says_so(torch):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.ones(3)}, "in.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert report("verify", "in.pt")["checked"] == "structure only"


def test_more_than_65535_storages_use_zip64(torch):
    one = torch.ones(1)
    need_module("safetensors.torch").save_file(
        {str(i): one * i for i in range(66_000)}, "in.safetensors"
    )
    shardkeep("convert", "in.safetensors", "out.pt")
    reader = torch._C.PyTorchFileReader("out.pt")
    assert len(reader.get_all_records()) > 66_000
    assert reader.get_record("data/65999") == (one * 65999).numpy().tobytes()
    shardkeep("diff", "in.safetensors", "out.pt")


@pytest.mark.large
@pytest.mark.usefixtures("_remove_files_afterwards")
def test_files_of_more_than_4_gib_go_both_ways(torch):
    huge = torch.zeros(2**32 + 8, dtype=torch.uint8)
    marks = [0, 2**31, 2**32 - 1, 2**32, 2**32 + 7]
    huge[marks] = torch.arange(1, 6, dtype=torch.uint8)
    torch.save({"huge": huge, "tail": torch.arange(3)}, "in.pt")
    del huge
    shardkeep("convert", "in.pt", "out.pt", "--max-memory", "256MiB")
    loaded = torch.load("out.pt", weights_only=True, mmap=True)
    assert loaded["huge"][marks].tolist() == [1, 2, 3, 4, 5]
    assert loaded["tail"].tolist() == [0, 1, 2]
    assert zipfile.ZipFile("out.pt").testzip() is None


@pytest.mark.parametrize("shards", [1, 3])
def test_directory_of_pickled_weights_is_a_hugging_face_model(torch, load_file, shards):
    original = fixture("hf_gpt2")
    weights = load_file(original / "model.safetensors")
    Path("old").mkdir()
    for file in original.glob("*config.json"):
        Path("old", file.name).write_bytes(file.read_bytes())
    files = [f"pytorch_model-{i + 1:05}-of-{shards:05}.bin" for i in range(shards)]
    files = files if shards > 1 else ["pytorch_model.bin"]
    places = {name: files[i % shards] for i, name in enumerate(weights)}
    for file in files:
        torch.save({name: weights[name] for name in weights if places[name] == file}, f"old/{file}")
    if shards > 1:
        Path("old/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    shardkeep("diff", original, "old")
    if shards > 1:
        Path("old", files[1]).rename("aside")
        refused("inspect", "old", saying=[files[1], "missing"])
        Path("aside").rename(f"old/{files[1]}")
    shardkeep("convert", "old", "old", "--to", "hf", "--overwrite")
    assert names_in("old") == [name for name in names_in(original) if name != INDEX]
    shardkeep("diff", original, "old")


def test_model_exported_as_a_torch_file_has_no_extra_keys(torch, load_file):
    shardkeep("convert", fixture("hf_gpt2"), "model.pt")
    assert (
        torch.load("model.pt").keys() == load_file(fixture("hf_gpt2") / "model.safetensors").keys()
    )


def test_lightning_resumes_from_our_copy_of_its_checkpoint(torch):
    lightning = need_module("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 1)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    def fit(epochs, start=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            max_epochs=epochs, enable_checkpointing=False, accelerator="cpu", **quiet
        )
        task = Task()
        trainer.fit(task, torch.utils.data.DataLoader(torch.ones(2, 3)), ckpt_path=start)
        trainer.save_checkpoint(f"{epochs}.ckpt")
        return comparable(task.state_dict()), trainer.global_step

    fit(1)
    shardkeep("reshard", "1.ckpt", "cut", "--layout", "dp=2")
    shardkeep("convert", "cut", "copy.ckpt", "--to", "torch")
    assert fit(2, "copy.ckpt") == fit(2, "1.ckpt")


def test_dcp_to_torch_agrees_with_pytorchs_own_converter(torch, dcp):
    source = fixture("dcp_2d_torch2_13")
    dcp.format_utils.dcp_to_torch_save(source, "theirs.pt")
    shardkeep("convert", source, "ours.pt")
    # PyTorch's file lists the keys in the order in which PyTorch loaded them.
    ours, theirs = (comparable(torch.load(f"{side}.pt"), sorted) for side in ["ours", "theirs"])
    assert ours == theirs


def test_fsdp_saves_on_three_ranks_and_loads_our_export_on_two():
    dcp_job("save", "theirs", 3, "saved.safetensors")
    shardkeep("diff", "theirs", "saved.safetensors")
    shardkeep("convert", "theirs", "between.pt")
    shardkeep("convert", "between.pt", "ours", "--to", "dcp", "--layout", "dp=4", ranks=2)
    assert len(names_in("ours")) == 5
    shardkeep("diff", "theirs", "ours")
    dcp_job("load", "ours", 2, "loaded.safetensors")
    shardkeep("diff", "saved.safetensors", "loaded.safetensors")


def test_ranks_that_saved_without_collectives_are_joined():
    dcp_job("save-alone", "alone", 3, "saved.safetensors")
    shardkeep("diff", "alone", "saved.safetensors")
    shardkeep("verify", "alone")
    Path("alone/__2.metadata").unlink()
    refused("inspect", "alone", saying=["__2.metadata", "missing"])
    for file in Path("alone").glob("__2_*"):
        file.unlink()
    refused("inspect", "alone", saying=["stored nowhere"])


def test_dicts_that_old_versions_left_nested_are_read(torch, dcp, monkeypatch):
    """PyTorch up to 2.3 pickled a dict without tensors whole, and can still flatten that way."""
    monkeypatch.setattr(dcp._version, "_derived_version", "2_3")
    state = {"model": {"w": torch.eye(3)}, "loader": {"epoch": 2, "seen": {"a": 5, "b": [1, 2]}}}
    dcp.save(state, checkpoint_id="old")
    assert "loader" in dcp.FileSystemReader("old").read_metadata().state_dict_metadata
    shardkeep("convert", "old", "out.pt")
    loaded = torch.load("out.pt")
    assert loaded["loader"] == state["loader"]
    assert loaded["model"]["w"].equal(torch.eye(3))


def test_metadata_in_the_form_of_old_versions_is_read(torch, dcp):
    """Early versions of PyTorch had fewer fields, and kept tensor properties in another module."""
    dcp.save({"w": torch.eye(3), "args": argparse.Namespace(), "step": 7}, checkpoint_id="old")
    metadata = pickle.loads(Path("old/.metadata").read_bytes())
    for field in ["storage_meta", "version", "planner_data"]:
        delattr(metadata, field)
    old = pickle.dumps(metadata, 2).replace(
        b"checkpoint.metadata\nTensorProperties",
        b"_shard.sharded_tensor.metadata\nTensorProperties",
    )
    Path("old/.metadata").write_bytes(old)
    shardkeep("convert", "old", "out.pt")
    loaded = torch.load("out.pt")
    assert (loaded["w"].tolist(), loaded["step"]) == (torch.eye(3).tolist(), 7)
