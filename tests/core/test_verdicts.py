"""One story for each rule, and for each healthy job that looks like it."""

import math
import re

import pytest

from nccl_supervisor.ncclext.shared.messages import rank_ranges
from nccl_supervisor.proto.v1.report_pb2 import Report
from support.cluster import Cluster, named, outcome
from support.world import Die, Enter, Stay, work

STEP = Enter()
STUCK = {1: [STEP, Stay()], "rest": [STEP, STEP]}


def test_an_idle_rank_is_named_as_in_the_manual():
    job = Cluster(STUCK, max_restarts=3)

    assert job.run(59).incidents == []
    job.run_to_end()
    assert re.fullmatch(
        r"ranks 0, 2-3 have waited 1[01] s for rank 1 in all_reduce #2 of the default group; "
        r"rank 1 is idle at data.py:41 in fetch: self.ready.wait\(\) \(acting in (49|50) s\)",
        job.log[0],
    )
    assert job.log[1:] == [
        "attempt 0: hang: rank 1 on node-a never reached all_reduce #2 of the default group\n"
        "  ranks 0, 2-3 have waited 60 s at train.py:88 in main: loss.backward()\n"
        "  rank 1 is idle at data.py:41 in fetch: self.ready.wait()\n"
        "  hint: If this wait is meant to take so long, raise --hang-timeout or use "
        "nccl_supervisor.expect_pause(seconds).\n"
        "  restarting (1 of 3)\n"
        "  more: supervisor incidents job",
        job.log[2],
        "job job succeeded after 1 restart",
    ]
    assert job.log[2].startswith("attempt 1: aborted 4 ranks and restarted (1 of 3); training again after 0.")


@pytest.mark.parametrize(
    ("stay", "settings", "acts_at_s"),
    [
        (Stay(), {}, 60),
        (Stay(), {"hang_timeout_s": 5}, 5),
        (Stay(flags=("silent", "stopped")), {}, 60),
        (work(), {}, 590),
        (work(), {"busy_timeout_s": 100}, 100),
        (Stay(doing="SAVING"), {}, 590),
        (Stay(doing="NETWORK_CALL"), {}, 590),
        (Stay(doing="LOADING_DATA"), {}, 60),
        (Stay(), {"group_timeout_s": 30}, 27),
        (Stay(), {"busy_timeout_s": 20}, 20),
        (Stay(), {"max_restarts": 0}, 590),
        (Stay(), {"max_restarts": 0, "hang_timeout_s": 60}, 60),
        (Stay(), {"group_timeout_s": 1801}, 1791),
    ],
)
def test_which_timeout_applies(stay, settings, acts_at_s):
    job = Cluster({1: [STEP, stay], "rest": [STEP, STEP]}, ranks=2, **settings)

    assert job.run(acts_at_s - 0.1).incidents == []
    assert named(job.run_to_incident(within_s=0.6)) == ("hang", [1])


def test_a_second_hang_at_the_same_line_gets_the_busy_timeout():
    elsewhere = {1: [STEP, Stay(line=99)], "rest": [STEP, STEP]}
    job = Cluster(STUCK, STUCK, elsewhere, ranks=2, max_restarts=5)

    times = [job.run_to_incident(within_s=700).at for _ in range(3)]
    assert [round(times[0]), round(times[1] - times[0]), round(times[2] - times[1])] == pytest.approx(
        [60, 590, 60], abs=1
    )


def test_only_time_in_which_somebody_waits_counts():
    job = Cluster({1: [STEP, Stay(150), STEP], "rest": [STEP, work(100), STEP]})

    assert outcome(job.run_to_end()) == ("succeeded", 0, 0)


def test_work_starts_the_idle_time_again():
    job = Cluster({1: [STEP, Stay(50), work(5), Stay(50), STEP], "rest": [STEP, STEP]})

    assert outcome(job.run_to_end()) == ("succeeded", 0, 0)


