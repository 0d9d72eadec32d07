"""Tests a real file system that fills up: a small tmpfs in the test's own mount namespace."""

import os
import subprocess
from pathlib import Path

import pytest

from checkpoints import files_under, names_in, normal, read_tensors, write_hf
from harness import need_tool, refused, shardkeep, unavailable

PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
PAGES = 64
INODES = 32
FORMATS = {
    "native": ["--layout", "dp=2"],
    "safetensors": ["--to", "safetensors"],
    "hf": ["--to", "hf", "--max-shard-size", 2 * PAGE_BYTES],
}
MODELS = {
    name: {f"w{i}": normal(4, PAGE_BYTES // 12, seed=2 * seed + i) for i in range(2)}
    for seed, name in enumerate(["old", "new"])
}


class Disk:
    def __init__(self, holder):
        # The command runs inside the namespace; the test looks in from outside.
        self.enter = [need_tool("nsenter"), "-t", holder, "-U", "-m", "--preserve-credentials"]
        self.enter.append(f"--wd=/proc/{holder}/cwd")
        self.root = Path(f"/proc/{holder}/cwd/disk")

    def save(self, model, format_name):
        return ["convert", model, "disk/work/target", *FORMATS[format_name], "--overwrite"]

    def fill(self, resource):
        """Uses up all blocks or all inodes, and returns the files that each hold one."""
        (self.root / "ballast").mkdir()
        files = []
        while getattr(os.statvfs(self.root), resource) > 0:
            files.append(self.root / "ballast" / str(len(files)))
            files[-1].write_bytes(b"x" if resource == "f_bfree" else b"")
        return files


@pytest.fixture
def mount():
    """Mounts a tmpfs on "disk".

    The mount lasts until the input of the shell that holds it is closed.
    """
    holders = []

    def mounted(inodes):
        Path("disk").mkdir()
        options = f"size={PAGES * PAGE_BYTES},nr_inodes={inodes}"
        script = f"mount -t tmpfs -o {options} tmpfs disk && echo mounted && cat"
        holder = subprocess.Popen(
            [need_tool("unshare"), "-rm", "sh", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        holders.append(holder)
        answer = holder.stdout.readline().strip()
        if answer != "mounted":
            unavailable(f"a tmpfs cannot be mounted in a private namespace here ({answer})")
        return Disk(holder.pid)

    yield mounted
    for holder in holders:
        holder.communicate()


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize(
    ("resource", "inodes"), [("f_bfree", 4 * PAGES), ("f_ffree", INODES)], ids=["blocks", "inodes"]
)
def test_every_amount_of_space_gives_a_whole_save_or_costs_nothing(
    mount, format_name, resource, inodes
):
    disk = mount(inodes)
    for name, tensors in MODELS.items():
        write_hf(name, tensors)
    shardkeep(*disk.save("old", format_name), under=disk.enter)
    work = disk.root / "work"
    before = files_under(work)

    ballast = disk.fill(resource)
    refused(*disk.save("new", format_name), under=disk.enter, saying=["disk is full", "disk/work"])
    while True:
        assert files_under(work) == before
        assert names_in(work) == ["target"]
        ballast.pop().unlink()
        result = shardkeep(*disk.save("new", format_name), under=disk.enter, status=None)
        if result.returncode == 0:
            break
        assert result.returncode == 2
        assert "disk is full" in result.stderr
    shardkeep("verify", "disk/work/target", under=disk.enter)
    assert read_tensors(work / "target") == MODELS["new"]
