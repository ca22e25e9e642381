import random

import pytest

from nccl_supervisor.proto.v1.observation_pb2 import Heartbeat, RankObservation
from nccl_supervisor.proto.v1.supervisor_pb2 import Observations, Start
from nccl_supervisor.supervisor.core.diagnosis.limits import Limits
from nccl_supervisor.supervisor.core.diagnosis.observed_ranks import ObservedRanks
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot
from nccl_supervisor.supervisor.core.diagnosis.straggler import StragglerWatch
from nccl_supervisor.supervisor.core.diagnosis.watch import Watch
from nccl_supervisor.supervisor.core.layout import Layout
from nccl_supervisor.supervisor.core.wording.verdicts import describe


def reports(seconds, shares_at, moving_at=lambda second: True, ranks=4, seed=0, sampled=True):
    """Feeds a second at a time. Each share of time in collectives is sampled by ten polls, as in a worker."""
    rng, watch, found = random.Random(seed), StragglerWatch(), []
    beats = [Heartbeat(phase="TRAINING", collectives=1) for _ in range(ranks)]
    for second in range(seconds):
        for beat, share in zip(beats, shares_at(second), strict=True):
            beat.watched_s += 1
            beat.in_collective_s += sum(rng.random() < share for _ in range(10)) / 10 if sampled else share
            beat.collectives += 4 * moving_at(second)
        if verdict := watch.add(beats):
            found.append((second, verdict))
    return found


def test_a_plain_straggler_is_reported_once_within_seconds_with_its_cost():
    [(second, verdict)] = reports(200, lambda _: [1, 1, 0.1, 1])

    assert (second, verdict.ranks) == (5, [2])
    summary = describe(verdict, Snapshot({2: RankView(2, "node-a", RankObservation())})).summary
    assert summary.startswith("rank 2 on node-a keeps the others waiting")
    assert 80 <= int(summary.split("about ")[1].split("%")[0]) <= 100


def test_a_slight_one_takes_longer():
    [(second, verdict)] = reports(200, lambda _: [0.1, 0.4, 0.4, 0.4])

    assert verdict.ranks == [0]
    assert second >= 15


def test_one_long_pause_makes_no_straggler():
    def pausing(second):
        return 20 <= second % 100 < 80

    assert reports(500, lambda s: [0, 1, 1, 1] if pausing(s) else [0.2] * 4, lambda s: not pausing(s)) == []


def test_two_slow_ranks_are_no_straggler():
    assert reports(200, lambda _: [0.1, 0.1, 0.9, 0.9]) == []


def test_sampling_noise_makes_none_in_hours():
    assert reports(20_000, lambda _: [0.5, 0.5], ranks=2) == []


def test_ranks_that_take_turns_to_wait_make_none_in_hours():
    rng = random.Random(1)

    def turns(_):
        first = sum(rng.random() < 0.5 for _ in range(10)) / 10
        return [first, 1 - first]

    assert reports(50_000, turns, ranks=2, sampled=False) == []


@pytest.mark.parametrize(("slowed_for_s", "first_report"), [(0, 5), (20, 25)])
def test_time_in_which_standbys_slow_a_node_does_not_count(slowed_for_s, first_report):
    watch = Watch(ObservedRanks(["node-a"], Layout(Start(nodes=1, world_size=2))), Limits(), 1)
    for second in range(30):
        seen = Observations(serial=second, slowed_by_standbys=second < slowed_for_s)
        for rank in (0, 1):
            beat = Heartbeat(phase="TRAINING", collectives=1 + 4 * second, watched_s=second)
            beat.in_collective_s = rank * second
            seen.ranks.add(rank=rank, pid=1, heartbeat=beat)
        watch.observe(0, seen, second)
        if watch.step(second).straggler:
            break

    assert second == first_report
