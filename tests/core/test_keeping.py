"""The protocol of kept state under random schedules: late messages, crashes, refusals and new supervisors.

The coordinator and the agent's link are the real ones. A worker is simulated, and writes only a label into a buffer.
"""

import collections
import json
import random
import types

import pytest

from nccl_supervisor.agent.keeping.link import KeepLink
from nccl_supervisor.agent.keeping.memory import KeptMemory
from nccl_supervisor.proto.v1.job_state_pb2 import KeptPast
from nccl_supervisor.proto.v1.keeping_pb2 import RankKeeping
from nccl_supervisor.proto.v1.observation_pb2 import RankObservation
from nccl_supervisor.proto.v1.report_pb2 import Incident, Report
from nccl_supervisor.proto.v1.supervisor_pb2 import Observations, Plan, Start
from nccl_supervisor.supervisor.core.diagnosis.observed_ranks import ObservedRanks
from nccl_supervisor.supervisor.core.keeping import past, report
from nccl_supervisor.supervisor.core.keeping.agreement import Sources
from nccl_supervisor.supervisor.core.keeping.coordinator import Coordinator
from nccl_supervisor.supervisor.core.keeping.pace import COST_SHARE, Pace
from nccl_supervisor.supervisor.core.layout import Layout

CLOCK = types.SimpleNamespace(now=lambda: 0.0)
TORN = None


class Rank:
    """One rank in one attempt: its agent's link, its worker, and what is in flight between all three."""

    def __init__(self, number, memory, buffers):
        self.link, self.buffers, self.room = KeepLink(number, memory, CLOCK, lambda: None), buffers, memory.room(number)
        self.link.admit()
        self.orders, self.observations, self.down, self.up = (collections.deque() for _ in range(4))
        self.serving = self.checked = self.take = self.writing = None
        self.restored = None  # Once it has left keep(): the snapshot's id, or 0.
        self.status, self.step = {"stage": "AGREEING"}, 0

    def send(self, message, files=()):
        self.down.append(message)

    @types.coroutine
    def read_line(self):
        return (yield)

    def tell(self, **status):
        self.status = self.status | status
        self.up.append({"status": self.status})

    def call_keep(self):
        if self.serving is None:
            self.serving = self.link.serve(self)
            self.serving.send(None)

    def leave_keep(self, snapshot=0, **status):
        self.restored = snapshot
        self.tell(stage="PREPARING", **status)
        self.up.append({"wants": {"size": 8, "free": 1000}})

    def give_up(self):
        if self.serving and self.restored is None and not self.checked:
            self.leave_keep(refusal="it has waited long enough")

    def read(self):
        if not self.down or self.writing:
            return
        message = self.down.popleft()
        if self.restored is None:
            self.agree(message)
        elif "room" in message:
            self.tell(stage="READY")
        elif "take" in message:
            self.take = message["take"]

    def agree(self, message):
        if "check" in message:
            self.checked = message["check"]
            self.tell(checked=self.checked["id"])
        elif message.get("restore"):
            assert message["restore"] == self.checked["id"]
            self.step = self.checked["step"]
            assert (self.checked["id"], self.step) in self.buffers, "a torn snapshot is restored"
            self.leave_keep(self.checked["id"], restored=True, first_step=self.step)
        elif "restore" in message or not message["holds"]:
            self.leave_keep()

    def commit(self):
        self.step += 1
        self.link._step = self.step
        if self.take and not self.writing and self.step >= self.take["step"]:
            take, self.take = self.take, None
            if self.step > take["step"]:
                self.tell(answered=take["id"], late=True)
            else:
                self.writing, self.buffers[take["buffer"]] = take, TORN

    def end_copy(self, *, void):
        if take := self.writing:
            self.writing = None
            if not void:
                self.buffers[take["buffer"]] = take["id"], take["step"]
                self.up.append({"sealed": {"id": take["id"], "step": take["step"], "size": 8, "checksum": 0}})
            self.tell(answered=take["id"], late=False)

    def deliver(self):
        if self.up:
            self.serving.send(json.dumps(self.up.popleft()).encode())

    def observe(self):
        seen = self.link.observation()
        if seen:
            seen.step = self.step
        self.observations.append(seen)

    def end(self):
        if self.serving:
            self.serving.close()


