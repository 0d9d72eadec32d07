"""Compares `shardkeep eval` with what transformers computed for the fixtures."""

from pathlib import Path

import numpy as np
import pytest

from checkpoints import names_in, tensor, write_safetensors
from harness import fixture, fixture_file, refused, report, shardkeep
from training import arrays_in, assert_close

CASES = ["hf_gpt2", "hf_llama_gqa"]


def reference_of(case):
    return fixture_file(case, "reference.safetensors")


def results_of(case):
    arrays = arrays_in(reference_of(case))
    return {name: values for name, values in arrays.items() if values.dtype.kind == "f"}


def evaluate(path, batch, *options, **launch):
    shardkeep("eval", path, "--batch", batch, "--out", "out.safetensors", *options, **launch)
    return arrays_in("out.safetensors")


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (None, []),
        (2, ["--layout", "tp=2"]),
        (4, ["--layout", "pp=4"]),
        (3, []),
        (2, ["--layout", "cp=2"]),
        (4, ["--layout", "tp=2,pp=2,vpp=2", "--sequence-parallel"]),
    ],
)
def test_logits_loss_and_gradients_match_transformers(case, ranks, options):
    found = evaluate(fixture(case), reference_of(case), "--grads", *options, ranks=ranks)
    assert_close(found, results_of(case))
    assert names_in(".") == ["out.safetensors"]


@pytest.mark.parametrize(
    ("case", "ranks", "layout"),
    [
        ("hf_t5", None, ""),
        ("hf_t5", 4, "tp=2,pp=2"),
        ("hf_t5", 4, "pp=4"),
        ("hf_t5", 5, "cp=5"),
        ("hf_esm_rotary", None, ""),
        ("hf_esm_rotary", 2, "cp=2"),
        ("hf_esm_rotary", 3, "cp=3"),
        ("hf_esm_rotary", 4, "tp=2,cp=2"),
    ],
)
def test_t5_and_esm_match_transformers(case, ranks, layout):
    options = ["--layout", layout] if layout else []
    found = evaluate(fixture(case), reference_of(case), "--grads", *options, ranks=ranks)
    assert_close(found, results_of(case))


def test_t5_makes_the_decoders_input_of_the_labels():
    arrays = arrays_in(reference_of("hf_t5"))
    given = {
        name: tensor(arrays[name], "I64") for name in ["input_ids", "attention_mask", "labels"]
    }
    found = evaluate(fixture("hf_t5"), write_safetensors("batch", given), "--grads")
    assert_close(found, results_of("hf_t5"))
    write_safetensors("batch", given | {"labels": tensor(arrays["labels"][:3], "I64")})
    refused("eval", fixture("hf_t5"), "--batch", "batch", saying=["4 sources and 3 targets"])
    write_safetensors("batch", {"input_ids": given["input_ids"]})
    refused("eval", fixture("hf_t5"), "--batch", "batch", saying=["needs 'labels'"])


@pytest.mark.parametrize("case", [*CASES, "hf_esm_rotary"])
def test_bf16_is_near_but_not_equal(case):
    found = evaluate(fixture(case), reference_of(case), "--grads", "--dtype", "bf16")
    # The tolerance allows for 8 bits of precision through four layers, forward and backward.
    assert_close(found, results_of(case), 0.1)
    assert np.abs(found["logits"] - results_of(case)["logits"]).max() > 1e-3


def test_sequence_parallelism_pads_a_length_that_does_not_divide():
    ids = arrays_in(reference_of("hf_llama_gqa"))["input_ids"][:1, :7]
    batch = write_safetensors("batch.safetensors", {"input_ids": tensor(ids, "I32")})
    options = ["--layout", "tp=2", "--sequence-parallel"]
    found = evaluate(fixture("hf_llama_gqa"), batch, *options, ranks=2)
    assert_close({0: found["logits"]}, {0: results_of("hf_llama_gqa")["logits"][:1, :7]})


@pytest.mark.parametrize("case", ["megatron_tp2_pp2", "megatron_distopt_fully_reshardable"])
def test_megatron_checkpoint_gives_megatrons_logits(case):
    logits = evaluate(fixture(case), reference_of(case))["logits"]
    assert_close({0: logits}, {0: results_of(case)["logits"][..., : logits.shape[-1]]})


def test_file_without_a_configuration_takes_one_that_is_given():
    model, batch = fixture("hf_gpt2"), reference_of("hf_gpt2")
    refused("eval", model / "model.safetensors", "--batch", batch, saying=["--config"])
    found = report("eval", model / "model.safetensors", "--batch", batch, "--config", model)
    assert found == {"loss": pytest.approx(results_of("hf_gpt2")["loss"]), "tokens": 54}


@pytest.mark.parametrize(
    ("tensors", "phrase"),
    [
        ({"ids": tensor([[1, 2]], "I64")}, "needs 'input_ids'"),
        ({"input_ids": tensor([[1, 2]])}, "must be integers"),
        ({"input_ids": tensor([[1, 257]], "I64")}, "has the id 257"),
        ({"input_ids": tensor([[1] * 65], "I64")}, "at most 64"),
        ({"input_ids": tensor([[1, 2]], "I64"), "labels": tensor([[1]], "I64")}, "'labels'"),
        ({"input_ids": tensor([[1, 2]], "I64"), "labels": tensor([[1, -1]], "I64")}, "the id -1"),
        ({"input_ids": tensor([[1]], "I64"), "position_ids": tensor([[3]], "I64")}, "position_ids"),
    ],
)
def test_bad_batch_is_refused(tensors, phrase):
    batch = write_safetensors("batch.safetensors", tensors)
    refused("eval", fixture("hf_gpt2"), "--batch", batch, saying=[batch, phrase])


def test_out_replaces_earlier_results_and_nothing_else():
    batch = write_safetensors("batch.safetensors", {"input_ids": tensor([[1, 2]], "I64")})
    before = Path(batch).read_bytes()
    refused("eval", fixture("hf_gpt2"), "--batch", batch, "--out", batch, saying=["exists"])
    assert Path(batch).read_bytes() == before
    mine = write_safetensors("mine.safetensors", {"logits": tensor([1]), "loss": tensor(1)})
    refused("eval", fixture("hf_gpt2"), "--batch", batch, "--out", mine, saying=["exists"])
    for case, vocabulary in zip(CASES, [257, 264], strict=True):
        assert evaluate(fixture(case), batch)["logits"].shape == (1, 2, vocabulary)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ([], "either --batch or --text"),
        (["--text", "a.txt", "--grads"], "--grads needs --out"),
        (["--text", "a.txt"], "--tokenizer"),
        (["--text", "a.txt", "--layout", "tp=2"], "mpirun -n 2"),
        (["--text", "a.txt", "--seq-len", "65"], "at most 64"),
    ],
)
def test_bad_options_are_refused(options, phrase):
    refused("eval", fixture("hf_gpt2"), *options, saying=[phrase])
