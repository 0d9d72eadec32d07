"""Tests the runner of the GPU pack on suites that pass, fail, crash and hang."""

import json
import os
import shlex
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from harness import HANG_SECONDS, ROOT

sys.path.append(str(ROOT / "scripts/lib"))
from gpu_check.main import select
from gpu_check.report import Report
from gpu_check.runner import Runner
from gpu_check.suite import JUNIT, STORAGE, Evidence, Part, Suite

PASSED = '<testcase name="good"/>'
FAILED = '<testcase name="bad"><failure/></testcase>'
SKIPPED = '<testcase name="idle"><skipped message="a.cc:1&#10;there is no GPU"/></testcase>'


def shell(name, script, evidence=Evidence.NONE, seconds=HANG_SECONDS, **options):
    return Suite(name, ["bash", "-c", script], seconds, evidence, **options)


def junit(name, cases, then="true"):
    return shell(name, f"echo '<suite>{cases}</suite>' >{JUNIT}; {then}", Evidence.TESTS)


def figures(name, unit="ms", **values):
    lines = (
        json.dumps({"figure": {"name": key, "values": each, "unit": unit, "note": ""}})
        for key, each in values.items()
    )
    return Suite(name, ["printf", r"%s\n", *lines], HANG_SECONDS, Evidence.FIGURES)


def run(*suites, part="one", is_rehearsal=False, listed=(), **options):
    report = Report(Path("out"), {"one": list(listed), "two": []}, is_rehearsal, "a run")
    Runner(report, 2, Path.cwd(), **options).run([Part(part, "", list(suites))])
    return report


def report_text():
    return Path("out/gpu-report.txt").read_text()


def stray(file):
    """Returns a command that leaves an orphan in a session of its own, and notes its id."""
    file = Path(file).absolute()
    return (
        f"(setsid bash -c 'echo $$ >{file}.new; mv {file}.new {file}; exec sleep 1000' &);"
        f"until [ -e {file} ]; do sleep 0.01; done"
    )


def is_running(file):
    return Path("/proc", Path(file).read_text().strip()).exists()


def wait_until(condition):
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_names_choose_parts_in_their_order_and_suites_by_wildcards():
    parts = [Part(name, "", [shell(each, "") for each in ["a1", "a2", "b"]]) for name in "pq"]

    def chosen(*names):
        return [f"{part.name}/{each.name}" for part in select(parts, names) for each in part.suites]

    assert chosen() == ["p/a1", "p/a2", "p/b", "q/a1", "q/a2", "q/b"]
    assert chosen("q/b", "p/a*", "q/a1", "q/b") == ["q/a1", "q/b", "p/a1", "p/a2"]
    with pytest.raises(LookupError, match="The parts are: p, q"):
        chosen("r")
    with pytest.raises(LookupError, match="'p/c'"):
        chosen("p", "p/c")


def test_each_kind_of_fault_is_named_and_hides_no_other_suite():
    faults = {
        "it died of SIGSEGV": shell("crash", "echo last words; kill -SEGV $$"),
        "it did not end within 0 s": shell("hang", "sleep 1000", seconds=0.1),
        "it exited with status 127": Suite("absent", ["no-such-tool"], 9, Evidence.NONE),
        "it exited with status 99": junit("sanitized", PASSED, then="exit 99"),
        "1 of its tests failed": junit("failing", PASSED + FAILED),
        "it skipped all of its tests": junit("idle", SKIPPED),
        "it ran no test": junit("empty", ""),
        "it measured nothing": shell("silent", "true", Evidence.FIGURES),
        "its output lacks '0 errors'": shell("unchecked", "true", phrases=("0 errors",)),
    }
    report = run(*faults.values(), junit("good", PASSED + SKIPPED))
    assert report.has_failure()
    assert report.summary().splitlines() == [
        "== Summary",
        "one: 1 of 10 suites passed; tests: 3 passed, 2 skipped",
        *(f"  FAILED {suite.name}: {fault}" for fault, suite in faults.items()),
        "two: NOT RUN",
    ]
    assert report_text().strip().endswith(report.summary())
    for line in ["| last words", "failed: bad", "skipped: idle: there is no GPU", "no-such-tool"]:
        assert line in report_text()
    assert "last words" in Path("out/gpu-log.txt").read_text()


def test_suite_for_more_gpus_neither_passes_nor_fails():
    mark = '<properties><property name="needs_more_gpus" value="4"/></properties>'
    for_four = SKIPPED.replace("</testcase>", f"{mark}</testcase>")
    report = run(junit("wide", for_four))
    assert not report.has_failure()
    assert "0 of 1 suites passed" in report.summary()
    assert "NOT RUN wide: it needs more GPUs" in report.summary()
    assert run(junit("mixed", for_four + SKIPPED)).has_failure()


