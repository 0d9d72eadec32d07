"""Tests which box of which tensor lands in which shard."""

import itertools
from pathlib import Path

import pytest

from checkpoints import (
    expected_hashes,
    hashes_of,
    inspected_hashes,
    normal,
    random_bits,
    read_tensors,
    shards_of,
    stored_pieces,
    tensor,
    write_hf,
    write_safetensors,
)
from harness import ROOT, fixture, fixture_file, refused, shardkeep
from reference_reader import Box

MOE_RULES = """
name = "moe"

[sizes]
experts = ["num_experts"]

[[tensors]]
names = ["layers.{layer}.experts.{expert}.weight"]
tp = { dim = 1 }

[[tensors]]
names = ["layers.{layer}.stacked_gate_up"]
ep = { dim = 0 }
tp = { dim = 1, parts = 2 }

[[tensors]]
names = ["layers.{layer}.router"]
"""


def slabs(shape, dim, bounds, files):
    """Returns the boxes between neighbouring `bounds` along `dim`, each with its shard."""
    pieces = {}
    for (begin, end), file in zip(itertools.pairwise(bounds), files, strict=True):
        offset, extent = [0] * len(shape), list(shape)
        offset[dim], extent[dim] = begin, end - begin
        pieces[Box(tuple(offset), tuple(extent))] = file
    return pieces


def whole(shape, file):
    return {Box((0,) * len(shape), shape): file}


def cut(source, layout, *options):
    shardkeep("reshard", source, "cut", "--layout", layout, *options)
    assert hashes_of(read_tensors("cut")) == inspected_hashes(source)
    return stored_pieces("cut")


@pytest.mark.parametrize(
    ("rows", "dp", "bounds"),
    [
        (12, 3, [0, 4, 8, 12]),
        (10, 4, [0, 3, 6, 9, 10]),
        (5, 4, [0, 2, 4, 5]),
        (2, 8, [0, 1, 2]),
    ],
)
def test_dp_cuts_rows_as_torch_chunk_does(rows, dp, bounds):
    source = write_safetensors("in.safetensors", {"w": normal(rows, 3), "scalar": tensor(7)})
    pieces = cut(source, f"dp={dp}")
    assert pieces["w"] == slabs((rows, 3), 0, bounds, range(len(bounds) - 1))
    assert list(pieces["scalar"]) == [Box((), ())]
    assert len(shards_of("cut")) == len(bounds) - 1


def test_dp_cuts_packed_dtypes_at_whole_bytes():
    tensors = {
        "f4": random_bits("F4", 10),
        "odd_rows": random_bits("F4", 6, 3),
        "f6": random_bits("F6_E2M3", 20),
    }
    pieces = cut(write_safetensors("in.safetensors", tensors), "dp=2")
    assert pieces["f4"] == slabs((10,), 0, [0, 6, 10], [0, 1])
    assert pieces["odd_rows"] == slabs((6, 3), 0, [0, 4, 6], [0, 1])
    assert pieces["f6"] == slabs((20,), 0, [0, 12, 20], [0, 1])


def test_gpt2_ranks_take_their_heads_of_query_key_and_value():
    pieces = cut(fixture("hf_gpt2"), "tp=2,pp=2")
    for layer, ranks in enumerate([[0, 1], [0, 1], [2, 3], [2, 3]]):
        expected = {
            "attn.c_attn.weight": slabs((48, 144), 1, range(0, 145, 24), ranks * 3),
            "attn.c_attn.bias": slabs((144,), 0, range(0, 145, 24), ranks * 3),
            "attn.c_proj.weight": slabs((48, 48), 0, [0, 24, 48], ranks),
            "attn.c_proj.bias": whole((48,), ranks[0]),
            "mlp.c_fc.weight": slabs((48, 192), 1, [0, 96, 192], ranks),
            "mlp.c_fc.bias": slabs((192,), 0, [0, 96, 192], ranks),
            "mlp.c_proj.weight": slabs((192, 48), 0, [0, 96, 192], ranks),
            "ln_1.weight": whole((48,), ranks[0]),
        }
        assert {name: pieces[f"transformer.h.{layer}.{name}"] for name in expected} == expected
    assert pieces["transformer.wte.weight"] == slabs((257, 48), 0, [0, 129, 257], [0, 1])
    assert pieces["transformer.wpe.weight"] == whole((64, 48), 0)
    assert pieces["transformer.ln_f.weight"] == whole((48,), 2)


