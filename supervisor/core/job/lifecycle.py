"""The moves of one job from phase to phase, and the orders that go with them. `phases` has the table.

Each phase that ends an attempt lasts until every member has answered its order, or until its deadline. The order in
force is sent again to a node that reconnects, so no message needs to arrive exactly once.
"""

from __future__ import annotations

import dataclasses
import math

from nccl_supervisor.proto import timeouts
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.job_state_pb2 import Budget, JobState, KeptPast
from nccl_supervisor.proto.v1.keeping_pb2 import NodeKeeping
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.checks.checks import Checks
from nccl_supervisor.supervisor.core.diagnosis.observed_ranks import ObservedRanks
from nccl_supervisor.supervisor.core.diagnosis.reasons import Slowdown
from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict
from nccl_supervisor.supervisor.core.diagnosis.watch import Watch
from nccl_supervisor.supervisor.core.job import budget, phases, plans, reporting, silent_faults
from nccl_supervisor.supervisor.core.job.journal import Journal
from nccl_supervisor.supervisor.core.job.outgoing import Outgoing
from nccl_supervisor.supervisor.core.job.phases import Trigger
from nccl_supervisor.supervisor.core.job.roster import Node, Roster
from nccl_supervisor.supervisor.core.keeping import past
from nccl_supervisor.supervisor.core.keeping.agreement import Sources
from nccl_supervisor.supervisor.core.keeping.coordinator import Coordinator
from nccl_supervisor.supervisor.core.layout import Layout
from nccl_supervisor.supervisor.core.wording import endings, job_log, saves


