"""The real core, with simulated agents, workers, network and time. No sockets, threads or sleeps."""

import heapq
import itertools
import random

from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.report_pb2 import Incident, Report
from nccl_supervisor.supervisor.core.events import Heard, LookWanted, Save, Tick
from nccl_supervisor.supervisor.core.job import ENDED, Job
from support.world import Die, Enter, World, work

TICK_S = 0.1
HEALTHY = [Enter(), work(1), Enter()]


class FakeAgent:
    """Follows the protocol as the real agent does."""

    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name
        self.attempt, self.start, self.look_id = None, None, 0
        self.orders, self.notices, self.exit_status = [], [], None
        self.ignores = set()
        self._serials = itertools.count(1)

    @property
    def ranks(self):
        return range(self.start.first_rank, self.start.first_rank + self.cluster.workers) if self.start else ()

    @property
    def running(self):
        return self.start is not None and not {"fence", "teardown", "stop"} & set(self.orders)

    def send(self, **body):
        self.cluster.post(self.cluster.hear, self, pb.AgentMessage(attempt=self.attempt, **body))

    def hello(self):
        hello = pb.Hello(job=self.cluster.spec, agent_id=self.name, node=self.name, workers=self.cluster.workers)
        self.cluster.hear(self, pb.AgentMessage(attempt=self.attempt, hello=hello))
        if self.attempt is None:
            self.send(ready=pb.Ready())

    def report(self, look_id=None):
        world = self.cluster.worlds[self.attempt]
        seen = [world.observe(rank, self.cluster.now, look_id) for rank in self.ranks]
        self.send(observations=pb.Observations(ranks=seen, look_id=self.look_id, serial=next(self._serials)))

    def obey(self, message):
        kind = message.WhichOneof("body")
        if kind in self.ignores:
            return
        if kind == "notice":
            self.notices.append(message.notice.text)
        elif kind == "end":
            self.exit_status = message.end.exit_status
        elif kind == "start" and (self.attempt is None or message.attempt > self.attempt):
            assert self.attempt is None or {"teardown", "stop"} & set(self.orders), "two attempts on one node"
            self.attempt, self.start, self.orders, self.look_id = message.attempt, message.start, [], 0
            self.cluster.make_world(message.attempt, message.start.world_size)
            self.report()
        elif message.attempt != self.attempt:
            return
        elif kind == "look" and message.look.id > self.look_id:
            self.look_id = message.look.id
            self.report(self.look_id)
        elif kind == "fence":
            self.orders.append(kind)
            self.send(fenced=pb.Fenced())
        elif kind in ("teardown", "stop"):
            self.orders += [kind, "abort"] if message.teardown.abort else [kind]
            for rank in self.ranks:
                worker = self.cluster.worlds[self.attempt].workers[rank]
                worker.death = worker.death or Die()
            self.report()
            self.send(ready=pb.Ready(aborted=len(self.ranks) * message.teardown.abort))


class Cluster:
    """Each of `attempts` maps ranks to their programs, and "rest" stands for the others. Later attempts are healthy."""

    def __init__(
        self, *attempts, ranks=4, nodes=1, groups=None, backend="nccl", group_timeout_s=600, chaos=None, **settings
    ):
        settings = {"max_restarts": 1, "max_backoff_s": 30, "shutdown_timeout_s": 30} | settings
        self.spec = pb.JobSpec(id="1", name="job", nodes=nodes, **settings)
        self.now, self.workers, self.worlds = 0.0, ranks // nodes, {}
        self.job = Job(self.spec, self.now, unix_time=0)
        self.saved = []
        self._attempts, self._world_settings = attempts, (groups or {}, backend, group_timeout_s)
        self._chaos = None if chaos is None else random.Random(chaos)
        self._in_flight, self._numbers, self._ticks = [], itertools.count(), 0
        self.agents = {name: FakeAgent(self, name) for name in (f"node-{chr(97 + n)}" for n in range(nodes))}
        for agent in self.agents.values():
            agent.hello()

    def make_world(self, attempt, size):
        if attempt not in self.worlds:
            story = self._attempts[attempt] if attempt < len(self._attempts) else {}
            programs = [story.get(rank, story.get("rest", HEALTHY)) for rank in range(size)]
            self.worlds[attempt] = World(programs, *self._world_settings, self.now)

    def post(self, deliver, *arguments):
        """With chaos, messages come late, twice, and out of order."""
        chaos = self._chaos
        delays = [chaos.uniform(0, 0.3) for _ in range(chaos.choice([1, 1, 1, 2]))] if chaos else [0]
        if chaos and chaos.random() < 0.05:
            delays.append(chaos.uniform(1, 8))
        for delay in delays:
            heapq.heappush(self._in_flight, (self.now + delay, next(self._numbers), deliver, arguments))

    def hear(self, agent, message):
        self.handle(Heard(agent.name, message))

    def handle(self, event):
        for action in self.job.handle(event, self.now):
            if isinstance(action, Save):
                self.saved.append(action.report)
            else:
                self.post(self.agents[action.agent].obey, action.message)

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

    def run_to_end(self, within_s=600):
        self.run(within_s, until=lambda: self.job.state in ENDED).run(10 if self._chaos else TICK_S)
        assert self.job.state in ENDED, self.report
        return self.report

    def status(self):
        self.handle(LookWanted(deep=False))
        return self.run(3, until=lambda: not self.job.look_pending).report

    def _tick(self):
        self._ticks += 1
        self.now = self._ticks * TICK_S
        running = [agent for agent in self.agents.values() if agent.running]
        for attempt in {agent.attempt for agent in running}:
            world, agents = self.worlds[attempt], [agent for agent in running if agent.attempt == attempt]
            world.advance(self.now, {rank for agent in agents for rank in agent.ranks})
            for agent in agents:
                died = any(world.workers[rank].death and world.workers[rank].since == self.now for rank in agent.ranks)
                if died or self._ticks % 5 == 0:
                    agent.report()
        self.handle(Tick())
        while self._in_flight and self._in_flight[0][0] <= self.now:
            _, _, deliver, arguments = heapq.heappop(self._in_flight)
            deliver(*arguments)
        assert (self.job.attempt or 0) <= self.spec.max_restarts

    @property
    def report(self):
        return self.job.report(self.now)

    @property
    def incidents(self):
        return list(self.saved[-1].incidents) if self.saved else []

    @property
    def log(self):
        return next(iter(self.agents.values())).notices


def named(incident):
    return Incident.Kind.Name(incident.kind).lower(), list(incident.ranks)


def outcome(report):
    return Report.State.Name(report.state).lower(), report.attempt, report.exit_status
