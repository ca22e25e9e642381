"""A countdown says how long a wait has lasted, and when we will act on it."""

import re

import pytest

from support.cluster import Cluster, named
from support.world import Enter, Stay, work

STEP = Enter()
HANG = {1: [STEP, Stay()], "rest": [STEP, STEP]}
SILENT = ("silent",)
UNTIMED = r" \(no timeout is running, except PyTorch's own, which ends the wait in (499|50[01]) s\)$"

# Each has a timeout of 30 s: its story, its settings, and the words for a wait of about 100 s.
KINDS = {
    "hang": (HANG, {}, r"ranks 0, 2-3 have waited (\d+) s for rank 1 in all_reduce #2 .*; rank 1 is idle at data.py"),
    "network": ({"rest": [Enter(never_ends=True)]}, {}, r"every rank has started .* has not ended after (\d+) s"),
    "node": ({"rest": [work(0.5), STEP]}, {}, r"lost node-b, .*; ranks 0-1 have waited (\d+) s for ranks 2-3 in all_r"),
    "stall": ({"rest": [STEP, Stay()]}, {"stall_timeout_s": 30}, r"every rank has been idle for (\d+) s"),
    "shutdown": ({1: [STEP, Stay(phase="ENDED")], "rest": [STEP]}, {}, r"teardown has taken (\d+) s; rank 1 is idle"),
    "frozen": (
        {1: [STEP, Stay(flags=SILENT)], "rest": [STEP]},
        {"busy_timeout_s": 30},
        r"training is over, and nothing has moved for (\d+) s; rank 1 is idle with the GIL held",
    ),
}


def start(kind):
    story, settings, _ = KINDS[kind]
    job = Cluster(story, nodes=2, hang_timeout_s=30, **settings).run(0.2)
    if kind == "node":
        job["b"].lose_power()
    return job


def times_shown(text):
    """The seconds in the brackets at the end."""
    return [float(each) for each in re.findall(r"in ([\d.]+) s", text.rpartition(" (")[2])]


def promises(job, within_s):
    """Runs to the next incident. Returns its time, and each countdown on the way with the times that it gave."""
    seen, known = [], len(job.incidents)
    while len(job.run(0.5).incidents) == known:
        assert job.now < within_s, seen[-1:]
        seen += [(text, [job.now + left_s for left_s in times_shown(text)]) for text in job.report.waits]
    assert seen
    return job.incidents[-1].at, seen


def broken(acted_at, seen):
    """A countdown is as old as the last look, and rounded."""
    return [text for text, times in seen if not any(abs(at - acted_at) <= 2 for at in times)]


@pytest.mark.parametrize("kind", KINDS)
def test_every_countdown_gives_the_time_at_which_we_act(kind):
    acted_at, seen = promises(start(kind), within_s=33)

    assert acted_at >= 30
    assert broken(acted_at, seen) == []
    assert all(len(times) == 1 for _, times in seen[6:])


def test_both_limits_are_given_until_the_rank_is_measured():
    job = Cluster(HANG, group_timeout_s=1800)

    assert job.run(2).report.waits[0].endswith("(acting in 59 s if rank 1 proves idle, otherwise in 1789 s)")
    assert job.run(1).report.waits[0].endswith("(acting in 58 s)")


def test_a_rank_that_is_seen_saving_needs_no_measuring():
    job = Cluster({1: [STEP, Stay(doing="SAVING")], "rest": [STEP, STEP]})

    assert job.run(2).report.waits[0].endswith("(acting in 589 s)")


def test_a_rank_that_wakes_to_poll_is_shown_with_the_busy_timeout_that_it_gets():
    job = Cluster({1: [STEP, Stay(wakes_every_s=5)], "rest": [STEP, STEP]}, ranks=2, busy_timeout_s=100).run(6)
    acted_at, seen = promises(job, within_s=102)

    assert acted_at >= 100
    assert broken(acted_at, seen) == []
    assert any(re.search(r"\(acting in 5\d s if rank 1 stays idle, otherwise in 8\d s\)", text) for text, _ in seen)


def test_a_rank_that_polls_in_shutdown_is_promised_no_end():
    job = Cluster({1: [STEP, Stay(phase="ENDED", wakes_every_s=5)], "rest": [STEP]})

    assert re.search(r"\(acting in 5\d s if rank 1 stays idle\)$", job.run(103).report.waits[0])


