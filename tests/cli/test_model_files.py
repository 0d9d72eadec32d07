"""Tests which side files a conversion copies, and what an overwrite does to old ones."""

import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest

from checkpoints import (
    files_under,
    framed,
    header_for,
    names_in,
    normal,
    read_tensors,
    small_model,
    write_hf,
    write_safetensors,
)
from harness import download, fixture, need_module, refused, report, shardkeep

MINILM_REVISION = "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
MODEL = small_model()
MODULES = json.dumps([{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}])
NEEDED = {
    "modules.json": MODULES,
    "1_Pooling/config.json": "{}",
    "2_Dense/config.json": "{}",
    "2_Dense/model.safetensors": "the weights of a module",
    "additional_chat_templates/tools.jinja": "tools",
    "sparse_linear.pt": "a head",
    "tokenizer.bin": "pieces",
    "original/tokenizer.model": "pieces",
    "code/__init__.py": "",
    "größe.txt": "any name",
    "README.md": "a card",
    # Megatron, Lightning and the native format have files of these names.
    "metadata.json": "{}",
    "meta.pt": "mine",
    "manifest": "mine",
}
LEFT_OUT = [
    *[".env", ".git/config", "code/.cache/token", "code/__pycache__/a.pyc"],
    *["train.log", "runs/one/events.out.tfevents.1", "wandb/run/config.yaml"],
    *["optimizer.pt", "scheduler.pt", "rng_state_3.pth", "trainer_state.json", "training_args.bin"],
    *["checkpoint-50/config.json", "global_step5/state.pt", "saved/__0_0.distcp", "saved/a.json"],
    *["pytorch_model.bin", "tf_model.h5", "flax_model.msgpack", "model.fp16.safetensors"],
    *["toy.Q4_0.gguf", "onnx/config.json", "openvino/a.xml", "original/consolidated.00.pth"],
    *["venv/pyvenv.cfg", "venv/lib/site.py"],
]


def write(directory, files):
    for name, text in files.items():
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).write_text(text)
    return Path(directory)


def beside_weights(directory):
    """Returns the text of each file other than the weights and the configuration."""
    files = files_under(directory)
    return {
        name: data.decode()
        for name, data in files.items()
        if name != "config.json" and not name.startswith(("model.", "model-"))
    }


def model(path, files, seed=0, **config):
    return write(write_hf(path, small_model(seed), **config), files)


def export(source, *options, target="out"):
    return shardkeep("convert", source, target, "--to", "hf", *options)


def refused_unchanged(*arguments, saying):
    before = files_under(".")
    refused(*arguments, saying=saying)
    refused(*arguments, "--dry-run", saying=saying)
    assert files_under(".") == before


@pytest.mark.parametrize("to", ["hf", "shardkeep", "torch", "dcp", "hdf5", "deepspeed-universal"])
def test_files_come_back_from_every_format(to):
    files = NEEDED | {"adapter_config.json": "{}", "adapter_model.safetensors": "an adapter"}
    model("in", files | dict.fromkeys(LEFT_OUT, "no part of it"))
    assert "warning" not in shardkeep("convert", "in", "between", "--to", to).stderr
    export("between")
    assert beside_weights("out") == files
    shardkeep("diff", "in", "out", "--include", "files/*", "--include", "*.weight")


def test_files_come_back_from_megatron_and_survive_an_overwrite():
    shutil.copytree(fixture("hf_llama_gqa"), "in", copy_function=shutil.copyfile)
    write("in", NEEDED | {"common.pt": "mine"})
    shardkeep("convert", "in", "run", "--to", "megatron")
    shardkeep("convert", "run", "run", "--to", "megatron", "--overwrite")
    export("run")
    assert beside_weights("out") == beside_weights("in")
    write("run/release", {"1_Pooling/notes.tmp": "mine"})
    arguments = ["convert", "in", "run", "--to", "megatron", "--overwrite"]
    refused_unchanged(*arguments, saying=["1_Pooling/notes.tmp"])


