"""Helps a test to start ranks one by one, on loopback. See also the fixture `start`."""

import functools
import socket

from harness import HANG_SECONDS, run, unavailable


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def by_hand(size, port=None):
    """Returns each rank's variables, as a script without torchrun's agent sets them."""
    shared = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port or free_port()}
    return [shared | {"RANK": rank} for rank in range(size)]


def env_of(variables):
    """Returns a command prefix, for the `under` of `run`, that sets `variables`."""
    return ["env", *(f"{name}={value}" for name, value in variables.items())]


@functools.cache
def need_gloo():
    result = run("rank_worker", "meet", "join_ms=0", under=env_of(by_hand(2)[0]), status=2)
    if "built without Gloo" in result.stdout:
        unavailable("this build has no Gloo")


def outputs(processes, status=0):
    texts = [process.communicate(timeout=HANG_SECONDS)[0] for process in processes]
    assert [process.returncode for process in processes] == [status] * len(processes), texts
    return texts
