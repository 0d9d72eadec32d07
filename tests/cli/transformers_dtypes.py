"""Derives convert/precision/transformers_dtypes.json from the installed transformers.

The table says which tensors `from_pretrained(dtype=...)` does not give that dtype. Run this file
to write it again after an upgrade of transformers; convert/precision/library_dtypes.h describes
its fields.
"""

import ast
import importlib
import json
import re
import sys
import types
from collections import defaultdict
from pathlib import Path
from unittest import mock

import torch
import transformers
from transformers import PreTrainedModel, initialization
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter, rename_source_key
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

TABLE = Path(__file__).parents[2] / "convert/precision/transformers_dtypes.json"
ATTRIBUTES = {"fp32_in_f16": "_keep_in_fp32_modules", "fp32": "_keep_in_fp32_modules_strict"}
DTYPES = {torch.float32: "F32", torch.float64: "F64", torch.bfloat16: "BF16"}

# With these settings, a model has tensors that its default configuration lacks, or can be built at
# all.
SETTINGS = {
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "esm": {"vocab_size": 33, "position_embedding_type": "rotary"},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "seamless_m4t": {"position_embeddings_type": "rotary"},
    "wav2vec2-conformer": {"position_embeddings_type": "rotary", "vocab_size": 32},
}


def may_fix_a_dtype(source):
    """Returns whether a constructor in `source` may give a stored tensor a non-default dtype.

    Building every model would take many minutes, so this picks the files that are worth it.
    """
    if re.search(r"^ +self\.\w+\.float\(\)$", source, re.M):
        return True
    fixed = re.compile(r"float32|float64|torch\.float\b|\.float\(|FloatTensor|double|numpy|np\.")
    for text in re.findall(r"^    (def __init__\(.*?)(?=^    [d@]|^\S|\Z)", source, re.S | re.M):
        if not fixed.search(text) and "Buffer(" not in text:
            continue
        nodes = list(ast.walk(ast.parse(text)))
        values = defaultdict(str)
        for node in nodes:
            if isinstance(node, ast.Assign):
                values[ast.unparse(node.targets[0])] += ast.unparse(node.value)
        for value in [ast.unparse(node) for node in nodes if isinstance(node, ast.Call)]:
            if not value.startswith("nn.") or "persistent=False" in value:
                continue
            inputs = [values.get(word, "") for word in re.findall(r"(?<![\w.])\w+", value)]
            is_computed = re.match(r"nn\.Buffer\((?!torch\.)", value)
            if is_computed or any(map(fixed.search, [value, *inputs])):
                return True
    return False


def import_models(name):
    """Imports the models of `name`.

    A few files import packages, such as torchaudio, that only their forward passes use.
    """
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        sys.modules[error.name] = types.ModuleType(error.name)
        try:
            return importlib.import_module(name)
        finally:
            del sys.modules[error.name]


def model_classes():
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        source = path.read_text()
        keeps = re.search(r"_keep_in_fp32_modules\w* = \[\s*[^\]\s]", source)
        if not keeps and not may_fix_a_dtype(source):
            continue
        module = import_models(f"transformers.models.{path.parent.name}.{path.stem}")
        for name in module.__all__:
            cls = getattr(module, name)
            is_model = isinstance(cls, type) and issubclass(cls, PreTrainedModel)
            if is_model and "PreTrainedModel" not in name:
                yield cls


def build(cls):
    """Builds the model as from_pretrained does for F16.

    Returns None if its defaults do not suffice.
    """
    try:
        config = cls.config_class(**SETTINGS.get(cls.config_class.model_type, {}))
        for part in [config, *(getattr(config, key) for key in config.sub_configs)]:
            if part is not None:
                part.dtype = torch.float16
        contexts = cls.get_init_context(torch.float16, False, False, None)
        # Some losses ask for SciPy when they are made, but use it only when they are called.
        backends = mock.patch(f"{cls.__module__}.requires_backends", create=True)
        contexts += [initialization.no_init_weights(), backends]
        with transformers.utils.ContextManagers(contexts):
            return cls(config)
    except Exception:
        return None


def own_patterns(cls, model, attribute):
    """Returns the patterns in `attribute` of `cls` and of its sub-models of the same type.

    Sub-models of other types are left out, because a configuration chooses them.
    """
    patterns = set(getattr(cls, attribute) or [])
    for child in model.children() if model else []:
        if isinstance(child, PreTrainedModel) and type(child).__module__ == cls.__module__:
            patterns |= own_patterns(type(child), child, attribute)
    return patterns


