"""Whenever a save is killed or fails, its target is the whole old checkpoint or the whole new one.

strace stops the process on entering a system call. What is on disk changes only in the calls
below, so stopping at each of them in turn leaves every state that a kill can leave.
"""

import json
import re
import shutil
import signal
from pathlib import Path

import pytest

import reference_reader
from checkpoints import (
    files_under,
    names_in,
    read_tensors,
    shards_of,
    small_model,
    write_hf,
)
from harness import refused, shardkeep, ulimit
from tracing import traced

pytestmark = pytest.mark.slow

RENAMES = ["rename", "renameat", "renameat2"]
ALLOCATING = ["openat", "mkdir", "mkdirat", "fallocate", "pwrite64", "ftruncate", "fsync", "linkat"]
CHANGING = [
    *ALLOCATING,
    *RENAMES,
    *["link", "unlink", "unlinkat", "rmdir", "chmod", "fchmodat", "chown", "fchownat", "write"],
]
FORMATS = {
    "native": ["--layout", "dp=2"],
    "safetensors": ["--to", "safetensors"],
    "hf": ["--to", "hf", "--max-shard-size", "500"],
}
UNRELATED = {"notes.txt": b"keep me", "logs/train.log": b"and me"}
SAME_FORMAT = [(name, name) for name in FORMATS]
OVERWRITES = [*SAME_FORMAT, ("native", "hf"), ("hf", "native")]
TARGET = Path("work/target")


class Save:
    """A save in the format `new` over a checkpoint in the format `old`, or over nothing."""

    def __init__(self, old, new):
        self.versions = {"old": small_model(1), "new": small_model(2)}
        for version, tensors in self.versions.items():
            write_hf(version, tensors, version=version)
        self.new = new
        # strace numbers calls by thread, so a number always means the same call only with one
        # thread.
        self.command = ["convert", "new", TARGET, *FORMATS[new], "--threads", 1]
        self.command += ["--overwrite"] if old else []
        self.unrelated = UNRELATED if old in ("native", "hf") else {}
        Path("start").mkdir()
        if old:
            shardkeep("convert", "old", "start/target", *FORMATS[old])
        for name, data in self.unrelated.items():
            Path("start/target", name).parent.mkdir(exist_ok=True)
            Path("start/target", name).write_bytes(data)
        self.reset()

    def reset(self):
        shutil.rmtree("work", ignore_errors=True)
        shutil.copytree("start", "work")

    def rehearse(self, calls, **launch):
        """Returns the calls that change something, and notes what a clean save leaves."""
        _, made = traced(*self.command, calls=calls, **launch)
        assert self.survivor() == "new"
        self.clean_listing = self.listing()
        self.reset()
        return [call for call in made if call.name != "openat" or "O_CREAT" in call.text]

    def listing(self):
        paths = (str(path) for path in Path("work").rglob("*"))
        return sorted("shard" if "/target/shard-" in path else path for path in paths)

    def survivor(self):
        """Checks that the target is whole, and returns which version it is."""
        shardkeep("verify", TARGET)
        for name, data in self.unrelated.items():
            assert (TARGET / name).read_bytes() == data
        tensors = read_tensors(TARGET)
        (version,) = (name for name, each in self.versions.items() if each == tensors)
        if (TARGET / "manifest").exists():
            assert not list(TARGET.glob("model*"))
            config = reference_reader.read(TARGET).objects["files/config.json"]
            assert json.loads(config)["version"] == version
        elif TARGET.is_dir():
            assert not shards_of(TARGET)
            assert json.loads((TARGET / "config.json").read_text())["version"] == version
        return version

    def assert_next_save_clears_up(self, *options):
        shardkeep(*self.command, *options)
        assert read_tensors(TARGET) == self.versions["new"]
        assert self.listing() == self.clean_listing

    def run_with(self, call, effect, **options):
        print(f"{effect} at {call}")  # pytest shows this after a failure.
        self.reset()
        result, _ = traced(*self.command, calls=[call.name], inject=[call.fault(effect)], **options)
        return result


@pytest.mark.parametrize(("old", "new"), [*((None, name) for name in FORMATS), *OVERWRITES])
def test_real_syncs_surround_the_commit(old, new):
    """The C++ tests simulate their disk, so they cannot show that real syncs are made."""
    save = Save(old, new)
    _, calls = traced(*save.command, calls=["pwrite64", "fsync", *RENAMES], fd_paths=True)

    def path_of(call):
        if call.name in RENAMES:
            return Path(re.findall(r'"(.*?)"', call.text)[1]).resolve()
        return Path(re.match(r"\d+<(.*?)>", call.text)[1])

    events = [(call.name, path_of(call)) for call in calls]
    places = [TARGET.resolve(), TARGET.resolve() / "manifest"]
    commit = max(i for i, (name, path) in enumerate(events) if name in RENAMES and path in places)
    last_writes = {path: i for i, (name, path) in enumerate(events) if name == "pwrite64"}
    assert last_writes
    for path, i in last_writes.items():
        assert ("fsync", path) in events[i:commit]
        # The files that are left out here get renamed.
        if new != "safetensors" and not path.name.startswith("pending"):
            assert ("fsync", path.parent) in events[i:commit]
    assert ("fsync", events[commit][1].parent) in events[commit:]