@pytest.mark.parametrize(
    "stay", [Stay(900, flags=("paused",)), Stay(900, flags=("traced",)), Stay(900, doing="DEBUGGING")]
)
def test_no_timeout_runs_in_a_pause_or_a_debugger_and_it_starts_afresh_afterwards(stay):
    job = Cluster({1: [STEP, stay, Stay()], "rest": [STEP, STEP]}, ranks=2)

    assert job.run(958).incidents == []
    assert named(job.run_to_incident(within_s=4)) == ("hang", [1])


def test_a_rank_that_sleeps_beside_an_async_collective_does_not_hurry_its_peer():
    job = Cluster({1: [STEP, Stay(200), STEP], 0: [STEP, Enter(blocked="NO")]}, ranks=2)

    assert outcome(job.run_to_end()) == ("succeeded", 0, 0)


def test_a_chain_of_waits_is_followed_across_groups_and_nodes():
    groups = {"a": [0, 1], "b": [1, 2], "c": [2, 3]}
    job = Cluster(
        {0: [Enter(group="a")], 1: [Enter(group="b")], 2: [Enter(group="c")], 3: [Stay()]}, nodes=2, groups=groups
    )

    incident = job.run_to_incident(within_s=61)
    assert incident.summary == "rank 3 on node-b never reached all_reduce #1 of group c (ranks 2-3)"
    assert any(
        line.startswith("rank 0 has waited 60 s for rank 1 in all_reduce #1 of group a") for line in incident.details
    )


def test_a_hang_that_ends_while_the_evidence_is_collected_is_dropped():
    job = Cluster({1: [STEP, Stay(), STEP], "rest": [STEP, STEP]}, hang_timeout_s=5)
    agent, obey = job["a"], job["a"].obey

    def wake_up_at_the_last_moment(message):
        if message.look.evidence:
            job.world.workers[1].program[0] = Stay(0)
            job.world.advance(job.now, set(range(4)))
        obey(message)

    agent.obey = wake_up_at_the_last_moment
    assert (outcome(job.run_to_end()), job.incidents) == (("succeeded", 0, 0), [])
    assert job.now > 5


def test_status_shows_a_wait_within_three_seconds():
    report = Cluster(STUCK).run(2).status()

    assert [list(rank.waits_for) for rank in report.ranks] == [[1], [], [1], [1]]
    assert "rank 1" in report.waits[0]


def test_a_healthy_job_is_never_looked_at():
    job = Cluster({"rest": [STEP, work(0.5)] * 50})
    job.run_to_end()

    assert job["a"].looks == 0


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize(
    ("death", "kind", "words", "within_s"),
    [
        (Die(-9), "crash", "was killed by SIGKILL", 0.3),
        (Die(1, "bad batch"), "crash", "raised Error: bad batch", 0.3),
        (Die(3, last_words=True), "crash", "exited with status 3", 0.3),
        (Die(-6), "crash", "was killed by SIGABRT", 1.3),
        (Die(0, last_words=True), "exit", "exited with status 0 and never reached all_reduce #2", 1.7),
        (Die(0), "exit", "exited with status 0", 2.7),
    ],
)
def test_the_first_cause_is_named_and_not_its_victims(backend, death, kind, words, within_s):
    job = Cluster({2: [STEP, death], "rest": [STEP, STEP]}, nodes=2, backend=backend)

    incident = job.run_to_incident(within_s)
    assert named(incident) == (kind, [2])
    assert words in incident.summary


def test_a_victim_that_is_heard_first_is_not_blamed():
    victim = Die(1, "Connection closed by peer", "CONNECTION")
    job = Cluster({0: [STEP, victim], 1: [STEP, Stay(0.5), Die(-9)]}, ranks=2)

    assert named(job.run_to_incident(within_s=1)) == ("crash", [1])


