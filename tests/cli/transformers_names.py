"""Observes how the installed transformers names weights, as convert/expected/library_names.h tells.

Each model class is built on the meta device. Bringing the table up to date takes some minutes:

    scripts/env python tests/cli/transformers_names.py > convert/expected/transformers_names.json
"""

import json
import re
import sys
from collections import Counter, defaultdict

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.models.auto import modeling_auto

# These are the keys that count layers, and the names of the lists that hold layers.
# common_checks.cc has both.
LAYER_KEYS = ["num_hidden_layers", "n_layer", "n_layers", "num_layers"]
LAYER_LISTS = {"layers", "layer", "h", "blocks", "block"}
# Some default configurations cannot be built until these are set.
SIZES = {"vocab_size": 64, "head_dim": 8, "num_key_value_heads": 1, "prediction_length": 1}
SIZES |= {"n_routed_experts": 2, "n_shared_experts": 1, "num_experts_per_tok": 1}


def class_names():
    names = set()
    for attribute, mapping in vars(modeling_auto).items():
        if attribute.startswith("MODEL_") and attribute.endswith("_MAPPING_NAMES"):
            for each in mapping.values():
                names.update([each] if isinstance(each, str) else each)
    return sorted(names)


def repair(config):
    for key, size in SIZES.items():
        if getattr(config, key, size) is None:
            setattr(config, key, size)
    if (
        getattr(config, "position_embedding_type", None) == "absolute"
        and config.model_type == "esm"
    ):
        config.position_embedding_type = "rotary"
    for each in [config, *(getattr(config, name, None) for name in config.sub_configs)]:
        pad = getattr(each, "pad_token_id", None)
        if isinstance(pad, int) and pad >= getattr(each, "vocab_size", pad + 1):
            each.pad_token_id = 0
    return config


def build(name):
    """Builds the class `name`.

    Returns None if it needs another package, or settings that have no default.
    """
    for prepare in (lambda config: config, repair):
        try:
            kind = getattr(transformers, name)
            with torch.device("meta"):
                return kind(prepare(kind.config_class()))
        except Exception:  # Each model fails in its own way.
            continue
    return None


def spelling_rule(transform):
    """Returns the rules for `transform`, or none if Shardkeep cannot follow that conversion."""
    sources, targets = transform.source_patterns, transform.target_patterns
    steps = getattr(transform, "operations", [])
    kinds = [type(step).__name__ for step in steps if type(step).__name__ != "PermuteForRope"]
    if not kinds:
        return [{"from": [a], "to": [b]} for a, b in zip(sources, targets, strict=False)]
    how = {
        ("MergeModulelist",): "stack",
        ("MergeModulelist", "Concatenate"): "stack",
        ("Concatenate",): "join",
        ("Chunk",): "split",
        ("Transpose",): "transpose",
    }.get(tuple(kinds))
    if how is None or len(kinds) < len(steps) or getattr(steps[-1], "num_shards_attribute", None):
        return []
    if how == "transpose":
        return [{"from": sources, "to": targets, "how": how}]
    dim = steps[-1].dim if how != "stack" else 0
    sources = [source.replace("*.", r"(\d+)\.") for source in sources]
    return [{"from": sources, "to": targets, "how": how, "dim": dim}]


def spelling_of(model):
    scopes = []
    for transform in get_model_conversion_mapping(model, add_legacy=False):
        if not scopes or scopes[-1][0] != transform.scope_prefix:
            scopes.append([transform.scope_prefix, []])
        scopes[-1][1] += spelling_rule(transform)
    return scopes


def embedding_of(model, shapes):
    """Returns the name of the modules that have a row for each token, if all of that name do."""
    try:
        weight = model.get_input_embeddings().weight
    except (AttributeError, NotImplementedError):
        return ""
    names = [name for name, each in model.named_parameters() if each is weight]
    word = names[0].split(".")[-2] if names else ""
    rows = {shape[0] for name, shape in shapes.items() if f".{name}".endswith(f".{word}.weight")}
    text = getattr(model.config, "text_config", None) or model.config
    return word if rows == {getattr(text, "vocab_size", None)} else ""