@pytest.mark.parametrize(("old", "new"), OVERWRITES)
def test_killed_overwrite_leaves_the_old_checkpoint_or_the_new(old, new):
    save = Save(old, new)
    survivors = set()
    for call in save.rehearse(CHANGING):
        save.run_with(call, "signal=KILL", status=-signal.SIGKILL)
        survivors.add(save.survivor())
        save.assert_next_save_clears_up()
    assert survivors == {"old", "new"}


@pytest.mark.parametrize("new", ["native", "hf"])
@pytest.mark.parametrize("rank", [0, 1])
def test_one_killed_rank_ends_the_job_and_leaves_the_old_checkpoint_or_the_new(new, rank):
    save = Save(new, new)
    survivors = set()
    # Open MPI makes none of these system calls for itself.
    for call in save.rehearse(["pwrite64", "fsync", *RENAMES], ranks=2, rank=rank):
        save.run_with(call, "signal=KILL", status=128 + signal.SIGKILL, ranks=2, rank=rank)
        survivors.add(save.survivor())
        save.assert_next_save_clears_up()
    # Rank 0 commits, but not before rank 1 has finished.
    assert survivors == ({"old", "new"} if rank == 0 else {"old"})


@pytest.mark.parametrize("new", FORMATS)
def test_killed_first_save_leaves_everything_or_no_checkpoint(new):
    save = Save(None, new)
    outcomes = set()
    for call in save.rehearse(CHANGING):
        save.run_with(call, "signal=KILL", status=-signal.SIGKILL)
        committed = shardkeep("inspect", TARGET, status=None).returncode == 0
        outcomes.add(committed)
        if committed:
            assert save.survivor() == "new"
            save.assert_next_save_clears_up("--overwrite")
        else:
            assert new == "native" or not TARGET.exists()
            assert shardkeep("verify", TARGET, status=None).returncode in (1, 2)
            save.assert_next_save_clears_up()
    assert outcomes == {False, True}


@pytest.mark.parametrize(("old", "new"), SAME_FORMAT)
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "term"])
def test_interrupted_save_removes_what_it_wrote(old, new, stop):
    save = Save(old, new)
    first_file = save.rehearse(["openat"])[0]
    result = save.run_with(first_file, f"signal={stop.name}", status=-stop)
    assert "interrupted" in result.stderr
    assert files_under("work") == files_under("start")
    assert names_in("work") == ["target"]


@pytest.mark.parametrize(("old", "new"), [*SAME_FORMAT, ("native", "hf")])
def test_full_disk_is_reported_and_spares_the_old_checkpoint(old, new):
    save = Save(old, new)
    calls = save.rehearse(ALLOCATING + RENAMES)
    (commit,) = (
        i
        for i, call in enumerate(calls)
        if call.name in RENAMES and re.search('/(target|manifest)"', call.text)
    )
    for i, call in enumerate(calls):
        result = save.run_with(call, "error=ENOSPC", status=None)
        assert result.injected
        if i <= commit:
            assert result.returncode == 2
            assert "disk is full" in result.stderr
            assert files_under("work") == files_under("start")
            assert names_in("work") == ["target"]
        else:
            assert result.returncode in (0, 2)
            assert save.survivor() in (["new"] if result.returncode == 0 else ["old", "new"])


@pytest.mark.parametrize(("old", "new"), SAME_FORMAT)
def test_file_size_limit_is_an_error_and_not_a_signal(old, new):
    save = Save(old, new)
    refused(*save.command, under=ulimit("-f", 0), saying=["ulimit -f"])
    assert files_under("work") == files_under("start")


@pytest.mark.parametrize("new", FORMATS)
def test_first_save_works_where_rename_takes_no_flags(new):
    save = Save(None, new)
    save.rehearse(["renameat2"])
    traced(*save.command, calls=["renameat2"], inject=["renameat2:error=EINVAL"])
    assert save.survivor() == "new"
    assert save.listing() == save.clean_listing


@pytest.mark.parametrize(("old", "new"), OVERWRITES)
def test_overwrite_is_refused_only_if_it_needs_an_exchange_that_is_missing(old, new):
    save = Save(old, new)
    needs_exchange = "hf" in (old, new)
    result, _ = traced(
        *save.command,
        calls=["renameat2"],
        inject=["renameat2:error=EINVAL"],
        status=2 if needs_exchange else 0,
    )
    assert save.survivor() == ("old" if needs_exchange else "new")
    assert ("new path" in result.stderr) == needs_exchange
    assert names_in("work") == ["target"]
