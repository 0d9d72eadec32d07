"""Kills the example of a long run and starts it again, as a cluster would."""

import random
import re
import time
from pathlib import Path

from checkpoints import flip_bit, names_in, shards_of
from harness import BIN, HANG_SECONDS, report, run, shardkeep
from launching import by_hand, outputs

LOOP = BIN / "resumable_loop"


def newest_committed():
    steps = names_in("run") if Path("run").is_dir() else []
    return max((int(s[5:]) for s in steps if Path("run", s, "manifest").exists()), default=0)


def test_killed_loop_goes_on_from_its_latest_step_on_any_number_of_ranks(start):
    delays = random.Random(0)
    latest = 0
    for size in [4, 1, 3, 2, 5]:
        ranks = start(by_hand(size), "run", 10**9, program=LOOP)
        deadline = time.monotonic() + HANG_SECONDS
        while newest_committed() < latest + 30:
            assert all(process.poll() is None for process in ranks)
            assert time.monotonic() < deadline
            time.sleep(0.005)
        time.sleep(delays.uniform(0, 0.02))
        for process in ranks:
            process.kill()
        for process in ranks:
            process.wait()

        listing = report("list", "run")
        assert listing["latest"] >= latest + 30
        latest = listing["latest"]
        for entry in listing["steps"]:
            assert entry["state"] in ("complete", "unfinished")
            assert entry["state"] == "unfinished" or entry["stored_step"] == entry["step"]
        shardkeep("verify", "run")

    last = latest + 25
    for text in outputs(start(by_hand(3), "run", last, program=LOOP)):
        assert re.search(rf"went from step {latest} to {last}: correct", text), text
    shardkeep("verify", "--all", "run")


def test_loop_says_that_it_passes_over_a_damaged_step_and_saves_there_again():
    assert "from the beginning" in run("resumable_loop", "run", 30).stderr
    shard = Path(shards_of("run/step-00000030")[0])
    flip_bit(shard, shard.stat().st_size // 2)

    result = run("resumable_loop", "run", 30)
    assert "from step 20 to 30: correct" in result.stdout
    assert shard.name in result.stderr
    shardkeep("verify", "--all", "run")
    assert names_in("run") == ["step-00000020", "step-00000030"]


def test_run_is_verified_and_pruned_while_the_loop_goes_on(start):
    run("resumable_loop", "run", 500)  # This saves a step that pruning keeps.
    (loop,) = start([{}], "run", 10**9, program=LOOP)
    for _ in range(15):
        shardkeep("verify", "--all", "run")
        shardkeep("prune", "run", "--keep", 1, "--keep-every", 500)
    assert loop.poll() is None
