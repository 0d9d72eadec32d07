"""Compares T5 and ESM-2 with transformers, on small models of every kind and published ones."""

import json
from pathlib import Path

import numpy as np
import pytest

from checkpoints import tensor, write_safetensors
from harness import ROOT, download, fixture, need_module, report, shardkeep
from training import (
    SMALL_ESM,
    SMALL_T5,
    arrays_in,
    assert_close,
    metrics,
    results_of,
    train,
    write_run,
)

pytestmark = [pytest.mark.peer, pytest.mark.usefixtures("_remove_files_afterwards")]

T5_FILES = [
    "config.json",
    "model.safetensors",
    "spiece.model",
    "tokenizer.json",
    "tokenizer_config.json",
]
T5_REVISIONS = {
    "google-t5/t5-small": "df1b051c49625cf57a3d0d8d3863ed4d13564fe4",
    "google/flan-t5-small": "0fc9ddf78a1e988dac52e2dac162b0ede4fd74ab",
}
TEXT = (ROOT / "LICENSE").read_text()
PAIRS = [
    ("translate English to German: The house is wonderful.", "Das Haus ist wunderbar."),
    ("summarize: " + TEXT[:1500], "the terms of\tthe  Apache licence "),
    ("The <extra_id_0> walks in<extra_id_1> park</s>", "<extra_id_0> dog <extra_id_1> the"),
    ("na\u00efve \ufb01sh \u2014 \u6771\u4eac \U0001f642 a\u00a0b \u2460\n{x}", ""),
]
# These are human ubiquitin and the two chains of human insulin.
PROTEINS = [
    "MQIFVKTLTGKTITLEVEPSDTIENVKAKIQDKEGIPPDQQRLIFAGKQLEDGRTLSDYNIQKESTLHLVLRLRGG",
    "GIVEQCCTSICSLYQLENYCN",
    "FVNQHLCGSHLVEALYLVCGERGFFYTPKT",
]


def load_whole(kind, path):
    model, problems = kind.from_pretrained(path, output_loading_info=True)
    assert not any(problems.values())
    return model.float()


def expect_same_results(torch, model, path, *options, ranks=None):
    """Expects `eval` and `model` to give the same results on the batch that `eval --text` makes."""
    shardkeep("eval", path, *options, "--out", "out.safetensors", ranks=ranks)
    found = arrays_in("out.safetensors")
    batch = {name: torch.tensor(each) for name, each in found.items() if each.dtype.kind == "i"}
    with torch.no_grad():
        expected = model.eval()(**batch)
    labelled = found["labels"] != -100
    assert_close({0: found["logits"][labelled]}, {0: expected.logits.numpy()[labelled]})
    assert found["loss"] == pytest.approx(expected.loss.item(), abs=1e-4)
    return found


def write_pairs():
    lines = [json.dumps({"source": source, "target": target}) for source, target in PAIRS]
    Path("pairs.jsonl").write_text("\n".join(lines))


def write_proteins(proteins):
    Path("proteins.fa").write_text("".join(f">protein\n{each}\n" for each in proteins))


@pytest.mark.parametrize(
    ("options", "own_head"),
    [
        (SMALL_T5 | {"num_decoder_layers": 1, "feed_forward_proj": "gelu"}, False),
        (SMALL_T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}, True),
        (SMALL_T5 | {"feed_forward_proj": "gated-silu", "tie_word_embeddings": False}, False),
        (
            SMALL_ESM | {"vocab_size": 64, "token_dropout": False, "tie_word_embeddings": False},
            False,
        ),
    ],
)
def test_options_mean_what_they_do_as_transformers_saves_them(
    torch, transformers, options, own_head
):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**options)
    is_t5 = config.is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForMaskedLM
    model = kind.from_config(config).eval()
    if own_head:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained("model")
    # The sequences reach past the last bucket of T5's distances.
    ids = torch.randint(0, 33, (2, 150))
    mask = torch.ones_like(ids)
    mask[0, 90:] = mask[1, :5] = 0
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.flip(0)}
    write_safetensors("batch", {name: tensor(each, "I64") for name, each in batch.items()})

    arguments = ["--batch", "batch", "--grads", "--out", "out", "--layout", "tp=2"]
    assert shardkeep("eval", "model", *arguments, ranks=2).stderr == ""
    assert_close(arrays_in("out"), results_of(model, **batch))
    # save_model keeps a shared weight under another of its names.
    need_module("safetensors.torch").save_model(model, "one.safetensors")
    found = report("eval", "one.safetensors", "--config", "model", "--batch", "batch")
    assert found["loss"] == pytest.approx(arrays_in("out")["loss"], abs=1e-5)


@pytest.mark.parametrize("name", T5_REVISIONS)
def test_real_t5_has_transformers_ids_and_loss_and_fine_tunes(torch, transformers, name):
    path = download(name, T5_REVISIONS[name], T5_FILES)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(path)
    write_pairs()
    found = expect_same_results(torch, model, path, "--text", "pairs.jsonl")
    sources, targets = map(list, zip(*PAIRS, strict=True))
    assert found["input_ids"].tolist() == tokenizer(sources, padding=True).input_ids
    assert np.maximum(found["labels"], 0).tolist() == tokenizer(targets, padding=True).input_ids

    Path("text.txt").write_text(TEXT[:2500])
    options = ["--text", "text.txt", "--seq-len", 128, "--tokenizer", path / "spiece.model"]
    spans = expect_same_results(torch, model, path, *options)
    assert spans["labels"][0, 0] == tokenizer.convert_tokens_to_ids("<extra_id_0>")
    words = np.concatenate([spans["input_ids"], spans["labels"]], axis=1)
    words = words[(words > 1) & (words < 32000)]
    assert sorted(words) == sorted(tokenizer(TEXT[:2500]).input_ids[: len(words)])

    write_run()
    changes = ["model.config=", f"model.from={path}", "data.path=pairs.jsonl", "data.seq_len=32"]
    changes += ["train.steps=3", "train.global_batch=4", "train.micro_batch=2", "model.dropout=0"]
    train(*changes, "optimizer.lr=3e-4", "checkpoint.every=0", "parallel.layout=pp=2", ranks=2)
    assert metrics()[-1]["loss"] < 0.8 * metrics()[0]["loss"]
    shardkeep("convert", "run", "tuned", "--to", "hf")
    tuned = load_whole(transformers.AutoModelForSeq2SeqLM, "tuned")
    assert expect_same_results(torch, tuned, "run", "--text", "pairs.jsonl")["loss"] < found["loss"]


