"""The check that follows a `network` incident: whom it names, whom it spares, and how long it may take."""

import math
import random
import signal

import pytest

from nccl_supervisor.agent.core.events import KeptChanged
from nccl_supervisor.proto import timeouts
from nccl_supervisor.proto.v1.keeping_pb2 import NodeKeeping
from nccl_supervisor.proto.v1.report_pb2 import Incident, Report
from nccl_supervisor.supervisor.core.diagnosis import pairs
from nccl_supervisor.supervisor.view.terminal import incident_view
from support.cluster import Cluster, named, outcome
from support.world import Die, Enter, work

BROKEN = {"rest": [Enter(), work(2), Die(1, "Connection reset by peer", "CONNECTION")]}
TRAINING = {"rest": [Enter(), work(0.5)] * 400}
CUT, SLOW = {"failure": "they could not connect in 8 s"}, {"all_reduce_s": 1.5}


def cluster(nodes, spares=0, *, faults=1, **settings):
    return Cluster(*[BROKEN] * faults, TRAINING, ranks=2 * nodes, nodes=nodes, spares=spares, **settings)


def with_links(job, **answers):
    for letter, answer in answers.items():
        job[letter].pair_answer = answer
    return job


def restarted(job, within_s=5, attempt=1):
    """The incident, once the next attempt has begun."""
    job.run(within_s, until=lambda: job.job.attempt == attempt).run(1)
    assert job.job.attempt == attempt, job.log
    return job.incidents[-1]


def members(job):
    return "".join(status.node[-1] for status in job.report.ranks[::2])


def meetings(job):
    return sum(order.HasField("meet") for node in job.agents.values() for order in node.pair_orders) // 2


def test_a_node_that_fails_with_two_partners_is_named_and_swapped_for_a_spare():
    port = {"name": "mlx5_0:1", "state": "ACTIVE", "errors": [{"name": "symbol_error", "count": 1212, "rise": 40}]}
    job = with_links(cluster(4, spares=1), b=CUT | {"ports": [port]})
    incident = restarted(job)

    assert (named(incident), incident.pair_check.bad_nodes) == (("network", [2, 3]), ["node-b"])
    assert incident.summary.endswith(" failed on ranks 0-7; the pair check names node-b")
    assert incident.details[-1].startswith("node-b failed with node-a and failed with node-d. A spare takes its place")
    assert (members(job), job.report.spares, job["b"].alive, job.report.restarts) == ("aecd", ["node-b"], True, 1)
    assert "attempt 1 runs on 4 nodes, now with node-e, without node-b" in job.log
    shown = "\n".join(line.text for line in incident_view.lines(1, incident, full=False))
    for text in (shown, "\n".join(job.log)):
        assert "round 2, node-d and node-b: failed: they could not connect in 8 s" in text
        assert "node-b mlx5_0:1 (ACTIVE): symbol_error 1,212 (40 during the check)" in text
    assert "round 2, node-c and node-a: passed, 10.0 ms for an all-reduce" in shown
    assert all(node.pair_orders[-1].HasField("finish") for node in job.agents.values())


@pytest.mark.parametrize("fault", [CUT, SLOW])
@pytest.mark.parametrize(("nodes", "spares"), [(2, 1), (3, 0), (3, 1), (5, 0), (2, 3)])
def test_any_member_is_found_whatever_the_count(nodes, spares, fault):
    for place, letter in enumerate("abcde"[:nodes]):
        job = with_links(cluster(nodes, spares), **{letter: fault})
        incident = restarted(job)

        assert (incident.pair_check.bad_nodes, incident.ranks) == ([f"node-{letter}"], [2 * place, 2 * place + 1])
        assert (letter in members(job)) == (not spares) == ("no sound spare is there" in incident.details[-1])


