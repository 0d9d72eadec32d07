"""Watches a shardkeep process with strace, and makes its system calls fail."""

import re
import tempfile
from collections import Counter
from dataclasses import dataclass

from harness import need_tool, shardkeep, unavailable


@dataclass
class Call:
    name: str
    # The call's place, from 1, among its thread's calls of that name, as strace counts for `when`.
    number: int
    text: str

    def fault(self, effect):
        return f"{self.name}:{effect}:when={self.number}"


def on_rank(rank, wrapper):
    """Returns a prefix for `under` with which only `rank` of mpirun runs under `wrapper`."""
    choice = f'[[ $OMPI_COMM_WORLD_RANK == {rank} ]] || shift {len(wrapper)}; exec "$@"'
    return ["bash", "-c", choice, "bash", *wrapper]


def traced(*args, calls, inject=(), only_path=None, fd_paths=False, status=0, ranks=None, rank=0):
    """Runs shardkeep, and returns the result and the named system calls that it made.

    The result's `injected` counts the calls that were made to fail. Of several `ranks`, only `rank`
    is watched.
    """
    with tempfile.NamedTemporaryFile("r") as log:
        # A shell ignores SIGINT in its background jobs, and shardkeep would respect that.
        strace = ["env", "--default-signal=INT,TERM", need_tool("strace"), "-fqq", "-s0"]
        strace += ["-o", log.name, f"--trace={','.join('?' + name for name in calls)}"]
        strace += [f"--inject={fault}" for fault in inject]
        strace += ["-P", only_path.resolve()] if only_path else []
        strace += ["-y"] if fd_paths else []
        under = on_rank(rank, strace) if ranks else strace
        result = shardkeep(*args, under=under, status=None, ranks=ranks)
        lines = log.read().splitlines()
    if not lines and re.search("ptrace|PTRACE", result.stderr):
        unavailable("strace may not trace processes here")
    assert status in (None, result.returncode), result.stderr

    counts, made, latest = Counter(), [], {}
    for line in lines:
        if match := re.match(r"(\d+) +(\w+)\((.*)", line):
            thread, name, text = match.groups()
            counts[thread, name] += 1
            latest[thread] = Call(name, counts[thread, name], text)
            made.append(latest[thread])
        elif match := re.match(r"(\d+) +<\.\.\. \w+ resumed>(.*)", line):
            latest[match[1]].text += match[2]  # Another thread's call came in between.
    result.injected = sum("(INJECTED)" in line for line in lines)
    return result, made
