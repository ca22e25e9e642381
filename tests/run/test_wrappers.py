"""The process that makes the group is watched, whatever Python has started it."""

import subprocess
import sys

import pytest

from nccl_supervisor.agent.launched.environment import BOOT_FOLDER
from nccl_supervisor.ncclext.shared.messages import CLAIM_VARIABLE
from support.nodes import verdicts
from support.sandbox import BACKENDS, NEVER, SCRIPTS, TORCHRUN

IDLE = ["--hang-timeout=2", f"--busy-timeout={NEVER}"]
WRAPPED = SCRIPTS / "wrapped.py"
long = pytest.mark.long


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_hang_below_a_wrapper(sandbox, backend):
    job = sandbox.run(*IDLE, "--nproc-per-node=2", WRAPPED, "call", backend, "stuck", status=1)

    assert verdicts(job) == [("hang", [1])], job.log
    assert "in train: threading.Event().wait()" in job.stderr


@long
@pytest.mark.parametrize(
    ("how", "fault", "kind", "words"),
    [
        ("call", "stuck_before_its_group", "hang", "in train: threading.Event().wait()"),
        ("call", "killed", "crash", "crash: rank 1"),
        ("with_torch", "raises", "crash", 'in train: raise ValueError("bad batch")'),
        ("exec", "stuck", "hang", "in train: threading.Event().wait()"),
        ("fork", "stuck", "hang", "in train: threading.Event().wait()"),
    ],
)
def test_other_wrappers_and_faults(sandbox, how, fault, kind, words):
    job = sandbox.run(*IDLE, "--nproc-per-node=2", WRAPPED, how, "gloo", fault, status=1)

    assert (verdicts(job), words in job.stderr) == ([(kind, [1])], True), job.log


@long
def test_a_wrapper_under_torchrun(sandbox):
    torchrun = [*TORCHRUN, "--standalone", "--nproc-per-node=2", WRAPPED, "call", "gloo", "stuck"]
    job = sandbox.agent(*IDLE, "--", *torchrun).finish(1)

    assert verdicts(job) == [("hang", [1])], job.log
    assert "in train: threading.Event().wait()" in job.stderr


@long
def test_a_trainer_that_we_cannot_get_into_is_mentioned(sandbox):
    job = sandbox.start("--nproc-per-node=2", WRAPPED, "without_our_variables", "gloo", "stuck")

    job.wait_for(lambda: "not watching the trainer below rank" in job.stderr, "the warning")


@long
def test_a_rank_that_starts_ranks_is_told_how_to_have_them_watched(sandbox):
    job = sandbox.start(SCRIPTS / "spawns.py", "fork", "stuck")

    job.wait_for(lambda: "supervisor agent --max-restarts=N -- python" in job.stderr, "the advice")
    assert job.acted_on == []


def test_a_helper_that_a_shell_has_left_in_the_background_gets_no_thread(sandbox):
    (sandbox.folder / "stand-in").mkdir()
    sandbox.script("", "stand-in/torch.py")
    sandbox.script(
        "import os, sys, time\n"
        "while os.getppid() == int(sys.argv[1]):\n"
        "    time.sleep(0.01)\n"
        "import torch\n"
        "print('threads:', len(os.listdir('/proc/self/task')))\n",
        "stand-in/evaluate.py",
    )
    script = sandbox.script(
        "import subprocess, sys, torch.distributed as dist\n"
        "from nccl_supervisor.ncclext.runtime import current\n"
        "dist.init_process_group('gloo')\n"
        "while not current.monitor.has_had_group:\n"
        "    dist.barrier()\n"
        "line = f'{sys.executable} stand-in/evaluate.py $$ &'\n"
        "print(subprocess.run(line, shell=True, stdout=subprocess.PIPE, text=True).stdout)\n"
        "dist.destroy_process_group()\n"
    )

    assert "threads: 1\n" in sandbox.run(script).stdout


def test_a_ranks_child_in_an_older_python_is_left_alone():
    boot = BOOT_FOLDER / "sitecustomize.py"
    code = "import runpy, sys; sys.version_info = (3, 8); runpy.run_path(sys.argv[1]); print(*sys.modules)"
    child = subprocess.run([sys.executable, "-c", code, boot], env={CLAIM_VARIABLE: "[]"}, capture_output=True)

    assert (child.returncode, child.stderr, b"nccl_supervisor" in child.stdout) == (0, b"", False)
