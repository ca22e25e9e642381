"""The policy for a job whose workers our agents start: its size, its spares, and what follows when a node leaves."""

from __future__ import annotations

import signal

from nccl_supervisor.proto import timeouts
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.report_pb2 import Incident, Report
from nccl_supervisor.supervisor.core.diagnosis.reasons import NodeLeft
from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict
from nccl_supervisor.supervisor.core.diagnosis.watch import Watch
from nccl_supervisor.supervisor.core.job import phases, plans
from nccl_supervisor.supervisor.core.job.keep_dir import KeepDir
from nccl_supervisor.supervisor.core.job.leavers import Leavers, can_stay_on
from nccl_supervisor.supervisor.core.job.lifecycle import Lifecycle
from nccl_supervisor.supervisor.core.job.pair_check import PairChecker
from nccl_supervisor.supervisor.core.job.policy import Policy
from nccl_supervisor.supervisor.core.job.quorum import Quorum
from nccl_supervisor.supervisor.core.job.roster import Node
from nccl_supervisor.supervisor.core.keeping import last_snapshot
from nccl_supervisor.supervisor.core.wording import endings, job_log


class LaunchedPolicy(Policy):
    """We choose the members of each attempt, and the plan that ends an attempt may end the job."""

    def __init__(self, life: Lifecycle, keep_dir: KeepDir) -> None:
        super().__init__(life)
        self._keep_dir = keep_dir
        self._leavers = Leavers(life, keep_dir)
        self._signal = 0  # That a member has had, until the workers get it.
        self._quorum = Quorum(life.spec, life.roster)
        self._pair_checker = PairChecker(life, self._quorum, self._leavers)

    def start_or_end(self, now: float) -> None:
        life, quorum, self._signal = self._life, self._quorum, 0
        if life.state.stop_wanted and not life.state.plan.final:
            life.change_plan(plans.stop_by_operator())
        overdue = life.state.phase == phases.WAITING and now - life.phase_since >= life.spec.join_timeout_s
        if overdue and not plans.is_ending(life.state.plan) and quorum.count < life.spec.min_nodes:
            life.change_plan(plans.failure(Report.TOO_FEW_NODES, endings.too_few_nodes(quorum.count, life.spec)))
        if plans.is_ending(life.state.plan):
            life.end_job(now)
        elif life.state.phase == phases.BACKOFF or self._pair_checker.holds_up_start(now):
            return
        elif quorum.is_reached(now, first=life.attempt is None):
            self._start(now)
        else:
            self._say_waiting(self.waiting_text(), life.phase_since, now)

    def next_world_size(self) -> int | None:
        life = self._life
        if plans.is_ending(life.state.plan) or life.state.stop_wanted or self._quorum.count < life.spec.min_nodes:
            return None
        return len(self._quorum.choose()) * life.roster.workers

    def waiting_text(self) -> str:
        return self._pair_checker.waiting_text or job_log.waiting_for_nodes(self._quorum.count, self._life.spec)

    def defers_to_launcher(self, watch: Watch, now: float) -> bool:
        """A stop is no fault. The workers get the signal after one more snapshot, if that can outlive their nodes."""
        life = self._life
        if not (self._signal or life.state.stop_wanted):
            return False
        assert life.keeping is not None
        can_outlive = self._keep_dir.is_in_use or self._leavers.staying >= life.spec.min_nodes
        if can_outlive and watch.observed.is_steady and last_snapshot.is_awaited_before_stop(life.keeping, now):
            return False
        if life.state.stop_wanted:
            life.stop_workers(plans.stop_by_operator(), signal.SIGTERM, now)
        else:  # Whether the signal was meant for the whole job shows only when the workers have ended.
            life.stop_workers(plans.stop_by_signal(self._signal, final=False), self._signal, now)
        return True

    def act_on(self, verdict: Verdict, watch: Watch, now: float) -> None:
        self._life.act_on(verdict, now)

    def review_members(self, watch: Watch, now: float) -> None:
        life = self._life
        if self._signal or life.state.stop_wanted:
            return
        assert life.keeping is not None
        newcomers = self._quorum.newcomers(now) if now >= life.held_until else 0
        self._leavers.call_off_drains_without_spare()
        if not ((self._leavers.has_drained_member or newcomers) and watch.observed.is_steady):
            life.keeping.want_last(None)
        elif not last_snapshot.is_awaited_before_move(life.keeping, now):
            if not self._leavers.has_drained_member:
                life.out.say(job_log.restart_for_nodes(newcomers))
            life.restart_without_fault(now)

    def spares_wait_s(self) -> float:
        return self._life.spec.join_timeout_s

    def close_attempt(self, now: float) -> None:
        life = self._life
        self._leavers.call_off_drains_without_spare()
        members, leavers = life.roster.awaited, [node for node in life.roster.members if node.leaving]
        signalled = any(node.leaving and node.leaving.signal for node in leavers)
        if signalled and any(not node.leaving for node in members) and now < life.stopping_since + timeouts.TOGETHER_S:
            return
        if late := [node.name for node in members if not node.ready]:
            life.change_plan(plans.failure(Report.NO_CONFIRMATION, endings.no_confirmation(late)))
        elif self._may_all_be_training() and not life.state.plan.final:
            life.change_plan(plans.all_nodes_lost())
        for node in leavers:
            if node.leaving and node.leaving.unfit and not node.blamed:
                life.record(self._verdict_on([node]), Incident.NOTED, now)
        if leavers and not life.state.plan.final:
            self._part_with(leavers, now)
        # With a --keep-dir, the job ends once that has been seen to.
        life.end_attempt(now, job_ends=plans.is_ending(life.state.plan) and not self._keep_dir.is_in_use)

    def on_greeting(self, node: Node) -> None:
        """The order in force says all."""

    def on_spare(self, node: Node) -> None:
        life = self._life
        if self._leavers.take_back(node):
            return
        if life.state.phase not in phases.BETWEEN_ATTEMPTS and len(life.roster.members) == life.spec.max_nodes:
            self._tell_spares([node])

    def on_leaving(self, node: Node, now: float) -> None:
        life, leaving = self._life, node.leaving or pb.Leaving()
        between_attempts = life.state.phase in phases.BETWEEN_ATTEMPTS
        if node.start is None or between_attempts:
            if between_attempts and life.state.plan.final:
                return  # It waits only for its last step to be written.
            if self._ends_job_by_leaving(node):
                self._end(plans.ending_without(node.name, leaving), leaving.signal or signal.SIGTERM, now)
                return
            if leaving.reason and node not in self._leavers:
                life.out.say(job_log.node_left(node.name, leaving.reason))
            self._leavers.add(node, now)
        elif life.live_watch and leaving.signal:
            self._signal = leaving.signal
        elif life.live_watch:
            node.blamed = True
            life.act_on(self._verdict_on([node]), now)

    def restart(self, now: float) -> None:
        life = self._life
        assert life.watch is not None
        life.out.say(job_log.RESTART_FOR_OPERATOR)
        # An operator who restarts a job that shows as unreachable vouches that its members are down.
        if life.journal.is_out_of_reach:
            life.give_up_members(plans.restart(), now)
        else:  # They still get the node timeout to come back in.
            life.restart_without_fault(now, known_to_be_down=life.watch.observed.all_lost)

    def stop(self, now: float) -> None:
        life = self._life
        if life.live_watch and self._keep_dir.is_in_use:
            life.state.stop_wanted = True
        else:
            self._end(plans.stop_by_operator(), signal.SIGTERM, now)

    def drain(self, name: str, now: float) -> None:
        self._leavers.drain(name, now)

    def let_leavers_go(self, now: float) -> None:
        self._leavers.let_go(now)

    def _ends_job_by_leaving(self, node: Node) -> bool:
        """For a node without workers. A member's signal means the same between two attempts as during one."""
        if node.hosts_supervisor and not can_stay_on(node):
            return True
        if self._life.state.phase not in phases.BETWEEN_ATTEMPTS:
            return False
        is_signalled_member = node.start and node.leaving and node.leaving.signal and node not in self._leavers
        return not (self._leavers.job_holds_without([node]) if is_signalled_member else self._leavers.staying)

    def _end(self, plan: pb.Plan, signal_number: int, now: float) -> None:
        if self._life.live_watch:
            self._life.stop_workers(plan, signal_number, now)
        else:
            self._life.change_plan(plan)

    def _start(self, now: float) -> None:
        life, chosen = self._life, self._quorum.choose()
        before = life.roster.members
        assert chosen[0].ready is not None
        start = pb.Start(
            nodes=len(chosen),
            world_size=len(chosen) * life.roster.workers,
            store=chosen[0].ready.store,
            restarts=life.state.restarts,
            max_restarts=life.max_restarts,
        )
        life.start_attempt(chosen, start, now)
        old, new = {node.agent for node in before}, {node.agent for node in chosen}
        if before and old != new:
            came, went = [node for node in chosen if node.agent not in old], [n for n in before if n.agent not in new]
            swapped = went and all(node.available and self._quorum.is_suspect(node) for node in went)
            for_strikes = swapped and not any(map(life.roster.has_failed_pair_check, went))
            strikes = life.roster.strikes_against(went[0]) if for_strikes else 0
            names = [node.name for node in came], [node.name for node in went]
            life.out.say(job_log.new_members(life.state.attempt, len(chosen), *names, strikes))
        self._tell_spares([node for node in life.roster.spares if not before or node.agent in old])

    def _tell_spares(self, spares: list[Node]) -> None:
        """Nodes may differ in their arguments by right. But this may also be a second job with the first one's name."""
        commands = {node.command for node in self._life.roster.members}
        for node in spares:
            differs = node.command and "" not in commands and node.command not in commands
            self._life.out.say(job_log.SPARE_WITH_OTHER_COMMAND if differs else job_log.SPARE, [node])

    def _may_all_be_training(self) -> bool:
        """Nothing was wrong with the attempt, and no member has answered the order to end it."""
        life = self._life
        return life.state.may_still_train and not any(n.fenced or n.ready or n.leaving for n in life.roster.members)

    def _part_with(self, leavers: list[Node], now: float) -> None:
        """Go on without these nodes if the job can."""
        life = self._life
        stopped = life.state.plan.state == Report.STOPPED
        all_signalled = all(node.leaving and node.leaving.signal for node in life.roster.members)
        meant_for_the_job = stopped and (all_signalled or not life.has_restart_left)
        if meant_for_the_job or not self._leavers.job_holds_without(leavers):
            life.change_plan(plans.ending_without(leavers[0].name, leavers[0].leaving or pb.Leaving()))
            return
        if stopped:
            life.change_plan(life.charge(self._verdict_on(leavers), now))
        for node in leavers:
            self._leavers.add(node, now)

    def _verdict_on(self, leavers: list[Node]) -> Verdict:
        workers, leaving = self._life.roster.workers, leavers[0].leaving or pb.Leaving()
        firsts = sorted((node.last_place or 0) * workers for node in leavers)
        ranks = [rank for first in firsts for rank in range(first, first + workers)]
        return Verdict(Incident.NODE, ranks, NodeLeft(leavers[0].name, leaving.signal, leaving.reason))
