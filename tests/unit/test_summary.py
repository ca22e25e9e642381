"""The one summary of a job, and that the terminal, the page, the metrics and the webhook all say what it says."""

import itertools
import random
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from nccl_supervisor.proto.v1.report_pb2 import Incident, RankStatus, Report
from nccl_supervisor.supervisor.view.summary import Condition, summarize
from nccl_supervisor.supervisor.view.terminal import status_view
from nccl_supervisor.supervisor.view.web import metrics, views
from nccl_supervisor.supervisor.view.web.board import Entry
from nccl_supervisor.supervisor.view.webhook.announcer import Announcer
from support.made_up import STARTED_AT, all_lost, hang, stuck, training, with_ranks

FAILED = {"state": "FAILED", "exit_status": 1}
TOO_FEW = "only 1 of 2 nodes came in 600 s"
BLIND = [{"ranks": [0], "text": "not watching the default group"}]
BROKEN = (RankStatus.STOPPED, RankStatus.CRASHED, RankStatus.UNREACHABLE)
STYLES = {"good": "bold green", "neutral": "bold", "warn": "bold yellow", "bad": "bold red"}


def short_wait(**fields):
    report = stuck(4, 2, **fields)
    report.longest_wait_s = 2
    return report


STORIES = {
    "healthy": (training(), "training", True),
    "healthy on hold": (training(held_s=60), "training", True),
    "a short wait": (short_wait(), "waiting", True),
    "a short wait in set-up": (short_wait(attempts=[{}]), "waiting", False),
    "a hang": (stuck(4, 2), "waiting", False),
    "a hang on hold": (stuck(4, 2, held_s=60), "held", False),
    "every rank stopped": (with_ranks(training(), state="STOPPED"), "in_trouble", False),
    "every rank blocked": (with_ranks(training(), collectives_per_s=0), "quiet", False),
    "every rank holds the GIL": (with_ranks(training(), state="SILENT"), "quiet", False),
    "a reported stall": (training(longest_wait_s=70, stalled_s=70), "stalled", False),
    "a stall": (training(longest_wait_s=5), "quiet", False),
    "no rate yet": (with_ranks(training(updated_at=STARTED_AT + 101), collectives_per_s=0), "training", True),
    "a node lost": (with_ranks(training(), [3], state="UNREACHABLE"), "in_trouble", False),
    "all lost on hold": (with_ranks(training(held_s=60), state="UNREACHABLE"), "unreachable", False),
    "all lost for long": (all_lost(), "failed", False),
    "all lost and back": (training(incidents=all_lost().incidents), "training", True),
    "not python": (with_ranks(training(attempts=[{}]), state="UNWATCHED"), "unwatched", False),
    "a blind spot": (with_ranks(training(unwatched_groups=BLIND), collectives_per_s=0), "partly_unwatched", True),
    "no node yet": (training(0, state="WAITING", attempts=[]), "pending", False),
    "set-up": (with_ranks(training(attempts=[{}]), state="STARTING"), "starting", False),
    "a restart": (training(state="STOPPING", incidents=[hang()]), "restarting", False),
    "a stop during a restart": (training(state="STOPPING", incidents=[hang()], last_attempt=True), "stopping", False),
    "a restart that waits for new nodes": (
        with_ranks(training(state="WAITING", incidents=[hang()]), state="UNREACHABLE"),
        "restarting",
        False,
    ),
    "a takeover": (with_ranks(training(state="WAITING", taking_over=True), state="UNREACHABLE"), "taking_over", False),
    "no restart left": (training(state="STOPPING", incidents=[hang(action="FAIL")]), "failing", False),
    "a stop": (training(state="STOPPING", attempt=1, incidents=[hang()]), "stopping", False),
    "success": (training(state="SUCCEEDED", exit_status=0), "succeeded", False),
    "stopped": (training(state="STOPPED", exit_status=143), "stopped", False),
}


