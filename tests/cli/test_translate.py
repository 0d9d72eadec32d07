"""Tests translation between the tensor names of transformers and those of Megatron.

test_translate_peers.py runs the translated models.
"""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

from checkpoints import (
    expected_hashes,
    hashes_of,
    inspected_hashes,
    normal,
    read_tensors,
    stored_pieces,
    tensor,
    to_bf16,
    write_hf,
    write_safetensors,
)
from harness import HF_CASES, ROOT, fixture, fixture_file, refused, report, shardkeep
from tracing import traced

QKV = "decoder.layers.self_attention.linear_qkv.weight"
EMBEDDING = "embedding.word_embeddings.weight"


def checkpoint(case):
    return fixture_file(case, "checkpoint")


def config_of(path):
    return json.loads(Path(path, "config.json").read_text())


def values(each):
    assert each.dtype == "F32"
    return np.frombuffer(each.data, np.float32).reshape(each.shape)


def converted(source, *options):
    shardkeep("convert", source, "out.safetensors", "--overwrite", *options)
    return read_tensors("out.safetensors")


def variant(case, tensors=(), **changes):
    """Returns a copy of the fixture `case` with other `tensors` or settings."""
    weights = read_tensors(fixture(case)) | dict(tensors)
    return write_hf("variant", weights, **config_of(fixture(case)) | changes)


def mixtral(fused):
    llama = read_tensors(fixture("hf_llama_gqa"))
    weights = {name: each for name, each in llama.items() if ".mlp." not in name}
    for layer in range(4):
        gate_up, down = (values(normal(4, *shape, seed=layer)) for shape in [(20, 48), (48, 10)])
        prefix = f"model.layers.{layer}.{'mlp' if fused else 'block_sparse_moe'}."
        weights[prefix + "gate.weight"] = normal(4, 48, seed=10 + layer)
        if fused:
            weights[prefix + "experts.gate_up_proj"] = tensor(gate_up)
            weights[prefix + "experts.down_proj"] = tensor(down)
            continue
        for i in range(4):
            for name, part in [("w1", gate_up[i, :10]), ("w3", gate_up[i, 10:]), ("w2", down[i])]:
                weights[f"{prefix}experts.{i}.{name}.weight"] = tensor(part)
    changes = {"model_type": "mixtral", "num_local_experts": 4, "intermediate_size": 10}
    return write_hf(f"mixtral-{fused}", weights, **config_of(fixture("hf_llama_gqa")) | changes)


def assert_survives(source, *options):
    shardkeep("convert", source, "megatron", "--to", "megatron", *options)
    shardkeep("convert", "megatron", "back", "--to", "hf")
    shardkeep("diff", source, "back")


@pytest.mark.parametrize("case", HF_CASES)
@pytest.mark.parametrize("options", [[], ["--layout", "tp=2,pp=2"]], ids=["whole", "cut"])
def test_fixture_survives_megatron(case, options):
    assert_survives(fixture(case), *options)
    assert hashes_of(read_tensors("back")) == expected_hashes(case)
    assert report("diff", fixture(case), "megatron")["tensors_compared"] == len(
        expected_hashes(case)
    )


@pytest.mark.parametrize("case", HF_CASES)
def test_megatron_names_survive_the_native_format(case):
    shardkeep("reshard", fixture(case), "cut", "--names", "megatron", "--layout", "tp=2,pp=2,dp=3")
    shardkeep("convert", "cut", "back", "--to", "hf")
    shardkeep("diff", fixture(case), "back")


