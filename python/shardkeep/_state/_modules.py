"""Gives the values of a torch module names that do not depend on wrappers such as DDP."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from shardkeep import _core
from shardkeep._base._errors import InvalidArgumentError
from shardkeep._base._notes import quoted_list
from shardkeep._state import _nesting, _self_copies
from shardkeep._state._copies import Place

# The code in these packages does not translate the keys of older checkpoints.
_NO_TRANSLATION = ("torch.nn.modules.module", "torch.distributed.", "torch._dynamo.")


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


class ModuleState:
    """A module's state_dict(), which `entries` has under names without the wrappers' prefixes."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self._own = module.state_dict()
        self._keeps_wrappers = False
        parallel = sys.modules["torch"].nn.parallel
        kinds = parallel.DistributedDataParallel, parallel.DataParallel
        self._submodules: dict[str, Any] = dict(module.named_modules())
        # The data-parallel wrappers, each by the name of the module that it wraps.
        self._parallel = {
            f"{name}.module".lstrip("."): each
            for name, each in self._submodules.items()
            if isinstance(each, kinds)
        }
        self._keys = {self.plain_name(key): key for key in self._own}
        # A wrapper comes before the module that it wraps, whose version counts.
        versions = {self.plain_name(k): v for k, v in _nesting.versions_of(self._own).items()}
        entries = {name: self._own[key] for name, key in self._keys.items()}
        self.entries = _nesting.with_versions(entries, versions)

    def plain_name(self, name: str) -> str:
        """Returns `name` without the parts that DDP, FSDP, torch.compile and their like add."""
        for wrapped in reversed(self._parallel):
            if f"{name}.".startswith(f"{wrapped}."):
                name = (wrapped.removesuffix("module") + name[len(wrapped) + 1 :]).rstrip(".")
        if not any(wrapper in name for wrapper in _core.torch_wrappers):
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
        buffers = self.module.named_buffers(remove_duplicate=False)
        return [self.plain_name(name) for name, _ in buffers]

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
                del own[key]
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

    def __init__(self) -> None:
        self._states: dict[int, ModuleState] = {}

    def state_of(self, module: Any) -> ModuleState:
        if id(module) not in self._states:
            self._states[id(module)] = ModuleState(module)
        return self._states[id(module)]
