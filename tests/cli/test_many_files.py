"""Checkpoints of more files than can stay open take few opens and few calls for each file."""

import os
import re
import shutil
from pathlib import Path

import pytest

from checkpoints import (
    hashes_of,
    inspected_hashes,
    normal,
    random_bits,
    read_tensors,
    shards_of,
    tensor,
    write_hf,
)
from harness import BIN, need_tool, refused, report, shardkeep, ulimit, unavailable
from slow_storage import SlowStorage

pytestmark = pytest.mark.slow

SIZES = [60, 240]
# With this limit the tensors pass through memory in several rounds. Their rows end within pages.
TIGHT = ["--max-memory", "50MiB"]
TENSORS = {f"w.{i}.x": normal(240, 3000, seed=i) for i in range(6)}
TENSORS |= {"scalar": tensor(3), "empty": normal(0, 4), "odd": random_bits("BF16", 480, 3)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_hf(tmp_path_factory.mktemp("many") / "model", TENSORS)


@pytest.fixture(scope="module", params=SIZES)
def rows(request, model):
    path = model.with_name(f"rows-{request.param}")
    shardkeep("reshard", model, path, "--layout", f"dp={request.param}")
    return path


def calls_on(source, *args):
    """Runs the command under `ulimit -n 256`, and returns its calls on the files in `source`."""
    storage = SlowStorage(BIN, source)
    shardkeep(*args, under=[*storage.prefix(), *ulimit("-n", 256)])
    return storage.take()


def assert_gentle(source, *args):
    calls, count = calls_on(source, *args), len(shards_of(source))
    assert count <= calls.shard_opens <= 2 * count
    assert len(calls) <= 10 * count + 100


@pytest.mark.parametrize(
    "options",
    [
        ["--to", "safetensors"],
        ["--to", "safetensors", *TIGHT],
        ["--to", "torch", *TIGHT],
        ["--to", "hdf5", *TIGHT],
        ["--to", "hf", "--max-shard-size", "2MB", "--allow-incomplete"],
        ["--to", "dcp", "--layout", "dp=3", *TIGHT],
        ["--layout", "dp=7", *TIGHT],
    ],
    ids=" ".join,
)
def test_merge_opens_each_shard_at_most_twice(rows, model, options):
    assert_gentle(rows, "convert", rows, "out", *options)
    assert report("diff", model, "out")["tensors_compared"] == len(TENSORS)


def test_cast_verify_diff_and_hashing_open_each_shard_at_most_twice(rows, model):
    assert_gentle(rows, "convert", rows, "cast.safetensors", "--dtype", "f64", *TIGHT)
    shardkeep("diff", model, "cast.safetensors", "--atol", 0)
    assert_gentle(rows, "verify", rows)
    assert_gentle(rows, "diff", model, rows)
    assert_gentle(rows, "inspect", rows, "--sha256")
    assert inspected_hashes(rows) == hashes_of(TENSORS)


def test_packed_dtype_merges_with_two_opens_for_each_shard():
    packed = {f"w.{i}": random_bits("F4", 240, 24_000, seed=i) for i in range(6)}
    shardkeep("reshard", write_hf(Path("packed"), packed), "cut", "--layout", "dp=60")
    assert_gentle(Path("cut"), "convert", "cut", "out.safetensors", *TIGHT)
    assert read_tensors("out.safetensors") == packed


def test_many_files_are_read_under_a_limit_on_addresses(rows, model):
    # glibc allows that many arenas on 8 cores, and each thread may reserve one of 64 MiB.
    limited = ["env", "MALLOC_ARENA_MAX=64", *ulimit("-v", 1_000_000)]
    shardkeep("diff", model, rows, "--threads", 1, under=limited)


@pytest.mark.parametrize("layout", ["tp=60", "tp=3,dp=40"])
def test_columns_merge_with_two_opens_for_each_shard(model, layout):
    Path("rules.toml").write_text(
        '[[tensors]]\nnames = ["w.{layer}.x"]\ntp = { dim = 1 }\n'
        '[[tensors]]\nnames = ["scalar", "empty", "odd"]\n'
    )
    shardkeep("reshard", model, "cut", "--layout", layout, "--rules", "rules.toml")
    # Columns in more files than can stay open have to fit in memory.
    limit = TIGHT if "dp" in layout else []
    assert_gentle(Path("cut"), "convert", "cut", "out.safetensors", *limit)
    assert read_tensors("out.safetensors") == TENSORS


@pytest.mark.parametrize("count", SIZES)
def test_dcp_files_are_opened_at_most_twice(model, count):
    shardkeep("convert", model, "dcp", "--to", "dcp", "--layout", f"dp={count}")
    for command in [["convert", "dcp", "out.safetensors", *TIGHT], ["verify", "dcp"]]:
        # The first file is also opened to plan the work.
        assert calls_on("dcp", *command).on(r"\.distcp$").kinds()["open"] <= 2 * count + 2
    assert read_tensors("out.safetensors") == TENSORS


def test_too_few_descriptors_are_named_as_the_cause(rows):
    command = ["convert", rows, "out.safetensors"]
    refused(*command, under=ulimit("-n", 4), saying=["only 4 files open", "'ulimit -n' to 256"])
    shardkeep(*command, under=ulimit("-n", 16))
    assert read_tensors("out.safetensors") == TENSORS


def test_another_users_file_is_read_directly_unless_it_is_cached(model, tmp_path_factory):
    if os.geteuid() != 0:
        unavailable("only root can run a program as another user")
    # The program and the file must be within that user's reach, wherever they are kept.
    stranger = [need_tool("setpriv"), "--reuid=65534", "--regid=65534", "--clear-groups"]
    stranger += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    path = Path(shutil.copy(model / "model.safetensors", tmp_path_factory.mktemp("theirs")))
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_DIRECT))
    except OSError:
        unavailable("the temporary directory's file system has no O_DIRECT")

    def direct_share():
        calls = "--trace=openat,pread64"
        strace = [need_tool("strace"), "-fqq", "-s0", calls, "-P", path, "-o", "calls"]
        shardkeep("inspect", path, "--sha256", "--threads", 1, under=[*strace, *stranger])
        direct, size = set(), 0
        for line in Path("calls").read_text().splitlines():
            result = line.rpartition("= ")[2]
            if "openat(" in line:
                (direct.add if "O_DIRECT" in line else direct.discard)(result)
            elif (match := re.search(r"pread64\((\d+),", line)) and match[1] in direct:
                size += int(result)
        return size / path.stat().st_size

    with open(path, "rb", buffering=0) as file:
        try:
            os.preadv(file.fileno(), [bytearray(1)], 0, os.RWF_NOWAIT)
        except OSError:
            unavailable("the temporary directory's file system does not tell what is cached")
        assert direct_share() == 0
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert direct_share() > 0.99
    assert direct_share() > 0.99  # The first load has left nothing that looks cached.
