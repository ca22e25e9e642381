"""Recovery: the state machine of one job.

    WAITING --the nodes are ready for an attempt--> STARTING --every rank has a process--> RUNNING
    WAITING --an agent greets us with an attempt that an earlier supervisor started--> STARTING
    STARTING, RUNNING --a verdict, a new node, or an operator's restart--> STOPPING: Fence, then Teardown
    STARTING, RUNNING --every rank has exited with 0--> STOPPING: Teardown
    STARTING, RUNNING --a signal to a node, or an operator's stop--> STOPPING: Stop
    STOPPING --every member is ready or written off--> WAITING --> SUCCEEDED, FAILED or STOPPED

A stage ends when every member has answered, or at its deadline. The order in force is sent again to a node that
reconnects, so no message needs to arrive exactly once. Each order carries the plan for what follows, and agents
keep it, so a supervisor that starts afresh needs no state of its own.

When an attempt begins and when the job ends depends on who starts the workers: see `launched` and `escorted`.
"""

from __future__ import annotations

import abc
import math

from nccl_supervisor.proto.text import plain, seconds_text
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.report_pb2 import Incident, Report
from nccl_supervisor.supervisor.core.diagnosis.observed_ranks import ObservedRanks
from nccl_supervisor.supervisor.core.diagnosis.reasons import NodeGaveUp
from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict
from nccl_supervisor.supervisor.core.diagnosis.watch import Watch
from nccl_supervisor.supervisor.core.events import Action, Event, Heard, LookWanted, Lost, Ordered, RefusedError
from nccl_supervisor.supervisor.core.job import reporting
from nccl_supervisor.supervisor.core.job.actions import Courier
from nccl_supervisor.supervisor.core.job.journal import Journal
from nccl_supervisor.supervisor.core.job.policy import Policy
from nccl_supervisor.supervisor.core.job.roster import Node, Roster
from nccl_supervisor.supervisor.core.layout import Layout
from nccl_supervisor.supervisor.core.rules import mismatch
from nccl_supervisor.supervisor.core.wording.verdicts import countdown_text, notice_text

REPORT_VERSION = 1
ENDED = (Report.SUCCEEDED, Report.FAILED, Report.STOPPED)

_TICK_S = 0.5
# Beyond the time to save. Agents keep shorter deadlines of their own; these are for one that is stuck.
_FENCE_S = 10.0
_TEARDOWN_S = 180.0


