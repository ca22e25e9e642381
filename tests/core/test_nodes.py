"""Nodes that come and go, a supervisor that dies, and the operator's hand."""

import signal

import pytest

from nccl_supervisor.supervisor.core.diagnosis import observed_ranks
from nccl_supervisor.supervisor.core.events import RefusedError
from support.cluster import Cluster, named, outcome
from support.world import Die, Enter, Stay, work

STEP = Enter()
TRAINING = {"rest": [STEP, work(0.5)] * 200}
CRASH = {1: [STEP, work(5), Die(-signal.SIGSEGV)], "rest": [STEP, STEP]}


def places(job):
    return {agent.name[-1]: agent.start.node_rank for agent in job.agents.values() if agent.running}


def test_it_says_how_many_nodes_have_come_and_gives_up_in_the_end():
    job = Cluster(min_nodes=3, max_nodes=3, join_timeout_s=100).run(10)
    job.add_node()

    assert outcome(job.run_to_end()) == ("failed", 0, 1)
    assert job.log == [
        "waiting to start: 1 of 3 nodes have come",
        "waiting to start: 2 of 3 nodes have come",
        "job job failed: only 2 of 3 nodes came in 100 s",
    ]


def test_an_elastic_job_waits_a_last_call_for_more_nodes():
    job = Cluster(TRAINING, min_nodes=1, max_nodes=3)

    assert places(job.run(29)) == {}
    assert places(job.run(2)) == {"a": 0}


def test_node_ranks_are_honoured_and_not_given_twice():
    job = Cluster(TRAINING, ranks=2, spares=-1, min_nodes=3, max_nodes=3)
    for place in (2, 0):
        job.add_node(node_rank=place)
    with pytest.raises(RefusedError, match="node-a already has --node-rank=2"):
        job.add_node(node_rank=2)
    job.add_node(node_rank=1)

    assert places(job.run(1)) == {"a": 2, "b": 0, "d": 1}


def arriving(letters, *attempts, nodes, **settings):
    job = Cluster(*attempts, ranks=2 * nodes, nodes=nodes, spares=-nodes, **settings)
    for letter in letters:
        job.add_node(letter)
    return job


@pytest.mark.parametrize("letters", ["cab", "bca", "cba"])
def test_places_follow_the_names_whatever_the_order_of_arrival(letters):
    assert places(arriving(letters, TRAINING, nodes=3).run(1)) == {"a": 0, "b": 1, "c": 2}


def test_names_are_compared_as_text_as_torchrun_does():
    job = arriving(["9", "10"], TRAINING, nodes=2).run(1)

    assert [rank.node for rank in job.report.ranks[::2]] == ["node-10", "node-9"]


def test_a_node_rank_wins_over_the_name():
    job = arriving("ba", TRAINING, nodes=3)
    job.add_node("c", node_rank=0)

    assert places(job.run(1)) == {"c": 0, "a": 1, "b": 2}


def test_the_last_to_arrive_is_the_spare_and_its_name_moves_nobody():
    job = arriving("dcba", TRAINING, TRAINING, nodes=3).run(5)
    assert (places(job), list(job.report.spares)) == ({"b": 0, "c": 1, "d": 2}, ["node-a"])
    job["d"].lose_power()

    assert places(job.run(35)) == {"b": 0, "c": 1, "a": 2}


def test_nodes_that_join_later_follow_the_members_in_the_order_of_their_names():
    job = arriving("c", TRAINING, TRAINING, nodes=3, min_nodes=1).run(35)
    for letter in "ba":
        job.add_node(letter)

    assert places(job.run(3)) == {"c": 0, "a": 1, "b": 2}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda job: setattr(job, "workers", 3),
            "this node has --nproc-per-node=3, but job job has --nproc-per-node=2",
        ),
        (lambda job: setattr(job.spec, "max_nodes", 4), "this node has --nnodes=2:4, but job job has --nnodes=2"),
    ],
)
def test_a_node_of_another_shape_is_refused_with_both_values(change, words):
    job = Cluster(TRAINING, nodes=2)
    job.spec = type(job.spec).FromString(job.spec.SerializeToString())
    change(job)

    with pytest.raises(RefusedError, match=words):
        job.add_node()


def test_a_lost_node_is_replaced_by_a_spare_and_the_others_keep_their_ranks():
    job = Cluster(TRAINING, TRAINING, ranks=6, nodes=3, spares=1).run(5)
    assert (places(job), list(job.report.spares)) == ({"a": 0, "b": 1, "c": 2}, ["node-d"])
    job["b"].lose_power()

    assert job.run(29).incidents == []
    assert named(job.run_to_incident(within_s=3)) == ("node", [2, 3])
    assert places(job.run(1)) == {"a": 0, "d": 1, "c": 2}
    assert job["d"].notices[0] == "the job has all its nodes, so this one waits as a spare"
    assert "attempt 1 runs on 3 nodes, now with node-d, without node-b" in job.log


