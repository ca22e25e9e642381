"""Ranks that wait in collectives which a CUDA graph replays."""

import pytest

from nccl_supervisor.proto.v1.report_pb2 import Incident
from support.cluster import Cluster, named
from support.world import Die, Enter, Stay


def syncs(launched, seconds=10_000):
    return Stay(seconds, working=True, doing="GPU_SYNC", launched=launched)


def job(programs, **settings):
    return Cluster({rank: [Enter(), *steps] for rank, steps in programs.items()}, hang_timeout_s=10, **settings)


def test_the_rank_that_has_launched_least_is_named_though_the_others_have_come_unequally_far():
    incident = job({0: [syncs(103)], 1: [Stay(launched=100)], "rest": [syncs(105)]}).run_to_incident(within_s=13)

    assert named(incident) == ("hang", [1])
    assert incident.summary == "rank 1 on node-a never reached a CUDA graph's collective of the default group"


def test_so_is_one_that_holds_the_gil():
    incident = job({1: [Stay(flags=("silent",))], "rest": [syncs(5)]}).run_to_incident(within_s=13)

    assert named(incident) == ("hang", [1])


@pytest.mark.parametrize(("death", "within_s"), [(Die(0, last_words=True), 3), (Die(0), 33)])
def test_one_that_has_left_is_an_exit(death, within_s):
    running = job({1: [Stay(0.5, launched=1), death], "rest": [syncs(5)]}).run(within_s - 4)

    assert running.incidents == [] and named(running.run_to_incident(within_s=4)) == ("exit", [1])


@pytest.mark.parametrize(
    "programs",
    [
        {"rest": [syncs(5, 100)]},
        {0: [syncs(5, 100)], "rest": [Stay(100, launched=5)]},
        {1: [syncs(4, 100)], "rest": [syncs(5, 100)]},
    ],
    ids=["on every rank", "while the others sleep", "before a replay"],
)
def test_a_long_kernel_is_no_hang(programs):
    assert [each for each in job(programs).run_to_end().incidents if each.action] == []


def test_replays_that_never_end_on_any_rank_have_the_long_deadline():
    running = job({"rest": [syncs(5)]}, group_timeout_s=200).run(150)

    assert running.incidents == [] and running.status().waits
    assert running.run_to_incident(within_s=50).action == Incident.RESTART
