"""The torch modules of a state, under names that do not depend on their wrappers."""

import functools
import sys
from typing import Any

from shardkeep import _nesting
from shardkeep._nesting import Name

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def is_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def is_optimizer(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.optim.Optimizer)


def _plain_name(name: str) -> str:
    if not any(wrapper in name for wrapper in _WRAPPERS):
        return name
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


class ModuleState:
    def __init__(self, module: Any) -> None:
        parallel = sys.modules["torch"].nn.parallel
        # DistributedDataParallel itself replaces every rank's buffers with the first rank's.
        self.follows_first_rank = False
        while True:
            if isinstance(module, parallel.DistributedDataParallel | parallel.DataParallel):
                self.follows_first_rank |= getattr(module, "broadcast_buffers", False)
                module = module.module
            elif "_orig_mod" in module._modules and type(module).__name__ == "OptimizedModule":
                module = module._orig_mod
            else:
                break
        self.module = module
        self._own = module.state_dict()
        self.entries = {_plain_name(key): value for key, value in self._own.items()}

    def buffer_names(self) -> set[str]:
        return {_plain_name(name) for name, _ in self.module.named_buffers(remove_duplicate=False)}

    def load(self) -> None:
        """Runs the module's hooks, and sets its extra state. The tensors are filled already."""
        for key in self._own:
            self._own[key] = self.entries[_plain_name(key)]
        self.module.load_state_dict(self._own)


class Modules:
    def __init__(self, state: object) -> None:
        self._root = state
        self._states: dict[int, ModuleState] = {}

    def state_of(self, module: Any) -> ModuleState:
        if id(module) not in self._states:
            self._states[id(module)] = ModuleState(module)
        return self._states[id(module)]

    def names_of(self, parameters: list[Any]) -> list[str] | None:
        """None unless the state's modules hold them all."""
        found = [self._places.get(id(parameter)) for parameter in parameters]
        places = [place for place in found if place is not None]
        if len(places) < len(parameters):
            return None
        names = [name for _, name in places]
        return names if len(set(names)) == len(names) else [_nesting.child(*at) for at in places]

    @functools.cached_property
    def _places(self) -> dict[int, tuple[Name, str]]:
        places: dict[int, tuple[Name, str]] = {}

        def search(name: Name, value: Any) -> None:
            if is_module(value):
                # After state_dict(), which makes FSDP2 show the shards that an optimizer has.
                for key, parameter in self.state_of(value).module.named_parameters():
                    places.setdefault(id(parameter), (name, _plain_name(key)))
            elif _nesting.is_container(value) and _nesting.is_live(value):
                for key, item in _nesting.entries(value):
                    search(_nesting.child(name, key), item)

        search(None, self._root)
        return places
