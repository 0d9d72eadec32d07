"""An export is the whole model that its configuration describes, and verify checks the same."""

import json
import random
import shutil
from pathlib import Path

import pytest

from harness import ROOT, need_module, refused, report, shardkeep
from tiny_models import assert_loads_as, tiny

pytestmark = pytest.mark.peer

EXPORT = ["convert", "training.pt", "out", "--to", "hf", "--config", "base"]


@pytest.fixture
def make(torch, transformers):
    return lambda model_type, **settings: tiny(torch, transformers, model_type, **settings)


@pytest.fixture
def save(torch):
    return lambda weights, **rest: torch.save({"model": weights, "step": 3} | rest, "training.pt")


def without(weights, part):
    return {name: tensor for name, tensor in weights.items() if part not in name}


def exported_config():
    return json.loads(Path("out/config.json").read_text())


@pytest.mark.parametrize(
    ("model_type", "part"),
    [
        ("llama", "layers.2.self_attn.k_proj.bias"),
        ("mixtral", "layers.1.mlp.experts.down_proj"),
        ("gpt2", "wpe"),
        ("t5", "decoder.block.1."),
        ("esm", "lm_head.dense"),
    ],
)
def test_rules_know_the_weights_without_a_reference(torch, make, save, model_type, part):
    model = make(model_type)
    model.config.save_pretrained("base")
    save(without(model.state_dict(), part))
    refused(*EXPORT, saying=["rules", "missing", "--allow-incomplete"])
    assert "incomplete" in shardkeep(*EXPORT, "--allow-incomplete").stderr
    shardkeep("verify", "out", status=1)
    save(model.state_dict())
    assert "not checked" not in shardkeep(*EXPORT, "--overwrite").stdout
    assert_loads_as(torch, "out", model)


@pytest.mark.parametrize("part", ["layers.0.", "layers.2.", "layers.1.mlp.down", "lm_head"])
def test_what_holds_for_all_models_is_checked_without_rules_or_reference(make, save, part):
    model = make("olmo2")
    model.save_pretrained("base")
    Path("base/model.safetensors").unlink()
    save(without(model.state_dict(), part))
    refused(*EXPORT, saying=[part])
    save(model.state_dict())
    assert "names were not checked" in shardkeep(*EXPORT).stdout
    assert "names were not checked" in str(report("verify", "out")["not_checked"])


def test_index_alone_tells_the_names(make, save):
    model = make("phi3")
    model.save_pretrained("base", max_shard_size="8KB")
    for shard in Path("base").glob("*.safetensors"):
        shard.unlink()
    save(without(model.state_dict(), "model.norm"))
    refused(*EXPORT, saying=["index", "model.norm.weight"])
    save(model.state_dict())
    assert "shapes were not checked" in shardkeep(*EXPORT).stdout


def test_filter_does_not_excuse_a_missing_weight(make):
    make("gemma2").save_pretrained("model")
    command = ["convert", "model", "out", "--to", "hf", "--exclude", "model.norm.*"]
    refused(*command, saying=["model.norm.weight", "--allow-incomplete"])
    shardkeep(*command, "--allow-incomplete")


def test_head_beside_the_model_must_be_given_up(torch, make, save):
    model = make("opt")
    model.save_pretrained("base")
    weights = {f"lm.{name}": tensor for name, tensor in model.state_dict().items()}
    save(weights | {"value.weight": torch.ones(1, 16), "criterion.weight": torch.ones(3)})
    refused(*EXPORT, saying=["model.value.weight", "--exclude"])
    shardkeep(*EXPORT, "--exclude", "model.value.*")
    assert_loads_as(torch, "out", model)
    shardkeep("diff", "--weights", "training.pt", "out", status=1)
    shardkeep("diff", "--weights", "training.pt", "out", "--exclude", "model.value.*")


