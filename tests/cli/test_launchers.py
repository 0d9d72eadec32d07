"""Tests real processes under torchrun, mpirun and the environment of srun, all on loopback."""

import contextlib
import os
import re
import signal
import socket
import sys
import time
from pathlib import Path

import pytest

from checkpoints import names_in, read_tensors, shards_of, small_model
from harness import BIN, HANG_SECONDS, need_tool, refused, run, shardkeep
from launching import by_hand, env_of, free_port, need_gloo, outputs

TIMEOUT_SECONDS = 1.5
# Seconds that a busy machine gets to notice a time-out and report it.
SLACK_SECONDS = 1.5


def by_srun(size, **more):
    shared = {
        "SLURM_JOB_ID": os.getpid(),
        "SLURM_NTASKS": 64,
        "SLURM_STEP_ID": 0,
        "SLURM_STEP_NUM_TASKS": size,
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "SLURM_STEP_NUM_NODES": 2,
    }
    return [shared | {"SLURM_PROCID": rank} | more for rank in range(size)]


def failures(processes, kind="timeout", within=TIMEOUT_SECONDS + SLACK_SECONDS):
    """Returns the messages of `processes`, which must all catch an Error of `kind` in time."""
    messages = []
    for text in outputs(processes, status=2):
        match = re.fullmatch(rf"rank \d+: {kind} after ([\d.]+) s: (.*)\n", text)
        assert match, text
        assert float(match[1]) < within, text
        messages.append(match[2])
    return messages


def all_ok(size):
    return [f"rank {rank}: ok" for rank in range(size)]


def lines(result):
    return sorted(result.stdout.splitlines())


def torchrun(size, *options):
    """Returns a command prefix, for the `under` of `run`, that starts `size` ranks with torchrun.

    It sets the agent's address, which would otherwise be the host's name.
    """
    need_gloo()
    local = ["--local-addr=127.0.0.1", "--no-python"]
    return [need_tool("torchrun"), f"--nproc-per-node={size}", *local, *options]