@pytest.mark.parametrize("to", ["dcp", "deepspeed-universal"])
def test_files_come_back_without_a_configuration(to):
    (model("in", NEEDED) / "config.json").unlink()
    shardkeep("convert", "in", "between", "--to", to)
    shardkeep("convert", "between", "between", "--to", to, "--overwrite")
    objects = report("inspect", "between")["objects"]
    assert {name[6:] for name in objects if name.startswith("files/")} == NEEDED.keys()


def test_diff_names_a_file_that_differs_or_is_missing():
    model("a", {"1_Pooling/config.json": "{}", "README.md": "a card"})
    model("b", {"1_Pooling/config.json": "{ }", "train.log": "ignored"})
    differences = report("diff", "a", "b", status=1)["differences"]
    assert {each["name"]: each["kind"] for each in differences} == {
        "files/1_Pooling/config.json": "values",
        "files/README.md": "only_in_a",
    }


def test_copies_of_the_weights_are_known_by_their_contents():
    model("in", {})
    write_safetensors("in/ema.safetensors", small_model(1))
    write_safetensors("in/value_head.safetensors", {"weight": normal(1, 8)})
    for target, to in [("in/copy.pt", "torch"), ("in/native", "shardkeep"), ("in/bf16", "hf")]:
        shardkeep("convert", "in", target, "--to", to)
        shardkeep("convert", "in", target, "--to", to, "--overwrite")
        shardkeep("diff", "in", target, "--include", "files/*")
    export("in")
    assert names_in("out") == ["config.json", "model.safetensors", "value_head.safetensors"]


def test_links_are_followed_but_not_in_circles():
    source = model("in", {"sub/file.txt": "text"})
    write("elsewhere", {"pooling/config.json": "{}", "blob": "terms"})
    links = {"LICENSE": "../elsewhere/blob", "1_Pooling": "../elsewhere/pooling"}
    links |= {"here": ".", "up": "..", "sub/back": "../sub", "root": "/", "gone": "nowhere"}
    links |= {"self": "self"}
    for name, target in links.items():
        (source / name).symlink_to(target)
    os.mkfifo(source / "pipe")
    export(source)
    expected = {"LICENSE": "terms", "1_Pooling/config.json": "{}", "sub/file.txt": "text"}
    assert beside_weights("out") == expected

    write(source, {"modules.json": MODULES})
    (source / "2_Dense").symlink_to("nowhere")
    refused("convert", source, "other", saying=["2_Dense", "missing"])


@pytest.mark.slow
@pytest.mark.usefixtures("_remove_files_afterwards")
def test_large_file_is_streamed(source):
    with open(model("base", {}) / "language_model.arpa", "wb") as file:
        file.truncate(300 << 20)
    limit = ["--max-memory", "96MiB"]
    shardkeep("convert", source, "between.pt", "--config", "base", *limit)
    export("between.pt", *limit)
    assert Path("out/language_model.arpa").stat().st_size == 300 << 20


@pytest.mark.parametrize("name", ["../escape", "model.safetensors", ".metadata", "a//b"])
@pytest.mark.parametrize("to", ["hf", "dcp"])
def test_name_from_a_checkpoint_neither_escapes_nor_collides(name, to):
    shardkeep("convert", model("in", {}), "in.pt")
    with zipfile.ZipFile("in.pt", "a") as archive:
        archive.writestr(f"archive/files/{name}", "planted")
    shardkeep("convert", "in.pt", "deep/out", "--to", to)
    assert names_in("deep") == ["out"]
    assert b"planted" not in files_under("deep").values()
    shardkeep("diff", "in", "deep/out", "--exclude", f"files/{name}")


def test_file_that_is_also_a_directory_is_refused():
    shardkeep("convert", model("in", {}), "in.pt")
    with zipfile.ZipFile("in.pt", "a") as archive:
        archive.writestr("archive/files/config.json/inner", "planted")
    refused_unchanged("convert", "in.pt", "out", "--to", "hf", saying=["config.json", "--exclude"])