def test_llama_is_stacked_interleaved_fused_and_padded():
    hf = {name: values(each) for name, each in read_tensors(fixture("hf_llama_gqa")).items()}
    ours = converted(fixture("hf_llama_gqa"), "--names", "megatron")
    for layer in range(4):
        prefix = f"model.layers.{layer}."
        groups = [hf[f"{prefix}self_attn.{x}_proj.weight"].reshape(2, -1, 48) for x in "qkv"]
        assert np.array_equal(values(ours[QKV])[layer], np.hstack(groups).reshape(80, 48))
        assert np.array_equal(
            values(ours["decoder.layers.mlp.linear_fc1.weight"])[layer],
            np.vstack([hf[f"{prefix}mlp.{x}_proj.weight"] for x in ["gate", "up"]]),
        )
    padded = np.pad(hf["lm_head.weight"], [(0, 384 - 264), (0, 0)], "edge")
    assert np.array_equal(values(ours["output_layer.weight"]), padded)


def test_vocabulary_is_padded_anew_for_another_tp():
    previous = fixture("hf_gpt2")
    for tp, rows in [(1, 384), (4, 512), (1, 384)]:
        target = f"{Path(previous).name}-{tp}"
        shardkeep("convert", previous, target, "--to", "megatron", "--layout", f"tp={tp}")
        assert inspected_hashes(target)[EMBEDDING][1] == [rows, 48]
        shardkeep("diff", fixture("hf_gpt2"), target)
        previous = target


def test_both_spellings_of_mixtral_give_one_megatron_model():
    apart, fused = (converted(mixtral(each), "--names", "megatron") for each in [False, True])
    assert apart == fused
    assert list(apart["decoder.layers.mlp.experts.experts.linear_fc1.weight"].shape) == [
        4,
        4,
        20,
        48,
    ]


@pytest.mark.parametrize("fused", [False, True])
def test_mixtral_survives_and_is_cut_by_experts(fused):
    source = mixtral(fused)
    assert_survives(source, "--layout", "tp=2,ep=2")
    shardkeep("reshard", source, "cut-hf", "--layout", "tp=2,pp=2,ep=2")
    shardkeep("diff", source, "cut-hf")
    shardkeep("reshard", "megatron", "cut", "--layout", "tp=2,pp=2,ep=2")
    assert stored_pieces("cut")["decoder.layers.mlp.experts.experts.linear_fc2.weight"] == {
        ((2 * pp, 2 * ep, 0, 5 * tp), (2, 2, 48, 5)): 4 * pp + 2 * ep + tp
        for pp, ep, tp in itertools.product(range(2), repeat=3)
    }


@pytest.mark.parametrize("pattern", ["optimizer.{slot}.{name}", "optim.state.{name}.{slot}"])
def test_optimizer_state_is_translated_like_its_weight(pattern):
    weights = read_tensors(fixture("hf_gpt2"))
    scales = {"exp_avg": 2, "exp_avg_sq": 4}
    state = {f"model.{name}": each for name, each in weights.items()}
    for (slot, scale), (name, each) in itertools.product(scales.items(), weights.items()):
        state[pattern.format(slot=slot, name=name)] = tensor(scale * values(each))
        state[pattern.format(slot="step", name=name)] = tensor(7)
    if pattern.endswith("{name}"):
        state = {name: each for name, each in state.items() if each.shape}
        state["optimizer.step"] = tensor(7)
    source = write_safetensors("in.safetensors", state)
    options = ["--config", fixture("hf_gpt2"), "--dtype", "bf16"]
    shardkeep("convert", source, "megatron", "--to", "megatron", *options)
    ours = converted("megatron")
    plain = converted(fixture("hf_gpt2"), "--names", "megatron")
    for (slot, scale), name in itertools.product([("param", 1), *scales.items()], plain):
        assert ours[name].dtype == "BF16"
        assert np.array_equal(
            values(ours[f"optimizer.state.{slot}.{name}"]), scale * values(plain[name])
        )
    back = converted("megatron", "--names", "hf")
    for name, each in weights.items():
        assert back[f"optimizer.master.{name}"] == each
        assert back[f"optimizer.exp_avg.{name}"] == state[pattern.format(slot="exp_avg", name=name)]
    assert report("inspect", "megatron")["objects"]["iteration"] == 7


