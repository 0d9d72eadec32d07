"""Gives the values of a torch module names that do not depend on wrappers such as DDP."""

import functools
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from shardkeep import _core
from shardkeep._base._errors import InvalidArgumentError
from shardkeep._base._notes import quoted_list
from shardkeep._state import _arrays, _nesting, _self_copies
from shardkeep._state._copies import Place

# The code in these packages does not translate the keys of older checkpoints.
_NO_TRANSLATION = ("torch.nn.modules.module", "torch.distributed.", "torch._dynamo.")
# The state_dict() hooks in these modules reshard parameters or rename keys, and use no value.
_HARMLESS_HOOKS = (
    "torch.distributed.fsdp._fully_shard._fsdp_param_group",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
)
_WRAPPER = re.compile("|".join(map(re.escape, _core.torch_wrappers)))


def is_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def is_optimizer(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.optim.Optimizer)


def is_plain_tensor(value: object) -> bool:
    """Returns whether `value` is a whole torch tensor, and no DTensor or other subclass."""
    torch = sys.modules.get("torch")
    return torch is not None and type(value) in (torch.Tensor, torch.nn.Parameter)


def _has_stock_state_dict(submodules: Iterable[Any]) -> bool:
    """Returns whether no code but torch's own would see the tensors in a call of state_dict()."""
    methods, kinds = ("state_dict", "_save_to_state_dict"), set()
    for each in submodules:
        kinds.add(type(each))
        own = vars(each)
        if "state_dict" in own or "_save_to_state_dict" in own:
            return False
        if each._state_dict_hooks or each._state_dict_pre_hooks:
            hooks = (*each._state_dict_hooks.values(), *each._state_dict_pre_hooks.values())
            if any(getattr(hook, "__module__", None) not in _HARMLESS_HOOKS for hook in hooks):
                return False
    # A function that was patched into torch has its own globals, whatever name it has taken.
    stock = vars(sys.modules["torch.nn.modules.module"])
    found = (getattr(kind, method) for kind in kinds for method in methods)
    return all(getattr(function, "__globals__", None) is stock for function in found)


