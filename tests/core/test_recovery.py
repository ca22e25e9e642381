"""The state machine of a job."""

import itertools
import signal

from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.report_pb2 import Incident, Report
from nccl_supervisor.supervisor.core.events import Heard
from nccl_supervisor.supervisor.core.job import reporting
from support.cluster import Cluster, outcome
from support.world import Die, Enter, work

CRASH = {1: [Enter(), Die()], "rest": [Enter(), Enter()]}


def gaps(job):
    return [round(later.at - earlier.at) for earlier, later in itertools.pairwise(job.incidents)]


def test_all_nodes_fence_then_abort_then_restart_with_the_same_ranks():
    job = Cluster(CRASH, nodes=2)
    job["b"].ignores = {"fence"}
    job.run_to_incident(within_s=1)
    assert job.run(5)["a"].orders == ["fence"]

    job["b"].ignores = set()
    job["b"].connect()
    assert outcome(job.run_to_end()) == ("succeeded", 1, 0)
    assert job.incidents[0].aborted == 4
    assert [list(agent.ranks) for agent in job.agents.values()] == [[0, 1], [2, 3]]
    assert [agent.exit_status for agent in job.agents.values()] == [0, 0]


def test_nothing_is_aborted_if_a_node_never_confirms_its_fence():
    job = Cluster(CRASH, nodes=2, max_restarts=0)
    job["b"].ignores = {"fence"}

    assert outcome(job.run_to_end()) == ("failed", 0, 1)
    assert job["a"].orders == ["fence", "teardown"]


def test_no_attempt_starts_while_a_node_may_still_run_the_last():
    job = Cluster(CRASH, nodes=2)
    job["b"].ignores = {"teardown"}

    assert outcome(job.run_to_end()) == ("failed", 0, 1)
    assert "node-b did not confirm" in job.log[-1]


def test_the_back_off_doubles_after_the_second_restart_up_to_its_limit():
    job = Cluster(*[CRASH] * 9, max_restarts=8, max_backoff_s=10)

    assert outcome(job.run_to_end()) == ("failed", 8, 1)
    assert gaps(job) == [0, 0, 1, 2, 4, 8, 10, 10]
    assert [incident.action for incident in job.incidents] == [Incident.RESTART] * 8 + [Incident.FAIL]


def test_an_attempt_that_lasts_ends_the_back_off():
    lasting = {1: [work(70), Die()], "rest": [work()]}
    job = Cluster(CRASH, CRASH, CRASH, lasting, CRASH, max_restarts=9)
    job.run_to_end()

    assert gaps(job) == [0, 0, 71, 0]


def test_a_late_message_from_the_last_attempt_blames_nobody():
    job = Cluster(CRASH, {"rest": [work(20)]}).run(5)
    late = pb.Observations(ranks=[{"rank": 0, "exit": {"status": -9}}], serial=10**6)
    job.handle(Heard("node-a", pb.AgentMessage(attempt=0, observations=late)))

    assert outcome(job.run_to_end()) == ("succeeded", 1, 0)


def test_a_node_cannot_speak_for_anothers_rank():
    job = Cluster({"rest": [work(20)]}, nodes=2).run(5)
    foreign = pb.Observations(ranks=[{"rank": 3, "exit": {"status": -9}}, {"rank": 99}], serial=10**6)
    job.handle(Heard("node-a", pb.AgentMessage(attempt=0, observations=foreign)))

    assert outcome(job.run_to_end()) == ("succeeded", 0, 0)


def test_a_stop_that_arrives_just_after_its_workers_died_of_it_is_no_fault():
    job = Cluster({"rest": [work(5), Die(-signal.SIGTERM)]}).run(5.5)
    job["a"].leave(signal=signal.SIGTERM)

    assert (outcome(job.run_to_end()), job.incidents) == (("stopped", 0, 143), [])
    assert job["a"].orders == ["stop"]


def test_every_change_of_state_is_saved():
    job = Cluster(CRASH)
    job.run_to_end()

    states = [Report.State.Name(state) for state, _ in itertools.groupby(report.state for report in job.saved)]
    assert states == ["WAITING", *["STARTING", "RUNNING", "STOPPING"] * 2, "SUCCEEDED"]


def test_evidence_of_a_large_job_holds_the_culprit_and_a_sample():
    incident = Cluster({63: [Die()], "rest": [Enter()]}, ranks=64, nodes=8).run_to_incident(within_s=1)

    assert (incident.evidence.ranks[0].rank, len(incident.evidence.ranks)) == (63, reporting.MAX_EVIDENCE_RANKS)


def test_old_evidence_makes_room_but_the_first_and_the_last_stay():
    heavy = {"ranks": [{"look": {"error": {"traceback": "x" * (1 << 20)}}}]}
    incidents = [Incident(attempt=number, evidence=heavy) for number in range(6)]
    reporting.make_room(incidents)

    assert [incident.attempt for incident in incidents if incident.evidence.ranks] == [0, 4, 5]
    assert len(incidents) == 6