@pytest.mark.parametrize(
    "case",
    [
        "megatron_distopt_fully_reshardable",
        "megatron_distopt_dp_reshardable",
        "megatron013_distopt_flattened",
    ],
)
def test_each_optimizer_format_of_megatron_is_translated(case):
    shardkeep("convert", checkpoint(case), "hf", "--names", "hf")
    ours = read_tensors("hf")
    weights = [name.removeprefix("model.") for name in ours if name.startswith("model.")]
    assert len(ours) == 4 * len(weights)
    assert report("inspect", "hf")["objects"]["optimizer.step"] > 0
    shardkeep("convert", checkpoint(case), "masters", "--to", "hf", "--master-weights")
    assert read_tensors("masters") == {name: ours[f"optimizer.master.{name}"] for name in weights}
    assert config_of("masters")["dtype"] == "float32"
    assert converted("masters", "--dtype", "bf16") == {
        name: ours[f"model.{name}"] for name in weights
    }

    shardkeep("convert", "hf", "megatron", "--to", "megatron", "--layout", "tp=2")
    shardkeep("convert", "megatron", "again", "--names", "hf")
    assert read_tensors("again") == ours
    shardkeep("convert", checkpoint(case), "universal", "--to", "deepspeed-universal")
    assert inspected_hashes("universal").items() >= hashes_of(ours).items()


def test_buckets_are_named_only_for_a_layout_that_needs_it():
    case = "megatron_distopt_dp_reshardable"
    shardkeep("reshard", checkpoint(case), "dp", "--layout", "dp=3")
    assert inspected_hashes("dp") == expected_hashes(case)
    shardkeep("reshard", "dp", "cut", "--layout", "tp=2,pp=2")
    pieces = stored_pieces("cut")
    assert pieces[f"optimizer.state.exp_avg.{QKV}"] == pieces[QKV]
    assert len(pieces[QKV]) == 4


def test_configuration_is_built_from_the_stored_arguments():
    shardkeep("convert", checkpoint("megatron_distopt_fully_reshardable"), "hf", "--to", "hf")
    expected = {
        "model_type": "llama",
        "vocab_size": 45,
        "head_dim": 8,
        "num_key_value_heads": 2,
        "rope_theta": 50000,
        "tie_word_embeddings": True,
        "dtype": "bfloat16",
    }
    assert config_of("hf").items() >= expected.items()
    assert "lm_head.weight" not in read_tensors("hf")


def test_vocabulary_that_is_in_doubt_keeps_its_padding():
    result = shardkeep("convert", checkpoint("megatron013_distopt_flattened"), "hf", "--to", "hf")
    assert "keeps its padding" in result.stderr
    assert config_of("hf")["vocab_size"] == 48


@pytest.mark.parametrize(
    "change",
    [{"rope_theta": 500}, {"num_key_value_heads": 8}, {"rms_norm_eps": 0.1}],
)
def test_configuration_of_another_model_is_refused(change):
    source = checkpoint("megatron_tp2_pp2")
    shardkeep("convert", source, "hf", "--to", "hf")
    Path("other.json").write_text(json.dumps(config_of("hf") | change))
    refused("convert", source, "out", "--to", "hf", "--config", "other.json", saying=list(change))


def test_configuration_serves_where_no_arguments_were_stored():
    source = checkpoint("megatron_tp2_pp2")
    shardkeep("convert", source, "hf", "--to", "hf")
    converted(source)
    refused("convert", "out.safetensors", "again", "--to", "hf", saying=["--config"])
    shardkeep("convert", "out.safetensors", "again", "--to", "hf", "--config", "hf")
    shardkeep("diff", "hf", "again")


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("layernorm_zero_centered_gamma", "True"),
        ("apply_layernorm_1p", "True"),
        ("rotary_percent", "0.5"),
        ("softmax_scale", "0.1"),
        ("no_rope_freq", "4"),
    ],
)
def test_arithmetic_that_transformers_lacks_is_refused_by_name(argument, value):
    Path("odd.toml").write_text(
        f'extends = "llama"\n[megatron]\nunderstands = ["{argument}"]\nargs.{argument} = "{value}"'
    )
    shardkeep(
        "convert", fixture("hf_llama_gqa"), "odd", "--names", "megatron", "--rules", "odd.toml"
    )
    refused("convert", "odd", "out", "--to", "hf", saying=[argument, value])
    refused("convert", "odd", "out", "--to", "hf", "--exclude", "files/*", saying=[argument, value])


