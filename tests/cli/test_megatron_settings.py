"""What Megatron-LM, Megatron-Bridge and NeMo record about a model is read, or it is refused."""

import argparse
import json
import shutil
from pathlib import Path

import pytest

from harness import need_module, refused, report, shardkeep

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore:torch.distributed is")]

TOKENS = 70
EMBEDDING = "embedding.word_embeddings.weight"
SIZES = {
    "num_layers": 3,
    "hidden_size": 24,
    "ffn_hidden_size": 20,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "normalization": "RMSNorm",
    "add_bias_linear": False,
    "position_embedding_type": "rope",
    "rotary_base": 50000.0,
    "layernorm_epsilon": 1e-6,
    "make_vocab_size_divisible_by": 128,
    "tensor_model_parallel_size": 1,
    "vocab_size": TOKENS,
}
ARGS = SIZES | {"swiglu": True, "untie_embeddings_and_output_weights": True}
PROVIDER = "megatron.bridge.models.gpt_provider.GPTModelProvider"
NEMO = "nemo.collections.llm.gpt.model."
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 16.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def function(target):
    return {"_call_": False, "_target_": target}


# These frameworks write an object that occurs twice as a YAML anchor and an alias.
DTYPE = function("torch.bfloat16")
SETTINGS = SIZES | {
    "_target_": PROVIDER,
    "activation_func": function("torch.nn.functional.silu"),
    "gated_linear_unit": True,
    "share_embeddings_and_output_weights": False,
    "transformer_layer_spec": function("megatron.bridge.models.gpt_provider.default_layer_spec"),
    "params_dtype": DTYPE,
    "pipeline_dtype": DTYPE,
    "kv_channels": None,
    "window_size": None,
    "rope_scaling": False,
    "rope_scaling_factor": 1.0,
    "config_logger_dir": "",
}


