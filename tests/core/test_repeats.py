"""The same failure with no progress between, and what only looks like it."""

import pytest

from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.view.terminal import status_view
from nccl_supervisor.supervisor.view.webhook.announcer import Announcer
from support.cluster import Cluster, outcome
from support.keeping_cluster import KeepingCluster
from support.world import Die, Enter, Stay, work

BUG = Die(1, "bad sample", type="ValueError")
THIRD = "the same failure has come 3 times in a row with no progress between"
SETTINGS = {"max_restarts": 9, "max_backoff_s": 0}


def after(steps, death=BUG, rank=1):
    return {rank: [*[Enter(), work(1)] * steps, death], "rest": [Enter(), work(1)] * (steps + 1)}


def counts(*attempts, cluster=Cluster, **settings):
    job = cluster(*attempts, **SETTINGS | settings)
    job.run(600, until=lambda: len(job.incidents) == len(attempts))
    return [incident.repeats for incident in job.incidents]


def test_the_third_is_told_everywhere_and_the_job_goes_on(monkeypatch):
    monkeypatch.setattr("time.time", lambda: 0.0)
    posts, job = [], Cluster(*[after(2)] * 3, **SETTINGS)
    announcer = Announcer(posts.append)

    assert outcome(job.run_to_end()) == ("succeeded", 3, 0)
    announcer.hear(job.report)
    assert [THIRD in line for line in job.log if ": crash: " in line] == [False, False, True]
    assert [(THIRD in post["text"], post["incident"]["repeats"]) for post in posts[1:3]] == [(False, 2), (True, 3)]
    assert any(THIRD in line.text for line in status_view.lines(job.report, running=True))


def test_max_repeats_ends_the_job_across_a_takeover():
    job = Cluster(*[after(5)] * 9, max_repeats=3, **SETTINGS)
    job.run(30, until=lambda: len(job.incidents) == 2).run(1)
    job.kill_supervisor(keep_state=False).reconnect()

    assert outcome(job.run_to_end()) == ("failed", 2, 1)
    assert (job.incidents[-1].result, job.report.ending_reason) == (Incident.TOO_MANY_REPEATS, THIRD)
    assert job.incidents[-1].outcome.endswith("the job ends with 7 restarts unused")


STORIES = {
    "on any rank, with any message": (
        [after(2), after(2, rank=0), after(2, Die(1, "?", type="ValueError"))],
        [1, 2, 3],
    ),
    "before the first collective": ([after(0)] * 3, [1, 2, 3]),
    "again from the same checkpoint": ([after(9), after(3), after(3), after(3)], [1, 1, 3, 4]),
    "ever sooner": ([after(9), after(5), after(3), after(1)], [1, 1, 1, 1]),
    "ever later": ([after(1), after(2), after(3)], [1, 1, 1]),
    "at another line": ([after(2), after(2), after(2, Die(1, "bad sample", type="ValueError", line=8))], [1, 2, 1]),
    "of another type": ([after(2), after(2), after(2, Die(1, "bad sample", type="KeyError"))], [1, 2, 1]),
    "around a kill": ([after(2), after(2), after(1, Die()), after(2)], [1, 2, 0, 3]),
    "around a kill after more steps": ([after(2), after(2), after(5, Die()), after(2)], [1, 2, 0, 1]),
    "after a long run without collectives": ([{1: [work(s), BUG], "rest": [work()]} for s in (1, 200, 1)], [1, 1, 1]),
    "a hang": ([after(2, Stay())] * 3, [1, 2, 3]),
}


@pytest.mark.parametrize(("attempts", "expected"), STORIES.values(), ids=STORIES)
def test_the_count_without_steps(attempts, expected):
    assert counts(*attempts, hang_timeout_s=5) == expected


@pytest.mark.parametrize(
    "death",
    [
        Die(-11),
        Die(1, "CUDA error: uncorrectable ECC error encountered"),
        Die(1, "Connection closed by peer", "CONNECTION"),
        Die(1, "Could not connect to the endpoint URL", type="EndpointConnectionError"),
        Die(1, "<urlopen error timed out>", type="URLError"),
        Die(1, "[Errno 5] Input/output error", type="OSError"),
    ],
    ids=lambda death: death.error or "SIGSEGV",
)
def test_the_network_and_the_hardware_do_not_count(death):
    assert counts(*[after(2, death)] * 3, max_repeats=2) == [0, 0, 0]


def test_with_steps_a_crash_after_as_many_new_ones_is_no_repeat():
    assert counts(*[after(6)] * 4, cluster=KeepingCluster, max_repeats=2) == [1, 1, 1, 1]


def test_with_steps_a_crash_that_comes_no_further_is_one():
    job = KeepingCluster(*[{"rest": [Enter(), work(1)] * 99}] * 5, max_repeats=3, **SETTINGS)
    while not job.report.HasField("exit_status"):
        attempt = job.run(60, until=lambda: job["b"].running and job["b"].said[1].step >= 12).job.attempt
        job.world.workers[1].program = [BUG]
        job.run(10, until=lambda attempt=attempt: job.job.attempt > attempt or job.report.HasField("exit_status"))

    assert [incident.repeats for incident in job.incidents] == [1, 2, 3]
