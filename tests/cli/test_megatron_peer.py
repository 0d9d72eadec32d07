"""Megatron-Core itself writes what we read, and reads what we write."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from checkpoints import inspected_hashes
from harness import HANG_SECONDS, fixture_file, need_module, refused, report, shardkeep

pytestmark = pytest.mark.peer

BOTH = ["dp_reshardable", "legacy"]
# Megatron cannot save a tied embedding's bucket unless all sizes are multiples of 64.
GPT2 = {"gpt2": True, "hidden": 64, "ffn": 128, "vocabulary": 64}
MODELS = {
    "llama": {"tp": 2, "save": [*BOTH, "dp_zero_gather_scatter"]},
    "buckets": {"pp": 2, "bucket_size": 2000, "last_stage_layers": 1, "save": BOTH},
    "gpt2": GPT2 | {"tp": 2, "pp": 2, "vpp": 2, "engine_order": True, "save": ["dp_reshardable"]},
    "tied": GPT2 | {"tp": 2, "pp": 2, "vpp": 2, "save": ["legacy"]},
    "experts": {"experts": 4, "ep": 2, "pp": 2, "layers": 2, "save": BOTH},
    "local_experts": {"experts": 2, "tp": 2, "layers": 2, "save": ["dp_reshardable"]},
    "plain": {"tp": 2, "pp": 2, "distributed": False, "save": ["legacy"]},
}
SAVED = [f"{name}/{kind}" for name, model in MODELS.items() for kind in model["save"]]
# Each entry names a checkpoint to convert, and gives the settings of the job that then loads it.
LOADS = {
    "llama/dp_reshardable": {"pp": 4},
    "llama/dp_zero_gather_scatter": {"tp": 2},
    "buckets/dp_reshardable": {"pp": 2, "bucket_size": 2000, "last_stage_layers": 1},
    "tied/legacy": GPT2 | {"tp": 4},
    "experts/dp_reshardable": {"experts": 4, "layers": 2, "tp": 2},
    "local_experts/dp_reshardable": {"experts": 2, "layers": 2, "ep": 2},
    "plain/legacy": {"pp": 4, "distributed": False},
}
# A newer Megatron wrote this fixture, and the installed one cannot load its files directly.
FIXTURE = "megatron_distopt_dp_reshardable"
FIXTURE_LOADS = {
    "carried": ({"tp": 2, "random_state": True}, []),
    "without_groups": ({"pp": 2}, ["--layout=pp=2", "--exclude=*.optimizer/shard*"]),
}
ITERATION = "iter_0000007"


def run_job(directory, tasks):
    need_module("megatron")
    job = Path(__file__).with_name("megatron_job.py")
    result = subprocess.run(
        [sys.executable, job, directory, json.dumps(tasks)],
        capture_output=True,
        text=True,
        timeout=HANG_SECONDS,
        check=False,
    )
    assert result.returncode == 0, result.stderr


def layout_of(job):
    return ",".join(f"{axis}={job.get(axis, 1)}" for axis in ["tp", "pp", "ep"])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    run_job(directory, [{"name": name} | model for name, model in MODELS.items()])
    return directory


@pytest.fixture(scope="module")
def loaded(saved, tmp_path_factory):
    directory = tmp_path_factory.mktemp("loaded")
    tasks = []
    for case, job in LOADS.items():
        target = directory / case / "export"
        shardkeep("convert", saved / case, target, "--to", "megatron", "--layout", layout_of(job))
        tasks.append({"name": case, "load": str(target)} | job)
    for case, (job, options) in FIXTURE_LOADS.items():
        target = directory / case / "export"
        source = fixture_file(FIXTURE, "checkpoint")
        shardkeep("convert", source, target, "--to", "megatron", *options)
        tasks.append({"name": case, "load": str(target), "layers": 2} | job)
    run_job(directory, tasks)
    return directory


def live_hashes(saved, case):
    return inspected_hashes(saved / case.split("/")[0] / "live")


def weights_of(hashes):
    return {name: each for name, each in hashes.items() if "optimizer." not in name}


@pytest.mark.parametrize("case", SAVED)
def test_weights_and_optimizer_state_are_what_was_in_memory(saved, case):
    live = live_hashes(saved, case)
    assert weights_of(inspected_hashes(saved / case)) == weights_of(live)
    shardkeep("verify", saved / case)

    shardkeep("convert", saved / case, "named", "--to", "megatron", "--layout", "tp=1")

    assert len(live) == 4 * len(weights_of(live))
    assert inspected_hashes("named") == live


@pytest.mark.parametrize("case", LOADS)
def test_megatron_loads_an_export_with_its_optimizer(saved, loaded, case):
    assert inspected_hashes(loaded / case / "live") == live_hashes(saved, case)


@pytest.mark.parametrize("case", FIXTURE_LOADS)
def test_megatron_resumes_from_the_buckets_of_a_newer_version(loaded, case):
    listed = json.loads(fixture_file(FIXTURE, "expected-per-parameter.json").read_text())["tensors"]
    live = inspected_hashes(loaded / case / "live")
    assert [live[each["name"]][2] for each in listed] == [each["sha256"] for each in listed]


@pytest.mark.parametrize("name", ["llama", "experts"])
def test_legacy_extra_states_have_the_keys_of_torch_dist(saved, name):
    def extra_states(kind):
        objects = report("inspect", saved / name / kind)["objects"]
        return {key for key in objects if "_extra_state" in key}

    assert extra_states("legacy") == extra_states("dp_reshardable") != set()


def edited(saved, case, edit):
    """Returns a copy in which `edit(rank, state)` has changed the files of the legacy layout."""
    torch = need_module("torch")
    shutil.copytree(saved / case, "run")
    for path in Path("run").rglob("model_optim_rng.pt"):
        state = torch.load(path, weights_only=False)
        edit(path.parent.name, state)
        torch.save(state, path)
    return "run"


@pytest.mark.parametrize(
    ("chunk", "key", "named"),
    [
        ("model1", "output_layer.weight", "embedding.word_embeddings.weight"),
        ("model0", "decoder.layers.0.mlp.linear_fc2.bias", "decoder.layers.mlp.linear_fc2.bias"),
    ],
)
def test_verify_finds_replicas_that_disagree(saved, chunk, key, named):
    def edit(rank, state):
        if rank == "mp_rank_01_001":
            state[chunk][key].view(-1)[-1] += 1

    result = shardkeep("verify", edited(saved, "tied/legacy", edit), status=1)
    assert named in result.stdout + result.stderr


@pytest.mark.parametrize(
    "missing",
    ["mp_rank_00_000", "mp_rank_01_001/model_optim_rng.pt", "mp_rank_01_000/distrib_optim.pt"],
)
def test_a_missing_rank_file_is_named(saved, missing):
    shutil.copytree(saved / "tied/legacy", "run")
    Path("run", ITERATION, missing).rename("elsewhere")
    refused("inspect", "run", saying=[missing, "missing"])


@pytest.mark.parametrize(
    ("field", "value", "saying"),
    [("iteration", 6, "different saves"), ("checkpoint_version", 1.0, "checkpoint_version")],
)
def test_a_rank_file_that_does_not_belong_is_refused(saved, field, value, saying):
    def edit(rank, state):
        if rank == "mp_rank_01":
            state[field] = value

    refused("inspect", edited(saved, "llama/legacy", edit), saying=["mp_rank_01", saying])


def pre_core(model, norm):
    """Nests and names a GPT's weights as Megatron did before Megatron-Core."""
    encoder, result = {}, {"language_model": {}}
    renames = {
        "linear_qkv": "query_key_value",
        "linear_proj": "dense",
        "linear_fc1": "dense_h_to_4h",
        "linear_fc2": "dense_4h_to_h",
        "input_layernorm": f"input_{norm}",
        "pre_mlp_layernorm": f"post_attention_{norm}",
        "final_layernorm": f"final_{norm}",
    }
    for name, value in model.items():
        top, *parts = [renames.get(part, part) for part in name.split(".")]
        if name.endswith("_extra_state"):
            continue
        if top == "decoder":
            encoder[".".join(parts)] = value
        elif top == "embedding":
            result["language_model"].setdefault(top, {})[parts[0]] = {"weight": value}
        else:
            result["word_embeddings_for_head"] = {"weight": value}
    result["language_model"]["encoder"] = encoder
    return result


