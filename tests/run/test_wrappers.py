"""The process that makes the group is watched, whatever Python has started it."""

import pytest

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
