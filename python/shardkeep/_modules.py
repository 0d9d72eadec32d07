"""The torch modules of a state, under names that do not depend on their wrappers."""

import sys
from collections.abc import Callable
from typing import Any

from shardkeep import _core, _nesting
from shardkeep._errors import InvalidArgumentError


def is_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def is_optimizer(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.optim.Optimizer)


class ModuleState:
    def __init__(self, module: Any) -> None:
        self.module = module
        self._own = module.state_dict()
        parallel = sys.modules["torch"].nn.parallel
        kinds = parallel.DistributedDataParallel, parallel.DataParallel
        # By the name of the module that each wraps.
        self._parallel = {
            f"{name}.module".lstrip("."): each
            for name, each in module.named_modules()
            if isinstance(each, kinds)
        }
        self._keys = {self.plain_name(key): key for key in self._own}
        # A wrapper comes before the module that it wraps, whose version counts.
        versions = {self.plain_name(k): v for k, v in _nesting.versions_of(self._own).items()}
        entries = {name: self._own[key] for name, key in self._keys.items()}
        self.entries = _nesting.with_versions(entries, versions)

    def plain_name(self, name: str) -> str:
        for wrapped in reversed(self._parallel):
            if f"{name}.".startswith(f"{wrapped}."):
                name = (wrapped.removesuffix("module") + name[len(wrapped) + 1 :]).rstrip(".")
        if not any(wrapper in name for wrapper in _core.torch_wrappers):
            return name
        return ".".join(part for part in name.split(".") if part not in _core.torch_wrappers)

    def keep_wrappers_if(self, is_stored: Callable[[str], object]) -> None:
        """torch.save keeps their prefixes."""
        name, key = next(((n, k) for n, k in self._keys.items() if n != k), ("", ""))
        if key and is_stored(key) and not is_stored(name):
            self._keys = {key: key for key in self._own}
            self.entries = dict(self._own)

    def buffer_names(self) -> list[str]:
        buffers = self.module.named_buffers(remove_duplicate=False)
        return [self.plain_name(name) for name, _ in buffers]

    def broadcast_names(self) -> list[str]:
        """DistributedDataParallel itself replaces every rank's buffers with the first rank's."""
        return [
            self.plain_name(name)
            for wrapped, wrapper in self._parallel.items()
            if getattr(wrapper, "broadcast_buffers", False)
            for name, _ in wrapper.module.named_buffers(wrapped, remove_duplicate=False)
        ]

    def load(self, versions: dict[str, int]) -> None:
        """Runs the module's hooks, and sets its extra state. The tensors are filled already."""
        for name, key in self._keys.items():
            self._own[key] = self.entries[name]
        for key in _nesting.versions_of(self._own):
            if (version := versions.get(key, versions.get(self.plain_name(key)))) is not None:
                self._own._metadata[key]["version"] = version
        if type(self.module).load_state_dict is not sys.modules["torch"].nn.Module.load_state_dict:
            self.module.load_state_dict(self._own)
        # A state_dict() may leave out what is frozen.
        elif unknown := self.module.load_state_dict(self._own, strict=False).unexpected_keys:
            raise InvalidArgumentError(
                f"the state_dict() of a {type(self.module).__name__} has {unknown[0]!r}, but its "
                "load_state_dict() does not take that. Give it a hook that does."
            )


class Modules:
    def __init__(self) -> None:
        self._states: dict[int, ModuleState] = {}

    def state_of(self, module: Any) -> ModuleState:
        if id(module) not in self._states:
            self._states[id(module)] = ModuleState(module)
        return self._states[id(module)]
