"""Saves and loads under the strategies whose ranks each hold a shard: model-parallel and FSDP.

The checkpoint has the keys of Lightning's whole files, so it also loads under any other strategy.
"""

import os
import sys
from typing import Any

import torch

from shardkeep import _checkpoint, _core
from shardkeep._adapters._lightning import _files, _packing, _reading
from shardkeep._adapters._lightning._packing import MODEL, OPTIMIZERS, RANKS, find, mapped
from shardkeep._base._arguments import PathLike
from shardkeep._base._errors import InvalidArgumentError
from shardkeep._base._remedies import NO_KEYWORDS, worded_by
from shardkeep._load import load
from shardkeep._markers import Sharded
from shardkeep._state import _arrays, _optimizers
from shardkeep._state._modules import Modules, ModuleState
from shardkeep._state._parameter_names import ParameterNames


def model_state(strategy: Any) -> dict[str, Any]:
    return ModuleState(strategy.model).entries


def optimizer_state(strategy: Any, optimizer: Any) -> Any:
    """Returns this rank's state of `optimizer`, by name.

    Lightning's own method would step an optimizer that has no state yet.
    """
    names = ParameterNames({MODEL: strategy.model}, Modules())
    optimizer = getattr(optimizer, "_optimizer", optimizer)  # It may be a LightningOptimizer.
    return _optimizers.named_state(OPTIMIZERS, optimizer, names, set(range(strategy.world_size)))


def _is_sharded_tensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed._shard.sharded_tensor")
    return module is not None and isinstance(value, module.ShardedTensor)


def _as_box(_: object, value: Any) -> Any:
    """Returns FSDP's ShardedTensor as a `Sharded`, and any other value as it is.

    FSDP gives a rank one piece of each tensor, or none.
    """
    if not _is_sharded_tensor(value):
        return value
    shape = tuple(value.size())
    if not value.local_shards():
        return Sharded(torch.empty([0] * len(shape), dtype=value.dtype), shape, [0] * len(shape))
    (shard,) = value.local_shards()
    return Sharded(shard.tensor, shape, shard.metadata.shard_offsets)


def _is_share(value: Any) -> bool:
    return isinstance(value, Sharded) or _arrays.is_distributed(value)


def _shares_in(value: Any) -> Any:
    """Returns `value` without the entries of its dicts that hold no share of a tensor."""
    if not isinstance(value, dict):
        return value
    return {key: _shares_in(item) for key, item in value.items() if any(find(item, _is_share))}


def _without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _core.torch_wrappers)


def save(strategy: Any, checkpoint: dict[str, Any], path: PathLike, asynchronous: bool) -> None:
    """Saves each rank's shards. This call is collective.

    Of the values beside the model and the optimizers, rank 0's are saved, as in Lightning.
    """

    def make_state() -> dict[str, Any]:
        state: dict[str, Any] = mapped(checkpoint, _as_box)
        shared = {key: state[key] for key in (MODEL, OPTIMIZERS) if key in state}
        if not strategy.is_global_zero:
            return {**_shares_in(state), **shared}
        return _packing.pack(state, shared)

    _files.write(make_state, path, None, asynchronous)


@worded_by(NO_KEYWORDS)
def restore(strategy: Any, path: PathLike, weights_only: bool | None, is_fsdp: bool) -> Any:
    """Loads the model and the optimizers in place, and returns the rest. It is collective."""
    stored, module = _checkpoint.open(path), strategy.lightning_module
    exclude = [f"{MODEL}.*", f"{OPTIMIZERS}.*"]
    rest = _reading.read(path, None, weights_only, is_for_resume=True, exclude=exclude)
    has_optimizers = any(name.startswith(f"{OPTIMIZERS}.") for name in stored)
    # Lightning itself refuses to go on training from a checkpoint that has only weights.
    optimizers = list(strategy.optimizers) if module.trainer.state.fn == "fit" else []
    optimizers = optimizers if has_optimizers else []
    _refuse_unknown_order(strategy.model, optimizers, stored)

    def attempt(first: list[str]) -> None:
        options = {"strict": module.strict_loading, "cast": True, "take_first": first}
        state = {MODEL: strategy.model} | ({OPTIMIZERS: optimizers} if optimizers else {})
        if is_fsdp:
            _restore_fsdp(strategy, optimizers, stored, options)
        elif optimizers and not module.strict_loading:
            load(state, path, include=exclude[0], **options)
            load(state, path, include=exclude[1], cast=True, take_first=first)
        else:
            load(state, path, **options)

    _reading.with_first_copies(stored, attempt)
    return rest


