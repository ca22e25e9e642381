"""Recovery: the state machine of one job.

    WAITING --every node is ready, and any back-off is over--> STARTING --every rank has a process--> RUNNING
    STARTING, RUNNING --a verdict--> STOPPING: Fence, then Teardown
    STARTING, RUNNING --every rank has exited with 0--> STOPPING: Teardown
    STARTING, RUNNING --a node is leaving--> STOPPING: Stop
    STOPPING --every node is ready--> WAITING, SUCCEEDED, FAILED or STOPPED

A stage ends when every node has answered, or at its deadline. The order in force is kept, and sent again to a
node that reconnects, so no message needs to arrive exactly once.
"""

from __future__ import annotations

import math
import signal
from dataclasses import dataclass

from nccl_supervisor.proto.text import count_text, plain, seconds_text, signal_text
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.report_pb2 import Incident, Report
from nccl_supervisor.supervisor.core import reporting
from nccl_supervisor.supervisor.core.events import Action, Event, Heard, LookWanted, Save, Send
from nccl_supervisor.supervisor.core.journal import Journal
from nccl_supervisor.supervisor.core.limits import Limits
from nccl_supervisor.supervisor.core.verdict import Verdict
from nccl_supervisor.supervisor.core.watch import Watch, countdown_text

REPORT_VERSION = 1
ENDED = (Report.SUCCEEDED, Report.FAILED, Report.STOPPED)

_SHORT_ATTEMPT_S = 60.0
_PUBLISH_EVERY_S = 0.5
# Beyond the time to save. Agents keep shorter deadlines of their own; these are for an agent that is gone.
_FENCE_S = 10.0
_TEARDOWN_S = 180.0


class RefusedError(Exception):
    """An agent's message that this job cannot take. It ends that agent's stream and changes nothing."""


@dataclass
class _Node:
    hello: pb.Hello
    start: pb.Start | None = None
    ready: pb.Ready | None = None
    fenced: bool = False


@dataclass(frozen=True)
class _Ending:
    state: Report.State.ValueType
    exit_status: int
    text: str