def test_one_file_of_weights_cannot_drop_a_module():
    model("in", NEEDED)
    refused_unchanged("convert", "in", "out.safetensors", saying=["2_Dense", "--exclude"])
    shardkeep("convert", "in", "out.safetensors", "--exclude", "files/*")


def test_given_directory_holds_the_source_and_the_target():
    write("base", NEEDED | {"config.json": '{"model_type": "toy"}'})
    write_safetensors("base/trained.safetensors", MODEL)
    write_safetensors("base/earlier.safetensors", small_model(1))
    for _ in range(2):
        result = export("base/trained.safetensors", "--config=base", "--overwrite", target="base/a")
        assert beside_weights("base/a") == NEEDED
    assert "'README.md'" in result.stderr


def test_given_tokenizer_replaces_the_sources_and_leaves_it_its_modules():
    own = {"tokenizer.json": "own", "added_tokens.json": "own", "chat_template.jinja": "own"}
    kept = {"2_Dense/pytorch_model.bin": "trained", "generation_config.json": "{}"}
    model("in", own | kept)
    given = {"spiece.model": "given", "tokenizer_config.json": "{}"}
    adapter = {"adapter_config.json": "{}", "adapter_model.bin": "for other weights"}
    model("base", given | adapter | {"2_Dense/model.safetensors": "untrained"})
    export("in", "--config", "base")
    assert beside_weights("out") == given | kept

    Path("base/spiece.model").unlink()
    arguments = ["convert", "in", "mixed", "--to", "hf", "--config", "base"]
    refused_unchanged(*arguments, saying=["tokenizer_config.json", "vocabulary"])


@pytest.mark.parametrize("marker", ["pyproject.toml", ".bashrc"])
@pytest.mark.parametrize("role", ["given", "checkpoint"])
def test_project_or_home_gives_only_what_the_model_loads(source, marker, role):
    shardkeep("convert", source, "work", "--to", "dcp")
    config = {"model_type": "toy", "auto_map": {"AutoModel": "modeling_toy.Toy"}}
    loaded = {name: NEEDED[name] for name in ["modules.json", "1_Pooling/config.json"]}
    loaded |= {"vocab.txt": "a", "modeling_toy.py": "from .layers import Block", "layers.py": ""}
    unrelated = dict.fromkeys([marker, "train.py", "keys.txt", "data/patients.csv"], "private")
    write("work", loaded | unrelated | {"config.json": json.dumps(config)})
    result = export(source, "--config", "work") if role == "given" else export("work")
    assert beside_weights("out") == loaded
    assert "'data'" in result.stderr


OLD_MODEL = {
    "tokenizer.json": "old",
    "special_tokens_map.json": "old",
    "chat_template.jinja": "old",
    "additional_chat_templates/tools.jinja": "old",
    "generation_config.json": "old",
    "adapter_config.json": "old",
    "adapter_model.safetensors": "old",
    "modules.json": MODULES,
    "1_Pooling/config.json": "old",
    "2_Dense/model.safetensors": "old",
}
USERS = {"notes.txt": "mine", "eval/scores.json": "mine", "2_Dense/notes.txt": "mine", ".env": "a"}


@pytest.mark.parametrize(("old", "new"), [("hf", "hf"), ("dcp", "hf"), ("hf", "shardkeep")])
def test_no_old_file_overrides_the_new_model(old, new):
    shardkeep("convert", model("old", OLD_MODEL), "out", "--to", old)
    write("out", USERS)
    files = {"vocab.txt": "new", "tokenizer_config.json": "new", "2_Dense/pytorch_model.bin": "new"}
    shardkeep("convert", model("new", files, seed=1), "out", "--to", new, "--overwrite")
    assert read_tensors("out") == small_model(1)
    assert not {"1_Pooling", "additional_chat_templates"} & set(names_in("out"))
    if new == "hf":
        assert beside_weights("out") == files | USERS
    else:
        assert {name for name in files_under("out") if "shard" not in name} == {"manifest", *USERS}


