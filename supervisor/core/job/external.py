"""The policy for a job whose workers another launcher starts, and restarts.

Each agent offers the workers that have attached to it. An attempt begins once the offers hold every rank from 0 to
WORLD_SIZE - 1. Its end decides nothing, since the launcher may start another. The job ends when its launchers have.
"""

from __future__ import annotations

import math
import signal
from collections import defaultdict
from collections.abc import Iterable

from nccl_supervisor.proto import timeouts
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.observation_pb2 import Call
from nccl_supervisor.proto.v1.report_pb2 import Incident, Report
from nccl_supervisor.supervisor.core.diagnosis.snapshot import DEFAULT_GROUP, Snapshot
from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict
from nccl_supervisor.supervisor.core.diagnosis.watch import Watch
from nccl_supervisor.supervisor.core.events import RefusedError
from nccl_supervisor.supervisor.core.job import plans
from nccl_supervisor.supervisor.core.job.policy import Policy
from nccl_supervisor.supervisor.core.job.roster import Node
from nccl_supervisor.supervisor.core.layout import MAX_RANKS
from nccl_supervisor.supervisor.core.wording import job_log

_MENTION_AFTER_S = 10.0


class ExternalPolicy(Policy):
    """We follow the launcher. It holds when workers were first offered or signalled, and when a launcher last ended."""

    _signalled_at = _offered_at = _left_at = math.inf
    _has_declined_restart = False

    def start_or_end(self, now: float) -> None:
        life = self._life
        nodes = life.roster.connected
        leavers = [node for node in nodes if node.leaving]
        if leavers and len(leavers) == len(nodes):
            life.change_plan(self._ending([node.leaving for node in leavers if node.leaving]))
            life.end_job(now)
        elif self._must_fail and _offers(nodes) and not any(node.sidecar for node in nodes):
            self._dismiss(leavers, now)
            self._decline_restart()
        elif chosen := _complete_world(nodes):
            if self._must_fail:
                life.out.say(job_log.SIDECAR_CANNOT_DECLINE_RESTART)
            self._start(chosen, now)
        else:
            self._dismiss(leavers, now)
            self._offered_at = min(self._offered_at, now) if _offers(nodes) else math.inf
            self._say_waiting(job_log.with_how_to_meet(self.waiting_text()), self._offered_at + _MENTION_AFTER_S, now)

    def next_world_size(self) -> int | None:
        life = self._life
        is_over = plans.is_ending(life.state.plan) or any(node.leaving for node in life.roster.connected)
        return None if is_over else life.state.start.world_size

    def waiting_text(self) -> str:
        offers = [offer for _, offer in _offers(self._life.roster.connected)]
        if not offers:
            return job_log.NO_WORKERS_YET
        return job_log.waiting_for_ranks(sum(offer.workers for offer in offers), offers[0].world_size)

    def defers_to_launcher(self, watch: Watch, now: float) -> bool:
        """A launcher that stops its workers, for a signal or for a new node, is no fault."""
        life, ranks = self._life, watch.observed
        if not ranks.signalled or not ranks.failed <= ranks.signalled:
            return False
        self._signalled_at = min(self._signalled_at, now)
        if ranks.signalled - ranks.running:
            life.out.say(job_log.launcher_stops(life.state.attempt, ranks.signalled))
            life.stop_workers(plans.stop_without_status(Report.LAUNCHER), 0, now)
            return True
        return now < self._signalled_at + life.spec.shutdown_timeout_s

    def act_on(self, verdict: Verdict, watch: Watch, now: float) -> None:
        if _has_moved_on(watch.snapshot(now)):
            self._life.clear_workers(plans.restart(), now, leave_running=True)
        else:
            self._life.act_on(verdict, now)

    def review_members(self, watch: Watch, now: float) -> None:
        ranks, roster = watch.observed, self._life.roster
        if ranks.all_lost and _complete_world(roster.spares):
            self._life.give_up_members(plans.restart(), now)  # The launcher has replaced every node already.
        elif now >= self._left_at and not ranks.failed:
            leavers = (node for node in roster.connected if node.leaving)
            self._dismiss([node for node in leavers if ranks.running.isdisjoint(_ranks_of(node, watch))], now)

    def spares_wait_s(self) -> float:
        return math.inf

    def close_attempt(self, now: float) -> None:
        self._life.end_attempt(now, job_ends=self._life.state.plan.cause == Report.ALL_NODES_LOST)

    def on_greeting(self, node: Node) -> None:
        is_wanted = self._life.state.stop_wanted or self._has_declined_restart
        if is_wanted and node.keeps_state:  # An earlier release would signal its launcher twice.
            self._life.out.send([node], pb.SupervisorMessage(stop=pb.Stop(signal=signal.SIGTERM, reminder=True)))

    def on_spare(self, node: Node) -> None:
        """Its workers wait for their peers, and not for us."""

    def on_leaving(self, node: Node, now: float) -> None:
        self._left_at = now

    def restart(self, now: float) -> None:
        life = self._life
        if not life.has_restart_left:
            raise RefusedError(f"the launcher of job {life.spec.name} has no restart left, so this would end the job")
        life.out.say(job_log.EXTERNAL_RESTART)
        life.journal.note_given_up_for_dead(life.state.restarts)
        life.restart_without_fault(now)

    def stop(self, now: float) -> None:
        life = self._life
        if any(node.sidecar for node in life.roster.nodes.values()):
            raise RefusedError(f"a sidecar cannot stop job {life.spec.name}. Stop its launcher, or delete its pods.")
        life.state.stop_wanted = True
        life.out.send(life.roster.connected, pb.SupervisorMessage(stop=pb.Stop(signal=signal.SIGTERM)))

    def drain(self, name: str, now: float) -> None:
        raise RefusedError(f"another launcher chooses the nodes of job {self._life.spec.name}, so none can be drained")

    def let_leavers_go(self, now: float) -> None:
        """A node's part ends with its launcher."""

    @property
    def _must_fail(self) -> bool:
        """A flag says that the last attempt's fault ends the job, whatever restarts the launcher has."""
        attempt = self._life.attempt
        fault = None if attempt is None else self._life.journal.fault_of(attempt)
        return fault is not None and fault.result in (Incident.TOLD_TO_FAIL, Incident.BAD_AGAIN)

    def _decline_restart(self) -> None:
        life = self._life
        if not self._has_declined_restart:
            self._has_declined_restart = True
            life.out.say(job_log.DECLINING_RESTART)
            life.out.send(life.roster.connected, pb.SupervisorMessage(stop=pb.Stop(signal=signal.SIGTERM)))

    def _start(self, chosen: list[Node], now: float) -> None:
        offers = [node.ready.offer for node in chosen if node.ready]
        start = pb.Start(
            nodes=len(chosen),
            node_sizes=[offer.workers for offer in offers],
            world_size=offers[0].world_size,
            store=pb.Address(port=offers[0].store_port),
            restarts=max(offer.restarts for offer in offers),
            max_restarts=max(offer.max_restarts for offer in offers),
        )
        self._life.spec.max_restarts = start.max_restarts
        self._signalled_at = self._offered_at = math.inf
        self._life.start_attempt(chosen, start, now)

    def _dismiss(self, leavers: list[Node], now: float) -> None:
        """Launchers mostly end together, and then each should have the job's last report."""
        life = self._life
        for node in leavers if now >= self._left_at + timeouts.TOGETHER_S else ():
            life.roster.note_finished(node)
            life.out.say(job_log.launcher_ended(node.name))
            life.out.dismiss(node, 0)

    def _ending(self, leavings: list[pb.Leaving]) -> pb.Plan:
        life, plan = self._life, self._life.state.plan
        success = plans.success(life.state.restarts, plan.reason if plan.state == Report.SUCCEEDED else "")
        if self._has_declined_restart:
            return plans.failure(Report.FAULT)
        if number := max(leaving.signal for leaving in leavings):
            return (
                plans.stop_by_operator(number) if life.state.stop_wanted else plans.stop_by_signal(number, final=True)
            )
        if status := next((leaving.exit_status for leaving in leavings if leaving.exit_status), 0):
            return plans.failure(Report.LAUNCHER, exit_status=status)
        if all(leaving.HasField("exit_status") for leaving in leavings):
            return success
        if life.watch is None:  # From here on it is a sidecar's job, and only the workers tell how it went.
            return plans.stop_without_status(Report.NO_WORKERS)
        if plan.state == Report.SUCCEEDED:
            unknown = any(seen.exit.status_unknown for seen in life.watch.observed.seen.values())
            return plans.stop_without_status(Report.STATUS_UNKNOWN) if unknown else success
        stopped = plan.state == Report.STOPPED
        return plans.stop_without_status(Report.LAUNCHER) if stopped else plans.failure(Report.FAULT)