def test_a_bad_spare_is_not_blamed_for_the_incident_and_is_not_tested_again():
    job = with_links(cluster(3, spares=1, faults=2, max_restarts=2), d=CUT)
    incident = restarted(job)
    assert (named(incident), incident.pair_check.bad_nodes) == (("network", []), ["node-d"])
    assert "no rank is to blame" in incident.summary

    orders = len(job["d"].pair_orders)
    job["a"].pair_answer = CUT
    assert restarted(job, attempt=2).pair_check.bad_nodes == ["node-a"]
    assert (len(job["d"].pair_orders), members(job)) == (orders, "abc")


def test_a_repaired_node_comes_back_when_another_one_breaks():
    job = with_links(cluster(2, spares=1, faults=2, max_restarts=2), b=CUT)
    assert (restarted(job).pair_check.bad_nodes, members(job)) == (["node-b"], "ac")

    with_links(job, b=job["a"].pair_answer, c=CUT)
    assert (restarted(job, attempt=2).pair_check.bad_nodes, members(job)) == (["node-c"], "ab")


@pytest.mark.parametrize(
    ("nodes", "links", "met", "why"),
    [
        (4, {}, 2, "every pair passed"),
        (4, {"a": {"all_reduce_s": 0.09}}, 2, "every pair passed"),
        (4, dict.fromkeys("abcd", SLOW), 2, "every pair passed"),
        (4, dict.fromkeys("abcd", CUT), 2, "every pair failed"),
        (3, dict.fromkeys("ab", CUT), 3, "every pair failed"),
        (4, dict.fromkeys("ab", CUT), 4, "too many nodes did badly"),
        (8, dict.fromkeys("ace", CUT), 4, "too many nodes did badly"),
        (4, {"a": {"trouble": "no GPU"}}, 4, "not every pair could be tested"),
        (4, {"a": {"all_reduce_s": math.nan}}, 6, "not every pair could be tested"),
    ],
)
def test_nobody_is_named_without_clear_evidence(nodes, links, met, why):
    job = with_links(cluster(nodes), **links)
    incident = restarted(job)

    assert (named(incident), incident.pair_check.bad_nodes, meetings(job)) == (("network", []), [], met)
    assert any(f"names no node: {why}" in line for line in job.log)
    assert job.strikes == {}


def test_a_node_that_fails_only_once_is_not_named():
    job = with_links(cluster(4, spares=1, lag=lambda: 0.2), b=CUT)
    job.run(10, until=lambda: len(job["b"].pair_orders) == 2)
    job["b"].pair_answer = job["a"].pair_answer

    assert "no node did badly twice" in restarted(job).details[-1]
    assert members(job) == "abcd"


def test_two_nodes_cannot_be_told_apart_so_no_time_is_spent():
    job = with_links(cluster(2), b=CUT)

    assert (named(restarted(job)), job["a"].pair_orders) == (("network", []), [])
    assert any(line.startswith("no pair check: it takes 3 nodes") for line in job.log)


def test_other_faults_and_other_endings_get_no_check():
    crash = Cluster({1: [Enter(), Die()], "rest": [Enter(), Enter()]}, ranks=6, nodes=3)
    last, alone = cluster(3, max_restarts=0), cluster(1, spares=2)
    assert (named(restarted(crash)), named(restarted(alone))) == (("crash", [1]), ("network", []))
    assert outcome(last.run_to_end()) == ("failed", 0, 1)

    for job in (crash, last, alone):
        assert (job["a"].pair_orders, job.incidents[0].HasField("pair_check")) == ([], False)


def test_an_agent_of_an_earlier_release_is_left_out_and_not_waited_for():
    job = cluster(4, spares=-1)
    old = job.add_node(earlier_release=True)
    incident = restarted(with_links(job, b=CUT))

    assert (incident.pair_check.bad_nodes, old.pair_orders) == (["node-b"], [])
    assert any("earlier release cannot take part: node-d" in line for line in job.log)


