"""Restarts that renew, that an operator adds, and that a script declines."""

import pytest

from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.events import RefusedError
from nccl_supervisor.supervisor.core.job import phases
from nccl_supervisor.supervisor.view.terminal import display, status_view
from support.cluster import Cluster, outcome
from support.world import Die, Enter, Stay, work


def steps(count):
    return [Enter(), work(1)] * count


def crash_after(count, death=None):
    return {1: [*steps(count), death or Die()], "rest": steps(count + 1)}


def status(job):
    return "\n".join(line.text for line in status_view.lines(job.report, running=True))


def test_a_job_that_trains_between_its_faults_never_runs_out():
    job = Cluster(*[crash_after(25)] * 4, renew_after_s=20)

    assert outcome(job.run_to_end()) == ("succeeded", 4, 0)
    assert [(start.restarts, start.max_restarts) for start in job["a"].starts] == [
        (0, 1),
        *((n, n) for n in range(1, 5)),
    ]
    assert job.log.count("the job has been healthy for 20 s (--renew-after), so it has 1 restart left again") == 3


def test_a_renewal_gives_back_no_more_than_was_used():
    job = Cluster(crash_after(1), crash_after(100), *[crash_after(1)] * 3, max_restarts=2, renew_after_s=10)
    assert "1 restart left" in status(job.run(6))
    assert 4 < job.report.renewal_in_s < 8
    assert "restarts are renewed after" in status(job)

    assert "2 restarts left" in status(job.run(80))
    assert not job.report.HasField("renewal_in_s")
    assert outcome(job.run_to_end()) == ("failed", 3, 1)
    assert job.incidents[-1].outcome == "no restart is left (3 used)"


UNHEALTHY = {
    "hang": {1: [Enter(), Stay()], "rest": [Enter(), Enter()]},
    "stall": {"rest": [Enter(), Stay()]},
    "slow start": {"rest": [work(50), Die()]},
    "no group yet": {"rest": [Stay(50, working=True, phase="STARTING"), Die()]},
}


@pytest.mark.parametrize("attempt", UNHEALTHY.values(), ids=UNHEALTHY)
def test_time_without_training_renews_nothing(attempt):
    job = Cluster(crash_after(2), *[attempt] * 3, renew_after_s=20, hang_timeout_s=50, stall_timeout_s=50)

    assert outcome(job.run_to_end()) == ("failed", 1, 1)


def test_a_script_without_collectives_is_healthy_while_it_runs():
    attempt = {"rest": [Stay(25, working=True, phase="STARTING"), Die()]}

    assert outcome(Cluster(*[attempt] * 3, renew_after_s=20).run_to_end()) == ("succeeded", 3, 0)


@pytest.mark.parametrize("keep_state", [True, False])
def test_a_raise_and_a_renewal_survive_a_takeover(keep_state):
    job = Cluster(crash_after(1), crash_after(40), *[crash_after(1)] * 9, nodes=2, renew_after_s=10).run(20)
    job.command("BUDGET", max_restarts=3).run(1)
    assert job.log[-1] == "an operator has set --max-restarts to 3, which leaves 3 restarts"

    job.kill_supervisor(keep_state=keep_state).reconnect().await_takeover()
    assert (job.report.restarts, job.report.max_restarts) == (1, 4)
    job.add_node()  # Launched with the same command as the others.
    assert outcome(job.run_to_end()) == ("failed", 4, 1)


def test_a_raise_ends_the_patience_that_a_last_attempt_has_with_a_hang():
    job = Cluster(UNHEALTHY["hang"], max_restarts=0)
    assert job.run(70).incidents == []

    assert job.command("BUDGET", max_restarts=1).run_to_incident(within_s=5).outcome.endswith("(1 of 1)")


def test_fewer_restarts_than_were_used_leave_none():
    job = Cluster(crash_after(1), crash_after(1), crash_after(20), max_restarts=5).run(10)

    assert "0 restarts left" in status(job.command("BUDGET", max_restarts=1))
    assert outcome(job.run_to_end()) == ("failed", 2, 1)


def test_a_raise_that_comes_too_late_is_refused():
    job = Cluster(crash_after(1), max_restarts=0)
    job["a"].ignores = {"fence"}
    job.run_to_incident(within_s=5)

    with pytest.raises(RefusedError, match="already ending"):
        job.command("BUDGET", max_restarts=1)


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize(
    ("listed", "ending"), [([64, 78], ("failed", 0, 78)), ([64], ("succeeded", 1, 0)), ([], ("succeeded", 1, 0))]
)
def test_only_a_listed_status_declines_a_restart(backend, listed, ending):
    job = Cluster(crash_after(1, Die(78, last_words=True)), backend=backend, no_restart_statuses=listed)

    assert outcome(job.run_to_end()) == ending
    if ending[2]:
        assert job.incidents[0].result == Incident.ASKED_NOT_TO_RESTART
        assert job.log[-1] == "job job failed: rank 1 exited with status 78, which --no-restart-status lists"


def test_the_status_of_a_rank_that_died_of_a_peers_death_declines_nothing():
    victim = [work(1), Die(78, "Connection closed by peer", "CONNECTION")]
    job = Cluster({1: [work(1), Die()], "rest": victim}, no_restart_statuses=[78])

    assert outcome(job.run_to_end()) == ("succeeded", 1, 0)


def test_status_shows_a_back_off_and_its_end():
    job = Cluster(*[crash_after(1)] * 6, max_restarts=9)
    job.run(60, until=lambda: job.job.attempt == 5 and job.job.phase == phases.BACKOFF)
    ends_at = job.now + 8

    assert "RESTARTING in 5 s: crash in attempt 5" in status(job.run(3))
    assert f"the back-off ends at {display.clock_text(ends_at)}" in status(job)
    assert job.report.backoff_until == pytest.approx(ends_at)
    assert (job.run(5.2).report.attempt, job.report.HasField("backoff_until")) == (6, False)


def test_a_supervisor_of_an_earlier_release_does_not_ignore_the_flags_in_silence():
    job = Cluster(max_repeats=3).run(0.5)
    assert job.log == []

    job["a"].obey(pb.SupervisorMessage(welcome=pb.Welcome(job_id="1")))
    assert "have no effect, since the supervisor is of an earlier release" in job.log[0]