def test_part_without_suites_fails():
    assert run().has_failure()


def test_suite_that_ends_leaves_no_process_and_no_file():
    assert not run(shell("leaver", f"{stray('orphan')}; touch {STORAGE}/large")).has_failure()
    assert not is_running("orphan")
    assert sorted(os.listdir()) == ["orphan", "out"]


def test_part_is_cut_off_and_says_what_never_started():
    run(*(shell(name, "sleep 1000") for name in "abc"), part_seconds=0.2)
    assert "one: 0 of 3 suites passed" in report_text()
    assert "FAILED c: its part ran out of time before it started" in report_text()


@pytest.mark.parametrize(
    ("number", "fault"),
    [(signal.SIGTERM, "the run was stopped"), (signal.SIGKILL, "it has not ended")],
)
def test_run_that_is_ended_leaves_a_whole_report_and_no_process(number, fault):
    script = f"""
        from pathlib import Path
        from gpu_check.report import Report
        from gpu_check.runner import Runner
        from gpu_check.suite import Evidence, Part, Suite

        commands = {{"first": "true", "second": {stray("orphan") + "; sleep 1000"!r}}}
        suites = [Suite(k, ["bash", "-c", v], 1000, Evidence.NONE) for k, v in commands.items()]
        report = Report(Path("out"), {{"one": list(commands)}}, False, "")
        Runner(report, 1, Path.cwd()).run([Part("one", "", suites)])
    """
    variables = os.environ | {"PYTHONPATH": str(ROOT / "scripts/lib"), "TMPDIR": os.getcwd()}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    with subprocess.Popen(command, env=variables, start_new_session=True) as runner:
        wait_until(Path("orphan").exists)
        os.killpg(runner.pid, number)
    wait_until(lambda: not is_running("orphan"))
    assert f"one: 1 of 2 suites passed\n  FAILED second: {fault}" in report_text()


def test_runs_add_up_and_a_later_pass_does_not_hide_a_failure():
    assert run(shell("flaky", "false"), shell("broken", "false")).has_failure()
    assert not run(shell("other", "true"), part="two").has_failure()
    assert run(shell("flaky", "true")).summary().splitlines()[1:] == [
        "one: 1 of 2 suites passed",
        "  flaky passed, but failed in an earlier run",
        "  FAILED broken: it exited with status 1",
        "two: 1 of 1 suites passed",
    ]
    assert sorted(os.listdir("out")) == ["gpu-log.txt", "gpu-report.txt", "gpu-results.jsonl"]


def test_figure_stands_beside_the_best_peer_of_any_run():
    ours = {"shardkeep-async, stall": [90, 99, 300]}
    assert "NOT COMPARED" in run(figures("ours", **ours)).summary()
    peers = {
        "pinned-copy, to the host": [100],
        "dcp-stager, stall": [200],
        "dcp-cache, stall": [90],
    }
    report = run(figures("peers", **peers))
    for line in [
        "beside pinned-copy, to the host: 100 ms; ratio 0.990; target at most 1.1: met",
        "beside dcp-cache, stall: 90 ms; ratio 1.100; target at most 1: MISSED",
    ]:
        assert line in report.summary()
    assert "shardkeep-async, stall: 99 ms (90 to 300)" in report_text()
    assert report.misses_target()
    assert not report.has_failure()
    assert not run(shell("unrelated", "true")).misses_target()


def test_summary_counts_suites_that_were_not_chosen():
    report = run(shell("a", "true"), listed="abc")
    assert "one: 1 of 3 suites passed, 2 NOT RUN" in report.summary()


def test_figure_of_a_suite_that_fails_meets_no_target():
    peer = figures("peer", **{"PyTorch's step": [100]})
    run(shell("peer", f"{shlex.join(peer.command)}; false", Evidence.FIGURES))
    assert "step: 90 ms; NOT COMPARED" in run(figures("ours", step=[90])).summary()
    assert "ratio 0.900; target at most 1: met" in run(peer).summary()


def test_rehearsal_judges_nothing_and_is_kept_apart():
    slow = figures("adam", "GB/s", **{"Adam in f32": [80], "device copy": [100]})
    assert not run(slow, is_rehearsal=True).misses_target()
    assert "Adam" not in run(shell("other", "true"), part="two").summary()
    assert "ratio 0.800; target at least 0.85: MISSED" in run(slow).summary()
