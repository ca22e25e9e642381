"""One job, as the server sees it: events and the time go in, and actions come out.

An event first updates what is known. Then the job makes every move that has become due, and publishes what changed.
"""

from __future__ import annotations

import math

from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.job_state_pb2 import KeptPast
from nccl_supervisor.proto.v1.report_pb2 import Incident, Report
from nccl_supervisor.supervisor.core.diagnosis.watch import Watch
from nccl_supervisor.supervisor.core.events import Action, Event, Heard, LookWanted, Lost, Ordered, RefusedError
from nccl_supervisor.supervisor.core.job import admission, budget, phases, plans, reporting
from nccl_supervisor.supervisor.core.job.external import ExternalPolicy
from nccl_supervisor.supervisor.core.job.keep_dir import KeepDir
from nccl_supervisor.supervisor.core.job.launched import LaunchedPolicy
from nccl_supervisor.supervisor.core.job.lifecycle import Lifecycle
from nccl_supervisor.supervisor.core.job.publisher import Publisher
from nccl_supervisor.supervisor.core.job.renewal import Renewal
from nccl_supervisor.supervisor.core.job.roster import Node
from nccl_supervisor.supervisor.core.job.saves import StuckSaves
from nccl_supervisor.supervisor.core.job.supervision import Supervision
from nccl_supervisor.supervisor.core.job.takeover import Takeover
from nccl_supervisor.supervisor.core.keeping import report as kept_report
from nccl_supervisor.supervisor.core.wording import budget as budget_words
from nccl_supervisor.supervisor.core.wording import job_log, keep_dir
from nccl_supervisor.supervisor.core.wording.verdicts import countdown_text

REPORT_VERSION = 1

_TICK_S = 0.5
_MAX_WAITS_SHOWN = 8