class ModuleState:
    """A module's state_dict(), which `entries` has under names without the wrappers' prefixes."""

    def __init__(self, module: Any, *, only_read: bool = False) -> None:
        """With `only_read`, `entries` may have the parameters and buffers themselves.

        To detach a DTensor takes several times as long as all else that a save does for it.
        """
        self.module = module
        self._keeps_wrappers = False
        self._submodules: dict[str, Any] = dict(module.named_modules()) if only_read else {}
        # Whether `entries` has all parameters and buffers themselves.
        self._keeps_vars = only_read and _has_stock_state_dict(self._submodules.values())
        if self._keeps_vars:
            self._own = module.state_dict(keep_vars=True)
        else:
            self._own = module.state_dict()
            self._submodules = dict(module.named_modules())
        parallel = sys.modules["torch"].nn.parallel
        kinds = parallel.DistributedDataParallel, parallel.DataParallel
        # The data-parallel wrappers, each by the name of the module that it wraps.
        self._parallel = {
            f"{name}.module".lstrip("."): each
            for name, each in self._submodules.items()
            if isinstance(each, kinds)
        }
        is_bare = self._keeps_vars and type(self._own) is OrderedDict and not self._parallel
        if is_bare and not _WRAPPER.search(" ".join([*self._submodules, *self._own])):
            self.entries: dict[Any, Any] = self._own
        else:
            # A wrapper comes before the module that it wraps, whose version counts.
            versions = {self.plain_name(k): v for k, v in _nesting.versions_of(self._own).items()}
            entries = {name: self._own[key] for name, key in self._keys.items()}
            self.entries = _nesting.with_versions(entries, versions)
        if self._keeps_vars:
            self._detach_subclasses()

    def _detach_subclasses(self) -> None:
        """Detaches the tensors of subclasses, whose detach() may return another class."""
        for key in _arrays.torch_side().unusual_keys(self.entries.items()):
            if key.rpartition(".")[2] != "_extra_state":
                self.entries[key] = self.entries[key].detach()
                self._keeps_vars = False

    @functools.cached_property
    def _keys(self) -> dict[str, str]:
        """The key in the module's own state_dict() of each name in `entries`."""
        return {self.plain_name(key): key for key in self._own}

    def plain_name(self, name: str) -> str:
        """Returns `name` without the parts that DDP, FSDP, torch.compile and their like add."""
        for wrapped in reversed(self._parallel):
            if f"{name}.".startswith(f"{wrapped}."):
                name = (wrapped.removesuffix("module") + name[len(wrapped) + 1 :]).rstrip(".")
        if not _WRAPPER.search(name):
            return name
        return ".".join(part for part in name.split(".") if part not in _core.torch_wrappers)

    def keep_wrappers_if(self, is_stored: Callable[[str], object]) -> None:
        """Uses the wrappers' prefixes after all if the checkpoint has them, as torch.save's may."""
        name, key = next(((n, k) for n, k in self._keys.items() if n != k), ("", ""))
        if key and is_stored(key) and not is_stored(name):
            self._keys = {key: key for key in self._own}
            self.entries = dict(self._own)
            self._keeps_wrappers = True

    def buffer_names(self) -> list[str]:
        if self._keeps_vars:
            held = (each._buffers.values() for each in self._submodules.values() if each._buffers)
            ids = {id(buffer) for buffers in held for buffer in buffers}
            return [name for name, value in self.entries.items() if id(value) in ids] if ids else []
        buffers = self.module.named_buffers(remove_duplicate=False)
        return [self.plain_name(name) for name, _ in buffers]

    def parameter_names(self) -> dict[int, str]:
        """Returns the first name of each parameter, by its id()."""
        plain, base = self.plain_name, sys.modules["torch"].nn.Module
        if getattr(self.module.named_parameters, "__func__", None) is not base.named_parameters:
            return {id(each): plain(key) for key, each in self.module.named_parameters()}
        # This is what named_parameters() gives, without another walk over the submodules.
        names: dict[int, str] = {}
        for prefix, module in self._submodules.items():
            for key, each in module._parameters.items():
                if each is not None and id(each) not in names:
                    names[id(each)] = plain(f"{prefix}.{key}" if prefix else key)
        return names

    def replicated_buffers(self) -> tuple[list[str], dict[str, Place]]:
        """Returns the buffers that DistributedDataParallel broadcasts, in two parts.

        The first are those that it replaces on all ranks with the first rank's. The others have
        this rank's place in the smaller group in which it does so.
        """
        torch = sys.modules["torch"]
        everywhere: list[str] = []
        others: dict[str, Place] = {}
        for wrapped, wrapper in self._parallel.items():
            if not isinstance(wrapper, torch.nn.parallel.DistributedDataParallel):
                continue
            group, broadcast = wrapper.process_group, set()
            if wrapper.broadcast_buffers and not hasattr(wrapper, "buffer_hook"):
                named = wrapper.module.named_buffers()
                broadcast = {
                    id(each) for key, each in named if key not in wrapper.parameters_to_ignore
                }
            place = Place(torch.distributed.get_global_rank(group, 0), group.rank())
            spans_job = group.size() == torch.distributed.get_world_size()
            for key, buffer in wrapper.module.named_buffers(wrapped, remove_duplicate=False):
                if id(buffer) in broadcast and spans_job:
                    everywhere.append(self.plain_name(key))
                elif id(buffer) in broadcast and is_plain_tensor(buffer):
                    others[self.plain_name(key)] = place
        return everywhere, others

    def tied_names(self) -> dict[str, list[str]]:
        """Returns all names of each tensor that has several, under each of those names."""
        names: dict[tuple[int, Any], list[str]] = {}
        for name, value in self.entries.items():
            if is_plain_tensor(value) and (address := value.data_ptr()):
                names.setdefault((address, value.device), []).append(name)
        return {name: group for group in names.values() if len(group) > 1 for name in group}

    def translators(self, strict: bool) -> dict[str, str | None]:
        """Returns the submodules whose own load hooks may accept other keys or shapes.

        The value is the one key that the submodule can do without, where that is known.
        """
        base = sys.modules["torch"].nn.Module
        found: dict[str, str | None] = {}
        for name, each in self._submodules.items():
            method, hooks = type(each)._load_from_state_dict, each._load_state_dict_pre_hooks
            if method is base._load_from_state_dict and not hooks:
                continue
            code = [getattr(hook, "hook", hook) for hook in hooks.values()]
            packages = {str(getattr(f, "__module__", None)) for f in (method, *code)}
            packages = {package for package in packages if not package.startswith(_NO_TRANSLATION)}
            if packages == {"torch.nn.modules.batchnorm"}:
                found.setdefault(self._entry_name(name), "num_batches_tracked")
            elif packages:
                found[self._entry_name(name)] = None
        if strict and type(self.module).load_state_dict is not base.load_state_dict:
            found[""] = None
        return found

    def refuse_meta(self) -> None:
        """Raises if the module is on the meta device, and names what a load would leave unset."""
        if not any(getattr(value, "is_meta", False) for value in self.entries.values()):
            return
        unsaved = [
            self.plain_name(f"{name}.{key}".lstrip("."))
            for name, each in self._submodules.items()
            for key, value in (each._buffers | vars(each)).items()
            if key in each._non_persistent_buffers_set or key not in each._buffers
            if isinstance(value, sys.modules["torch"].Tensor) and value.is_meta
        ]
        advice = "Give it memory with to_empty(device=...) before the load."
        if unsaved:
            advice += (
                " No checkpoint fills the following tensors, which are not in its state_dict(), so "
                f"compute them again after to_empty(): {quoted_list(unsaved)}. Or build the "
                "module on a real device."
            )
        raise InvalidArgumentError(
            f"the {type(self.module).__name__} is on the meta device, and has no memory. {advice}"
        ) from None

    def load(
        self, loaded: dict[str, Any], versions: dict[str, int], translated: list[str]
    ) -> tuple[list[str], list[str]]:
        """Gives `loaded` to load_state_dict, which runs the hooks and sets the extra state.

        Below the submodules in `translated`, the keys are those of the checkpoint. It returns the
        missing and the unexpected ones among them.
        """
        own = self._own
        for name, key in self._keys.items():
            if name not in loaded:
                own.pop(key, None)
        for name, value in loaded.items():
            own[self._keys.get(name) or self._wrapped_key(name)] = value
        for key in _nesting.versions_of(own) if versions else ():
            if (version := versions.get(key, versions.get(self.plain_name(key)))) is not None:
                own._metadata[key]["version"] = version
        if not translated:
            _self_copies.drop_from(own, self.module)
        base = sys.modules["torch"].nn.Module
        is_overridden = type(self.module).load_state_dict is not base.load_state_dict
        try:
            result = self.module.load_state_dict(
                own, **({} if is_overridden else {"strict": False})
            )
        except RuntimeError as error:
            if not translated:
                raise
            raise InvalidArgumentError(
                f"the hooks of the {type(self.module).__name__} could not make the checkpoint fit. "
                f"Build the module as it was saved. {error}"
            ) from error
        missing = list(
            map(self._entry_name, getattr(result, "missing_keys", ()) if translated else ())
        )
        unexpected = list(map(self._entry_name, getattr(result, "unexpected_keys", ())))
        starts = tuple(f"{prefix}." if prefix else "" for prefix in translated)
        if not is_overridden and (unknown := [k for k in unexpected if not k.startswith(starts)]):
            raise InvalidArgumentError(
                f"the state_dict() of a {type(self.module).__name__} has {unknown[0]!r}, but its "
                "load_state_dict() does not take that. Give it a hook that does."
            )
        # A state_dict() may leave out what is frozen, and that is not missing.
        missing = [key for key in missing if key in self._keys and key.startswith(starts)]
        return missing, [key for key in unexpected if key.startswith(starts)]

    def _entry_name(self, key: str) -> str:
        """Returns the name that `entries` has for a key of the module's own state_dict()."""
        return key if self._keeps_wrappers else self.plain_name(key)

    def _wrapped_key(self, name: str) -> str:
        """Returns the key by which load_state_dict knows a name that the module does not have."""
        if self._keeps_wrappers:
            return name
        parts = name.split(".")
        for count in range(len(parts) - 1, -1, -1):
            if (path := self._paths.get(".".join(parts[:count]))) is not None:
                # These wrappers put their own prefixes back.
                shown = [part for part in path.split(".") if not part.endswith("_wrapped_module")]
                return ".".join(filter(None, shown + parts[count:]))
        return name

    @functools.cached_property
    def _paths(self) -> dict[str, str]:
        """The path to each submodule through its wrappers, by its plain name."""
        return {self.plain_name(path): path for path in self._submodules}


class Modules:
    """A cache, so that each module's state_dict() is called once in a save or a load."""

    def __init__(self, *, only_read: bool = False) -> None:
        self._only_read = only_read
        self._states: dict[int, ModuleState] = {}

    def state_of(self, module: Any) -> ModuleState:
        if id(module) not in self._states:
            self._states[id(module)] = ModuleState(module, only_read=self._only_read)
        return self._states[id(module)]