def random_report(seed):
    choose = random.Random(seed).choice
    state = choose([*Report.State.keys(), *["RUNNING"] * 7])
    fields = {"state": state, "attempt": choose([0, 1]), "held_s": choose([0, 0, 60])}
    fields["incidents"] = choose([[], [hang(action=choose(Incident.Action.keys()))]])
    fields["unwatched_groups"] = choose([[], [], BLIND])
    if state in ("SUCCEEDED", "FAILED", "STOPPED"):
        fields |= {"exit_status": 1, "ending": "ended: so", "ending_cause": choose(Report.Cause.keys())}
    report = choose([training, training, short_wait, lambda **fields: stuck(4, 2, **fields)])(**fields)
    with_ranks(report, choose([[], [], [1], range(4)]), state=choose(RankStatus.State.keys()))
    return with_ranks(report, choose([[], [], range(4)]), collectives_per_s=0)


def scraped(entry):
    families = text_string_to_metric_families(metrics.exposition([entry]).decode())
    samples = itertools.chain.from_iterable(family.samples for family in families)
    return {
        ":".join([name.removeprefix("nccl_supervisor_"), *(labels[key] for key in labels if key != "job_name")]): value
        for name, labels, value, *_ in samples
    }


def posted(*reports):
    messages = []
    announcer = Announcer(messages.append)
    for report in reports:
        announcer.hear(report)
    return messages


def with_news(report):
    """The webhook is told only of incidents and endings. This one is of no attempt, so it changes nothing else."""
    copy = Report.FromString(report.SerializeToString())
    copy.incidents.add(attempt=99, kind="STRAGGLER", at=time.time() + 3600)
    return copy


@pytest.mark.parametrize("story", STORIES)
def test_the_condition(story):
    report, condition, is_training = STORIES[story]
    summary = summarize(report)
    assert (summary.condition.value, summary.training) == (condition, is_training)


def test_the_four_displays_agree():
    seen = set()
    for report in [*(story[0] for story in STORIES.values()), *map(random_report, range(300))]:
        line, page = status_view.lines(report, running=True)[1], views.details(Entry(report))
        gauges, message = scraped(Entry(report)), posted(with_news(report))[-1]
        seen.add(condition := page["condition"])

        assert line.text.lower().startswith(page["title"].lower()), report
        assert (line.style, line.text.endswith(page["reason"])) == (STYLES[page["tone"]], True), report
        assert [name for name in gauges if name.startswith("condition:") and gauges[name]] == [f"condition:{condition}"]
        assert (message["condition"], message["reason"]) == (condition, page["reason"]), report
        assert gauges["training"] == message["training"] == page["training"], report
        endings = [name for name in gauges if name.startswith("ending:")]
        assert endings == ([f"ending:{message['ending_cause']}"] if page["ended"] else []), report

        # Whatever they agree on must also be true.
        broken = any(each.state in BROKEN for each in report.ranks)
        if broken or report.longest_wait_s >= 10 or report.state != Report.RUNNING:
            assert (page["training"], condition == "training") == (False, False), report
        assert page["training"] or page["tone"] != "good" or condition == "succeeded", report
    assert seen == {each.value for each in Condition} - {"unknown"}


