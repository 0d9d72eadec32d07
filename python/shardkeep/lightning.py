"""Shardkeep as Lightning's checkpoint plug-in.

Trainer(plugins=[shardkeep.lightning.CheckpointIO()])
"""

import os
import sys
from typing import TYPE_CHECKING, Any

from shardkeep import _arguments, _core, _values, _writer
from shardkeep._arguments import PathLike
from shardkeep._errors import InvalidArgumentError
from shardkeep._load import load
from shardkeep._markers import ALONE
from shardkeep._save import async_save, save
from shardkeep._writer import SaveHandle

# Lightning comes under two names, and a Trainer accepts only its own base class.
if not TYPE_CHECKING and "lightning_fabric" in sys.modules and "lightning" not in sys.modules:
    from lightning_fabric.plugins import CheckpointIO as _Base
else:
    try:
        from lightning.fabric.plugins import CheckpointIO as _Base
    except ModuleNotFoundError:
        if not TYPE_CHECKING:
            from lightning_fabric.plugins import CheckpointIO as _Base

__all__ = ["CheckpointIO"]

# They hold whatever a constructor was given, and a Trainer that resumes does not read them.
_SETTINGS = (
    "hyper_parameters",
    "hparams_type",
    "datamodule_hyper_parameters",
    "datamodule_hparams_type",
)


class CheckpointIO(_Base):
    """Writes each `.ckpt` as a native checkpoint, which is a directory, and reads any format.

    Lightning calls it on one rank, with the whole state.

    Args:
        asynchronous: Return once the state is copied. An older checkpoint is then removed only
            after the new one is on disk.
    """

    def __init__(self, *, asynchronous: bool = False) -> None:
        super().__init__()
        self._asynchronous = asynchronous
        self._in_flight: SaveHandle | None = None
        self._to_remove: list[bytes] = []

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise InvalidArgumentError("Shardkeep's CheckpointIO takes no storage_options.")
        self.wait()
        checkpoint = {
            key: _values.as_data(value) if key in _SETTINGS else value
            for key, value in checkpoint.items()
        }
        if _core.is_link_to_step(_arguments.absolute(path)):
            os.remove(path)  # An earlier job's `last.ckpt` gives way, and its step stays.
        if self._asynchronous:
            # Lightning may link to the checkpoint at once.
            os.makedirs(os.path.dirname(_arguments.absolute(path)), exist_ok=True)
            self._in_flight = async_save(checkpoint, path, overwrite=True, process_group=ALONE)
        else:
            save(checkpoint, path, overwrite=True, process_group=ALONE)

    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Tensors come on the host. No code from the file is run, whatever `weights_only` says."""
        self.wait()
        checkpoint: dict[str, Any] = load(path, framework="torch")
        return checkpoint

    def remove_checkpoint(self, path: PathLike) -> None:
        self._to_remove.append(_arguments.absolute(path))
        if self._in_flight is None:
            self.wait()

    def wait(self) -> None:
        """Returns once the last save is on disk, and what it replaces is removed."""
        handle, self._in_flight = self._in_flight, None
        paths, self._to_remove = self._to_remove, []
        if handle is not None:
            handle.wait()
        for path in paths:
            _writer.await_saves_to(path)
            if os.path.islink(path) or os.path.isfile(path):
                os.remove(path)
            elif os.path.isdir(path):
                _core.remove_checkpoint(path)

    def teardown(self) -> None:
        self.wait()
