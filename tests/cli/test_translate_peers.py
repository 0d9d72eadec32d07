"""A translated model must compute in Megatron-Core what it computes in transformers."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from harness import HANG_SECONDS, fixture_file, need_module, shardkeep, unavailable

pytestmark = [pytest.mark.peer, pytest.mark.usefixtures("_remove_files_afterwards")]

LLAMA = {
    "vocab_size": 50,
    "hidden_size": 24,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e4,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
GPT2 = {"vocab_size": 50, "n_embd": 24, "n_layer": 2, "n_head": 4, "n_positions": 16}
T5 = {"vocab_size": 50, "d_model": 24, "d_kv": 8, "d_ff": 20, "num_layers": 2, "num_heads": 4}
ESM = {name: LLAMA[name] for name in list(LLAMA)[:5]} | {"position_embedding_type": "rotary"}
MODELS = {
    "gpt2": ("GPT2LMHeadModel", GPT2),
    "gpt2-untied": (
        "GPT2LMHeadModel",
        GPT2 | {"tie_word_embeddings": False, "activation_function": "gelu"},
    ),
    "llama3": (
        "LlamaForCausalLM",
        LLAMA | {"rope_parameters": LLAMA3_ROPE, "max_position_embeddings": 9000},
    ),
    "llama-linear": (
        "LlamaForCausalLM",
        LLAMA | {"rope_parameters": {"rope_type": "linear", "factor": 4.0}},
    ),
    "llama-biased": ("LlamaForCausalLM", LLAMA | {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("MistralForCausalLM", LLAMA | {"sliding_window": 4}),
    "qwen2": ("Qwen2ForCausalLM", LLAMA | {"tie_word_embeddings": True}),
    "qwen2-interleaved": ("Qwen2ForCausalLM", LLAMA),
    "mixtral": ("MixtralForCausalLM", LLAMA | {"num_local_experts": 4}),
    "mixtral-fused": ("MixtralForCausalLM", LLAMA | {"num_local_experts": 4}),
    "t5": ("T5ForConditionalGeneration", T5 | {"num_decoder_layers": 3}),
    "t5-gated": ("T5ForConditionalGeneration", T5 | {"feed_forward_proj": "gated-gelu"}),
    "esm": ("EsmForMaskedLM", ESM | {"pad_token_id": 1, "layer_norm_eps": 1e-5}),
}
INTERLEAVED = 'extends = "llama"\nmegatron.args.rotary_interleaved = true'


@pytest.fixture(scope="module")
def files(torch):
    return need_module("safetensors.torch")


def load_strictly(model_class, path, **options):
    model, problems = model_class.from_pretrained(path, output_loading_info=True, **options)
    assert not any(problems.values())
    return model.eval().requires_grad_(False)


@pytest.fixture(scope="module")
def cases(torch, transformers, files, tmp_path_factory):
    """Returns each model's directory, a batch, and the logits that transformers gives."""
    if importlib.util.find_spec("megatron") is None:
        unavailable("the Python package megatron-core is not installed")
    root = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    results = {}
    for name, (class_name, settings) in MODELS.items():
        model_class = getattr(transformers, class_name)
        model = model_class(model_class.config_class(**settings)).eval().requires_grad_(False)
        # Fresh norms and biases are all alike, and would hide a mix-up.
        for parameter in model.parameters():
            parameter.normal_(mean=0.5 if parameter.ndim == 1 else 0, std=0.3)
        case = root / name
        model.save_pretrained(case / "hf", save_original_format=not name.endswith("fused"))
        inputs = ["input_ids", "decoder_input_ids"] if name.startswith("t5") else ["input_ids"]
        batch = {each: torch.randint(2, 50, (2, 12)) for each in inputs}
        files.save_file(batch, case / "batch.safetensors")
        options = []
        if name.endswith("interleaved"):
            (case / "rules.toml").write_text(INTERLEAVED)
            options = ["--rules", case / "rules.toml"]
        shardkeep("convert", case / "hf", case / "megatron", "--to", "megatron", *options)
        shardkeep("convert", case / "megatron", case / "tensors.safetensors")
        results[name] = case, batch, model(**batch).logits
    subprocess.run(
        [sys.executable, Path(__file__).with_name("megatron_forward.py"), *root.iterdir()],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TORCH_COMPILE_DISABLE": "1"},
        timeout=HANG_SECONDS,
        check=True,
    )
    return results


