"""Every member of an attempt is lost at once. They may be dead, or they may be training behind a broken link."""

import pytest

from nccl_supervisor.proto.v1.report_pb2 import Incident, RankStatus, Report
from support.cluster import Cluster, named, outcome
from support.world import Die, Enter, work

STEP = Enter()
TRAINING = {"rest": [STEP, work(0.5)] * 200}


def cut_off(job, letters):
    for letter in letters:
        job[letter].disconnect()
    return job


def test_spares_do_not_take_over_from_members_that_are_only_cut_off():
    job = cut_off(Cluster(TRAINING, nodes=2, spares=2).run(5), "ab").run(60)

    assert (job["a"].running, job["c"].starts, job["d"].starts) == (True, [], [])
    assert (named(job.incidents[0]), job.incidents[0].result) == (("node", [0, 1, 2, 3]), Incident.OUT_OF_REACH)
    assert "run: supervisor restart job" in job["c"].notices[-1]

    report = job.reconnect().run_to_end()
    assert (outcome(report), report.restarts, report.lost_s) == (("succeeded", 0, 0), 0, 0)
    assert (report.incidents[0].result, report.training_s) == (Incident.NOTED, pytest.approx(100, abs=25))


def test_a_spare_takes_over_once_an_operator_says_so():
    job = Cluster(TRAINING, TRAINING, spares=1).run(5)
    job["a"].lose_power()
    report = job.run(40).command("RESTART").run_to_end()

    assert (outcome(report), job["b"].exit_status) == (("succeeded", 1, 0), 0)
    assert (report.incidents[0].result, report.lost_s) == (Incident.RECOVERED, pytest.approx(40, abs=1))


@pytest.mark.parametrize("hold_s", [0, 3600])
def test_the_operator_need_not_wait_for_the_incident(hold_s):
    job = Cluster(TRAINING, TRAINING, spares=1).run(5).command("HOLD", hold_s=hold_s)
    job["a"].lose_power()
    report = job.run(5).command("RESTART").run_to_end()

    assert (outcome(report), job["b"].exit_status) == (("succeeded", 1, 0), 0)


def test_a_restart_during_a_short_break_in_the_link_is_an_ordinary_one():
    job = cut_off(Cluster(TRAINING, TRAINING, spares=1).run(5), "a").run(1).command("RESTART").run(5)

    assert (outcome(job.reconnect().run_to_end()), len(job["a"].starts), job["b"].starts) == (
        ("succeeded", 1, 0),
        2,
        [],
    )


def test_ranks_that_nobody_could_reach_are_not_said_to_be_killed():
    job = Cluster(TRAINING, TRAINING, spares=1).run(5)
    job["a"].lose_power()

    assert job.run(40).command("RESTART").run(2).incidents[0].outcome.startswith("restarted (0 of 1)")


def test_spares_leave_after_the_join_timeout():
    job = Cluster(TRAINING, spares=1, join_timeout_s=100).run(5)
    job["a"].lose_power()

    assert job.run(99)["b"].alive
    assert (job.run(2)["b"].exit_status, job["b"].starts, job.report.ending_cause) == (1, [], Report.ALL_NODES_LOST)


def test_a_new_supervisor_that_only_the_spares_reach_starts_nothing():
    job = Cluster(TRAINING, nodes=2, spares=2).run(5).kill_supervisor(keep_state=False)
    for letter in "cd":
        job[letter].connect()

    assert (job.run(60)["c"].starts, job["a"].running) == ([], True)
    assert outcome(job.reconnect().run_to_end()) == ("succeeded", 0, 0)


def test_a_newcomer_does_not_take_over_from_members_that_never_heard_of_it():
    job = Cluster(TRAINING, min_nodes=1, max_nodes=2, last_call_s=0).run(5)
    job["a"].ignores = {"fence", "state"}
    job.add_node()
    cut_off(job.run(1), "a").run(60)

    assert (job["a"].running, job["b"].starts, job["b"].exit_status) == (True, [], 1)
    job["a"].ignores = set()
    assert outcome(job.reconnect().run_to_end()) == ("succeeded", 0, 0)