def test_one_of_two_models_must_be_chosen(torch, make, save):
    student, teacher = make("qwen3"), make("qwen3", seed=1)
    teacher.save_pretrained("base")
    save(torch.nn.ModuleDict({"student": student, "teacher": teacher}).state_dict())
    refused(*EXPORT, saying=["model.student.", "model.teacher.", "--include"])
    shardkeep(*EXPORT, "--include", "model.student.*")
    assert_loads_as(torch, "out", student)
    shardkeep("diff", "--weights", "training.pt", "out", "--include", "model.student.*")
    shardkeep("diff", "--weights", "training.pt", "out", "--include", "model.teacher.*", status=1)


@pytest.mark.parametrize("model_type", ["bert", "bart", "gpt_neox", "llava", "t5"])
@pytest.mark.parametrize("tokens", [80, 104])
def test_vocabulary_follows_the_weights(torch, make, save, model_type, tokens):
    model = make(model_type)
    model.save_pretrained("base")
    model.resize_token_embeddings(tokens, mean_resizing=False)
    save(model.state_dict())
    shardkeep(*EXPORT)
    assert_loads_as(torch, "out", model)


def test_vocabulary_never_falls_below_the_tokenizers(transformers, make, save):
    model = make("qwen3")
    model.save_pretrained("base")
    tokenizers = need_module("tokenizers")
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(90)}, unk_token="w0")
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    fast.save_pretrained("base")
    model.resize_token_embeddings(88)
    save(model.state_dict())
    refused(*EXPORT, saying=["88 rows", "90 tokens"])


def test_dtype_follows_the_weights_and_the_rest_of_the_configuration_stays(torch, make, save):
    make("mamba").save_pretrained("base")
    given = Path("base/config.json").read_text().replace("{", '{\n  "limit": Infinity,', 1)
    Path("base/config.json").write_text(given)
    save(make("mamba").half().state_dict())
    shardkeep(*EXPORT)
    assert Path("out/config.json").read_text() == given.replace("float32", "float16")


def test_head_that_was_trained_apart_is_untied(torch, make, save):
    make("qwen3").save_pretrained("base")
    model = make("qwen3", tie_word_embeddings=False)
    save(model.state_dict())
    shardkeep(*EXPORT)
    assert exported_config()["tie_word_embeddings"] is False
    assert_loads_as(torch, "out", model)


def test_head_that_the_reference_keeps_apart_is_required(torch, make, save):
    """Flan-T5's configuration ties the head, although the head's stored values differ."""
    model = make("t5")
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.save_pretrained("base")
    save(without(model.state_dict(), "lm_head"))
    refused(*EXPORT, saying=["lm_head.weight"])


def test_heads_of_pre_training_in_the_reference_are_not_required(torch, transformers, make, save):
    model = make("bert")
    transformers.BertForPreTraining(model.config).save_pretrained("base")
    model.config.architectures = ["BertForMaskedLM"]
    model.config.save_pretrained("base")
    save(model.state_dict())
    shardkeep(*EXPORT)
    assert_loads_as(torch, "out", model)


def test_masks_that_transformers_ignores_are_neither_surplus_nor_missing(torch, make, save):
    model = make("gpt2")
    model.config.save_pretrained("base")
    masks = {f"transformer.h.{i}.attn.bias": torch.ones(1, 1, 40, 40) for i in range(3)}
    save(model.state_dict() | masks)
    shardkeep(*EXPORT)
    assert_loads_as(torch, "out", model)
    shutil.move("out", "masked")
    save(without(model.state_dict(), "c_attn.bias"))
    refused(*EXPORT[:-1], "masked", saying=["c_attn.bias"])
    save(model.state_dict())
    shardkeep(*EXPORT[:-1], "masked")


def test_pruned_weights_are_refused(torch, make, save):
    model = make("phi3")
    model.config.save_pretrained("base")
    need_module("torch.nn.utils.prune").random_unstructured(model.lm_head, "weight", 0.5)
    save(model.state_dict())
    refused(*EXPORT, saying=["lm_head.weight_orig", "prune.remove"])