def test_ranks_that_raise_alike_are_all_named():
    job = Cluster({"rest": [Die(1, "no module named x")]})

    assert named(job.run_to_incident(within_s=1)) == ("crash", [0, 1, 2, 3])


def test_a_rank_that_has_done_its_part_may_leave():
    job = Cluster(
        {0: [STEP], 1: [STEP, Stay(30), Enter(group="a")], 2: [STEP, Enter(group="a")]}, ranks=3, groups={"a": [1, 2]}
    )

    assert outcome(job.run_to_end()) == ("succeeded", 0, 0)


@pytest.mark.parametrize(
    ("odd", "ranks", "blamed"), [(Enter("barrier"), 4, [1]), (Enter(size=9), 3, [1]), (Enter("broadcast"), 2, [0, 1])]
)
def test_a_mismatch_blames_the_minority_or_on_a_tie_everyone(odd, ranks, blamed):
    job = Cluster({1: [STEP, odd], "rest": [STEP, STEP]}, ranks=ranks)

    assert named(job.run_to_incident(within_s=1.7)) == ("mismatch", blamed)


def test_a_mismatch_waits_for_ranks_that_could_change_the_minority():
    job = Cluster({0: [STEP], 1: [Enter("barrier")], "rest": [work(20), STEP]})

    assert job.run(19).incidents == []
    assert named(job.run_to_incident(within_s=3)) == ("mismatch", [1])


def test_a_mismatch_that_returned_with_garbage_outranks_the_exception_that_it_caused():
    job = Cluster({0: [Enter(recorded_as="broadcast"), STEP, work()], "rest": [STEP, STEP, Die(1, "Ran out of input")]})

    assert named(job.run_to_incident(within_s=1)) == ("mismatch", [0])


def test_one_that_caused_nothing_is_told_at_the_end():
    job = Cluster({0: [Enter(recorded_as="broadcast"), STEP], "rest": [STEP, STEP]})

    assert outcome(job.run_to_end()) == ("succeeded", 0, 0)
    assert [(named(each), each.action) for each in job.incidents] == [(("mismatch", [0]), 0)]


def test_sizes_of_a_gather_may_differ():
    job = Cluster({0: [Enter("gather", size=1)], 1: [Enter("gather", size=2)], 2: [work()]}, ranks=3)

    assert job.run(100).incidents == []


@pytest.mark.parametrize(("ranks", "blamed"), [(4, [1]), (2, [0, 1])])
def test_a_deadlock_blames_the_minority_or_on_a_tie_the_cycle(ranks, blamed):
    job = Cluster({1: [Enter(group="a"), STEP], "rest": [STEP]}, ranks=ranks, groups={"a": list(range(ranks))})

    assert job.run(1.8).incidents == []
    assert named(job.run_to_incident(within_s=1)) == ("deadlock", blamed)


def test_a_cycle_with_a_rank_that_may_move_by_itself_needs_a_timeout():
    job = Cluster(
        {1: [Enter(group="a", blocked="MAYBE")], 0: [STEP]}, ranks=2, groups={"a": [0, 1]}, busy_timeout_s=100
    )

    assert job.run(99).incidents == []
    assert named(job.run_to_incident(within_s=2)) == ("deadlock", [0, 1])


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_collective_that_all_have_started_and_that_never_ends_blames_nobody(backend):
    job = Cluster({"rest": [Enter(never_ends=True)]}, backend=backend)

    assert job.run(59).incidents == []
    assert named(job.run_to_incident(within_s=2)) == ("network", [])


def test_a_waiters_own_timeout_is_still_a_hang_of_the_awaited_rank():
    job = Cluster(STUCK, backend="gloo").run(5)
    job.world.workers[0].program[0] = Die(1, "Timed out waiting 5000ms", "TIMEOUT")

    assert named(job.run_to_incident(within_s=1)) == ("hang", [1])