@pytest.mark.parametrize(
    ("case", "change", "saying"),
    [
        ("hf_llama_gqa", {"rope_parameters": {"rope_type": "yarn", "factor": 4}}, ["yarn"]),
        ("hf_llama_gqa", {"hidden_act": "gelu"}, ["hidden_act"]),
        ("hf_llama_gqa", {"num_key_value_heads": 3}, ["k_proj", "[24, 48]"]),
        ("hf_llama_gqa", {"num_hidden_layers": 3}, ["do not cover", "layers.3"]),
        ("hf_llama_gqa", {"num_hidden_layers": 5}, ["layers.4"]),
        ("hf_llama_gqa", {"num_hidden_layers": 2**62}, ["config.json", "counts of layers"]),
        ("hf_llama_gqa", {"num_attention_heads": 0}, ["num_attention_heads"]),
        ("hf_llama_gqa", {"vocab_size": "many"}, ["vocab_size"]),
        ("hf_llama_gqa", {"model_type": "gemma"}, ["gemma", "--rules"]),
        ("hf_gpt2", {"scale_attn_by_inverse_layer_idx": True}, ["inverse_layer_idx"]),
        ("hf_gpt2", {"tie_word_embeddings": False}, ["lm_head.weight", "lacks"]),
        ("hf_esm_rotary", {"position_embedding_type": "absolute"}, ["absolute"]),
    ],
)
def test_configuration_that_does_not_fit_is_refused(case, change, saying):
    refused("convert", variant(case, **change), "out", "--to", "megatron", saying=saying)
    assert not Path("out").exists()


def test_refusal_gives_the_setting_and_the_rule_line_but_no_expression():
    source = variant("hf_llama_gqa", hidden_act="gelu")
    message = refused("convert", source, "out", "--to", "megatron", saying=["hidden_act is 'gelu'"])
    line = int(message.partition("llama.toml:")[2].split()[0])
    condition = (ROOT / "convert/rules/llama.toml").read_text().splitlines()[line - 1]
    assert "hidden_act in" in condition
    assert "hidden_act in" not in message


def test_weight_that_no_rule_covers_is_an_error_both_ways():
    name = "model.layers.0.self_attn.q_norm.weight"
    source = variant("hf_llama_gqa", {name: normal(8)})
    refused("convert", source, "out", "--to", "megatron", saying=[name, "do not cover"])
    name = "decoder.layers.mlp.linear_fc2.bias"
    ours = converted(fixture("hf_llama_gqa"), "--names", "megatron") | {name: normal(4, 48)}
    source = write_safetensors("in.safetensors", ours)
    options = ["--to", "hf", "--config", fixture("hf_llama_gqa")]
    refused("convert", source, "out", *options, saying=[name, "do not cover"])


def test_new_architecture_is_a_rule_file():
    """This is the example that the manual shows."""
    blocks = (ROOT / "docs/rules.md").read_text().split("```toml")
    examples = [block.split("```")[0] for block in blocks[1:]]
    Path("qwen3.toml").write_text(next(each for each in examples if "[megatron]" in each))
    norms = {
        f"model.layers.{i}.self_attn.{part}_norm.weight": normal(8, seed=i + ord(part))
        for i in range(4)
        for part in "qk"
    }
    source = variant("hf_llama_gqa", norms, model_type="qwen3")
    shardkeep("convert", source, "megatron", "--to", "megatron", "--rules", "qwen3.toml")
    refused("convert", "megatron", "back", "--to", "hf", saying=["qwen3", "--rules"])
    shardkeep("convert", "megatron", "back", "--to", "hf", "--rules", "qwen3.toml")
    shardkeep("diff", source, "back")
    shardkeep("convert", "megatron", "built", "--to=hf", "--rules=qwen3.toml", "--exclude=files/*")
    shardkeep("diff", source, "megatron", "--rules", "qwen3.toml")
    assert config_of("built")["model_type"] == "qwen3"