@pytest.mark.parametrize("norm", ["norm", "layernorm"])
def test_names_from_before_megatron_core_become_those_of_torch_dist(saved, norm):
    def edit(_, state):
        for chunk in ["model0", "model1"]:
            state[chunk] = pre_core(state[chunk], norm)

    hashes = inspected_hashes(edited(saved, "tied/legacy", edit))
    assert weights_of(hashes) == weights_of(live_hashes(saved, "tied"))


def test_a_weight_whose_cut_is_unknown_is_left_out_and_named(saved):
    def edit(_, state):
        state["model"]["adapter.weight"] = state["model"]["output_layer.weight"]

    result = shardkeep("inspect", edited(saved, "llama/legacy", edit))
    assert "adapter.weight" in result.stderr
    assert "adapter.weight" not in result.stdout


@pytest.mark.parametrize("differs", [False, True])
def test_an_unknown_name_on_several_ranks_is_a_replica_only_if_it_is_alike(saved, differs):
    torch = need_module("torch")

    def edit(rank, state):
        state["model"]["adapter.weight"] = torch.full([3], float(differs and rank.endswith("1")))

    result = shardkeep("inspect", edited(saved, "experts/legacy", edit))
    assert ("adapter.weight" in result.stderr) == differs
    assert ("adapter.weight" in result.stdout) != differs


