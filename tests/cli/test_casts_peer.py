"""--dtype gives the tensors that transformers' from_pretrained(dtype=...) gives."""

import json
import re

import pytest

from harness import download, need_module, shardkeep
from test_families_peers import T5_REVISIONS

pytestmark = [pytest.mark.peer, pytest.mark.usefixtures("_remove_files_afterwards")]

DECODER = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ENCODER = {key: DECODER[key] for key in list(DECODER)[:5]}
EXPERTS = DECODER | {"moe_intermediate_size": 8, "num_experts_per_tok": 2}
ROUTED = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
INDEXER = {"q_lora_rank": 8, "o_lora_rank": 8, "o_groups": 2, "index_n_heads": 2}
T5 = {"vocab_size": 40, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
VISION = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 28}
MODELS = {
    "LlamaForCausalLM": DECODER,
    "GPT2LMHeadModel": {"vocab_size": 40, "n_embd": 16, "n_layer": 1, "n_head": 2},
    "BertModel": ENCODER,
    "T5ForConditionalGeneration": T5,
    "UMT5EncoderModel": T5,
    "RwkvForCausalLM": ENCODER,
    "GptOssForCausalLM": EXPERTS | {"num_local_experts": 4},
    "AfmoeForCausalLM": EXPERTS | {"num_experts": 4},
    "Glm4MoeForCausalLM": ROUTED,
    "Ernie4_5_MoeForCausalLM": EXPERTS | {"moe_num_experts": 4, "moe_k": 2},
    # These two models have other names in their files than in their modules.
    "HYV3ForCausalLM": EXPERTS | {"num_experts": 4},
    "DeepseekV4ForCausalLM": EXPERTS | {"n_routed_experts": 4, "num_hidden_layers": 5} | INDEXER,
    # These models create tensors with a fixed dtype.
    "EsmForMaskedLM": ENCODER | {"position_embedding_type": "rotary", "pad_token_id": 1},
    "DebertaModel": ENCODER,
    "XLNetModel": {"vocab_size": 40, "d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 8},
    "HunYuanMoEV1ForCausalLM": DECODER | {"num_experts": 2},
    # T5's patterns apply to the whole of this model.
    "Blip2ForConditionalGeneration": {
        "text_config": T5 | {"model_type": "t5"},
        "vision_config": VISION | {"num_attention_heads": 2},
        "qformer_config": ENCODER,
    },
}


def assert_casts_as_transformers(torch, load_file, cls, source):
    for word, dtype in {"bf16": torch.bfloat16, "f16": torch.float16}.items():
        cls.from_pretrained(source, dtype=dtype).save_pretrained(f"theirs-{word}")
        shardkeep("convert", source, word, "--to", "hf", "--dtype", word)
        theirs = load_file(f"theirs-{word}/model.safetensors")
        torch.testing.assert_close(load_file(f"{word}/model.safetensors"), theirs, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script:DeprecationWarning")
@pytest.mark.parametrize("name", MODELS)
def test_tiny_model_equals_from_pretrained(torch, transformers, load_file, name):
    torch.manual_seed(0)
    cls = getattr(transformers, name)
    model = cls(cls.config_class(**MODELS[name]))
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_()
    model.save_pretrained("model")
    assert_casts_as_transformers(torch, load_file, cls, "model")


def test_model_in_16_bits_is_widened_as_transformers_widens_it(torch, transformers, load_file):
    cls = transformers.GptOssForCausalLM
    cls(cls.config_class(**MODELS[cls.__name__])).bfloat16().save_pretrained("model")
    assert_casts_as_transformers(torch, load_file, cls, "model")


def test_training_checkpoint_has_the_modules_names(torch, transformers, load_file):
    cls = transformers.HYV3ForCausalLM
    model = cls(cls.config_class(**MODELS[cls.__name__]))
    model.save_pretrained("model")
    torch.save({"model": model.state_dict(), "step": 1}, "training.pt")
    shardkeep("convert", "training.pt", "out.safetensors", "--dtype", "bf16", "--config", "model")
    theirs = cls.from_pretrained("model", dtype=torch.bfloat16).state_dict()
    theirs = {f"model.{name}": tensor for name, tensor in theirs.items()}
    torch.testing.assert_close(load_file("out.safetensors"), theirs, rtol=0, atol=0)


def test_flan_t5_equals_from_pretrained(torch, transformers, load_file):
    name = "google/flan-t5-small"
    source = download(name, T5_REVISIONS[name], ["config.json", "model.safetensors"])
    assert_casts_as_transformers(torch, load_file, transformers.T5ForConditionalGeneration, source)


@pytest.mark.usefixtures("transformers")
def test_table_is_that_of_the_installed_transformers():
    """If this fails after an upgrade, run tests/cli/transformers_dtypes.py."""
    generator = need_module("transformers_dtypes")
    text = generator.TABLE.read_text()
    assert text == generator.derive()
    for entry in json.loads(text)["entries"]:
        for pattern in entry.get("fp32", []) + entry.get("fp32_in_f16", []):
            assert re.fullmatch(r"[\w.*]+", pattern), "the program knows no other syntax"
