"""Makes durable what an adapter has written or renamed around a checkpoint."""

import os


def sync(path: str) -> None:
    """Calls fsync on the file or directory at `path`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