def test_a_stall_is_acted_on_only_when_asked_for():
    story = {"rest": [STEP, Stay()]}

    assert outcome(Cluster(story).run(1000).report) == ("running", 0, 0)
    assert Cluster({0: [work()], "rest": [Stay()]}, stall_timeout_s=30).run(100).incidents == []
    assert Cluster({"rest": [Stay(flags=("silent", "stopped"))]}, stall_timeout_s=30).run(100).incidents == []
    assert named(Cluster(story, stall_timeout_s=30).run_to_incident(within_s=31)) == ("stall", [])


@pytest.mark.parametrize(("spins", "acts_after_s"), [(True, 60), (False, 590)])
def test_a_line_that_may_sync_with_the_gpu_does_only_if_its_rank_spins(spins, acts_after_s):
    cluster = Cluster({1: [Enter(), Stay()], "rest": [Enter(), Enter(blocked="MAYBE", spins=spins)]})

    assert cluster.run(acts_after_s - 1).incidents == []
    assert named(cluster.run_to_incident(3)) == ("hang", [1])


def broadcast(root, **how):
    return Enter("broadcast", entry={"root": root}, never_ends=True, **how)


def test_different_roots_are_a_mismatch_though_one_rank_has_got_through():
    job = Cluster({0: [broadcast(0)], 1: [broadcast(0, returns=True), STEP], 2: [broadcast(1)]}, ranks=3)

    incident = job.run_to_incident(within_s=2)
    assert named(incident) == ("mismatch", [2])
    assert (
        "called broadcast from rank 1 as #1 of the default group, where ranks 0-1 called broadcast from rank 0"
        in incident.summary
    )


def test_a_root_that_is_unknown_is_no_other_root():
    job = Cluster({0: [Enter("broadcast", entry={"root": 1})], 1: [Enter("broadcast")], 2: [work()]}, ranks=3)

    assert job.run(100).incidents == []


def exchange(sends, expects, **how):
    return Enter("all_to_all", entry={"sends": sends, "expects": expects}, **how)


def test_unequal_splits_name_the_sender_and_the_receiver():
    even = exchange([2, 2, 2], [2, 2, 2], never_ends=True)
    job = Cluster({2: [exchange([3, 2, 2], [2, 2, 2], never_ends=True)], "rest": [even]}, ranks=3)

    incident = job.run_to_incident(within_s=2)
    assert named(incident) == ("mismatch", [0, 2])
    assert "rank 2 on node-a sent 3 elements to rank 0, which expected 2, in all_to_all #1" in incident.summary


@pytest.mark.parametrize(("backend", "expects"), [("nccl", [1, 4, 5]), ("gloo", [2, 4, 5])], ids=["equal", "short"])
def test_splits_that_let_the_call_end_wait_for_a_late_rank(backend, expects):
    story = {0: [exchange([3, 1, 2], [3, 7, 1])], 1: [exchange([7, 4, 0], expects)], 2: [work()]}

    assert Cluster(story, ranks=3, backend=backend).run(100).incidents == []


def new_group(ranks):
    return Stay(look={"call": {"kind": "NEW_GROUP", "name": "new_group", "group": "1", "members": rank_ranges(ranks)}})


def test_different_lists_of_members_are_a_mismatch():
    job = Cluster({2: [new_group([1, 2])], "rest": [new_group([0, 1, 2])]}, ranks=3)

    incident = job.run_to_incident(within_s=2)
    assert named(incident) == ("mismatch", [2])
    assert "made group 1 for ranks 1-2, where ranks 0-1 made it for ranks 0-2" in incident.summary


def test_lists_with_no_rank_in_common_are_the_cause_only_of_a_set_up_that_never_ends():
    job = Cluster(
        {rank: [new_group([0, 1] if rank < 2 else [2, 3])] for rank in range(4)}, backend="gloo", busy_timeout_s=100
    )

    assert job.run(99).incidents == []
    assert named(job.run_to_incident(within_s=2)) == ("mismatch", [0, 1, 2, 3])