def _refuse_unknown_order(
    model: Any, optimizers: list[Any], stored: _checkpoint.Checkpoint
) -> None:
    """Raises if an optimizer is stored by number, and the numbers could mean two orders.

    Lightning numbers parameters as the optimizer lists them, or else as the model does.

    Where the two orders differ, a checkpoint that does not say who wrote it cannot be matched.
    """
    numbers = {id(parameter): number for number, parameter in enumerate(model.parameters())}
    for index, optimizer in enumerate(() if RANKS in stored else optimizers):
        listed = stored.get(f"{OPTIMIZERS}.{index}.param_groups.0.params", ())
        orders = ([numbers.get(id(p), -1) for p in g["params"]] for g in optimizer.param_groups)
        if any(isinstance(key, int) for key in listed) and any(o != sorted(o) for o in orders):
            raise InvalidArgumentError(
                f"{stored.path}: optimizer {index} is stored by number, and its parameters are not "
                "in the model's order, so the numbers could mean either. Resume under the strategy "
                "that wrote it, from shardkeep.convert(path, 'file.ckpt', to='torch')."
            )


def _restore_fsdp(
    strategy: Any, optimizers: list[Any], stored: _checkpoint.Checkpoint, options: dict[str, Any]
) -> None:
    """Loads the model and the optimizers through FSDP's sharded state dicts.

    FSDP's flat parameters cannot be loaded in place.
    """
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import DeviceMesh

    wrapper: Any = fsdp.FullyShardedDataParallel
    model, path = strategy.model, os.fsdecode(stored.path)
    with wrapper.state_dict_type(model, fsdp.StateDictType.SHARDED_STATE_DICT):
        own = model.state_dict()
        boxes = {MODEL: mapped(own, _as_box)}
        report = load(boxes, path, **options)
        for key, value in boxes[MODEL].items():
            if not isinstance(value, Sharded) and f"{MODEL}.{key}" not in report.missing:
                own[key] = value  # A module's extra state is not loaded in place.
        model.load_state_dict(own)
        if not optimizers:
            return
        world: Any = torch.distributed.group.WORLD
        mesh = DeviceMesh.from_group(world, strategy.root_device.type)
        states = [_empty_optimizer_state(stored, index, mesh) for index in range(len(optimizers))]
        load({OPTIMIZERS: states}, path, take_first=options["take_first"])
        for optimizer, state in zip(optimizers, states, strict=True):
            if any(isinstance(key, int) for key in state["param_groups"][0]["params"]):
                _name_parameters(state, model, optimizer, stored.path)
            optimizer.load_state_dict(wrapper.optim_state_dict_to_load(model, optimizer, state))


def _name_parameters(state: dict[str, Any], model: Any, optimizer: Any, path: str) -> None:
    """Replaces the numbers in a state that another strategy has saved, which FSDP does not take."""
    # Without use_orig_params, a flat parameter stands for several.
    names = {
        id(each): [
            _without_wrappers(f"{name.rpartition('.')[0]}.{part}".lstrip("."))
            for part in getattr(each, "_fqns", [name.rpartition(".")[2]])
        ]
        for name, each in model.named_parameters()
    }
    own = [[n for p in group["params"] for n in names[id(p)]] for group in optimizer.param_groups]
    if list(map(len, own)) != [len(group["params"]) for group in state["param_groups"]]:
        raise InvalidArgumentError(
            f"{path}: the optimizer was saved with other groups of parameters than it has now. "
            "Build it as it was saved."
        )
    name_of: dict[int, str] = {}
    for group, listed in zip(state["param_groups"], own, strict=True):
        name_of.update(zip(group["params"], listed, strict=True))
        group["params"] = listed
    state["state"] = {name_of[number]: each for number, each in state["state"].items()}


def _empty_optimizer_state(stored: _checkpoint.Checkpoint, index: int, mesh: Any) -> dict[str, Any]:
    """Returns the state dict to load into, in which each rank holds some rows of each tensor."""
    from torch.distributed import tensor as distributed

    prefix = f"{OPTIMIZERS}.{index}.state."
    state: dict[Any, dict[str, Any]] = {}
    for name in stored:
        if name.startswith(prefix):
            parameter, _, field = name.removeprefix(prefix).rpartition(".")
            value, memory = stored[name], None
            if isinstance(value, _checkpoint.LazyTensor) and value.ndim:
                dtype = _arrays.torch_side().dtype_of(value.stored_dtype)
                memory = distributed.empty(
                    value.shape, dtype=dtype, device_mesh=mesh, placements=[distributed.Shard(0)]
                )
            state.setdefault(int(parameter) if parameter.isdigit() else parameter, {})[field] = (
                memory
            )
    return {"state": state or None, "param_groups": None}