class Job(abc.ABC):
    def __init__(
        self, spec: pb.JobSpec, workers: int, now: float, unix_time: float, past: Report | None = None
    ) -> None:
        """`past` is the last report that an earlier supervisor saved of this job."""
        self.spec = spec
        self.state: Report.State.ValueType = Report.WAITING
        self.attempt: int | None = None
        self.watch: Watch | None = None
        self.roster = Roster(spec, workers)
        self._policy = Policy(spec)
        self._post = Courier(self.roster)
        self._journal = Journal(spec, now, unix_time)
        self._timeline = self._journal.timeline
        self._announced_id = spec.id
        self._highest_attempt = -1  # That any node has run.
        self._adopted = True  # We have started no attempt ourselves.
        self._order: pb.SupervisorMessage | None = None  # Fence, Teardown or Stop.
        self._plan = pb.Plan()
        self._plan_is_final = False  # Otherwise a stop by a signal may turn out to be one node's alone.
        self._state_since = self._attempt_since = self._ordered_at = now
        self._deadline = now  # Of the stage, or of the back-off.
        self._held_until = -math.inf
        self._killed: set[int] = set()
        self._unpublished = True
        self._next_sweep_at = now
        if past:
            self._journal.inherit(past)
        if past and past.state in ENDED:
            self.state = past.state
            self._plan = pb.Plan(state=past.state, exit_status=past.exit_status, text=past.ending)

    def handle(self, event: Event, now: float) -> list[Action]:
        before = self._milestones()
        if isinstance(event, Heard):
            self._hear(event.agent, event.message, now)
        elif isinstance(event, Lost) and event.agent in self.roster.nodes:
            self._lose(self.roster.nodes[event.agent], now)
        elif isinstance(event, Ordered):
            self._obey(event.request, now)
        elif isinstance(event, LookWanted) and (watch := self._live_watch()):
            watch.want_look(now, deep=event.deep)
        if self.state in ENDED:
            return self._post.take()
        if watch := self._live_watch():
            self._supervise(watch, now)
        if self.state == Report.STOPPING:
            self._advance_teardown(now)
        if self.state == Report.WAITING:
            self._start_or_end(now)
        due = before != self._milestones() or (self._unpublished and now >= self._post.next_publish_at)
        if due and self.state not in ENDED:
            self._publish(now)
        return self._post.take()

    def wake_at(self, now: float) -> float:
        """When a Tick is next needed."""
        watch = self._live_watch()
        times = [watch.wake_at(), self._next_sweep_at if watch.observed.changed else now] if watch else [self._deadline]
        return min([now + _TICK_S, *(time for time in times if time > now)])

    @property
    def look_pending(self) -> bool:
        return (watch := self._live_watch()) is not None and watch.look_pending

    def report(self, now: float) -> Report:
        ranks = self.watch.observed if self.watch else None
        diagnosis = watch.diagnosis(now) if (watch := self._live_watch()) else None
        modes = {seen.heartbeat.error_handling for seen in ranks.seen.values()} if ranks else set()
        countdowns = diagnosis.countdowns if diagnosis else []
        waits = [countdown_text(each, diagnosis.snapshot) for each in countdowns[:8]] if diagnosis else []
        report = Report(
            version=REPORT_VERSION,
            job=self.spec.name,
            id=self.spec.id,
            state=self.state,
            attempt=self.attempt or 0,
            restarts=self._policy.restarts,
            max_restarts=self.spec.max_restarts,
            spares=[] if self.state == Report.WAITING else [node.name for node in self.roster.spares],
            exit_status=self._plan.exit_status if self.state in ENDED else None,
            error_handling=", ".join(sorted(modes - {""})),
            waits=[self._waiting_text()] if self.state == Report.WAITING else waits,
            longest_wait_s=max((countdown.waited_s for countdown in countdowns), default=0.0),
            held_s=max(self._held_until - now, 0.0),
            ending=self._plan.text if self.state in ENDED else "",
            escorted=self.spec.escorted,
        )
        self._timeline.add_to(report, self._journal.incidents, now)
        if ranks:
            reporting.add_ranks(report, ranks, diagnosis, self._killed)
            reporting.add_unwatched_groups(report, ranks)
        return report

    def _live_watch(self) -> Watch | None:
        return self.watch if self.state in (Report.STARTING, Report.RUNNING) else None

    def _milestones(self) -> object:
        return self.state, self.attempt, self._journal.count

    # What depends on who starts the workers

    @abc.abstractmethod
    def _start_or_end(self, now: float) -> None:
        """Called at each event between attempts."""

    @abc.abstractmethod
    def _waiting_text(self) -> str: ...

    @abc.abstractmethod
    def _leave(self, node: Node, now: float) -> None:
        """`node.leaving` has just been set."""

    @abc.abstractmethod
    def _restart(self, now: float) -> None:
        """At an operator's word, like `_stop`."""

    @abc.abstractmethod
    def _stop(self, now: float) -> None: ...

    @abc.abstractmethod
    def _review_members(self, watch: Watch, now: float) -> None:
        """Called at each event while the attempt runs without a verdict."""

    @abc.abstractmethod
    def _finish_teardown(self, watch: Watch, now: float) -> None:
        """Every member has answered the last stage, or its time is up. Must call `_await_next_attempt` in the end."""

    # What agents and operators say

    def _hear(self, agent: str, message: pb.AgentMessage, now: float) -> None:
        kind, node = message.WhichOneof("body"), self.roster.nodes.get(agent)
        if kind == "hello":
            self._welcome(message.hello, message.attempt, now)
        elif node is None or self.state in ENDED:
            return  # It has been told to go.
        elif kind == "leaving":
            node.leaving = message.leaving
            self._leave(node, now)
        elif node.start is None:
            if kind == "ready":
                self._take_spare(node, message.ready)
        elif not message.HasField("attempt") or message.attempt != self.attempt:
            # A late message from an earlier attempt would blame a rank that we stopped ourselves. But a node that
            # was already leaving when its Start came never began this one, and has nothing to end.
            if kind == "ready" and node.leaving:
                node.ready = message.ready
        elif kind == "observations" and self.watch:
            self.watch.observe(node.start.node_rank, message.observations, now)
        elif kind == "ras" and self.watch:
            self.watch.hear_ras(message.ras, now)
        elif kind == "fenced":
            node.fenced = True
        elif kind == "ready":
            node.ready = message.ready
            if (watch := self._live_watch()) and message.ready.gave_up:
                self._act(Verdict(Incident.UNKNOWN, [], NodeGaveUp(node.name, message.ready.gave_up)), watch, now)

    def _welcome(self, hello: pb.Hello, attempt: int, now: float) -> None:
        node = self.roster.admit(hello, now)
        # A job that has not started takes the id of an older one whose nodes join it. Then all must hear of it.
        welcomed = [node] if self._announced_id == self.spec.id else self.roster.connected
        self._announced_id = self.spec.id
        self._post.send(
            welcomed, pb.SupervisorMessage(welcome=pb.Welcome(job_id=self.spec.id, host_node=self.roster.host_node))
        )
        if self.state in ENDED:
            self._post.dismiss(node, self._plan.exit_status)
            return
        self._journal.inherit(hello.report)
        self._unpublished = True
        if hello.HasField("start"):
            self._highest_attempt = max(self._highest_attempt, attempt)
            self._policy.restarts = max(self._policy.restarts, hello.start.restarts, hello.plan.restarts)
            if self._adopted and (self.attempt is None or attempt > self.attempt):
                self._adopt(attempt, hello.start, now)
            if node.start is None and self.roster.claim(node, hello.start) and hello.HasField("plan"):
                self._resume_teardown(hello.plan, now)
        if node.start is None:
            if hello.HasField("start"):  # A node that was cut off must end its old attempt before anything else.
                node.ready, node.last_place = None, hello.start.node_rank
                self._post.send([node], pb.SupervisorMessage(teardown=pb.Teardown()), attempt)
            return
        if self.watch:
            self.watch.regain(node.start.node_rank, node.name)
        # A node that missed its Start takes it even now, so that the order which follows has an attempt to end.
        self._post.send([node], pb.SupervisorMessage(start=node.start))
        if self._order:
            self._post.send([node], self._order)

    def _adopt(self, attempt: int, start: pb.Start, now: float) -> None:
        for node in self.roster.members:  # Of an older attempt, which we had adopted for want of a newer.
            if node.agent and node.start and not node.ready:
                self._post.send([node], pb.SupervisorMessage(teardown=pb.Teardown()))
        self.roster.expect(start, now)
        self._begin_attempt(attempt, start, now)
        assert self.watch is not None
        for place in range(start.nodes):
            self.watch.lose(place, now)

    def _resume_teardown(self, plan: pb.Plan, now: float) -> None:
        if self._live_watch():
            self._plan, self._plan_is_final = plan, True
            stop = pb.SupervisorMessage(stop=pb.Stop(signal=max(plan.exit_status - 128, 0)))
            self._order_all(stop if plan.state == Report.STOPPED else pb.SupervisorMessage(fence=pb.Fence()), now)

    def _take_spare(self, node: Node, ready: pb.Ready) -> None:
        node.ready, self._unpublished = ready, True

    def _lose(self, node: Node, now: float) -> None:
        node.lost_at, self._unpublished = now, True
        if node.start is None or self.state in (Report.WAITING, *ENDED):
            self.roster.remove(node)
        elif self.watch:
            self.watch.lose(node.start.node_rank, now)

    def _obey(self, request: pb.ControlRequest, now: float) -> None:
        watch, state = self._live_watch(), Report.State.Name(self.state).lower()
        if self.state in ENDED or (request.command == pb.ControlRequest.RESTART and not watch):
            raise RefusedError(f"job {self.spec.name} is not running: it is {state}")
        if request.command == pb.ControlRequest.HOLD:
            held = self._held_until > now
            self._held_until = now + request.hold_s if request.hold_s or held else self._held_until
            self._unpublished = True
            self._post.send(self.roster.connected, pb.SupervisorMessage(hold_s=request.hold_s))
            if self.watch:
                self.watch.observed.held_until = self._held_until
            self._post.say(
                f"on hold for {seconds_text(request.hold_s)}: no timeout runs"
                if request.hold_s
                else "no longer on hold"
            )
        elif request.command == pb.ControlRequest.RESTART:
            self._restart(now)
        elif request.command == pb.ControlRequest.STOP:
            self._stop(now)

    # Moves between states

    def _start(self, chosen: list[Node], start: pb.Start, now: float) -> None:
        self._journal.note_restart(start.restarts, killed=len(self._killed))
        self._highest_attempt += 1
        start.id = f"{self._highest_attempt}@{now + self._timeline.unix_offset:.6f}"
        self.roster.seat(chosen, start)
        self._adopted = False
        self._begin_attempt(self._highest_attempt, start, now)
        for node in chosen:
            self._post.send([node], pb.SupervisorMessage(start=node.start))

    def _begin_attempt(self, attempt: int, start: pb.Start, now: float) -> None:
        self.attempt = self._post.attempt = attempt
        self._attempt_since = now
        self._timeline.begin_attempt(attempt, now)
        self._order, self._plan, self._plan_is_final, self._killed = None, pb.Plan(), False, set()
        observed = ObservedRanks([node.name for node in self.roster.members], Layout(start))
        observed.held_until = self._held_until
        # Look ids go on from the clock, so that no answer to an earlier supervisor passes for one to us.
        self.watch = Watch(
            observed, self._policy.limits(), first_look_id=int((now + self._timeline.unix_offset) * 1000) + 1
        )
        self._enter(Report.STARTING, now)

    def _supervise(self, watch: Watch, now: float) -> None:
        step, ranks = watch.step(now), watch.observed
        if ranks.changed and (now >= self._next_sweep_at or not ranks.running):
            self._sweep(ranks, now)
        if step.round:
            looked_at = (self.roster.members[place] for place in step.round.places)
            self._post.send(looked_at, pb.SupervisorMessage(look=step.round.request))
        if step.ask_ras is not None:
            self._post.send([self.roster.members[step.ask_ras]], pb.SupervisorMessage(ask_ras=pb.AskRas()))
        for notice in step.notices:
            self._post.say(notice_text(notice, watch.snapshot(now)))
        if step.straggler:
            self._record(step.straggler, Incident.NONE, watch, now)
        if step.verdict:
            self._act(step.verdict, watch, now)
        elif not ranks.running and not ranks.failed:
            for text in self._journal.closing_remarks(ranks):
                self._post.say(text)
            if clash := mismatch.find_in_last_words(watch.snapshot(now)):
                self._record(clash, Incident.NONE, watch, now)
            self._decide(self._policy.success(), final=True)
            self._order_all(pb.SupervisorMessage(teardown=pb.Teardown()), now)
        else:
            self._review_members(watch, now)

    def _sweep(self, ranks: ObservedRanks, now: float) -> None:
        """Takes every rank, so a large job does it less often."""
        ranks.changed, self._unpublished, self._next_sweep_at = False, True, now + len(ranks.seen) / 40_000
        if self.state == Report.STARTING and all(seen.pid for seen in ranks.seen.values()):
            self._enter(Report.RUNNING, now)
            self._timeline.end_phase("start_s", now)
        for text in self._journal.remarks(self.attempt or 0, ranks, now):
            self._post.say(text)

    def _act(self, verdict: Verdict, watch: Watch, now: float) -> None:
        self._judge(verdict, watch, now)
        ranks = watch.observed
        places = {ranks.layout.places[rank] for rank in verdict.ranks}
        if verdict.hardware_like and len(places) == 1:
            self.roster.members[min(places)].strikes += 1
        if verdict.kind == Incident.NODE:
            for place in places & ranks.lost_at.keys():
                self.roster.write_off(self.roster.members[place])
        self._order_all(pb.SupervisorMessage(fence=pb.Fence()), now)

    def _judge(self, verdict: Verdict, watch: Watch, now: float) -> None:
        action, plan = self._policy.judge(verdict, watch.snapshot(now), now - self._attempt_since)
        plan.blamed.extend(verdict.ranks[: reporting.MAX_EVIDENCE_RANKS])
        self._decide(plan, final=action != Incident.RESTART)
        self._record(verdict, action, watch, now)

    def _decide(self, plan: pb.Plan, *, final: bool) -> None:
        plan.restarts = self._policy.restarts
        self._plan, self._plan_is_final = plan, final

    def _order_all(self, order: pb.SupervisorMessage, now: float) -> None:
        if watch := self._live_watch():
            self._killed = watch.observed.running - watch.observed.raised
            self._enter(Report.STOPPING, now)
            self._timeline.end_attempt(now)
        saving_s = 0.0 if order.HasField("teardown") else self.spec.shutdown_timeout_s
        self._order, self._deadline = order, now + saving_s + (_FENCE_S if order.HasField("fence") else _TEARDOWN_S)
        self._ordered_at = now
        order.plan.CopyFrom(self._plan)
        self._post.send((node for node in self.roster.members if node.start), order)

    def _advance_teardown(self, now: float) -> None:
        assert self._order is not None and self.watch is not None
        for place, lost_at in self.watch.observed.lost_at.items():
            if now - lost_at >= self.spec.node_timeout_s:
                self.roster.write_off(self.roster.members[place])
        members = self.roster.members
        if self._order.HasField("fence"):
            if now >= self._deadline or all(node.fenced or node.ready or not node.start for node in members):
                # An abort hands a wrong tensor to every rank that is not fenced, on any node.
                safe = all(node.fenced or node.ready for node in members)
                self._order_all(pb.SupervisorMessage(teardown=pb.Teardown(abort=safe)), now)
        elif now >= self._deadline or all(node.ready or not node.start for node in members):
            self._finish_teardown(self.watch, now)

    def _await_next_attempt(self, members: list[Node], now: float) -> None:
        self._journal.note_teardown([node.ready for node in members if node.ready], self._ordered_at, now)
        for node in members:
            if node.lost_at is not None:
                self.roster.remove(node)
        self._enter(Report.WAITING, now)
        self._deadline = now

    def _end(self, now: float) -> None:
        self._enter(self._plan.state, now)
        self._timeline.end_job(now)
        self._journal.note_no_restart(f"the job {self._plan.text}")
        self._post.say(f"job {plain(self.spec.name)} {self._plan.text}")
        self._publish(now)  # Before End, since a launcher exits on that.
        for node in self.roster.connected:
            self._post.dismiss(node, self._plan.exit_status)

    def _enter(self, state: Report.State.ValueType, now: float) -> None:
        self.state, self._state_since = state, now

    def _record(self, verdict: Verdict, action: Incident.Action.ValueType, watch: Watch, now: float) -> None:
        self._post.announce(self._journal.open(verdict, action, watch, self.attempt or 0, self._policy.restarts, now))

    def _publish(self, now: float) -> None:
        self._unpublished = False
        self._post.publish(self.report(now), now)