def split_group(part, seconds=math.inf):
    """Each part has a name of its own, and the call does not show which ranks take part."""
    call = {"kind": "NEW_GROUP", "name": "split_group", "group": f"hash of {part}"}
    return Stay(seconds, look={"call": call, "blocked": "YES"})


def after_split(part):
    made = {"backend": "nccl", "name": f"hash of {part}", "members": rank_ranges(part), "creation": 1}
    return Enter(look={"groups": [made]})


def test_the_parts_of_a_slow_split_do_not_wait_for_each_other():
    job = Cluster({rank: [STEP, split_group(rank // 2, 300), STEP] for rank in range(4)})

    assert job.run(20).report.waits[0].startswith("every rank has started split_group, and it has not ended")
    assert (job.run_to_end().state, job.incidents) == (Report.SUCCEEDED, [])


def test_nor_does_a_slow_part_wait_for_one_that_is_done():
    job = Cluster({"rest": [STEP, split_group([0, 1])], 2: [STEP, after_split([2, 3])], 3: [STEP, after_split([2, 3])]})

    assert job.run(589).incidents == []
    assert named(job.run_to_incident(within_s=3)) == ("network", [])


def test_a_rank_that_never_comes_to_a_split_is_named():
    story = {rank: [STEP, split_group(rank // 2)] for rank in range(4)} | {1: [STEP, Stay()]}
    job = Cluster(story, groups={"1": [1, 2]})  # It has one group more than rank 0, but not from a split.

    assert job.run(59).incidents == []
    assert job.run_to_incident(within_s=3).summary == "rank 1 on node-a never reached split_group"


def test_one_that_skips_it_is_named_only_at_the_timeout_since_it_may_have_no_part_in_it():
    job = Cluster({rank: [STEP, split_group(rank // 2)] for rank in range(4)} | {1: [STEP, STEP]}, hang_timeout_s=20)

    assert job.run(19).incidents == []
    assert named(job.run_to_incident(within_s=3)) == ("deadlock", [1])


@pytest.mark.parametrize(("destroyed_before", "kind", "acts_at_s"), [(True, "deadlock", 60), (False, "network", 590)])
def test_an_init_that_never_ends_is_the_networks_fault_only_the_first_time(destroyed_before, kind, acts_at_s):
    old = {"backend": "gloo", "name": "0", "creation": 1, "destroyed": True}
    look = {"call": {"kind": "INIT", "name": "init_process_group", "group": "0"}, "groups": [old] * destroyed_before}
    job = Cluster({"rest": [Stay(look=look)]}, ranks=2, backend="gloo")
    job.run(0.1).world.groups.clear()

    assert job.run(acts_at_s - 1).incidents == []
    assert named(job.run_to_incident(within_s=2)) == (kind, [])


@pytest.mark.parametrize("rank", [0, 3])
def test_a_rank_in_its_second_init_has_not_arrived_by_the_count_of_its_first_group(rank):
    group = {"backend": "gloo", "name": "0", "members": rank_ranges(range(4)), "timeout_s": 600}
    in_init = {
        "call": {"kind": "INIT", "name": "init_process_group", "group": "0"},
        "groups": [group | {"creation": 1, "destroyed": True, "issued": 3}],
    }
    ahead = {
        "call": {"kind": "COLLECTIVE", "name": "all_reduce", "group": "0"},
        "blocked": "YES",
        "groups": [group | {"creation": 2, "issued": 1}],
        "collectives": [{"backend": "gloo", "group": "0", "seq": 1, "op": "all_reduce", "state": "RUNNING"}],
    }
    job = Cluster({rank: [Stay(look=in_init)], "rest": [Stay(look=ahead)]}, backend="gloo")
    job.run(0.1).world.groups.clear()

    incident = job.run_to_incident(within_s=62)
    assert named(incident) == ("deadlock", [])
    assert "init_process_group again, after destroy_process_group" in incident.summary
    assert "PrefixStore" in incident.hint
