"""The agent's real core, with a runtime whose workers are simulated and whose every action takes no time."""

import itertools

from nccl_supervisor.agent.core import actions, events, offline
from nccl_supervisor.agent.core.state import NodeState, Stage
from nccl_supervisor.agent.core.step import step
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.checks_pb2 import RankChecks
from nccl_supervisor.proto.v1.observation_pb2 import RasAnswer
from nccl_supervisor.proto.v1.pair_check_pb2 import PairAnswer
from nccl_supervisor.supervisor.core.events import Lost
from support.world import Die


class Stream:
    def __init__(self, now):
        self.last_due = {"up": now, "down": now}
        self.answered = False


class SimulatedNode:
    """One of an `earlier_release` neither asks for the job's state nor hands it back, and checks no pairs."""

    def __init__(self, cluster, name, *, earlier_release=False, **hello):
        self.cluster, self.name, self.earlier_release = cluster, name, earlier_release
        identity = {"agent_id": name, "node": name, "checks_pairs": not earlier_release} | hello
        self.state = NodeState(pb.Hello(job=cluster.spec, workers=cluster.workers, **identity), cluster.now)
        self.orders, self.notices, self.starts, self.exit_status = [], [], [], None
        self.ignores, self.looks = set(), 0
        self.ras_questions, self.ras_troubles = 0, itertools.repeat("")
        self.pair_orders, self.pair_trouble, self.pair_answer = [], "", {"all_reduce_s": 0.01}
        self.checks, self.answer = [], {}  # Each rank's answer to any question. With None it gives none.
        self.stream, self.powered = None, True
        self.handle(events.BecameReady(pb.Ready()))

    @property
    def start(self):
        return self.starts[-1] if self.starts else None

    @property
    def ranks(self):
        return range(self.start.first_rank, self.start.first_rank + self.cluster.workers) if self.start else ()

    @property
    def alive(self):
        return self.powered and self.exit_status is None

    @property
    def running(self):
        return self.alive and self.state.stage == Stage.RUNNING

    @property
    def world(self):
        return self.cluster.worlds[self.start.id]

    def connect(self):
        self.stream = Stream(self.cluster.now)
        self.handle(events.Connected())

    def disconnect(self):
        """What is in flight is lost."""
        if self.stream:
            self.stream = None
            self.cluster.handle(Lost(self.name))

    def lose_power(self):
        self.powered = False
        self.disconnect()

    def leave(self, **why):
        self.handle(events.MustLeave(pb.Leaving(**why)))

    def receive(self, stream, message):
        if stream is self.stream and message.WhichOneof("body") not in self.ignores:
            stream.answered = True
            self.obey(message)

    def obey(self, message):
        self.handle(events.Received(message))

    def tick(self):
        link = events.Link("head:29450", connected=bool(self.stream and self.stream.answered))
        deaths = (self.world.workers[rank].death for rank in self.ranks)
        self.handle(events.Tick(link, [death and death.status for death in deaths]))
        if self.alive and offline.watches_alone(self.state, self.cluster.now):
            beats = {rank: self.world.observe(rank, self.cluster.now).heartbeat for rank in self.ranks}
            waiting = ((rank, beat.still_s) for rank, beat in beats.items() if beat.seems_waiting)
            self.handle(events.WaitsSeen([events.RankWait(*wait, self.world.group_timeout_s) for wait in waiting]))

    def report(self, look_id=None):
        self.handle(events.Observed([self.world.observe(rank, self.cluster.now, look_id) for rank in self.ranks]))

    def handle(self, event):
        for action in step(self.state, event, self.cluster.now):
            match action:
                case actions.Send(message):
                    self._send(message)
                case actions.ObserveRanks():
                    self.report(self.state.look_id if isinstance(event, events.Looked) else None)
                case actions.Show(notice):
                    self.notices.append(notice.text)
                case actions.StartWorkers(attempt, start):
                    self._start_workers(attempt, start)
                case actions.FenceWorkers():
                    self.orders.append("fence")
                    self.handle(events.Fenced())
                case actions.EndWorkers(order):
                    self._end_workers("teardown", abort=order.abort)
                case actions.StopWorkers():
                    self._end_workers("stop")
                case actions.GiveUp(reason, abort):
                    self._end_workers("give up", abort=abort, gave_up=reason)
                case actions.LookAtRanks(request):
                    self._look(request)
                case actions.AskRas():
                    self._ask_ras()
                case actions.AskRanks(question) if self.answer is not None:
                    self.checks += (
                        RankChecks(rank=rank, answers=question.id, **self.answer) for rank in question.ranks
                    )
                case actions.CheckPair(order):
                    self._check_pair(order)
                case actions.Exit(status):
                    self.exit_status = status
                    self.disconnect()

    def _send(self, message):
        if self.stream and message.HasField("hello"):
            if self.earlier_release:
                message.hello.ClearField("keeps_state")
                message.hello.ClearField("state")
            self.cluster.hear(self, self.stream, message)
        elif self.stream:
            self.cluster.post(self.stream, "up", self.cluster.hear, self, self.stream, message)

    def _start_workers(self, attempt, start):
        assert all(self.world.workers[rank].death for rank in self.ranks), "two attempts on one node"
        self.orders = []
        self.starts.append(start)
        self.cluster.join_world(self, attempt)
        self.report()

    def _end_workers(self, how, *, abort=False, gave_up=""):
        self.orders += [how, "abort"] if abort else [how]
        for rank in self.ranks:
            self.world.workers[rank].death = self.world.workers[rank].death or Die()
        if not gave_up:
            self.report()
        self.handle(events.BecameReady(pb.Ready(aborted=len(self.ranks) * abort, gave_up=gave_up)))

    def _look(self, request):
        if request.id > self.state.look_id:  # A real stream never repeats one, but ours may.
            self.looks += 1
            if request.deep:
                self.world.dump_stacks(self.ranks)
            self.handle(events.Looked(request.id))

    def _check_pair(self, order):
        self.pair_orders.append(order)
        if not order.HasField("finish"):
            found = self.pair_answer if order.HasField("meet") else {"store_host": self.name}
            self.handle(events.PairChecked(PairAnswer(id=order.id, **{"trouble": self.pair_trouble} | found)))

    def _ask_ras(self):
        self.ras_questions += 1
        answering = {rank for node in self.cluster.agents.values() if node.powered for rank in node.ranks}
        trouble = next(self.ras_troubles)
        answer = RasAnswer(trouble=trouble) if trouble else self.world.ras_answer(self.name, answering)
        self.handle(events.RasAnswered(answer))
