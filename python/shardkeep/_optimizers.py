"""A torch optimizer's state under its parameters' names, so that it does not depend on their order.

The names are those of torch.distributed.checkpoint.state_dict.get_state_dict.
"""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shardkeep import _arrays
from shardkeep._errors import InvalidArgumentError, note
from shardkeep._filling import unshared
from shardkeep._modules import Modules
from shardkeep._nesting import Name, Scope, child

if TYPE_CHECKING:
    from shardkeep._request import Request

_LISTS = ("params", "param_names")
# In torch's own optimizers, these have their parameter's shape.
_ELEMENTWISE = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg"),
    *("grad_avg", "acc_delta", "sum", "ax", "prev", "step_size", "variance"),
}


class ParameterList(list[str]):
    """The names in a parameter group, of which other ranks may have more."""


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _local_part(optimizer: Any) -> Any | None:
    """Of a ZeroRedundancyOptimizer, which gives each parameter's state to one rank."""
    zero = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    is_cut = zero is not None and isinstance(optimizer, zero.ZeroRedundancyOptimizer)
    return getattr(optimizer, "optim", None) if is_cut else None


def _packed(optimizer: Any) -> Any:
    """Its state_dict(), with no more than this rank has."""
    if (local := _local_part(optimizer)) is None:
        return optimizer.state_dict()
    numbered = enumerate(_parameters(optimizer))
    state = {number: local.state[each] for number, each in numbered if each in local.state}
    return sys.modules["torch"].optim.Optimizer.state_dict(optimizer) | {"state": state}


def _is_torchs_own(optimizer: Any) -> bool:
    homes = (kind.__module__ for kind in type(optimizer).__mro__)
    return any(
        home.startswith("torch.optim.") and home != "torch.optim.optimizer" for home in homes
    )


def _numbers(packed: Any, optimizer: Any) -> list[int] | None:
    """None if a subclass has a form of its own."""
    if not isinstance(packed, dict) or not {"state", "param_groups"} <= packed.keys():
        return None
    numbers = [number for group in packed["param_groups"] for number in group.get("params", ())]
    is_usual = len(numbers) == len(_parameters(optimizer)) and set(map(type, numbers)) <= {int}
    return numbers if is_usual else None


def named_state(optimizer: Any, modules: Modules) -> Any:
    packed = _packed(optimizer)
    numbers = _numbers(packed, optimizer)
    names = modules.names_of(_parameters(optimizer)) if numbers else None
    if not numbers or not names:
        return packed
    name_of = dict(zip(numbers, names, strict=True))
    groups = []
    for group in packed["param_groups"]:
        listed = ParameterList(name_of[number] for number in group["params"])
        groups.append(group | {key: listed for key in _LISTS if key in group})
    state = {name_of.get(key, key): value for key, value in packed["state"].items()}
    return packed | {"state": state, "param_groups": groups}


