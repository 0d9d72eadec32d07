"""System calls that are interrupted, or move fewer bytes than asked, are taken up again."""

import re
from pathlib import Path

import pytest

from checkpoints import read_tensors, shards_of, small_model
from harness import shardkeep
from tracing import traced

pytestmark = pytest.mark.slow


def size_and_offset(call):
    return tuple(map(int, re.search(r"(\d+), (\d+)\) += ", call.text).groups()))


@pytest.mark.parametrize("name", ["pwrite64", "fallocate", "ftruncate", "fsync"])
def test_save_repeats_each_interrupted_call(source, name):
    result, calls = traced(
        *["reshard", source, "out", "--layout", "dp=2", "--threads", 1],
        calls=[name],
        inject=[f"{name}:error=EINTR:when=1+2"],
    )
    assert len(calls) == 2 * result.injected > 0
    assert read_tensors("out") == small_model()


@pytest.mark.parametrize("command", [["verify"], ["inspect", "--sha256"]], ids=["direct", "cached"])
def test_reader_repeats_each_interrupted_read(native, command):
    arguments = [*command, native.resolve(), "--threads", 1]
    expected = shardkeep(*arguments).stdout
    result, _ = traced(
        *arguments,
        calls=["pread64"],
        only_path=shards_of(native)[0],
        inject=["pread64:error=EINTR:when=1+2"],
    )
    assert result.injected
    assert result.stdout == expected


def test_short_write_goes_on_where_it_ended(source):
    """strace reports the first bytes as written without writing them, so only they are missing."""
    skipped = 100
    shardkeep("convert", source, "whole.safetensors")
    _, calls = traced(
        *["convert", source, "short.safetensors", "--threads", 1],
        calls=["pwrite64"],
        inject=[f"pwrite64:retval={skipped}:when=1"],
    )
    size, offset = size_and_offset(calls[0])
    assert size_and_offset(calls[1]) == (size - skipped, offset + skipped)
    whole = Path("whole.safetensors").read_bytes()
    assert Path("short.safetensors").read_bytes() == bytes(skipped) + whole[skipped:]


def test_write_of_nothing_is_a_full_disk_and_not_an_endless_loop(source):
    result, _ = traced(
        "convert", source, "out", calls=["pwrite64"], inject=["pwrite64:retval=0"], status=2
    )
    assert "disk is full" in result.stderr


def test_short_read_goes_on_where_it_ended(native):
    """The first byte that strace claims to have read is not there, so the manifest is refused."""
    _, calls = traced(
        *["inspect", native.resolve()],
        calls=["pread64"],
        only_path=native / "manifest",
        inject=["pread64:retval=1:when=1+2"],
        status=2,
    )
    size, offset = size_and_offset(calls[0])
    assert size_and_offset(calls[1]) == (size - 1, offset + 1)


def test_file_that_another_host_removed_is_replaced_and_not_damaged(native):
    result, _ = traced(
        *["verify", native.resolve()],
        calls=["pread64"],
        only_path=shards_of(native)[0],
        inject=["pread64:error=ESTALE"],
        status=2,
    )
    assert "replaced or removed" in result.stderr