def widened_children(model):
    """Returns patterns for the sub-models that the constructor turns into F32 as a whole."""
    return {
        f"{name}."
        for name, child in (model.named_children() if model else [])
        if isinstance(child, PreTrainedModel)
        and {tensor.dtype for tensor in child.parameters()} == {torch.float32}
    }


def stored_names(model, names):
    """Yields each name of a module's tensor with each name that save_pretrained gives to it."""
    transforms = get_model_conversion_mapping(model, add_legacy=False)
    back = [t.reverse_transform() for t in transforms[::-1] if not isinstance(t, PrefixChange)]
    converters = [t for t in back if isinstance(t, WeightConverter)]
    renamings = [t for t in back if not isinstance(t, WeightConverter)]
    for name in names:
        converted, pattern = rename_source_key(name, [], converters, reverse=True)
        targets = next(
            (c.target_patterns for c in converters if pattern in c.source_patterns), [""]
        )
        for target in targets:
            part = converted.replace(targets[0], target).replace("*", "0")
            yield name, rename_source_key(part, renamings, [], reverse=True)[0]


def matches(patterns, name):
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)


def endings(name):
    """Yields the endings of `name`, shortest first. '#' stands for all numbers or for the first."""
    for count in (0, 1):
        parts = re.sub(r"(?<![^.])\d+(?![^.])", "#", name, count=count).split(".")
        for length in range(min(2, len(parts)), len(parts) + 1):
            yield ".".join(parts[-length:])


def shortest_endings(wanted, outcomes):
    """Returns each wanted name's shortest ending that only names with the same outcome have."""
    by_ending = defaultdict(set)
    for name, outcome in outcomes.items() if wanted else []:
        for ending in {*endings(name), name.rpartition(".")[2]}:
            by_ending[ending].add(outcome)
    return {name: next(e for e in endings(name) if len(by_ending[e]) == 1) for name in wanted}


def describe(classes):
    """Returns the entry for one model type, and entries for those of its classes that differ."""
    patterns, fixed, stored, names_of = {}, {}, {}, {}
    for cls in classes:
        model = build(cls)
        patterns[cls] = {key: own_patterns(cls, model, a) for key, a in ATTRIBUTES.items()}
        widened = tuple(widened_children(model))
        patterns[cls]["fp32"].update(widened)
        tensors = model.state_dict() if model else {}
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(widened)}
        names_of[cls] = [name for name, tensor in tensors.items() if tensor.is_floating_point()]
        base = f"{cls.base_model_prefix}."
        fixed |= {n.removeprefix(base): DTYPES.get(tensors[n].dtype) for n in names_of[cls]}
        if model and (any(patterns[cls].values()) or any(fixed.values())):
            pairs = stored_names(model, names_of[cls])
            stored |= {s.removeprefix(base): n.removeprefix(base) for n, s in pairs}
    union = {key: set().union(*(own[key] for own in patterns.values())) for key in ATTRIBUTES}

    def kept(name, lists=union):
        return tuple(matches(lists[key], name) for key in ATTRIBUTES)

    outcomes = {s: (kept(n), fixed[n]) for s, n in ({n: n for n in fixed} | stored).items()}
    wide = shortest_endings([name for name in outcomes if outcomes[name][1]], outcomes)
    moved = shortest_endings([s for s, n in stored.items() if kept(s) != kept(n)], outcomes)
    entry = {key: sorted(union[key]) for key in ATTRIBUTES} | {
        "fixed": {ending: outcomes[name][1] for name, ending in sorted(wide.items())},
        "renamed": {e: re.sub(r"\.\d+\.", ".#.", stored[s]) for s, e in sorted(moved.items())},
    }
    different = {
        cls.__name__: entry | {key: sorted(own[key]) for key in ATTRIBUTES}
        for cls, own in patterns.items()
        if own != union and any(kept(name, own) != kept(name) for name in names_of[cls])
    }
    return entry, different


@mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)
def derive():
    """Returns the text of the table, in which the models that share an entry share a line."""
    by_config = defaultdict(list)
    for cls in model_classes():
        by_config[cls.config_class].append(cls)
    users = defaultdict(list)
    for config, classes in by_config.items():
        entry, different = describe(classes)
        names = {config.model_type}
        names |= {key for key, name in CONFIG_MAPPING_NAMES.items() if name == config.__name__}
        entries = dict.fromkeys(names - {""}, entry) if any(entry.values()) else {}
        for name, fields in (entries | different).items():
            users[json.dumps({key: value for key, value in fields.items() if value})].append(name)
    rows = [{"models": sorted(names)} | json.loads(fields) for fields, names in users.items()]
    return '{"entries": [\n' + ",\n".join(sorted(map(json.dumps, rows))) + "\n]}\n"


if __name__ == "__main__":
    TABLE.write_text(derive())
