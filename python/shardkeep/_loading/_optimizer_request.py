"""Asks for an optimizer's stored state, in tensors that are made for it. No step is run."""

from collections.abc import Hashable, Iterable
from typing import Any

from shardkeep._base._errors import InvalidArgumentError
from shardkeep._base._remedies import setting
from shardkeep._loading import _stored_optimizers
from shardkeep._loading._filling import Finish, unshared
from shardkeep._loading._parameter_matching import match, names_before_rename
from shardkeep._loading._request import Request
from shardkeep._loading._stored import Entry
from shardkeep._loading._stored_optimizers import StoredParameter, group_names, read_object
from shardkeep._loading._stored_shapes import with_stored_shapes
from shardkeep._loading._subclass_request import ask_new_composite, is_stored_composite
from shardkeep._state import _arrays, _nesting, _optimizers, _sharded_optimizers
from shardkeep._state._names import LEFT_OUT_KEY, ROOT_NAME, Name, child
from shardkeep._state._nesting import Scope
from shardkeep._state._optimizers import LISTS, PLAIN_FIELDS_KEY, parameters_of
from shardkeep._state._parameter_names import given_names

# In torch's own optimizers, these have their parameter's shape.
_ELEMENTWISE = {
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg"),
    *("grad_avg", "acc_delta", "sum", "ax", "prev", "step_size", "variance"),
}
_WITHOUT_SETTINGS = (
    "To load only the parameters' state, and none of the stored learning rates and other settings"
)
_SCOPE = Scope(in_stateful=True)