def listening_addresses(process):
    """Returns the addresses on which `process` listens, in the kernel's hexadecimal notation."""
    sockets = set()
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            sockets.add(str(descriptor.readlink()))
    tables = [path for name in ["tcp", "tcp6"] if (path := Path("/proc/net", name)).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [r[1].split(":")[0] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in sockets]


def await_listening(process):
    deadline = time.monotonic() + HANG_SECONDS
    while not (addresses := listening_addresses(process)):
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return addresses


@pytest.mark.peer
@pytest.mark.parametrize("options", [[], ["--standalone"]], ids=["default", "standalone"])
def test_torchrun_saves_and_mpirun_loads_on_another_number_of_ranks(options):
    saved = run("rank_worker", "save", "path=saved", "step=7", under=torchrun(4, *options))
    assert lines(saved) == all_ok(4)
    assert len(shards_of("saved")) == 4
    assert lines(run("rank_worker", "load", "path=saved", "step=7", ranks=3)) == all_ok(3)


@pytest.mark.peer
def test_commands_follow_each_other_under_torchrun_and_an_error_is_printed_once(source):
    script = f'"$0" convert {source} out --to shardkeep && "$0" verify out && "$0" verify absent'
    result = shardkeep(under=[*torchrun(3), "bash", "-c", script], status=1)
    assert (result.stdout.count("Wrote"), result.stdout.count("OK")) == (1, 1)
    assert len(re.findall("shardkeep: error: .*absent", result.stderr)) == 1
    assert read_tensors("out") == small_model()


@pytest.mark.peer
def test_torchrun_restarts_a_job_that_died_while_joining():
    # Without the restart count, as between hosts, the second attempt finds what the first one
    # posted.
    script = """
        attempt=$TORCHELASTIC_RESTART_COUNT
        unset TORCHELASTIC_RESTART_COUNT
        case $attempt$RANK in
          02) sleep 1; exit 1 ;;
          10) sleep 0.5 ;;
        esac
        exec "$0" meet job=$attempt"""
    launcher = torchrun(3, "--max-restarts=1", f"--master-port={free_port()}")
    said = lines(run("rank_worker", under=[*launcher, "bash", "-c", script]))
    # torchrun ends the first attempt rank by rank, and rank 1 may have time to notice.
    assert [line for line in said if "lost rank 0 while" not in line] == all_ok(3)


def test_srun_saves_and_loads(start):
    outputs(start(by_srun(4), "save", "path=saved", "step=3"))
    assert len(shards_of("saved")) == 4
    outputs(start(by_srun(3, SLURM_STEP_ID=1), "load", "path=saved", "step=3"))
    texts = outputs(start(by_srun(2), "verify", "saved", program=BIN / "shardkeep"))
    assert ["OK" in text for text in texts] == [True, False]


def test_command_in_a_batch_script_is_alone(native):
    batch = ["SLURM_JOB_ID=1", "SLURM_NTASKS=8", "SLURM_PROCID=0", "MASTER_ADDR=127.0.0.1"]
    result = shardkeep("verify", native, under=["env", *batch, "LD_DEBUG=files"])
    assert "OK" in result.stdout
    assert "libc.so" in result.stderr
    assert "libgloo" not in result.stderr


def test_command_refuses_half_an_environment(native):
    half = ["env", "RANK=0", "WORLD_SIZE=2"]
    refused("verify", native, under=half, saying=["MASTER_ADDR", "SHARDKEEP_ALONE"])
    shardkeep("verify", native, under=[*half, "SHARDKEEP_ALONE=1"])


def test_command_passes_its_timeout_to_the_join(native):
    need_gloo()
    first = env_of(by_hand(2)[0])
    refused(
        "verify",
        native,
        "--timeout",
        0.2,
        under=first,
        saying=["rank 1 of 2", "0.2 s", "use --timeout"],
    )


PYTHON_PARENT = [
    sys.executable,
    "-c",
    "import subprocess, sys; exit(subprocess.call(sys.argv[1:]))",
]
SHELL_PARENT = ["sh", "-c", '"$@"; exit', "sh"]


def test_command_that_one_rank_runs_says_why_it_waits_and_for_how_long(start, native):
    def verify(variables, *parents):
        program, *words = [*parents, BIN / "shardkeep", "verify", native]
        return start([variables], *words, program=program)[0]

    wrapped, scripted = by_hand(2), by_hand(2)
    waiting = [
        verify(wrapped[0], *SHELL_PARENT),
        verify(scripted[1], *PYTHON_PARENT, *SHELL_PARENT),
    ]
    alone = verify(by_hand(2)[0] | {"MASTER_ADDR": "localhost"})
    notes = [process.stdout.readline() for process in [*waiting, alone]]
    outputs([verify(wrapped[1]), verify(scripted[0]), *waiting])
    for note, rank, seconds in zip(notes, [0, 1, 0], [1800, 30, 1800], strict=True):
        assert re.search(f"rank {rank} is waiting up to {seconds} s .* SHARDKEEP_ALONE=1", note)
    assert re.search("'localhost' resolves to .*, a loopback address", notes[2])
    alone.send_signal(signal.SIGINT)
    outputs([alone], status=-signal.SIGINT)


def test_child_of_an_mpi_rank_is_refused_and_leaves_the_job_alone(native):
    script = """if True:
        import ctypes, os, subprocess, sys
        mpi = ctypes.CDLL("libmpi.so", ctypes.RTLD_GLOBAL)
        mpi.MPI_Init(None, None)
        if os.environ["OMPI_COMM_WORLD_RANK"] == "1":
            assert subprocess.run(sys.argv[1:]).returncode == 2
            subprocess.run(sys.argv[1:], env=os.environ | {"SHARDKEEP_ALONE": "1"}, check=True)
        mpi.MPI_Finalize()"""
    result = shardkeep("verify", native, ranks=2, under=[sys.executable, "-c", script])
    assert re.search("itself rank 1 of an MPI job.*SHARDKEEP_ALONE=1", result.stderr)
    assert result.stdout.count("OK") == 1


def test_wrapper_on_every_rank_of_mpirun_shares_the_work(native):
    result = shardkeep("verify", native, ranks=2, under=PYTHON_PARENT)
    assert result.stdout.count("OK") == 1


def test_timeout_holds_while_mpi_starts(native):
    script = f'[ $OMPI_COMM_WORLD_RANK = 1 ] && exec sleep {HANG_SECONDS}; exec "$@"'
    under = ["sh", "-c", script, "sh"]
    saying = ["rank 0 waited 0.2 s", "SHARDKEEP_ALONE=1"]
    refused("verify", native, "--timeout", 0.2, ranks=2, under=under, saying=saying)


# Twenty ranks make a tree of three levels.
@pytest.mark.parametrize("size", [2, 20])
def test_collectives_splits_and_duplicates_under_gloo(start, size):
    assert [text.strip() for text in outputs(start(by_hand(size), "collectives"))] == all_ok(size)


def test_collectives_splits_and_duplicates_under_mpi():
    assert lines(run("rank_worker", "collectives", ranks=4)) == all_ok(4)


@pytest.mark.large
def test_message_over_two_gibibytes_under_gloo(start):
    outputs(start(by_hand(2), "large"))


def test_asynchronous_save_beside_collectives_under_gloo(start):
    outputs(start(by_hand(4), "overlap", "path=saved", "step=5"))
    outputs(start(by_hand(2), "load", "path=saved", "step=5"))


def test_asynchronous_save_beside_collectives_under_mpi():
    assert lines(run("rank_worker", "overlap", "path=saved", "step=5", ranks=4)) == all_ok(4)
    assert lines(run("rank_worker", "load", "path=saved", "step=5", ranks=2)) == all_ok(2)


@pytest.mark.parametrize("asynchronous", [0, 1], ids=["blocking", "async"])
@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("fault", ["throw", "exit", "stop"])
def test_rank_that_fails_in_a_save_gives_all_others_an_error(start, fault, culprit, asynchronous):
    outputs(start(by_hand(4), "save", "path=saved", "step=1"))
    manifest = Path("saved/manifest").read_bytes()

    options = [f"fault={fault}", f"culprit={culprit}", f"async={asynchronous}"]
    if fault == "stop":  # The other faults must show without the help of a time-out.
        options.append(f"timeout_ms={TIMEOUT_SECONDS * 1000:.0f}")
    ranks = start(by_hand(4), "save", "path=saved", "step=2", *options)
    if fault != "throw":
        del ranks[culprit]
    cause = {"throw": ": injected failure", "exit": " has exited", "stop": " is stuck"}[fault]
    for message in failures(ranks, "error" if fault == "throw" else "timeout"):
        assert f"rank {culprit}{cause}" in message

    assert Path("saved/manifest").read_bytes() == manifest
    shardkeep("verify", "saved")
    outputs(start(by_hand(2), "load", "path=saved", "step=1"))


@pytest.mark.parametrize("culprit", [0, 2])
def test_rank_that_wakes_up_too_late_commits_nothing(start, culprit):
    late = ["fault=sleep", f"culprit={culprit}", "sleep_ms=2000", "timeout_ms=1000"]
    for message in failures(start(by_hand(4), "save", "path=saved", *late), within=HANG_SECONDS):
        assert f"rank {culprit} is stuck" in message
    assert "saved" not in names_in(".") or "manifest" not in names_in("saved")


@pytest.mark.parametrize(("fault", "cause"), [("exit", "has exited"), ("stop", "is stuck")])
def test_rank_in_another_branch_of_the_tree_is_named(start, fault, cause):
    timeout = f"timeout_ms={TIMEOUT_SECONDS * 1000:.0f}"
    ranks = start(by_hand(12), "meet", f"fault={fault}", "culprit=10", timeout)
    del ranks[10]
    for message in failures(ranks):
        assert f"rank 10 {cause}" in message


@pytest.mark.parametrize(
    ("fault", "culprit", "cause"),
    [
        ("throw", 3, "rank 3: injected failure"),
        ("exit", 0, "rank 0 has exited"),
        ("exit", 3, "rank 3 has exited"),
        ("stop", 3, "rank 3(, which)? is stuck|, which is stuck, slow or waiting for another"),
    ],
)
def test_rank_that_fails_while_it_serves_others_gives_them_an_error(start, fault, culprit, cause):
    options = [f"fault={fault}", f"culprit={culprit}"]
    if fault == "stop":  # The other faults must show without the help of a time-out.
        options.append(f"timeout_ms={TIMEOUT_SECONDS * 1000:.0f}")
    ranks = start(by_hand(5), "serve", "path=saved", *options)
    if fault != "throw":
        del ranks[culprit]
    for message in failures(ranks, "error" if fault == "throw" else "timeout"):
        assert re.search(cause, message)


def test_rank_that_hangs_while_it_serves_others_ends_an_mpi_job():
    hang = ["fault=stop", "culprit=1", "timeout_ms=500"]
    result = run("rank_worker", "serve", "path=saved", *hang, ranks=3, status=2)
    assert re.search("timeout.*waited 0.5 s", result.stdout)


def test_waiting_for_a_slow_rank_leaves_the_cores_free(start):
    outputs(start(by_hand(3), "meet", "fault=sleep", "culprit=2", "sleep_ms=1000"))


def test_timeout_on_a_duplicate_does_not_block_the_end_of_mpi():
    hang = ["fault=sleep", "culprit=0", f"sleep_ms={HANG_SECONDS * 1000}", "timeout_ms=200"]
    result = run("rank_worker", "meet", *hang, ranks=2, status=2)
    assert "rank 1: timeout" in result.stdout


def test_exception_outside_a_collective_call_is_printed_and_ends_an_mpi_job():
    result = run("rank_worker", "unwind", "fault=throw", "culprit=1", ranks=3, status=2)
    assert "injected failure" in result.stdout
    assert "timeout" not in result.stdout


def test_ranks_in_different_calls_get_an_error(start):
    for message in failures(start(by_hand(3), "mismatch"), within=HANG_SECONDS):
        assert "ranks 0 and 2 are in different collective calls" in message


@pytest.mark.parametrize("size", [2, 5])
def test_transfers_under_gloo(start, size):
    assert [text.strip() for text in outputs(start(by_hand(size), "transfers"))] == all_ok(size)


def test_transfers_under_mpi():
    assert lines(run("rank_worker", "transfers", ranks=5)) == all_ok(5)


@pytest.mark.large
def test_transfer_over_two_gibibytes_under_gloo(start):
    outputs(start(by_hand(2), "large", "channel=1"))


@pytest.mark.large
def test_transfer_over_two_gibibytes_under_mpi():
    assert lines(run("rank_worker", "large", "channel=1", ranks=2)) == all_ok(2)


LATE = ["ring", "fault=sleep", "culprit=1", "sleep_ms=600"]


def test_waiting_for_a_transfer_leaves_the_cores_free_under_gloo(start):
    outputs(start(by_hand(2), *LATE))


def test_waiting_for_a_transfer_leaves_the_cores_free_under_mpi():
    assert lines(run("rank_worker", *LATE, ranks=2)) == all_ok(2)


@pytest.mark.parametrize("when", [[], ["after_ms=100", "bytes=20000000"]], ids=["before", "amid"])
@pytest.mark.parametrize(("fault", "cause"), [("exit", "1 has exited"), ("stop", "rank 1, which")])
def test_peer_that_dies_or_hangs_is_named_under_gloo(start, fault, cause, when):
    timeout = ["timeout_ms=500"] if fault == "stop" else []
    ranks = start(by_hand(2), "ring", f"fault={fault}", "culprit=1", *timeout, *when)
    assert cause in failures(ranks[:1])[0]


@pytest.mark.parametrize("when", [[], ["after_ms=100", "bytes=20000000"]], ids=["before", "amid"])
def test_peer_that_hangs_is_named_and_ends_an_mpi_job(when):
    hang = ["fault=stop", "culprit=1", "timeout_ms=500", *when]
    result = run("rank_worker", "ring", *hang, ranks=2, status=2)
    assert re.search("rank 0: timeout.*waited 0.5 s to exchange data with rank 1", result.stdout)


def test_peer_that_throws_is_named_without_a_timeout_under_mpi():
    result = run("rank_worker", "ring", "fault=throw", "culprit=1", ranks=2, status=2)
    assert re.search("rank 0: timeout.*rank 1 has exited or given up", result.stdout)


# Up to 32,768 bytes travel in one message with their size.
@pytest.mark.parametrize(("size", "extra"), [(9, -9), (32768, 1), (32769, -1), (32769, 1)])
def test_transfer_of_another_size_is_an_error_under_gloo(start, size, extra):
    receiver, _ = start(by_hand(2), "ring", f"bytes={size}", "culprit=1", f"extra={extra}")
    assert (
        f"rank 1 sends {size + extra} bytes where rank 0 expects {size}" in failures([receiver])[0]
    )


@pytest.mark.parametrize("extra", [-1, 1])
def test_transfer_of_another_size_is_an_error_under_mpi(extra):
    wrong = ["bytes=100", "culprit=1", f"extra={extra}"]
    result = run("rank_worker", "ring", *wrong, ranks=2, status=2)
    assert f"rank 1 sends {100 + extra} bytes where rank 0 expects 100" in result.stdout


def test_cancelled_transfers_never_happen_under_gloo(start):
    outputs(start(by_hand(2), "cancel"))


def test_cancelled_transfers_never_happen_under_mpi():
    # Rank 1 has lost its peer, so it leaves without ending MPI, and mpirun's status says so.
    result = run("rank_worker", "cancel", ranks=2, status=None)
    assert "rank 1: ok" in lines(result), result.stderr
    assert "wrong result" not in result.stderr


def test_rank_that_never_starts_is_named_by_all(start):
    ranks = by_hand(4)
    patient = start(ranks[:2], "meet")
    await_listening(patient[0])
    hasty = start(ranks[3:], "meet", "join_ms=1000")
    for message in failures(patient + hasty, within=HANG_SECONDS):
        assert "rank 2 of 4 did not join" in message


def test_rank_0_that_never_starts_is_named(start):
    (message,) = failures(start(by_hand(2)[1:], "meet", "join_ms=300"))
    assert "did not reach rank 0 at 127.0.0.1" in message


def test_ranks_that_contradict_each_other_are_refused(start):
    port = free_port()
    ranks = start([by_hand(3, port)[0], by_hand(2, port)[1]], "meet")
    for message in failures(ranks, "error", within=HANG_SECONDS):
        assert "rank 1 of 2" in message
    first, second, _ = by_hand(3, port)
    for message in failures(start([first, second, second], "meet"), "error", within=HANG_SECONDS):
        assert "a second rank 1" in message


def limited(start, ranks, culprit, limit):
    """Starts `ranks`, of which `culprit` runs under `ulimit` with the arguments `limit`."""
    script = f'[ $RANK != {culprit} ] || ulimit {limit}; exec "$0" meet'
    return start(ranks, "-c", script, BIN / "rank_worker", program="bash")


# These run out while the ranks join, when the first tree is made, and when it is duplicated.
@pytest.mark.parametrize(("size", "culprit", "limit"), [(9, 0, 14), (3, 2, 8), (9, 0, 21)])
def test_limit_on_descriptors_is_named_by_all(start, size, culprit, limit):
    for text in outputs(limited(start, by_hand(size), culprit, f"-n {limit}"), status=2):
        assert re.search(f"rank {culprit}.*the limit of {limit} open files.*'ulimit -n \\d+'", text)


def test_soft_limit_on_descriptors_is_raised(start):
    outputs(limited(start, by_hand(9), 0, "-S -n 14"))


def test_port_that_is_taken_is_an_error(start):
    with socket.create_server(("127.0.0.1", 0)) as rival:
        ranks = start(by_hand(2, rival.getsockname()[1]), "meet", "join_ms=300")
        assert "SHARDKEEP_PORT" in failures(ranks[:1], "error")[0]
        assert "did not reach rank 0" in failures(ranks[1:])[0]


@pytest.mark.parametrize("differing", ["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"])
def test_two_jobs_on_one_port_do_not_mix(start, differing):
    ranks = by_hand(2)
    one, two = ([each | {differing: job} for each in ranks] for job in [1, 2])
    processes = start(one[:1], "meet", "job=1")
    await_listening(processes[0])
    processes += start(two, "meet", "job=2")
    time.sleep(0.5)  # This lets the other job's rank 1 connect first.
    outputs(processes + start(one[1:], "meet", "job=1"))


def test_loopback_job_listens_only_there_and_ignores_a_silent_caller(start):
    ranks = by_hand(2)
    first = start(ranks[:1], "meet")
    assert await_listening(first[0]) == ["0100007F"]
    with socket.create_connection(("127.0.0.1", ranks[0]["MASTER_PORT"])):
        outputs(first + start(ranks[1:], "meet"))
