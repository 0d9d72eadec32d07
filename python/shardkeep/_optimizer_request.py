"""Asking for an optimizer's stored state, in tensors that are made for it. No step is run."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from shardkeep import _arrays, _nesting, _optimizers, _sharded_optimizers
from shardkeep._errors import InvalidArgumentError
from shardkeep._filling import Finish, unshared
from shardkeep._nesting import ROOT_NAME, Name, Scope, child
from shardkeep._optimizers import LISTS, parameters_of
from shardkeep._parameter_matching import StoredParameter, match
from shardkeep._parameter_names import given_names
from shardkeep._subclass_request import ask_new_composite, is_stored_composite

if TYPE_CHECKING:
    from shardkeep._request import Request

# In torch's own optimizers, these have their parameter's shape.
_ELEMENTWISE = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg"),
    *("grad_avg", "acc_delta", "sum", "ax", "prev", "step_size", "variance"),
}
_SCOPE = Scope(in_stateful=True)


class OptimizerRequest:
    def __init__(self, request: "Request", name: Name, optimizer: Any) -> None:
        self._request, self._name, self._optimizer = request, name, optimizer
        self._stored, self._selects = request.stored.common, request.options.selects
        self._local = _sharded_optimizers.local_optimizer(optimizer)
        self._is_torchs_own = _optimizers.is_torchs_own(optimizer)
        self._state_name = child(name, "state")
        self._groups_name = child(name, "param_groups")
        self._where = f"{request.stored.path}: {name or ROOT_NAME!r}"

    def ask(self) -> Finish | None:
        """Returns what gives the argument of load_state_dict, or None for an unusual form."""
        packed = _optimizers.own_state_dict(self._optimizer)
        numbers = _optimizers.numbers_in(packed, self._optimizer)
        if numbers is None or not self._stored.below(self._groups_name):
            return None
        if not any(self._selects(child(self._name, k)) for k in self._stored.below(self._name)):
            return lambda: packed
        parameters = parameters_of(self._optimizer)
        _sharded_optimizers.refuse_flat_shards(
            self._name or ROOT_NAME, parameters, self._request.parameters
        )
        is_flattened = not self._stored.find(f"{self._groups_name}.0.params")
        stored = self._flattened_parameters() if is_flattened else self._listed_parameters()
        matched = self._match(stored, is_flattened)
        groups = self._ask_groups(packed["param_groups"], matched if is_flattened else None)
        states = self._ask_states(packed["state"], numbers, matched, stored)
        rest = {
            key: self._ask(child(self._name, key), unshared(value))
            for key, value in packed.items()
            if key not in ("state", "param_groups")
        }

        def finish() -> Any:
            if self._local is not None:
                self._local.state.clear()  # Its load_state_dict only adds.
            values = ((key, state()) for key, state in states.items())
            return {
                "state": {key: value for key, value in values if _is_set(value)},
                "param_groups": [group() for group in groups],
            } | {key: value() for key, value in rest.items()}

        return finish

    def _ask(self, name: str, value: Any) -> Finish:
        return self._request.ask(name, value, _SCOPE)

    def _keys(self, name: str) -> Iterable[Any]:
        """Returns the keys that are stored below `name`, in their order if that is on record."""
        node = self._request.stored.node(name)
        if node is not None:
            return [key for key, _ in _nesting.entries(node)]
        return dict.fromkeys(rest.partition(".")[0] for rest in self._stored.below(name))

    def _read(self, name: str) -> Any:
        entry = self._stored.find(name)
        return self._request.stored.read(entry) if entry and not entry.tensor else None

    def _listed_parameters(self) -> list[list[StoredParameter]]:
        groups: list[list[StoredParameter]] = []
        while (keys := self._read(f"{self._groups_name}.{len(groups)}.params")) is not None:
            names = self._read(f"{self._groups_name}.{len(groups)}.param_names") or ()
            pairs = zip(keys, names if len(names) == len(keys) else [None] * len(keys), strict=True)
            groups.append([StoredParameter(self._renamed(k), len(groups), n) for k, n in pairs])
        return groups

    def _flattened_parameters(self) -> list[list[StoredParameter]]:
        """DCP's flattened form has `param_groups.<parameter's name>.<setting>`, and no groups."""
        below = self._stored.below(self._groups_name)
        names = dict.fromkeys(rest.rpartition(".")[0] for rest in below)
        return [[StoredParameter(name, -1, None) for name in names]]

    def _renamed(self, key: Any) -> Any:
        if not isinstance(key, str):
            return key
        prefix = self._state_name + "."
        renamed = self._request.options.renamed(f"{prefix}{key}.")
        return renamed[len(prefix) : -1] if renamed.startswith(prefix) else key

    def _match(
        self, stored: list[list[StoredParameter]], is_flattened: bool
    ) -> list[StoredParameter | str]:
        sizes = [len(group["params"]) for group in self._optimizer.param_groups]
        groups = [number for number, size in enumerate(sizes) for _ in range(size)]
        places = list(map(self._request.parameters.place_of, parameters_of(self._optimizer)))
        given = given_names(self._optimizer)
        if is_flattened and not all(map(any, zip(places, given, strict=True))):
            raise InvalidArgumentError(
                f"{self._where} is stored flattened, so only names can match it to its parameters. "
                "Put the model in the state too."
            )
        loads_groups = not is_flattened and self._selects(f"{self._groups_name}.0.params")
        if loads_groups and len(sizes) != len(stored):
            raise InvalidArgumentError(
                f"{self._where} has groups of {list(map(len, stored))} parameters, but this "
                f"optimizer has {sizes}. Build it as it was saved."
            )
        listed = [each for group in stored for each in group]
        matched = match(self._where, listed, groups, places, given)
        for each, group in zip(matched, groups, strict=True):
            if loads_groups and isinstance(each, StoredParameter) and each.group != group:
                raise InvalidArgumentError(
                    f"{self._where}: {each.given_name or each.key!r} was in parameter group "
                    f"{each.group}, but is in group {group} now. Restore the groups. To load only "
                    "the parameters' state, and none of the stored learning rates and other "
                    f"settings, give exclude={self._groups_name + '.*'!r}."
                )
        return matched

    def _ask_groups(
        self, groups: list[dict[str, Any]], flattened: list[StoredParameter | str] | None
    ) -> list[Finish]:
        """`flattened` has the stored parameters, if each has its own copy of the settings."""
        asked, start = [], 0
        for number, group in enumerate(groups):
            end = start + len(group["params"])
            keys: list[Any] = [number]
            if flattened is not None:
                keys = [each.key for each in flattened[start:end] if not isinstance(each, str)]
            asked.append(self._ask_group(group, [child(self._groups_name, key) for key in keys]))
            start = end
        return asked

    def _ask_group(self, own: dict[str, Any], names: list[str]) -> Finish:
        """Only stored settings are asked for. load_state_dict supplies those that are newer."""
        copies = [
            {
                key: self._ask(child(name, key), None if key in LISTS else unshared(own.get(key)))
                for key in self._keys(name)
                if self._is_selected(child(name, key))
            }
            for name in names
        ]
        for name in names[1:]:
            self._check_same_settings(names[0], name, copies[0].keys() - set(LISTS))
        asked = copies[0] if copies else {}
        kept = {
            key: value
            for key, value in own.items()
            if key in LISTS or not (names and self._is_selected(child(names[0], key)))
        }

        def finish() -> Any:
            group = {k: value() for k, value in asked.items() if k in own or k not in LISTS} | kept
            for key in group.keys() - set(LISTS):
                if _arrays.is_torch(group[key]) and any(
                    not group[key].equal(copy[key]()) for copy in copies[1:]
                ):
                    raise self._other_settings(names[0], key)
            return group

        return finish

    def _check_same_settings(self, first: str, other: str, keys: Iterable[str]) -> None:
        for key in keys:
            names = child(first, key), child(other, key)
            if not self._stored.find(names[1]) or self._read(names[0]) != self._read(names[1]):
                raise self._other_settings(first, key)

    def _other_settings(self, first: str, key: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"{self._where}: the parameters in the group of {first!r} were saved with different "
            f"values of {key!r}. Group them as they were when they were saved."
        )

    def _is_selected(self, name: str) -> bool:
        below = self._stored.below(name)
        return any(self._selects(child(name, k)) for k in below) if below else self._selects(name)

    def _ask_states(
        self,
        live: dict[Any, Any],
        numbers: list[int],
        matched: list[StoredParameter | str],
        stored: list[list[StoredParameter]],
    ) -> dict[Any, Finish]:
        """Returns what gives each entry of the state, in the order in which they were saved."""
        asked: dict[str, tuple[Any, Finish]] = {}
        held = set(map(id, parameters_of(self._local or self._optimizer)))
        for number, each, parameter in zip(
            numbers, matched, parameters_of(self._optimizer), strict=True
        ):
            key = each if isinstance(each, str) else str(each.key)
            if id(parameter) in held and key not in asked:
                state = self._ask_parameter(key, parameter, live.get(number, {}), each != key)
                asked[key] = number, state
        # Some optimizers keep values beside their parameters'.
        known = {str(each.key) for group in stored for each in group}
        node = self._request.stored.node(self._state_name)
        order = list(map(str, node)) if isinstance(node, dict) else []
        undotted = (key for key in self._stored.below(self._state_name) if "." not in key)
        for key in dict.fromkeys([*(key for key in order if "." not in key), *undotted]):
            if key not in known and key not in asked and self._renamed(key) not in known:
                asked[key] = key, self._ask(child(self._state_name, key), None)
        if self._stored.find(self._state_name):
            self._ask(self._state_name, None)  # The optimizer had not stepped.
        return dict(asked[key] for key in dict.fromkeys([*order, *asked]) if key in asked)

    def _ask_parameter(self, key: str, parameter: Any, live: Any, is_listed: bool) -> Finish:
        name = child(self._state_name, key)
        if self._stored.find(name) or self._stored.below(name):
            return self._ask_value(name, None, parameter, live) or (lambda: live)
        if is_listed:
            return lambda: {} if self._selects(f"{name}.step") else live
        self._ask(name, None)  # The engine reports it as missing.
        return lambda: live

    def _ask_value(self, name: str, field: Any, parameter: Any, live: Any) -> Finish | None:
        """Asks for all that is stored at or below `name`, or returns None if it is excluded."""
        if self._stored.find(name) or not self._stored.below(name):
            if not self._selects(name):
                return None
            return self._ask(name, self._memory_for(name, field, parameter, live))
        if is_stored_composite(self._stored, name):
            return ask_new_composite(self._request, name, parameter, _SCOPE)
        own = dict(_nesting.entries(live)) if _nesting.is_container(live) else {}
        asked = {
            key: self._ask_value(child(name, key), key, parameter, own.get(key))
            for key in self._keys(name)
        }
        kept = {
            key: value
            for key, value in own.items()
            if not asked.get(key) and (key in asked or not self._selects(child(name, key)))
        }
        node = self._request.stored.node(name)

        def finish() -> Any:
            items = {k: v() if v else kept[k] for k, v in asked.items() if v or k in kept} | kept
            return type(node)(items.values()) if isinstance(node, list | tuple) else items

        return finish if any(asked.values()) else None

    def _memory_for(self, name: str, field: Any, parameter: Any, live: Any) -> Any:
        """Returns None to ask for whatever is stored, whole and on the host."""
        entry = self._stored.find(name)
        if entry is None or (tensor := entry.tensor) is None or field == "step":
            return None
        tensors = _arrays.torch_side()
        dtype = tensors.dtype_of(tensor.dtype)
        fits = _arrays.is_torch(live) and live.shape == tensor.shape and live.dtype == dtype
        if fits and not _arrays.is_composite(live):
            return live
        # Where it must be equal and is not, the engine reports that.
        if tensor.shape == parameter.shape or (self._is_torchs_own and field in _ELEMENTWISE):
            return tensors.empty_beside(parameter, dtype)
        return tensors.empty_beside(parameter, dtype, tensor.shape) if tensor.shape else None


def _is_set(value: object) -> bool:
    return value is not None and not (isinstance(value, dict) and not value)