def test_a_helper_that_cannot_start_blames_nobody_and_its_words_stay_text():
    job = with_links(cluster(2, spares=1), b=CUT)
    job["b"].pair_trouble = "no torch\n\x1b[2J"
    incident = restarted(job)

    assert (named(incident), meetings(job), members(job)) == (("network", []), 0, "ab")
    assert incident.details[-1] == r"node-b could not take part: no torch\n\x1b[2J"


def test_a_silent_node_is_waited_for_only_until_the_deadline_and_that_time_is_lost():
    job = cluster(4)
    job["d"].ignores.add("pair_order")
    assert job.run(20).report.waits == ["testing the nodes in pairs, to find a bad one (loading torch)"]
    incident = restarted(job, timeouts.PAIR_LOAD_S)

    assert (incident.result, incident.ranks) == (Incident.RECOVERED, [])
    assert incident.details[-1] == "node-d could not take part: it did not answer in time"
    assert timeouts.PAIR_LOAD_S <= incident.pair_check.took_s <= incident.phases.start_s <= incident.lost_s
    assert "(pair check 65 s)" in "".join(line.text for line in incident_view.lines(1, incident, full=False))


def stuck_in_a_meeting(nodes, spares, **settings):
    """Node b never answers its first."""
    job = cluster(nodes, spares, lag=lambda: 0.2, **settings)
    job.run(10, until=lambda: job["b"].pair_orders)
    job["b"].ignores.add("pair_order")
    job.run(3)
    assert job.report.waits == ["testing the nodes in pairs, to find a bad one (round 1 of 2)"]
    return job


@pytest.mark.parametrize(("backend", "limit_s"), [("gloo", timeouts.GLOO_PAIR_S), ("nccl", timeouts.NCCL_PAIR_S)])
def test_the_jobs_backend_is_tested_and_sets_the_deadline(backend, limit_s):
    job = stuck_in_a_meeting(4, 0, backend=backend)
    load, meet = job["a"].pair_orders

    assert (load.load.nccl, meet.meet.limit_s) == (backend == "nccl", limit_s)
    assert named(restarted(job, limit_s + timeouts.PAIR_ANSWER_S)) == ("network", [])


def test_a_node_that_is_lost_in_mid_check_is_not_waited_for():
    job = stuck_in_a_meeting(4, 1)
    job["b"].lose_power()

    assert (named(restarted(job, 2)), members(job)) == (("network", []), "aecd")


def test_a_stop_does_not_wait_for_the_check():
    job = stuck_in_a_meeting(4, 0).command("STOP")

    assert outcome(job.run_to_end(1))[:2] == ("stopped", 0)


def test_a_signal_to_every_node_does_not_wait_for_the_check():
    job = stuck_in_a_meeting(4, 0)
    for node in job.agents.values():
        node.leave(signal=signal.SIGTERM)

    assert outcome(job.run_to_end(1))[:2] == ("stopped", 0)


def with_kept_shards(job, letters):
    """The members, in their order, say that they hold a step."""

    def holding(rank):
        parts = [{"kind": "SHARDS", "name": "model", "digest": f"shard{rank}"}, {"digest": f"private{rank}"}]
        return {"rank": rank, "snapshot": {"id": 1 << 50, "step": 9, "world_size": 2 * len(letters), "parts": parts}}

    for place, node in enumerate(job[letter] for letter in letters):
        holdings = [holding(2 * place), holding(2 * place + 1)]
        node.handle(KeptChanged(NodeKeeping(peer={"agent": node.name}, holdings=holdings)))
    return job.run(0.5)


def test_a_drained_node_keeps_its_state_through_the_check_and_its_partner_is_still_found():
    job = with_kept_shards(stuck_in_a_meeting(4, 2), "abcd")
    with_links(job, a=CUT).command("DRAIN", node="node-b")

    assert (restarted(job).pair_check.bad_nodes, members(job), job["b"].alive) == (["node-a"], "efcd", True)


