"""The checks for silent faults on torch's own pipeline schedules, hooks and layers."""

import pytest

from support.sandbox import BACKENDS, SCRIPTS

pytestmark = pytest.mark.long

RANKS = {
    "pipeline_1f1b": 3,
    "pipeline_of_replicas": 4,
    "pipeline_interleaved": 2,
    "pipeline_zero_bubble": 2,
    "compressed_gradients": 2,
    "unused_parameters": 2,
}


def assert_only_the_last_collective_is_wrong(sandbox, story, backend, ranks):
    flags = f"--nproc-per-node={ranks}", "--on-wrong-collective=report"
    job = sandbox.run(*flags, SCRIPTS / "parallelisms.py", story, backend)

    assert [each["kind"] for each in job.acted_on] == ["mismatch"], job.log
    if "Int[256]" not in (summary := job.acted_on[0]["summary"]):  # The ranks had left before we could ask.
        last = job.report["ranks"][1]["last_collective"]["seq"]
        assert f"as #{last - 1} of the default group" in summary, job.log
    assert "not keeping" not in job.stderr and "not watching" not in job.stderr, job.log


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("story", RANKS)
def test_ranks_that_differ_by_right_get_no_incident(sandbox, story, backend):
    assert_only_the_last_collective_is_wrong(sandbox, story, backend, RANKS[story])


@pytest.mark.gpu
def test_nor_does_sync_batch_norm(sandbox):
    assert_only_the_last_collective_is_wrong(sandbox, "sync_batch_norm", "nccl", 2)