def test_checkpoint_of_lightning_is_unwrapped_without_rules_or_reference(torch, make):
    lightning = need_module("lightning")
    task = lightning.LightningModule()
    task.backbone = make("gemma2")
    task.backbone.config.save_pretrained("base")
    trainer = lightning.Trainer(accelerator="cpu", logger=False)
    trainer.strategy.connect(task)
    trainer.save_checkpoint("training.pt")
    shardkeep(*EXPORT)
    assert_loads_as(torch, "out", task.backbone)


@pytest.mark.parametrize("wrapper", ["_orig_mod.", "module.", "base_model.model."])
def test_verify_finds_a_wrapper_that_convert_takes_off(torch, make, wrapper):
    model = make("olmo2")
    weights = {wrapper + name: tensor for name, tensor in model.state_dict().items()}
    model.config.save_pretrained("model")
    need_module("safetensors.torch").save_file(weights, "model/model.safetensors")
    assert "wrapped" in shardkeep("verify", "model", status=1).stdout
    shardkeep("convert", "model", "out", "--to", "hf")
    assert_loads_as(torch, "out", model)


@pytest.mark.parametrize("model_type", ["gpt2", "qwen3", "bart", "bert"])
def test_tied_weight_may_be_stored_under_its_second_name_alone(torch, make, model_type):
    model = make(model_type)
    model.save_pretrained("base")
    need_module("safetensors.torch").save_model(model, "one.safetensors")
    shardkeep("convert", "one.safetensors", *EXPORT[2:])
    assert_loads_as(torch, "out", model)
    shardkeep("diff", "--weights", "one.safetensors", "base")


def test_moving_average_is_never_taken_for_the_trained_model(torch, make):
    model = make("llama")
    model.save_pretrained("base")
    both = torch.nn.ModuleDict({"net": model, "ema": torch.optim.swa_utils.AveragedModel(model)})
    torch.save({"state_dict": both.state_dict()}, "training.pt")
    refused(*EXPORT, saying=["several models"])


def test_head_must_be_that_of_the_configured_class(torch, transformers, make, save):
    masked = make("bert")
    masked.save_pretrained("base")
    classifier = transformers.BertForSequenceClassification(masked.config).eval()
    save(classifier.state_dict())
    refused(*EXPORT[:-1], "base/config.json", saying=["BertForMaskedLM", "classifier"])

    masked.config.architectures = ["BertForSequenceClassification"]
    masked.config.save_pretrained("base")
    assert "not checked" in shardkeep(*EXPORT).stdout
    assert_loads_as(torch, "out", classifier)
    save(without(classifier.state_dict(), "classifier"))
    refused(*EXPORT, "--overwrite", saying=["no weights under 'classifier'"])


def test_weights_that_zero_3_has_not_gathered_are_refused(torch, make, save):
    model = make("olmo2")
    model.config.save_pretrained("base")
    save({name: torch.empty(0) for name in model.state_dict()})
    refused(*EXPORT, saying=["empty"])


def test_configuration_in_a_directory_does_not_undo_the_sources(make):
    make("qwen3").save_pretrained("base")
    make("qwen3", rope_parameters={"rope_theta": 5e5}).save_pretrained("tuned")
    command = ["convert", "tuned", *EXPORT[2:]]
    refused(*command, saying=["rope_theta", "--exclude files/config.json"])
    shardkeep(*command, "--exclude", "files/config.json")


def test_table_of_names_agrees_with_the_installed_transformers(transformers):
    import transformers_names as names

    table = json.loads((ROOT / "convert/expected/transformers_names.json").read_text())
    usual = ["LlavaForConditionalGeneration", "MixtralForCausalLM", "T5ForConditionalGeneration"]
    chosen = usual + random.Random(0).sample(names.class_names(), 12)
    models = {name: model for name in chosen if (model := names.build(name)) is not None}
    assert set(usual) <= models.keys()
    for name, model in models.items():
        facts = names.observe(model)
        model_type = facts.pop("type")
        for fact, value in facts.items():
            assert (names.look_up(table, fact, name, model_type) or None) == (value or None), name
