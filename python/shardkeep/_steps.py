"""Checks that keep a save from rewriting a numbered step, and a resume from overlooking one."""

import itertools
import os
import re

from shardkeep._errors import AlreadyExistsError, InvalidArgumentError

_OWN_STEP = re.compile(r"step-(\d{8}|[1-9]\d{8,})", re.ASCII)
# Trainers number their checkpoints so: step-500, checkpoint-500, iter_0000500, global_step500.
_NUMBERED = re.compile(
    r"(?<![a-z])(steps?|checkpoint|ckpt|iter|iteration|epoch)[-_=]?\d", re.IGNORECASE
)
_CHECKPOINT_FILE = re.compile(
    r".*\.(pt|pth|pth\.tar|ckpt|safetensors|distcp|gguf|msgpack|keras|nemo|data-\d+-of-\d+)"
    r"|shard-[0-9a-f]{16}-\d+\.h5|(pytorch|adapter)_model.*\.bin"
    r"|\.metadata|_METADATA|_CHECKPOINT_METADATA|latest_checkpointed_iteration\.txt"
)
# These formats hold data sets as often as weights, so they count only under a telling name.
_ARRAY_FILE = re.compile(r".*\.(npz|npy|h5|hdf5|pkl|bin|tar)")
_TELLING = re.compile(r"checkpoint|ckpt|model|weights|^\d+$", re.IGNORECASE)

_MOST_LINKS = 40  # Linux follows no more.
_DEEPEST = 3
_MOST_ENTRIES = 1000  # A run may hold a data set, so only so much of a subdirectory is looked at.


def is_link_to_step(path: bytes) -> bool:
    """Returns whether a save to `path` would go through a link, such as `best`, into a step."""
    place = os.fsdecode(path)
    for _ in range(_MOST_LINKS):
        place = re.sub(r"(/\.?)+$", "", place)
        if not os.path.islink(place) or os.path.isfile(place):
            break  # A link to a file is itself replaced.
        link, place = place, os.path.join(os.path.dirname(place), os.readlink(place))
        name = os.path.basename(os.path.normpath(place))
        # A step may be linked ahead of time to an empty directory on another disk.
        is_prepared = name == os.path.basename(link) and not _has_manifest(place)
        if _NUMBERED.search(name) and not is_prepared:
            return True
    return False


def refuse_link_to_step(path: bytes) -> None:
    if is_link_to_step(path):
        given = os.fsdecode(path)
        raise AlreadyExistsError(
            f"{given}: this is a link to the numbered step {os.path.realpath(given)}, which a save "
            "through it would rewrite. Remove the link first, or choose another path."
        )


def refuse_unrecognised_checkpoints(run: bytes) -> None:
    """Raises if `run` has no finished step to resume, but holds checkpoints under other names."""
    directory = os.fsdecode(run)
    try:
        names = sorted(os.listdir(directory))
    except OSError:
        return  # The run is new, or the engine reports why it cannot be read.
    steps = {os.path.join(directory, name) for name in names if _OWN_STEP.fullmatch(name)}
    if any(map(_has_manifest, steps)):
        return
    unfinished = set(map(os.path.realpath, steps))
    for name in names:
        path = os.path.join(directory, name)
        if os.path.realpath(path) not in unfinished and _holds_checkpoint(path, _DEEPEST, False):
            raise InvalidArgumentError(
                f"{directory}: this run has no finished step named step-<8 digits>, but {name!r} "
                "looks like a checkpoint or holds one, so the run does not start from nothing. To "
                "go on from a checkpoint, load it with shardkeep.load(state, path) and save it "
                "with run.save(step, state). To start anew, move it out of the run, or choose "
                "another directory."
            )


def _has_manifest(step: str) -> bool:
    return os.path.exists(os.path.join(step, "manifest"))


def _holds_checkpoint(path: str, depth: int, is_in_telling_directory: bool) -> bool:
    name = os.path.basename(path)
    is_telling = is_in_telling_directory or bool(_NUMBERED.search(name) or _TELLING.search(name))
    if not os.path.isdir(path):
        return bool(
            _CHECKPOINT_FILE.fullmatch(name)
            or (is_telling and _ARRAY_FILE.fullmatch(name))
            or ("." not in name and _NUMBERED.search(name))
        )
    if depth == 0 or name.startswith("."):
        return False
    try:
        with os.scandir(path) as entries:
            inside = [entry.path for entry in itertools.islice(entries, _MOST_ENTRIES)]
    except OSError:
        return is_telling
    return any(_holds_checkpoint(each, depth - 1, is_telling) for each in inside)
