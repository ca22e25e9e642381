"""The real core, with simulated agents, workers, network and time. No sockets, threads or sleeps."""

import heapq
import itertools
import random

from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.report_pb2 import Incident, Report
from nccl_supervisor.supervisor.core.events import Heard, LookWanted, Lost, Ordered, Save, Tick
from nccl_supervisor.supervisor.core.job.job import ENDED
from nccl_supervisor.supervisor.core.job.launched import LaunchedJob
from support.world import Die, Enter, World, work

TICK_S = 0.1
HEALTHY = [Enter(), work(1), Enter()]


class FakeAgent:
    """Follows the protocol as the real agent does."""

    def __init__(self, cluster, name, **hello):
        self.cluster, self.name = cluster, name
        self.greeting = pb.Hello(job=cluster.spec, agent_id=name, node=name, workers=cluster.workers, **hello)
        self.attempt, self.start, self.look_id = None, None, 0
        self.orders, self.notices, self.exit_status = [], [], None
        self.starts, self.ignores, self.looks = [], set(), 0
        self.ras_questions, self.ras_troubles = 0, itertools.repeat("")
        self.stream, self.powered, self.leaving = None, True, None
        self._standing = {"ready": pb.Ready()}
        self._serials = itertools.count(1)

    @property
    def ranks(self):
        return range(self.start.first_rank, self.start.first_rank + self.cluster.workers) if self.start else ()

    @property
    def alive(self):
        return self.powered and self.exit_status is None

    @property
    def running(self):
        return self.alive and self.start is not None and not self.orders

    def connect(self):
        self.stream = Stream(self.cluster.now)
        self.cluster.hear(self, self.stream, pb.AgentMessage(attempt=self.attempt, hello=self.greeting))
        if self.leaving:
            self.send(leaving=self.leaving)
        if self.start:
            self.report()
        if self._standing:
            self.send(**self._standing)

    def disconnect(self):
        """What is in flight is lost."""
        if self.stream:
            self.stream = None
            self.cluster.handle(Lost(self.name))

    def lose_power(self):
        self.powered = False
        self.disconnect()

    def leave(self, **why):
        self.leaving = pb.Leaving(**why)
        self.send(leaving=self.leaving)
        if self.running:
            self._tear_down("stop", abort=False)

    def send(self, **body):
        if self.stream:
            message = pb.AgentMessage(attempt=self.attempt, **body)
            self.cluster.post(self.stream, "up", self.cluster.hear, self, self.stream, message)

    def report(self, look_id=None):
        world = self.cluster.worlds[self.start.id]
        seen = [world.observe(rank, self.cluster.now, look_id) for rank in self.ranks]
        self.send(observations=pb.Observations(ranks=seen, look_id=self.look_id, serial=next(self._serials)))

    def receive(self, stream, message):
        if stream is self.stream and message.WhichOneof("body") not in self.ignores:
            self.obey(message)

    def obey(self, message):
        kind = message.WhichOneof("body")
        if kind == "welcome":
            self.greeting.joined = True
        elif kind == "notice":
            self.notices.append(message.notice.text)
        elif kind == "end":
            self.exit_status = message.end.exit_status
            self.disconnect()
        elif kind == "start":
            if not self.leaving and (self.attempt is None or message.attempt > self.attempt):
                self._begin(message.attempt, message.start)
        elif message.attempt == self.attempt:
            if message.HasField("plan"):
                self.greeting.plan.CopyFrom(message.plan)
            if kind == "look" and message.look.id > self.look_id:
                self.look_id, self.looks = message.look.id, self.looks + 1
                self.report(self.look_id)
            elif kind == "ask_ras":
                self.ras_questions += 1
                answering = {rank for agent in self.cluster.agents.values() if agent.powered for rank in agent.ranks}
                answer = self.cluster.worlds[self.start.id].ras_answer(self.name, answering)
                self.send(
                    ras={"node": self.name, "trouble": trouble} if (trouble := next(self.ras_troubles)) else answer
                )
            elif kind == "fence" and not self.orders:
                self.orders.append(kind)
                self._stand(fenced=pb.Fenced())
            elif kind in ("teardown", "stop") and not {"teardown", "stop"} & set(self.orders):
                self._tear_down(kind, abort=message.teardown.abort)

    def _begin(self, attempt, start):
        assert self.attempt is None or {"teardown", "stop"} & set(self.orders), "two attempts on one node"
        self.attempt, self.start, self.orders, self.look_id, self._standing = attempt, start, [], 0, None
        self.starts.append(start)
        self.greeting.start.CopyFrom(start)
        self.greeting.ClearField("plan")
        self.cluster.join_world(self)
        self.report()

    def _tear_down(self, kind, *, abort):
        self.orders += [kind, "abort"] if abort else [kind]
        for rank in self.ranks:
            worker = self.cluster.worlds[self.start.id].workers[rank]
            worker.death = worker.death or Die()
        self.report()
        self._stand(ready=pb.Ready(aborted=len(self.ranks) * abort))

    def _stand(self, **body):
        self._standing = body
        self.send(**body)


