"""What `status`, `stacks`, `incidents` and `collectives` print, from made-up reports."""

import io
import itertools
import re
import sys

import pytest

from nccl_supervisor.proto.text import duration_text
from nccl_supervisor.proto.transport import MAX_MESSAGE_BYTES
from nccl_supervisor.proto.v1.observation_pb2 import RankObservation
from nccl_supervisor.proto.v1.report_pb2 import RankStatus
from nccl_supervisor.proto.v1.supervisor_pb2 import Inspection
from nccl_supervisor.supervisor.cli.client.following import Poll
from nccl_supervisor.supervisor.cli.commands import collectives, incidents, live, stacks
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot
from nccl_supervisor.supervisor.server import inspection
from nccl_supervisor.supervisor.view.terminal import display, status_view, trace
from support.made_up import STUCK_AT, WAITS_AT, all_reduces, hang, seen_at, stuck, training


def status_text(report, running=True):
    return display.as_text(status_view.lines(report, running=running))


def incidents_text(report, **options):
    return display.as_text(incidents.lines(report, running=True, **options))


def rows(text):
    return [re.split(" {2,}", line) for line in re.split(r"^rank  .*\n", text, flags=re.M)[1].splitlines()]


def test_durations():
    expected = {1.84: "1.8 s", 65: "65 s", 119.7: "2 min", 250: "4 min 10 s", 11_100: "3 h 5 min", 183_600: "2 d 3 h"}
    assert {seconds: duration_text(seconds) for seconds in expected} == expected


@pytest.mark.parametrize(
    ("fields", "running", "expected"),
    [
        ({}, True, "TRAINING for 15 min: 4 running"),
        ({"attempt": 1}, True, "TRAINING again for 15 min"),
        ({"attempts": [{}]}, True, "NOT TRAINING YET"),
        ({"state": "STOPPING"}, True, "NOT TRAINING: its workers are being ended"),
        ({"state": "FAILED", "exit_status": 1}, False, "FAILED at .*, with exit status 1"),
        ({}, False, "UNKNOWN: no supervisor answers"),
    ],
)
def test_the_second_line_says_whether_it_trains(fields, running, expected):
    assert re.match(expected, status_text(training(**fields), running).splitlines()[1])


def test_a_job_with_a_lost_node_or_no_collectives_is_not_said_to_train():
    lost, still = training(), training()
    lost.ranks[3].state = RankStatus.UNREACHABLE
    for rank in still.ranks:
        rank.collectives_per_s = 0
    assert "\nIN TROUBLE: 1 unreachable, 3 running\n" in status_text(lost)
    assert rows(status_text(lost))[0][0] == "3"
    assert "\nQUIET" in status_text(still)


def test_status_has_the_time_lost_and_whose_the_restarts_are():
    text = status_text(training(attempt=1, incidents=[hang()], lost_s=65, escorted=True))
    assert "trained 90.0% of 16 min 40 s; lost 65 s to 1 incident" in text
    assert "restarts are its launcher's" in text


def test_the_end_of_a_chain_of_waits_comes_before_an_old_straggler():
    report = stuck(4, culprit=3, incidents=[hang(culprit=1, kind="STRAGGLER", action="NONE")])
    report.ranks[0].waits_for[:] = [2]
    assert [row[0] for row in rows(status_text(report))] == ["3", "0", "1", "2"]


def test_16384_ranks_are_two_rows():
    found = rows(status_text(stuck(16_384, culprit=10_922)))
    assert [(row[0], row[1], row[-1]) for row in found] == [
        ("10922", "node-1365", "data.py:41"),
        ("0-10921, 10923-16383", "2048 nodes", "train.py:88"),
    ]


@pytest.mark.parametrize(("width", "height"), [(40, 7), (60, 11), (80, 23), (200, 60)])
@pytest.mark.parametrize("ranks", [2, 16, 1000])
def test_the_suspect_is_on_any_screen(ranks, width, height):
    culprit = ranks - 1
    report = stuck(ranks, culprit, attempt=1, incidents=[hang(details=["a long story " * 20] * 4)])
    for each in report.ranks[: culprit - 1]:  # A pipeline, in which no two ranks are alike.
        each.waits_for[:] = [each.rank + 1]
    lines = status_view.fitted(report, running=True, width=width, height=height)

    assert len(lines) <= height
    assert max(len(line.text) for line in lines) <= width
    assert lines[1].text.startswith("WAITING for 12 s")
    first = rows(display.as_text(lines))[0]
    assert (first[0], first[-1]) == (str(culprit), "data.py:41")


def test_jobs_share_a_screen_and_the_rest_are_counted():
    poll = Poll(0, [training(job=f"job-{number}", id=str(number)) for number in range(20)], [], [])
    lines = live.screenful(poll, width=80, height=23)
    shown = display.as_text(lines).count("\nTRAINING")
    assert shown >= 5
    assert len(lines) <= 23
    assert lines[-1].text.startswith(f"and {20 - shown} more jobs")


