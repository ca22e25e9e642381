"""A supervisor that dies, and what the next one knows."""

import signal

import pytest

from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.job_state_pb2 import JobState
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.events import RefusedError
from nccl_supervisor.supervisor.core.job import phases
from nccl_supervisor.supervisor.core.job.publisher import FULL_COPIES
from support.cluster import Cluster, named, outcome
from support.world import Die, Enter, Stay, work

STEP = Enter()
TRAINING = {"rest": [STEP, work(0.5)] * 200}
CRASH = {1: [STEP, work(5), Die(-signal.SIGSEGV)], "rest": [STEP, STEP]}
HANG = {1: [STEP, Stay()], "rest": [STEP, STEP]}


@pytest.fixture(params=["state in both", "state in agents", "state in history", "no state"])
def era(request):
    """How to make a job, and how to replace its supervisor. Agents of an earlier release keep only their report."""
    earlier_release = request.param in ("state in history", "no state")

    class Era:
        @staticmethod
        def job(*attempts, **settings):
            return Cluster(*attempts, hello={"earlier_release": earlier_release, "wants_report": True}, **settings)

        @staticmethod
        def replace_supervisor(job):
            job.kill_supervisor(keep_state=request.param in ("state in both", "state in history"))
            for node in job.agents.values():
                node.ignores = set()
            return job.reconnect()

    return Era


def test_one_nodes_signal_still_becomes_a_restart(era):
    job = era.job(TRAINING, nodes=2, spares=1).run(5)
    job["b"].leave(signal=signal.SIGTERM)
    assert job.run(1).job.phase == phases.SAVING

    report = era.replace_supervisor(job).run_to_end()
    assert (outcome(report), [named(each) for each in report.incidents]) == (("succeeded", 1, 0), [("node", [2, 3])])


def test_a_stop_given_during_a_teardown_is_not_lost(era):
    job = era.job(CRASH, nodes=2)
    job["b"].ignores = {"teardown"}
    job.run_to_incident(within_s=6)
    assert job.run(1).command("STOP").run(1).report.last_attempt

    report = era.replace_supervisor(job).run_to_end()
    assert (outcome(report), report.ending) == (("stopped", 0, 143), "was stopped by an operator")
    assert report.incidents[0].result == Incident.NOT_RESTARTED


def test_an_incident_does_not_stay_restarting(era):
    job = era.job(CRASH, nodes=2)
    job["b"].ignores = {"teardown"}
    job.run_to_incident(within_s=6)

    [incident] = era.replace_supervisor(job.run(4)).run_to_end().incidents
    assert incident.outcome.startswith("aborted 4 ranks and restarted (1 of 1); training again after 7")
    assert (incident.result, incident.recovery_s) == (Incident.RECOVERED, pytest.approx(7, abs=1))


@pytest.mark.parametrize("earlier_release", [False, True])
def test_a_node_that_was_away_hears_of_a_hold(earlier_release):
    job = Cluster(HANG, nodes=2, busy_timeout_s=20, hello={"earlier_release": earlier_release}).run(2)
    job["b"].disconnect()
    job.command("HOLD", hold_s=100).reconnect().run(1).kill_supervisor(keep_state=False)

    assert job.run(115)["b"].running
    assert job.run(10)["b"].orders == ["give up"]


@pytest.mark.parametrize("keep_state", [True, False])
def test_a_hold_runs_on_while_no_supervisor_does(keep_state):
    job = Cluster(HANG, nodes=2).run(1).command("HOLD", hold_s=300).run(50).kill_supervisor(keep_state=keep_state)

    assert job.run(50).reconnect().run(1).report.held_s == pytest.approx(199, abs=1)
    assert job.run_to_incident(within_s=300).at == pytest.approx(361, abs=1)


def test_a_wait_for_a_paused_rank_is_not_counted_by_the_next_supervisor():
    paused = {1: [STEP, Stay(700, flags=("paused",)), work(20), STEP], "rest": [STEP, STEP]}
    job = Cluster(paused, nodes=2, group_timeout_s=600).run(705).kill_supervisor(keep_state=False)

    assert (outcome(job.reconnect().run_to_end()), job.incidents) == (("succeeded", 0, 0), [])


def test_a_back_off_is_kept():
    job = Cluster(*[{"rest": [STEP, Die()]}] * 7, max_restarts=7)
    job.run(60, until=lambda: "the next starts in 16 s" in "".join(job.log))
    job.run(5).kill_supervisor(keep_state=False).run(5).reconnect()

    assert (job.run(5).report.attempt, job.run(2).report.attempt) == (6, 7)


@pytest.mark.parametrize("absence", ["between attempts", "new agent", "new supervisor"])
def test_strikes_outlast_a_nodes_absence(absence):
    job = Cluster(CRASH, TRAINING, CRASH, TRAINING, nodes=2, max_restarts=5).run(7)
    struck = job["a"]
    if absence == "between attempts":
        job["b"].ignores = {"teardown"}
        job.command("RESTART").run(1)["a"].disconnect()
        job.run(40)["b"].ignores = set()
        job["b"].connect()
        job.run(1).reconnect()
    elif absence == "new agent":
        struck = job.add_node("z", node="node-a")
        job.run(1)["a"].leave(signal=signal.SIGTERM)
    else:
        job.kill_supervisor(keep_state=False).reconnect().await_takeover().command("RESTART")
    spare = job.run(4).add_node()
    assert (job.job.attempt, struck.running) == (2, True)

    assert (job.run(10).job.attempt, struck.running, spare.running) == (3, False, True)


