"""Compares the trainer's data readers with the tools that write and tokenize such data."""

import json
import random
import sysconfig
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from harness import ROOT, need_module, run, unavailable

pytestmark = pytest.mark.peer

GPT2_REVISION = "607a30d783dfa663caf39e06633721c8d4cfcd7e"
CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = (
    rf"{CONTRACTIONS}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{{1,3}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
)
QWEN2 = LLAMA3.replace("{1,3}", "")
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
BY_CASE = (
    rf"[^\r\n\p{{L}}\p{{N}}]?(?:{UPPER}*{LOWER}+|{UPPER}+{LOWER}*){CONTRACTIONS}?"
    rf"|\d{{1,3}}| ?[\p{{P}}\p{{S}}]+[\r\n/]*|{SPACES}"
)

SCRIPTS = [
    "Größere Bären don't, WE'LL and it'\u017f",
    "Съешь ещё этих мягких булок",
    "Ξεσκεπάζω την ψυχοφθόρα",
    "天地玄黄。宇宙洪荒、いろはにほへと ｶﾀｶﾅ",
    "다람쥐 헌 쳇바퀴에 타고파",
    "نصٌّ حكيمٌ ١٢٣٤ דְּבַר",
    "ऋषियों को सताने वाले ४५६ เป็นมนุษย์สุดประเสริฐ",
    "Tiếng Việt ½ Ⅷ ² 1234567.89",
    "👩‍👩‍👧 🇳🇴 👍🏽 ❤️ \U0001fae8",
]
ODD_SPACES = " \t\n\v\f\x1c\x85\xa0\u1680\u180e\u2003\u200b\u2028\u202f\u3000\ufeff"
ADDED = {
    "<|endoftext|>": {"special": True},
    "<|end": {"special": True},
    "<left>": {"lstrip": True},
    "<right>": {"rstrip": True, "normalized": False},
    "<both>": {"lstrip": True, "rstrip": True, "special": True},
    "ing": {"single_word": True},
    "e\u0301te\u0301": {"normalized": True},
    "\u212b!": {"normalized": False},
    "\t\t": {"normalized": False},
}


@pytest.fixture(scope="module")
def tokenizers():
    return need_module("tokenizers")


@pytest.fixture(scope="module")
def corpus():
    """Returns prose, code, many scripts, and random mixtures of everything awkward."""
    files = [ROOT / "README.md", ROOT / "ckpt/loading/loader.cc"]
    files.append(Path(sysconfig.get_path("stdlib"), "textwrap.py"))
    rng = random.Random(1)
    scripts = [unicodedata.normalize(form, line) for line in SCRIPTS for form in ["NFC", "NFD"]]
    kinds = [
        scripts,
        "".join(scripts),
        ODD_SPACES,
        [" ", "  ", "\n", "\n\n", "'", "_", "s", "LL", "7", "\x04", "\u00e9t\u00e9", "\u00c5!"],
        list(ADDED),
        [chr(rng.randrange(0x300, 0x370)) for _ in range(100)],
        [chr(rng.choice([0x1100, 0x1161, 0x11A7]) + rng.randrange(3)) for _ in range(100)],
        [chr(rng.randrange(0x20, 0xD800)) for _ in range(2000)],
        [chr(rng.randrange(0x10000, 0x20000)) for _ in range(2000)],
    ]
    mixture = "".join(rng.choice(rng.choice(kinds)) for _ in range(12_000))
    return "".join(file.read_text(encoding="utf-8") for file in files) + mixture + " \n "