def test_spares_do_take_over_an_attempt_that_is_known_to_have_failed():
    job = Cluster({1: [STEP, work(5), Die()], "rest": [STEP, STEP]}, spares=1)
    job["a"].ignores = {"fence"}
    job.run_to_incident(within_s=6)
    job["a"].lose_power()

    assert (outcome(job.run_to_end()), len(job["b"].starts)) == (("succeeded", 1, 0), 1)


def test_a_job_whose_only_launcher_dies_is_unreachable_then_failed_and_the_time_is_lost():
    job = Cluster(TRAINING).run(10)
    job["a"].lose_power()
    report = job.run(20).report

    assert {rank.state for rank in report.ranks} == {RankStatus.UNREACHABLE}
    assert (report.training_s, report.lost_s) == pytest.approx((10, 20), abs=1)

    report = job.run_to_end()
    assert (outcome(report), report.ending_cause) == (("failed", 0, 1), Report.ALL_NODES_LOST)
    assert (report.training_s, report.lost_s) == pytest.approx((10, 30), abs=1)


def test_a_held_job_is_not_given_up():
    job = cut_off(Cluster(TRAINING).run(5).command("HOLD", hold_s=60).run(1), "a")

    assert (job.run(80).report.state, job.run(10).report.state) == (Report.RUNNING, Report.FAILED)


@pytest.mark.parametrize("earlier_release", [False, True])
@pytest.mark.parametrize("new_supervisor", [False, True])
def test_the_failure_is_taken_back_if_a_member_returns(new_supervisor, earlier_release):
    job = cut_off(Cluster(TRAINING, nodes=2, hello={"earlier_release": earlier_release}).run(5), "ab")
    assert outcome(job.run(40).report) == ("failed", 0, 1)
    if new_supervisor:
        job.kill_supervisor(keep_state=True)

    report = job.reconnect().run(4).report
    assert (outcome(report)[0], report.lost_s, report.training_s) == ("running", 0, pytest.approx(49, abs=1))
    assert [incident.action for incident in report.incidents] == [Incident.NONE]
    assert outcome(job.run_to_end()) == ("succeeded", 0, 0)


@pytest.mark.parametrize("new_supervisor", [False, True])
def test_a_verdict_that_no_member_heard_still_holds_when_the_failure_is_taken_back(new_supervisor):
    job = Cluster({1: [STEP, work(5), Die()], "rest": [STEP, STEP]}, nodes=2, node_timeout_s=10)
    job["a"].ignores = job["b"].ignores = {"fence", "state"}
    job.run_to_incident(within_s=7)
    assert cut_off(job, "ab").run(25).report.ending_cause == Report.ALL_NODES_LOST
    if new_supervisor:
        job.kill_supervisor(keep_state=True)
    job["a"].ignores = job["b"].ignores = set()

    job.reconnect().run(1)
    report = job.run_to_end()
    assert (outcome(report), report.restarts) == (("succeeded", 1, 0), 1)
    assert [(named(each), each.result) for each in report.incidents] == [(("crash", [1]), Incident.RECOVERED)]


def test_a_job_that_loses_every_node_between_attempts_ends_and_can_come_back():
    job = Cluster(*[{"rest": [STEP, Die()]}] * 3, max_restarts=5)
    cut_off(job.run(20, until=lambda: "the next starts in" in "".join(job.log)), "a")
    report = job.run(40).report
    assert (report.ending_cause, report.incidents[-1].result) == (Report.ALL_NODES_LOST, Incident.NOT_RESTARTED)

    report = job.reconnect().run_to_end()
    assert (outcome(report), report.incidents[-1].result) == (("succeeded", 3, 0), Incident.RECOVERED)