class Job:
    def __init__(self, seed):
        self.dice = random.Random(seed)
        self.size = self.dice.randint(1, 3)
        self.memories = [KeptMemory(None) for _ in range(self.size)]
        self.buffers = [[TORN, TORN] for _ in range(self.size)]
        self.ranks, self.coordinator, self.must_have_one, self.restores = [], None, False, 0
        self.restart()

    def restart(self):
        for rank in self.ranks:
            rank.end()
        self.ranks = [Rank(number, self.memories[number], self.buffers[number]) for number in range(self.size)]
        self.owes_restore = self.must_have_one
        self.replace_supervisor()

    def replace_supervisor(self):
        """What was in flight on its streams is lost."""
        self.observed = ObservedRanks(["node"] * self.size, Layout(Start(world_size=self.size, nodes=self.size)))
        last_id = self.coordinator.last_id if self.coordinator else 0
        self.coordinator, self.serial = Coordinator(self.observed, last_id, 0), 0
        for rank in self.ranks:
            rank.orders.clear()
            rank.observations.clear()

    def hear(self, number):
        if observations := self.ranks[number].observations:
            self.serial += 1
            seen = RankObservation(rank=number, pid=1, keeping=observations.popleft())
            self.observed.observe(number, Observations(ranks=[seen], serial=self.serial), 0)
            if self.coordinator.is_in_use and self.coordinator.review(Sources(), 0):
                for rank in self.ranks:
                    rank.orders.append(self.coordinator.order)

    def move(self):
        number = self.dice.randrange(self.size)
        rank, chance = self.ranks[number], self.dice.random()
        can_step = all(each.restored is not None and each.step >= rank.step - 1 for each in self.ranks)
        if chance < 0.003:
            self.restart()
        elif chance < 0.006:
            self.replace_supervisor()
        elif chance < 0.008 and rank.serving and rank.restored is None and not rank.checked:
            rank.give_up()
            self.must_have_one = self.owes_restore = False
        elif chance < 0.05 and can_step:
            rank.commit()
        else:
            moves = [rank.call_keep, rank.read, rank.deliver, rank.observe, lambda: self.hear(number)]
            moves += [lambda: self.hear(number), lambda: rank.end_copy(void=self.dice.random() < 0.1)]
            moves += [lambda: rank.orders and rank.link.obey(rank.orders.popleft())]
            self.dice.choice(moves)()

    def check(self):
        decided = {rank.restored for rank in self.ranks} - {None}
        assert len(decided) <= 1, "the ranks have restored different things"
        assert not (self.owes_restore and decided == {0}), "a kept step was not restored"
        held = [{(each["id"], each["step"]) for each in rank.room.pair.held} for rank in self.ranks]
        assert all(own <= set(buffers) for own, buffers in zip(held, self.buffers, strict=True)), "one is torn"
        has_one = bool(set.intersection(*held))
        assert has_one or not self.must_have_one, "the last kept step is lost"
        self.must_have_one |= has_one and all(rank.restored is not None for rank in self.ranks) and decided != {0}
        self.must_have_one |= has_one and all(rank.status["stage"] == "READY" for rank in self.ranks) and self.took

    @property
    def took(self):
        return all(rank.status.get("answered") for rank in self.ranks)

    def close(self):
        for rank in self.ranks:
            rank.end()
            rank.room.free()


def test_all_ranks_restore_one_step_and_a_kept_step_is_never_lost():
    restoring = 0
    for seed in range(150):
        job, has_restored = Job(seed), False
        try:
            for _ in range(2500):
                job.move()
                job.check()
                has_restored |= all(rank.restored for rank in job.ranks)
        except AssertionError as error:
            pytest.fail(f"seed {seed}: {error}")
        finally:
            job.close()
        restoring += has_restored
    assert restoring > 75