def test_stacks_put_the_suspect_first_then_the_odd_and_say_what_is_unseen():
    report = stuck(300, culprit=200)
    report.ranks[7].state, report.ranks[8].state = RankStatus.STOPPED, RankStatus.UNWATCHED
    dump = [{"thread": "main", "frames": [WAITS_AT]}, {"thread": "0x1", "frames": [STUCK_AT]}]
    seen = [seen_at(rank, WAITS_AT | {"file": f"/scratch/{rank}/train.py"}) for rank in range(6)]
    seen += [seen_at(6, WAITS_AT | {"line": 90}), RankObservation(rank=9)]
    seen += [RankObservation(rank=200, silent=True, dumped_stacks=dump)]
    found = Inspection(job="llama", ranks=seen)

    text = display.as_text(stacks.lines(found, report, full=False))
    assert re.findall("^ranks? .*", text, re.M) == [
        "rank 200 on node-25: the others wait for it; holds the GIL",
        "rank 6 on node-0",
        "ranks 0-5 (6 ranks) on node-0",
    ]
    assert re.search("thread 0x1:\n +data.py:41 in fetch", text)
    assert "no stack of rank 7: stopped" in text
    assert stacks.document(found, report, full=False)["unseen"] == {
        "stopped": [7],
        "unwatched": [8],
        "unanswered": [9],
        "unsampled": [*range(10, 200), *range(201, 300)],
    }


def test_long_and_many_stacks_are_cut_but_keep_the_users_line_and_the_usual_one():
    library = [{"file": "/lib/site-packages/torch/a.py", "line": line, "function": "f"} for line in range(20)]
    seen = [seen_at(rank, STUCK_AT | {"line": rank}) for rank in range(30)]
    seen += [seen_at(rank, *library, WAITS_AT, *library, site=WAITS_AT) for rank in range(30, 40)]
    short, full = (
        display.as_text(stacks.lines(Inspection(ranks=seen), training(40), full=full)) for full in (False, True)
    )
    assert "ranks 7-29: 23 other stacks" in short
    assert re.search(r"\.\.\. 16 frames\n +> train.py:88.*\n +\.\.\. 12 frames", short)
    assert (full.count("data.py"), full.count("torch/a.py")) == (30, 40)


def test_an_inspection_of_a_large_job_keeps_every_suspect():
    def view(rank):
        if rank == 998:
            return RankView(rank, "node", RankObservation(rank=rank, heartbeat={}, silent=True))
        late = rank == 999
        group = {"backend": "nccl", "name": "0", "members": [{"stop": 1000, "step": 1}], "issued": 93 - late}
        last = all_reduces(92) if late else all_reduces(93, "RUNNING")
        # At the same line as the others, so that only the waits tell it from them.
        seen = seen_at(rank, WAITS_AT, groups=[group], collectives=last, parked_s=5, blocked="YES")
        return RankView(rank, "node", seen, seen.look)

    ranks = [seen.rank for seen in inspection.chosen(Snapshot({rank: view(rank) for rank in range(1000)}))]
    assert (len(ranks), ranks[-2:]) == (256, [998, 999])


def test_an_inspection_of_deep_stacks_fits_in_a_message():
    seen = seen_at(0, WAITS_AT | {"source": "x" * 100_000})
    views = {rank: RankView(rank, "node", seen, seen.look) for rank in range(256)}
    assert 0 < Inspection(ranks=inspection.chosen(Snapshot(views))).ByteSize() < MAX_MESSAGE_BYTES


def test_an_incident_shows_its_phases_dumps_and_both_sides():
    phases = {"detect_s": 60, "collect_s": 0.2, "abort_s": 0.6, "kill_s": 0.1, "start_s": 1, "first_collective_s": 3.1}
    text = incidents_text(training(incidents=[hang(phases=phases, recorder_dumps="/my dumps/0")]))
    assert "lost 65 s: detect 60 s, collect 0.2 s, abort 0.6 s, kill 0.1 s, start 1 s, first collective 3.1 s" in text
    assert "torchfrtrace --allow-incomplete-ranks '/my dumps/0'" in text
    assert re.search(r"rank 2: blamed\n +train.py:88.*\n +> data.py:41.*\n\n +ranks 0-1, 3 .*\n +> train.py:88", text)
    assert re.search(r"rank 2\n(.*finished\n){3} +ranks 0-1, 3\n(.*finished\n){2}.*#93 Float\[8\].*running", text)
    assert "torchfrtrace" not in incidents_text(training(incidents=[hang()]))


