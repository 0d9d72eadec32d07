"""Tests Megatron's run directories, optimizer buckets and exports on the fixtures."""

import json
from pathlib import Path

import pytest

from checkpoints import expected_hashes, inspected_hashes, names_in, writable_copy
from harness import fixture_file, refused, report, shardkeep

WEIGHTS = "megatron_tp2_pp2"
BY_PARAMETER = "megatron_distopt_fully_reshardable"
BUCKETS = "megatron_distopt_dp_reshardable"
FLATTENED = "megatron013_distopt_flattened"
TRACKER = Path("run/latest_checkpointed_iteration.txt")


def checkpoint(case):
    return fixture_file(case, "checkpoint")


def make_run(tracked, **iterations):
    Path("run").mkdir()
    for name, case in iterations.items():
        writable_copy(checkpoint(case) / "iter_0000003", f"run/{name}")
    if tracked is not None:
        TRACKER.write_text(tracked)
    return "run"


def export(source, *options, target="out"):
    return shardkeep("convert", source, target, "--to", "megatron", *options)


def object_of(path, name):
    return json.dumps(report("inspect", path)["objects"][name])


def by_parameter():
    listed = json.loads(fixture_file(BUCKETS, "expected-per-parameter.json").read_text())["tensors"]
    weights = {
        name: each for name, each in expected_hashes(BUCKETS).items() if "bucket" not in name
    }
    return weights | {
        each["name"]: (each["dtype"], each["shape"], each["sha256"]) for each in listed
    }


@pytest.mark.parametrize("case", [WEIGHTS, BY_PARAMETER, BUCKETS, FLATTENED])
def test_a_run_and_its_iteration_read_alike(case):
    for path in [checkpoint(case), checkpoint(case) / "iter_0000003"]:
        listing = report("inspect", path)
        assert (listing["format"], listing["objects"]["iteration"]) == ("megatron", 3)
        assert "num_layers" in json.dumps(listing["objects"]["args"])
        assert inspected_hashes(path) == expected_hashes(case)


def test_flattened_tensors_can_be_cut_anywhere():
    shardkeep("reshard", checkpoint(FLATTENED), "native", "--layout", "dp=5")
    assert inspected_hashes("native") == expected_hashes(FLATTENED)


@pytest.mark.parametrize(("tracked", "name"), [("3\n", "iter_0000003"), ("release", "release")])
def test_the_tracker_chooses_and_newer_iterations_are_named(tracked, name):
    make_run(tracked, **{name: WEIGHTS}, iter_0000004=BUCKETS, iter_0000005=BUCKETS)
    Path("run/iter_0000005/metadata.json").unlink()

    assert inspected_hashes("run") == expected_hashes(WEIGHTS)
    assert "'iter_0000004', 'iter_0000005 (unfinished)'" in shardkeep("inspect", "run").stderr


@pytest.mark.parametrize(
    ("tracked", "saying"),
    [
        ("5", "names iter_0000005, which is unfinished"),
        ("9", "names iter_0000009, which is missing"),
    ],
)
def test_a_tracker_that_leads_nowhere_is_refused(tracked, saying):
    make_run(tracked, iter_0000002=BUCKETS, iter_0000003=WEIGHTS, iter_0000005=BUCKETS)
    Path("run/iter_0000005/metadata.json").unlink()

    refused("convert", "run", "out", saying=[saying, "run/iter_0000003"])
    TRACKER.unlink()
    assert inspected_hashes("run") == expected_hashes(WEIGHTS)


@pytest.mark.parametrize(
    ("tracked", "saying"), [("", "empty"), ("../other", "neither a number"), ("-3", "neither")]
)
def test_a_tracker_that_names_no_iteration_is_refused(tracked, saying):
    refused("inspect", make_run(tracked, iter_0000003=WEIGHTS), saying=[TRACKER.name, saying])


def test_a_tracker_alone_names_what_is_missing():
    refused("inspect", make_run("12"), saying=["iter_0000012", "missing"])


@pytest.mark.parametrize("name", ["metadata.json", ".metadata", "common.pt", "__2_1.distcp"])
def test_a_missing_file_is_named(name):
    make_run("3", iter_0000003=FLATTENED)
    Path("run/iter_0000003", name).unlink()
    refused("convert", "run", "out", saying=[name, "missing"])


@pytest.mark.parametrize(
    ("text", "saying"),
    [
        ('{"sharded_backend": "zarr"}', "'zarr'"),
        ('{"sharded_backend": "torch_dist", "sharded_backend_version": 2}', "version"),
        ('{"sharded_backend": 1}', "names no sharded_backend"),
        ("", "empty"),
    ],
)
def test_another_backend_is_refused(text, saying):
    make_run("3", iter_0000003=WEIGHTS)
    Path("run/iter_0000003/metadata.json").write_text(text)
    refused("inspect", "run/iter_0000003", saying=["metadata.json", saying])


@pytest.mark.parametrize("case", [WEIGHTS, BY_PARAMETER, BUCKETS])
def test_an_export_equals_its_source(case):
    export(checkpoint(case))

    assert names_in("out") == ["iter_0000003", TRACKER.name]
    shardkeep("diff", checkpoint(case), "out")
    shardkeep("verify", "out")


def test_configuration_files_travel_in_the_iteration():
    make_run("3", iter_0000003=WEIGHTS)
    Path("run/iter_0000003/tokenizer.json").write_text("{}")
    export("run")
    assert Path("out/iter_0000003/tokenizer.json").read_text() == "{}"


