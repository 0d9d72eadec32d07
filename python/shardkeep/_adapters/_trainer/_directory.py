"""Makes the directories `checkpoint-<step>` of transformers' Trainer appear whole or not at all.

A save is made under `_shardkeep/` and then renamed, since scripts take the highest number that they
find for the last checkpoint. Trainer uploads no name that begins with an underscore.
"""

import contextlib
import fnmatch
import json
import os
import re
import shutil

from shardkeep._adapters._syncing import sync
from shardkeep._base._errors import InvalidArgumentError
from shardkeep._base._notes import note

STATE_FILE = "trainer_state.json"

_WORK = "_shardkeep"
_REPLACED = "replaced-"
_NUMBERED = re.compile(r"checkpoint-(\d+)", re.ASCII)
# What is left of these from an older checkpoint would be read in place of the new one.
_OWN_ENTRIES = (
    *("manifest", "shard-*.h5", "pending-*", "scheduler.pt", "scaler.pt", "rng_state*.pth"),
    *("optimizer.pt", "optimizer.bin", "optimizer_[0-9]", "pytorch_model*", "model.safetensors*"),
    *("model-?????-of-?????.safetensors", "adapter_model.*", "adapter_config.json"),
)


def name_of(step: int) -> str:
    return f"checkpoint-{step}"


def staging(run: str) -> str:
    """Returns the staging directory, in which the checkpoints of `run` are written."""
    return os.path.join(run, _WORK)


def is_native(path: str) -> bool:
    """Returns whether the checkpoint at `path` is Shardkeep's.

    One that has lost its manifest counts, so that the load reports the damage.
    """
    names = os.listdir(path) if os.path.isdir(path) else []
    if {"manifest", "optimizer.pt"} <= set(names):
        # Trainer has saved over it, or else a subclass has added that file before the commit.
        ours, theirs = (
            os.path.getmtime(os.path.join(path, n)) for n in ("manifest", "optimizer.pt")
        )
        return ours >= theirs
    return "manifest" in names or bool(fnmatch.filter(names, "shard-*.h5"))


def clear(run: str) -> None:
    """Removes what a killed save has left, and puts back a checkpoint that it was replacing."""
    if not os.path.isdir(work := staging(run)):
        return
    for name in fnmatch.filter(os.listdir(work), f"{_REPLACED}*"):
        old, target = os.path.join(work, name), os.path.join(run, name.removeprefix(_REPLACED))
        if not os.path.lexists(target):
            os.rename(old, target)
            continue
        # Trainer saves into a directory that exists, so the files that others put there stay.
        for entry in os.listdir(old):
            is_own = any(fnmatch.fnmatchcase(entry, pattern) for pattern in _OWN_ENTRIES)
            if not is_own and not os.path.lexists(kept := os.path.join(target, entry)):
                shutil.move(os.path.join(old, entry), kept)
    sync(run)
    shutil.rmtree(work)


def publish(run: str, name: str) -> None:
    """Makes the staged checkpoint `name` durable, and moves it into `run`."""
    staged, target = os.path.join(staging(run), name), os.path.join(run, name)
    for directory, _, files in os.walk(staged):
        for path in (*(os.path.join(directory, file) for file in files), directory):
            sync(path)
    with contextlib.suppress(FileNotFoundError):
        os.rename(target, os.path.join(staging(run), _REPLACED + name))
    os.rename(staged, target)
    clear(run)


def _is_finished(path: str) -> bool:
    """Returns whether the save at `path` has finished. Trainer's own write their state file
    last.
    """
    try:
        with open(os.path.join(path, STATE_FILE), "rb") as file:
            json.load(file)
    except (FileNotFoundError, ValueError):
        return is_native(path)
    return True


def newest(run: str) -> str:
    """Returns the finished checkpoint with the highest step."""
    numbered = filter(None, map(_NUMBERED.fullmatch, os.listdir(run) if os.path.isdir(run) else ()))
    for match in sorted(numbered, key=lambda match: -int(match[1])):
        if os.path.isdir(path := os.path.join(run, match[0])):
            if _is_finished(path):
                return path
            note(f"{path}: this save did not finish, so the resume passes over it.")
    raise InvalidArgumentError(
        f"No valid checkpoint found in output directory ({run}). Correct output_dir. If no save "
        "of this run has ever finished, call train() without resume_from_checkpoint."
    )