def test_victims_share_a_line_and_the_culprit_has_its_traceback():
    own = {"type": "ValueError", "message": "bad", "traceback": "Traceback\n  the cause"}
    broken = {"type": "RuntimeError", "origin": "CONNECTION", "traceback": "Traceback\n  an effect"}
    seen = [seen_at(rank, WAITS_AT, error=broken | {"message": f"closed by peer {rank}"}) for rank in (0, 1, 3)]
    report = training(incidents=[hang(evidence={"ranks": [*seen, seen_at(2, STUCK_AT, error=own)]})])
    text = incidents_text(report)
    assert re.search("rank 2 raised ValueError\n.*\n +the cause\n +ranks 0-1, 3 raised RuntimeError\n +closed", text)
    assert (text.count("an effect"), incidents_text(report, full=True).count("an effect")) == (0, 3)


def test_100_incidents_stay_readable_and_each_can_be_had():
    report = training(incidents=[hang(attempt, culprit=2 if attempt % 4 else 1) for attempt in range(100)])
    text = incidents_text(report)
    assert len(text.splitlines()) < 50
    assert re.search(r"^75 +hang +2 +1 h 21 min +2-4, 6-8", text, re.M)
    shown = [incidents_text(report, **options) for options in ({}, {"number": 37}, {"every": True})]
    assert [re.findall(r"^#(\d+)", each, re.M) for each in shown] == [["100"], ["37"], [*map(str, range(1, 101))]]


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_our_styles_and_none_of_a_workers(monkeypatch, no_color):
    nasty = "\x1b[2J[blink]x[/]:smile:\r\u202e"
    frame = {"file": nasty, "function": nasty, "source": nasty}
    error = {"type": nasty, "message": nasty, "traceback": nasty, "site": frame}
    seen = seen_at(0, frame, handling=error, collectives=[{"op": nasty, "group": nasty}])
    report = stuck(2, 1, job=nasty, incidents=[hang(summary=nasty, recorder_dumps=nasty, evidence={"ranks": [seen]})])
    report.ranks[0].node = nasty
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    for lines in (
        status_view.lines(report, running=True),
        incidents.lines(report, running=True),
        stacks.lines(Inspection(ranks=[seen]), report, full=False),
    ):
        monkeypatch.setattr(sys, "stdout", terminal := Terminal())
        display.show(lines)
        assert bool(re.search(r"\x1b\[[\d;]*3\dm", terminal.getvalue())) != bool(no_color)
        text = re.sub(r"\x1b\[[\d;]*m", "", terminal.getvalue())
        assert r"\x1b[2J[blink]x[/]:smile:\r\u202e" in text
        assert not re.search("[\x1b\r\u202e]", text)


def test_a_trace_has_slices_that_never_overlap_and_instants():
    queued = all_reduces(5, "QUEUED")
    for index, each in enumerate(queued):  # Issued 1 ms apart, and 2.5 ms long.
        each |= {"issued_at": 1e9 + index / 1000, "duration_ms": 2.5 if each["state"] == "FINISHED" else None}
    found = Inspection(ranks=[seen_at(rank, WAITS_AT, collectives=queued) for rank in (0, 1)])
    events = trace.document(found, {0: "a", 1: "b"}, None)["traceEvents"]

    names = {each["args"]["name"]: each["pid"] for each in events if each["name"] == "process_name"}
    own = [each for each in events if each["ph"] != "M" and each["pid"] == names["rank 1 on b"]]
    assert [(each["name"], each["ph"], each["ts"], each.get("dur")) for each in own[-2:]] == [
        ("all_reduce #4", "X", 3000, 2500),
        ("all_reduce #5 (queued)", "i", 4000, None),
    ]
    slices = sorted((each["tid"], each["ts"], each["ts"] + each["dur"]) for each in events if each["ph"] == "X")
    assert len(slices) == 8
    assert all(one[0] != other[0] or one[2] <= other[1] for one, other in itertools.pairwise(slices))


def test_json_does_not_spell_out_the_members_of_a_huge_group():
    group = {"backend": "nccl", "name": "0", "members": [{"stop": 16_384, "step": 1}]}
    found = Inspection(ranks=[seen_at(0, WAITS_AT, groups=[group], collectives=all_reduces(5))])
    [last] = collectives.document(found, 1)["ranks"][0]["collectives"]
    assert (last["members"], last["member_ranges"]) == (None, [{"start": 0, "stop": 16_384, "step": 1}])


def test_kept_state_in_the_status():
    figures = {"step": 4212, "steps_per_s": 3.94, "kept_step": 4210, "cost_share": 0.007, "bytes": 7_800_000_000}
    healthy, troubled = training(keeping=figures), training(keeping={"step": 9, "trouble": "on rank 1, \x1b[2J"})

    assert "step 4,212, 3.94 a second; step 4,210 is kept, at a cost of 0.7% of the time and 7.3 GiB" in status_text(
        healthy
    )
    assert "\nreached step 4,212\n" in status_text(healthy, running=False)
    assert "step 9; no step is kept\nnot keeping new steps: on rank 1, \\x1b[2J" in status_text(troubled)
    assert "step" not in status_text(training())
