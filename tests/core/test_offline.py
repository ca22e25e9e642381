"""What a node does on its own, once its supervisor has gone."""

import signal

import pytest

from nccl_supervisor.agent.core import actions, events
from nccl_supervisor.agent.core.state import NodeState
from nccl_supervisor.agent.core.step import step
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from support.cluster import Cluster
from support.world import Die, Enter, Stay, work

STEP = Enter()
HANG = {1: [STEP, Stay()], "rest": [STEP, STEP]}


def alone(*attempts, **settings):
    return Cluster(*attempts, busy_timeout_s=20, **settings).run(1).kill_supervisor(keep_state=False)


def test_a_node_of_several_kills_and_never_aborts():
    job = alone(HANG, nodes=2).run(18)
    assert (job["a"].orders, job["b"].orders) == ([], [])

    assert (job.run(4)["a"].orders, job["b"].orders) == (["give up"], ["give up"])


def test_the_only_node_aborts_since_it_can_fence_every_rank():
    assert alone(HANG).run(22)["a"].orders == ["give up", "abort"]


def test_a_job_that_trains_is_left_alone_for_as_long_as_it_takes():
    job = alone({"rest": [STEP, work(5)] * 100}, nodes=2).run(400)

    assert [(node.running, node.orders) for node in job.agents.values()] == [(True, [])] * 2
    assert job.log[-1] == "lost the supervisor at head:29450; training goes on"


@pytest.mark.parametrize(("last", "status"), [([], 0), ([Die()], 1)])
def test_a_node_whose_workers_have_ended_waits_and_then_exits_with_their_status(last, status):
    job = alone({"rest": [STEP, work(5), *last]}, node_timeout_s=10)

    assert (job.run(40)["a"].exit_status, job.run(10)["a"].exit_status) == (None, status)


def started(**job):
    state = NodeState(pb.Hello(job=pb.JobSpec(**job)), connected_at=0)
    step(state, events.Received(pb.SupervisorMessage(attempt=0, start=pb.Start(nodes=1))), 0)
    return state


def test_no_time_counts_while_a_rank_is_paused():
    state = started(busy_timeout_s=20)

    def gives_up(now, paused=False):
        seen = events.WaitsSeen([events.RankWait(0, now, 600)], paused)
        return any(isinstance(action, actions.GiveUp) for action in step(state, seen, now))

    assert [gives_up(100, paused=True), gives_up(119), gives_up(120)] == [False, False, True]


def test_a_companion_passes_on_each_stop_but_not_a_reminder_of_one():
    state = started(escorted=True)

    def stop(reminder):
        order = pb.SupervisorMessage(stop=pb.Stop(signal=signal.SIGTERM, reminder=reminder))
        return step(state, events.Received(order), 1)

    passed_on = [actions.SignalLauncher(signal.SIGTERM)]
    assert [stop(reminder=True), stop(reminder=True), stop(reminder=False)] == [passed_on, [], passed_on]
