"""Ranks that look idle and may well be healthy, and jobs in which every rank does."""

import pytest

from nccl_supervisor.ncclext.shared.messages import rank_ranges
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.view.summary import Condition, summarize
from support.cluster import Cluster, named, outcome
from support.world import Die, Enter, Stay, work

STEP = Enter()


def monitored_barrier(limit_s):
    call = {"name": "monitored_barrier", "group": "0", "members": rank_ranges([0, 1, 2]), "timeout_s": limit_s}
    return Stay(look={"call": call, "limit_s": limit_s, "blocked": "YES"})


@pytest.mark.parametrize("maker", [work(200), Stay(200, flags=("paused",)), Stay(200, doing="NETWORK_CALL")])
@pytest.mark.parametrize("polls", [False, True])
def test_a_rank_is_not_stuck_while_another_awaited_rank_works(maker, polls):
    job = Cluster({0: [maker, STEP], 1: [Stay(230, look={"polls": polls}), STEP], "rest": [STEP]})

    assert (outcome(job.run_to_end()), job.incidents) == (("succeeded", 0, 0), [])


def test_its_time_runs_from_the_end_of_that_work():
    job = Cluster({1: [Stay()], 2: [work(100), STEP], "rest": [STEP]})

    assert (
        "rank 1 is idle at data.py:41 in fetch: self.ready.wait(), while rank 2 is working"
        in job.run(50).report.waits[0]
    )
    assert job.run(108).incidents == []
    assert named(job.run_to_incident(within_s=4)) == ("hang", [1])


def test_work_without_an_end_gives_both_the_busy_timeout():
    job = Cluster({1: [Stay()], 2: [work()], "rest": [STEP]}, busy_timeout_s=100)

    assert job.run(99).incidents == []
    assert named(job.run_to_incident(within_s=2)) == ("hang", [1, 2])


@pytest.mark.parametrize(
    ("look", "words"),
    [
        ({"polls": True}, "rank 1 is polling at data.py:41"),
        ({"blocked_output": "stdout"}, "nothing reads its stdout"),
        ({"limit_s": 600}, "rank 1 is idle, in a wait with a limit of 600 s, at data.py:41"),
        ({"limit_s": 3600}, "rank 1 on node-a is in a wait with a limit, which holds up all_reduce #2"),
    ],
)
@pytest.mark.parametrize("max_restarts", [0, 1])
def test_a_wait_for_the_outside_is_reported_at_the_short_limit_and_stopped_at_the_long_one(look, words, max_restarts):
    job = Cluster({1: [STEP, Stay(look=look)], "rest": [STEP, STEP]}, ranks=2, max_restarts=max_restarts)

    assert job.run(59).incidents == []
    noted = job.run_to_incident(within_s=3)
    assert (named(noted), noted.action) == (("hang", [1]), Incident.NONE)
    assert words in job.log[-1]
    assert "--hang-timeout" not in noted.hint
    assert len(job.run(589 - job.now).incidents) == 1
    stopped = job.run_to_incident(within_s=2)
    assert (stopped.action != Incident.NONE, stopped.hint) == (True, noted.hint)


@pytest.mark.parametrize("limit_s", [200, 900])
def test_a_monitored_barrier_runs_to_its_own_limit(limit_s):
    job = Cluster({2: [Stay()], "rest": [monitored_barrier(limit_s)]}, ranks=3, backend="gloo", hang_timeout_s=5)

    assert job.run(limit_s + 1).incidents == []
    assert (
        job.run_to_incident(within_s=2).summary
        == "rank 2 on node-a never reached monitored_barrier of the default group"
    )


def test_a_limit_of_unknown_length_gets_the_busy_timeout():
    job = Cluster({1: [Stay()], 0: [Enter(look={"limit_s": 0})]}, ranks=2, busy_timeout_s=100)

    assert job.run(99).incidents == []
    assert named(job.run_to_incident(within_s=2)) == ("hang", [1])