def test_without_a_spare_an_elastic_job_shrinks_and_later_grows_for_free():
    job = Cluster(*[TRAINING] * 3, ranks=6, nodes=3, min_nodes=2).run(5)
    job["a"].lose_power()
    assert places(job.run(35)) == {"c": 0, "b": 1}
    assert job["b"].start.world_size == 4

    job.add_node()
    assert places(job.run(3)) == {"c": 0, "b": 1, "d": 2}
    report = job.run_to_end()
    assert (outcome(report), report.restarts, len(report.incidents)) == (("succeeded", 2, 0), 1, 1)


def test_a_cut_control_path_restarts_nothing_while_training_goes_on():
    job = Cluster(TRAINING, nodes=2).run(5)
    job["b"].disconnect()

    assert job.run(80).report.ranks[3].state == job.report.ranks[3].UNREACHABLE
    assert (outcome(job.reconnect().run_to_end()), job.incidents) == (("succeeded", 0, 0), [])


def test_a_node_that_is_still_cut_off_at_the_end_is_not_taken_for_a_success():
    job = Cluster(TRAINING, nodes=2).run(5)
    job["b"].disconnect()

    assert outcome(job.run_to_end()) == ("failed", 0, 1)
    assert named(job.incidents[0]) == ("node", [2, 3])


def test_a_node_that_returns_ends_its_old_attempt_before_it_joins():
    job = Cluster({2: [STEP, work()], "rest": [STEP, STEP]}, TRAINING, nodes=2).run(1)
    job["b"].disconnect()
    job.run_to_incident(within_s=35)
    assert job.run(60)["b"].running

    assert outcome(job.reconnect().run_to_end()) == ("succeeded", 1, 0)
    assert [start.restarts for start in job["b"].starts] == [0, 1]


def test_nodes_that_reconnect_between_attempts_keep_their_ranks():
    job = Cluster(CRASH, CRASH, CRASH, TRAINING, nodes=2, max_restarts=5)
    job.run(60, until=lambda: "the next starts in 1 s" in "".join(job.log))
    for letter in "ab":
        job[letter].disconnect()
    for letter in "ba":
        job[letter].connect()

    assert places(job.run(5)) == {"a": 0, "b": 1}


def test_a_node_whose_peers_fail_as_it_goes_is_named_without_the_timeout():
    job = Cluster(TRAINING, nodes=2, backend="gloo").run(5)
    job["b"].lose_power()
    for rank in (2, 3):
        job.world.workers[rank].death = Die()

    assert named(job.run_to_incident(within_s=4)) == ("node", [2, 3])


@pytest.mark.parametrize(("spares", "last"), [(1, {"c": 0, "b": 1}), (0, {"a": 0, "b": 1})])
def test_a_node_that_is_blamed_again_and_again_is_swapped_if_a_spare_waits(spares, last):
    job = Cluster(CRASH, CRASH, TRAINING, nodes=2, spares=spares, max_restarts=5)

    assert places(job.run(8)) == {"a": 0, "b": 1}
    assert places(job.run(8)) == last


def test_a_scripts_own_error_is_not_held_against_its_node():
    bug = {1: [Die(1, "bad batch")], "rest": [STEP]}

    assert places(Cluster(bug, bug, TRAINING, nodes=2, spares=1, max_restarts=5).run(8)) == {"a": 0, "b": 1}


def test_a_signal_to_one_node_gives_its_place_to_a_spare():
    job = Cluster(TRAINING, TRAINING, nodes=2, spares=1).run(5)
    job["b"].leave(signal=signal.SIGTERM)

    assert places(job.run(3)) == {"a": 0, "c": 1}
    assert (job.incidents[0].summary, job["b"].exit_status is None) == ("node-b was sent SIGTERM", False)


@pytest.mark.parametrize(("spares", "signalled"), [(0, "b"), (1, "ab")])
def test_otherwise_a_signal_stops_the_job(spares, signalled):
    job = Cluster(TRAINING, nodes=2, spares=spares).run(5)
    for letter in signalled:
        job[letter].leave(signal=signal.SIGTERM)
        job.run(0.5)

    assert (outcome(job.run_to_end()), job.incidents) == (("stopped", 0, 143), [])


def test_a_signal_to_a_spare_that_hosts_the_supervisor_stops_the_job_before_it_goes():
    job = Cluster(TRAINING, nodes=2).run(1)
    host = job.add_node(hosts_supervisor=True)
    job.run(1)
    host.leave(signal=signal.SIGTERM)

    assert outcome(job.run_to_end()) == ("stopped", 0, 143)
    assert host.notices[-1] == "job job was stopped by SIGTERM"


