"""The real cores of the supervisor and the agents, with simulated workers, network and time."""

import heapq
import itertools
import random

from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.job_state_pb2 import JobState
from nccl_supervisor.proto.v1.report_pb2 import Incident, Report
from nccl_supervisor.supervisor.core.events import Heard, LookWanted, Ordered, Save, Tick
from nccl_supervisor.supervisor.core.job import phases
from nccl_supervisor.supervisor.core.job.job import Job
from support.simulated_node import SimulatedNode
from support.world import Enter, World, work

TICK_S = 0.1
HEALTHY = [Enter(), work(1), Enter()]


class Cluster:
    """Each of `attempts` maps ranks to their programs, and "rest" stands for the others. Later attempts are healthy.

    With `chaos`, a seed, messages come late, twice, and out of order. With `lag`, they only come late.
    `facts` are fields of every rank's observations, and `hello` those of every node's greeting.
    """

    def __init__(
        self, *attempts, ranks=4, nodes=1, spares=0, groups=None, backend="nccl", group_timeout_s=600, **settings
    ):
        chaos, self._lag = settings.pop("chaos", None), settings.pop("lag", None)
        facts, self._hello = settings.pop("facts", {}), settings.pop("hello", {})
        defaults = {"max_restarts": 1, "max_backoff_s": 30, "shutdown_timeout_s": 30, "node_timeout_s": 30}
        defaults |= {"min_nodes": nodes, "max_nodes": nodes, "join_timeout_s": 600, "last_call_s": 30}
        self.spec = pb.JobSpec(id="1", name="job", **defaults | settings)
        self.now, self.workers, self.worlds = 0.0, ranks // nodes, {}
        self.job, self.saves, self.agents, self._last_state = None, [], {}, JobState()
        self._attempts, self._world_settings = attempts, (groups or {}, backend, group_timeout_s, facts)
        self._has_new_budget = False
        self._chaos = None if chaos is None else random.Random(chaos)
        self._in_flight, self._numbers, self._ticks, self._holders = [], itertools.count(), 0, {}
        for _ in range(nodes + spares):
            self.add_node()

    def __getitem__(self, letter):
        return self.agents[f"node-{letter}"]

    def add_node(self, letter=None, **hello):
        number = len(self.agents)
        name = f"node-{letter or (chr(97 + number) if number < 26 else number)}"
        agent = SimulatedNode(self, name, **self._hello | hello)
        self.agents[agent.name] = agent
        agent.connect()
        return agent

    def kill_supervisor(self, *, keep_state, unwritten=0):
        """The next agent to connect finds a new one. The last `unwritten` saves had not reached the disk."""
        self.job, self.saves = None, self.saves[: max(len(self.saves) - unwritten, 0)] if keep_state else []
        for agent in self.agents.values():
            agent.stream = None
        return self

    def reconnect(self):
        for agent in self.agents.values():
            if agent.alive and not agent.stream:
                agent.connect()
        return self

    def await_takeover(self):
        return self.run(10, until=lambda: self.job.phase != phases.RECOVERING).run(TICK_S)

    def join_world(self, agent, attempt):
        start = agent.start
        is_fixed = not (self.spec.renew_after_s or self._has_new_budget)
        assert start.restarts <= (self.spec.max_restarts if is_fixed else start.max_restarts), "the budget is exceeded"
        assert self._holders.setdefault((start.id, start.first_rank), agent) is agent, "a rank is assigned twice"
        if start.id not in self.worlds:
            story = self._attempts[attempt] if attempt < len(self._attempts) else {}
            programs = [story.get(rank, story.get("rest", HEALTHY)) for rank in range(start.world_size)]
            self.worlds[start.id] = World(programs, *self._world_settings, self.now)

    @property
    def world(self):
        return list(self.worlds.values())[-1]

    def post(self, stream, direction, deliver, *arguments):
        if chaos := self._chaos:
            dues = [self.now + chaos.uniform(0, 0.3) for _ in range(chaos.choice([1, 1, 1, 2]))]
            dues += [self.now + chaos.uniform(1, 8)] if chaos.random() < 0.05 else []
        else:
            stream.last_due[direction] = max(stream.last_due[direction], self.now + (self._lag() if self._lag else 0))
            dues = [stream.last_due[direction]]
        for due in dues:
            heapq.heappush(self._in_flight, (due, next(self._numbers), deliver, arguments))

    def hear(self, agent, stream, message):
        if stream is agent.stream:
            if self.job is None:
                self._start_supervisor()
            self.handle(Heard(agent.name, message))

    def _start_supervisor(self):
        self.job = Job(pb.JobSpec.FromString(self.spec.SerializeToString()), self.workers, self.now, self.now)
        for save in self.saves[-1:]:
            state = save.state and pb.StateCopy.FromString(save.state.SerializeToString())
            if state:
                state.age_s += self.now - save.report.updated_at
            self.job.remember(save.report, state, self.now)

    def handle(self, event):
        for action in self.job.handle(event, self.now) if self.job else ():
            if isinstance(action, Save):
                self.saves.append(action)
                if action.state:
                    self._last_state = JobState.FromString(action.state.job_state)
            elif stream := (agent := self.agents[action.agent]).stream:
                self.post(stream, "down", agent.receive, stream, action.message)

    def command(self, name, **fields):
        self._has_new_budget |= "max_restarts" in fields
        self.handle(Ordered(pb.ControlRequest(command=name, **fields)))
        return self

    def run(self, seconds, until=lambda: False):
        for _ in range(round(seconds / TICK_S)):
            if until():
                break
            self._tick()
        return self

    def run_to_incident(self, within_s):
        known = len(self.incidents)
        self.run(within_s, until=lambda: len(self.incidents) > known)
        assert len(self.incidents) > known, f"no incident within {within_s} s: {self.report.waits}"
        return self.incidents[-1]

    def run_to_end(self, within_s=900):
        self.run(within_s, until=lambda: self.job.phase == phases.ENDED).run(10, until=lambda: not self._in_flight)
        assert self.job.phase == phases.ENDED, self.report
        return self.report

    def status(self):
        self.handle(LookWanted(deep=False))
        return self.run(3, until=lambda: not self.job.look_pending).report

    def _tick(self):
        self._ticks += 1
        self.now = self._ticks * TICK_S
        running = [agent for agent in self.agents.values() if agent.running]
        for start_id in dict.fromkeys(agent.start.id for agent in running):
            world, agents = self.worlds[start_id], [agent for agent in running if agent.start.id == start_id]
            world.advance(self.now, {rank for agent in agents for rank in agent.ranks})
            for agent in agents:
                died = any(world.workers[rank].death and world.workers[rank].since == self.now for rank in agent.ranks)
                if died or self._ticks % 5 == 0:
                    agent.report()
        for agent in self.agents.values() if self._ticks % 5 == 0 else ():
            if agent.alive:
                agent.tick()
        self.handle(Tick())
        while self._in_flight and self._in_flight[0][0] <= self.now:
            _, _, deliver, arguments = heapq.heappop(self._in_flight)
            deliver(*arguments)

    @property
    def report(self):
        return self.job.report(self.now)

    @property
    def saved(self):
        return [save.report for save in self.saves]

    @property
    def incidents(self):
        return list(self.saves[-1].report.incidents) if self.saves else []

    @property
    def strikes(self):
        return {record.name: record.count for record in self._last_state.strikes}

    @property
    def log(self):
        return self["a"].notices


def named(incident):
    return Incident.Kind.Name(incident.kind).lower(), list(incident.ranks)


def outcome(report):
    return Report.State.Name(report.state).lower(), report.attempt, report.exit_status
