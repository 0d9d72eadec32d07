"""Tests jobs whose hosts vanish, restart their ranks or resolve their own names to loopback."""

import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

from harness import BIN, HANG_SECONDS, call, environment, need_tool, shardkeep
from hosts import Hosts, address
from launching import need_gloo, outputs
from training import train_arguments, write_run

PORT = 29500
QUICK = {"SHARDKEEP_HOST_TIMEOUT": 2}
# Debian maps a host's own name like this.
OWN_NAME_IS_LOOPBACK = "127.0.1.1 node0"


@pytest.fixture
def hosts(monkeypatch):
    need_gloo()
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)  # The Python tests set it to loopback.
    network = Hosts()
    yield network
    network.close()


@pytest.fixture
def launch(hosts, start):
    """Starts rank R on host `places[R]`, or not at all where that is None."""

    def launch_ranks(places, *args, program="rank_worker", **variables):
        shared = {"WORLD_SIZE": len(places), "MASTER_ADDR": "node0", "MASTER_PORT": PORT}
        ranks = []
        for rank, host in enumerate(places):
            if host is not None:
                enter, *words = hosts.on(host)
                own = shared | {"RANK": rank, "GROUP_RANK": host} | variables
                ranks += start([own], *words, BIN / program, *args, program=enter)
        return ranks

    return launch_ranks


