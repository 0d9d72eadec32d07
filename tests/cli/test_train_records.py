"""Tests proteins in FASTA and pairs in JSON Lines, in the forms that people have them."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest

from harness import ROOT, fixture, refused, shardkeep
from training import SMALL_ESM, SMALL_T5, arrays_in, metrics, train, train_arguments, write_run

FASTA = b">one\nMKTAYIAKQRQISFVK\n>two words\nLAGX\n"
PAIRS = '{"source": "one two", "target": "eins"}\n{"source": "three", "target": "drei"}\n'
TOKENIZER = ROOT / "examples/models/t5"


def proteins_in(contents):
    Path("proteins").write_bytes(contents)
    notes = shardkeep("eval", fixture("hf_esm_rotary"), "--text", "proteins", "--out", "out").stderr
    batch = arrays_in("out")
    return np.where(batch["labels"] == -100, batch["input_ids"], batch["labels"]).tolist(), notes


@pytest.mark.parametrize(
    "contents",
    [
        b"\xef\xbb\xbf\r\n>one\r\nmktayiak\r\n\r\nQRQ ISFVK*\r\n\r\n>two\r\nLAGx\r\n*",
        b"; a comment\r>one\rMKTAYIAKQRQISFVK \r>\rLAGX",
        gzip.compress(FASTA),
        gzip.compress(FASTA[:9]) + gzip.compress(FASTA[9:]) + gzip.compress(b"") + bytes(9),
    ],
    ids=["windows", "old", "gzip", "bgzip"],
)
def test_fasta_as_people_have_it_gives_the_same_proteins(contents):
    first = [0, 20, 15, 11, 5, 19, 12, 5, 15, 16, 10, 16, 12, 8, 18, 7, 15, 2]
    assert proteins_in(contents) == ([first, [0, 4, 5, 6, 24, 2] + [1] * 12], "")


def test_unknown_residues_are_counted():
    proteins, notes = proteins_in(b">one\nL\n>two\nLJ*L\n")
    assert proteins[1] == [0, 4, 3, 3, 4, 2]
    assert "2 characters" in notes
    assert "line 3" in notes


@pytest.mark.parametrize(
    ("contents", "phrases"),
    [
        (b"", ["line 1", "empty"]),
        (gzip.compress(b"\n\n"), ["line 1", "empty"]),
        (b">one\nMK\n\n>two x\n\n>three\nMK\n", ["line 4", "'>two' has no sequence"]),
        (b">one\nMK\n>two\n*", ["line 3", "no sequence"]),
        (b"\nMKTAY\n", ["line 2", "not FASTA"]),
        (b">one\nMK>two\nMK\n", ["line 2", "new line"]),
        (">one\nM\u00a0K\n".encode(), ["line 2", "0xC2"]),
        (gzip.compress(FASTA)[:-9], ["gzip", "cut off"]),
        (gzip.compress(FASTA)[:-8] + bytes(8), ["gzip", "damaged"]),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value[-1],
)
def test_bad_fasta_is_refused_with_its_line(contents, phrases):
    write_run(SMALL_ESM)
    Path("p.fa").write_bytes(contents)
    refused(*train_arguments("data.path=p.fa"), saying=["p.fa", *phrases])


def test_long_proteins_are_cropped_and_counted():
    write_run(SMALL_ESM)
    # The input is far longer than the part that is read at a time, also when it is compressed.
    letters = np.random.default_rng(0).choice(list("ACDEFGHIKL"), 300_000)
    long = ">long\n" + "\n".join(map("".join, letters.reshape(-1, 60)))
    Path("p.gz").write_bytes(gzip.compress(f"{long}\n>fits\n{'A' * 14}\n>a\nAA\n>b\nA\n".encode()))
    result = train("data.path=p.gz", "data.shuffle=false", "train.steps=2")
    assert "1 of its 4 proteins is longer than 16 tokens" in result.stderr
    assert "2 cropped" in result.stdout
    counts = [(line["consumed_samples"], line["tokens"], line["cropped"]) for line in metrics()]
    assert counts == [(8, 78, 2), (16, 78, 2)]
    refused(*train_arguments("data.path=p.gz", "data.token_budget=8"), saying=["Raise it to 16"])


def test_resume_warns_of_other_masking_and_validation_without_labels_has_no_loss():
    write_run(SMALL_ESM)
    Path("p.fa").write_bytes(FASTA)
    changes = ["data.path=p.fa", "data.validation_path=p.fa"]
    train(*changes, "train.steps=1")
    assert "masking was" in train(*changes, "train.steps=2", "data.mask_rate=1e-9").stderr
    assert metrics()[1]["validation_loss"] is None


def train_on_pairs(contents, *changes, name="pairs.jsonl"):
    write_run(SMALL_T5 | {"vocab_size": 256})
    Path(name).write_bytes(contents)
    return train_arguments(f"data.path={name}", f"data.tokenizer={TOKENIZER}", *changes)


def test_pairs_as_people_have_them_give_the_same_run():
    shardkeep(*train_on_pairs(PAIRS.encode(), "train.steps=2", "checkpoint.dir=plain"))
    other = PAIRS.replace("source", "prompt").replace('"target"', '"score": NaN, "completion"')
    other = "\ufeff" + other.replace("\n", "\r\n\r\n").strip()
    shardkeep(*train_on_pairs(gzip.compress(other.encode()), "train.steps=2", name="data"))
    assert metrics() == metrics("plain")


def test_long_pairs_are_cropped_and_counted():
    pairs = PAIRS + json.dumps({"source": "x", "target": "y " * 50})
    result = shardkeep(*train_on_pairs(pairs.encode(), "train.steps=1"))
    assert "1 of its 3 pairs is longer than 16 tokens" in result.stderr
    assert metrics()[0]["cropped"] == 2


@pytest.mark.parametrize(
    ("contents", "phrases"),
    [
        ("", ["line 1", "empty"]),
        ("{source: 1}\n" + PAIRS, ["line 1", "malformed at byte 2"]),
        (PAIRS + '\n{"source": "a", "tar', ["line 4", "cut off"]),
        (PAIRS + '{"source": "a"}', ["line 3", "no 'target'"]),
        (PAIRS + '{"source": "a", "target": null}', ["line 3", "not a string"]),
        ('{"source": "web", "input": "a", "target": "b"}', ["line 1", "keep only one"]),
        ('{"text": "a"}', ["line 1", "jq -r .text"]),
        ('[{"source": "a", "target": "b"}]', ["line 1", "JSON array"]),
        (
            '{"instruction": "a", "input": "", "output": "b", "source": "c"}',
            ["line 1", "'instruction'"],
        ),
    ],
)
def test_bad_pair_is_refused_with_its_line(contents, phrases):
    refused(*train_on_pairs(contents.encode()), saying=["pairs.jsonl", *phrases])


def test_t5_says_what_it_lacks_to_read_text():
    write_run(SMALL_T5)
    Path("text").write_text("some text")
    refused(*train_arguments("data.path=text"), saying=["spiece.model", "data.tokenizer"])
    bpe = f"data.tokenizer={ROOT}/examples/models/gpt2"
    refused(*train_arguments("data.path=text", bpe), saying=["no SentencePiece tokenizer"])
    refused(*train_on_pairs(b"a\tb\n", name="pairs.tsv"), saying=["pairs.tsv", "a table"])
    Path("spiece.model").write_text("not one")
    refused(*train_arguments("data.path=text"), saying=["spiece.model", "cannot load"])
    refused(*train_arguments("parallel.layout=pp=5"), saying=["encoder's 2 layers", "is pp=4"])
