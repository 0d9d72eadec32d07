"""Gives a transformers model's weights the names and shapes that its files have.

save_pretrained renames, splits and reorders whole tensors for that, as for fused experts. Here
transformers' own code runs on tensors without memory, and each of its steps is applied to the
views that this rank holds.
"""

import importlib
import importlib.util
from typing import Any

import torch

from shardkeep._base._errors import UnsupportedError
from shardkeep._exporting import _pieces
from shardkeep._exporting._pieces import Weight
from shardkeep._state import _tensors

_CONVERSIONS = "transformers.core_model_loading"
_RESHAPES = frozenset(
    ["view", "_unsafe_view", "squeeze", "unsqueeze", "clone", "alias", "detach", "contiguous"]
)


class _Traced(torch.Tensor):
    """A tensor without memory, which applies each torch operator to the pieces of its `weight`."""

    weight: Weight

    @staticmethod
    def __new__(cls, weight: Weight) -> "_Traced":
        dtype = _tensors.dtype_of(weight.dtype)
        made: Any = torch.Tensor._make_wrapper_subclass(cls, weight.shape, dtype=dtype)
        made.weight = weight
        return made  # type: ignore[no-any-return]

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def on_meta(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [on_meta(each) for each in value]
            if isinstance(value, _Traced):
                return torch.empty(value.shape, dtype=value.dtype, device="meta")
            return value

        kwargs = kwargs or {}
        named = {each.name: each.default_value for each in func._schema.arguments}
        named |= dict(zip(named, args, strict=False)) | kwargs
        shaped = func(*on_meta(args), **kwargs)
        is_list = isinstance(shaped, list | tuple)
        shapes = [tuple(each.shape) for each in (shaped if is_list else [shaped])]
        results = _apply(func.overloadpacket.__name__, named, shapes)
        return [cls(each) for each in results] if is_list else cls(results[0])


def _apply(operator: str, given: dict[str, Any], shapes: list[tuple[int, ...]]) -> list[Weight]:
    """Applies a torch operator to the arguments `given`. `shapes` are those of its results."""
    if operator in ("cat", "stack") and len({each.dtype for each in given["tensors"]}) == 1:
        dim = given["dim"] % len(shapes[0])
        parts = [each.weight for each in given["tensors"]]
        if operator == "stack":
            parts = [_pieces.reshaped(p, (*p.shape[:dim], 1, *p.shape[dim:])) for p in parts]
        return [_pieces.joined(parts, dim)]
    if operator in _RESHAPES and "dtype" not in given:
        return [_pieces.reshaped(given["self"].weight, shapes[0])]
    if operator == "transpose":
        order, a, b = list(range(len(shapes[0]))), given["dim0"], given["dim1"]
        order[a], order[b] = order[b], order[a]
        return [_pieces.permuted(given["self"].weight, order)]
    if operator == "permute":
        return [_pieces.permuted(given["self"].weight, given["dims"])]
    if operator in ("split", "split_with_sizes", "unbind"):
        weight = given["self"].weight
        dim, start, results = given["dim"] % len(weight.shape), 0, []
        for shape in shapes:
            length = 1 if operator == "unbind" else shape[dim]
            results.append(_pieces.reshaped(_pieces.narrowed(weight, dim, start, length), shape))
            start += length
        return results
    raise UnsupportedError(
        f"transformers computes the weights in this model's files with {operator!r}, which cannot "
        "be done on shards. Gather the model, and call its save_pretrained."
    )


def converted_for_files(model: Any, weights: dict[str, Weight]) -> dict[str, Weight]:
    """Returns `weights` as the files of `model` have them. Only its structure is used."""
    # Before version 5, transformers fuses nothing, and loads the names of its modules.
    if importlib.util.find_spec(_CONVERSIONS) is None:
        return weights
    revert = importlib.import_module(_CONVERSIONS).revert_weight_conversion
    with torch.inference_mode(False), torch.no_grad():
        traced = revert(model, {name: _Traced(weight) for name, weight in weights.items()})
    return {name: tensor.weight for name, tensor in traced.items()}