def test_a_stall_of_ranks_that_poll_is_promised_no_end():
    job = Cluster({"rest": [STEP, Stay(wakes_every_s=5)]}, stall_timeout_s=30)

    assert re.search(r"\(acting in 2\d s if rank 0 stays idle\)$", job.run(53).report.waits[0])


def test_of_several_waits_each_gives_the_time_of_the_first_to_run_out():
    story = {0: [Enter(group="a")], 1: [Stay(look={"polls": True})], 2: [Enter(group="b")], 3: [Stay()]}
    story[0].insert(0, work(10))
    job = Cluster(story, groups={"a": [0, 1], "b": [2, 3]}, hang_timeout_s=20)
    acted_at, seen = promises(job, within_s=22)

    assert any("rank 1 is polling" in text for text, _ in seen)
    assert broken(acted_at, seen) == []


def test_a_paused_rank_does_not_hide_the_timeout_of_another():
    job = Cluster({1: [Stay(flags=("paused",))], 2: [work()], "rest": [STEP]}, busy_timeout_s=100, hang_timeout_s=20)

    assert job.run(10.5).report.waits[0].endswith("(acting in 90 s)")


def test_a_deadlock_whose_minority_is_open_is_not_promised_at_once():
    job = Cluster({0: [Enter(group="a")], 1: [STEP], "rest": [work()]}, groups={"a": [0, 1, 2, 3]}, busy_timeout_s=20)

    assert broken(*promises(job, within_s=22)) == []


def test_pytorchs_own_timeout_is_given_when_it_comes_before_ours():
    job = Cluster(HANG, hang_timeout_s=900, group_timeout_s=100)

    assert job.run(10.5).report.waits[0].endswith("; PyTorch's own timeout comes first (acting in 90 s)")


@pytest.mark.parametrize("kind", KINDS)
def test_a_hold_stops_the_timeout_and_not_the_age_of_the_wait(kind):
    job = start(kind).run(5).command("HOLD", hold_s=100)
    report = job.run(95).report

    [text] = report.waits
    assert int(re.match(KINDS[kind][2], text)[1]) == pytest.approx(100, abs=1.5)
    in_collective = kind in ("hang", "network", "node")
    assert re.search(UNTIMED if in_collective else r" \(no timeout is running\)$", text)
    assert report.longest_wait_s == pytest.approx(100, abs=1.5)

    acted_at, seen = promises(job.run(6), within_s=138)
    assert acted_at >= 135
    assert broken(acted_at, seen) == []
    assert int(re.match(KINDS[kind][2], seen[-1][0])[1]) == pytest.approx(134, abs=2)


@pytest.mark.parametrize("stay", [Stay(flags=("paused",)), Stay(flags=("traced",)), Stay(doing="DEBUGGING")])
def test_a_pause_or_a_debugger_stops_the_timeout_and_not_the_age(stay):
    report = Cluster({1: [STEP, stay], "rest": [STEP, STEP]}, ranks=2).run(100.5).report

    assert re.fullmatch(r"rank 0 has waited 100 s for rank 1 .*" + UNTIMED, report.waits[0])
    assert report.longest_wait_s == pytest.approx(100, abs=1)


def test_a_pause_of_the_ranks_that_wait_stops_the_timeout_and_not_the_age():
    report = Cluster({"rest": [Enter(never_ends=True)]}, facts={"paused": True}).run(100.5).report

    assert re.search("has not ended after 100 s" + UNTIMED, report.waits[0])


def test_a_destroy_says_who_waits_for_whom():
    job = Cluster({0: [STEP, Stay(call="DESTROY")], 1: [STEP, Stay()]}, ranks=2).command("HOLD", hold_s=100)

    assert re.match(
        "teardown has taken (19|20) s, and rank 0 waits for rank 1; rank 1 is", job.run(20).status().waits[0]
    )


def test_the_log_gives_the_time_once_a_hold_is_over():
    job = Cluster(HANG).run(1).command("HOLD", hold_s=50).run(70)

    during, after = (line for line in job.log if "have waited" in line)
    assert "(no timeout is running" in during
    assert re.search(r"have waited 5[12] s .* \(acting in (59|60) s\)", after)
    assert named(job.run_to_incident(within_s=42)) == ("hang", [1])
