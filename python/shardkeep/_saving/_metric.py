"""Makes the ranks agree on the metric by which a run ranks a step."""

from typing import Any

from shardkeep._base._errors import InvalidArgumentError
from shardkeep._state import _arrays

_LIST_KEY = "\1metric"  # No stored name can equal this key of the lists that the ranks merge.


def lists_to_merge(metric: Any) -> dict[str, list[str]]:
    """Returns this rank's metric as the lists that the ranks have to merge before `agreed`."""
    return {} if metric is None else {_LIST_KEY: [repr(_number(metric) + 0.0)]}  # -0.0 becomes 0.0.


def agreed(merged: dict[str, list[str]]) -> float | None:
    """Returns the metric, or None if no rank gave one. Raises if two ranks gave different ones.

    Ranks may leave it out, since only a pipeline's last stage knows the loss.
    """
    given = merged.get(_LIST_KEY, [])
    if len(given) > 1:
        raise InvalidArgumentError(
            f"the ranks gave different metrics, such as {given[0]} and {given[1]}, so nothing was "
            "saved. Reduce the metric over the ranks first, or give it on one rank only."
        )
    return float(given[0]) if given else None


def _number(metric: Any) -> float:
    """Returns `metric`, a number or a tensor of one element, as a float."""
    if _arrays.is_distributed(metric) and not all(
        placement.is_replicate() for placement in metric.placements
    ):
        raise InvalidArgumentError(
            "the metric is a DTensor of which each rank has only a part. Give its full_tensor()."
        )
    try:
        value = metric.item() if hasattr(metric, "item") else metric
        if not isinstance(value, str | bytes):
            return float(value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise InvalidArgumentError(
        f"the metric must be one number, and this {type(metric).__name__} is not."
    )