@pytest.mark.parametrize("expression", ["1 +", "(a", "a b", "'open", "a if b", "(" * 999, "{a: 1}"])
def test_faulty_expression_is_refused_with_its_line(expression):
    Path("bad.toml").write_text(f'extends = "llama"\n[megatron]\nwhen = "{expression}"')
    source = fixture("hf_llama_gqa")
    refused("convert", source, "out", "--rules", "bad.toml", saying=["bad.toml:3", "expected"])


@pytest.mark.parametrize("differs", [False, True])
def test_head_is_tied_as_its_values_are(differs):
    embedding = read_tensors(fixture("hf_gpt2"))["transformer.wte.weight"]
    assert_survives(
        variant("hf_gpt2", {"lm_head.weight": normal(257, 48) if differs else embedding})
    )
    assert ("output_layer.weight" in inspected_hashes("megatron")) == differs


def test_bias_that_t5_lacks_must_be_zero():
    ours = converted(fixture("hf_t5"), "--names", "megatron")
    assert not values(ours["lm_head.output_layer.bias"]).any()
    source = write_safetensors("in.safetensors", ours | {"lm_head.output_layer.bias": normal(384)})
    options = ["--to", "hf", "--config", fixture("hf_t5")]
    refused("convert", source, "out", *options, saying=["lm_head.output_layer.bias", "not zero"])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_transposed_weight_is_read_about_once(dtype):
    weight = normal(1024, 2048)
    config = config_of(fixture("hf_gpt2")) | {"n_layer": 1, "n_embd": 2048, "n_inner": 1024}
    source = write_hf("in", {"h.0.mlp.c_proj.weight": weight}, **config)
    options = [
        "--names",
        "megatron",
        "--allow-incomplete",
        "--dtype",
        dtype,
        "--max-memory",
        "256MiB",
    ]
    watch = {"calls": ["pread64"], "only_path": source / "model.safetensors"}
    _, calls = traced("convert", source, "out", *options, "--threads", 16, **watch)
    assert 1 <= sum(int(call.text.split()[-1]) for call in calls) / len(weight.data) < 1.2
    expected = tensor(values(weight).T[None].copy())
    assert list(read_tensors("out").values()) == [
        to_bf16(expected) if dtype == "bf16" else expected
    ]


def test_layers_of_megatron_may_be_numbered():
    numbered = {}
    for name, each in converted(fixture("hf_gpt2"), "--names", "megatron").items():
        if ".layers." not in name:
            numbered[name] = each
            continue
        for i, layer in enumerate(values(each)):
            numbered[name.replace(".layers.", f".layers.{i}.")] = tensor(layer)
    source = write_safetensors("in.safetensors", numbered)
    shardkeep("convert", source, "back", "--to", "hf", "--config", fixture("hf_gpt2"))
    shardkeep("diff", fixture("hf_gpt2"), "back")


def test_diff_names_the_weight_that_differs_from_megatrons():
    name = "model.layers.2.self_attn.k_proj.weight"
    shardkeep(
        "convert", variant("hf_llama_gqa", {name: normal(16, 48)}), "ours", "--to", "megatron"
    )
    result = report("diff", "ours", fixture("hf_llama_gqa"), status=1)
    assert [each["name"] for each in result["differences"]] == [name]


