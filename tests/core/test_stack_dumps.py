"""When the watch has a silent rank dump its stacks, so that its line is known before any verdict."""

import math

import pytest

from nccl_supervisor.proto.v1.supervisor_pb2 import Observations, Start
from nccl_supervisor.supervisor.core.diagnosis.limits import Limits
from nccl_supervisor.supervisor.core.diagnosis.observed_ranks import ObservedRanks
from nccl_supervisor.supervisor.core.diagnosis.watch import Watch
from nccl_supervisor.supervisor.core.layout import Layout
from nccl_supervisor.supervisor.core.wording.verdicts import countdown_text
from support.world import Enter, Stay, World

STEP = Enter()


def with_the_gil(seconds=math.inf, flags=(), **how):
    return Stay(seconds, flags=("silent", *flags), **how)


class WatchedNode:
    """A watch of one simulated node, and the dumps that it has caused."""

    def __init__(self, *programs, **limits):
        self.world, self.ranks = World(programs, {}, "gloo", 600, {}, 0.0), range(len(programs))
        observed = ObservedRanks(["node-a"], Layout(Start(nodes=1, world_size=len(programs))))
        self.watch, self.dumps = Watch(observed, Limits(**{"hang_timeout_s": 500} | limits), 1), []
        self.now, self._serial = 0.0, 0

    def run(self, seconds):
        for _ in range(2 * seconds):
            self.now += 0.5
            self.world.advance(self.now, set(self.ranks))
            self._report(None)
            while (step := self.watch.step(self.now)).round:
                if step.round.request.deep:
                    self.dumps += [(self.now, rank) for rank in self.world.dump_stacks(self.ranks)]
                self._report(step.round.request.id)
            assert step.verdict is None
        return self

    @property
    def countdown(self):
        diagnosis = self.watch.diagnosis(self.now)
        return countdown_text(diagnosis.countdowns[0], diagnosis.snapshot)

    def _report(self, look_id):
        self._serial += 1
        ranks = [self.world.observe(rank, self.now, look_id) for rank in self.ranks]
        self.watch.observe(0, Observations(ranks=ranks, look_id=look_id, serial=self._serial), self.now)


def test_an_idle_rank_that_holds_the_gil_gets_its_line_from_one_dump():
    node = WatchedNode([STEP], [with_the_gil()])

    assert "rank 1 is idle with the GIL held at data.py:41" in node.run(5).countdown
    assert len(node.run(200).dumps) == 1


def test_a_hold_does_not_delay_the_dump():
    node = WatchedNode([STEP], [with_the_gil()])
    node.watch.observed.held_until = 100

    assert "rank 1 is idle with the GIL held at data.py:41" in node.run(5).countdown


def test_one_that_only_computes_gets_it_after_a_minute():
    node = WatchedNode([STEP], [with_the_gil(working=True)])

    assert node.run(59).dumps == []
    assert "rank 1 is working with the GIL held at data.py:41" in node.run(4).countdown
    assert len(node.run(200).dumps) == 1


@pytest.mark.parametrize(
    "programs",
    [
        [[with_the_gil(working=True, writes=True)]],
        [[with_the_gil(working=True, writes=True)], [with_the_gil()]],
        [[with_the_gil(flags=("traced",))]],
        [[with_the_gil(flags=("paused",))]],
    ],
    ids=["saves", "saves_beside_an_idle_rank", "traced", "paused"],
)
def test_a_rank_that_a_dump_could_harm_gets_none(programs):
    assert WatchedNode([STEP], *programs).run(200).dumps == []


def test_a_rank_that_nobody_waits_for_gets_none():
    assert WatchedNode([Stay()], [with_the_gil()]).run(100).dumps == []


def test_a_rank_that_is_late_at_every_step_is_dumped_twice_a_minute_at_most():
    node = WatchedNode([STEP] * 30, [with_the_gil(6), STEP] * 30).run(120)

    assert len(node.dumps) == 4


def test_the_line_is_read_again_if_the_rank_has_worked_since():
    node = WatchedNode([STEP], [with_the_gil(40), with_the_gil(5, working=True), with_the_gil(line=77)])

    assert "data.py:77" in node.run(50).countdown
    assert len(node.dumps) == 2


def test_the_time_left_is_open_while_the_line_may_be_that_of_the_last_hang():
    node = WatchedNode([STEP], [with_the_gil()], hang_timeout_s=None, last_hang=("data.py", 41))

    assert node.run(2).countdown.endswith(
        "(acting in 58 s if rank 1 is not at the line of the last hang, otherwise in 588 s)"
    )
    assert node.run(2).countdown.endswith("(acting in 586 s)")