@pytest.mark.parametrize("name", MODELS)
def test_megatron_computes_the_logits_of_transformers(cases, torch, files, name):
    case, _, expected = cases[name]
    logits = files.load_file(case / "logits.safetensors")["logits"]
    # Both sides compute in fp32, but they sum in different orders.
    torch.testing.assert_close(logits[..., :50], expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", MODELS)
def test_configuration_built_from_arguments_gives_the_same_model(cases, torch, transformers, name):
    case, batch, expected = cases[name]
    shardkeep("convert", case / "megatron", "back", "--to", "hf", "--exclude", "files/*")
    shardkeep("diff", case / "hf", "back", "--exclude", "files/*")
    model = load_strictly(getattr(transformers, MODELS[name][0]), "back")
    assert model.config.architectures == [MODELS[name][0]]
    assert torch.equal(model(**batch).logits, expected)


@pytest.mark.parametrize("case", ["megatron_tp2_pp2", "megatron_distopt_fully_reshardable"])
def test_export_of_a_megatron_fixture_gives_its_logits(torch, transformers, files, case):
    shardkeep("convert", fixture_file(case, "checkpoint"), "hf", "--to", "hf")
    reference = files.load_file(fixture_file(case, "reference.safetensors"))
    model = load_strictly(transformers.AutoModelForCausalLM, "hf", dtype=torch.float32)
    expected = reference["logits"][..., : model.config.vocab_size]
    torch.testing.assert_close(model(reference["input_ids"]).logits, expected, atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", ["gpt2", "qwen2", "mixtral", "t5", "esm"])
@pytest.mark.parametrize("writer", ["lightning", "dcp"])
@pytest.mark.parametrize("steps", [["hf"], ["megatron", "hf"]], ids="-".join)
def test_state_dict_in_a_training_state_is_exported(
    cases, torch, transformers, name, writer, steps
):
    case, batch, expected = cases[name]
    model_class = getattr(transformers, MODELS[name][0])
    weights = load_strictly(model_class, case / "hf").state_dict()
    if writer == "dcp":
        state = {"model": weights, "step": 3}
        need_module("torch.distributed.checkpoint").save(state, checkpoint_id="in", no_dist=True)
    else:
        wrapped = {f"net._orig_mod.{key}": each for key, each in weights.items()}
        torch.save({"state_dict": wrapped, "global_step": 3}, "in")
    for source, target in zip(["in", *steps], steps, strict=False):
        shardkeep("convert", source, target, "--to", target, "--config", case / "hf")
    assert torch.equal(load_strictly(model_class, "hf")(**batch).logits, expected)


def test_torch_training_state_reaches_megatron_with_its_settings(cases, torch, transformers):
    case, batch, _ = cases["gpt2"]
    model = transformers.GPT2LMHeadModel.from_pretrained(case / "hf")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.25, betas=(0.5, 0.75))
    for _ in range(2):
        model(**batch).logits.sum().backward()
        optimizer.step()
    state = need_module("torch.distributed.checkpoint.state_dict").get_state_dict(model, optimizer)
    torch.save(dict(zip(["model", "optim"], state, strict=True)), "state.pt")
    shardkeep("convert", "state.pt", "megatron", "--to", "megatron", "--config", case / "hf")
    common = torch.load("megatron/iter_0000002/common.pt", weights_only=False)
    group = common["optimizer"]["optimizer"]["param_groups"][0]
    assert (group["step"], group["lr"], group["betas"]) == (2, 0.25, (0.5, 0.75))


@pytest.mark.parametrize(
    ("model", "revision"),
    [
        ("google-t5/t5-small", "df1b051c49625cf57a3d0d8d3863ed4d13564fe4"),
        ("openai-community/gpt2", "607a30d783dfa663caf39e06633721c8d4cfcd7e"),
    ],
)
def test_real_model_survives_every_format(model, revision):
    hub = need_module("huggingface_hub")
    try:
        for name in ["config.json", "model.safetensors"]:
            source = Path(hub.hf_hub_download(model, name, revision=revision)).parent
    except Exception as error:  # The client's errors have no common base.
        unavailable(f"{model} cannot be downloaded: {error}")
    for to in [
        "megatron",
        "shardkeep",
        "dcp",
        "safetensors",
        "torch",
        "deepspeed-universal",
        "hdf5",
    ]:
        layout = ["--layout", "tp=2,pp=2"] if to in ("megatron", "shardkeep", "dcp") else []
        config = ["--config", source] if to == "safetensors" else []
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            shardkeep("convert", source, f"{scratch}/there", "--to", to, *layout)
            shardkeep("convert", f"{scratch}/there", f"{scratch}/back", "--to", "hf", *config)
            shardkeep("diff", source, f"{scratch}/back")
