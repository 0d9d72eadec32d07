"""The ranks of a load from Python read replicas once between them."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardkeep
import shardkeep.dcp
from jobs import on_ranks


def bytes_read():
    """Returns the bytes that this process has read from files, which leaves out those of recv."""
    return int(Path("/proc/self/io").read_text().split()[1])


def share_read(rank):
    """Returns, for each way to load, the share of the state that this rank has read from files."""
    saved = torch.arange(3 << 20, dtype=torch.float32)
    shardkeep.save({"w": saved}, "saved")
    reader = shardkeep.dcp.StorageReader("saved")
    shares = []
    for load in (
        lambda s: shardkeep.load(s, "saved"),
        lambda s: dcp.load(s, storage_reader=reader),
    ):
        load({"w": torch.empty_like(saved)})  # The first call imports modules, which are files too.
        state = {"w": torch.zeros_like(saved)}
        before = bytes_read()
        load(state)
        shares.append((bytes_read() - before) / saved.nbytes)
        assert torch.equal(state["w"], saved)
    return shares


@pytest.mark.parametrize("size", [5, 7])
def test_replicas_are_read_once(size):
    for shares in zip(*on_ranks(size, share_read), strict=True):
        assert 1 <= sum(shares) <= 1.2
