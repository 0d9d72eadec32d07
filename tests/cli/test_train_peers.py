"""Compares the trainer's models and its optimizer with those of transformers and PyTorch."""

import json
from pathlib import Path

import numpy as np
import pytest

from checkpoints import tensor, write_safetensors
from harness import ROOT, fixture, need_module, report, shardkeep
from training import (
    SMALL_GPT2,
    SMALL_LLAMA,
    arrays_in,
    assert_close,
    metrics,
    results_of,
    train,
    write_run,
)

pytestmark = [pytest.mark.peer, pytest.mark.usefixtures("_remove_files_afterwards")]

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
VARIANTS = {
    "gpt2_untied": SMALL_GPT2
    | {
        "tie_word_embeddings": False,
        "activation_function": "gelu",
        "scale_attn_by_inverse_layer_idx": True,
        "n_inner": 20,
    },
    "gpt2_unscaled": SMALL_GPT2 | {"scale_attn_weights": False, "activation_function": "relu"},
    # This configuration is spelled as transformers 4 writes it.
    "llama3": SMALL_LLAMA
    | {"rope_scaling": LLAMA3_ROPE, "rope_theta": 100.0, "tie_word_embeddings": True},
    "llama_biases": SMALL_LLAMA
    | {
        "attention_bias": True,
        "mlp_bias": True,
        "head_dim": 6,
        "pad_token_id": 3,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0},
    },
    "mistral": SMALL_LLAMA | {"model_type": "mistral", "sliding_window": 20},
    "qwen2": SMALL_LLAMA | {"model_type": "qwen2", "num_key_value_heads": 1},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_model_options_and_padded_batches_mean_what_they_do_in_transformers(
    torch, transformers, variant
):
    torch.manual_seed(0)
    Path("config.json").write_text(json.dumps(VARIANTS[variant]))
    config = transformers.AutoConfig.from_pretrained(".")
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained("model")
    ids = torch.randint(0, 8, (3, 20))
    mask = torch.ones_like(ids)
    mask[0, 13:] = mask[1, :5] = 0
    labels = ids.masked_fill((mask == 0) | (mask.roll(1, 1) == 0), -100)
    batch = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    write_safetensors("batch", {name: tensor(each, "I64") for name, each in batch.items()})

    options = ["--config", "config.json", "--grads", "--out", "out.safetensors", "--layout", "tp=2"]
    assert shardkeep("eval", "model", "--batch", "batch", *options, ranks=2).stderr == ""
    found, expected = arrays_in("out.safetensors"), results_of(model, **batch)
    for results in (found, expected):
        results["logits"] = results["logits"][mask.numpy() == 1]
    assert_close(found, expected)


def test_real_gpt2_has_transformers_ids_and_loss_on_real_text(torch, transformers, gpt2):
    text = (ROOT / "LICENSE").read_text()[:1200] + " naïve — 東京 🙂\n"
    Path("text.txt").write_text(text)
    ids = transformers.AutoTokenizer.from_pretrained(gpt2)(text, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(gpt2).requires_grad_(False)
    expected = model(ids, labels=ids)

    shardkeep("eval", gpt2, "--text", "text.txt", "--out", "out.safetensors")
    found = arrays_in("out.safetensors")
    assert found["input_ids"].tolist() == ids.tolist()
    assert_close({0: found["logits"]}, {0: expected.logits.numpy()})
    assert found["loss"] == pytest.approx(expected.loss.item(), abs=1e-4)

    logits = torch.cat([model(window).logits for window in ids.split(200, 1)], 1)
    loss = torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:]).item()
    assert report("eval", gpt2, "--text", "text.txt", "--seq-len", 200) == {
        "loss": pytest.approx(loss, abs=1e-4),
        "tokens": ids.numel() - 1,
    }


@pytest.mark.parametrize(
    ("case", "kind", "special"),
    [("hf_gpt2", "AdamW", "ln_1.weight"), ("hf_llama_gqa", "AdamW", "k_proj.weight"),
     ("hf_llama_gqa", "Adam", "up_proj.weight")],
)  # fmt: skip
def test_twenty_steps_match_pytorch_and_export(torch, transformers, case, kind, special):
    write_run()
    rows = np.random.default_rng(1).integers(0, 257, (20, 6, 16))
    np.save("tokens.npy", rows.reshape(-1, 16))
    train(
        *["model.config=", f"model.from={fixture(case)}", "data.shuffle=false", "train.steps=20"],
        *[f"optimizer.kind={kind}", "optimizer.betas=[0.8, 0.95]", "optimizer.eps=1e-6"],
        *["optimizer.weight_decay=0.1", "optimizer.max_grad_norm=3", "optimizer.bucket_size=9KB"],
        f"optimizer.groups=[{{names=['*{special}'], weight_decay=0.7}}]",
        *["schedule.kind=cosine", "schedule.warmup_steps=3", "checkpoint.every=0"],
        ranks=2,
    )

    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(fixture(case)).train()
    groups = [
        {"params": [each], "weight_decay": 0.7 if name.endswith(special) else 0.1 * (each.ndim - 1)}
        for name, each in model.named_parameters()
    ]
    optimizer = getattr(torch.optim, kind)(groups, lr=1e-3, betas=(0.8, 0.95), eps=1e-6)
    schedule = need_module("transformers.optimization").get_cosine_schedule_with_warmup(
        optimizer, 3, 20
    )
    for ids, line in zip(torch.from_numpy(rows), metrics(), strict=True):
        loss = model(ids, labels=ids).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 3)
        assert line["loss"] == pytest.approx(loss.item(), abs=1e-4)
        assert line["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
        assert line["lr"] == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    shardkeep("convert", "run", "hf", "--to", "hf")
    exported, problems = load("hf", output_loading_info=True)
    assert not any(problems.values())
    weights = [
        {name: each.detach().numpy() for name, each in source.named_parameters()}
        for source in (exported, model)
    ]
    assert_close(*weights)
