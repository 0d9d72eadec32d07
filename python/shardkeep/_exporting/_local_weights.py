"""Collects the weights that this rank holds of a live model, and hands them to the engine."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardkeep import _core
from shardkeep._base._errors import Error, InvalidArgumentError, UnsupportedError, about
from shardkeep._base._notes import note, quoted_list
from shardkeep._exporting import _pretrained
from shardkeep._exporting._pieces import Piece, Weight
from shardkeep._saving._selection import exactly
from shardkeep._state import _arrays, _copies
from shardkeep._state._layout import Dims, box_at
from shardkeep._state._modules import ModuleState, is_module


class Stages:
    """The weights of the modules that this rank holds, under the names of their state_dict()."""

    def __init__(self, model: Any, for_transformers: bool) -> None:
        self.weights: dict[str, Weight] = {}
        self.pretrained: Any | None = None  # The first stage that is a transformers model.
        self.on_meta: set[str] = set()
        self.broadcast: set[str] = set()  # The buffers that DDP overwrites with the first rank's.
        self.others: list[str] = []  # The names of the entries that are not tensors.
        for stage in model if isinstance(model, list | tuple) else [model]:
            if is_module(stage):
                self._add_module(stage, for_transformers)
            elif isinstance(stage, Mapping) and all(isinstance(key, str) for key in stage):
                self._add_state_dict(stage)
            else:
                raise InvalidArgumentError(
                    f"export takes a module, its state dict or a list of pipeline stages, not a "
                    f"{type(stage).__name__}. The model comes first, and the path second."
                )

    def _add_module(self, module: Any, for_transformers: bool) -> None:
        if for_transformers:
            _pretrained.refuse_adapters(module)
        state = ModuleState(module)
        if self.pretrained is None:
            self.pretrained = _pretrained.find(state)
        everywhere, places = state.replicated_buffers()
        self.broadcast.update(everywhere)
        for name, value in state.entries.items():
            self._add(name, value, is_overwritten=name in places and places[name].rank > 0)

    def _add_state_dict(self, entries: Mapping[str, Any]) -> None:
        for name, value in entries.items():
            if is_module(value) or (isinstance(value, Mapping) and "_extra_state" not in name):
                raise InvalidArgumentError(
                    f"{name!r} is a {type(value).__name__}, but a state dict holds tensors. Give "
                    "export the model alone, and not the training state."
                )
            self._add(name, value, is_overwritten=False)

    def _add(self, name: str, value: Any, is_overwritten: bool) -> None:
        """Adds one entry. A buffer that `is_overwritten` by DDP is listed without its memory."""
        if not _arrays.is_array(value):
            self.others.append(name)
            return
        if getattr(value, "is_meta", False):
            self.on_meta.add(name)
            unloaded = Weight(tuple(value.shape), _arrays.dtype_name(value), [], frozenset([name]))
            self.weights.setdefault(name, unloaded)
            return
        if _arrays.is_composite(value):
            kind = type(_arrays.torch_side().local_of(value)).__name__
            raise UnsupportedError(
                f"{name!r}: a {kind} is made of other tensors, and safetensors has no form for it. "
                "Make it a plain tensor, as by dequantizing it, or use its library's own export."
            )
        local = _arrays.locate(name, value)
        array = local.array.detach() if _arrays.is_torch(local.array) else local.array
        try:
            dtype = _arrays.dtype_name(array)
        except Error as error:
            raise about(name, error) from None
        parts = () if is_overwritten else local.parts
        pieces = [Piece(part.offset, array[part.local_slices()]) for part in parts]
        weight = Weight(local.shape, dtype, pieces, frozenset([name]))
        known = self.weights.get(name)
        if known is not None and known.pieces and not _are_equal(known, weight):
            raise InvalidArgumentError(
                f"two stages have different tensors named {name!r}. Give the layers of each stage "
                "the names that they have in the whole model."
            )
        self.weights[name] = weight


def _are_equal(a: Weight, b: Weight) -> bool:
    """Returns whether two weights have the same pieces, with the same values."""

    def same(x: Piece, y: Piece) -> bool:
        if _arrays.is_torch(x.array) and _arrays.is_torch(y.array):
            return x.offset == y.offset and x.array.equal(y.array.to(x.array.device))
        return x.offset == y.offset and _copies.checksum(x.array) == _copies.checksum(y.array)

    alike = (a.shape, a.dtype, len(a.pieces)) == (b.shape, b.dtype, len(b.pieces))
    return alike and all(map(same, a.pieces, b.pieces))


class LocalWeights:
    """The weights that this rank gives the engine, after `include` and `exclude`.

    A pattern matches a weight by its name in the files, or by a name that it has in the model.
    """

    def __init__(self, stages: Stages, weights: dict[str, Weight], options: dict[str, Any]) -> None:
        self.core = _core.State()
        self.fetched: dict[str, Weight] = {}  # The weights whose memory the engine cannot reach.
        # The lists that the ranks have to merge before `check`, since pipeline stages have
        # different names.
        self.lists: dict[str, list[str]] = {"others": stages.others, "meta": [], "held": []}
        self._options = options
        self._weights = {}
        for name, weight in weights.items():
            is_included = self._matches("include", name, weight) or not options["include"]
            if not self._matches("exclude", name, weight) and is_included:
                self._weights[name] = weight
        for name, weight in self._weights.items():
            if weight.pieces:
                self.lists["held"].append(name)
            elif weight.origins & stages.on_meta and 0 not in weight.shape:
                self.lists["meta"].append(name)
            take_first = self._matches("take_first", name, weight)
            try:
                self._add(name, weight, take_first or bool(weight.origins & stages.broadcast))
            except Error as error:
                raise about(name, error) from None
        # The engine's threads copy on streams of their own.
        arrays = [piece.array for each in self.fetched.values() for piece in each.pieces]
        for device in {each.device for each in arrays if _arrays.is_torch(each)}:
            if device.type != "cpu":
                sys.modules["torch"].get_device_module(device).synchronize(device)

    def _matches(self, option: str, name: str, weight: Weight) -> bool:
        """Returns whether a pattern of `option` matches the weight, and lists those that do as
        used.
        """
        found = [
            pattern
            for pattern in self._options[option]
            if any(_core.matches_any([pattern], each) for each in {name, *weight.origins})
        ]
        self.lists.setdefault(option, []).extend(set(found) - set(self.lists[option]))
        return bool(found)

    def _add(self, name: str, weight: Weight, take_first: bool) -> None:
        memories = [_arrays.export(array, False) for _, array in weight.pieces]
        if any(memory is None for memory in memories):
            self.fetched[name] = weight
            memories = [_placeholder(array) for _, array in weight.pieces]
        add = self.core.add_tensor
        add(name, weight.dtype, weight.shape, None, (), False, take_first, False)
        for (offset, array), memory in zip(weight.pieces, memories, strict=True):
            parts = box_at(offset, tuple(array.shape))
            add(name, weight.dtype, weight.shape, memory, parts, False, take_first, False)

    def list_kept_dtypes(self, tied: dict[str, str]) -> None:
        """Turns each pattern of `keep_dtype` into patterns for the names that the files have."""
        for pattern in self._options["keep_dtype"]:
            kept = self.lists[f"keep {pattern}"] = []
            for name, weight in self._weights.items():
                if _core.matches_any([pattern], name):
                    kept += [pattern, *([exactly(tied[name])] if name in tied else [])]
                elif any(_core.matches_any([pattern], each) for each in weight.origins):
                    kept.append(exactly(name))

    def check(self, lists: dict[str, list[str]], logs_notes: bool) -> None:
        """Checks the merged `lists`, and completes `keep_dtype` from them.

        They are the same on every rank, and so is any error. Only a rank that `logs_notes` writes
        notes.
        """
        held, options = set(lists["held"]), self._options
        if unloaded := [name for name in lists["meta"] if name not in held]:
            raise InvalidArgumentError(
                f"{unloaded[0]!r} is on the meta device, and no rank has its values; that is so "
                f"for {len(unloaded)} of the weights. Load the model before the export. If it is "
                "offloaded to a disk or the CPU by hooks, call its save_pretrained."
            )
        options["keep_dtype"] = [
            each
            for pattern in options["keep_dtype"]
            for each in dict.fromkeys(lists[f"keep {pattern}"] or [pattern])
        ]
        if not logs_notes:
            return
        for option in ("include", "exclude", "take_first"):
            for pattern in options[option]:
                if pattern not in lists.get(option, ()) and not pattern.startswith("files/"):
                    note(f"no name matches {pattern!r}")
        if others := [n for n in lists["others"] if not _core.matches_any(options["exclude"], n)]:
            note(f"these entries are no tensors, so they are left out: {quoted_list(others)}")

    def fetch(self, name: str, piece: int, offset: Dims, shape: Dims) -> np.ndarray[Any, Any]:
        """Returns the row-major bytes of a small box of a piece. The engine's threads call this."""
        weight = self.fetched[name]
        if weight.dtype == "F4":
            offset, shape = (_arrays.torch_side().shape_of("F4", tuple(x)) for x in (offset, shape))
        where = box_at(tuple(offset), tuple(shape))[0].global_slices()
        part = weight.pieces[piece].array[where]
        if not _arrays.is_torch(part):
            return np.array(part, part.dtype.newbyteorder("="), order="C").reshape(-1).view("u1")
        torch = sys.modules["torch"]
        host = torch.empty(part.shape, dtype=part.dtype, device="cpu").copy_(part)
        return host.reshape(-1).view(torch.uint8).numpy()  # type: ignore[no-any-return]


def _placeholder(array: Any) -> np.ndarray[Any, Any]:
    """Returns host memory of the array's shape, which is never touched and so costs nothing."""
    shape = tuple(array.shape)
    return np.broadcast_to(np.empty(shape[-1:], f"u{array.itemsize}"), shape)