@pytest.fixture(scope="module")
def model(tokenizers, corpus):
    """Returns a BPE model trained on arbitrary cuts, so it merges across every word boundary."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=3000, initial_alphabet=tokenizer.pre_tokenizer.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator((corpus[i : i + 12] for i in range(0, len(corpus), 12)), trainer)
    return json.loads(tokenizer.to_str())["model"]


def byte_level(prefix=False, regex=True):
    options = {"add_prefix_space": prefix, "use_regex": regex, "trim_offsets": True}
    return {"type": "ByteLevel", **options}


def sequence(*steps):
    return {"type": "Sequence", "pretokenizers": steps}


def split(pattern, behavior="Isolated", invert=False):
    step = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}
    return sequence(step, byte_level(regex=False))


def digits(individual):
    return {"type": "Digits", "individual_digits": individual}


BOS_TEMPLATE = {
    "type": "TemplateProcessing",
    "single": [
        {"SpecialToken": {"id": "b", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ],
    "pair": [],
    "special_tokens": {"b": {"id": "b", "ids": [3000], "tokens": ["<|endoftext|>"]}},
}
ROBERTA = byte_level() | {"type": "RobertaProcessing", "cls": ["a", 1], "sep": ["b", 2]}
PIPELINES = {
    "llama3": {
        "pre_tokenizer": split(LLAMA3),
        "post_processor": {"type": "Sequence", "processors": [byte_level(), BOS_TEMPLATE]},
    },
    "qwen2": {"normalizer": {"type": "NFC"}, "pre_tokenizer": split(QWEN2)},
    "smollm2": {"pre_tokenizer": sequence(digits(True), byte_level())},
    "prefix_space": {"pre_tokenizer": byte_level(prefix=True), "post_processor": ROBERTA},
    "numbers": {"pre_tokenizer": sequence(digits(False), byte_level(prefix=True, regex=False))},
    "by_case": {"pre_tokenizer": split(BY_CASE)},
    "only_matches": {"pre_tokenizer": split(BY_CASE, "Removed", invert=True)},
}


def added_tokens(tokens):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "special"], False)
    return [
        {"id": 0, "content": content, "normalized": not own.get("special"), **flags, **own}
        for content, own in tokens.items()
    ]


def rows(*args):
    lines = run("dump_samples", *args).stdout.splitlines()
    return [[int(word) for word in line.split()] for line in lines]


def assert_same_ids(tokenizers, description, text):
    Path("tokenizer.json").write_text(json.dumps(description))
    Path("text").write_text(text, encoding="utf-8")
    expected = tokenizers.Tokenizer.from_file("tokenizer.json").encode(text).ids
    np.testing.assert_array_equal(rows("ids", "text", "tokenizer.json")[0], expected)


def assert_samples(ids, seq_len, path, *tokenizer):
    found = rows("samples", path, seq_len, *tokenizer)
    used = (len(ids) - 1) // seq_len * seq_len
    np.testing.assert_array_equal(found[0::2], np.reshape(ids[:used], (-1, seq_len)))
    np.testing.assert_array_equal(found[1::2], np.reshape(ids[1 : used + 1], (-1, seq_len)))


def test_text_from_windows_gives_the_samples_of_the_real_gpt2(tokenizers, corpus):
    hub = need_module("huggingface_hub")
    try:
        path = hub.hf_hub_download(
            "openai-community/gpt2", "tokenizer.json", revision=GPT2_REVISION
        )
    except Exception as error:  # The client's errors have no common base.
        unavailable(f"openai-community/gpt2 cannot be downloaded: {error}")
    Path("text").write_text(corpus, encoding="utf-8-sig", newline="\r\n")
    assert_samples(tokenizers.Tokenizer.from_file(path).encode(corpus).ids, 64, "text", path)


@pytest.mark.parametrize("name", PIPELINES)
def test_pipeline_gives_the_same_ids(tokenizers, model, corpus, name):
    description = PIPELINES[name] | {"model": model, "added_tokens": added_tokens(ADDED)}
    assert_same_ids(tokenizers, description, corpus)


@pytest.mark.parametrize(
    "options",
    [{"ignore_merges": True}, {"unk_token": "?"}, {"unk_token": "?", "fuse_unk": True}],
    ids=lambda options: "+".join(options),
)
def test_model_that_lacks_merges_and_bytes_gives_the_same_ids(tokenizers, model, corpus, options):
    vocab = {token: id for token, id in model["vocab"].items() if token not in ("l", "Ą")}
    merges = [f"{a} {b}" for a, b in model["merges"][:1000] if a in vocab and b in vocab]
    model = model | options | {"vocab": vocab, "merges": merges + merges[:5]}
    assert_same_ids(tokenizers, {"model": model, "pre_tokenizer": byte_level()}, corpus)


def test_every_recent_character_is_classed_and_normalized_alike(tokenizers, model):
    """The trainer's library and the tokenizers library know different versions of Unicode."""
    blocks = [(0x300, 0x3400), (0xA600, 0xAC00), (0x10500, 0x12000), (0x13400, 0x13500)]
    blocks += [(0x16100, 0x16140), (0x16D40, 0x17000), (0x1CC00, 0x1CD00), (0x1DF00, 0x1E800)]
    codes = [code for block in blocks for code in range(*block)] + [0x2EBF0, 0x31350, 0x323AF]
    # All but letters, marks and digits is dropped, and each digit gets a space.
    steps = [split(r"[\p{L}\p{M}\p{N}]+", "Removed", True)["pretokenizers"][0], digits(True)]
    description = {
        "model": model,
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": sequence(*steps, byte_level(prefix=True)),
    }
    assert_same_ids(tokenizers, description, "".join(f"e{chr(code)}\u0334" for code in codes))