def test_t5_tokenizer_reads_the_same_from_each_of_its_files(transformers):
    name = "google/flan-t5-small"
    path = download(name, T5_REVISIONS[name], T5_FILES)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    tokenizer.save_pretrained("saved")
    write_run(SMALL_T5 | {"vocab_size": 32128})
    train("train.steps=1")
    # The text is longer than the part that the reader takes at a time.
    text = "".join(each.read_text() for each in sorted((ROOT / "docs").glob("[a-f]*.md")))
    Path("pairs.jsonl").write_text(json.dumps({"source": text[:20_000], "target": "a"}))
    Path("text.txt").write_text(text)
    losses = set()
    for file in [path / "spiece.model", path / "tokenizer.json", "saved"]:
        options = ["--tokenizer", file, "--seq-len", 9000]
        shardkeep("eval", "run", "--text", "pairs.jsonl", *options, "--out", "out")
        assert arrays_in("out")["input_ids"][0].tolist() == tokenizer(text[:20_000]).input_ids
        losses.add(report("eval", "run", "--text", "text.txt", *options[:2])["loss"])
    assert len(losses) == 1


def test_real_esm_has_transformers_ids_and_loss_and_keeps_all_it_came_with(torch, transformers):
    path = download(
        "facebook/esm2_t6_8M_UR50D",
        "c731040fcd8d73dceaa04b0a8e6329b345b0f5df",
        ["config.json", "model.safetensors", "vocab.txt", "tokenizer_config.json"],
    )
    model = transformers.AutoModelForMaskedLM.from_pretrained(path)
    # Far positions show whether the rotary frequencies are the stored ones.
    proteins = [*PROTEINS, PROTEINS[0] * 9 + "XBUZO"]
    write_proteins(proteins)
    found = expect_same_results(
        torch, model, path, "--text", "proteins.fa", "--layout", "cp=2", ranks=2
    )
    ids = np.where(found["labels"] == -100, found["input_ids"], found["labels"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    assert ids.tolist() == tokenizer(proteins, padding=True).input_ids

    write_run()
    changes = ["model.config=", f"model.from={path}", "data.path=proteins.fa", "data.seq_len=128"]
    changes += ["model.dtype=bf16", "train.global_batch=2", "optimizer.lr=1e-5"]
    train(*changes, "train.steps=1")
    train(*changes, "train.steps=2")
    shardkeep("convert", "run", "tuned", "--to", "hf")
    tuned = load_whole(transformers.AutoModelForMaskedLM, "tuned")
    before, after = arrays_in(path / "model.safetensors"), arrays_in("tuned/model.safetensors")
    carried = [name for name in before if "contact_head" in name or "inv_freq" in name]
    assert len(carried) == 8
    assert all(np.array_equal(before[name], after[name]) for name in carried)
    assert tuned.lm_head.decoder.weight is tuned.esm.embeddings.word_embeddings.weight


@pytest.mark.parametrize("source", ["fixture", "fresh"])
def test_esm_run_exports_what_transformers_computes_alike(torch, transformers, source):
    write_run(SMALL_ESM)
    write_proteins(PROTEINS)
    start = ["model.config=", f"model.from={fixture('hf_esm_rotary')}"] * (source == "fixture")
    train(*start, "data.path=proteins.fa", "parallel.layout=cp=2", ranks=2)
    shardkeep("convert", "run", "tuned", "--to", "hf")
    tuned = load_whole(transformers.AutoModelForMaskedLM, "tuned")
    found = expect_same_results(torch, tuned, "run", "--text", "proteins.fa")
    ids = np.where(found["labels"] == -100, found["input_ids"], found["labels"])
    tokenizer = transformers.AutoTokenizer.from_pretrained("tuned")
    assert ids.tolist() == tokenizer(PROTEINS, padding=True).input_ids


def test_esm_starts_from_pytorchs_optimizer_which_numbers_the_contact_head(torch, transformers):
    model = transformers.AutoModelForMaskedLM.from_pretrained(fixture("hf_esm_rotary"))
    optimizer = torch.optim.AdamW(model.parameters())
    ids = torch.arange(4, 24)[None]
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "state.pt")
    write_run()
    write_proteins(PROTEINS)
    start = ["model.from=state.pt", f"model.config={fixture('hf_esm_rotary')}"]
    # With this beta, the step leaves the moment as it was loaded.
    train(*start, "data.path=proteins.fa", "train.steps=1", "optimizer.betas=[0.9999999, 0.9]")
    shardkeep("convert", "run", "state.safetensors")
    found = arrays_in("state.safetensors")["optimizer.exp_avg.lm_head.bias"]
    assert_close({0: found}, {0: optimizer.state[model.lm_head.bias]["exp_avg"].numpy()})