@pytest.mark.parametrize("case", ["deepspeed_zero1", "deepspeed_zero2", "deepspeed_zero3"])
def test_master_weights_replace_the_rounded_ones(case):
    stored = expected_hashes(case)
    expected = {
        name: stored.get(name.replace("model.", "optimizer.master.", 1), each)
        for name, each in stored.items()
        if name.startswith("model.")
    }
    expected["model.lm_head.weight"] = expected["model.embed.weight"]
    ours = converted(checkpoint(case), "--master-weights", "--include", "model.*")
    assert hashes_of(ours) == expected
    assert ours["model.embed.weight"].dtype == "F32"


def test_megatron_keeps_its_masters_when_they_become_the_weights():
    source = checkpoint("megatron_distopt_dp_reshardable")
    shardkeep("convert", source, "out", "--to", "megatron", "--master-weights")
    ours = inspected_hashes("out")
    assert ours[QKV] == ours[f"optimizer.state.param.{QKV}"]


def test_master_weights_must_exist():
    refused("convert", fixture("hf_gpt2"), "out", "--master-weights", saying=["no master weights"])


def run_with_remainders(case):
    """Writes "run" as the trainer would, and "whole" with master weights in place of remainders."""
    run, whole = {"optimizer.step": tensor(3)}, {"optimizer.step": tensor(3)}
    for name, each in read_tensors(fixture(case)).items():
        bits = np.frombuffer(each.data, "u4").reshape(each.shape).copy()
        bits.flat[0] = 0x3F808000  # This value is a tie, which a cast would round the other way.
        halves = ((bits + 0x8000) >> 16).astype("u2").tobytes()
        common = {f"model.{name}": each._replace(dtype="BF16", data=halves)}
        for seed, key in enumerate(["exp_avg", "exp_avg_sq"]):
            common[f"optimizer.{key}.{name}"] = normal(*each.shape, seed=seed)
        run |= common | {f"optimizer.remainder.{name}": tensor(bits.astype("i2"), "I16")}
        whole |= common | {f"optimizer.master.{name}": each._replace(data=bits.tobytes())}
    for name, tensors in {"run": run, "whole": whole}.items():
        path = write_safetensors(f"{name}.safetensors", tensors)
        shardkeep("convert", path, name, "--config", fixture(case))


@pytest.mark.parametrize(
    ("case", "options", "saying"),
    [
        ("hf_gpt2", "--to hf", "add --master-weights"),
        ("hf_gpt2", "--include model.*", "add --master-weights"),
        ("hf_llama_gqa", "--to hf --master-weights", ""),
        ("hf_gpt2", "--to megatron --layout tp=2", "were joined"),
        ("hf_llama_gqa", "--to megatron --layout tp=2", "were joined"),
        ("hf_llama_gqa", "--to deepspeed-universal", "were joined"),
        ("hf_gpt2", "--dtype f16", "were joined"),
    ],
)
def test_remainders_convert_as_the_masters_that_they_stand_for(case, options, saying):
    run_with_remainders(case)
    notes = shardkeep("convert", "run", "ours", *options.split()).stderr
    assert saying in notes if saying else "remainder" not in notes
    shardkeep("convert", "whole", "expected", *options.split())
    assert inspected_hashes("ours") == inspected_hashes("expected")


def test_remainders_are_cut_like_their_weights():
    run_with_remainders("hf_gpt2")
    shardkeep("convert", "run", "cut", "--layout", "tp=2", "--dtype", "bf16")
    assert read_tensors("cut") == read_tensors("run")
    pieces = stored_pieces("cut")
    name = "transformer.h.0.attn.c_attn.weight"
    assert len(pieces[f"model.{name}"]) == 6
    assert pieces[f"optimizer.remainder.{name}"] == pieces[f"model.{name}"]


def test_cast_finds_the_weights_of_remainders_or_is_refused():
    run_with_remainders("hf_gpt2")
    shardkeep("convert", "run", "renamed", "--rename", "model.=net.")
    ours = converted("renamed", "--dtype=f32")
    assert ours == converted("whole", "--dtype=f32", "--rename", "model.=net.")
    refused("convert", "run", "out", "--dtype=f32", "--exclude=model.*ln_f*", saying=["remainder"])
