"""Every state in which ranks wait and none progresses has a deadline, whatever the ranks say."""

import math
import random

from nccl_supervisor.ncclext.shared.messages import rank_ranges
from nccl_supervisor.proto.v1.observation_pb2 import Call, Collective, Look, RankObservation
from nccl_supervisor.supervisor.core.diagnosis.diagnose import diagnose
from nccl_supervisor.supervisor.core.diagnosis.limits import Limits
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot
from nccl_supervisor.supervisor.core.wording.verdicts import countdown_text, describe
from support.cluster import Cluster, named
from support.world import Enter, Stay

GROUP_TIMEOUT_S = 600
CALLS = ["COLLECTIVE", "INIT", "NEW_GROUP", "SEND", "RECV", "STORE", "HANDLE"]


def random_look(rng, rank, groups, backend, age_s):
    look = Look(id=1, parked_s=age_s, blocked=rng.choice(["NO", "MAYBE", "YES", "YES"]), stale=rng.random() < 0.05)
    look.polls = rng.random() < 0.1
    for name, members in groups.items():
        if rank in members:
            issued = rng.randint(1, 2)
            facts = {"members": rank_ranges(members), "issued": issued, "creation": 1, "timeout_s": GROUP_TIMEOUT_S}
            look.groups.add(backend=backend, name=name, **facts)
            for seq in range(1, issued + 1):
                states = ["FINISHED", "RUNNING", "RUNNING", *(["QUEUED", "UNKNOWN"] if backend == "nccl" else [])]
                op = "barrier" if rng.random() < 0.02 else "broadcast"
                state = rng.choice(states) if seq == issued else "FINISHED"
                look.collectives.add(backend=backend, group=name, seq=seq, op=op, state=state)
    if rng.random() < 0.4:
        name, kind = rng.choice(list(groups)), rng.choice(CALLS)
        function = rng.choice(["broadcast", "monitored_barrier"]) if kind == "COLLECTIVE" else kind.lower()
        peer = rng.choice([None, *(each for each in groups["0"] if each != rank)])
        look.call.MergeFrom(Call(kind=kind, name=function, group=name, members=rank_ranges(groups[name]), peer=peer))
        if rng.random() < 0.2:
            look.limit_s = rng.choice([0, 100])
    return look


def random_snapshot(seed, age_s):
    """Ranks that have all stood still for so long. One seed gives the same ranks at any age."""
    rng = random.Random(seed)
    everyone, backend, views = list(range(rng.randint(1, 5))), rng.choice(["gloo", "nccl"]), {}
    groups = {"0": everyone} | {
        name: rng.sample(everyone, rng.randint(1, len(everyone))) for name in "12"[: rng.randrange(3)]
    }
    for rank in everyone:
        working = rng.random() < 0.3
        activity = {"cpu": working, "idle_s": 0 if working else age_s, "network_idle_s": age_s}
        seen = RankObservation(rank=rank, heartbeat={"phase": "TRAINING", "still_s": age_s}, activity=activity)
        look = random_look(rng, rank, groups, backend, age_s)
        how = rng.choices(["answers", "silent", "unwatched", "exited", "unmeasured"], [20, 1, 1, 1, 1])[0]
        seen.silent = how == "silent"
        if how == "exited":
            seen.exit.SetInParent()
        for field in {"unwatched": ["heartbeat", "activity"], "unmeasured": ["activity"]}.get(how, []):
            seen.ClearField(field)
        views[rank] = RankView(rank, "node-a", seen, look if how in ("answers", "unmeasured") else None)
    return Snapshot(views)


def waits(view):
    """It stands in torch.distributed, or is blocked with a collective that has not ended."""
    look = view.look
    if look is None:
        return False
    open_ones = [each for each in look.collectives if each.state in (Collective.RUNNING, Collective.QUEUED)]
    return look.HasField("call") or (look.blocked != Look.NO and not look.stale and bool(open_ones))


def test_every_wait_without_progress_has_a_deadline_that_is_shown_and_kept():
    kinds, limits = set(), Limits()
    for seed in range(2000):
        early = diagnose(random_snapshot(seed, 5), limits)
        if not any(map(waits, early.snapshot.ranks.values())):
            continue
        if early.verdict is None:
            deadline_s = 5 + min((each.time_left.latest_s for each in early.countdowns), default=math.inf)
            assert deadline_s <= GROUP_TIMEOUT_S, seed
            assert any("(acting in " in countdown_text(each, early.snapshot) for each in early.countdowns), seed
        late = early if early.verdict else diagnose(random_snapshot(seed, deadline_s + 0.1), limits)
        assert late.verdict is not None, seed
        assert describe(late.verdict, late.snapshot).summary
        kinds.add(type(late.verdict.reason).__name__)

    assert kinds >= {"Standstill", "Hang", "Deadlock", "Mismatch", "CollectiveStuck", "LeftEarly"}


def test_a_collective_that_only_some_members_get_through_is_timed():
    job = Cluster({1: [Enter(returns=True), Enter()], "rest": [Enter(never_ends=True)]}, ranks=3, backend="gloo")

    assert job.run(10.5).report.waits[0].endswith("(acting in 50 s)")
    assert named(job.run_to_incident(within_s=51)) == ("network", [])


def test_ranks_that_all_wait_for_the_store_get_the_busy_timeout():
    job = Cluster({"rest": [Enter(), Stay(look={"call": {"kind": "STORE", "name": "the store"}})]}, busy_timeout_s=50)

    assert job.run(11).report.waits == [
        "ranks 0-3 have waited 11 s while no rank moved, and the evidence does not say for whom; "
        "ranks 0-3 wait in the store at data.py:41 in fetch: self.ready.wait() (acting in 40 s)"
    ]
    assert named(job.run_to_incident(within_s=41)) == ("unknown", [])


def test_ranks_that_all_wait_for_their_kept_state_wait_for_us():
    in_keep = Stay(look={"call": {"kind": "STORE", "name": "keep()"}})

    assert Cluster({"rest": [Enter(), in_keep]}, hang_timeout_s=10, busy_timeout_s=50).run(60).incidents == []
