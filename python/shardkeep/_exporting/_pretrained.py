"""Asks a live transformers model which files, weights and ties its export must have."""

import copy
import functools
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardkeep._base._errors import InvalidArgumentError, UnsupportedError
from shardkeep._exporting._pieces import Weight
from shardkeep._state import _arrays
from shardkeep._state._layout import Dims
from shardkeep._state._modules import ModuleState


@dataclass
class ModelFacts:
    """What the engine is told about the model. The bindings copy it into their ModelFacts.

    It has the side files by name, the name of the class, the dtype and shape of each expected
    weight, and for each tied weight the one that it is tied to.
    """

    files: dict[str, bytes] = field(default_factory=dict)
    architecture: str = ""
    weights: dict[str, tuple[str, Dims]] = field(default_factory=dict)
    tied: dict[str, str] = field(default_factory=dict)


def refuse_adapters(module: Any) -> None:
    """Raises if `module` has a PEFT adapter that is not merged."""
    peft = sys.modules.get("peft")
    kinds = (peft.PeftModel, peft.tuners.tuners_utils.BaseTunerLayer) if peft else ()
    if any(isinstance(each, kinds) for each in module.modules()):
        raise InvalidArgumentError(
            "the model has a PEFT adapter that is not merged, so its weights are not those of the "
            "class that transformers would load. Export what merge_and_unload() returns, once "
            "training is over, or save the adapter alone with the model's save_pretrained."
        )


def find(state: ModuleState) -> Any | None:
    """Returns the transformers model that the module is, or that only wrappers surround."""
    if (modeling := sys.modules.get("transformers.modeling_utils")) is None:
        return None
    for name, each in state.module.named_modules():
        if isinstance(each, modeling.PreTrainedModel) and not state.plain_name(name):
            return each
    return None


def files_of(*savers: Any) -> dict[str, bytes]:
    """Calls each of `savers` with a temporary directory, and returns the files that they write."""
    with tempfile.TemporaryDirectory() as directory:
        for save in savers:
            save(directory)
        paths = (path for path in Path(directory).rglob("*") if path.is_file())
        return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


class Pretrained:
    """A transformers model, or a pipeline stage that was cut from one. It is left unchanged."""

    def __init__(self, model: Any, config: Any | None) -> None:
        self._model = model
        self._config = model.config if config is None else config
        # FSDP2 and replicate() give the model a class of their own, derived from the model's.
        self._class: Any = next(
            kind
            for kind in type(model).__mro__
            if not any(base.__module__.startswith("torch.distributed.") for base in kind.__mro__)
        )
        self._quantizer = getattr(model, "hf_quantizer", None)

    @functools.cached_property
    def _meta_model(self) -> Any | None:
        """The model that from_pretrained would fill, on the meta device, or None if none can be
        built.
        """
        if self._quantizer:
            return None
        torch = sys.modules["torch"]
        try:
            with torch.random.fork_rng(devices=[]), torch.device("meta"):
                model = self._class(copy.deepcopy(self._config))
        except Exception:
            return None  # A class may need more arguments. The engine's own checks remain.
        model._weight_conversions = getattr(self._model, "_weight_conversions", None)
        return model

    def as_in_files(self, weights: dict[str, Weight]) -> dict[str, Weight]:
        """Returns `weights` with the names and shapes that save_pretrained would give them."""
        from shardkeep._exporting._weight_conversion import converted_for_files

        self._refuse_own_format()
        unsaved = self._model._keys_to_ignore_on_save or ()
        saved = {name: weight for name, weight in weights.items() if name not in unsaved}
        return converted_for_files(
            self._model if self._meta_model is None else self._meta_model, saved
        )

    def _refuse_own_format(self) -> None:
        """Raises if the model's quantizer writes other tensors than the model holds."""
        if not self._quantizer:
            return
        base = sys.modules["transformers.quantizers.base"].HfQuantizer
        methods = ("get_state_dict_and_metadata", "get_state_dict")
        kind = type(self._quantizer)
        if not self._quantizer.is_serializable() or any(
            getattr(kind, name, None) is not getattr(base, name, None) for name in methods
        ):
            raise UnsupportedError(
                f"the model is quantized by {kind.__name__}, whose files do not hold the weights "
                "as they lie in memory. Call the model's save_pretrained."
            )

    def expectations(self) -> ModelFacts:
        """Returns which weights the class has with this configuration, as its files name them."""
        if self._meta_model is None:
            return ModelFacts()
        weights = self.as_in_files(
            {
                name: Weight(tuple(each.shape), _arrays.dtype_name(each), [], frozenset([name]))
                for name, each in self._meta_model.state_dict().items()
                if _arrays.is_torch(each)
            }
        )
        made: dict[frozenset[str], list[str]] = {}
        for name, weight in weights.items():
            made.setdefault(weight.origins, []).append(name)
        tied = {}
        for pair in getattr(self._meta_model, "all_tied_weights_keys", {}).items():
            copies, originals = (made.get(frozenset([name]), []) for name in pair)
            if len(copies) == len(originals) == 1:
                tied[copies[0]] = originals[0]
        types = {name: (weight.dtype, weight.shape) for name, weight in weights.items()}
        return ModelFacts(architecture=self._class.__name__, weights=types, tied=tied)

    def save_files(self, directory: str) -> None:
        """Writes what save_pretrained writes beside the weights."""
        model, config = self._model, copy.deepcopy(self._config)
        config.architectures = [self._class.__name__]
        dtypes = (each.dtype for each in model.parameters() if each.is_floating_point())
        if (dtype := next(dtypes, None)) is not None:
            config.dtype = str(dtype).removeprefix("torch.")
        if self._class._auto_class is not None:
            from transformers.dynamic_module_utils import custom_object_save

            # It finds the code by the object's class, which must not be FSDP's.
            custom_object_save(object.__new__(self._class), directory, config=config)
        config.save_pretrained(directory)
        if model.can_generate():
            model.generation_config.save_pretrained(directory)