def ranks(count=2, **fields):
    return [RankKeeping(**fields) for _ in range(count)]


@pytest.mark.parametrize(("step_s", "cost_s"), [(1, 0.005), (0.25, 0.007), (0.01, 0.007), (0.5, 0.4)])
def test_snapshots_are_as_frequent_as_their_cost_allows(step_s, cost_s):
    every = Pace().next_step(ranks(step=100, step_s=step_s, cost_s=cost_s), last_step=100) - 100

    assert cost_s / (every * step_s) <= COST_SHARE
    assert every == 1 or cost_s / ((every - 1) * step_s) > COST_SHARE


@pytest.mark.parametrize(("cost_s", "every"), [(0.0085, 1), (0.0095, 2)])
def test_long_steps_are_all_kept_while_that_costs_less_than_one_percent(cost_s, every):
    assert Pace().next_step(ranks(step=100, step_s=1, cost_s=cost_s), last_step=100) == 100 + every


def test_after_a_late_order_the_next_gives_more_notice():
    pace, fast = Pace(), ranks(step=100, step_s=0.001)
    first = pace.next_step(fast, None) - 100
    pace.note_answer(late=True)

    assert pace.next_step(fast, None) - 100 > 1.5 * first


def test_an_order_is_given_again_once_steps_are_far_slower():
    pace = Pace()
    step = pace.next_step(ranks(step=100, step_s=0.0001, cost_s=0.007), last_step=100)

    for step_s in (0.0001, 0.1, 100):
        slower = ranks(step=101, step_s=step_s, cost_s=0.007)
        assert pace.is_too_far_off(slower, step) == (step_s > 0.0001)
        assert not pace.is_too_far_off(slower, pace.next_step(slower, last_step=101))


def attempt_that_reached(step, **fields):
    observed = ObservedRanks(["node"], Layout(Start(world_size=1, nodes=1)))
    observed.keeping[0] = RankKeeping(step=step, step_s=0.5, stage=RankKeeping.READY, **{"first_step": 0} | fields)
    attempt = Coordinator(observed, 0, 0)
    attempt.agreed = True
    return attempt


def raised(line):
    error = {"type": "ValueError", "site": {"file": "train.py", "line": line}}
    return Incident(kind=Incident.CRASH, ranks=[0], evidence={"ranks": [{"rank": 0, "look": {"error": error}}]})


@pytest.mark.parametrize(
    ("step", "fault", "restored", "ban"),
    [
        (50, raised(7), True, KeptPast.SAME_FAULT),
        (51, raised(7), True, KeptPast.NO_BAN),
        (50, raised(8), True, KeptPast.NO_BAN),
        (50, raised(7), False, KeptPast.NO_BAN),
        (50, None, True, KeptPast.NO_BAN),
    ],
)
def test_kept_state_is_dropped_after_the_same_fault_twice_with_no_progress(step, fault, restored, ban):
    kept_past, again = KeptPast(), Plan(state=Report.RUNNING)
    assert past.close_attempt(kept_past, attempt_that_reached(50), again, raised(7)) == KeptPast.NO_BAN

    assert past.close_attempt(kept_past, attempt_that_reached(step, restored=restored), again, fault) == ban


def test_lost_nodes_never_count_against_the_state():
    kept_past, lost = KeptPast(), Incident(kind=Incident.NODE, ranks=[0])
    bans = [past.close_attempt(kept_past, attempt_that_reached(50, restored=True), Plan(), lost) for _ in range(2)]

    assert bans == [KeptPast.NO_BAN] * 2


def test_repeated_steps_count_as_lost_time():
    attempt = attempt_that_reached(47, first_step=46, restored=True)
    resumption = report.resumption(attempt, KeptPast(reached_step=50, step_s=0.25))

    assert (resumption.step, resumption.lost_steps, resumption.repeated_s) == (46, 4, 1.0)