class OptimizerRequest:
    """Asks for the state that is stored, and makes the tensors for it. No step is run for that."""

    def __init__(self, request: "Request", name: Name, optimizer: Any) -> None:
        self._request, self._name, self._optimizer = request, name, optimizer
        self._stored = request.stored.common
        self._local = _local_part(optimizer)
        self._is_torchs_own = _is_torchs_own(self._local or optimizer)
        self._state_name = child(name, "state")
        self._groups_name = child(name, "param_groups")

    def ask(self) -> Callable[[], Any] | None:
        """What gives the argument of load_state_dict after the load. None for an unusual form."""
        packed = _packed(self._optimizer)
        numbers, listed = _numbers(packed, self._optimizer), self._stored_lists()
        if numbers is None or not listed:
            return None
        known = {str(key) for group in listed for key in group}
        states: dict[Any, Callable[[], Any]] = {}
        held = set(map(id, _parameters(self._local or self._optimizer)))
        for number, key, parameter in zip(
            numbers, self._match(listed), _parameters(self._optimizer), strict=True
        ):
            if id(parameter) not in held:
                continue
            live = packed["state"].get(number, {})
            states[number] = self._ask_parameter(key, parameter, live, str(key) in known)
        # Some optimizers keep values beside their parameters'.
        for key in self._stored.below(self._state_name):
            if "." not in key and key not in known:
                states[key] = self._ask(child(self._state_name, key), None)
        if self._stored.find(self._state_name):
            self._ask(self._state_name, None)  # Of an optimizer that had not stepped.
        own = [{k: group[k] for k in _LISTS if k in group} for group in packed["param_groups"]]
        rest = {
            k: self._ask(child(self._name, k), unshared(v))
            for k, v in packed.items()
            if k != "state"
        }

        def finish() -> Any:
            if self._local is not None:
                self._local.state.clear()  # Its load_state_dict only adds.
            loaded = {key: value() for key, value in rest.items()}
            for group, lists in zip(loaded["param_groups"], own, strict=True):
                group.pop("param_names", None)
                group.update(lists)
            values = ((key, state()) for key, state in states.items())
            return loaded | {"state": {key: value for key, value in values if _is_set(value)}}

        return finish

    def _ask(self, name: str, value: Any) -> Callable[[], Any]:
        return self._request.ask(name, value, Scope(in_stateful=True))

    def _stored_lists(self) -> list[list[Any]]:
        lists: list[list[Any]] = []
        while entry := self._stored.find(f"{self._groups_name}.{len(lists)}.params"):
            lists.append([self._renamed(key) for key in self._request.stored.read(entry)])
        return lists

    def _renamed(self, key: Any) -> Any:
        if not isinstance(key, str):
            return key
        prefix = self._state_name + "."
        renamed = self._request.options.renamed(f"{prefix}{key}.")
        return renamed[len(prefix) : -1] if renamed.startswith(prefix) else key

    def _match(self, listed: list[list[Any]]) -> list[Any]:
        """The key of each parameter in the checkpoint."""
        sizes = [len(group["params"]) for group in self._optimizer.param_groups]
        names = self._request.modules.names_of(_parameters(self._optimizer))
        stored_sizes = [len(group) for group in listed]
        in_order = [key for group in listed for key in group]
        has_names = all(isinstance(key, str) for key in in_order)
        if has_names and not names:
            names = self._own_names(set(in_order))
        by_name = bool(names) and has_names
        if not self._request.options.selects(f"{self._groups_name}.0.params") and names:
            return names if by_name or sizes != stored_sizes else in_order
        if len(sizes) != len(listed) or (not by_name and sizes != stored_sizes):
            raise InvalidArgumentError(
                f"{self._request.stored.path}: {self._groups_name!r} has groups of {stored_sizes} "
                f"parameters, but this optimizer has {sizes}. Build it as it was saved, or exclude "
                "it."
            )
        if not by_name or not names:
            return in_order
        stored_group = {key: number for number, group in enumerate(listed) for key in group}
        own_groups = (number for number, size in enumerate(sizes) for _ in range(size))
        for name, number in zip(names, own_groups, strict=True):
            if stored_group.get(name, number) != number:
                raise InvalidArgumentError(
                    f"{self._request.stored.path}: {name!r} was in parameter group "
                    f"{stored_group[name]}, but is in group {number} now. Restore the groups, or "
                    f"keep your settings with exclude={self._groups_name + '.*'!r}."
                )
        return names

    def _own_names(self, stored: set[str]) -> list[str] | None:
        """Those that an optimizer has if it was made from named_parameters()."""
        groups = self._optimizer.param_groups
        names = [name for group in groups for name in group.get("param_names", ())]
        if len(stored.intersection(names)) == len(_parameters(self._optimizer)):
            return names
        if self._request.options.selects(f"{self._groups_name}.0.params"):
            note(
                f"{self._request.stored.path}: {self._state_name!r} is matched to the parameters "
                "by their order. To match it by name, put the model in the state too."
            )
        return None

    def _ask_parameter(
        self, key: Any, parameter: Any, live: dict[str, Any], is_listed: bool
    ) -> Callable[[], Any]:
        request, name = self._request, child(self._state_name, key)
        below = (rest.partition(".")[0] for rest in self._stored.below(name))
        node = request.stored.node(name)
        fields = node if isinstance(node, dict) else dict.fromkeys(below)
        if not fields:
            if self._stored.find(name) or not is_listed:
                asked_whole = self._ask(name, None)
                return lambda: live if (whole := asked_whole()) is None else whole
            return lambda: {} if request.options.selects(f"{name}.step") else live
        asked = {}
        for field in fields:
            field_name = child(name, field)
            if request.options.selects(field_name):
                memory = self._memory_for(field_name, field, parameter, live.get(field))
                asked[field] = self._ask(field_name, memory)
        kept = {k: v for k, v in live.items() if not request.options.selects(child(name, k))}
        return lambda: kept | {field: value() for field, value in asked.items()}

    def _memory_for(self, name: str, field: Any, parameter: Any, live: Any) -> Any:
        """None asks for whatever is stored, whole and on the host."""
        entry = self._stored.find(name)
        if entry is None or (tensor := entry.tensor) is None or field == "step":
            return None
        dtype = _arrays.torch_side().dtype_of(tensor.dtype)
        if _arrays.is_torch(live) and live.shape == tensor.shape and live.dtype == dtype:
            return live
        # Where it must be equal and is not, the engine reports that.
        if tensor.shape == parameter.shape or (self._is_torchs_own and field in _ELEMENTWISE):
            return sys.modules["torch"].empty_like(parameter, dtype=dtype, requires_grad=False)
        return parameter.detach().new_empty(tensor.shape, dtype=dtype) if tensor.shape else None


def _is_set(value: object) -> bool:
    return value is not None and not (isinstance(value, dict) and not value)
