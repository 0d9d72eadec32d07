"""Reads and writes at the disk's limit, with four 4 MiB requests in flight on huge pages."""

import mmap
import os
import resource
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BLOCK_BYTES = 4 << 20
IN_FLIGHT = 4

_NOISE = os.urandom(BLOCK_BYTES)  # A disk cannot compress random bytes.


def _in_flight(size_bytes: int, request: Callable[[mmap.mmap, int], object]) -> None:
    def share(first: int) -> None:
        buffer = mmap.mmap(-1, BLOCK_BYTES, mmap.MAP_PRIVATE)
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(_NOISE)
        for offset in range(first * BLOCK_BYTES, size_bytes, IN_FLIGHT * BLOCK_BYTES):
            request(buffer, offset)

    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        list(pool.map(share, range(IN_FLIGHT)))


def write_direct(
    path: Path, size_bytes: int, fill: Callable[[mmap.mmap, int], object] | None = None
) -> None:
    """Allocates a new file, writes it past the page cache, and syncs it."""
    writer = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    os.posix_fallocate(writer, 0, size_bytes)

    def write(buffer: mmap.mmap, offset: int) -> None:
        if fill:
            fill(buffer, offset)
        os.pwrite(writer, buffer, offset)

    _in_flight(size_bytes, write)
    os.ftruncate(writer, size_bytes)
    os.fsync(writer)
    os.close(writer)


def read_direct(path: Path) -> None:
    reader = os.open(path, os.O_RDONLY | os.O_DIRECT)
    _in_flight(path.stat().st_size, lambda buffer, offset: os.preadv(reader, [buffer], offset))
    os.close(reader)


def _files(path: Path) -> Iterator[Path]:
    return filter(Path.is_file, [path, *path.rglob("*")])


def warm(path: Path) -> None:
    """Reads `path` into the page cache, again if the kernel has dropped part of it meanwhile."""
    for _ in range(5):
        blocks_read = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        for file in _files(path):
            with file.open("rb") as stream:
                while stream.read(BLOCK_BYTES):
                    pass
        if resource.getrusage(resource.RUSAGE_SELF).ru_inblock == blocks_read:
            return
    print(f"{path} does not stay in the page cache, so its load is partly cold.", flush=True)


def evict(path: Path) -> None:
    for file in _files(path):
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
