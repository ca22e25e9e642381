"""What a report says of each rank, and how the displays show it."""

import pytest

from nccl_supervisor.proto.v1.observation_pb2 import RankObservation
from nccl_supervisor.proto.v1.report_pb2 import RankStatus
from nccl_supervisor.proto.v1.supervisor_pb2 import Observations, Start
from nccl_supervisor.supervisor.cli.client.as_json import as_json
from nccl_supervisor.supervisor.cli.commands import incidents
from nccl_supervisor.supervisor.core.diagnosis.observed_ranks import ObservedRanks
from nccl_supervisor.supervisor.core.job import reporting
from nccl_supervisor.supervisor.core.layout import Layout
from nccl_supervisor.supervisor.view.terminal import display, status_view
from nccl_supervisor.supervisor.view.web import views
from nccl_supervisor.supervisor.view.web.evidence import evidence
from support.made_up import STARTED_AT, STUCK_AT, hang, training


def report_of(*observations, age_s=1000, killed=(), **fields):
    ranks = ObservedRanks(["node-a"], Layout(Start(nodes=1, world_size=len(observations))))
    numbered = [RankObservation(rank=rank, **each) for rank, each in enumerate(observations)]
    ranks.observe(0, Observations(ranks=numbered, serial=1), 0)
    report = training(0, updated_at=STARTED_AT + age_s, **fields)
    reporting.add_ranks(report, ranks, None, set(killed))
    return report


def test_an_unknown_exit_status_is_not_shown_as_0():
    unknown = {"exit": {"status_unknown": True}}
    seen = RankObservation(rank=0, **unknown)
    fault = hang(culprit=0, evidence={"ranks": [seen]})
    report = report_of(unknown, {"exit": {"status": 0}}, unknown, killed=[2], incidents=[fault])

    in_json = [(each["state"], each["exit_status"], each.get("status_unknown")) for each in as_json(report)["ranks"]]
    assert in_json == [("exited", None, True), ("exited", 0, False), ("killed", None, True)]
    assert display.as_text(status_view.lines(report, running=True)).count("exited (status unknown)") == 1
    assert "rank 0: ended, status unknown" in display.as_text(incidents.lines(report, running=True))
    assert dict(views.rank(report.ranks[0])["facts"])["exit"] == "status unknown"
    assert dict(views.rank(report.ranks[1])["facts"])["exit"] == "exit status 0"
    assert dict(evidence(seen)["facts"])["process"] == "gone, status unknown"


@pytest.mark.parametrize(
    ("seen", "age_s", "escorted", "state"),
    [
        ({"pid": 7}, 1, False, "STARTING"),
        ({"pid": 7}, 10, False, "UNWATCHED"),
        ({}, 60, False, "STARTING"),
        ({}, 1, True, "STARTING"),
        ({}, 60, True, "UNWATCHED"),
    ],
)
def test_a_rank_has_time_to_attach_before_it_is_unwatched(seen, age_s, escorted, state):
    assert RankStatus.State.Name(report_of(seen, age_s=age_s, escorted=escorted).ranks[0].state) == state


def test_a_rank_that_holds_the_gil_has_its_line_without_a_look():
    report = report_of({"heartbeat": {"phase": "TRAINING"}, "silent": True, "dumped_site": STUCK_AT})

    assert dict(views.rank(report.ranks[0])["facts"])["at"] == "data.py:41 in fetch: self.ready.wait()"