@pytest.mark.parametrize(("limit_s", "acts_at_s"), [(200, 260), (5, 60), (1e9, 60)])
def test_the_awaited_ranks_own_limit_counts_if_it_can_run_out_in_time(limit_s, acts_at_s):
    job = Cluster({1: [Stay(look={"limit_s": limit_s})], 0: [STEP]}, ranks=2)

    assert job.run(acts_at_s - 2).incidents == []
    assert named(job.run_to_incident(within_s=4)) == ("hang", [1])


@pytest.mark.parametrize("blocked", [Stay(), Stay(stuck_on_storage=True), Stay(flags=("silent",))])
@pytest.mark.parametrize("nodes", [1, 70])
def test_a_stall_is_reported_with_its_line_and_counts_as_lost(blocked, nodes):
    job = Cluster({"rest": [STEP, work(20), STEP, blocked]}, ranks=nodes, nodes=nodes, hang_timeout_s=12)
    report = job.run(45).report

    [incident] = report.incidents
    assert (named(incident), incident.action) == (("stall", []), Incident.NONE)
    assert "data.py:41" in incident.details[0]
    assert "--stall-timeout" in incident.hint
    assert (report.training_s, report.lost_s) == pytest.approx((20, 25), abs=1.5)
    assert summarize(report).condition == Condition.STALLED


def test_stalls_at_one_line_share_an_incident_and_one_elsewhere_is_news():
    job = Cluster({"rest": [STEP, Stay(100), STEP, work(50), STEP, Stay(100), STEP, Stay(100, line=7), STEP]})
    report = job.run_to_end()

    assert [each.lost_s for each in report.incidents] == pytest.approx([200, 100], abs=3)
    assert report.training_s == pytest.approx(50, abs=4)


@pytest.mark.parametrize("ending", [{"stall_timeout_s": 100}, {}], ids=["timeout", "crash"])
def test_a_stall_that_ends_the_attempt_loses_no_second_twice(ending):
    job = Cluster({"rest": [STEP, work(20), STEP, Stay(120), Die()]}, max_restarts=0, **ending)
    report = job.run_to_end()

    assert [each.action for each in report.incidents] == [Incident.NONE, Incident.FAIL]
    assert report.training_s == pytest.approx(20, abs=1.5)
    assert report.training_s + report.lost_s == pytest.approx(report.updated_at - report.started_at, abs=1)


def test_ranks_that_are_stuck_on_storage_get_the_busy_timeout_at_least():
    job = Cluster({"rest": [STEP, Stay(stuck_on_storage=True)]}, stall_timeout_s=30, busy_timeout_s=100)

    assert [each.action for each in job.run(99).incidents] == [Incident.NONE]
    assert job.run_to_incident(within_s=2).action == Incident.RESTART


@pytest.mark.parametrize("stay", [work(), Stay(doing="NETWORK_CALL"), Stay(flags=("paused",)), Stay(doing="GPU_SYNC")])
def test_a_job_without_collectives_may_be_healthy(stay):
    report = Cluster({0: [STEP, stay], "rest": [STEP, Stay()]}).run(300).report

    assert (list(report.incidents), report.lost_s, report.stalled_s) == ([], 0, 0)


def test_a_job_that_works_without_collectives_is_seldom_looked_at():
    assert 0 < Cluster({"rest": [STEP, work()]}).run(300)["a"].looks <= 20


@pytest.mark.parametrize("others", [[], [Stay(100, doing="DEBUGGING")]], ids=["one_rank", "all_ranks"])
def test_time_in_a_debugger_is_neither_training_nor_lost(others):
    story = {0: [STEP, work(20), Stay(100, doing="DEBUGGING"), STEP], "rest": [STEP, work(20), *others, STEP]}
    report = Cluster(story).run_to_end()

    assert (report.training_s, report.lost_s) == pytest.approx((20, 0), abs=2)
