"""Saves and loads Megatron-Core's sharded state dicts, as its dist_checkpointing does.

shardkeep.megatron.save(model.sharded_state_dict(), path)
model.load_state_dict(shardkeep.megatron.load(model.sharded_state_dict(), path))

The names are those under which Shardkeep reads Megatron's own checkpoints. So `load` reads those
too, and `shardkeep convert` takes what `save` writes to Megatron's format or Hugging Face's.
"""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.dist_checkpointing import dict_utils, mapping, state_dict_utils, utils

from shardkeep import _core
from shardkeep._base import _arguments, _progress
from shardkeep._base._arguments import PathLike, Patterns
from shardkeep._base._errors import InvalidArgumentError, UnsupportedError
from shardkeep._base._notes import note, quoted_list
from shardkeep._base._progress import Progress
from shardkeep._base._remedies import advises_own_keywords
from shardkeep._load import load_options
from shardkeep._loading._stored import Stored
from shardkeep._ranks import _session
from shardkeep._ranks._session import DEFAULT_TIMEOUT, Session
from shardkeep._report import SaveReport
from shardkeep._saving._save_options import SaveOptions
from shardkeep._saving._selection import Selection, partial_save_id
from shardkeep._state import _arrays
from shardkeep._state._description import Description
from shardkeep._state._layout import Dims, Local, box_at
from shardkeep._writer import SaveHandle

__all__ = ["async_save", "load", "load_common", "save"]

_FILES = "files/"


@advises_own_keywords()
def save(
    sharded_state_dict: dict[str, Any],
    path: PathLike,
    *,
    overwrite: bool = False,
    include: Patterns | None = None,
    exclude: Patterns = (),
    content_metadata: dict[str, Any] | None = None,
    progress: Progress = None,
    process_group: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
    threads: int = 0,
) -> SaveReport:
    """Saves as `shardkeep.save` does. It takes main replicas, and the first rank's common state."""
    options = SaveOptions(overwrite=overwrite, include=include, exclude=exclude, progress=progress)
    session = _session.of(process_group, timeout, threads)
    with session.exclusive():
        target, description = _describe(
            session, sharded_state_dict, path, content_metadata, options
        )
        return session.writer.save(target, target, description, options)


@advises_own_keywords()
def async_save(
    sharded_state_dict: dict[str, Any],
    path: PathLike,
    *,
    overwrite: bool = False,
    include: Patterns | None = None,
    exclude: Patterns = (),
    content_metadata: dict[str, Any] | None = None,
    process_group: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
    threads: int = 0,
) -> SaveHandle:
    """Saves as `save` does, but writes in the background as `shardkeep.async_save` does."""
    options = SaveOptions(overwrite=overwrite, include=include, exclude=exclude)
    session = _session.of(process_group, timeout, threads)
    with session.exclusive():
        target, description = _describe(
            session, sharded_state_dict, path, content_metadata, options
        )
        return session.writer.start(target, target, description, options)


@advises_own_keywords()
def load(
    sharded_state_dict: dict[str, Any],
    path: PathLike,
    *,
    strict: bool = True,
    cast: bool = False,
    progress: Progress = None,
    process_group: Any = None,
    timeout: float = DEFAULT_TIMEOUT,
    threads: int = 0,
) -> dict[str, Any]:
    """Returns the state dict, with tensors and values for its sharded leaves, and the common state.

    Tensors are filled in place. With `strict=False`, names that do not match get a warning.
    """
    session = _session.of(process_group, timeout, threads)
    with session.exclusive():
        where = session.together(lambda: _arguments.absolute(path))
        source = session.open(where)
        description = Description(loading=True)
        finish = session.together(lambda: _ask(sharded_state_dict, Stored(source), description))
        options = load_options(strict, cast=cast)
        with session.reporting("loading", where, progress):
            missing, unexpected = _core.load(description.core, source, options)
            if (missing or unexpected) and session.rank == 0:
                note(
                    f"{source.path}: not stored: {quoted_list(missing) or 'nothing'}. Stored but "
                    f"not requested: {quoted_list(unexpected) or 'nothing'}."
                )
            return session.together(finish)


def load_common(path: PathLike) -> dict[str, Any]:
    """Returns all that is not sharded, such as `args` and `iteration`. It is not collective."""
    return _common_state(Stored(_session.alone().open(_arguments.absolute(path))))


def _copied(state: Any) -> Any:
    """Returns `state` in new containers, with the same leaves."""
    return dict_utils.dict_list_map_outplace(lambda leaf: leaf, state)


