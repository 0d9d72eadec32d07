"""Lets a checkpoint hold only digests of the frozen base model under a PEFT adapter."""

import functools
import operator
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch

from shardkeep import _core
from shardkeep._base._errors import InvalidArgumentError
from shardkeep._ranks._collectives import merge_lists, together
from shardkeep._saving._flatten import Flattener
from shardkeep._saving._selection import Selection, exactly
from shardkeep._state._modules import ModuleState

Digests = list[tuple[str, str]]  # A key of the model's state_dict(), and its digest in hex.

_PARTS = "="  # The digest of a tensor subclass has that of each tensor inside, after its name.


def has_adapter(model: Any) -> bool:
    """Returns whether save_pretrained() writes only an adapter for this unwrapped model."""
    peft = sys.modules.get("peft")
    is_wrapped = peft is not None and isinstance(model, peft.PeftModel)
    return is_wrapped or bool(getattr(model, "_hf_peft_config_loaded", False))


def patterns(parent: str, digests: Digests) -> list[str]:
    """Returns the patterns that leave these weights out of the model stored as `parent`."""
    return [
        exactly(f"{parent}.{key}") + ("*" if _PARTS in digest else "") for key, digest in digests
    ]


class FrozenWeights:
    """The weights that a model was built with and does not train. All methods are collective."""

    def __init__(self, model: Any) -> None:
        """Notes the frozen weights of `model`, which is unwrapped and has not been loaded into."""
        self.model = model
        self._digests: dict[str, str] = {}
        self._checksums: dict[str, list[int]] = {}
        if has_adapter(model):
            keys, entries = together(lambda: _frozen_keys(model)), ModuleState(model).entries
            self._digests = _digests({key: entries[key] for key in keys})
            self._checksums = {key: _checksum(entries[key]) for key in keys}

    def unchanged(self, process_group: Any = None) -> Digests:
        """Returns the digests of the weights that are still as they were, which a save leaves out.

        Merging an adapter, for one, changes them.
        """
        if not self._checksums:
            return []

        def find() -> dict[str, list[str]]:
            entries = ModuleState(self.model).entries
            same = {
                k
                for k in self._checksums
                if k in entries and _checksum(entries[k]) == self._checksums[k]
            }
            return {"changed": [key for key in self._checksums if key not in same]}

        changed = set(merge_lists(find, process_group)["changed"])
        return [(key, self._digests[key]) for key in self._checksums if key not in changed]

    def check(self, path: str, recorded: Digests) -> None:
        """Raises unless the model has the weights that the checkpoint at `path` has left out."""
        if not recorded:
            return
        entries, known = ModuleState(self.model).entries, dict(self.unchanged())
        known |= _digests({k: entries[k] for k, _ in recorded if k in entries and k not in known})
        if other := [key for key, digest in recorded if known.get(key) != digest]:
            raise InvalidArgumentError(
                f"{path}: its adapter was trained on another base model. {len(other)} of "
                f"{len(recorded)} frozen weights differ or are missing, such as {other[0]!r}. Load "
                "the base model that the run began with, in the same revision, dtype and "
                "quantization, and with the same seed for any weights that it does not bring."
            )


def _frozen_keys(model: Any) -> list[str]:
    """Returns the keys of the model's state_dict() that need not be stored.

    Adapters are always stored, and so are the embeddings that PEFT stores with them.
    """
    from peft import get_peft_model_state_dict

    state = ModuleState(model)
    adapters = model.peft_config
    stored = {
        state.plain_name(key)
        for name, config in adapters.items()
        if not config.is_prompt_learning
        for key in get_peft_model_state_dict(model, model.state_dict(), name)
    }
    frozen = {
        key
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if not parameter.requires_grad and (key := state.plain_name(name)) not in stored
        if not adapters.keys() & key.split(".")
    }
    # bitsandbytes keeps a weight's scales under keys that begin with the weight's.
    owners = {key: re.sub(r"(?<=\.weight)\..*", "", key) for key in state.entries}
    return [key for key, owner in owners.items() if key in frozen or owner in frozen]


def _digests(tensors: dict[str, Any]) -> dict[str, str]:
    """Returns the digests that a checkpoint would have in any layout. This call is collective."""

    def shares() -> dict[str, list[str]]:
        found = {}
        # They go one at a time, since on some accelerators each needs a staging buffer.
        for key, tensor in tensors.items():
            flat = Flattener({"": tensor}, Selection(), [], frozenset(), lists_buffers=False)
            found[key] = [
                f"{part}|{boxes}|{term}|{zeros}"
                for part, boxes, term, zeros in _core.digest_shares(flat.description.core)
            ]
        return found

    return {key: _combined(all_shares) for key, all_shares in merge_lists(shares).items()}


def _combined(shares: list[str]) -> str:
    """Returns one tensor's digest, from the ranks' `shares` of it.

    Among replicas the lowest rank's counts, which is the one that DDP hands to the others.
    """
    terms: dict[str, dict[str, int]] = {}
    for part, boxes, term, zeros in (share.rsplit("|", 3) for share in shares):
        terms.setdefault(part, {"zeros": int(zeros)}).setdefault(boxes, int(term))
    digests = {part: functools.reduce(operator.xor, each.values()) for part, each in terms.items()}
    return " ".join(
        f"{part[1:]}{_PARTS}{digest:016x}" if part else f"{digest:016x}"
        for part, digest in sorted(digests.items())
    )


def _checksum(tensor: Any) -> list[int]:
    """Returns sums of the words of this rank's shard, by which a change is noticed.

    They are computed on the tensor's device, which takes far less time than a digest.
    """
    sums = []
    for plain in _plain_tensors(tensor):
        data = plain.detach().contiguous().flatten().view(torch.uint8)
        is_aligned = data.numel() % 8 == 0 and data.storage_offset() % 8 == 0
        sums.append(int((data.view(torch.int64) if is_aligned and len(data) else data).sum()))
    return sums


def _plain_tensors(tensor: Any) -> Iterator[Any]:
    """Yields `tensor`, or the ordinary tensors inside it if it is a DTensor or another subclass."""
    if not hasattr(tensor, "__tensor_flatten__"):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        if isinstance(inner := getattr(tensor, name), torch.Tensor):
            yield from _plain_tensors(inner)