class Stream:
    def __init__(self, now):
        self.last_due = {"up": now, "down": now}


class Cluster:
    """Each of `attempts` maps ranks to their programs, and "rest" stands for the others. Later attempts are healthy.

    With `chaos`, a seed, messages come late, twice, and out of order. With `lag`, they only come late.
    `facts` are fields of every rank's observations.
    """

    def __init__(
        self, *attempts, ranks=4, nodes=1, spares=0, groups=None, backend="nccl", group_timeout_s=600, **settings
    ):
        chaos, self._lag = settings.pop("chaos", None), settings.pop("lag", None)
        facts = settings.pop("facts", {})
        defaults = {"max_restarts": 1, "max_backoff_s": 30, "shutdown_timeout_s": 30, "node_timeout_s": 30}
        defaults |= {"min_nodes": nodes, "max_nodes": nodes, "join_timeout_s": 600, "last_call_s": 30}
        self.spec = pb.JobSpec(id="1", name="job", **defaults | settings)
        self.now, self.workers, self.worlds = 0.0, ranks // nodes, {}
        self.job, self.saved, self.agents = None, [], {}
        self._attempts, self._world_settings = attempts, (groups or {}, backend, group_timeout_s, facts)
        self._chaos = None if chaos is None else random.Random(chaos)
        self._in_flight, self._numbers, self._ticks, self._holders = [], itertools.count(), 0, {}
        for _ in range(nodes + spares):
            self.add_node()

    def __getitem__(self, letter):
        return self.agents[f"node-{letter}"]

    def add_node(self, letter=None, **hello):
        number = len(self.agents)
        agent = FakeAgent(self, f"node-{letter or (chr(97 + number) if number < 26 else number)}", **hello)
        self.agents[agent.name] = agent
        agent.connect()
        return agent

    def kill_supervisor(self, *, keep_state):
        """The next agent to connect finds a new one."""
        self.job, self.saved = None, self.saved if keep_state else []
        for agent in self.agents.values():
            agent.stream = None

    def reconnect(self):
        for agent in self.agents.values():
            if agent.alive and not agent.stream:
                agent.connect()
        return self

    def join_world(self, agent):
        start = agent.start
        assert start.restarts <= self.spec.max_restarts, "the budget is exceeded"
        assert self._holders.setdefault((start.id, start.first_rank), agent) is agent, "a rank is assigned twice"
        if start.id not in self.worlds:
            story = self._attempts[agent.attempt] if agent.attempt < len(self._attempts) else {}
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
                self.job = LaunchedJob(
                    self.spec, self.workers, self.now, self.now, self.saved[-1] if self.saved else None
                )
            self.handle(Heard(agent.name, message))

    def handle(self, event):
        for action in self.job.handle(event, self.now) if self.job else ():
            if isinstance(action, Save):
                self.saved.append(action.report)
            elif stream := (agent := self.agents[action.agent]).stream:
                self.post(stream, "down", agent.receive, stream, action.message)

    def command(self, name, **fields):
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
        self.run(within_s, until=lambda: self.job.state in ENDED).run(10, until=lambda: not self._in_flight)
        assert self.job.state in ENDED, self.report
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
        self.handle(Tick())
        while self._in_flight and self._in_flight[0][0] <= self.now:
            _, _, deliver, arguments = heapq.heappop(self._in_flight)
            deliver(*arguments)

    @property
    def report(self):
        return self.job.report(self.now)

    @property
    def incidents(self):
        return list(self.saved[-1].incidents) if self.saved else []

    @property
    def log(self):
        return self["a"].notices


def named(incident):
    return Incident.Kind.Name(incident.kind).lower(), list(incident.ranks)


def outcome(report):
    return Report.State.Name(report.state).lower(), report.attempt, report.exit_status
