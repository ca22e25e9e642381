"""Which of a daemon's jobs a greeting belongs to."""

import asyncio
import functools
import time

import pytest

from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.supervisor.core.events import Heard, Ordered
from nccl_supervisor.supervisor.server import jobs
from nccl_supervisor.supervisor.server.host import Outbox
from nccl_supervisor.supervisor.server.storage.history import History
from support.cluster import Cluster
from support.sandbox import DEADLINE_S
from support.world import Enter, work

RAN = {"joined": True, "start": pb.Start(id="0@1", nodes=2, world_size=2)}


@pytest.fixture
def history(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "_HISTORY_S", DEADLINE_S)
    return History(tmp_path)


def in_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


def hello(agent, job_id, nodes=2, escorted=False, **fields):
    limits = {"join_timeout_s": 3600, "node_timeout_s": 3600}
    spec = pb.JobSpec(id=job_id, name="job", min_nodes=nodes, max_nodes=nodes, escorted=escorted, **limits)
    return pb.Hello(job=spec, agent_id=agent, node=agent, workers=1, **fields)


async def greet(daemon, greeting):
    host = await daemon.host_for(greeting)
    host.attach(greeting.agent_id, Outbox())
    host.handle(Heard(greeting.agent_id, pb.AgentMessage(hello=greeting)))
    host.handle(Heard(greeting.agent_id, pb.AgentMessage(ready=pb.Ready())))
    return host


@pytest.mark.parametrize(
    ("old_node", "joins"),
    [(hello("member", "old", **RAN), True), (hello("member", "old", nodes=3, **RAN), False)],
    ids=["a member", "a member of another size"],
)
@in_a_loop
async def test_new_nodes_join_an_older_job_only_if_it_fits(history, old_node, joins):
    daemon = jobs.Jobs(history, print)
    relaunch = await greet(daemon, hello("fresh", "new"))

    assert (await greet(daemon, old_node) is relaunch, relaunch.spec.id) == (joins, "old" if joins else "new")


@in_a_loop
async def test_an_idle_node_of_a_lost_job_does_not_end_a_relaunch(history):
    lost = {"state": "FAILED", "exit_status": 1, "ending_cause": "ALL_NODES_LOST"}
    history.save(Report(job="job", id="old", started_at=time.time(), **lost))
    daemon = jobs.Jobs(history, print)
    relaunch = await greet(daemon, hello("fresh", "new"))

    old = await greet(daemon, hello("spare", "old", joined=True))
    assert (old.ended, relaunch.ended) == (True, False)


@in_a_loop
async def test_a_name_means_the_job_that_has_members_and_not_one_that_has_only_a_spare(history):
    earlier = Cluster({"rest": [Enter(), work()]}, ranks=2, nodes=2, spares=1).run(1)
    daemon = jobs.Jobs(history, print)
    [relaunch] = {await greet(daemon, hello(agent, "new")) for agent in "ab"}
    left_over = await greet(daemon, earlier["c"].state.greeting(earlier.now))

    assert daemon.named("job") == [left_over, relaunch]
    assert await greet(daemon, hello("c", "newer")) is relaunch


@in_a_loop
async def test_a_new_launch_does_not_inherit_the_stop_of_another_launchers_job(history):
    daemon = jobs.Jobs(history, print)
    stopped = await greet(daemon, hello("old", "old", escorted=True))
    stopped.handle(Ordered(pb.ControlRequest(command="STOP")))

    assert await greet(daemon, hello("new", "new", escorted=True)) is not stopped
