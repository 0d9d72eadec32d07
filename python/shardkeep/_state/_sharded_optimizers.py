"""Handles the optimizers of ZeRO and FSDP1, which shard their state without DTensors."""

import sys
from collections.abc import Set
from typing import Any

from shardkeep._base._errors import InvalidArgumentError, UnsupportedError
from shardkeep._state._parameter_names import ParameterNames


def local_optimizer(optimizer: Any) -> Any | None:
    """Returns this rank's part of a ZeroRedundancyOptimizer, or None for any other optimizer."""
    zero = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    is_cut = zero is not None and isinstance(optimizer, zero.ZeroRedundancyOptimizer)
    return getattr(optimizer, "optim", None) if is_cut else None


def lacks_ranks(optimizer: Any, members: Set[int]) -> bool:
    """Returns whether a ZeroRedundancyOptimizer has state on a rank that is not in `members`."""
    if local_optimizer(optimizer) is None or optimizer.world_size == 1:
        return False
    ranks = sys.modules["torch.distributed"].get_process_group_ranks(optimizer.process_group)
    return not members >= set(ranks)


def consolidated_state(where: str, optimizer: Any) -> Any:
    """Returns a whole ZeroRedundancyOptimizer's state_dict(). Raises if it may be stale."""
    start = f"{where!r}: not all ranks of this ZeroRedundancyOptimizer take part in the save, and "
    advice = "Save on all of its ranks, which needs no consolidation"
    if not optimizer._all_state_dicts:
        raise InvalidArgumentError(
            f"{start}this rank has only its own part. {advice}, or first call "
            "consolidate_state_dict() on all of them."
        )
    gathered = [each["state"] for each in optimizer._all_state_dicts]
    copy, live = gathered[optimizer.rank], optimizer.optim.state_dict()["state"]
    steps = [_last_step(state) for state in gathered if any(state.values())]
    own_step = _last_step(live)
    if steps and (own_step is None or None in steps):
        raise InvalidArgumentError(
            f"{start}it has no count of steps here that would show whether its consolidated state "
            f"is current. {advice}."
        )
    # On the host, this rank's part of the consolidated state shares memory with the live state.
    if copy.keys() != live.keys() or any((step or 0) < (own_step or 0) for step in steps):
        raise InvalidArgumentError(
            f"{start}its consolidated state is from an earlier step. {advice}, or call "
            "consolidate_state_dict() on all of them before each save."
        )
    return optimizer.state_dict()


def _last_step(state: dict[Any, Any]) -> float | None:
    """Returns the highest step count in an optimizer's `state`, or None if it has none."""
    return max((float(each["step"]) for each in state.values() if "step" in each), default=None)


def refuse_flat_shards(where: str, parameters: list[Any], names: ParameterNames) -> None:
    """Raises if FSDP1 has cut any of `parameters`, since nothing says where such a piece lies."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    flat = {id(each) for each in parameters if hasattr(each, "_fsdp_flattened")}
    if fsdp is None or not flat:
        return
    dist = sys.modules["torch.distributed"]
    if dist.is_initialized() and dist.get_world_size() == 1:
        return
    for module in names.modules():
        for wrapper in fsdp.FullyShardedDataParallel.fsdp_modules(module):
            if (handle := wrapper._handle) and not handle.uses_sharded_strategy:
                flat -= set(map(id, [handle.flat_param, *(handle.flat_param._params or ())]))
    if flat:
        raise UnsupportedError(
            f"{where!r}: FullyShardedDataParallel gives this optimizer flat pieces of parameters, "
            "whose state cannot be put together. Wrap the optimizer in PerRank, to resume on the "
            "same ranks, or move to fully_shard, to resume on any."
        )
