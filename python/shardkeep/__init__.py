"""Checkpoints that are checked, atomic, and load in any layout."""

import importlib
from types import ModuleType

from shardkeep import _core
from shardkeep._base._errors import (
    AlreadyExistsError,
    CancelledError,
    CorruptError,
    DeviceError,
    Error,
    InvalidArgumentError,
    IoError,
    NoSpaceError,
    NotFoundError,
    PermissionDeniedError,
    RankTimeoutError,
    ReplacedError,
    UnsupportedError,
)
from shardkeep._base._remedies import OptionChange, Remedy
from shardkeep._checkpoint import Checkpoint, LazyTensor, open
from shardkeep._export import export
from shardkeep._generators import Rng
from shardkeep._load import LoadReport, load
from shardkeep._markers import ALONE, Opaque, PerRank, Sharded
from shardkeep._report import SaveReport
from shardkeep._run import Run
from shardkeep._save import async_save, prepare, save
from shardkeep._tools import (
    ConvertReport,
    Damage,
    Difference,
    DiffReport,
    NonFinite,
    NotChecked,
    NotCompared,
    VerifyReport,
    convert,
    diff,
    verify,
)
from shardkeep._watch import watch
from shardkeep._writer import SaveHandle

__version__ = _core.version

_ADAPTERS = ("accelerate", "dcp", "lightning", "megatron", "torchtitan", "transformers")


def __getattr__(name: str) -> ModuleType:
    """Imports an adapter when it is first named, since that also imports its library."""
    if name not in _ADAPTERS:
        raise AttributeError(f"module 'shardkeep' has no attribute {name!r}")
    return importlib.import_module(f"shardkeep.{name}")


__all__ = [
    "ALONE",
    "AlreadyExistsError",
    "CancelledError",
    "Checkpoint",
    "ConvertReport",
    "CorruptError",
    "Damage",
    "DeviceError",
    "DiffReport",
    "Difference",
    "Error",
    "InvalidArgumentError",
    "IoError",
    "LazyTensor",
    "LoadReport",
    "NoSpaceError",
    "NonFinite",
    "NotChecked",
    "NotCompared",
    "NotFoundError",
    "Opaque",
    "OptionChange",
    "PerRank",
    "PermissionDeniedError",
    "RankTimeoutError",
    "Remedy",
    "ReplacedError",
    "Rng",
    "Run",
    "SaveHandle",
    "SaveReport",
    "Sharded",
    "UnsupportedError",
    "VerifyReport",
    "async_save",
    "convert",
    "diff",
    "export",
    "load",
    "open",
    "prepare",
    "save",
    "verify",
    "watch",
]