@pytest.mark.parametrize("has_state", [False, True])
def test_the_check_gives_way_to_a_node_that_has_little_time_to_hand_over(has_state):
    job = stuck_in_a_meeting(4, 1)
    if has_state:
        with_kept_shards(job, "abcd")
    job["c"].leave(signal=signal.SIGTERM)
    job.run(2)

    assert (job.job.attempt, job["c"].alive) == (int(has_state), has_state)
    assert any("called off, since node-c must hand over" in line for line in job.log) == has_state
    assert job["a"].pair_orders[-1].HasField("finish") == has_state


def test_shards_are_written_before_a_job_grows_by_a_node_that_the_check_has_cleared():
    job = cluster(2, faults=2, max_restarts=2, max_nodes=3, last_call_s=0, keep_every_s=600, lag=lambda: 0.2)
    job.run_to_incident(10)
    job.add_node().pair_answer = CUT
    assert (restarted(job).pair_check.bad_nodes, members(job)) == (["node-c"], "ab")

    with_kept_shards(job, "ab")
    with_links(job, c=job["a"].pair_answer).run(
        10, until=lambda: job.incidents[1:] and job.incidents[1].pair_check.took_s
    ).run(1)
    assert (job.job.attempt, job.report.state) == (1, Report.STOPPING)  # These nodes never answer a write.
    assert "every pair passed" in job.incidents[1].details[-1]


@pytest.mark.parametrize("keep_state", [False, True])
def test_a_new_supervisor_skips_a_check_that_had_begun(keep_state):
    job = stuck_in_a_meeting(4, 0).kill_supervisor(keep_state=keep_state).reconnect().await_takeover()

    assert (named(restarted(job)), len(job["a"].pair_orders)) == (("network", []), 2)


def test_a_new_supervisor_remembers_the_bad_node():
    job = with_links(cluster(2, spares=1), a=CUT)
    restarted(job)
    job.kill_supervisor(keep_state=False).reconnect().await_takeover()
    job["b"].lose_power()
    job.add_node()
    job.command("RESTART")

    assert restarted(job, 40, attempt=2) and members(job) == "cd"
    assert job.incidents[0].pair_check.bad_nodes == ["node-a"]


@pytest.mark.parametrize("seed", range(10))
def test_late_and_repeated_messages_never_blame_a_sound_node(seed):
    job = with_links(cluster(4, spares=1, chaos=seed), c=CUT)
    job.run(300, until=lambda: job.incidents and job.incidents[0].pair_check.HasField("took_s"))

    assert job.incidents[0].pair_check.HasField("took_s")
    assert job.incidents[0].pair_check.bad_nodes in ([], ["node-c"])


def test_random_faults_never_name_a_sound_node_and_a_single_one_is_always_found():
    for seed in range(2000):
        chance = random.Random(seed)
        nodes = [f"n{number}" for number in range(chance.randint(3, 20))]
        spares = nodes[chance.randint(2, len(nodes)) :]
        faulty = chance.sample(nodes, chance.choice([0, 1, 1, 2, chance.randint(0, len(nodes))]))
        times = {node: chance.choice([math.inf, chance.uniform(1, 8)]) for node in faulty}

        def play(number, turn, times=times, chance=chance):
            assert len({node for pair in turn for node in pair}) == 2 * len(turn), "a node is in two pairs at once"
            for pair in turn:
                seconds = max(times.get(node) or chance.uniform(0.04, 0.15) for node in pair)
                yield pairs.Trial(number, pair, None if seconds == math.inf else seconds, failed=seconds == math.inf)

        trials = list(play(1, pairs.first_round(nodes)))
        turns = pairs.second_round(nodes, spares, trials)
        trials += [trial for turn in turns for trial in play(2, turn)]
        found = pairs.bad_nodes(trials)

        assert len(turns) <= 2 and len({frozenset(trial.pair) for trial in trials}) == len(trials), seed
        assert isinstance(found, pairs.Doubt) or set(found) <= set(faulty), seed
        if len(faulty) == 1 and faulty[0] not in spares:
            assert found == faulty, seed
