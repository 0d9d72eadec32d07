"""Writes the files in a Trainer's checkpoint that from_pretrained() reads."""

import os
from collections.abc import Callable
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import PreTrainedModel, Trainer
from transformers.core_model_loading import revert_weight_conversion

from shardkeep._adapters._hugging_face._frozen import Digests, has_adapter
from shardkeep._base._remedies import NO_KEYWORDS, worded_by
from shardkeep._checkpoint import open as open_checkpoint
from shardkeep._load import load
from shardkeep._ranks._collectives import together
from shardkeep._saving._selection import exactly
from shardkeep._state import _arrays
from shardkeep._state._modules import ModuleState
from shardkeep._tools import convert

_WEIGHTS = "model.safetensors"


def begin(
    trainer: Any, model: Any, directory: str, frozen: Digests, has_own_save: bool
) -> Callable[[], None] | None:
    """Writes the model's files, except for a whole model's weights. This call is collective.

    Returns the function that writes those from the native checkpoint in `directory`, if there are
    any left to write. `has_own_save` says that a subclass decides how the model is saved.
    """
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    entries = ModuleState(model).entries
    if has_own_save or not _is_saved_as_it_is(model, entries):
        trainer.save_model(directory, _internal_call=True)
        return None

    def save(weights: dict[str, Any]) -> None:
        if trainer.args.should_save:
            Trainer._save(trainer, directory, weights)

    if has_adapter(model):
        left_out = dict(frozen)
        trained = {k: v if k in left_out else _whole(v) for k, v in entries.items()}
        together(lambda: save(trained))
        return None

    def save_the_rest() -> None:
        save({})
        if trainer.args.should_save and os.path.exists(empty := os.path.join(directory, _WEIGHTS)):
            os.remove(empty)

    together(save_the_rest)
    if plugin is not None and "FULL_STATE_DICT" not in str(plugin.state_dict_type):
        return None  # Trainer writes no such weights either.
    return lambda: _write(model, directory)


def _whole(value: Any) -> Any:
    return value.full_tensor() if _arrays.is_distributed(value) else value


def _is_saved_as_it_is(model: Any, entries: dict[str, Any]) -> bool:
    """Returns whether save_pretrained() takes the weights from a state_dict that it is given."""
    config = getattr(model, "config", None)
    if getattr(config, "distributed_config", None) or getattr(model, "_tp_size", None):
        return False
    if has_adapter(model):
        return True
    if isinstance(model, PreTrainedModel) and (
        getattr(model.save_pretrained, "__func__", None) is not PreTrainedModel.save_pretrained
        or getattr(model, "hf_quantizer", None) is not None
    ):
        return False
    return all(
        _arrays.is_torch(each) and not _arrays.is_composite(each) for each in entries.values()
    )


@worded_by(NO_KEYWORDS)
def _write(model: Any, directory: str) -> None:
    """Writes model.safetensors from the native checkpoint in `directory`.

    It reads only the structure of `model`, which is being trained meanwhile.
    """
    stored = open_checkpoint(directory)
    tensors = {
        name.removeprefix("model."): stored[listed]
        for listed in stored.tensors
        if (name := listed.removesuffix("@copy0")).startswith("model.") and "@copy" not in name
    }
    keys = [key for key in tensors if not _is_left_out(model, key, tensors)]
    names = [exactly(f"model.{key}") for key in keys]
    probes = {key: torch.empty(tensors[key].shape, device="meta") for key in keys}
    key_of = {id(probe): key for key, probe in probes.items()}
    spelled = _as_in_files(model, dict(probes))
    target = os.path.join(directory, _WEIGHTS)
    if all(id(probe) in key_of for probe in spelled.values()):
        # The first prefix that fits counts, so the longest names come first.
        pairs = sorted(((f"model.{key_of[id(p)]}", k) for k, p in spelled.items()), reverse=True)
        convert(directory, target, include=names, rename=dict(pairs), take_first="model.*")
    else:
        weights = load(directory, include=names, take_first="model.*", framework="torch")["model"]
        weights = {key: each.contiguous() for key, each in _as_in_files(model, weights).items()}
        save_file(weights, target, {"format": "pt"})


def _is_left_out(model: Any, key: str, tensors: dict[str, Any]) -> bool:
    """Returns whether save_pretrained() leaves the weight `key` out, as it does a tied one."""
    if key in (getattr(model, "_keys_to_ignore_on_save", None) or ()):
        return True
    source = getattr(model, "all_tied_weights_keys", {}).get(key)
    if source not in tensors:
        return False
    first, second = tensors[key], tensors[source]
    return bool((first.alias_of or first.name) == (second.alias_of or second.name))


def _as_in_files(model: Any, weights: dict[str, Any]) -> dict[str, Any]:
    """Returns `weights` as the model's files have them, with other names or unfused experts."""
    return (
        revert_weight_conversion(model, weights) if isinstance(model, PreTrainedModel) else weights
    )
