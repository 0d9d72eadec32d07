"""Spares a module's load_state_dict() the copies of its tensors onto themselves.

A load fills those tensors in place. torch would still copy each, which is slow for a DTensor, and
it searches all keys of a module once for each child, which is slow for thousands of experts.
"""

import sys
from typing import Any

from shardkeep._state import _arrays

# The load hooks of these packages use no value, and do not mind a key that is absent.
_INDIFFERENT = (
    "torch.distributed.fsdp._fully_shard.",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
)
_HIDDEN_WRAPPER = "_checkpoint_wrapped_module."  # A state_dict() leaves this out of its keys.


def drop_from(state: dict[str, Any], module: Any) -> None:
    """Removes each tensor from `state` that is the very memory which `module` would copy it to.

    It removes none if any code could notice that, apart from torch's list of missing keys.
    """
    torch = sys.modules["torch"]
    if torch.__future__.get_swap_module_params_on_conversion():
        return
    if not _is_stock(module.load_state_dict):
        return
    tensors, found = _arrays.torch_side(), {}
    for name, each in module.named_modules():
        hooks = each._load_state_dict_pre_hooks, each._load_state_dict_post_hooks
        if any(hooks) and not all(_is_indifferent(f) for kind in hooks for f in kind.values()):
            return
        # torch sets a module's extra state before it loads the children, which that may replace.
        if not _is_stock(each.set_extra_state):
            return
        if _is_stock(each._load_from_state_dict, "batchnorm"):
            continue  # It looks only for a key of its own.
        if not _is_stock(each._load_from_state_dict):
            return
        prefix = f"{name}.".replace(_HIDDEN_WRAPPER, "") if name else ""
        for key, own in (*each._parameters.items(), *each._buffers.items()):
            is_loaded = key not in each._non_persistent_buffers_set
            if is_loaded and tensors.is_same_view(own, state.get(prefix + key)):
                found[prefix + key] = own
    for key in found:
        del state[key]
    tensors.mark_changed(found.values())  # A DTensor counts its changes apart from its shard's.


def _is_stock(method: Any, file: str = "module") -> bool:
    """Returns whether `method` is from that file of torch. A patch has globals of its own."""
    function = getattr(method, "__func__", None)
    return getattr(function, "__globals__", None) is vars(sys.modules[f"torch.nn.modules.{file}"])


def _is_indifferent(hook: Any) -> bool:
    return str(getattr(getattr(hook, "hook", hook), "__module__", None)).startswith(_INDIFFERENT)