@pytest.mark.parametrize(
    "dtype", ["u1", "i1", *(o + k + n for o in "<>" for k in "iu" for n in "248")]
)
def test_npy_of_any_integers(dtype):
    ids = np.random.default_rng(1).integers(min(np.iinfo(dtype).max, 2**31 - 1), size=100)
    np.save("ids.npy", ids.astype(dtype))
    assert_samples(ids, 7, "ids.npy")


@pytest.mark.parametrize("version", [1, 2, 3])
def test_npy_of_any_version_and_name(version):
    matrix = np.arange(40).reshape(5, 8)
    with open("ids.bin", "wb") as file:
        np.lib.format.write_array(file, matrix, version=(version, 0))
    assert rows("samples", "ids.bin", 7)[1::2] == matrix[:, 1:].tolist()


@pytest.mark.parametrize(
    ("array", "advice"),
    [
        (np.zeros(9), "the dtype '<f8'"),
        (np.zeros(9, bool), "astype"),
        (np.zeros(9, [("shape", "i4")]), "structured"),
        (np.array([[1], [2, 3]], object), "numpy.concatenate"),
        (np.zeros((3, 3), int, order="F"), "ascontiguousarray"),
        (np.zeros((3, 3, 3), int), "3 dimensions"),
        (np.array(3), "0 dimensions"),
        (np.array([1, 2, 2**32 + 1]), "position 2 is 4294967297"),
        (np.array([1, 2, 50000]).astype("i2"), "position 2 is -15536"),
    ],
)
def test_npy_of_anything_else_is_refused(array, advice):
    np.save("ids.npy", array)
    message = run("dump_samples", "samples", "ids.npy", 2, status=2).stderr
    assert message.startswith("ids.npy: ")
    assert advice in message


@pytest.mark.filterwarnings("ignore")
def test_files_of_megatrons_builder(torch):
    builder_class = need_module("megatron.core.datasets.indexed_dataset").IndexedDatasetBuilder
    for dtype in [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64]:
        ids = np.random.default_rng(1).integers(min(np.iinfo(dtype).max, 2**31 - 1), size=60)
        multimodal = dtype is np.int16
        part = builder_class("part.bin", dtype, multimodal)
        part.add_document(torch.tensor(ids[:30]), [10, 0, 20], [0, 0, 1])
        part.finalize("part.idx")
        merged = builder_class("text_document.bin", dtype, multimodal)
        merged.add_index("part")
        merged.add_item(torch.tensor(ids[30:]))
        merged.end_document()
        merged.finalize("text_document.idx")
        for suffix in ["", ".bin", ".idx"]:
            assert_samples(ids, 7, "text_document" + suffix)
