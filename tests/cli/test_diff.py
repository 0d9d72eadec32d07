import math
from pathlib import Path

import pytest

from checkpoints import normal, small_model, tensor, write_hf, write_safetensors
from harness import refused, report, run, shardkeep


def pair(a, b):
    return write_safetensors("a.safetensors", a), write_safetensors("b.safetensors", b)


def kinds(*args):
    result = report("diff", *args, status=1)
    assert result["equal"] is False
    return {each["name"]: each["kind"] for each in result["differences"]}


@pytest.mark.parametrize("options", [[], ["--quick"], ["--atol", "0"]])
def test_same_tensors_are_equal_across_formats_and_layouts(source, native, options):
    result = report("diff", source, native, *options)
    assert (result["equal"], result["tensors_compared"], result["differences"]) == (True, 3, [])
    assert shardkeep("diff", native, source, *options).stdout.startswith("Equal")


def test_every_kind_of_difference_is_reported():
    same = {"same": normal(3)}
    a = {"left": normal(1), "type": tensor([0]), "form": tensor([[1, 2]]), "value": tensor([1])}
    b = {
        "right": normal(1),
        "type": tensor([0], "I32"),
        "form": tensor([1, 2]),
        "value": tensor([2]),
    }
    files = pair(a | same, b | same)
    assert kinds(*files) == {
        "left": "only_in_a",
        "right": "only_in_b",
        "type": "dtype",
        "form": "shape",
        "value": "values",
    }
    text = shardkeep("diff", *files, status=1).stdout
    assert text.startswith("5 differences")
    assert all(name in text for name in a | b)


def test_count_and_largest_size_cover_the_whole_tensor():
    values = normal(2000, 1500).array().round()
    changed = values.copy()
    changed[0, 0] += 0.5
    changed[1000, 7] -= 3
    changed[-1, -1] += 1
    a, b = pair({"w": tensor(values)}, {"w": tensor(changed)})
    shardkeep("reshard", b, "cut", "--layout", "dp=7")
    (difference,) = report("diff", a, "cut", status=1)["differences"]
    assert (difference["count"], difference["max_difference"]) == (3, 3)


@pytest.mark.parametrize(
    ("a", "b", "options", "status"),
    [
        (tensor([0.0]), tensor([-0.0]), [], 1),
        (tensor([0.0]), tensor([-0.0]), ["--atol", "0"], 0),
        (tensor([math.nan]), tensor([math.nan]), [], 0),
        (tensor([math.nan]), tensor([-math.nan]), [], 1),
        (tensor([math.nan]), tensor([-math.nan], "F16"), ["--atol", "0"], 0),
        (tensor([math.nan]), tensor([1]), ["--atol", "1e30"], 1),
        (tensor([math.inf]), tensor([math.inf]), ["--rtol", "0.1"], 0),
        (tensor([1]), tensor([math.inf]), ["--rtol", "0.1"], 1),
        (tensor([1]), tensor([1.5]), ["--atol", "0.5"], 0),
        (tensor([1]), tensor([1.5]), ["--atol", "0.49"], 1),
        (tensor([3]), tensor([4]), ["--rtol", "0.25"], 0),
        (tensor([4]), tensor([3]), ["--rtol", "0.25"], 1),
        (tensor([4]), tensor([3]), ["--rtol", "0.25", "--atol", "0.25"], 0),
        (tensor([1]), tensor([1], "F64"), [], 1),
        (tensor([1]), tensor([1], "F64"), ["--rtol", "0"], 0),
        (tensor([1]), tensor([1], "I32"), ["--atol", "1"], 1),
        (tensor([2**60], "I64"), tensor([2**60 + 1], "I64"), ["--atol", "0"], 1),
    ],
)
def test_bytes_are_compared_unless_there_is_a_tolerance(a, b, options, status):
    shardkeep("diff", *pair({"w": a}, {"w": b}), *options, status=status)


def test_cast_model_is_equal_within_half_a_unit_in_the_last_place():
    source = write_hf("f32", small_model(), dtype="float32")
    shardkeep("convert", source, "bf16", "--dtype", "bf16")
    shardkeep("diff", source, "bf16", status=1)
    shardkeep("diff", source, "bf16", "--rtol", 2**-8)
    shardkeep("diff", source, "bf16", "--rtol", 2**-11, status=1)


def test_quick_compares_stored_digests(native):
    write_safetensors("b.safetensors", small_model() | {"head.bias": normal(12, seed=99)})
    shardkeep("reshard", "b.safetensors", "other", "--layout", "dp=2")
    assert kinds(native, "other", "--quick") == {"head.bias": "digest"}
    assert kinds(native, "b.safetensors", "--quick").keys() == {"head.bias"}


def test_globs_limit_the_comparison():
    files = pair(small_model(), small_model(1) | {"embed.weight": small_model()["embed.weight"]})
    shardkeep("diff", *files, "--include", "embed.*")
    shardkeep("diff", *files, "--exclude", "*.bias", "--exclude", "head.weight")
    assert kinds(*files, "--include", "head.*", "--exclude", "*.bias") == {"head.weight": "values"}


def test_glob_that_matches_nothing_does_not_pass_for_equality():
    refused("diff", *pair(small_model(), small_model(1)), "--include", "haed*", saying=["haed*"])


def test_objects_are_compared():
    a, b = write_hf("a", small_model(), eps=1), write_hf("b", small_model(), eps=2)
    (a / "tokenizer.json").write_text("{}")
    assert kinds(a, b) == {"files/config.json": "values", "files/tokenizer.json": "only_in_a"}


def test_objects_that_a_format_cannot_hold_are_noted_and_do_not_count():
    run("save_and_load", "save", "saved")
    shardkeep("convert", "saved", "out.safetensors")
    assert "step" in shardkeep("diff", "saved", "out.safetensors").stderr
    shardkeep("convert", "out.safetensors", "back")
    assert kinds("saved", "back") == {"step": "only_in_a"}


@pytest.mark.parametrize(
    "options", [["--atol", "-1"], ["--rtol", "nan"], ["--atol", "x"], ["--quick", "--atol", "1"]]
)
def test_senseless_tolerance_is_refused(source, options):
    refused("diff", source, source, *options, saying=["tol"])


def test_missing_side_is_an_error_and_not_a_difference(source):
    refused("diff", source, Path("absent"), saying=["absent"])
