"""Builds tiny models of transformers in which every weight matters, and checks that they load."""

SIZES = {
    "vocab_size": 96,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 40,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
_SEQ2SEQ = {"decoder_start_token_id": 0}
_VISION = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4} | {
    key: SIZES[key] for key in list(SIZES)[1:5]
}
# Each type of model has its Auto class and the settings that it needs besides SIZES. The first five
# types have rule files.
MODELS = {
    "llama": ("CausalLM", {"attention_bias": True}),
    "mixtral": ("CausalLM", {"num_local_experts": 3}),
    "gpt2": ("CausalLM", {}),
    "t5": ("Seq2SeqLM", _SEQ2SEQ | {"d_kv": 8, "d_ff": 24, "num_decoder_layers": 2}),
    "esm": ("MaskedLM", {"position_embedding_type": "rotary", "token_dropout": False}),
    "qwen3": ("CausalLM", {"tie_word_embeddings": True}),
    "qwen3_moe": ("CausalLM", _EXPERTS | {"num_experts": 3}),
    "gemma2": ("CausalLM", {}),
    "phi3": ("CausalLM", {}),
    "olmo2": ("CausalLM", {}),
    "gpt_neox": ("CausalLM", {}),
    "opt": ("CausalLM", {"ffn_dim": 24, "word_embed_proj_dim": 16}),
    "mamba": ("CausalLM", {"state_size": 4}),
    "bert": ("MaskedLM", {}),
    "roberta": ("SequenceClassification", {}),
    "bart": (
        "Seq2SeqLM",
        _SEQ2SEQ
        | {"decoder_layers": 2, "decoder_attention_heads": 2}
        | {"encoder_ffn_dim": 24, "decoder_ffn_dim": 24},
    ),
    "llava": ("ImageTextToText", {}),
}


def auto_class(transformers, model_type):
    return getattr(transformers, f"AutoModelFor{MODELS[model_type][0]}")


def tiny(torch, transformers, model_type, seed=0, **settings):
    torch.manual_seed(seed)
    sizes = SIZES | MODELS[model_type][1] | settings
    if model_type == "llava":
        text = sizes | {"model_type": "llama"}
        sizes = {"text_config": text, "vision_config": dict(_VISION), "image_token_index": 70}
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    model = auto_class(transformers, model_type).from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return model.eval()


def logits(torch, model):
    tokens = torch.arange(3, 19)[None]
    extra = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=tokens, **extra).logits


def assert_loads_as(torch, directory, model):
    loaded, info = type(model).from_pretrained(directory, output_loading_info=True)
    assert not any(info.values()), info
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    # The order of a product's sums depends on how the weights are aligned in memory.
    torch.testing.assert_close(logits(torch, loaded), logits(torch, model), rtol=0, atol=1e-5)
