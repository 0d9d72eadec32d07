"""Asks for a module's values in a load, and hands them to its load_state_dict()."""

from collections.abc import Iterable, Sequence
from typing import Any

from shardkeep._base._errors import InvalidArgumentError
from shardkeep._loading._filling import Finish
from shardkeep._loading._request import Request
from shardkeep._loading._stored_shapes import with_stored_shapes
from shardkeep._state import _nesting
from shardkeep._state._modules import is_plain_tensor
from shardkeep._state._names import Name, child
from shardkeep._state._nesting import Scope

_EXTRA_STATE = "_extra_state"
_MODEL_FILES = "files/"  # A model's directory has these objects beside its weights.


class ModuleRequest:
    """The part of a load that concerns one module.

    Its tensors are filled in place, except below a submodule whose load hooks have to translate the
    stored keys or shapes.
    """

    def __init__(
        self, request: Request, name: Name, module: Any, scope: Scope, stage_of: Sequence[Any]
    ) -> None:
        """Reads the state_dict() of `module`. `stage_of` is its list of pipeline stages, or
        empty.
        """
        self._request, self._name, self._scope = request, name, scope
        self._names = request.names(scope)
        self._stage_of = stage_of
        self._state = request.modules.state_of(module)
        self._state.keep_wrappers_if(lambda key: self._names.find(child(name, key)))
        # For each key that another stage has saved, that stage's name.
        self._parents: dict[str, Name] = {}
        self._stages: list[Name] = []  # The names of all stages, if others had to be searched.
        self._translated: list[str] = []  # The submodules whose hooks get other keys or shapes.

    def ask(self) -> Finish:
        """Asks for the module's values, and returns what gives them to the module after the
        load.
        """
        request, state = self._request, self._state
        find, selects = self._names.find, request.options.selects
        wanted = dict(state.entries)
        absent = [key for key in wanted if not find(child(self._name, key))]
        own = {key for key in absent if self._is_per_rank(key)}
        absent = [k for k in absent if k not in own and not self._is_stored(self._name, k)]
        self._find_in_other_stages(absent)
        versions = self._other_versions()
        self._translate(wanted, [k for k in absent if k not in self._parents], versions)
        asked = {}
        try:
            for key, value in wanted.items():
                name = child(self._parents.get(key, self._name), key)
                if key.endswith(_EXTRA_STATE) and selects(name):
                    value = with_stored_shapes(request, name, value, self._scope)
                scope = self._scope._replace(per_rank=True) if key in own else self._scope
                asked[key] = request.ask(name, value, scope)
        except InvalidArgumentError:
            state.refuse_meta()
            raise
        if self._name is None or not wanted or self._parents:
            request.expect_all_below(self._name)
        for parent in [self._name, *([] if self._stage_of else self._stages)]:
            request.ask_if_empty(parent, self._scope)
        if self._name is None:
            request.add_mismatches([], self._stray_values(wanted))

        def finish() -> Any:
            loaded = {key: value() for key, value in asked.items()}
            missing, unexpected = state.load(loaded, versions, self._translated)
            request.add_mismatches(
                [name for key in missing if selects(name := child(self._name, key))],
                [child(self._name, key) for key in unexpected],
            )
            return state.module

        return finish

    def _stray_values(self, wanted: dict[str, Any]) -> list[str]:
        """Returns the stored names that a root module does not take and the engine does not check.

        The engine checks the other keys, since it knows what the other ranks take.
        """
        request = self._request
        stored = request.stored
        watched = {
            name.partition(".")[0] for name, at in stored.common.entries.items() if at.tensor
        }
        return [
            name
            for name, entry in stored.any_rank.entries.items()
            if name.partition(".")[0] not in watched
            and not _is_within(name, wanted)
            and not name.startswith(_MODEL_FILES)
            and name not in self._stages
            # Another pipeline stage may take these.
            and not (request.size > 1 and (entry.tensor or _EXTRA_STATE in name))
            and request.options.selects(name)
        ]

    def _is_stored(self, parent: Name, key: str) -> bool:
        return self._names.holds(child(parent, key))

    def _is_per_rank(self, key: str) -> bool:
        """Returns whether `key` is a buffer of which each rank has stored its own copy."""
        is_stored_so = child(self._name, key) in self._request.stored.by_rank
        return is_stored_so and is_plain_tensor(self._state.entries[key])

    def _find_in_other_stages(self, absent: list[str]) -> None:
        """Looks for the `absent` keys in the other stages, since a pipeline may be split anew."""
        if not absent:
            return
        request, whole = self._request, self._name
        if self._stage_of:
            whole = str(self._name).rpartition(".")[0] or None
        node = request.stored.node(whole)
        if isinstance(node, list | tuple):
            parents: list[Name] = [child(whole, number) for number in range(len(node))]
        elif self._stage_of:
            parents = [whole]
        else:
            return
        self._stages = parents
        stages = [request.modules.state_of(each).entries for each in self._stage_of]
        for key in absent:
            found = [parent for parent in parents if self._is_stored(parent, key)]
            # Where stages number their layers anew, a key does not say which layer it is.
            if len(found) == 1 and sum(key in stage for stage in stages) <= 1:
                self._parents[key] = found[0]

    def _other_versions(self) -> dict[str, int]:
        """Returns the stored version of each loaded submodule whose class has another version
        now.
        """
        own, selects = _nesting.versions_of(self._state.entries), self._request.options.selects

        def is_loaded(prefix: Name) -> bool:
            return any(selects(child(prefix, rest)) for rest in self._names.below(prefix))

        return {
            key: version
            for parent in dict.fromkeys([*self._parents.values(), self._name])
            for key, version in _nesting.versions_of(self._request.stored.node(parent)).items()
            if version != own.get(key) and is_loaded(child(parent, key) if key else parent)
        }

    def _translate(
        self, wanted: dict[str, Any], absent: list[str], versions: dict[str, int]
    ) -> None:
        """Changes `wanted` to the stored keys and shapes, where a hook may make them fit."""
        translators = self._state.translators(self._request.options.strict)
        if not translators:
            return
        selects = self._request.options.selects
        absent = [key for key in absent if selects(child(self._name, key))]
        tied = self._state.tied_names()
        absent = [
            k for k in absent if not any(self._is_stored(self._name, n) for n in tied.get(k, ()))
        ]
        extra = [
            key
            for key in self._names.below(self._name)
            if not _is_within(key, wanted) and _EXTRA_STATE not in key
            if selects(child(self._name, key))
        ]
        reshaped = [key for key, value in wanted.items() if self._has_other_shape(key, value)]
        if not (absent or extra or reshaped or versions):
            return
        stored_versions = _nesting.versions_of(self._request.stored.node(self._name))
        for prefix, may_lack in translators.items():
            lacking, gained, other = (_below(prefix, keys) for keys in (absent, extra, reshaped))
            if may_lack is not None:
                is_old = stored_versions.get(prefix, 1) < 2
                lacking = [k for k in lacking if is_old and k.rpartition(".")[2] == may_lack]
                gained, other = [], []
            elif not lacking and (self._request.size > 1 or self._stage_of):
                # The layers that this module does not have may be another stage's.
                gained = [key for key in gained if key.rpartition(".")[0] == prefix]
            if not (lacking or gained or other or (prefix in versions and may_lack is None)):
                continue
            self._translated.append(prefix)
            if (lacking or gained or other) and prefix not in stored_versions:
                versions[prefix] = 1  # load_state_dict takes such a module for the oldest.
            # A hook may move a value to another key, so the values must not lie in the module.
            for key in _below(prefix, wanted):
                if key not in tied and is_plain_tensor(wanted[key]):
                    wanted[key] = wanted[key].detach().clone()
            for key in lacking:
                wanted.pop(key, None)
            wanted.update(dict.fromkeys(gained + other))
        if self._translated:
            self._state.refuse_meta()

    def _has_other_shape(self, key: str, value: Any) -> bool:
        """Returns whether the tensor `value` is to be loaded, and is stored with another shape."""
        entry = self._names.find(name := child(self._name, key))
        return (
            entry is not None
            and entry.tensor is not None
            and is_plain_tensor(value)
            and entry.tensor.shape != value.shape
            and _EXTRA_STATE not in key
            and self._request.options.selects(name)
        )


def _below(prefix: str, keys: Iterable[str]) -> list[str]:
    """Returns the `keys` that belong to the submodule `prefix`."""
    start = f"{prefix}." if prefix else ""
    return [key for key in keys if key.startswith(start)]


def _is_within(name: str, keys: dict[str, Any]) -> bool:
    """Returns whether `name` is one of `keys` or lies below one, as a subclass's tensors do."""
    while name and name not in keys:
        name = name.rpartition(".")[0]
    return bool(name)