def test_a_held_hang_says_who_waits_for_whom_and_for_how_long():
    report = stuck(4, 2, held_s=60)
    page, lines = views.details(Entry(report)), [line.text for line in status_view.lines(report, running=True)]

    assert page["title"] == "Held, waiting for 12 s"
    assert [(each["who"], each["whom"]) for each in page["waits"]] == [("ranks 0-1, 3 on node-0", "rank 2 on node-0")]
    assert lines[1:3] == ["HELD, waiting for 12 s: no timeout runs; 1 running, 3 waiting", report.waits[0]]
    assert "on hold for 60 s more" in lines


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"ending_cause": "TOO_FEW_NODES", "ending_reason": TOO_FEW, "ending": "failed: other words"}, TOO_FEW),
        ({"ending": f"failed: {TOO_FEW}"}, f"the job failed: {TOO_FEW}"),  # From an older release.
        ({"ending_cause": "FAULT", "ending": "failed", "incidents": [hang(action="FAIL")]}, "hang in attempt 0"),
        ({"ending": "failed", "incidents": [hang(action="FAIL")]}, "hang in attempt 0, and the job failed"),
        ({"ending_cause": "LAUNCHER", "ending": "failed with status 1"}, "the job failed with status 1"),
    ],
)
def test_every_display_says_why_a_job_failed(fields, reason):
    report = training(**FAILED | fields)

    assert status_view.lines(report, running=False)[1].text.endswith(f"with exit status 1: {reason}")
    assert views.overview(Entry(report))["reason"] == reason
    assert f"\n{reason}\n" in posted(report)[-1]["text"]
    assert scraped(Entry(report))[f"ending:{fields.get('ending_cause', 'no_cause').lower()}"] == 1


def test_a_job_whose_status_is_unknown_is_not_said_to_have_status_0():
    report = training(state="STOPPED", exit_status=0, ending_cause="STATUS_UNKNOWN", ending="has ended somehow")
    with_ranks(report, [1], state="EXITED", status_unknown=True)

    assert "status 0" not in status_view.lines(report, running=False)[1].text
    assert "exit status unknown" in posted(report)[-1]["text"]
    assert views.details(Entry(report))["grid"]["status_unknown"] == [1]
    assert scraped(Entry(report))["ranks_with_unknown_status"] == 1


def test_the_webhook_hears_of_an_ending_that_is_taken_back():
    lost = all_lost(at=time.time() + 3600)
    back = training(incidents=lost.incidents)
    messages = posted(lost, lost, back, back, training(state="SUCCEEDED", exit_status=0, incidents=lost.incidents))

    assert [(each["event"], each["condition"]) for each in messages] == [
        ("incident", "failed"),
        ("end", "failed"),
        ("resume", "training"),
        ("end", "succeeded"),
    ]
    assert (messages[0]["incident"]["result"], messages[1]["ending_cause"]) == ("out_of_reach", "all_nodes_lost")
    assert summarize(back).ranks.suspects == {}
    assert [views.details(Entry(each))["attempts"][0]["fault"] for each in (lost, back)] == ["node", None]


@pytest.mark.parametrize(("kind", "named"), [("NODE", []), ("STRAGGLER", [2])])
def test_a_noted_incident_marks_its_ranks_unless_they_were_only_out_of_reach(kind, named):
    report = training(incidents=[{"kind": kind, "ranks": [2], "result": "NOTED"}])

    assert views.details(Entry(report))["grid"]["named"] == named


def test_a_job_out_of_reach_loses_time_before_it_has_an_incident_and_has_no_rate():
    report = with_ranks(training(lost_s=12), state="UNREACHABLE")
    lines = [line.text for line in status_view.lines(report, running=True)]

    assert "trained 90.0% of 16 min 40 s; lost 12 s; no incidents" in lines
    assert lines[-1].split() == ["3", "node-0", "1003", "unreachable", "-", "-", "-", "-"]
    assert dict(views.rank(report.ranks[3])["facts"]) == {"state": "unreachable", "pid": "1003"}


@pytest.mark.parametrize(("fields", "shown"), [({}, True), (FAILED, False)])
def test_a_job_that_has_ended_has_no_hold_and_no_spares(fields, shown):
    report = training(held_s=60, spares=["node-z"], **fields)
    text = " ".join(line.text for line in status_view.lines(report, running=True))
    page, gauges = views.details(Entry(report)), scraped(Entry(report))

    assert ("60 s more" in text, "node-z" in text) == (shown, shown)
    assert (page["held_s"], page["spare_count"]) == (gauges["hold_seconds"], gauges["spare_nodes"])
    assert (page["held_s"], page["spare_count"]) == ((60, 1) if shown else (0, 0))