def counts_layers(model, shapes):
    """Returns whether the configuration's count is the length of a list of layers."""
    config = json.loads(model.config.to_json_string())
    config = config.get("text_config") or config
    count = next((config[key] for key in LAYER_KEYS if isinstance(config.get(key), int)), None)
    lists = defaultdict(set)
    for name in shapes:
        if (found := re.match(r"((?:.*?\.)??(\w+))\.(\d+)\.", name)) and found[2] in LAYER_LISTS:
            lists[found[1]].add(int(found[3]))
    return not lists or count is None or set(range(count)) in lists.values()


def modules_of(model, shapes):
    """Returns the first words of the base model's names, and those of the head's."""
    prefix = f"{model.base_model_prefix}."
    inside = {name.removeprefix(prefix).split(".")[0] for name in shapes if name.startswith(prefix)}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    outside = {name.split(".")[0] for name in parameters if not name.startswith(prefix)}
    return (sorted(inside), sorted(outside)) if inside else (sorted(outside), [])


def observe(model):
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    tied = {}
    for path, part in model.named_modules(remove_duplicate=False):
        if isinstance(part, transformers.PreTrainedModel):
            prefix = f"{path}." if path else ""
            pairs = (part._tied_weights_keys or {}).items()
            tied |= {prefix + copy: prefix + original for copy, original in pairs}
    ignored = [
        pattern
        for pattern in sorted(model._keys_to_ignore_on_load_unexpected or [])
        if not any(re.search(rf"(?:^|\.|(?=\.))(?:{pattern})", name) for name in shapes)
    ]
    unsaved = {
        *(model._keys_to_ignore_on_save or []),
        *(model._keys_to_ignore_on_load_missing or []),
    }
    modules, head = modules_of(model, shapes)
    return {
        "type": model.config.model_type,
        "base_prefix": model.base_model_prefix,
        "modules": modules,
        "head": head,
        "embedding": embedding_of(model, shapes),
        "ties_by_default": bool(getattr(model.config, "tie_word_embeddings", False)),
        "has_other_layers": not counts_layers(model, shapes),
        "tied": tied,
        "ignored": ignored,
        "unsaved": sorted(unsaved),
        "spelling": spelling_of(model),
    }


def look_up(table, fact, name, model_type):
    """Returns what the table says of a class, as the converter reads it."""
    for key in (name, model_type):
        for entry in table[fact]:
            if key in entry["of"].split():
                value = entry["is"]
                if fact == "spelling":
                    return [[scope, table["spellings"][rules]] for scope, rules in value]
                return value
    return None


def tabulate(observed):
    """Builds the table.

    A type gets the value that most of its classes have, and a class is listed if it differs.
    """
    by_type = defaultdict(list)
    for name, facts in observed.items():
        by_type[facts["type"]].append(name)
    table, spellings = {}, {}
    for fact in list(next(iter(observed.values())))[1:]:
        models = defaultdict(list)
        for model_type, names in sorted(by_type.items()):
            values = {name: observed[name][fact] for name in names}
            if fact == "spelling":
                values = {
                    name: [
                        [scope, spellings.setdefault(json.dumps(rules), len(spellings))]
                        for scope, rules in value
                    ]
                    for name, value in values.items()
                }
            texts = {name: json.dumps(value) for name, value in values.items()}
            # Heads and their ties belong to classes, so no type has any.
            commonest = Counter(texts.values()).most_common(1)[0][0]
            usual = {"tied": "{}", "head": "[]"}.get(fact, commonest)
            if json.loads(usual) or fact == "base_prefix":
                models[usual].append(model_type)
            for name, text in texts.items():
                if text != usual:
                    models[text].append(name)
        table[fact] = [{"is": json.loads(text), "of": " ".join(of)} for text, of in models.items()]
    return table | {"spellings": list(map(json.loads, spellings))}


def write(table, file):
    sections = [
        f'"{fact}": [\n' + ",\n".join(map(json.dumps, entries)) + "\n]"
        for fact, entries in table.items()
    ]
    file.write("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    models = ((name, build(name)) for name in class_names())
    write(
        tabulate({name: observe(model) for name, model in models if model is not None}), sys.stdout
    )