def test_a_source_without_an_iteration_becomes_a_release():
    export(checkpoint(WEIGHTS), "--exclude", "iteration")
    assert names_in("out") == [TRACKER.name, "release"]
    assert inspected_hashes("out") == expected_hashes(WEIGHTS)


def test_extra_states_that_loaders_ask_for_are_supplied():
    export(checkpoint(WEIGHTS), "--exclude", "*_extra_state*")
    shardkeep("diff", checkpoint(WEIGHTS), "out")


def test_the_flattened_format_is_written_as_fully_reshardable():
    export(checkpoint(FLATTENED))

    expected = expected_hashes(FLATTENED)
    assert inspected_hashes("out") == {
        name.replace(".fp32_param.", ".param."): each for name, each in expected.items()
    }
    assert "fully_reshardable" in object_of("out", "content_metadata")
    assert "fully_sharded_model_space" not in object_of("out", "optimizer")


def test_buckets_are_carried_while_only_dp_changes():
    export(checkpoint(BUCKETS), "--layout", "tp=2,dp=8")
    assert inspected_hashes("out") == expected_hashes(BUCKETS)


@pytest.mark.parametrize("through_native", [False, True])
def test_buckets_get_their_names_for_another_layout(through_native):
    source = checkpoint(BUCKETS)
    if through_native:
        shardkeep("reshard", source, source := "native", "--layout", "dp=3")

    result = export(source, "--layout", "pp=2")

    assert inspected_hashes("out") == by_parameter()
    assert "rng_state" in result.stderr
    objects = report("inspect", "out")["objects"]
    assert not [name for name in objects if "dp_group_idx" in name or "rng_state" in name]
    assert "fully_reshardable" in object_of("out", "content_metadata")
    assert "param_groups" in object_of("out", "optimizer")


def test_buckets_are_proved_against_weights_that_were_cast():
    export(checkpoint(BUCKETS), "--layout", "tp=1", "--dtype", "f32")
    state = {name: each for name, each in by_parameter().items() if "optimizer" in name}
    assert inspected_hashes("out").items() >= state.items()


@pytest.mark.parametrize(
    ("option", "saying"),
    [
        ("--exclude=*dp_group_idx_1*", "buckets of 1 rank"),
        ("--exclude=*bucket_idx_0.param", "no floating master weights"),
        ("--exclude=decoder.final_layernorm.weight", "does not match the master weights"),
    ],
)
def test_names_that_cannot_be_proved_are_refused(option, saying):
    arguments = [checkpoint(BUCKETS), "out", "--to", "megatron", "--layout", "tp=1", option]
    refused("convert", *arguments, "--allow-incomplete", saying=["no parameter names", saying])


@pytest.mark.parametrize(
    ("layout", "saying"), [("tp=3", "num_attention_heads"), ("pp=8", "4 layers"), ("ep=2", "ep=2")]
)
def test_a_layout_that_the_model_cannot_have_is_refused(layout, saying):
    arguments = [checkpoint(WEIGHTS), "out", "--to", "megatron", "--layout", layout]
    refused("convert", *arguments, saying=[saying])


def test_every_saved_iteration_is_verified():
    make_run("3", iter_0000002=WEIGHTS, iter_0000003=WEIGHTS, iter_0000004=WEIGHTS)
    Path("run/iter_0000004/metadata.json").unlink()
    assert "passed over run/iter_0000004" in shardkeep("verify", "run", "--all").stderr
    Path("run/iter_0000002/.metadata").unlink()
    assert [step["ok"] for step in report("verify", "run", "--all", status=1)["steps"]] == [
        False,
        True,
    ]


def test_an_iteration_is_not_overwritten_with_a_run():
    make_run("3", iter_0000003=WEIGHTS)
    arguments = [checkpoint(BUCKETS), "run/iter_0000003", "--to", "megatron", "--overwrite"]
    refused("convert", *arguments, saying=["one step of a run"])


def test_a_cast_names_the_buckets_whose_keys_hold_the_old_dtype():
    export(checkpoint(BUCKETS), "--dtype", "f16")
    state = {name: each for name, each in by_parameter().items() if "optimizer" in name}
    assert inspected_hashes("out").items() >= state.items()


def test_buckets_are_compared_with_named_state_under_its_names():
    export(checkpoint(BUCKETS), "--layout", "pp=2")
    listed = report("diff", checkpoint(BUCKETS), "out", status=1)
    assert listed["tensors_compared"] == len(by_parameter())
    assert {each["type"] for each in listed["differences"]} == {"object"}


def test_random_state_that_another_format_took_apart_is_not_passed_off_as_whole():
    shardkeep("convert", checkpoint(BY_PARAMETER), "between", "--to", "deepspeed-universal")
    export("between", "--layout", "tp=2")
    assert not [name for name in report("inspect", "out")["objects"] if "rng_state" in name]
    assert '"no_save_rng": true' in object_of("out", "args")


def test_files_of_the_users_in_an_iteration_stop_its_overwrite():
    make_run("3", iter_0000003=WEIGHTS)
    notes = Path("run/iter_0000003/notes.txt")
    notes.write_text("mine")
    refused("convert", "run", "run", "--to=megatron", "--overwrite", saying=[notes.name])
    notes.rename("run/notes.txt")
    export("run", "--overwrite", "--layout=tp=1", target="run")
    assert inspected_hashes("run") == expected_hashes(WEIGHTS)
    assert "notes.txt" in names_in("run")


def test_verifying_a_run_finds_that_its_latest_iteration_is_gone():
    make_run("9", iter_0000003=WEIGHTS)
    assert "iter_0000009: DAMAGED" in shardkeep("verify", "run", "--all", status=1).stdout
