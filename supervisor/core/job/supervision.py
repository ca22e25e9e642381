"""What a job does while its attempt runs: it sends the watch's questions, and acts on what the watch concludes."""

from __future__ import annotations

import itertools

from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.checks_pb2 import Question
from nccl_supervisor.proto.v1.observation_pb2 import Ending
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis.observed_ranks import ObservedRanks
from nccl_supervisor.supervisor.core.diagnosis.reasons import AllNodesLost, NodeGaveUp, Slowdown, Stall
from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict
from nccl_supervisor.supervisor.core.diagnosis.watch import Watch
from nccl_supervisor.supervisor.core.job import phases, plans, silent_faults
from nccl_supervisor.supervisor.core.job.keep_dir import KeepDir
from nccl_supervisor.supervisor.core.job.keep_orders import KeepOrders
from nccl_supervisor.supervisor.core.job.lifecycle import Lifecycle
from nccl_supervisor.supervisor.core.job.policy import Policy
from nccl_supervisor.supervisor.core.job.publisher import Publisher
from nccl_supervisor.supervisor.core.job.roster import Node
from nccl_supervisor.supervisor.core.rules import mismatch, signalled_exit
from nccl_supervisor.supervisor.core.wording import endings, job_log
from nccl_supervisor.supervisor.core.wording.silent_faults import slower_everywhere
from nccl_supervisor.supervisor.core.wording.verdicts import notice_text

_RANKS_SWEPT_PER_S = 40_000
_DEBUGGER_SHOWS_S = 1.0


