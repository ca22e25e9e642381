"""Killing the supervisor at any moment changes no job's outcome, restart count, verdicts, hold or strikes.

Each seed is a job with a few faults and operator's commands. It is played once in peace, and then again and again with
supervisors that are killed after a chosen number of events. Messages in flight are lost with them, and so are the last
saves or the whole history.
"""

import random
import signal
from collections import Counter

import pytest

from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.events import Tick
from nccl_supervisor.supervisor.core.job import phases
from support.cluster import Cluster, named, outcome
from support.world import Die, Enter, Stay, work

STEP = Enter()
TRAINING = [STEP, work(0.5)] * 24 + [STEP]
HOLD_S = 1000
SEEDS = 120
FAULTS = {
    "segfault": Die(-signal.SIGSEGV),
    "exception": Die(1, "bad batch"),
    "hang": Stay(),
    "mismatch": Enter("barrier"),
}
DEEDS = ["restart", "stop", "signal", "unfit", "power"]


class Story(Cluster):
    """Each attempt meets one fault, or else something is done to it two seconds after it has begun to train."""

    def __init__(self, seed, deaths=()):
        rng, lag = random.Random(seed), random.Random(f"{seed} {deaths}")
        self.rng, self.deaths, self.back_at = lag, sorted(deaths), 0.0
        self.phases_seen, self.killed_in = [], []  # At each event, and at each death.
        nodes = rng.randint(2, 3)
        self.plot = [(rng.choice([*FAULTS, *DEEDS]), rng.randrange(nodes)) for _ in range(rng.randint(1, 4))]
        self.hold_in, self.held_at = rng.choice([None, len(self.plot)]), None
        self.done, self.only_history_knows, self.spares_to_come = set(), False, rng.randint(0, 1)
        attempts = [
            {2 * place: [STEP, work(1), FAULTS[what], STEP], "rest": TRAINING} if what in FAULTS else {"rest": TRAINING}
            for what, place in self.plot
        ]
        super().__init__(
            *attempts,
            {"rest": TRAINING},
            ranks=2 * nodes,
            nodes=nodes,
            backend=rng.choice(["gloo", "nccl"]),
            max_restarts=rng.randint(0, 4),
            lag=lambda: lag.choice([0, 0, 0.1, 0.2]),
            hang_timeout_s=3,
            node_timeout_s=4,
            join_timeout_s=8,
        )

    def handle(self, event):
        super().handle(event)
        if self.job and not isinstance(event, Tick):
            self.phases_seen.append(self.job.phase)
            if self.deaths and len(self.phases_seen) >= self.deaths[0]:
                self._die()

    def _die(self):
        del self.deaths[0]
        self.killed_in.append(self.job.phase)
        # A node that has gone takes its copy with it, and a command is confirmed only once it has been saved.
        needs_history = any(not node.alive for node in self.agents.values()) or self.only_history_knows
        keep_state = needs_history or self.rng.random() < 0.5
        self.kill_supervisor(keep_state=keep_state, unwritten=0 if needs_history else self.rng.randint(0, 3))
        self.back_at = self.now + self.rng.choice([0, 0.3, 1])

    def play(self):
        while any(node.alive for node in self.agents.values()):
            assert self.now < 300, "the job never ended"
            self.run(0.1)
            away = [node for node in self.agents.values() if node.alive and not node.stream]
            if not away and not self._in_flight and self.job and self.job.phase != phases.RECOVERING:
                self.only_history_knows = False
            if away and self.now >= self.back_at:
                self.rng.choice(away).connect()
            elif not away and self.job and self.job.phase == phases.RUNNING:
                self._act(self.job.attempt)
        return self

    def _act(self, attempt):
        if self.spares_to_come:  # Not earlier, or the order of the first greetings would decide who is the spare.
            self.spares_to_come -= 1
            self.add_node()
            return
        span = self.report.attempts[-1]
        if attempt in self.done or not span.training_at or self.now < span.started_at + 2:
            return
        self.done.add(attempt)
        what, place = self.plot[attempt] if attempt < len(self.plot) else ("", 0)
        node = next(node for node in self.agents.values() if node.running and node.start.node_rank == place)
        if attempt == self.hold_in:
            self.held_at, self.only_history_knows = self.now, True
            self.command("HOLD", hold_s=HOLD_S)
        elif what in ("restart", "stop"):
            self.only_history_knows = True
            self.command(what.upper())
        elif what == "signal":
            node.leave(signal=signal.SIGTERM)
        elif what == "unfit":
            node.leave(reason="GPU 0: lost", unfit=True)
        elif what == "power":
            node.lose_power()

    @property
    def result(self):
        report = self.saved[-1]
        if self.held_at is not None:
            assert report.held_s == pytest.approx(self.held_at + HOLD_S - report.updated_at, abs=1.5)
        return {
            "outcome": (outcome(report), report.ending),
            "restarts": report.restarts,
            "verdicts": [(each.attempt, *named(each), Incident.Result.Name(each.result)) for each in report.incidents],
            "held": report.held_s > 0,
            "strikes": self.strikes,
            # A node that leaves has a status of its own, whatever it hears.
            "exits": {name: node.exit_status for name, node in self.agents.items() if not node.state.leaving},
        }


@pytest.mark.parametrize("first_seed", range(0, SEEDS, SEEDS // 4))
def test_a_supervisors_death_changes_nothing(first_seed):
    killed_in, outcomes = Counter(), set()
    for seed in range(first_seed, first_seed + SEEDS // 4):
        peaceful, rng = Story(seed).play(), random.Random(seed)
        outcomes.add(peaceful.result["outcome"][0][0])
        # Most events come while the job trains, so the moments are chosen phase by phase.
        moments = {}
        for number, phase in enumerate(peaceful.phases_seen, 1):
            moments.setdefault(phase, []).append(number)
        for numbers in moments.values():
            first = rng.choice(numbers)
            deaths = [first, *(first + rng.choice([1, 3, 10, 40]) for _ in range(rng.randint(0, 2)))]
            troubled = Story(seed, deaths).play()
            killed_in.update(troubled.killed_in)

            assert troubled.result == peaceful.result, f"seed {seed}, deaths {deaths}, {troubled.plot}"
    assert outcomes == {"succeeded", "failed", "stopped"}
    assert killed_in.keys() >= {*phases.LIVE, *phases.STOPPING, phases.WAITING, phases.ENDED, phases.RECOVERING}