@pytest.mark.parametrize(
    "arguments",
    [{"moe_ffn_hidden_size": 7}, {"num_query_groups": 3, "group_query_attention": True}],
)
def test_tp_must_fit_the_groups_and_the_experts(saved, arguments):
    run = edited(saved, "llama/legacy", lambda _, state: vars(state["args"]).update(arguments))
    refused("convert", run, "out", "--to=megatron", "--layout=tp=2", saying=[*arguments][:1])


def test_vocabulary_that_a_tokenizer_decided_is_not_trimmed():
    shardkeep("convert", fixture_file(FIXTURE, "checkpoint"), "null.pt")
    with zipfile.ZipFile("null.pt") as old, zipfile.ZipFile("other.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"NullTokenizer", b"Our_Tokenizer"))
    assert "padding" not in shardkeep("convert", "null.pt", "trimmed", "--to", "hf").stderr
    assert "keeps its padding" in shardkeep("convert", "other.pt", "out", "--to", "hf").stderr


def test_plain_optimizer_state_that_does_not_match_the_weights_is_left_out(saved):
    def edit(rank, state):
        if rank == "mp_rank_01_000":
            state["optimizer"]["fp32_from_fp16_params"][0][1].data += 1

    result = shardkeep("inspect", edited(saved, "plain/legacy", edit))
    assert "mp_rank_01_000 numbers its parameters" in result.stderr
    assert "exp_avg" not in result.stdout
    refused("convert", "run", "out", saying=["'optimizer.state'", "resume"])
    # An export asks only for the configuration, which this job did not store.
    refused("convert", "run", "hf", "--to", "hf", saying=["--config"])


@pytest.mark.parametrize("element", [0, 700])
def test_one_weight_that_is_not_its_master_rounded_stops_the_naming(saved, element):
    def edit(rank, state):
        if rank == "mp_rank_01_000":
            state["model0"]["decoder.layers.0.mlp.linear_fc2.weight"].view(-1)[element] += 1

    run = edited(saved, "tied/legacy", edit)
    saying = ["linear_fc2.weight", "does not match the master weights"]
    refused("convert", run, "out", "--to", "megatron", saying=saying)
    assert not Path("out").exists()