def test_a_node_that_is_lost_twice_gives_way_to_a_spare():
    job = Cluster(*[{2: [STEP, work()], "rest": [STEP, STEP]}] * 2, TRAINING, nodes=2, max_restarts=5).run(1)
    job["b"].disconnect()
    job.run_to_incident(within_s=35)
    job.run(1).reconnect().run(2)["b"].disconnect()
    job.run_to_incident(within_s=35)
    job.run(1)["b"].connect()
    job.add_node()

    assert (job.run(2)["b"].running, job["c"].running) == (False, True)


def test_the_spare_alone_may_hold_the_newest_state():
    job = Cluster(TRAINING, nodes=2, spares=1).run(5)
    job["a"].ignores = job["b"].ignores = {"state", "stop"}
    job.command("STOP").run(1).kill_supervisor(keep_state=False)
    job["a"].ignores = job["b"].ignores = set()

    assert outcome(job.reconnect().run_to_end()) == ("stopped", 0, 143)


def test_a_member_that_reports_late_with_a_later_state_is_believed():
    job = Cluster(TRAINING, nodes=2).run(5)
    job["a"].ignores = {"state", "fence"}
    job.command("RESTART").run(1).kill_supervisor(keep_state=False)["a"].ignores = set()
    job["a"].connect()
    assert job.run(10).job.phase == phases.RUNNING

    report = job.reconnect().run_to_end()
    assert (outcome(report), report.restarts, list(report.incidents)) == (("succeeded", 1, 0), 0, [])


def test_nothing_is_decided_until_the_nodes_have_had_time_to_report():
    job = Cluster(TRAINING, nodes=2).run(5).kill_supervisor(keep_state=True)
    job["a"].connect()

    assert job.run(1).report.taking_over
    assert list(job.report.waits) == ["taking the job over from an earlier supervisor: heard from 1 of 2 members"]
    with pytest.raises(RefusedError, match="still taking over"):
        job.command("STOP")
    assert job.reconnect().await_takeover().job.phase == phases.RUNNING


def test_a_spare_that_greets_the_new_supervisor_first_starts_nothing(era):
    job = era.job(TRAINING, spares=1).run(5).kill_supervisor(keep_state=False)
    job["b"].connect()

    assert (outcome(job.run(1).reconnect().run_to_end()), job["b"].starts) == (("succeeded", 0, 0), [])


@pytest.mark.parametrize("its_own_story", [CRASH, {"rest": [STEP, work(5)]}], ids=["crashed", "finished"])
def test_a_replaced_member_that_greets_the_new_supervisor_first_decides_nothing(its_own_story):
    job = Cluster(its_own_story, TRAINING, spares=1, max_restarts=3).run(2)
    job["a"].disconnect()
    job.run(35).command("RESTART").run(2).kill_supervisor(keep_state=False)["a"].connect()

    report = job.run(1).reconnect().run_to_end()
    assert (outcome(report), len(job["a"].starts), len(job["b"].starts)) == (("succeeded", 1, 0), 1, 1)


def test_an_agent_drops_the_orders_of_an_earlier_term():
    job = Cluster(TRAINING).run(5)
    old_term = job["a"].state.job_state.term
    job.kill_supervisor(keep_state=False).reconnect().await_takeover()

    job["a"].obey(pb.SupervisorMessage(term=old_term, fence=pb.Fence()))
    assert job["a"].running
    job["a"].obey(pb.SupervisorMessage(term=job["a"].state.job_state.term, fence=pb.Fence()))
    assert job["a"].orders == ["fence"]


def test_in_a_large_job_the_short_copies_are_enough_to_carry_on():
    nodes = 3 * FULL_COPIES
    job = Cluster(CRASH, TRAINING, ranks=nodes, nodes=nodes).run(10).command("HOLD", hold_s=500).run(1)
    copies = [JobState.FromString(node.state.job_state.job_state) for node in job.agents.values()]
    assert [len(copy.members) for copy in copies] == [nodes] * FULL_COPIES + [0] * (nodes - FULL_COPIES)

    job.kill_supervisor(keep_state=False)
    for node in list(job.agents.values())[FULL_COPIES:]:
        node.connect()
    report = job.run(10).report
    assert (outcome(report)[:2], report.restarts, len(report.incidents)) == (("running", 1), 1, 1)
    assert (report.held_s, job.strikes) == (pytest.approx(489, abs=1), {"node-b": 1})
    assert outcome(job.reconnect().run_to_end()) == ("succeeded", 1, 0)


def later_version(state):
    state.version += 1


def impossible_layout(state):
    state.start.nodes = 0


@pytest.mark.parametrize("spoil", [later_version, impossible_layout, None])
def test_a_state_that_cannot_be_read_is_ignored(spoil):
    job = Cluster(CRASH, TRAINING).run(10).kill_supervisor(keep_state=False)
    copy = job["a"].state.job_state
    if spoil:
        spoil(state := JobState.FromString(copy.job_state))
    copy.job_state = state.SerializeToString() if spoil else b"\xff"

    report = job.reconnect().run_to_end()
    assert (outcome(report), report.restarts, list(report.incidents)) == (("succeeded", 1, 0), 1, [])


def test_a_member_whose_start_died_with_the_supervisor_is_not_blamed_for_being_late():
    job = Cluster({2: [Stay(108), *TRAINING["rest"]], **TRAINING}, nodes=2, hang_timeout_s=10)
    job["b"].ignores = {"start"}
    job.run(1).kill_supervisor(keep_state=False).run(100)["b"].ignores = set()

    assert (outcome(job.reconnect().run_to_end()), job.incidents) == (("succeeded", 0, 0), [])