class Llama:
    """A small model, and checkpoints of it as each framework writes them."""

    def __init__(self, torch, transformers, directory):
        self.torch = torch
        torch.manual_seed(3)
        config = transformers.LlamaConfig(
            vocab_size=TOKENS,
            hidden_size=24,
            intermediate_size=20,
            num_hidden_layers=3,
            num_attention_heads=4,
            num_key_value_heads=2,
            rope_parameters={"rope_type": "default", "rope_theta": 50000.0},
        )
        self.model = transformers.LlamaForCausalLM(config)
        for parameter in self.model.parameters():
            parameter.data.normal_(std=0.3)
        self.hf = directory / "hf"
        self.model.save_pretrained(self.hf)
        shardkeep("convert", self.hf, directory / "m.safetensors", "--names", "megatron")
        self.weights = need_module("safetensors.torch").load_file(directory / "m.safetensors")

    def save(self, path="iter_0000004", tensors=None, args=None):
        dcp = need_module("torch.distributed.checkpoint")
        dcp.save(tensors or self.weights, checkpoint_id=path, no_dist=True)
        common = {"iteration": 4} | ({"args": argparse.Namespace(**args)} if args else {})
        self.torch.save(common, f"{path}/common.pt")
        Path(path, "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
        return path

    def bridge(self, settings=SETTINGS, optimizer=None, **options):
        path = self.save(**options)
        write_yaml(f"{path}/run_config.yaml", {"model": settings, "optimizer": optimizer})
        return path

    def nemo(self, config_class="llama.LlamaConfig", **changes):
        self.save("nemo/weights", {f"module.{key}": each for key, each in self.weights.items()})
        config = SETTINGS | {"_target_": NEMO + config_class} | changes
        write_yaml(
            "nemo/context/model.yaml", {"_target_": NEMO + "base.GPTModel", "config": config}
        )
        return "nemo"

    def with_masters(self, master_of):
        tensors = {}
        for name, each in self.weights.items():
            tensors[name], tensors[f"optimizer.state.param.{name}"] = master_of(name, each)
            for key in ["exp_avg", "exp_avg_sq"]:
                tensors[f"optimizer.state.{key}.{name}"] = each.abs()
        return tensors

    def config(self, **changes):
        Path("given").mkdir(exist_ok=True)
        Path("given/config.json").write_text(json.dumps(config_of(self.hf) | changes))
        return "given"

    def assert_exported(self, source, *options, target="out"):
        notes = shardkeep("convert", source, target, "--to", "hf", *options).stderr
        assert "warning" not in notes
        shardkeep("diff", self.hf, target, "--exclude", "files/*")
        assert not list(Path(target).rglob("*.yaml"))
        return config_of(target)

    def train(self, make_optimizer, change=lambda _: None):
        optimizer = make_optimizer(list(self.model.named_parameters()))
        weights = {name: each.clone() for name, each in self.model.state_dict().items()}
        for parameter in self.model.parameters():
            parameter.grad = self.torch.ones_like(parameter)
        optimizer.step()
        self.model.load_state_dict(weights)
        state = optimizer.state_dict()
        change(state)
        self.torch.save({"model": self.model.state_dict(), "optimizer": state}, "state.pt")
        return ["convert", "state.pt", "out", "--to", "megatron", "--config", self.hf]


@pytest.fixture(scope="module")
def llama(torch, transformers, tmp_path_factory):
    return Llama(torch, transformers, tmp_path_factory.mktemp("llama"))


def write_yaml(path, value):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(need_module("yaml").safe_dump(value))


def config_of(path):
    return json.loads(Path(path, "config.json").read_text())


def write_tokenizer(directory, tokens):
    tokenizers = need_module("tokenizers")
    words = {f"w{i}": i for i in range(tokens - 2)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    Path(directory).mkdir(exist_ok=True)
    tokenizer.save(f"{directory}/tokenizer.json")


def test_settings_of_bridge_survive_other_formats_and_filters(llama):
    source = llama.bridge(SETTINGS | {"rope_scaling": True, "rope_scaling_factor": 16.0})
    shardkeep("convert", source, "native", "--layout", "tp=2")
    shardkeep("convert", source, "megatron", "--to", "megatron", "--layout", "tp=2")
    for each in [source, "native", "megatron"]:
        config = llama.assert_exported(each, "--exclude", "files/*", target=f"{each}-hf")
        assert (config["rope_scaling"], config["rope_theta"]) == (LLAMA3, 50000)
    assert not Path("megatron/iter_0000004/run_config.yaml").exists()


def test_settings_of_bridge_stay_a_file_only_while_they_are_true(llama):
    source = llama.bridge()
    kept = Path("same", source, "run_config.yaml")
    shardkeep("convert", source, "same", "--to", "megatron")
    assert kept.read_text() == Path(source, kept.name).read_text()
    llama.assert_exported("same")
    shardkeep("convert", source, "cast", "--dtype", "f16")
    for arguments in [["cast", "moved"], [source, "half", "--dtype", "f16"]]:
        shardkeep("convert", *arguments, "--to", "megatron")
        assert "files/run_config.yaml" not in report("inspect", arguments[1])["objects"]


def test_routing_of_nemos_mixtral_is_not_assumed(llama):
    source = llama.nemo("mixtral.MixtralConfig8x7B", num_moe_experts=8, moe_router_topk=2)
    refused("convert", source, "out", "--to=hf", saying=["moe_router_pre_softmax"])


def test_newer_bridge_nests_the_transformer_config(llama):
    outer = {"_target_": "megatron.bridge.models.gpt.model_config.BridgeGPTModelConfig"}
    source = llama.bridge(outer | {"transformer": SETTINGS | {"activation_func": "silu"}})
    llama.assert_exported(source, "--config", llama.hf)


def test_nemo_is_read_from_either_directory(llama):
    source = llama.nemo("llama.Llama32Config1B", scale_factor=16, old_context_len=8192)
    write_tokenizer("nemo/context/nemo_tokenizer", TOKENS)
    shardkeep("convert", source, "native")
    shardkeep("convert", source, "megatron", "--to", "megatron")
    assert EMBEDDING in json.dumps(report("inspect", "megatron"))
    assert "module." not in json.dumps(report("inspect", "megatron")["tensors"])
    for i, each in enumerate([source, "nemo/weights", "native", "megatron"]):
        assert llama.assert_exported(each, target=f"out{i}")["rope_scaling"] == LLAMA3
        assert Path(f"out{i}/tokenizer.json").exists()


@pytest.mark.parametrize(
    ("change", "saying"),
    [
        ({"activation_func": function("torch._C._nn.gelu")}, "swiglu"),
        ({"activation_func": function("our_code.silu")}, "swiglu"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"rotary_percent": 0.25}, "rotary_percent"),
        ({"position_embedding_type": "yarn"}, "yarn"),
        ({"transformer_layer_spec": function("our_code.layer")}, "our_code.layer"),
        (
            {
                "transformer_layer_spec": function("megatron.core.get_gpt_layer_local_spec")
                | {"_partial_": True, "qk_l2_norm": True}
            },
            "qk_l2_norm",
        ),
        ({"_target_": "megatron.bridge.models.gemma.gemma_provider.GemmaModelProvider"}, "Gemma"),
        ({"window_size": [7, 0]}, "run_config.yaml"),
        ({"seq_len_interpolation_factor": 2.0}, "rope_scaling"),
    ],
)
def test_setting_that_makes_another_model_is_refused(llama, change, saying):
    shardkeep("convert", llama.bridge(SETTINGS | change), "native")
    for source in ["iter_0000004", "native"]:
        refused("convert", source, "out", "--to=hf", "--config", llama.hf, saying=[saying])


def test_rule_file_vouches_for_a_class(llama):
    source = llama.bridge(SETTINGS | {"_target_": "our_code.Provider"})
    Path("ours.toml").write_text('extends = "llama"\n[[megatron.classes]]\nnames = ["our_code.*"]')
    llama.assert_exported(source, "--rules", "ours.toml")


def test_default_of_a_subclass_is_not_assumed(llama):
    refused(
        "convert", llama.nemo("llama.Llama31Config8B"), "out", "--to=hf", saying=["scale_factor"]
    )


@pytest.mark.parametrize("text", ["model: [", "", "model: &a {x: [*a], <<: *a}", "\udcff"])
def test_damaged_yaml_is_refused(llama, text):
    source = llama.save()
    Path(source, "run_config.yaml").write_text(text, errors="surrogateescape")
    refused("convert", source, "out", "--to=hf", "--config", llama.hf, saying=["run_config.yaml"])


def test_arguments_and_yaml_must_agree(llama):
    llama.assert_exported(llama.bridge(args=ARGS))
    for name, value in [("rotary_interleaved", True), ("rotary_base", 7)]:
        source = llama.bridge(
            SETTINGS | {"rotary_interleaved": False}, path=name, args=ARGS | {name: value}
        )
        refused("convert", source, "bad", "--to=hf", saying=[name, "run_config.yaml"])


def test_yaml_beside_an_export_of_ours_is_read_too(llama):
    shardkeep("convert", llama.hf, "ours", "--to", "megatron")
    write_yaml("ours/release/run_config.yaml", {"model": SETTINGS | {"vocab_size": 128}})
    assert llama.assert_exported("ours")["vocab_size"] == TOKENS
    write_yaml("ours/release/run_config.yaml", {"model": SETTINGS | {"qk_l2_norm": True}})
    refused("convert", "ours", "bad", "--to=hf", saying=["qk_l2_norm"])


def test_configuration_decides_only_between_the_readings_of_an_argument(llama):
    source = llama.save(args=ARGS | {"use_legacy_models": True})
    refused("convert", source, "out", "--to=hf", saying=["rotary_base", "--config"])
    other = llama.config(rope_parameters={"rope_type": "default", "rope_theta": 7.0})
    refused("convert", source, "out", "--to=hf", "--config", other, saying=["rope_theta"])
    llama.assert_exported(source, "--config", llama.hf)


@pytest.mark.parametrize(
    ("args", "configured", "tokenizer", "expected"),
    [
        ({}, 64, None, TOKENS),
        ({}, 500, None, TOKENS),
        ({}, TOKENS, 75, 75),
        ({"vocab_size": None}, None, 72, 72),
        ({"vocab_size": None, "make_vocab_size_divisible_by": 8}, 64, None, 128),
    ],
)
def test_vocabulary_follows_the_weights(llama, args, configured, tokenizer, expected):
    source = llama.save(args=ARGS | args)
    if tokenizer:
        write_tokenizer(f"{source}/tokenizer", tokenizer)
    options = ["--config", llama.config(vocab_size=configured)] if configured else []
    shardkeep("convert", source, "out", "--to", "hf", *options)
    model = type(llama.model).from_pretrained("out")
    assert model.model.embed_tokens.weight.equal(llama.weights[EMBEDDING][:expected])


def test_tokenizer_that_outgrows_the_embedding_is_refused(llama):
    source = llama.save(args=ARGS)
    write_tokenizer(f"{source}/tokenizer", 130)
    refused("convert", source, "out", "--to", "hf", saying=["130 tokens", "128 rows"])


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_remainders_are_joined(llama, torch, dtype):
    def halves(_, master):
        bits = master.view(torch.int32)
        high = (bits + 0x8000) >> 16
        return high.short().view(torch.bfloat16), (bits - (high << 16)).to(getattr(torch, dtype))

    optimizer = {"use_precision_aware_optimizer": True, "store_param_remainders": True}
    source = llama.bridge(optimizer=optimizer, tensors=llama.with_masters(halves))
    llama.assert_exported(source, "--master-weights")
    shardkeep("convert", source, "named", "--names", "hf")
    llama.assert_exported("named", "--master-weights", target="from-named")
    shardkeep("convert", source, "cast", "--to", "megatron", "--dtype", "f32")
    llama.assert_exported("cast", "--master-weights", target="from-cast")


def test_whole_masters_of_a_precision_aware_optimizer_stay(llama):
    tensors = llama.with_masters(lambda _, each: (each.bfloat16(), each))
    source = llama.save(tensors=tensors, args=ARGS | {"use_precision_aware_optimizer": True})
    llama.assert_exported(source, "--master-weights")


@pytest.mark.parametrize("options", [["--to=hf", "--master-weights"], ["--names=hf"]])
def test_one_master_that_is_not_its_weight_is_refused(llama, options):
    tensors = llama.with_masters(lambda _, each: (each.bfloat16(), each.clone()))
    tensors["optimizer.state.param.decoder.layers.mlp.linear_fc2.weight"][1, 7, 3] += 0.1
    source = llama.save(tensors=tensors, args=ARGS)
    refused("convert", source, "out", *options, saying=["linear_fc2", "do not round"])
    assert not Path("out").exists()


def test_state_of_another_optimizer_is_not_left_under_megatrons_names(llama):
    state = {
        f"optimizer.state.momentum_buffer.{key}": each.abs() for key, each in llama.weights.items()
    }
    source = llama.save(tensors=llama.weights | state, args=ARGS)
    refused("convert", source, "out", "--names", "hf", saying=["momentum_buffer"])
    llama.assert_exported(source)


def test_numbered_adam_state_reaches_megatron(llama, torch):
    notes = shardkeep(
        *llama.train(lambda named: torch.optim.AdamW(dict(named).values(), 0.125))
    ).stderr
    common = torch.load("out/iter_0000001/common.pt", weights_only=False)
    assert common["opt_param_scheduler"]["max_lr"] == 0.125
    assert f"optimizer.state.exp_avg.{EMBEDDING}" in json.dumps(report("inspect", "out"))
    assert "--use-distributed-optimizer" in notes
    assert "--finetune" not in notes


def test_step_and_hyperparameters_that_the_source_lacks_can_be_given(llama, torch):
    state = {f"model.{name}": each for name, each in llama.model.state_dict().items()}
    for name, each in llama.model.state_dict().items():
        state |= {f"optimizer.{key}.{name}": each.abs() for key in ["exp_avg", "exp_avg_sq"]}
    torch.save(state | {"updates": 9}, "state.pt")
    command = ["convert", "state.pt", "out", "--to", "megatron", "--config", llama.hf]
    refused(*command, saying=["step count", "--rename", "--exclude"])
    Path("adam.toml").write_text(
        'extends = "llama"\n[megatron.args]\nadam_beta1 = "0.8"\nadam_beta2 = "0.95"'
    )
    shardkeep(*command, "--rename", "updates=optimizer.step", "--rules", "adam.toml")
    common = torch.load("out/iter_0000009/common.pt", weights_only=False)
    group = common["optimizer"]["optimizer"]["param_groups"][0]
    assert (group["step"], group["betas"]) == (9, (0.8, 0.95))


def test_state_of_a_partly_frozen_model_is_refused_with_advice_that_works(llama, torch):
    command = llama.train(lambda named: torch.optim.AdamW(named[2:]))
    refused(*command, saying=["frozen", "--exclude"])
    shardkeep(*command, "--exclude", "optimizer*")


@pytest.mark.parametrize("kind", ["amsgrad", "momentum_buffer", "lr", "steps"])
def test_optimizer_that_megatron_cannot_resume_is_refused(llama, torch, kind):
    def make(parameters):
        if kind == "momentum_buffer":
            return torch.optim.SGD(parameters, momentum=0.9)
        rate = 0.5 if kind == "lr" else 1e-3
        groups = [{"params": parameters[:1], "lr": rate}, {"params": parameters[1:]}]
        return torch.optim.AdamW(groups, amsgrad=kind == "amsgrad")

    command = llama.train(make, lambda state: kind == "steps" and state["state"][0]["step"].add_(2))
    refused(*command, saying=["max_exp_avg_sq" if kind == "amsgrad" else kind, "--exclude"])
    shardkeep(*command, "--exclude", "*optim*")


@pytest.mark.parametrize("to", ["hf", "megatron"])
def test_filter_does_not_excuse_a_missing_weight(llama, to):
    command = [
        "convert",
        llama.save(args=ARGS),
        "out",
        "--to",
        to,
        "--exclude",
        "*final_layernorm*",
    ]
    refused(*command, saying=["final_layernorm", "--allow-incomplete"])
    shardkeep(*command, "--allow-incomplete")


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "helium"},
        {"is_causal": False},
        {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1},
    ],
)
def test_configuration_that_megatron_would_not_honour_is_refused(llama, change):
    shutil.copytree(llama.hf, "given")
    source = llama.config(**change)
    refused("convert", source, "out", "--to=megatron", "--rules=llama", saying=[[*change][-1]])


def test_export_has_the_extra_state_of_transformer_engine_and_says_its_flags(llama):
    shutil.copytree(llama.hf, "given")
    source = llama.config(rope_parameters=LLAMA3 | {"rope_theta": 5e5})
    notes = shardkeep("convert", source, "out", "--to", "megatron", "--layout", "tp=2").stderr
    for flag in [
        "--finetune",
        "--norm-epsilon 1e-06",
        "--num-query-groups 2",
        "--padded-vocab-size 256",
        "--rotary-base 500000",
        "--tensor-model-parallel-size 2",
        "--use-rope-scaling",
        "must pass rope_scaling_factor",
    ]:
        assert flag in notes
    assert "warning" not in notes
    objects = report("inspect", "out")["objects"]
    assert "decoder.final_layernorm._extra_state/shard_0_1" in objects
    assert "decoder.layers.self_attention.core_attention._extra_state/shard_2_3" in objects