def test_llama_is_cut_by_heads_and_feed_forward_width():
    pieces = cut(fixture("hf_llama_gqa"), "tp=2,pp=2")
    expected = {
        "self_attn.q_proj": slabs((48, 48), 0, [0, 24, 48], [2, 3]),
        "self_attn.k_proj": slabs((16, 48), 0, [0, 8, 16], [2, 3]),
        "self_attn.v_proj": slabs((16, 48), 0, [0, 8, 16], [2, 3]),
        "self_attn.o_proj": slabs((48, 48), 1, [0, 24, 48], [2, 3]),
        "mlp.gate_proj": slabs((100, 48), 0, [0, 50, 100], [2, 3]),
        "mlp.up_proj": slabs((100, 48), 0, [0, 50, 100], [2, 3]),
        "mlp.down_proj": slabs((48, 100), 1, [0, 50, 100], [2, 3]),
    }
    assert {name: pieces[f"model.layers.2.{name}.weight"] for name in expected} == expected
    assert pieces["model.embed_tokens.weight"] == slabs((264, 48), 0, [0, 132, 264], [0, 1])
    assert pieces["lm_head.weight"] == slabs((264, 48), 0, [0, 132, 264], [2, 3])


def test_ranks_share_a_key_value_head_when_there_are_too_few():
    pieces = cut(fixture("hf_llama_gqa"), "tp=6")
    attention = "model.layers.0.self_attn"
    assert pieces[f"{attention}.q_proj.weight"] == slabs((48, 48), 0, range(0, 49, 8), range(6))
    assert pieces[f"{attention}.k_proj.weight"] == slabs((16, 48), 0, [0, 8, 16], [0, 3])


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("hf_gpt2", "transformer.h.{}.ln_1.weight"),
        ("hf_llama_gqa", "model.layers.{}.input_layernorm.weight"),
    ],
)
@pytest.mark.parametrize(
    ("layout", "stages"),
    [("pp=2", [0, 0, 1, 1]), ("pp=4", [0, 1, 2, 3]), ("pp=2,vpp=2", [0, 1, 0, 1])],
)
def test_layers_go_to_their_pipeline_stages(case, name, layout, stages):
    pieces = cut(fixture(case), layout)
    assert [pieces[name.format(i)] for i in range(4)] == [whole((48,), s) for s in stages]


def test_dp_cuts_what_tp_left_to_each_rank():
    pieces = cut(fixture("hf_gpt2"), "tp=2,dp=2")
    assert pieces["transformer.h.0.mlp.c_fc.weight"] == {
        Box((0, 0), (24, 96)): 0,
        Box((0, 96), (24, 96)): 1,
        Box((24, 0), (24, 96)): 2,
        Box((24, 96), (24, 96)): 3,
    }
    assert pieces["transformer.wte.weight"] == slabs(
        (257, 48), 0, [0, 65, 129, 193, 257], [0, 2, 1, 3]
    )


@pytest.mark.parametrize(
    ("case", "tp"), [("hf_gpt2", 4), ("hf_llama_gqa", 6), ("hf_t5", 4), ("hf_esm_rotary", 4)]
)
def test_model_parallel_layouts_reshard_into_each_other(case, tp):
    previous = fixture(case)
    for layout in ["tp=2,pp=2", f"tp={tp},dp=3", "dp=5", "tp=2,pp=2,vpp=2,dp=2", "pp=3"]:
        shardkeep("reshard", previous, layout, "--layout", layout)
        assert inspected_hashes(layout) == expected_hashes(case), layout
        shardkeep("verify", layout)
        previous = layout
    shardkeep("convert", "tp=2,pp=2,vpp=2,dp=2", "out", "--to", "hf")
    assert hashes_of(read_tensors("out")) == expected_hashes(case)


def test_optimizer_state_is_cut_like_its_weight():
    weights = read_tensors(fixture("hf_gpt2"))
    prefixes = ["optimizer.exp_avg.", "optimizer.exp_avg_sq.", "optimizer.master."]
    state = {prefix + name: weights[name] for prefix in ["model.", *prefixes] for name in weights}
    source = write_safetensors("in.safetensors", state | {"optimizer.step": tensor(3, "I64")})
    pieces = cut(source, "tp=2,pp=2", "--config", fixture("hf_gpt2") / "config.json")
    assert len(pieces["model.transformer.h.3.attn.c_attn.weight"]) == 6
    for prefix, name in itertools.product(prefixes, weights):
        assert pieces[prefix + name] == pieces["model." + name]


@pytest.mark.parametrize("rules", ["gpt2", ROOT / "convert/rules/gpt2.toml"], ids=["name", "file"])
def test_rules_can_be_given_where_no_configuration_came_along(rules):
    source = fixture("hf_gpt2") / "model.safetensors"
    refused("reshard", source, "cut", "--layout", "tp=2", saying=["--rules", "--config"])
    pieces = cut(source, "tp=2", "--rules", rules)
    assert pieces["transformer.h.0.mlp.c_fc.weight"] == slabs((48, 192), 1, [0, 96, 192], [0, 1])


def test_model_type_without_rules_is_refused():
    source = write_hf("in", {"a.weight": normal(4, 4)}, model_type="bert")
    refused("reshard", source, "cut", "--layout", "tp=2", saying=["bert", "--rules"])