class Job:
    def __init__(self, spec: pb.JobSpec, now: float, unix_time: float) -> None:
        self.spec = spec
        self.state: Report.State.ValueType = Report.WAITING
        self.attempt: int | None = None
        self.watch: Watch | None = None
        self._journal = Journal(spec)
        self._started_at = unix_time
        self._unix_offset = unix_time - now
        self._nodes: dict[str, _Node] = {}
        self._order: pb.SupervisorMessage | None = None  # Fence, Teardown, Stop or End.
        self._deadline = now  # Of the stage, or of the back-off.
        self._ending: _Ending | None = None  # Decided, though the teardown may still be under way.
        self._attempt_started_at = now
        self._short_attempts = 0
        self._last_hang: tuple[str, int] | None = None
        self._killed: set[int] = set()
        self._unpublished = True
        self._next_publish_at = now
        self._actions: list[Action] = []

    def handle(self, event: Event, now: float) -> list[Action]:
        self._actions, before = [], (self.state, self.attempt, len(self._journal.incidents))
        if isinstance(event, Heard):
            self._hear(event.agent, event.message, now)
        elif isinstance(event, LookWanted) and self._is_live() and self.watch:
            self.watch.want_look(now, deep=event.deep)
        if self.state in ENDED:
            return self._actions
        if self._is_live() and self.watch:
            self._supervise(self.watch, now)
        if self.state == Report.STOPPING:
            self._advance_teardown(now)
        if self.state == Report.WAITING:
            self._start_or_end(now)
        urgent = before != (self.state, self.attempt, len(self._journal.incidents))
        if self.state not in ENDED and (urgent or (self._unpublished and now >= self._next_publish_at)):
            self._publish(now)
        return self._actions

    def wake_at(self, now: float) -> float:
        """When a Tick is next needed."""
        soonest = self.watch.wake_at() if self._is_live() and self.watch else self._deadline
        return min(soonest if soonest > now else math.inf, now + _PUBLISH_EVERY_S)

    @property
    def look_pending(self) -> bool:
        return self._is_live() and self.watch is not None and self.watch.look_pending

    def report(self, now: float) -> Report:
        watch = self.watch
        diagnosis = watch.diagnosis(now) if watch and self._is_live() else None
        modes = sorted({seen.heartbeat.error_handling for seen in watch.seen.values()} - {""}) if watch else []
        return Report(
            version=REPORT_VERSION,
            job=self.spec.name,
            id=self.spec.id,
            state=self.state,
            attempt=self.attempt or 0,
            max_restarts=self.spec.max_restarts,
            started_at=self._started_at,
            ranks=reporting.rank_statuses(watch, diagnosis, self._killed) if watch else [],
            incidents=self._journal.incidents,
            exit_status=self._ending.exit_status if self._ending and self.state in ENDED else None,
            error_handling=", ".join(modes),
            waits=[countdown_text(countdown) for countdown in diagnosis.countdowns[:8]] if diagnosis else [],
        )

    def _is_live(self) -> bool:
        return self.state in (Report.STARTING, Report.RUNNING)

    # What agents say

    def _hear(self, agent: str, message: pb.AgentMessage, now: float) -> None:
        kind = message.WhichOneof("body")
        if kind == "hello":
            self._welcome(agent, message.hello)
        elif agent not in self._nodes:
            raise RefusedError("a stream must open with a Hello")
        elif kind == "leaving":
            self._leave(self._nodes[agent], message.leaving, now)
        # A late message from an earlier attempt would blame a rank that we stopped ourselves.
        elif (message.attempt if message.HasField("attempt") else None) != self.attempt:
            self._excuse_unstarted(self._nodes[agent], message)
        elif kind == "observations" and self.watch:
            self.watch.observe(agent, message.observations, now)
        elif kind == "fenced":
            self._nodes[agent].fenced = True
        elif kind == "ready" and not self._is_live():
            self._nodes[agent].ready = message.ready

    def _excuse_unstarted(self, node: _Node, message: pb.AgentMessage) -> None:
        """A node that was already leaving when its Start came never began the attempt, and has nothing to end."""
        if self._ending and self._order and self._order.HasField("stop") and message.HasField("ready"):
            node.ready = message.ready

    def _welcome(self, agent: str, hello: pb.Hello) -> None:
        if agent not in self._nodes:
            if len(self._nodes) >= self.spec.nodes:
                raise RefusedError(f"job {self.spec.name} already has its {count_text(self.spec.nodes, 'node')}")
            self._nodes[agent] = _Node(hello)
        node = self._nodes[agent]
        if node.start and self._is_live():
            self._actions.append(Send(agent, pb.SupervisorMessage(attempt=self.attempt or 0, start=node.start)))
        if self._order:
            self._actions.append(Send(agent, self._order))
        self._unpublished = True

    def _leave(self, node: _Node, leaving: pb.Leaving, now: float) -> None:
        if self._ending is None or (
            leaving.signal and self._ending.state != Report.STOPPED and self.state not in ENDED
        ):
            if leaving.signal:
                self._ending = _Ending(
                    Report.STOPPED, 128 + leaving.signal, f"was stopped by {signal_text(leaving.signal)}"
                )
            else:
                self._ending = _Ending(Report.FAILED, 1, f"failed: {plain(node.hello.node)}: {plain(leaving.reason)}")
            self._journal.note_no_restart(f"the job {self._ending.text}")
        if self._is_live():
            stop = pb.Stop(signal=leaving.signal or signal.SIGTERM)
            self._stop_attempt(pb.SupervisorMessage(stop=stop), now, self.spec.shutdown_timeout_s + _TEARDOWN_S)

    # Moves between states

    def _start_or_end(self, now: float) -> None:
        nodes = list(self._nodes.values())
        if self._ending:
            self._end(self._ending, now)
        elif len(nodes) == self.spec.nodes and all(node.ready for node in nodes) and now >= self._deadline:
            self._start(now)

    def _start(self, now: float) -> None:
        nodes = self._nodes
        self._journal.note_restart(killed=len(self._killed))
        self.attempt = 0 if self.attempt is None else self.attempt + 1
        self.state, self._order, self._attempt_started_at, self._killed = Report.STARTING, None, now, set()
        agents = [agent for agent, node in nodes.items() for _ in range(node.hello.workers)]
        store = next(node.ready.store for node in nodes.values() if node.ready)
        first_rank = 0
        for node_rank, (agent, node) in enumerate(nodes.items()):
            node.start = pb.Start(
                node_rank=node_rank, nodes=len(nodes), first_rank=first_rank, world_size=len(agents), store=store
            )
            node.ready, node.fenced, first_rank = None, False, first_rank + node.hello.workers
            self._actions.append(Send(agent, pb.SupervisorMessage(attempt=self.attempt, start=node.start)))
        names = {rank: nodes[agent].hello.node for rank, agent in enumerate(agents)}
        self.watch = Watch(dict(enumerate(agents)), names, self._limits())

    def _supervise(self, watch: Watch, now: float) -> None:
        step = watch.step(now)
        if watch.changed:
            watch.changed, self._unpublished = False, True
            if all(seen.pid for seen in watch.seen.values()):
                self.state = Report.RUNNING
            step.notices += self._journal.remarks(self.attempt or 0, watch, now)
        if step.look:
            self._broadcast(pb.SupervisorMessage(look=step.look))
        for text in step.notices:
            self._say(text)
        if step.straggler:
            self._record(step.straggler, Incident.NONE, watch, now)
        if step.verdict:
            self._act(step.verdict, watch, now)
        elif not watch.running and not watch.has_failed:
            for text in self._journal.closing_remarks(watch):
                self._say(text)
            self._ending = self._success()
            self._stop_attempt(pb.SupervisorMessage(teardown=pb.Teardown()), now, _TEARDOWN_S)

    def _act(self, verdict: Verdict, watch: Watch, now: float) -> None:
        if verdict.scripts_returned:
            action, self._ending = Incident.NONE, self._success()
        elif verdict.in_teardown or not self._limits().restart_left:
            action, self._ending = Incident.FAIL, _Ending(Report.FAILED, 1, "failed")
        else:
            action = Incident.RESTART
        self._record(verdict, action, watch, now)
        site = watch.snapshot(now).ranks[verdict.ranks[0]].site if verdict.kind == Incident.HANG else None
        self._last_hang = (site.file, site.line) if site else None
        self._short_attempts = self._short_attempts + 1 if now - self._attempt_started_at < _SHORT_ATTEMPT_S else 0
        self._stop_attempt(pb.SupervisorMessage(fence=pb.Fence()), now, self.spec.shutdown_timeout_s + _FENCE_S)

    def _stop_attempt(self, order: pb.SupervisorMessage, now: float, timeout_s: float) -> None:
        if self._is_live() and self.watch:
            raised = {rank for rank, look in self.watch.looks.items() if look.HasField("error") or look.ending.status}
            self._killed = self.watch.running - raised
        self.state, self._order, self._deadline = Report.STOPPING, order, now + timeout_s
        self._broadcast(order)

    def _advance_teardown(self, now: float) -> None:
        nodes = self._nodes.values()
        if self._order and self._order.HasField("fence"):
            # An abort hands a wrong tensor to every rank that is not fenced, on any node.
            safe = all(node.fenced or node.ready for node in nodes)
            if safe or now >= self._deadline:
                teardown = pb.Teardown(abort=safe, restart=self._ending is None)
                self._stop_attempt(pb.SupervisorMessage(teardown=teardown), now, _TEARDOWN_S)
        elif all(node.ready for node in nodes):
            self._journal.note_teardown(aborted=sum(node.ready.aborted for node in nodes if node.ready))
            backoff_s = 0.0 if self._ending else self._backoff_s()
            self.state, self._deadline = Report.WAITING, now + backoff_s
            if backoff_s:
                self._say(f"attempts keep failing within a minute, so the next starts in {seconds_text(backoff_s)}")
        elif now >= self._deadline:
            late = ", ".join(plain(node.hello.node) for node in nodes if not node.ready)
            ending = _Ending(Report.FAILED, 1, f"failed: {late} did not confirm that its workers have ended")
            self._journal.note_no_restart(f"the job {ending.text}")
            self._end(ending, now)

    def _end(self, ending: _Ending, now: float) -> None:
        self.state, self._ending = ending.state, ending
        self._say(f"job {plain(self.spec.name)} {ending.text}")
        self._publish(now)  # Before End, since a launcher exits on that.
        self._order = pb.SupervisorMessage(end=pb.End(exit_status=ending.exit_status))
        self._broadcast(self._order)

    def _success(self) -> _Ending:
        return _Ending(
            Report.SUCCEEDED,
            0,
            f"succeeded after {count_text(self.attempt, 'restart')}" if self.attempt else "succeeded",
        )

    def _backoff_s(self) -> float:
        doublings = min(self._short_attempts - 3, 30)
        return min(2.0**doublings, self.spec.max_backoff_s) if doublings >= 0 else 0.0

    def _limits(self) -> Limits:
        spec = self.spec
        return Limits(
            hang_timeout_s=spec.hang_timeout_s if spec.HasField("hang_timeout_s") else None,
            busy_timeout_s=spec.busy_timeout_s if spec.HasField("busy_timeout_s") else None,
            stall_timeout_s=spec.stall_timeout_s if spec.HasField("stall_timeout_s") else None,
            restart_left=(self.attempt or 0) < spec.max_restarts,
            last_hang=self._last_hang,
        )

    # Actions

    def _record(self, verdict: Verdict, action: Incident.Action.ValueType, watch: Watch, now: float) -> None:
        notice = self._journal.open(
            self.attempt or 0, verdict, action, watch.snapshot(now), now, now + self._unix_offset
        )
        self._broadcast(pb.SupervisorMessage(notice=notice))

    def _say(self, text: str) -> None:
        self._broadcast(pb.SupervisorMessage(notice=pb.Notice(text=text)))

    def _broadcast(self, message: pb.SupervisorMessage) -> None:
        message.attempt = self.attempt or 0
        self._actions += [Send(agent, message) for agent in self._nodes]

    def _publish(self, now: float) -> None:
        self._unpublished, self._next_publish_at = False, now + _PUBLISH_EVERY_S
        message = pb.SupervisorMessage(attempt=self.attempt or 0, report=self.report(now))
        self._actions.append(Save(message.report))
        self._actions += [Send(agent, message) for agent, node in self._nodes.items() if node.hello.wants_report]