def _local_of(sharded: Any, shape: Dims) -> Local:
    """Returns where a ShardedTensor lies in a tensor of `shape`. What lies beyond is padding."""
    if getattr(sharded, "flattened_range", None) is not None:
        raise UnsupportedError(
            f"{sharded.key!r} has a flattened_range. Use the optimizer's fully_reshardable format."
        )
    array = _arrays.locate(sharded.key, sharded.data).array.detach()
    array = array[(None,) * sharded.prepend_axis_num] if sharded.prepend_axis_num else array
    offset = tuple(map(int, sharded.global_offset))
    if not len(shape) == len(offset) == array.ndim:
        raise InvalidArgumentError(f"{sharded.key!r}: its data does not fit the shape {shape}.")
    extents = tuple(array.shape)
    if sharded.allow_shape_mismatch:
        limits = zip(extents, offset, shape, strict=True)
        extents = tuple(max(0, min(extent, end - at)) for extent, at, end in limits)
    return Local(array, shape, box_at(offset, extents))


def _describe(
    session: Session, state: Any, path: PathLike, content_metadata: Any, options: SaveOptions
) -> tuple[bytes, Description]:
    """Returns the absolute path, and what this rank saves of `state`. This call is collective."""

    def step() -> tuple[bytes, Description, Selection]:
        _progress.check(options.progress)
        selection = Selection(options.include, options.exclude)
        sharded, common = state_dict_utils.save_preprocess(_copied(state), False)
        description = Description(loading=False)
        for leaf in dict_utils.nested_values(sharded):
            is_main = mapping.is_main_replica(leaf.replica_id)
            if isinstance(leaf, mapping.ShardedObject):
                if selection.takes(leaf.unique_key) and is_main:
                    description.set_object(leaf.unique_key, [leaf.data])
            elif selection.takes(leaf.key) and (is_main or leaf.data is not None):
                # The others still declare it, so that a lack of any main replica shows as a gap.
                local = _local_of(leaf, tuple(map(int, leaf.global_shape)))
                description.add_tensor(leaf.key, local if is_main else local._replace(parts=()))
        common = {key: value for key, value in common.items() if selection.takes(str(key))}
        if content_metadata is not None:
            common["content_metadata"] = content_metadata
        for key, value in common.items() if session.rank == 0 else ():
            description.set_object(str(key), value)
        return _arguments.target(path), description, selection

    session.writer.finish_last_save()
    (target, description, selection), lists = session.together_with_lists(
        step, lambda got: got[2].lists_to_merge()
    )
    selection.check(session, lists)
    description.part = partial_save_id(lists)
    return target, description


def _common_state(stored: Stored) -> dict[str, Any]:
    """Returns the stored objects that are neither shards of a ShardedObject nor side files."""
    return {
        name: stored.read(entry)
        for name, entry in stored.entries.items()
        if entry.tensor is None and "/shard_" not in name and not name.startswith(_FILES)
    }


def _ask(state: Any, stored: Stored, description: Description) -> Callable[[], dict[str, Any]]:
    """Adds the leaves of `state` to `description`, and returns what gives the loaded state dict."""
    sharded, kept, factories = state_dict_utils.load_preprocess(state)
    sharded, _ = utils.extract_sharded_base(sharded)
    common = _common_state(stored)
    padded: list[Local] = []

    def ask(leaf: Any) -> Callable[[], Any]:
        if isinstance(leaf, mapping.ShardedObject):
            description.set_object(key := leaf.unique_key)
            if key not in stored.entries:
                return lambda: leaf.data
            return lambda: description.core.object(key, True)[0]
        if leaf.data is None:
            leaf = leaf.without_data()
            leaf.init_data("cpu", torch.zeros)
        entry = stored.entries.get(leaf.key)
        shape = tuple(map(int, leaf.global_shape))
        if entry and entry.tensor and leaf.allow_shape_mismatch:
            shape = entry.tensor.shape
        local = _local_of(leaf, shape)
        description.add_tensor(leaf.key, local if entry else local._replace(parts=()))
        if entry and leaf.allow_shape_mismatch:
            padded.append(local)
        return lambda: leaf.data

    asked = dict_utils.dict_list_map_outplace(ask, sharded)
    # As with Megatron's own loader, a stored `optimizer` may stand beside `optimizer.*` tensors.
    requested = {leaf.key.partition(".")[0] for leaf in dict_utils.nested_values(sharded)}
    for name in common:
        if name.partition(".")[0] in requested:
            description.set_object(name)

    def finish() -> dict[str, Any]:
        description.deliver()
        for local in padded:
            _zero_padding(local)
        loaded = dict_utils.dict_list_map_outplace(lambda value: value(), asked)
        merged = dict_utils.merge(dict_utils.merge(common, kept), loaded)
        result: dict[str, Any] = mapping.apply_factory_merges(merged, factories)
        return result

    return finish


def _zero_padding(local: Local) -> None:
    """Zeroes the padding as Megatron does, since optimizer state may never have written it."""
    extents = local.parts[0].shape if local.parts else (0,) * local.array.ndim
    for dim, extent in enumerate(extents):
        local.array.narrow(dim, extent, local.array.shape[dim] - extent).zero_()