class Job:
    """Holds a job's Lifecycle, and the parts that move it: its policy, its supervision and its takeover."""

    def __init__(self, spec: pb.JobSpec, workers: int, now: float, unix_time: float) -> None:
        self._life = life = Lifecycle(spec, workers, now, unix_time)
        self._keep_dir = KeepDir(life)
        self._policy = ExternalPolicy(life) if spec.escorted else LaunchedPolicy(life, self._keep_dir)
        self._publisher = Publisher(life, self.report)
        self._supervision = Supervision(life, self._policy, self._keep_dir, self._publisher)
        self._renewal = Renewal(life)
        self._takeover = Takeover(life, self._publisher)
        self._stuck_saves = StuckSaves(life)
        self._announced_id = spec.id
        self._departures: list[Node] = []  # Nodes that are leaving or have ended their workers, until we act on it.
        self._deserted_at = math.inf  # When the last stream ended.

    @property
    def phase(self) -> phases.Phase:
        return self._life.state.phase if self._takeover.deadline is None else phases.RECOVERING

    @property
    def attempt(self) -> int | None:
        return self._life.attempt

    @property
    def watch(self) -> Watch | None:
        return self._life.watch

    @property
    def look_pending(self) -> bool:
        return (watch := self._live_watch()) is not None and watch.look_pending

    @property
    def has_only_spares(self) -> bool:
        """It has started, and none of its members is connected."""
        return self.attempt is not None and all(node.start is None for node in self._life.roster.connected)

    @property
    def stop_wanted(self) -> bool:
        return self._life.state.stop_wanted

    def agent_of(self, attempt: int, rank: int) -> str:
        """Empty if no node's record tells."""
        return self._life.journal.records.agent_of(attempt, rank)

    def check_fit(self, hello: pb.Hello) -> None:
        """Raises RefusedError if that node cannot join."""
        if hello.agent_id not in self._life.roster.nodes:
            admission.check_fit(hello, self._life.spec, self._life.roster)

    def remember(self, report: Report, state: pb.StateCopy | None, now: float) -> None:
        """Takes what an earlier supervisor saved of this job, before any of its nodes greets us."""
        self._takeover.read_history(report, state, now)

    def handle(self, event: Event, now: float) -> list[Action]:
        life = self._life
        if isinstance(event, Heard):
            self._hear(event.agent, event.message, now)
        elif isinstance(event, Lost) and event.agent in life.roster.nodes:
            self._lose(life.roster.nodes[event.agent], now)
        elif isinstance(event, Ordered):
            self._obey(event.request, now)
        elif isinstance(event, LookWanted) and (watch := self._live_watch()):
            watch.want_look(now, deep=event.deep)
        if self._takeover.finish_if_due(now):
            for node in life.roster.connected:
                self._brief(node, now)
        if self.phase == phases.RECOVERING:
            return [*life.out.take()[0]]
        self._advance(now)
        sends, dismissed = life.out.take()
        return [*self._publisher.publish(dismissed, now), *sends]

    def wake_at(self, now: float) -> float:
        """When a Tick is next needed."""
        watch = self._live_watch()
        times = self._supervision.wake_times(watch) if watch else [self._life.deadline, self._takeover.deadline or now]
        return min([now + _TICK_S, *(time for time in times if time > now)])

    def report(self, now: float) -> Report:
        if self._takeover.last_report:
            return self._takeover.last_report
        life, phase = self._life, self.phase
        ranks = life.watch.observed if life.watch else None
        diagnosis = watch.diagnosis(now) if (watch := self._live_watch()) else None
        modes = {seen.heartbeat.error_handling for seen in ranks.seen.values()} if ranks else set()
        state = self._reported_state()
        report = Report(
            version=REPORT_VERSION,
            job=life.spec.name,
            id=life.spec.id,
            script=life.spec.script,
            state=state,
            attempt=life.state.attempt,
            restarts=life.state.restarts,
            max_restarts=life.max_restarts,
            backoff_until=life.backoff_until + life.journal.timeline.unix_offset if self._backs_off(now) else None,
            renewal_in_s=self._renewal.left_s(now) if phase in phases.LIVE else None,
            spares=[] if state == Report.WAITING else [node.name for node in life.roster.spares],
            error_handling=", ".join(sorted(modes - {""})),
            waits=[self._waiting_text(now)] if state == Report.WAITING else [],
            held_s=max(life.held_until - now, 0.0),
            escorted=life.spec.escorted,
            reruns_command=life.spec.reruns_command,
            taking_over=phase == phases.RECOVERING,
            last_attempt=phase in phases.STOPPING and life.state.plan.final and not life.spec.escorted,
        )
        if diagnosis and (countdowns := diagnosis.countdowns):
            report.waits.extend(countdown_text(each, diagnosis.snapshot) for each in countdowns[:_MAX_WAITS_SHOWN])
            report.longest_wait_s = max(countdown.waited_s for countdown in countdowns)
            stalls = (each.waited_s for each in countdowns if each.noted and each.noted.kind == Incident.STALL)
            report.stalled_s = max(stalls, default=0.0)
        if phase == phases.ENDED:
            plan = life.state.plan
            report.exit_status, report.ending = plan.exit_status, plan.text
            report.ending_cause, report.ending_reason = plan.cause, plan.reason
            report.last_output.extend(life.journal.last_output)
        if ranks:
            members = (node.agent for node in life.roster.members)
            life.journal.timeline.note_gpus(life.journal.records.gpus(members, ranks))
        life.journal.timeline.add_to(report, life.journal.incidents, now)
        life.journal.records.add_to(report)
        if ranks:
            reporting.add_ranks(report, ranks, diagnosis, life.killed)
            reporting.add_unwatched_groups(report, ranks)
        if life.keeping and (keeping := kept_report.describe(life.keeping, life.state.kept_past, now)):
            report.keeping.CopyFrom(keeping)
            report.keeping.keep_dir_trouble = self._keep_dir.trouble
            if self._keep_dir.written_step is not None:
                report.keeping.written_step = self._keep_dir.written_step
        return report

    def _reported_state(self) -> Report.State.ValueType:
        if self.phase in phases.BETWEEN_ATTEMPTS and self._keep_dir.is_holding_up:
            return Report.STOPPING
        return phases.REPORTED_AS.get(self.phase, self._life.state.plan.state)

    def _live_watch(self) -> Watch | None:
        return self._life.watch if self.phase in phases.LIVE else None

    def _backs_off(self, now: float) -> bool:
        """A companion keeps its own back-off, and only tells us of it."""
        return self.phase in phases.BETWEEN_ATTEMPTS and now < self._life.backoff_until

    def _waiting_text(self, now: float) -> str:
        if self.phase == phases.RECOVERING:
            members = self._life.roster.awaited
            return job_log.taking_over(sum(node.lost_at is None for node in members), len(members))
        if self._backs_off(now):
            return job_log.backoff(max(self._life.backoff_until - now, 0.0))
        return self._policy.waiting_text()

    def _advance(self, now: float) -> None:
        """In this order, one event can take a job from a verdict to its next attempt."""
        life = self._life
        while self._departures and self.phase != phases.ENDED:
            self._act_on_departure(self._departures.pop(0), now)
        if watch := life.live_watch:
            self._renewal.step(now)
            self._supervision.step(watch, now)
        self._stuck_saves.review(now)
        if self.phase in phases.STOPPING and life.advance_teardown(now):
            self._policy.close_attempt(now)
        if self.phase == phases.BACKOFF and now >= life.deadline:
            life.end_backoff(now)
        if self.phase in phases.BETWEEN_ATTEMPTS and not self._keep_dir.holds_up(self._policy.next_world_size, now):
            self._policy.start_or_end(now)
        if self.phase in phases.BETWEEN_ATTEMPTS and self._is_deserted(now):
            life.change_plan(plans.all_nodes_lost())
            life.end_job(now)
        self._policy.let_leavers_go(now)

    def _is_deserted(self, now: float) -> bool:
        life = self._life
        self._deserted_at = math.inf if life.roster.nodes else min(self._deserted_at, now)
        return life.attempt is not None and now - self._deserted_at >= life.spec.node_timeout_s

    def _act_on_departure(self, node: Node, now: float) -> None:
        if self._life.roster.nodes.get(node.agent) is not node:
            return
        if node.leaving:
            self._policy.on_leaving(node, now)
        if node.start and node.ready and node.ready.gave_up and (watch := self._life.live_watch):
            self._supervision.act_on_giving_up(node, watch, now)

    # What agents and operators say

    def _hear(self, agent: str, message: pb.AgentMessage, now: float) -> None:
        life = self._life
        kind, node = message.WhichOneof("body"), life.roster.nodes.get(agent)
        if kind == "hello":
            self._welcome(message.hello, message.attempt, now)
        elif node is None or self.phase == phases.ENDED:
            return  # It has been told to go.
        elif kind == "leaving":
            node.leaving = message.leaving
            life.roster.changes += message.leaving.drained
            self._departures.append(node)
        elif kind == "kept":
            life.kept[agent] = message.kept
            if life.watch and (message.kept.holdings or message.kept.done_order):
                life.watch.observed.keeping_changed = True
        elif kind == "record":
            life.journal.records.hear(agent, message.record)
            self._publisher.report_is_stale = True
        elif kind == "output":
            life.journal.note_output(message.output)
            self._publisher.report_is_stale = True
        elif kind == "disk":
            self._keep_dir.hear(agent, message.disk, now)
        elif kind == "backoff_s":
            if life.spec.reruns_command and 0 < message.backoff_s < math.inf:
                life.backoff_until, self._publisher.report_is_stale = now + message.backoff_s, True
        elif kind == "pair_answer":
            node.pair_answer = message.pair_answer
        elif node.start is None:
            if kind == "ready":
                self._take_spare(node, message.ready)
        elif not message.HasField("attempt") or message.attempt != life.attempt:
            # A late message from an earlier attempt would blame a rank that we stopped ourselves. But a node that was
            # leaving when its Start came has nothing to end, and a later state may give a node no place after all.
            if kind == "ready" and (node.leaving or self.phase == phases.RECOVERING):
                node.ready = message.ready
        elif kind == "observations" and life.watch:
            life.watch.observe(node.start.node_rank, message.observations, now)
            if life.checks and message.observations.checks:
                life.checks.hear(node.start.node_rank, message.observations.checks, now)
        elif kind == "ras" and life.watch:
            life.watch.hear_ras(message.ras, now)
        elif kind == "fenced":
            node.fenced = True
        elif kind == "ready":
            node.ready = message.ready
            if message.ready.gave_up:
                self._departures.append(node)

    def _welcome(self, hello: pb.Hello, attempt: int, now: float) -> None:
        life = self._life
        self.check_fit(hello)
        node = life.roster.admit(hello, attempt, now)
        self._takeover.read_greeting(hello, attempt, now)
        # A job that has not started takes the id of an older one whose nodes join it. Then all must hear of it.
        welcomed = [node] if self._announced_id == life.spec.id else life.roster.connected
        self._announced_id = life.spec.id
        welcome = pb.Welcome(job_id=life.spec.id, host_node=life.roster.host_node, orders_keeping=True)
        welcome.moves_kept_state = welcome.knows_budget_flags = True
        life.out.send(welcomed, pb.SupervisorMessage(welcome=welcome))
        if self.phase == phases.ENDED:
            life.out.dismiss(node, life.state.plan.exit_status)
            return
        if hello.job.HasField("keep_every_s") != self._keep_dir.is_in_use and not hello.joined:
            life.out.say(keep_dir.flag_differs(node.name, job_has_it=self._keep_dir.is_in_use))
        life.state.spec_agent = life.state.spec_agent or node.agent
        if node.start is None:
            life.roster.claim(node, life.state.start)
        if node.start and life.watch:
            life.watch.regain(node.start.node_rank, node.name)
        if self.phase != phases.RECOVERING:
            self._brief(node, now)

    def _brief(self, node: Node, now: float) -> None:
        life = self._life
        self._publisher.add_newcomer(node)
        if math.isfinite(life.held_until):  # It may have missed the hold, or its release.
            life.out.send([node], pb.SupervisorMessage(hold_s=max(life.held_until - now, 0.0)))
        if life.watch and node.start and node.place_in(life.state.start) is None:
            life.watch.observed.reset_timeouts(now)  # It missed its Start, so its peers have waited for us.
        life.brief(node)
        self._policy.on_greeting(node)

    def _take_spare(self, node: Node, ready: pb.Ready) -> None:
        if node.ready is None and self.phase != phases.RECOVERING:
            self._policy.on_spare(node)
        node.ready, self._publisher.report_is_stale = ready, True

    def _lose(self, node: Node, now: float) -> None:
        life = self._life
        node.lost_at, self._publisher.report_is_stale = now, True
        if node.start and life.watch:
            life.watch.lose(node.start.node_rank, now)
        if node.start is None or life.state.phase in phases.BETWEEN_ATTEMPTS:
            life.roster.remove(node)

    def _obey(self, request: pb.ControlRequest, now: float) -> None:
        name, phase = self._life.spec.name, self.phase
        if phase == phases.RECOVERING:
            raise RefusedError(f"this supervisor is still taking over job {name}. Try again in a few seconds.")
        if phase == phases.ENDED or (request.command == pb.ControlRequest.RESTART and phase not in phases.LIVE):
            state = Report.State.Name(self._reported_state()).lower()
            raise RefusedError(f"job {name} is not running: it is {state}")
        if request.command == pb.ControlRequest.HOLD:
            self._life.hold(request.hold_s, now)
        elif request.command == pb.ControlRequest.RESTART:
            self._policy.restart(now)
            if request.from_disk:
                self._life.ban_kept_state(KeptPast.OPERATOR)
        elif request.command == pb.ControlRequest.STOP:
            self._policy.stop(now)
        elif request.command == pb.ControlRequest.DRAIN:
            self._policy.drain(request.node, now)
        elif request.command == pb.ControlRequest.BUDGET:
            self._set_max_restarts(request.max_restarts)

    def _set_max_restarts(self, max_restarts: int) -> None:
        life = self._life
        if life.spec.escorted and not life.spec.reruns_command:
            raise RefusedError(budget_words.launcher_has_the_budget(life.spec))
        if life.state.plan.final or life.state.stop_wanted:
            raise RefusedError(budget_words.too_late(life.spec))
        life.change_budget(max_restarts=max_restarts)
        life.out.say(budget_words.changed(max_restarts, budget.left(life.state, life.spec)))
