"""Payload bypasses the page cache, and still arrives where the file system refuses that."""

import os
import re
from pathlib import Path

import pytest

from checkpoints import flip_bit, hashes_of, inspected_hashes, normal, shards_of, write_hf
from harness import shardkeep, unavailable
from tracing import traced

pytestmark = pytest.mark.slow

TENSORS = {"big": normal(1500, 1001), "odd": normal(3, 7)}
PAYLOAD_BYTES = sum(len(each.data) for each in TENSORS.values())
FORMATS = ["shardkeep", "safetensors", "hf"]
DIRECT = re.compile(r"\bO_DIRECT\b")


@pytest.fixture(autouse=True)
def _model():
    write_hf("model", TENSORS)
    try:
        os.close(os.open("model/model.safetensors", os.O_RDONLY | os.O_DIRECT))
    except OSError:
        unavailable("the temporary directory's file system has no O_DIRECT")


@pytest.fixture
def shard():
    shardkeep("convert", "model", "native")
    return shards_of("native")[0]


def direct_transfers(calls):
    """Returns the reads and writes in `calls` whose descriptors had O_DIRECT at the time."""
    direct, transfers = {}, []
    for call in calls:
        descriptor = call.text.partition(",")[0]
        if call.name == "openat":
            direct[call.text.rpartition("= ")[2]] = DIRECT.search(call.text)
        elif call.name == "fcntl" and "F_SETFL" in call.text:
            direct[descriptor] = DIRECT.search(call.text)
        elif call.name in ("pread64", "pwrite64") and direct.get(descriptor):
            transfers.append(call)
    return transfers


def bytes_moved(calls, name):
    return sum(int(call.text.rpartition("= ")[2]) for call in calls if call.name == name)


@pytest.mark.parametrize("to", FORMATS)
def test_payload_is_written_with_o_direct(to):
    _, calls = traced(
        "convert", "model", "out", "--to", to, "--threads", 1, calls=["openat", "fcntl", "pwrite64"]
    )
    assert bytes_moved(direct_transfers(calls), "pwrite64") >= PAYLOAD_BYTES


def test_verify_reads_the_disk_even_when_the_file_is_cached(shard):
    shard.read_bytes()
    _, calls = traced("verify", "native", "--threads", 1, calls=["openat", "fcntl", "pread64"])
    assert bytes_moved(direct_transfers(calls), "pread64") >= PAYLOAD_BYTES


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize(
    "fault",
    ["fcntl:error=EINVAL", "fallocate:error=EOPNOTSUPP", "fallocate:error=EINVAL"],
)
def test_save_works_without_o_direct_or_preallocation(to, fault):
    result, _ = traced(
        "convert", "model", "out", "--to", to, calls=[fault.partition(":")[0]], inject=[fault]
    )
    assert result.injected
    shardkeep("verify", "out")
    assert inspected_hashes("out") == hashes_of(TENSORS)


@pytest.mark.parametrize("to", FORMATS)
def test_refused_direct_write_is_repeated_through_the_cache(to):
    result, calls = traced(
        *["convert", "model", "out", "--to", to, "--threads", 1],
        calls=["openat", "fcntl", "pwrite64"],
        inject=["pwrite64:error=EINVAL:when=1"],
    )
    assert result.injected
    assert any(
        c.name == "fcntl" and "F_SETFL" in c.text and not DIRECT.search(c.text) for c in calls
    )
    shardkeep("verify", "out")
    assert inspected_hashes("out") == hashes_of(TENSORS)


@pytest.mark.parametrize("refused_call", ["fcntl", "pread64"])
def test_verify_falls_back_to_the_cache_and_still_finds_damage(shard, refused_call):
    command = ["verify", Path("native").resolve(), "--threads", 1]
    watch = {"calls": ["openat", "fcntl", "pread64"], "only_path": shard}
    _, calls = traced(*command, **watch)
    requests = [call for call in calls if DIRECT.search(call.text)]
    first = (requests if refused_call == "fcntl" else direct_transfers(calls))[0]
    for status in [0, 1]:
        result, _ = traced(*command, **watch, inject=[first.fault("error=EINVAL")], status=status)
        assert result.injected
        flip_bit(shard, PAYLOAD_BYTES // 2)


def test_read_error_is_reported_with_its_file(shard):
    result, _ = traced(
        *["convert", Path("native").resolve(), "out.safetensors"],
        calls=["pread64"],
        only_path=shard,
        inject=["pread64:error=EIO"],
        status=2,
    )
    assert f"{shard}: cannot read: Input/output error" in result.stderr
    assert not Path("out.safetensors").exists()