def _ranks_of(node: Node, watch: Watch) -> Iterable[int]:
    return watch.observed.layout.ranks_of(node.start.node_rank) if node.start else ()


def _has_moved_on(snapshot: Snapshot) -> bool:
    """Some ranks have finished, and others have gone on to a new default group, as in a sweep. It has new peers."""
    done = [view for view in snapshot.ranks.values() if view.exited and view.seen.found_by_group and not view.status]
    if not done:
        return False
    last = max(view.creation(DEFAULT_GROUP) for view in done)
    return any(
        (view.call is not None and view.call.kind == Call.INIT) or view.creation(DEFAULT_GROUP) > max(last, 1)
        for view in snapshot.ranks.values()
    )


def _offers(nodes: Iterable[Node]) -> list[tuple[Node, pb.Offer]]:
    return [(node, node.ready.offer) for node in nodes if node.available and node.ready and node.ready.offer.workers]


def _complete_world(nodes: Iterable[Node]) -> list[Node]:
    """Nodes whose offers hold each rank of one world once, in the order of their ranks."""
    worlds: dict[tuple[int, int], dict[int, tuple[Node, int]]] = defaultdict(dict)
    for node, offer in _offers(nodes):
        worlds[offer.world_size, offer.store_port][offer.first_rank] = node, offer.workers
    for (size, _), parts in worlds.items():
        chosen, rank = [], 0
        while rank < size and rank in parts:
            chosen.append(parts[rank][0])
            rank += parts[rank][1]
        if rank == size <= MAX_RANKS:
            return chosen
    return []