class Lifecycle:
    """All that is known of one job. `copies` gathers the parts that a later supervisor needs into one JobState."""

    def __init__(self, spec: pb.JobSpec, workers: int, now: float, unix_time: float) -> None:
        self.spec = spec
        self.state = JobState()
        self.roster = Roster(workers)
        self.journal = Journal(spec, lambda: self.max_restarts, now, unix_time)
        self.out = Outgoing(self.roster)
        self.watch: Watch | None = None  # Of the current attempt, or between attempts of the last.
        self.keeping: Coordinator | None = None  # Likewise.
        self.checks: Checks | None = None  # Likewise.
        self.kept: dict[str, NodeKeeping] = {}  # By agent.
        self.killed: set[int] = set()  # The ranks that still ran when the attempt was told to end.
        self.held_until = -math.inf
        self.phase_since = self.stopping_since = self.backoff_until = now
        self.highest_attempt = -1  # That any node has run.
        self.has_own_attempt = False  # This supervisor has started one.

    @property
    def attempt(self) -> int | None:
        return self.state.attempt if self.state.HasField("attempt") else None

    @property
    def live_watch(self) -> Watch | None:
        return self.watch if self.state.phase in phases.LIVE else None

    @property
    def has_restart_left(self) -> bool:
        return budget.left(self.state, self.spec) > 0

    @property
    def max_restarts(self) -> int:
        return budget.limit(self.state, self.spec)

    @property
    def deadline(self) -> float:
        """Of the phase. Agents keep shorter ones of their own, so this is for an agent that is stuck."""
        limits_s = {
            phases.FENCING: self.spec.shutdown_timeout_s + timeouts.FENCE_S,
            phases.SAVING: self.spec.shutdown_timeout_s + timeouts.TEARDOWN_S,
            phases.KILLING: timeouts.TEARDOWN_S,
            phases.BACKOFF: self.backoff_until - self.phase_since,
        }
        return self.phase_since + limits_s.get(self.state.phase, math.inf)

    def kept_by_node(self) -> dict[str, NodeKeeping]:
        """Of the nodes that are connected. One that comes back says it again."""
        nodes = self.roster.nodes
        self.kept = {agent: own for agent, own in self.kept.items() if agent in nodes and nodes[agent].lost_at is None}
        return self.kept

    def sources(self) -> Sources:
        return Sources(self.state.kept_past, [node.agent for node in self.roster.members], self.kept_by_node())

    # Starting

    def start_attempt(self, chosen: list[Node], start: pb.Start, now: float) -> None:
        self._move(Trigger.NODES_READY, now)
        self.journal.note_restart(start.restarts, killed=len(self.killed))
        self.highest_attempt += 1
        start.id = f"{self.highest_attempt}@{now + self.journal.timeline.unix_offset:.6f}"
        state = self.state
        state.attempt, state.restarts = self.highest_attempt, start.restarts
        state.start.CopyFrom(start)
        for field in ("order", "plan", "may_still_train", "had_pause"):
            state.ClearField(field)
        self.roster.seat(chosen, start)
        self.has_own_attempt, self.killed = True, set()
        self.begin_watch(now)
        for node in chosen:
            self.brief(node)

    def begin_watch(self, now: float) -> Watch:
        timeline = self.journal.timeline
        self.out.attempt = self.state.attempt
        timeline.begin_attempt(self.state.attempt, now)
        observed = ObservedRanks([node.name for node in self.roster.members], Layout(self.state.start))
        observed.held_until = self.held_until
        # Ids go on from the clock, so that no answer to an earlier supervisor passes for one to us.
        first_id = int((now + timeline.unix_offset) * 1000) + 1
        self.watch = Watch(observed, budget.limits(self.state, self.spec), first_id)
        last_order_id = self.keeping.last_id if self.keeping else 0
        kept_past = self.state.kept_past
        past_ids = kept_past.banned_up_to, kept_past.superseded_below, *(each.up_to for each in kept_past.spoiled)
        self.keeping = Coordinator(observed, max(first_id, last_order_id, *past_ids), now)
        self.checks = Checks(observed, self.keeping, first_id)
        return self.watch

    def note_workers_started(self, now: float) -> None:
        self._move(Trigger.WORKERS_STARTED, now)
        self.journal.timeline.end_phase("start_s", now)
        if self.watch and any(own.holdings for own in self.kept.values()):  # They can be fetched while workers load.
            self.watch.observed.keeping_changed = True

    def brief(self, node: Node) -> None:
        """Tells a node what it should be doing now."""
        if node.start is None:
            if node.last_run and not node.ready:  # It was cut off, and must end its old attempt before anything else.
                self.out.send([node], pb.SupervisorMessage(teardown=pb.Teardown()), node.last_run[0])
            return
        if node.place_in(self.state.start) is None:
            node.last_run, node.fenced = (self.state.attempt, node.start), False
            node.ready = node.ready if node.leaving else None  # One that is leaving starts nothing.
        # A node that missed its Start takes it even now, so that the order which follows has an attempt to end.
        self.out.send([node], pb.SupervisorMessage(start=node.start))
        self._send_order([node])
        if self.live_watch and self.keeping and self.keeping.order:
            order = self.keeping.order_for(node.start.node_rank, self.sources())
            self.out.send([node], pb.SupervisorMessage(keep=order))

    # While the attempt runs

    def hold(self, seconds: float, now: float) -> None:
        if seconds or self.held_until > now:
            self.held_until = now + seconds
            if self.watch:
                self.watch.observed.held_until = self.held_until
        self.out.send(self.roster.connected, pb.SupervisorMessage(hold_s=seconds))
        self.out.say(job_log.hold(seconds))

    def change_budget(self, *, max_restarts: int | None = None, renewed: int = 0) -> None:
        self.state.budget.MergeFrom(Budget(max_restarts=max_restarts, renewed=renewed))
        if self.watch:  # A hang gets more patience while no restart is left.
            self.watch.limits = dataclasses.replace(self.watch.limits, restart_left=self.has_restart_left)

    def record(
        self, verdict: Verdict, result: Incident.Result.ValueType, now: float, repeats: int = 0, outcome: str = ""
    ) -> None:
        assert self.watch is not None
        attempt = self.state.attempt
        if result != Incident.NOTED or not self.journal.has_noted(verdict, attempt):  # By an earlier supervisor.
            notice = self.journal.open(verdict, result, self.watch, attempt, self.state.restarts, now, repeats, outcome)
            self.out.announce(notice)

    def charge(self, verdict: Verdict, now: float) -> pb.Plan:
        """Records a verdict that ends the attempt, and returns what should follow."""
        assert self.watch is not None
        lasted_s = self.journal.timeline.attempt_age_s(now)
        result, plan, repeats = budget.charge(self.state, self.spec, verdict, self.watch.snapshot(now), lasted_s)
        plan.blamed.extend(verdict.ranks[: reporting.MAX_EVIDENCE_RANKS])
        self.record(verdict, result, now, repeats)
        return plan

    def note_silent_fault(self, verdict: Verdict, now: float, *, is_over: bool) -> None:
        """One that does not end the attempt, or that is found when the attempt `is_over` anyway."""
        assert self.keeping is not None
        if isinstance(verdict.reason, Slowdown):
            if verdict.ranks:
                self.record(verdict, Incident.NOTED, now)
            return
        if silent_faults.response(self.spec, verdict) != pb.JobSpec.REPORT:
            silent_faults.mark_spoiled(self.state.kept_past, self.keeping, verdict)
        elif verdict.kind == Incident.DIVERGENCE:
            self.keeping.go_on_after_drift()
        ended_by = self.journal.fault_of(self.state.attempt)
        if ended_by is None or ended_by.kind != verdict.kind:
            outcome = endings.FOUND_AT_THE_END if is_over else endings.goes_on(verdict.kind, self.spec)
            self.record(verdict, Incident.NOTED, now, outcome=outcome)

    def ban_kept_state(self, why: KeptPast.Ban.ValueType) -> None:
        """Once the attempt has been told to end, so that no later order can ask for a snapshot."""
        if self.keeping:
            past.ban(self.state.kept_past, self.keeping, why)

    # Ending the attempt

    def act_on(self, verdict: Verdict, now: float) -> None:
        assert self.watch is not None
        plan, ranks = self.charge(verdict, now), self.watch.observed
        places = {ranks.layout.places[rank] for rank in verdict.ranks}
        if verdict.hardware_like and len(places) == 1:
            self.roster.strike(self.roster.members[min(places)])
        if verdict.kind == Incident.NODE:
            for place in places & ranks.lost_at.keys():
                self.roster.write_off(self.roster.members[place])
        self._give_order(Trigger.INTERRUPTED, pb.SupervisorMessage(fence=pb.Fence()), plan, now)

    def restart_without_fault(self, now: float, *, known_to_be_down: bool = False) -> None:
        """It uses none of the job's restarts. Unless the members are `known_to_be_down`, one of them must answer."""
        self.state.short_attempts, self.state.may_still_train = 0, not known_to_be_down
        self.state.ClearField("repeats")
        self._give_order(Trigger.INTERRUPTED, pb.SupervisorMessage(fence=pb.Fence()), plans.restart(), now)

    def stop_workers(self, plan: pb.Plan, signal_number: int, now: float) -> None:
        self._give_order(Trigger.STOP, pb.SupervisorMessage(stop=pb.Stop(signal=signal_number)), plan, now)

    def clear_workers(self, plan: pb.Plan, now: float, *, leave_running: bool = False) -> None:
        order = pb.SupervisorMessage(teardown=pb.Teardown(leave_running=leave_running))
        self._give_order(Trigger.NOTHING_TO_FENCE, order, plan, now)

    def give_up_members(self, plan: pb.Plan, now: float) -> None:
        """None of them can be reached."""
        if not plans.is_ending(plan):
            self.journal.note_given_up_for_dead(self.state.restarts)
        for node in self.roster.members:
            self.roster.write_off(node)
        self.clear_workers(plan, now)

    def change_plan(self, plan: pb.Plan) -> None:
        """Agents that keep no state hand their last plan to the next supervisor, so they must hear of it too."""
        self._set_plan(plan)
        if self.state.phase in phases.STOPPING:
            self._send_order(self.roster.awaited)

    def advance_teardown(self, now: float) -> bool:
        """Returns whether every member has answered the last order, or its time is up."""
        assert self.watch is not None
        for place, lost_at in self.watch.observed.lost_at.items():
            if now - lost_at >= self.spec.node_timeout_s:
                self.roster.write_off(self.roster.members[place])
        members = self.roster.members
        if self.state.phase == phases.FENCING:
            if now < self.deadline and not all(node.fenced or node.ready or not node.start for node in members):
                return False
            # An abort hands a wrong tensor to every rank that is not fenced, on any node.
            order = pb.SupervisorMessage(teardown=pb.Teardown(abort=all(node.fenced or node.ready for node in members)))
            self._give_order(Trigger.FENCE_OVER, order, None, now)
        return now >= self.deadline or all(node.ready or not node.start for node in members)

    def end_attempt(self, now: float, *, job_ends: bool) -> None:
        """Every attempt ends here."""
        members = self.roster.awaited
        self.journal.note_teardown([node.ready for node in members if node.ready], self.phase_since, now)
        for verdict in self.checks.close(now) if self.checks else ():
            self.note_silent_fault(verdict, now, is_over=True)
        self._name_cut_saves()
        if self.keeping and self.keeping.is_in_use:
            fault = self.journal.fault_of(self.state.attempt)
            if ban := past.close_attempt(self.state.kept_past, self.keeping, self.state.plan, fault):
                self.ban_kept_state(ban)
        for node in members:
            if node.lost_at is not None:
                self.roster.remove(node)
        if job_ends:
            self.end_job(now)
        elif not self.state.plan.final and (backoff_s := budget.backoff_s(self.state, self.spec)):
            self._move(Trigger.RETRY_LATER, now)
            self.backoff_until = now + backoff_s
            self.out.say(job_log.backoff(backoff_s))
        else:
            self._move(Trigger.RETRY, now)

    def end_backoff(self, now: float) -> None:
        self._move(Trigger.DELAY_OVER, now)

    def end_job(self, now: float) -> None:
        self._move(Trigger.JOB_OVER, now)
        self.journal.note_end(self.state.plan, now)
        if self.attempt is not None:
            self.out.say(job_log.ended_for_spare(self.spec), [node for node in self.roster.spares if not node.last_run])
        self.out.say(job_log.job_ended(self.spec, self.state.plan))
        for node in self.roster.connected:
            self.out.dismiss(node, self.state.plan.exit_status)

    def _name_cut_saves(self) -> None:
        seen = self.watch.observed.seen if self.watch else {}
        if cut := {rank: each.pending_save for rank, each in seen.items() if each.HasField("pending_save")}:
            text = saves.cut(cut, self.spec.shutdown_timeout_s)
            self.out.say(f"attempt {self.state.attempt}: {text}")
            self.journal.note_cut_saves(self.state.attempt, sorted(cut), text)

    def _give_order(self, trigger: Trigger, order: pb.SupervisorMessage, plan: pb.Plan | None, now: float) -> None:
        if watch := self.live_watch:
            ranks, self.stopping_since = watch.observed, now
            self.killed = {rank for rank in ranks.running - ranks.raised if not ranks.is_lost(rank)}
            self.journal.timeline.end_attempt(now)
        self._move(trigger, now)
        if plan is not None:
            self._set_plan(plan)
        self.state.order.CopyFrom(order)
        self._send_order(self.roster.awaited)

    def _set_plan(self, plan: pb.Plan) -> None:
        plan.restarts, plan.max_restarts = self.state.restarts, self.max_restarts
        self.state.plan.CopyFrom(plan)

    def _send_order(self, nodes: list[Node]) -> None:
        if self.state.HasField("order"):
            order = pb.SupervisorMessage(plan=self.state.plan)
            order.MergeFrom(self.state.order)
            self.out.send(nodes, order)

    def _move(self, trigger: Trigger, now: float) -> None:
        self.state.phase, self.phase_since = phases.after(self.state.phase, trigger), now