def test_conversion_in_place_leaves_the_users_files_as_they_are():
    source = model("in", NEEDED | {"original/consolidated.00.pth": "stays", "run.sh": "true"})
    (source / "run.sh").chmod(0o755)
    (source / "manifest").unlink()
    before = beside_weights(source)
    for to in ["hf", "shardkeep", "hf"]:
        shardkeep("convert", source, source, "--to", to, "--overwrite")
    assert beside_weights(source) == before
    assert os.access(source / "run.sh", os.X_OK)


def test_overwrite_writes_nothing_through_a_link():
    write("shared", {"config.json": "shared"})
    (model("out", {}) / "1_Pooling").symlink_to("../shared")
    export(model("in", {"1_Pooling/config.json": "new"}), "--overwrite")
    assert beside_weights("out") == {"1_Pooling/config.json": "new"}
    assert files_under("shared") == {"config.json": b"shared"}


@pytest.mark.parametrize("change", [{"vocab_size": 12}, {"model_type": "other"}])
def test_only_tokenizer_stays_or_stops_the_overwrite(change):
    tokenizer = {"spiece.model": "only", "chat_template.jinja": "only"}
    model("out", tokenizer)
    export(model("same", {}, seed=1), "--overwrite")
    assert beside_weights("out") == tokenizer
    other = model("other", {}, **change)
    refused_unchanged("convert", other, "out", "--to", "hf", "--overwrite", saying=["tokenizer"])


@pytest.mark.parametrize("name", ["adapter_config.json", "README.md"])
def test_file_in_the_way_outside_a_model_stops_the_overwrite(name):
    write("out", {name: "mine"})
    source = model("in", {"README.md": "a card"})
    refused_unchanged("convert", source, "out", "--to", "hf", "--overwrite", saying=[name])


@pytest.mark.parametrize("to", ["torch", "dcp", "hdf5", "shardkeep", "deepspeed-universal"])
def test_safetensors_metadata_is_carried_or_named(to):
    metadata = {"format": "pt", "ss_network_alpha": "8", "ünï": 'a "b"\n'}
    header = header_for({"w": ("F32", [1])}) | {"__metadata__": metadata}
    Path("in.safetensors").write_bytes(framed(header) + bytes(4))
    notes = shardkeep("convert", "in.safetensors", "between", "--to", to).stderr
    if to == "deepspeed-universal":
        assert "ss_network_alpha" in notes
    else:
        shardkeep("convert", "between", "back.safetensors")
        assert report("inspect", "back.safetensors")["metadata"] == metadata


@pytest.mark.peer
def test_real_sentence_transformer_gives_the_same_embeddings(torch):
    library = need_module("sentence_transformers")
    names = ["config.json", "model.safetensors", "modules.json", "1_Pooling/config.json"]
    names += ["sentence_bert_config.json", "config_sentence_transformers.json", "tokenizer.json"]
    names += ["tokenizer_config.json", "special_tokens_map.json", "vocab.txt"]
    snapshot = download("sentence-transformers/all-MiniLM-L6-v2", MINILM_REVISION, names)
    # The long text is cut where sentence_bert_config.json says.
    texts = ["A checkpoint holds tensors.", " ".join(map(str, range(400)))]

    def embeddings(path):
        return library.SentenceTransformer(str(path), device="cpu").encode(texts).tolist()

    shardkeep("convert", snapshot, "native")
    assert "warning" not in export("native").stderr
    assert embeddings("out") == embeddings(snapshot)

    with_dense = library.SentenceTransformer("out", device="cpu")
    with_dense.append(library.sentence_transformer.modules.Dense(384, 8))
    with_dense.save("dense", create_model_card=False)
    shardkeep("convert", "dense", "dense.pt")
    export("dense.pt", "--overwrite")
    assert embeddings("out") == with_dense.encode(texts).tolist()
    export("native", "--overwrite")
    assert embeddings("out") == embeddings(snapshot)
