"""Whatever is done to a training checkpoint, its export is the model or is refused."""

import random
import shutil
from pathlib import Path

import pytest

from harness import need_module, shardkeep
from tiny_models import MODELS, assert_loads_as, tiny

pytestmark = pytest.mark.peer

WRAPPERS = ["", "module.", "_orig_mod.", "net.", "model.", "policy.module._orig_mod."]
KEYS = [[], ["model"], ["state_dict"], ["app", "model"], ["weights"]]


def drop(torch, rng, weights, name):
    del weights[name]


def drop_module(torch, rng, weights, name):
    module = name.rsplit(".", rng.choice([1, 2]))[0]
    for each in [each for each in weights if each.startswith(f"{module}.")]:
        del weights[each]


def add(torch, rng, weights, name):
    extra = rng.choice([f"{name}_b", "probe.weight", name.replace(".0.", ".7.") + "s"])
    weights[extra] = rng.choice([torch.randn(3, 5), weights[name].clone(), weights[name]])


def add_layer(torch, rng, weights, name):
    last = {each: weights[each] for each in weights if ".2." in each}
    weights |= {each.replace(".2.", ".3.", 1): tensor.clone() for each, tensor in last.items()}


def resize(torch, rng, weights, name):
    tensor = torch.atleast_1d(weights[name])
    weights[name] = torch.cat([tensor, tensor], rng.randrange(tensor.dim()))


def rename(torch, rng, weights, name):
    weights[rng.choice([f"{name}x", f"other.{name}", name.upper()])] = weights.pop(name)


def save_training(torch, rng, weights):
    """Saves the weights in a random wrapping and format, and returns the path."""
    wrapper = rng.choice(WRAPPERS)
    state = {wrapper + name: tensor for name, tensor in weights.items()}
    moments = {name: {"exp_avg": torch.zeros_like(each)} for name, each in state.items()}
    keys = rng.choice(KEYS)
    for key in reversed(keys):
        state = {key: state}
    if keys:
        state |= {"step": 7, "rng": torch.get_rng_state()}
    if keys and rng.random() < 0.5:
        state["opt"] = {"state": moments, "param_groups": [{"lr": 0.1, "params": list(moments)}]}
    if rng.random() < 0.75:
        torch.save(state, "training.pt")
        return "training.pt"
    shutil.rmtree("training", ignore_errors=True)
    need_module("torch.distributed.checkpoint").save(state, checkpoint_id="training", no_dist=True)
    return "training"


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("model_type", MODELS)
def test_export_is_the_trained_model_or_is_refused(torch, transformers, model_type):
    tiny(torch, transformers, model_type, seed=1).save_pretrained("base")
    model = tiny(torch, transformers, model_type)
    damages = [
        None,
        None,
        None,
        drop,
        drop,
        drop_module,
        add,
        add,
        add_layer,
        resize,
        resize,
        rename,
    ]
    refusals = 0
    for seed, damage in enumerate(damages):
        print(f"seed {seed}")
        rng = random.Random(f"{model_type} {seed}")
        weights = dict(model.state_dict())
        if damage:
            damage(torch, rng, weights, rng.choice(sorted(weights)))
        path, out = save_training(torch, rng, weights), f"out{seed}"
        result = shardkeep("convert", path, out, "--to", "hf", "--config", "base", status=None)
        if damage and result.returncode == 2:
            assert not Path(out).exists()
            refusals += 1
            continue
        assert result.returncode == 0, result.stderr
        assert "warning" not in result.stderr
        assert "not checked" not in result.stdout
        assert_loads_as(torch, out, model)
        if not damage:
            shardkeep("diff", "--weights", path, out)
            shardkeep("verify", out)
    assert refusals > 0


@pytest.mark.parametrize("model_type", MODELS)
def test_diff_of_weights_sees_through_spellings_and_finds_any_change(
    torch, transformers, model_type
):
    model = tiny(torch, transformers, model_type)
    model.save_pretrained("published")
    rng = random.Random(model_type)
    shardkeep("diff", "--weights", "published", save_training(torch, rng, model.state_dict()))
    parameters = sorted(dict(model.named_parameters()), key=lambda name: "experts" not in name)
    for name in [parameters[0], rng.choice(parameters)]:
        weights = dict(model.state_dict())
        weights[name] = weights[name].clone()
        weights[name].view(-1)[-1] += 1
        path = save_training(torch, rng, weights)
        shardkeep("diff", "--weights", path, "published", status=1)
