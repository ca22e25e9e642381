"""Where a job's time has gone."""

import pytest

from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.supervisor.core.job.timeline import MAX_SPANS, Timeline
from support.cluster import Cluster
from support.world import Die, Enter, Stay, work

LONG = [Enter(), work(20), Enter()]


def phases(incident):
    return {field.name: value for field, value in incident.phases.ListFields()}


@pytest.mark.parametrize(("fault", "detect_s"), [(Die(), 0), (Stay(), 60)], ids=["crash", "hang"])
def test_the_phases_add_up_to_the_time_lost(fault, detect_s):
    report = Cluster({1: [Enter(), work(20), fault], "rest": LONG}, {"rest": LONG}).run_to_end()

    [incident] = report.incidents
    assert len(phases(incident)) == 6
    assert incident.phases.detect_s == pytest.approx(detect_s, abs=1)
    assert sum(phases(incident).values()) == pytest.approx(incident.lost_s) == report.lost_s
    assert report.training_s == pytest.approx(40, abs=2)
    assert report.attempts[1].training_at - report.attempts[0].ended_at == pytest.approx(report.lost_s)


@pytest.mark.parametrize(("last_attempt", "recovered"), [([Enter()], True), ([work(1)], False)])
def test_last_words_show_a_recovery_that_no_heartbeat_did(last_attempt, recovered):
    job = Cluster({1: [Die()], "rest": LONG}, {"rest": last_attempt}, facts={"heartbeat": {"collectives": 0}})
    [incident] = job.run_to_end().incidents

    assert incident.phases.HasField("first_collective_s") == recovered
    assert ("training again" in incident.outcome) == recovered


def test_faults_in_a_row_lose_no_second_twice():
    report = Cluster(*[{"rest": [Die()]}] * 5, max_restarts=4).run_to_end()

    assert (len(report.incidents), report.training_s) == (5, 0)
    assert 1 + 2 <= report.lost_s <= report.updated_at - report.started_at  # The back-offs count.


def test_a_new_supervisor_keeps_the_spans():
    job = Cluster({1: [Enter(), work(5), Die()], "rest": LONG}, {"rest": LONG})
    before = job.run(15).report
    job.kill_supervisor(keep_state=True)

    assert list(job.reconnect().run(2).report.attempts) == list(before.attempts)


def test_old_spans_go_and_their_time_stays():
    timeline, report = Timeline(0, 0), Report()
    for attempt in range(MAX_SPANS + 5):
        timeline.begin_attempt(attempt, 10 * attempt)
        timeline.note_training(10 * attempt + 1)
    timeline.add_to(report, [], 10 * (MAX_SPANS + 5))

    assert (len(report.attempts), report.training_s) == (MAX_SPANS, 9 * (MAX_SPANS + 5))


def test_only_the_first_and_the_last_incidents_keep_their_evidence():
    report = Cluster(*[{"rest": [Die()]}] * 20, max_restarts=19, max_backoff_s=0).run_to_end()

    assert [bool(incident.evidence.ranks) for incident in report.incidents] == [True] + [False] * 3 + [True] * 16
