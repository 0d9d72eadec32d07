"""Lists the parameters that a checkpoint has for an optimizer, in torch's form or flattened."""

from typing import Any, NamedTuple

from shardkeep import _core
from shardkeep._loading._stored import Stored
from shardkeep._state._names import Name, child


class StoredParameter(NamedTuple):
    """One parameter of a stored optimizer."""

    key: Any  # Its key in the optimizer's state, which is a name or a number.
    group: int  # The number of its group, or -1 where those numbers mean nothing.
    given_name: str | None  # Its entry in `param_names`.
    parent: Name  # The name of the optimizer that it is stored in.
    settings: str  # The name below which its learning rate and other settings are stored.

    @property
    def state(self) -> str:
        """The name below which this parameter's state is stored."""
        return f"{child(self.parent, 'state')}.{self.key}"


def read_object(stored: Stored, name: str) -> Any:
    """Returns the object that is stored as `name`, or None if there is none."""
    entry = stored.common.find(name)
    return stored.read(entry) if entry and not entry.tensor else None


def group_names(stored: Stored, parent: Name) -> list[str]:
    """Returns the names of the optimizer's groups. A flattened optimizer has none."""
    names: list[str] = []
    while stored.common.find((name := child(parent, f"param_groups.{len(names)}")) + ".params"):
        names.append(name)
    return names


def renamed_key(options: _core.LoadOptions, parent: Name, key: Any) -> Any:
    """Returns a parameter's `key` in the optimizer `parent` as the load's `rename` changes it."""
    if not isinstance(key, str):
        return key
    prefix = child(parent, "state.")
    renamed = options.renamed(f"{prefix}{key}.")
    return renamed[len(prefix) : -1] if renamed.startswith(prefix) else key


def parameters_in(
    stored: Stored, options: _core.LoadOptions, parent: Name
) -> list[StoredParameter]:
    """Returns the parameters of the optimizer that is stored under the name `parent`."""
    groups = group_names(stored, parent)
    if not groups:  # The flattened form has `param_groups.<parameter's name>.<setting>`.
        prefix = child(parent, "param_groups")
        keys = dict.fromkeys(rest.rpartition(".")[0] for rest in stored.common.below(prefix))
        return [StoredParameter(key, -1, None, parent, child(prefix, key)) for key in keys]
    parameters = []
    for number, group in enumerate(groups):
        listed = read_object(stored, f"{group}.params")
        names = read_object(stored, f"{group}.param_names") or ()
        if len(names) != len(listed):
            names = [None] * len(listed)
        parameters += [
            StoredParameter(renamed_key(options, parent, key), number, name, parent, group)
            for key, name in zip(listed, names, strict=True)
        ]
    return parameters


def parameters_in_stages(
    stored: Stored, options: _core.LoadOptions, name: Name
) -> list[StoredParameter]:
    """Returns the parameters of all optimizers of a pipeline that `name` is, or is a stage of.

    The result is empty unless each parameter has a name that no other has.
    """
    whole, _, last = (name or "").rpartition(".")
    parents: list[Name] = []
    for each in (name, whole or None) if last.isdecimal() else (name,):
        if isinstance(node := stored.node(each), list | tuple):
            parents += (child(each, number) for number in range(len(node)))
        elif each != name:
            parents.append(each)
    found = [
        p._replace(group=-1) for parent in parents for p in parameters_in(stored, options, parent)
    ]
    names = {each.key for each in found if isinstance(each.key, str)}
    return found if len(names) == len(found) else []
