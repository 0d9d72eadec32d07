"""Checks our exports of the fixtures and of the real GPT-2 with transformers and torch."""

import hashlib
import shutil
from pathlib import Path

import pytest

from checkpoints import (
    INDEX,
    inspected_hashes,
    names_in,
    normal,
    random_bits,
    stored_pieces,
    write_safetensors,
)
from harness import GPT2_FILES, fixture, fixture_file, need_module, refused, shardkeep

pytestmark = [pytest.mark.peer, pytest.mark.usefixtures("_remove_files_afterwards")]


@pytest.fixture(scope="module")
def gpt2_dp3(gpt2, tmp_path_factory):
    directory = tmp_path_factory.mktemp("gpt2")
    try:
        shardkeep("reshard", gpt2, directory / "cut", "--layout", "tp=2,pp=2")
        shardkeep("reshard", directory / "cut", directory / "dp3", "--layout", "dp=3", ranks=3)
        yield directory / "dp3"
    finally:
        shutil.rmtree(directory)


def load_strictly(model_class, path):
    model, problems = model_class.from_pretrained(path, output_loading_info=True)
    assert not problems["missing_keys"]
    assert not problems["mismatched_keys"]
    return model.eval().requires_grad_(False)


def test_real_gpt2_is_intact_after_two_reshards(gpt2, gpt2_dp3, load_file):
    shardkeep("verify", gpt2_dp3, ranks=3)
    shardkeep("diff", gpt2, gpt2_dp3)
    assert inspected_hashes(gpt2_dp3) == {
        name: ("F32", list(each.shape), hashlib.sha256(each.numpy()).hexdigest())
        for name, each in load_file(gpt2 / "model.safetensors").items()
    }
    fused = stored_pieces(gpt2_dp3.with_name("cut"))["h.11.attn.c_attn.weight"]
    assert fused == {((0, 384 * i), (768, 384)): 2 + i % 2 for i in range(6)}


@pytest.mark.parametrize("options", [[], ["--max-shard-size", "200MB"]], ids=["whole", "sharded"])
def test_export_of_real_gpt2_gives_the_same_logits(gpt2, gpt2_dp3, torch, transformers, options):
    shardkeep("convert", gpt2_dp3, "out", "--to", "hf", *options)
    shardkeep("diff", gpt2, "out")
    assert (INDEX in names_in("out")) == bool(options)
    for name in set(GPT2_FILES) - {"model.safetensors"}:
        assert Path("out", name).read_bytes() == (gpt2 / name).read_bytes()

    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    ids = tokenizer("One, two, three, four,", return_tensors="pt").input_ids
    original, exported = (
        load_strictly(transformers.AutoModelForCausalLM, path)(ids).logits for path in [gpt2, "out"]
    )
    assert torch.equal(exported, original)
    assert tokenizer.decode(exported[0, -1].argmax()) == " five"


def test_bf16_export_of_real_gpt2_equals_the_rounding_of_torch(gpt2, gpt2_dp3, torch, load_file):
    shardkeep("convert", gpt2_dp3, "out", "--to", "hf", "--dtype", "bf16")
    original, exported = load_file(gpt2 / "model.safetensors"), load_file("out/model.safetensors")
    assert exported.keys() == original.keys()
    for name, each in original.items():
        assert exported[name].dtype == torch.bfloat16
        assert torch.equal(exported[name].view(torch.int16), each.bfloat16().view(torch.int16)), (
            name
        )
    shardkeep("diff", gpt2, "out", "--rtol", 2**-8)


@pytest.mark.parametrize(
    ("case", "layout", "auto_class"),
    [
        ("hf_gpt2", "tp=2,pp=2", "AutoModelForCausalLM"),
        ("hf_llama_gqa", "tp=2,pp=2", "AutoModelForCausalLM"),
        ("hf_t5", "dp=4", "AutoModelForSeq2SeqLM"),
        ("hf_esm_rotary", "dp=4", "AutoModelForMaskedLM"),
    ],
)
def test_export_of_a_fixture_gives_its_reference_logits(
    torch, transformers, load_file, case, layout, auto_class
):
    shardkeep("reshard", fixture(case), "cut", "--layout", layout)
    shardkeep("reshard", "cut", "dp3", "--layout", "dp=3", ranks=3)
    shardkeep("convert", "dp3", "out", "--to", "hf", "--max-shard-size", "100KB")
    reference = load_file(fixture_file(case, "reference.safetensors"))
    inputs = reference.keys() & {"input_ids", "attention_mask", "decoder_input_ids"}
    batch = {name: reference[name] for name in inputs}
    model_class = getattr(transformers, auto_class)
    logits = load_strictly(model_class, "out")(**batch).logits
    assert torch.equal(logits, load_strictly(model_class, fixture(case))(**batch).logits)
    # The reference comes from another processor, whose sums may run in another order.
    torch.testing.assert_close(logits, reference["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("wrapper", ["", "model."])
def test_training_state_of_a_model_without_rules_keeps_its_head(torch, transformers, wrapper):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.GemmaConfig(**sizes, tie_word_embeddings=False)
    model = transformers.GemmaForCausalLM(config).eval()
    config.save_pretrained("config")
    state = {
        prefix + name: each.clone()
        for name, each in model.state_dict().items()
        for prefix in [wrapper, "optimizer.exp_avg."]
    }
    need_module("safetensors.torch").save_file(state, "in.safetensors")
    shardkeep("convert", "in.safetensors", "out", "--to", "hf", "--config", "config")
    ids = torch.arange(8)[None]
    exported = load_strictly(transformers.AutoModelForCausalLM, "out")
    assert torch.equal(exported(ids).logits, model(ids).logits)


@pytest.mark.parametrize("shard_size", ["5GB", "100KB"])
def test_only_variant_of_the_weights_is_read(transformers, shard_size):
    model = load_strictly(transformers.AutoModelForCausalLM, fixture("hf_llama_gqa"))
    model.save_pretrained("plain")
    model.save_pretrained("variant", variant="fp32", max_shard_size=shard_size)
    shardkeep("diff", "plain", "variant")
    shutil.copytree("variant", "both")
    shardkeep("convert", "variant", "variant", "--to", "hf", "--overwrite")
    assert names_in("variant") == names_in("plain")
    shutil.copy("plain/model.safetensors", "both/model.ema.safetensors")
    refused("verify", "both", saying=["several variants", "model.ema.safetensors"])


def test_transformers_takes_the_dtype_of_a_cast_export(torch, transformers):
    shardkeep("convert", fixture("hf_llama_gqa"), "out", "--to", "hf", "--dtype", "bf16")
    assert load_strictly(transformers.AutoModelForCausalLM, "out").dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_cast_of_arbitrary_bit_patterns_equals_torch(torch, load_file, dtype):
    bits = random_bits("F32", 1_000_003)
    values = torch.frombuffer(bytearray(bits.data), dtype=torch.float32)
    # A cast refuses values that overflow.
    values[values.isfinite() & values.to(getattr(torch, dtype)).isinf()] = 1
    bits = bits._replace(data=values.numpy().tobytes())
    write_safetensors("in.safetensors", {"w": bits, "v": normal(999)})
    shardkeep("convert", "in.safetensors", "out.safetensors", "--dtype", dtype)
    out = load_file("out.safetensors")
    for name, each in load_file("in.safetensors").items():
        expected = each.to(getattr(torch, dtype))
        assert torch.equal(out[name].isnan(), expected.isnan())
        numbers = ~expected.isnan()
        assert torch.equal(
            out[name].view(torch.int16)[numbers], expected.view(torch.int16)[numbers]
        )