@pytest.fixture
def torchrun(hosts):
    """Starts the agent of one of two hosts, with one rank that runs a shell script."""
    agents = []

    def start_agent(host, options, script):
        command = [need_tool("torchrun"), "--nnodes=2", *options, "--no-python"]
        agents.append(
            subprocess.Popen(
                [*hosts.on(host), *command, "bash", "-c", script, BIN / "rank_worker"],
                env=environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
        return agents[-1]

    yield start_agent
    for agent in agents:
        agent.terminate()  # The agent then ends its rank.
        agent.communicate()


def add_hosts(hosts, count):
    for _ in range(count):
        hosts.add()


def await_true(condition):
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def await_stop(process):
    await_true(lambda: re.search(r"\) [TZ] ", Path(f"/proc/{process.pid}/stat").read_text()))
    assert process.poll() is None, process.communicate()[0]


def connections(hosts, host):
    return call(*hosts.on(host), need_tool("ss"), "-Hti", "state", "established")


def await_greeted(hosts, host):
    """Returns when the host's rank has introduced itself to rank 0."""
    await_true(lambda: re.search(r"bytes_acked:\d\d", connections(hosts, host)))


def assert_lost(ranks, names):
    for text in outputs(ranks, status=2):
        assert re.search(f"rank {names} is lost: the host has not answered for 2 s", text), text


# The culprit stops, so that the others are in the call. Rank 10 is a grandchild of rank 0.
@pytest.mark.parametrize(("mode", "size", "culprit"), [("meet", 12, 10), ("ring", 4, 0)])
def test_vanished_host_is_named_by_all_other_ranks(hosts, launch, mode, size, culprit):
    add_hosts(hosts, 3)
    places = [0 if rank == 0 else 2 if rank == culprit else 1 for rank in range(size)]
    stream = ["after_ms=50", "bytes=1000000"] if mode == "ring" else []
    ranks = launch(places, mode, "fault=stop", f"culprit={culprit}", *stream, **QUICK)
    await_stop(ranks.pop(culprit))
    hosts.unplug(places[culprit])
    assert_lost(ranks, f"{culprit} on host 'node{places[culprit]}'")


def test_train_names_a_vanished_host_and_keeps_its_steps(hosts, launch):
    add_hosts(hosts, 3)
    write_run()
    arguments = train_arguments("train.steps=1000000", "parallel.layout=pp=2")
    ranks = launch([0, 1, 1, 2], *arguments, "--threads", 1, program="shardkeep", **QUICK)
    assert any(line.startswith("step 5/") for line in ranks[0].stdout)
    hosts.unplug(2)
    assert_lost(ranks[:3], "3 on host 'node2'")
    assert_lost(ranks[3:], "0 on host 'node0'")
    shardkeep("verify", "run")


def test_host_that_vanishes_while_the_ranks_join_is_named(hosts, launch):
    add_hosts(hosts, 3)
    ranks = launch([0, 1, 2, None], "meet", **QUICK)
    await_greeted(hosts, 1)
    await_greeted(hosts, 2)
    hosts.unplug(2)
    assert_lost(ranks[:2], "2 on host 'node2'")
    assert_lost(ranks[2:], "0 on host 'node0'")


def test_rank_0s_host_that_is_gone_before_the_ranks_join_is_named(hosts, launch):
    add_hosts(hosts, 2)
    hosts.unplug(0)
    ranks = launch([None, 1], "meet", TORCHELASTIC_USE_AGENT_STORE=True, **QUICK)
    assert f"node0 port {PORT}, where nothing has answered" in outputs(ranks, status=2)[0]


def test_host_that_reboots_is_named(hosts, launch):
    add_hosts(hosts, 3)
    ranks = launch([0, 1], "meet", "fault=stop", "culprit=1", SHARDKEEP_HOST_TIMEOUT=23)
    await_stop(ranks[1])
    # Data that is still under way would meet the reset before a probe does, as after an exit.
    await_true(lambda: "unacked:" not in connections(hosts, 0) + connections(hosts, 1))
    # Another host takes the address, and knows nothing of the connections.
    hosts.unplug(1)
    hosts.ip(2, f"address add {address(1)}/24 dev eth0")
    hosts.ip(0, "neighbor flush all")
    assert "rank 1 on host 'node1' is lost" in outputs(ranks[:1], status=2)[0]


def test_hosts_that_lose_only_each_other_give_up(hosts, launch):
    add_hosts(hosts, 3)
    # Ranks 9 and 10 are parent and child in the tree.
    ranks = launch([0] * 9 + [1, 2, 0], "meet", "fault=stop", "culprit=10", **QUICK)
    await_stop(ranks.pop(10))
    # TCP probes only a connection that is idle.
    await_true(lambda: "unacked" not in connections(hosts, 1))
    hosts.separate(1, 2)
    assert_lost(ranks, "10 on host 'node2'")


@pytest.mark.parametrize("size", [5, 30])
def test_no_rank_keeps_a_socket_for_each_other_one(hosts, launch, size):
    add_hosts(hosts, 2)
    ranks = launch([0] + [1] * (size - 1), "meet", "fault=stop", "culprit=0")
    await_stop(ranks[0])
    descriptors = Path(f"/proc/{ranks[0].pid}/fd").iterdir()
    count = sum(each.readlink().name.startswith("socket:") for each in descriptors)
    # It has two communicators and the watch, each with a connection to every child.
    assert count == 3 * min(size - 1, 8)


def test_ranks_that_are_late_or_stopped_outlast_the_host_timeout(hosts, launch):
    add_hosts(hosts, 2)
    pause = ["ring", "fault=stop", "culprit=0", "sleep_ms=0"]
    ranks = launch([None, 1], *pause, **QUICK)
    time.sleep(3)
    ranks += launch([0, None], *pause, **QUICK)
    await_stop(ranks[1])
    time.sleep(3)
    ranks[1].send_signal(signal.SIGCONT)
    outputs(ranks)


def test_rank_that_exits_is_not_taken_for_a_lost_host(hosts, launch):
    add_hosts(hosts, 2)
    ranks = launch([0, 1, 1], "meet", "fault=exit", "culprit=2")
    for text in outputs(ranks[:2], status=2):
        assert "rank 2 has exited" in text


def test_rank_0_is_reached_though_its_own_name_is_loopback_to_it(hosts, launch):
    hosts.add(OWN_NAME_IS_LOOPBACK)
    hosts.add("127.0.1.1 node1")
    outputs(launch([0, 0, 1, 1], "collectives"))


@pytest.mark.parametrize("store", [True, False])
def test_name_that_is_loopback_on_another_host_is_named(hosts, launch, store):
    hosts.add()
    hosts.add(OWN_NAME_IS_LOOPBACK)
    variables = {"LOCAL_WORLD_SIZE": 1, "TORCHELASTIC_USE_AGENT_STORE": store}
    ranks = launch([None, 1], "meet", **variables, **({} if store else QUICK))
    (text,) = outputs(ranks, status=2)
    assert "different hosts" in text
    assert "On host 'node1', rank 0's address 'node0' resolves to 127.0.1.1, a loopback" in text


def test_loopback_interface_is_refused_between_hosts(hosts, launch):
    add_hosts(hosts, 2)
    ranks = launch([0, 1], "meet", LOCAL_WORLD_SIZE=1, GLOO_SOCKET_IFNAME="lo")
    for text in outputs(ranks, status=2):
        assert "GLOO_SOCKET_IFNAME is 'lo'" in text


@pytest.mark.peer
def test_save_works_after_a_restart_that_only_one_host_counts(hosts, torchrun):
    hosts.add(OWN_NAME_IS_LOOPBACK)
    hosts.add("127.0.1.1 node1")
    # Rank 0 is ended while it waits, so that its port stays posted in the store. In the second
    # attempt it is late, so that rank 1 reads that first.
    script = """
        if mkdir tried-$RANK 2>/dev/null; then
          [ $RANK = 0 ] && exec "$0" meet
          sleep 1; exit 1
        fi
        echo "restarts: $TORCHELASTIC_RESTART_COUNT"
        [ $RANK = 0 ] && sleep 0.5
        exec "$0" save path=saved step=4"""
    options = ["--max-restarts=1", "--rdzv-backend=c10d", f"--rdzv-endpoint={address(0)}:{PORT}"]
    agents = [
        torchrun(host, [*options, f"--rdzv-conf=is_host={1 - host}"], script) for host in range(2)
    ]
    texts = outputs(agents)
    assert [re.findall(r"restarts: (\d)", text) for text in texts] == [["0"], ["1"]]
    shardkeep("verify", "saved")
