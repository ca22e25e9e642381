"""The budget's flags and its command, with real launchers."""

import sys

import pytest

from support.sandbox import BACKENDS

UNTIL_TOLD = """
n=$TORCHELASTIC_RESTART_COUNT; echo "up $n of $TORCHELASTIC_MAX_RESTARTS"
until [ -e end-$n ]; do sleep 0.05; done; exit $(cat end-$n)
"""


def end(sandbox, attempt, status):
    sandbox.script(str(status), "draft").rename(sandbox.folder / f"end-{attempt}")


def test_a_raise_a_renewal_and_a_status_that_declines(sandbox):
    job = sandbox.start("--renew-after=1s", "--no-restart-status=64, 78", "--no-python", "sh", "-c", UNTIL_TOLD)
    job.wait_for_output("up 0 of 0")
    assert sandbox.command("budget", "--max-restarts=1").stdout.endswith(" has 1 restart left.\n")

    end(sandbox, 0, 1)
    job.wait_for(lambda: "so it has 1 restart left again" in job.stderr, "the renewal")
    end(sandbox, 1, 1)
    job.wait_for_output("up 2 of 2")
    end(sandbox, 2, 78)
    assert [each["result"] for each in job.finish(78).acted_on][-1] == "asked_not_to_restart"


REPEATS = """
import os, sys
from pathlib import Path
import torch, torch.distributed as dist

backend = sys.argv[1]
os.environ.update(NCCL_HOSTID=os.environ["RANK"], NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_NET="Socket")
dist.init_process_group(backend)
saved, ones = Path("checkpoint.pt"), torch.ones(1, device="cuda" if backend == "nccl" else "cpu")
first = torch.load(saved) if saved.exists() else 0
for step in range(first, 20):
    dist.all_reduce(ones)
    if step % 4 == 0 and step > first and dist.get_rank() == 0:
        torch.save(step, saved)
    dist.all_reduce(ones)
    ones.item()
    if step == 10 and dist.get_rank() == 1:
        raise ValueError("bad sample")
dist.destroy_process_group()
"""
FLAGS = ["--nproc-per-node=2", "--max-restarts=9", "--max-backoff=0"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_bad_sample_after_a_checkpoint_ends_the_job_at_the_third_time(sandbox, backend):
    job = sandbox.run(*FLAGS, "--max-repeats=3", sandbox.script(REPEATS), backend, status=1)

    assert [each["repeats"] for each in job.acted_on] == [1, 1, 3]
    assert "failed: the same failure has come 3 times in a row with no progress between" in job.stderr


# Every attempt fails at the same line, with the same message, after three new steps.
GETS_ON = """
import sys
from pathlib import Path
{imports}
saved = Path("checkpoint")
done = [{load} if saved.exists() else 0]
for {counter} in range(done[0], done[0] + 3):
    done[0] += 1
    {save}
if done[0] < 9:
    {fail}
"""
# Our thread begins to watch for saves at its next poll.
WATCHED_TORCH = "import time, torch\nwhile torch.serialization._package_registry[0][0] > 0: time.sleep(0.01)"
BY_HAND = {"imports": "", "load": "int(saved.read_text())", "save": "saved.write_text(str(done[0]))", "counter": "step"}
BY_TORCH = {
    "imports": WATCHED_TORCH,
    "load": "int(torch.load(saved))",
    "save": "torch.save(torch.tensor(done[0]), saved)",
    "counter": "_",
}


@pytest.mark.parametrize(
    ("how", "fail"),
    [(BY_HAND, "raise MemoryError"), (BY_HAND, "sys.exit(3)"), (BY_TORCH, "raise MemoryError")],
    ids=["its_counter", "its_counter_at_an_exit", "its_saves"],
)
def test_a_script_that_gets_on_between_its_failures_is_let_finish(sandbox, how, fail):
    job = sandbox.run("--max-restarts=9", "--max-repeats=2", sandbox.script(GETS_ON.format(fail=fail, **how)))

    assert [each["repeats"] for each in job.acted_on] == [1, 1]


def test_a_save_that_keeps_failing_is_no_progress(sandbox):
    script = sandbox.script(f"{WATCHED_TORCH}\ntorch.save([torch.ones(1), lambda: 0], 'checkpoint')")

    assert (
        "the same failure has come 2 times"
        in sandbox.run("--max-restarts=9", "--max-repeats=2", script, status=1).stderr
    )


def test_a_companion_has_the_same_budget(sandbox):
    # Our thread attaches to a worker that looks like torchrun's, without waiting for torch.
    worker = "import os, sys; sys.exit(os.waitstatus_to_exitcode(os.system(sys.argv[1])))"
    env = {"TORCHELASTIC_RUN_ID": "x", "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    command = [sys.executable, "-c", worker, UNTIL_TOLD]
    job = sandbox.agent("--max-restarts=1", "--renew-after=1s", "--", *command, env=env)

    job.wait_for(lambda: job.report_path.exists() and job.report["state"] == "running", "the first attempt")
    end(sandbox, 0, 1)
    job.wait_for(lambda: "so it has 1 restart left again" in job.stderr, "the renewal")
    end(sandbox, 1, 1)
    job.wait_for(lambda: job.stderr.count("so it has 1 restart left again") == 2, "the next")
    assert sandbox.command("budget", "--max-restarts=2").stdout.endswith(" has 2 restarts left.\n")
    end(sandbox, 2, 1)
    job.wait_for(lambda: job.report["backoff_until"], "the back-off")
    end(sandbox, 3, 0)

    assert (job.finish().report["restarts"], "(3 of 4)" in job.stderr) == (3, True), job.log
