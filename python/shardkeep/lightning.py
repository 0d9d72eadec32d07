"""Provides Shardkeep as Lightning's checkpoint plug-in.

Trainer(plugins=[shardkeep.lightning.CheckpointIO()])

Importing this module also lets `load_from_checkpoint`, `LightningCLI` and a Trainer without the
plug-in read such checkpoints.
"""

import sys
from typing import TYPE_CHECKING, Any, Literal

from shardkeep._adapters._lightning import (
    _files,
    _hooks,  # noqa: F401 - It registers hooks.
    _packing,
    _patching,
    _reading,
    _resuming,  # noqa: F401 - It registers hooks.
    _waiting,
)
from shardkeep._base._arguments import PathLike
from shardkeep._base._errors import InvalidArgumentError
from shardkeep._markers import ALONE

# Lightning comes under two names. The hooks make the plug-in a subclass under the other one too.
if not TYPE_CHECKING and "lightning_fabric" in sys.modules and "lightning" not in sys.modules:
    from lightning_fabric.plugins import CheckpointIO as _Base
    from lightning_fabric.plugins import TorchCheckpointIO as _LightningsOwn
else:
    try:
        from lightning.fabric.plugins import CheckpointIO as _Base
        from lightning.fabric.plugins import TorchCheckpointIO as _LightningsOwn
    except ModuleNotFoundError:
        if not TYPE_CHECKING:
            import importlib.util

            from lightning_fabric.plugins import CheckpointIO as _Base
            from lightning_fabric.plugins import TorchCheckpointIO as _LightningsOwn

            if importlib.util.find_spec("pytorch_lightning"):
                importlib.import_module("pytorch_lightning")

__all__ = ["CheckpointIO"]


class CheckpointIO(_Base):
    """Writes each `.ckpt` as a native checkpoint, which is a directory, and reads any format.

    Under the FSDP and model-parallel strategies each rank writes its share. Under the others rank 0
    writes all. A checkpoint appears under its name only when it is whole.

    Args:
        asynchronous: Return once the state is copied. A link is then moved, and an older checkpoint
            is removed, only after the new one is on disk.
        resized_loaders: What becomes of the position of a stateful data loader when another number
            of ranks resumes within an epoch. "refuse" raises, "restart" starts the loader anew, and
            "first" gives rank 0's position to all, for a loader that handles the change itself.
    """

    def __init__(
        self,
        *,
        asynchronous: bool = False,
        resized_loaders: Literal["refuse", "restart", "first"] = "refuse",
    ) -> None:
        super().__init__()
        if resized_loaders not in ("refuse", "restart", "first"):
            raise InvalidArgumentError(
                f"resized_loaders is {resized_loaders!r}. Give 'refuse', 'restart' or 'first'."
            )
        self.asynchronous = asynchronous
        self.resized_loaders = resized_loaders
        _patching.install(CheckpointIO)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Installs the hooks in a process that Lightning has spawned with a copy of the plug-in."""
        vars(self).update(state)
        _patching.install(CheckpointIO)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None
    ) -> None:
        """Saves the whole `checkpoint` from this process alone."""
        _files.refuse_options(storage_options)
        _files.write(lambda: _packing.pack(checkpoint), path, ALONE, self.asynchronous)

    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Returns the whole checkpoint. Its tensors are on the host, unless `map_location` is set.

        Code from the checkpoint runs only as far as torch.load allows under `weights_only`.
        """

        def by_lightning() -> dict[str, Any]:
            location: Any = map_location or "cpu"
            return _LightningsOwn().load_checkpoint(path, location, weights_only)  # type: ignore[arg-type]

        return _reading.read_any(path, map_location, weights_only, by_lightning)

    def remove_checkpoint(self, path: PathLike) -> None:
        """Removes the checkpoint at `path`, once the save in flight is on disk."""
        _files.remove(path)

    def wait(self) -> None:
        """Returns once the last save is on disk, with its name and its links.

        Any rank may call it, with the others or alone. On rank 0 it also waits for removals.
        """
        _waiting.wait()

    def teardown(self) -> None:
        _files.wait()  # After an exception, rank 0 may never answer.


_patching.install(CheckpointIO)