def test_stacked_layers_of_megatron_are_cut_by_stage():
    source = fixture_file("megatron_tp2_pp2", "checkpoint")
    pieces = cut(source, "tp=2,pp=2")
    assert inspected_hashes("cut") == expected_hashes("megatron_tp2_pp2")
    ranks = list(itertools.product(range(2), repeat=2))
    assert pieces["decoder.layers.mlp.linear_fc1.weight"] == {
        Box((2 * pp, 56 * part + 28 * tp, 0), (2, 28, 32)): 2 * pp + tp
        for pp, tp in ranks
        for part in range(2)
    }
    assert pieces["decoder.layers.self_attention.linear_proj.weight"] == {
        Box((2 * pp, 0, 16 * tp), (2, 32, 16)): 2 * pp + tp for pp, tp in ranks
    }
    assert pieces["output_layer.weight"] == slabs((96, 32), 0, [0, 48, 96], [2, 3])


@pytest.mark.parametrize(
    ("layout", "bounds", "stages"),
    [("pp=3", [0, 2, 3, 4], [0, 1, 2]), ("pp=2,vpp=2", [0, 1, 2, 3, 4], [0, 1, 0, 1])],
)
def test_stacked_layers_go_to_stages_as_numbered_ones_do(layout, bounds, stages):
    pieces = cut(fixture_file("megatron_tp2_pp2", "checkpoint"), layout)
    name = "decoder.layers.mlp.linear_fc1.layer_norm_weight"
    assert pieces[name] == slabs((4, 32), 0, bounds, stages)


@pytest.fixture
def moe():
    Path("moe.toml").write_text(MOE_RULES)
    tensors = {f"layers.0.experts.{i}.weight": normal(3, 4, seed=i) for i in range(4)}
    tensors["layers.0.stacked_gate_up"] = normal(4, 8, 3, seed=4)
    tensors["layers.0.router"] = normal(4, 3, seed=5)
    return write_hf("moe", tensors, num_experts=4)


def test_custom_rules_divide_experts_among_ranks(moe):
    pieces = cut(moe, "tp=2,ep=2", "--rules", "moe.toml")
    for expert, ranks in enumerate([[0, 1], [0, 1], [2, 3], [2, 3]]):
        assert pieces[f"layers.0.experts.{expert}.weight"] == slabs((3, 4), 1, [0, 2, 4], ranks)
    assert pieces["layers.0.stacked_gate_up"] == {
        Box((2 * ep, 4 * part + 2 * tp, 0), (2, 2, 3)): 2 * ep + tp
        for ep, part, tp in itertools.product(range(2), repeat=3)
    }
    assert pieces["layers.0.router"] == whole((4, 3), 0)


@pytest.mark.parametrize(
    ("old", "new", "saying"),
    [
        ("tp = { dim = 1 }", "tp = { dims = 1 }", ["moe.toml:9", "dims"]),
        ("tp = { dim = 1 }", "tp = { dim = ", ["moe.toml:9"]),
        ("tp = { dim = 1 }", 'tp = { dim = 1, unit = "heads" }', ["moe.toml:9", "heads"]),
        ("tp = { dim = 1 }", 'stage = "middle"', ["moe.toml:9", "stage"]),
        ("tp = { dim = 1 }", "tp = { dim = 2 }", ["layers.0.experts.0.weight", "dimension 2"]),
        ("{expert}", "{exprt}", ["moe.toml:8", "{exprt}"]),
        (".router", ".gate", ["layers.0.router", "do not cover"]),
    ],
)
def test_faulty_rule_file_is_refused(moe, old, new, saying):
    Path("moe.toml").write_text(MOE_RULES.replace(old, new))
    refused("reshard", moe, "cut", "--layout", "tp=2", "--rules", "moe.toml", saying=saying)
    assert not Path("cut").exists()


def test_ep_must_divide_the_experts(moe):
    refused(
        "reshard",
        moe,
        "cut",
        "--layout",
        "ep=3",
        "--rules",
        "moe.toml",
        saying=["ep=3", "4 experts"],
    )


@pytest.mark.parametrize(
    ("case", "layout", "saying"),
    [
        ("hf_gpt2", "tp=3", ["tp=3", "4 heads"]),
        ("hf_llama_gqa", "tp=3", ["tp=3", "k_proj"]),
        ("hf_gpt2", "pp=5", ["pp=5", "4 layers"]),
        ("hf_gpt2", "pp=2,vpp=3", ["vpp=3", "4 layers"]),
        ("hf_gpt2", "ep=2", ["no experts"]),
        ("hf_t5", "tp=3", ["tp=3", "4 heads"]),
    ],
)
def test_layout_that_does_not_fit_the_model_is_refused(case, layout, saying):
    refused("reshard", fixture(case), "cut", "--layout", layout, saying=saying)
    assert not Path("cut").exists()


@pytest.mark.parametrize("layout", ["", "dp=two"])
def test_malformed_layout_is_refused_with_an_example(source, layout):
    refused("reshard", source, "cut", "--layout", layout, saying=[layout, "tp=2,pp=2"])