def test_an_unfit_node_is_recorded_and_its_replacement_awaited():
    job = Cluster(CRASH, nodes=2).run(1)
    job["a"].ignores = {"teardown"}
    job.run_to_incident(within_s=6)
    job.run(1)["a"].leave(reason="GPU 0: lost", unfit=True)
    job["a"].ignores = set()
    job["a"].connect()
    job.run(60).add_node()

    assert outcome(job.run_to_end()) == ("succeeded", 1, 0)
    assert [incident.summary for incident in job.incidents][1:] == ["node-a cannot go on: GPU 0: lost"]


@pytest.mark.parametrize("keep_state", [True, False])
def test_a_new_supervisor_restarts_nobody_and_keeps_the_budget(keep_state):
    late_crash = {1: [STEP, work(100), Die()], "rest": [STEP, work(100), STEP]}
    job = Cluster(CRASH, late_crash, nodes=2, spares=1).run(10)
    job.kill_supervisor(keep_state=keep_state)
    job.run(20)["c"].connect()
    report = job.run(1).reconnect().await_takeover().report

    assert (outcome(report)[:2], report.restarts, len(report.incidents)) == (("running", 1), 1, 1)
    assert (outcome(job.run_to_end()), named(job.incidents[-1])) == (("failed", 1, 1), ("crash", [1]))


def test_a_fault_while_it_was_away_is_handled():
    job = Cluster(CRASH, nodes=2, backend="gloo").run(1)
    job.kill_supervisor(keep_state=False)
    job.run(20)["b"].connect()

    assert outcome(job.run(1).reconnect().run_to_end()) == ("succeeded", 1, 0)
    assert [named(incident) for incident in job.incidents] == [("crash", [1])]


def test_a_teardown_that_was_under_way_is_finished_and_counted_once():
    job = Cluster(CRASH, nodes=2)
    job["b"].ignores = {"fence"}
    job.run_to_incident(within_s=6)
    job.run(1).kill_supervisor(keep_state=True)
    job["b"].ignores = set()

    report = job.reconnect().run_to_end()
    assert (outcome(report), report.restarts, len(report.incidents)) == (("succeeded", 1, 0), 1, 1)


def test_an_operators_restart_uses_none_of_the_budget():
    report = Cluster(TRAINING, nodes=2, max_restarts=0).run(5).command("RESTART").run_to_end()

    assert (outcome(report), report.restarts, list(report.incidents)) == (("succeeded", 1, 0), 0, [])


def test_an_operators_stop_ends_every_node_and_spare():
    job = Cluster(TRAINING, nodes=2, spares=1).run(5).command("STOP")

    assert outcome(job.run_to_end()) == ("stopped", 0, 143)
    assert [agent.exit_status for agent in job.agents.values()] == [143] * 3


@pytest.mark.parametrize(("release_at_s", "acts_at_s"), [(None, 360), (100, 160)])
def test_no_timeout_runs_during_a_hold(release_at_s, acts_at_s):
    job = Cluster({1: [Stay()], "rest": [STEP]}).run(0.1).command("HOLD", hold_s=300)
    if release_at_s:
        job.run(release_at_s).command("HOLD", hold_s=0)

    assert job.run_to_incident(within_s=400).at == pytest.approx(acts_at_s, abs=1)


@pytest.mark.parametrize(
    ("story", "verdict"),
    [({131: [STEP, Stay()]}, ("hang", [131])), ({131: [STEP, Enter("barrier")]}, ("mismatch", [131]))],
)
def test_a_large_job_is_looked_at_in_a_sample_until_that_explains_nothing(story, verdict):
    job = Cluster(story | {"rest": [STEP, STEP]}, ranks=200, nodes=100, hang_timeout_s=8)

    assert named(job.run_to_incident(within_s=9)) == verdict
    looked_at = sum(agent.looks > 0 for agent in job.agents.values())
    assert looked_at in (range(2, 40) if verdict[0] == "hang" else [100])


@pytest.mark.parametrize(("ranks", "asks_moving_ranks"), [(4, True), (8, False)])
def test_status_pauses_a_very_large_job_only_if_some_rank_stands_still(monkeypatch, ranks, asks_moving_ranks):
    monkeypatch.setattr(observed_ranks, "_LARGE_RANKS", 4)
    moves = [STEP, work(0.3)] * 20
    job = Cluster({"rest": [STEP, work(8), *moves]}, ranks=ranks).run(5)

    assert all(rank.HasField("last_collective") for rank in job.status().ranks)
    looks = job.run(6)["a"].looks
    assert [rank.HasField("last_collective") for rank in job.status().ranks] == [asks_moving_ranks] * ranks
    assert job["a"].looks == looks + asks_moving_ranks


def test_a_signal_that_crosses_the_start_stops_the_job_at_once():
    job = Cluster(nodes=2, lag=lambda: 0.2)
    job.run(2, until=lambda: job.job.attempt == 0)
    for node in job.agents.values():
        node.leave(signal=signal.SIGTERM)

    assert (outcome(job.run_to_end(within_s=5)), job["a"].starts) == (("stopped", 0, 143), [])
