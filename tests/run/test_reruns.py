"""`supervisor agent --max-restarts`, and restarts under torchrun's static rendezvous."""

import re
import signal
import sys

import pytest

from support.keeping import wait_until_kept
from support.nodes import verdicts
from support.ports import reserved_port
from support.sandbox import BACKENDS, NEVER, SCRIPTS, TORCHRUN

IDLE = ["--hang-timeout=2", f"--busy-timeout={NEVER}"]
long = pytest.mark.long
COUNT = "echo run $TORCHELASTIC_RESTART_COUNT"


def start(sandbox, how, backend, *flags, before=()):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserved_port())}
    command = [*before, sys.executable, SCRIPTS / "starts_its_ranks.py", how, backend]
    return sandbox.agent(*IDLE, *flags, "--", *command, env=env)


@long
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("how", "faults"), [("spawn", ["stick-1"]), ("as_rank_0", ["kill-0", "kill-1"])])
def test_a_script_that_starts_its_ranks_resumes_from_kept_state(sandbox, how, faults, backend):
    job, kept = start(sandbox, how, backend, f"--max-restarts={len(faults)}"), [0]
    for number, fault in enumerate(faults, 1):
        kept.append(int(wait_until_kept(sandbox, job, number - 1, past=kept[-1] + 5)["kept_step"]))
        (sandbox.folder / fault).touch()
        job.wait_for_output(f"of restart {number}", 2)
    (sandbox.folder / "finish").touch()
    job.finish()

    assert verdicts(job) == [("hang" if "stick" in each else "crash", [int(each[-1])]) for each in faults], job.log
    assert [(each["action"], each["result"]) for each in job.acted_on] == [("restart", "recovered")] * len(faults)
    for restart, step, right in re.findall(r"of restart (\d) begins at step (\d+), right: (\w+)", job.stdout):
        assert (int(step) >= kept[int(restart)], right) == (True, "True"), job.log
    assert (job.report["restarts"], job.report["max_restarts"]) == (len(faults), len(faults))


@long
@pytest.mark.parametrize("afterwards", ["exit 0", "sleep 3600"])
def test_a_shell_that_hides_the_failure_is_started_again(sandbox, afterwards):
    shell = ["sh", "-c", f'"$@" || {afterwards}', "-"]
    job = start(sandbox, "as_rank_0", "gloo", "--max-restarts=1", "--shutdown-timeout=1", before=shell)
    wait_until_kept(sandbox, job)
    (sandbox.folder / "kill-1").touch()
    job.wait_for_output("of restart 1", 2)
    (sandbox.folder / "finish").touch()

    assert verdicts(job.finish()) == [("crash", [1])], job.log


@long
def test_a_command_that_fails_after_its_ranks_have_finished_does_not_train_again(sandbox):
    job = start(sandbox, "as_rank_0", "gloo", "--max-restarts=1", before=["sh", "-c", '"$@"; exit 3', "-"])
    wait_until_kept(sandbox, job)
    (sandbox.folder / "finish").touch()

    assert "of restart 1" not in job.finish(3).stdout
    assert "it failed after its ranks had finished" in job.stderr


@pytest.mark.parametrize(
    ("flags", "ending", "runs", "status"),
    [
        ([], "exit 7", 3, 7),
        ([], "[ $TORCHELASTIC_RESTART_COUNT = 1 ]", 2, 0),
        (["--no-restart-status=7"], "exit 7", 1, 7),
    ],
)
def test_the_budget_and_the_last_status(sandbox, flags, ending, runs, status):
    job = sandbox.agent("--max-restarts=2", *flags, "--", "sh", "-c", f"{COUNT}; {ending}").finish(status)

    assert job.stdout.splitlines() == [f"run {number}" for number in range(runs)]


def test_nothing_of_a_failed_run_is_left(sandbox):
    leaves_one = "[ $TORCHELASTIC_RESTART_COUNT = 1 ] || { sleep 3600 & exit 1; }"

    assert sandbox.agent("--max-restarts=1", "--", "sh", "-c", leaves_one).finish(0).processes() == []


@pytest.mark.parametrize(("command", "moment"), [("sleep 3600", "run 0"), ("exit 1", "starting it again in")])
def test_a_stop_starts_nothing_again(sandbox, command, moment):
    job = sandbox.agent("--max-restarts=99", "--", "sh", "-c", f"{COUNT}; {command}")
    job.wait_for(lambda: moment in job.stdout + job.stderr, moment)
    job.process.terminate()
    job.wait_for(lambda: job.process.poll() is not None, "the end")

    assert (job.report["state"], job.stdout.count("run") < 99) == ("stopped", True), job.log
    assert job.process.returncode in (128 + signal.SIGTERM, 1)


def test_a_sidecar_has_no_command_to_start_again(sandbox):
    result = sandbox.command("agent", "--max-restarts=1")

    assert (result.returncode, "needs a command" in result.stderr) == (2, True)


@long
def test_a_static_rendezvous_restarts_though_rank_0_is_late(sandbox):
    script = sandbox.script(
        "import gc, os, time\n"
        "gc.disable()\n"
        "import torch, torch.distributed as dist\n"
        "restarts, rank = int(os.environ['TORCHELASTIC_RESTART_COUNT']), int(os.environ['RANK'])\n"
        "open(f'came-{restarts}-{rank}', 'w').close()\n"
        "while restarts and rank == 0 and not os.path.exists('go on'):\n"
        "    time.sleep(0.05)\n"
        "dist.init_process_group('gloo')\n"
        "dist.barrier()\n"
        "assert restarts or rank == 0\n"
        "dist.barrier()\n"
        "dist.destroy_process_group()\n"
    )
    torchrun = [*TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", f"--master-port={reserved_port()}", script]
    job = sandbox.agent(f"--hang-timeout={NEVER}", "--", *torchrun)
    job.wait_for((sandbox.folder / "came-1-1").exists, "the restart")
    job.wait_for(lambda: any(each["waits"] and each["attempt"] for each in sandbox.json("status")), "rank 1 to wait")
    (sandbox.folder / "go on").touch()

    assert verdicts(job.finish()) == [("crash", [1])], job.log