class OptimizerRequest:
    """The part of a load that concerns one optimizer, which need not have any state yet."""

    def __init__(self, request: Request, name: Name, optimizer: Any) -> None:
        self._request, self._name, self._optimizer = request, name, optimizer
        self._stored = request.stored.common
        self._left_out: set[str] = set()  # The names that the patterns of the save have left out.
        self._local = _sharded_optimizers.local_optimizer(optimizer)
        self._is_torchs_own = _optimizers.is_torchs_own(optimizer)
        self._state_name = child(name, "state")
        self._groups_name = child(name, "param_groups")
        self._tied_settings: dict[Hashable, Any] = {}
        self._plain_fields: set[str] = set()
        self._where = f"{request.stored.path}: {name or ROOT_NAME!r}"

    def ask(self) -> Finish | None:
        """Asks for the state, and returns what gives the argument of load_state_dict.

        Returns None if the optimizer's state_dict() or the stored one does not have torch's usual
        form.
        """
        request = self._request
        packed = _optimizers.own_state_dict(self._optimizer)
        numbers = _optimizers.numbers_in(packed, self._optimizer)
        if numbers is None:
            return None
        stored = self._stored_parameters()
        if not stored:
            return None
        if not any(map(self._is_selected, {each.parent for each in stored})):
            return lambda: packed
        self._ask_left_out({each.parent for each in stored})
        _sharded_optimizers.refuse_flat_shards(
            self._name or ROOT_NAME, parameters_of(self._optimizer), request.parameters
        )
        has_groups = stored[0].group >= 0
        matched = self._match(stored, has_groups)
        groups = self._ask_groups(packed["param_groups"], None if has_groups else matched)
        for parent in {each.parent for each in matched if not isinstance(each, str)}:
            if self._stored.find(name := child(parent, PLAIN_FIELDS_KEY)):
                self._ask_shared(name, None)
                self._plain_fields.update(read_object(request.stored, name))
        states = self._ask_states(packed["state"], numbers, matched, stored)
        rest = {
            key: self._ask_other(child(self._name, key), unshared(value))
            for key, value in packed.items()
            if key not in ("state", "param_groups")
        }

        def finish() -> Any:
            if self._local is not None:
                self._local.state.clear()  # ZeRO's load_state_dict only adds state.
            values = ((key, state()) for key, state in states.items())
            return {
                "state": {key: value for key, value in values if not _optimizers.is_empty(value)},
                "param_groups": [group() for group in groups],
            } | {key: value() for key, value in rest.items()}

        return finish

    def _selects(self, name: str) -> bool:
        return name not in self._left_out and self._request.options.selects(name)

    def _ask_left_out(self, parents: set[Name]) -> None:
        """Asks for the names that the save has left out, so that the engine reports them as
        missing.

        A name that the load leaves out too is not reported.
        """
        stored = self._request.stored
        for parent in parents:
            if record := stored.hidden.get(child(parent, LEFT_OUT_KEY)):
                names = (child(parent, rest) for rest in stored.read(record))
                self._left_out.update(name for name in names if not self._stored.holds(name))
        for name in self._left_out:
            self._request.description.set_object(name)

    def _ask(self, name: str, value: Any) -> Finish:
        return self._request.ask(name, value, _SCOPE)

    def _ask_other(self, name: str, value: Any) -> Finish:
        """Asks for what the optimizer keeps beside its state and groups, which may have grown."""
        if not any(map(_arrays.is_distributed, parameters_of(self._optimizer))):
            value = with_stored_shapes(self._request, name, value, _SCOPE)
        return self._ask(name, value)

    def _ask_shared(self, name: str, value: Any) -> Finish:
        """Asks for what the optimizers of several pipeline stages may all need."""
        shared = self._request.optimizer_settings
        if name not in shared:
            shared[name] = self._ask(name, value)
        return shared[name]

    def _keys(self, name: str) -> Iterable[Any]:
        """Returns the keys that are stored below `name`, in their order if that is on record."""
        node = self._request.stored.node(name)
        if isinstance(node, dict):
            return node.keys()
        if node is not None:
            return [key for key, _ in _nesting.entries(node)]
        return dict.fromkeys(rest.partition(".")[0] for rest in self._stored.below(name))

    def _stored_parameters(self) -> list[StoredParameter]:
        """Returns this optimizer's stored parameters, or all stages' if a pipeline is split
        anew.
        """
        request = self._request
        own = _stored_optimizers.parameters_in(request.stored, request.options, self._name)
        stages = _stored_optimizers.parameters_in_stages(
            request.stored, request.options, self._name
        )
        if not stages:
            return own
        places = map(request.parameters.place_of, parameters_of(self._optimizer))
        keys = {place.key if place and place.is_in_module else None for place in places}
        has_moved = any(each.key in keys and each.parent != self._name for each in stages)
        return stages if has_moved and None not in keys else own

    def _match(
        self, stored: list[StoredParameter], has_groups: bool
    ) -> list[StoredParameter | str]:
        """Returns the stored parameter for each of the optimizer's, or the name of one that is new.

        It raises if the groups are not as they were saved. `has_groups` is false for the flattened
        form.
        """
        sizes = [len(group["params"]) for group in self._optimizer.param_groups]
        groups = [number for number, size in enumerate(sizes) for _ in range(size)]
        places = list(map(self._request.parameters.place_of, parameters_of(self._optimizer)))
        given = given_names(self._optimizer)
        if not has_groups and not all(map(any, zip(places, given, strict=True))):
            raise InvalidArgumentError(
                f"{self._where} is stored flattened, so only names can match it to its parameters. "
                "Put the model in the state too."
            )
        loads_groups = has_groups and self._selects(f"{self._groups_name}.0.params")
        count = len(group_names(self._request.stored, self._name))
        # Other pipeline stages may have more groups, and the engine checks that some rank does.
        is_stage = self._request.size > 1 and len(sizes) < count
        is_stage = is_stage and all(isinstance(each.key, str) for each in stored)
        if loads_groups and len(sizes) != count and not is_stage:
            raise InvalidArgumentError(
                f"{self._where} has {count} parameter groups, but this optimizer has "
                f"{len(sizes)}. Build it as it was saved."
            )
        if self._request.options.renames and all(isinstance(each.key, int) for each in stored):
            listed = [each.given_name for each in stored]
            if any(listed) and (
                former := names_before_rename(self._request.stored, places, listed)
            ):
                places, given = [None] * len(places), former
        matched = match(self._where, stored, groups, places, given)
        for each, group in zip(matched, groups, strict=True):
            if loads_groups and isinstance(each, StoredParameter) and each.group != group:
                raise InvalidArgumentError(
                    f"{self._where}: {each.given_name or each.key!r} was in parameter group "
                    f"{each.group}, but is in group {group} now. Restore the groups.",
                    remedies=[setting(_WITHOUT_SETTINGS, "exclude", f"{self._groups_name}.*")],
                )
        return matched

    def _ask_groups(
        self, groups: list[dict[str, Any]], matched: list[StoredParameter | str] | None
    ) -> list[Finish]:
        """Asks for the settings of each parameter group.

        With `matched`, a group gets the settings that its parameters were saved with, and not those
        of the stored group of its number.
        """
        asked, start = [], 0
        for number, group in enumerate(groups):
            end = start + len(group["params"])
            names = [child(self._groups_name, number)]
            if matched is not None:
                names = [each.settings for each in matched[start:end] if not isinstance(each, str)]
            asked.append(self._ask_group(group, list(dict.fromkeys(names))))
            start = end
        for parent in {each.parent for each in matched or () if not isinstance(each, str)}:
            for name in group_names(self._request.stored, parent):
                if not read_object(self._request.stored, f"{name}.params"):
                    self._ask_group({}, [name])  # No parameter leads to an empty group.
        return asked

    def _ask_group(self, own: dict[str, Any], names: list[str]) -> Finish:
        """Asks for the settings of the group `own`, which are stored alike below each of `names`.

        Only stored settings are asked for. load_state_dict supplies those that are newer.
        """
        copies = [
            {
                key: self._ask_shared(
                    child(name, key), None if key in LISTS else unshared(own.get(key))
                )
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
            for key in asked.keys() & group.keys():
                # Groups that shared a tensor, such as their learning rate, share one again.
                if (entry := self._stored.find(child(names[0], key))) and entry.tensor:
                    target: Hashable = entry.tensor.alias_of or entry.stored_name
                    if self._request.stored.traits.drops_ties and key in own:
                        target = id(own[key]), repr(group[key].tolist())
                    group[key] = self._tied_settings.setdefault(target, group[key])
            return group

        return finish

    def _check_same_settings(self, first: str, other: str, keys: Iterable[str]) -> None:
        """Raises unless the stored groups `first` and `other` agree in the settings `keys`."""
        for key in keys:
            names = child(first, key), child(other, key)
            values = [read_object(self._request.stored, name) for name in names]
            if not self._stored.find(names[1]) or values[0] != values[1]:
                raise self._other_settings(first, key)

    def _other_settings(self, first: str, key: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"{self._where}: the parameters in the group of {first!r} were saved with different "
            f"values of {key!r}. Group them as they were when they were saved."
        )

    def _is_selected(self, name: Name) -> bool:
        """Returns whether the patterns take anything at or below `name`."""
        below = self._stored.below(name)
        if not below:
            return self._selects(name or ROOT_NAME)
        return any(self._selects(child(name, rest)) for rest in below)

    def _ask_states(
        self,
        live: dict[Any, Any],
        numbers: list[int],
        matched: list[StoredParameter | str],
        stored: list[StoredParameter],
    ) -> dict[Any, Finish]:
        """Returns what gives each entry of the state, in the order in which they were saved."""
        asked: dict[str, tuple[Any, Finish]] = {}
        held = set(map(id, parameters_of(self._local or self._optimizer)))
        for number, each, parameter in zip(
            numbers, matched, parameters_of(self._optimizer), strict=True
        ):
            is_new = isinstance(each, str)
            name = child(self._state_name, each) if isinstance(each, str) else each.state
            if id(parameter) in held and (is_new or name not in asked):
                state = self._ask_parameter(name, parameter, live.get(number, {}), is_new)
                asked[name] = number, state
        for parent in {self._name, *(each.parent for each in matched if not isinstance(each, str))}:
            if self._stored.find(child(parent, "state")):
                self._ask_shared(child(parent, "state"), None)  # That optimizer had not stepped.
        # Some optimizers keep values beside their parameters'.
        known = {each.state for each in stored} | asked.keys()
        node = self._request.stored.node(self._state_name)
        order = list(map(str, node)) if isinstance(node, dict) else []
        for key in dict.fromkeys([*order, *self._stored.below(self._state_name)]):
            if "." not in key and (name := child(self._state_name, key)) not in known:
                renamed = _stored_optimizers.renamed_key(self._request.options, self._name, key)
                if renamed == key:
                    asked[name] = key, self._ask(name, None)
        names = dict.fromkeys([*(child(self._state_name, key) for key in order), *asked])
        return dict(asked[name] for name in names if name in asked)

    def _ask_parameter(self, name: str, parameter: Any, live: Any, is_new: bool) -> Finish:
        """Asks for one parameter's state. `live` is the state that the optimizer has for it now."""
        if self._is_anothers(name, parameter):
            return lambda: {} if self._selects(f"{name}.step") else live
        if self._stored.holds(name):
            return self._ask_value(name, None, parameter, live) or (lambda: live)
        if not is_new:
            return lambda: {} if self._selects(f"{name}.step") else live
        self._ask(name, None)  # The engine reports it as missing.
        return lambda: live

    def _is_anothers(self, name: str, parameter: Any) -> bool:
        """Returns whether the stored state belongs to another rank's own parameter of this name.

        State that one rank keeps for a parameter which all ranks share serves every rank.
        """
        if name not in self._request.stored.stateless or not self._stored.below(name):
            return False
        weight = self._stored_weight(parameter)
        is_shared = weight is not None and weight.digest is not None
        return not is_shared and not _arrays.is_distributed(parameter)

    def _stored_weight(self, parameter: Any) -> Entry | None:
        """Returns the parameter's entry. It has no digest if its copies differ between ranks."""
        place = self._request.parameters.place_of(parameter)
        return self._stored.find(place.path) if place else None

    def _ask_value(self, name: str, field: Any, parameter: Any, live: Any) -> Finish | None:
        """Asks for all that is stored at or below `name`, or returns None if it is excluded."""
        if self._stored.find(name) or not (below := self._stored.below(name)):
            if not self._selects(name):
                return None
            return self._ask(name, self._memory_for(name, field, parameter, live))
        if is_stored_composite(below):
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
        """Returns the tensor that the `field` of a parameter's state is loaded into.

        Returns None to ask for whatever is stored, whole and on the host.
        """
        entry = self._stored.find(name)
        if entry is None or (tensor := entry.tensor) is None or field == "step":
            return None
        tensors = _arrays.torch_side()
        dtype = tensors.dtype_of(tensor.dtype)
        fits = _arrays.is_torch(live) and live.shape == tensor.shape and live.dtype == dtype
        if fits and not _arrays.is_composite(live):
            return live
        if str(field) in self._plain_fields and _arrays.is_distributed(parameter):
            return tensors.empty_beside(parameter.to_local(), dtype, tensor.shape)
        if tensor.shape != parameter.shape and not _arrays.is_distributed(parameter):
            weight = self._stored_weight(parameter)
            if weight and weight.tensor and weight.tensor.shape == tensor.shape:
                # The module's load hook gives the parameter this shape, or its load fails.
                return tensors.empty_beside(parameter, dtype, tensor.shape)
        # If the stored shape must be the parameter's and is not, the engine reports that.
        if tensor.shape == parameter.shape or (self._is_torchs_own and field in _ELEMENTWISE):
            return tensors.empty_beside(parameter, dtype)
        return tensors.empty_beside(parameter, dtype, tensor.shape) if tensor.shape else None