class Supervision:
    """Joins the watch to the Lifecycle. It remembers only when it may next go through all ranks, and what it said."""

    def __init__(self, life: Lifecycle, policy: Policy, keep_dir: KeepDir, publisher: Publisher) -> None:
        self._life = life
        self._policy = policy
        self._publisher = publisher
        self._keep_orders = KeepOrders(life, keep_dir, publisher)
        self._next_sweep_at = 0.0
        self._told_of_blocking_wait = False
        self._slower_in: int | None = None  # The last attempt in which the log has said that all ranks are slower.

    def wake_times(self, watch: Watch) -> list[float]:
        sweep = [self._next_sweep_at] if watch.observed.changed else []
        return [watch.wake_at(), self._keep_orders.wake_at(watch), *sweep]

    def step(self, watch: Watch, now: float) -> None:
        life, ranks = self._life, watch.observed
        if not ranks.all_lost:
            self._note_in_reach()
        if self._policy.defers_to_launcher(watch, now):
            return
        step = watch.step(now)
        life.state.had_pause |= ranks.had_pause
        if ranks.changed and (now >= self._next_sweep_at or not ranks.running):
            self._sweep(ranks, now)
        self._keep_orders.step(watch, now)
        if step.round:
            looked_at = (life.roster.members[place] for place in step.round.places)
            life.out.send(looked_at, pb.SupervisorMessage(look=step.round.request))
        if step.ask_ras is not None:
            life.out.send([life.roster.members[step.ask_ras]], pb.SupervisorMessage(ask_ras=pb.AskRas()))
        for notice in step.notices:
            life.out.say(notice_text(notice, watch.snapshot(now)))
        if step.straggler:
            life.record(step.straggler, Incident.NOTED, now)
        for noted in step.noted:
            self._note(noted, watch, now)
        if ranks.in_debugger:
            life.journal.timeline.note_standstill(now - _DEBUGGER_SHOWS_S, now)
        if verdict := step.verdict or self._check(watch, now):
            self._policy.act_on(verdict, watch, now)
        elif not ranks.running and not ranks.failed:
            self._finish(watch, now)
        else:
            self._policy.review_members(watch, now)
            if ranks.all_lost and life.live_watch:
                self._wait_for_lost_members(ranks, now)

    def act_on_giving_up(self, node: Node, watch: Watch, now: float) -> None:
        assert node.ready is not None
        self._note_in_reach()
        self._policy.act_on(Verdict(Incident.UNKNOWN, [], NodeGaveUp(node.name, node.ready.gave_up)), watch, now)

    def _check(self, watch: Watch, now: float) -> Verdict | None:
        """Returns a verdict to act on. Once a rank has failed or ended, what is found waits for the attempt's end."""
        life, ranks = self._life, watch.observed
        assert life.checks is not None and life.keeping is not None
        if ranks.failed or len(ranks.running) < len(ranks.seen):
            return None
        step, to_act_on = life.checks.step(now), None
        for question in step.questions:
            self._ask(question, ranks)
        for verdict in step.verdicts:
            if isinstance(verdict.reason, Slowdown) and not verdict.ranks and self._slower_in != life.attempt:
                self._slower_in = life.attempt
                life.out.say(slower_everywhere(verdict.reason))
            if to_act_on or silent_faults.response(life.spec, verdict) == pb.JobSpec.REPORT:
                life.note_silent_fault(verdict, now, is_over=to_act_on is not None)
            else:
                silent_faults.mark_spoiled(life.state.kept_past, life.keeping, verdict)
                to_act_on = silent_faults.with_ending(life.spec, life.state.kept_past, life.keeping, verdict)
        return to_act_on

    def _ask(self, question: Question, ranks: ObservedRanks) -> None:
        for place, asked in itertools.groupby(sorted(question.ranks), ranks.layout.places.__getitem__):
            own = Question(id=question.id, ranks=asked)
            kind = question.WhichOneof("kind") or ""
            own.MergeFrom(Question(**{kind: getattr(question, kind)}))
            self._life.out.send([self._life.roster.members[place]], pb.SupervisorMessage(question=own))

    def _note(self, verdict: Verdict, watch: Watch, now: float) -> None:
        """A stall is reported once for each set of lines, and its incident gathers the time of every recurrence."""
        life, journal = self._life, self._life.journal
        if not isinstance(verdict.reason, Stall):
            life.record(verdict, Incident.NOTED, now)
            return
        attempt, since = life.state.attempt, now - verdict.reason.idle_s
        incident = journal.timeline.stall_since(since) or journal.stall_like(verdict, watch, attempt, now)
        if incident is None:
            life.out.announce(journal.open(verdict, Incident.NOTED, watch, attempt, life.state.restarts, now))
            incident = journal.incidents[-1]
        journal.timeline.note_standstill(since, now, incident)

    def _sweep(self, ranks: ObservedRanks, now: float) -> None:
        """Takes every rank, so a large job does it less often."""
        life = self._life
        ranks.changed, self._publisher.report_is_stale = False, True
        self._next_sweep_at = now + len(ranks.seen) / _RANKS_SWEPT_PER_S
        if life.state.phase == phases.STARTING and all(seen.pid for seen in ranks.seen.values()):
            life.note_workers_started(now)
        if all(map(ranks.has_trained, ranks.seen)) and (recovered := life.journal.note_training(now)):
            life.out.say(job_log.outcome(life.state.attempt, recovered))
        modes = (seen.heartbeat.error_handling for seen in ranks.seen.values())
        if not self._told_of_blocking_wait and "blocking wait" in modes:
            self._told_of_blocking_wait = True
            life.out.say(job_log.BLOCKING_WAIT)

    def _finish(self, watch: Watch, now: float) -> None:
        life, snapshot = self._life, watch.snapshot(now)
        signalled = signalled_exit.find(snapshot)
        plan = plans.success(life.state.restarts, endings.LEFT_ON_SIGNAL if signalled else "")
        plan.may_be_unfinished = signalled_exit.may_be_unfinished(snapshot)
        if signalled:
            life.record(signalled, Incident.NOTED, now)
        elif careless := [rank for rank, look in watch.observed.looks.items() if _owes_a_destroy(look.ending)]:
            life.out.say(job_log.groups_left_open(careless))
        if clash := mismatch.find_in_last_words(snapshot):
            life.record(clash, Incident.NOTED, now)
        life.clear_workers(plan, now)

    def _note_in_reach(self) -> None:
        life = self._life
        life.journal.timeline.all_lost_at = None
        if incident := life.journal.note_reached_again():
            life.out.say(job_log.outcome(life.state.attempt, incident))

    def _wait_for_lost_members(self, ranks: ObservedRanks, now: float) -> None:
        """They may all be training. Spares that took over would write the same checkpoints, so none does."""
        life, journal = self._life, self._life.journal
        lost_at = max(ranks.lost_at.values())
        lost_s = now - max(lost_at, life.held_until)
        if not journal.is_out_of_reach:
            journal.timeline.all_lost_at = lost_at
            if lost_s < life.spec.node_timeout_s:
                return
            verdict = Verdict(Incident.NODE, sorted(ranks.seen), AllNodesLost(now - lost_at))
            life.record(verdict, Incident.OUT_OF_REACH, now)
            if not life.spec.escorted:
                life.out.say(job_log.spares_hold_back(life.spec))
        if lost_s >= max(life.spec.node_timeout_s, self._policy.spares_wait_s() if life.roster.connected else 0.0):
            life.give_up_members(plans.all_nodes_lost(), now)


def _owes_a_destroy(ending: Ending) -> bool:
    return ending.left_groups_open and not ending.framework_has_groups
