"""Data loaders, whose position counts one rank's batches and so belongs to a number of ranks."""

import sys

# A loader that one process saves is stored under the usual names, with the job's size beside them.
RANKS_KEY = "_saved_on_ranks"


def is_loader(value: object) -> bool:
    """Whether `value`, which has a state_dict(), is a DataLoader or one of torchdata's samplers."""
    data = sys.modules.get("torch.utils.data")
    if data is None:
        return False
    return isinstance(value, data.DataLoader) or (
        isinstance(value, data.DistributedSampler)
        and any(kind.__module__.startswith("torchdata.") for kind in type(value).__mro__)
    )


def job_size() -> int:
    """Returns the number of ranks in the whole job, whichever of them take part in the call."""
    dist = sys.modules.get("torch.distributed")
    is_up = dist is not None and dist.is_available() and dist.is_initialized()
    return dist.get_world_size() if dist is not None and is_up else 1
