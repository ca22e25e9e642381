"""The work that a fault has probably made a job repeat, and its cost in GPU-hours."""

import pytest

from nccl_supervisor.proto.v1.supervisor_pb2 import AgentMessage
from nccl_supervisor.supervisor.core.events import Heard
from nccl_supervisor.supervisor.core.job.records import MAX_DETAILED
from nccl_supervisor.supervisor.view import cost
from support.cluster import Cluster
from support.world import Die, Enter, Stay, work

LONG = [Enter(), work(20), Enter()]
NCCL = {"heartbeat": {"error_handling": "async 3"}}


def failing(fault=None, **settings):
    return Cluster({1: [Enter(), work(20), fault or Die()], "rest": LONG}, {"rest": LONG}, **settings)


def tell(job, agent, **record):
    job.handle(Heard(agent, AgentMessage(record=record)))


@pytest.mark.parametrize("fault", [Die(), Stay()], ids=["crash", "hang"])
def test_the_work_since_the_last_save_is_on_the_bill(fault):
    job = failing(fault, facts=(facts := {"saves": {}})).run(11)
    facts["saves"] = {"since_last_s": 0}
    job.run(1)
    facts["saves"] = {}
    report = job.run_to_end()

    [incident] = report.incidents
    assert report.probably_repeated_s == incident.probably_repeated_s == pytest.approx(8.5, abs=1.5)
    assert cost.incident_lines(incident)[0].endswith("the work since the last save")
    assert "work that was probably repeated" in cost.lost_text(report)
    age_s = report.updated_at - report.started_at
    assert cost.trained_share(report) * age_s == pytest.approx(40 - report.probably_repeated_s, abs=2)


def test_without_a_save_the_whole_attempt_is():
    [incident] = failing(facts={"saves": {}}).run_to_end().incidents

    assert (incident.no_save_seen, incident.probably_repeated_s) == (True, pytest.approx(20, abs=1))
    assert "no save was seen" in cost.incident_lines(incident)[0]


@pytest.mark.parametrize("facts", [{}, {"saves": {}, "keeping": {}}], ids=["an earlier worker", "keep()"])
def test_nothing_is_guessed_where_saves_are_not_watched_or_steps_are_known(facts):
    report = failing(facts=facts).run_to_end()

    assert (len(report.incidents), report.probably_repeated_s, report.gpu_hours) == (1, 0, 0)
    assert "GPU" not in cost.lost_text(report)


@pytest.mark.parametrize(("facts", "visible", "gpus"), [(NCCL, 0, 4), (NCCL, 1, 1), ({}, 8, 4)])
def test_gpu_hours_count_the_gpus_that_ranks_have(facts, visible, gpus):
    job = failing(Stay(), facts=facts | {"saves": {}})
    tell(job, next(iter(job.agents)), gpus=visible)
    report = job.run_to_end()

    assert report.gpu_hours * 3600 == pytest.approx(gpus * (report.updated_at - report.started_at))
    assert report.lost_gpu_hours * 3600 == pytest.approx(gpus * (60 + 20), rel=0.05)
    assert cost.lost_text(report).endswith("GPU-hours lost")


def test_a_large_job_has_every_nodes_logs_and_the_details_of_the_guilty_one():
    job = Cluster({7: [Enter(), work(5), Die()], "rest": LONG}, {"rest": LONG}, ranks=24, nodes=24).run(1)
    logs = [{"stream": "STDERR", "path": "/logs/attempt_{attempt}/{local_rank}/stderr.log", "local_ranks": [0]}]
    for agent, node in reversed(job.agents.items()):
        seat = {"first_rank": node.state.hello.start.first_rank, "ranks": 1, "logs": logs}
        tell(job, agent, name=f"of-{seat['first_rank']}", seats=[seat], command=["supervisor"])
    job.run(10).kill_supervisor(keep_state=True)
    report = job.reconnect().run_to_end()

    detailed = [record.name for record in report.nodes if record.command]
    assert (len(report.nodes), len(detailed), "of-7" in detailed) == (24, MAX_DETAILED, True)
    assert [(file.node, file.path) for file in report.incidents[0].logs] == [("of-7", "/logs/attempt_0/0/stderr.log")]
