"""The orders that make the ranks of one attempt take the same snapshots, once they have agreed on what to restore.

Once every rank holds a snapshot, such a snapshot always exists. Each TAKE spares the newest one, and a rank writes only
to its other buffer. Only the TAKE in force can yield the next: an earlier one's buffer is being written again. No TAKE
goes out while a private part is on its way to a neighbour, so the snapshot that is spared has all its copies.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from nccl_supervisor.proto.v1.keeping_pb2 import KeepOrder, NotFinite, RankKeeping, Snapshot
from nccl_supervisor.supervisor.core.diagnosis.observed_ranks import ObservedRanks
from nccl_supervisor.supervisor.core.keeping import stock
from nccl_supervisor.supervisor.core.keeping.agreement import Agreement, Sources
from nccl_supervisor.supervisor.core.keeping.pace import Pace
from nccl_supervisor.supervisor.core.keeping.replicas import ReplicaComparison


class Coordinator:
    """The order in force, the newest snapshot that all ranks hold, and the pace of the next ones."""

    def __init__(self, observed: ObservedRanks, last_id: int, now: float) -> None:
        self.ranks = observed.keeping
        self.world_size = len(observed.seen)
        self.order: KeepOrder | None = None
        self.kept: Snapshot | None = None
        self.pace = Pace()
        self.agreement = Agreement(observed.layout, observed.node_names)
        self.replicas = ReplicaComparison()
        self._stops_at_drift = True  # That spares the last good snapshot, and the first bad one for its details.
        self.agreed = False  # Every rank has left keep().
        self.awaited_since = now  # When a rank last had yet to commit, though no other rank had.
        self.last_wanted_at: float | None = None  # Since when the attempt waits for its last snapshot.
        self._observed = observed
        self._last_id = last_id

    @property
    def is_in_use(self) -> bool:
        return bool(self.ranks)

    @property
    def last_id(self) -> int:
        """An earlier supervisor's clock may have been ahead of ours."""
        ids = (max([rank.order, *(snapshot.id for snapshot in rank.held)]) for rank in self.ranks.values())
        return max([self._last_id, *ids])

    @property
    def step(self) -> int:
        return max((rank.step for rank in self.ranks.values()), default=0)

    @property
    def first_step(self) -> int:
        return max((rank.first_step for rank in self.ranks.values()), default=0)

    @property
    def counts_differ(self) -> bool:
        """Then one step number would stand for different moments."""
        return len({rank.first_step for rank in self.ranks.values() if rank.HasField("first_step")}) > 1

    @property
    def has_last(self) -> bool:
        """Every rank has sealed the last snapshot, and stays in that commit."""
        return self.order is not None and self.order.is_last and self.kept is not None and self.kept.id == self.order.id

    def whole_job(self, agents: Sequence[str]) -> stock.Kept | None:
        """The newest snapshot that all ranks hold, with its parts. `agents` are those of the members, by place."""
        held = ((rank, agents[self._observed.layout.places[rank]], own.held) for rank, own in self.ranks.items())
        return next(
            (each for each in stock.gather(stock.of_ranks(held)) if self.kept and each.id == self.kept.id), None
        )

    def last_finite_step(self, findings: Iterable[NotFinite]) -> int | None:
        found_at = min(each.step for each in findings)
        return self.kept.step if self.kept and self.kept.step < found_at else None

    def compare_last_snapshot(self) -> None:
        """Every rank may have sealed one since the last review."""
        ranks = self._every_rank()
        if self.order and self.order.kind == KeepOrder.TAKE and (last := _newest_common(ranks, [self.order.id])):
            self.replicas.add(last.id, last.step, ranks)

    def go_on_after_drift(self) -> None:
        self._stops_at_drift, self._observed.keeping_changed = False, True

    def new_id(self, above: int = 0) -> int:
        self._last_id = max(self.last_id, above) + 1
        return self._last_id

    def want_last(self, since: float | None) -> None:
        """None if the attempt is to go on after all."""
        if (since is None) != (self.last_wanted_at is None):
            self.last_wanted_at, self._observed.keeping_changed = since, True

    def order_for(self, place: int, sources: Sources) -> KeepOrder:
        assert self.order is not None
        order, candidate = KeepOrder(), self.agreement.candidate
        order.CopyFrom(self.order)
        if order.kind == KeepOrder.CHECK and candidate and place in candidate.fetches:
            order.MergeFrom(candidate.fetches[place])
        elif order.kind == KeepOrder.TAKE and (nodes := len(sources.agents)) > 1:
            # Nodes that are close by rank tend to share a rack, and to fail together.
            neighbour = sources.nodes.get(sources.agents[(place + nodes // 2) % nodes])
            if neighbour and neighbour.HasField("peer"):
                order.neighbour.CopyFrom(neighbour.peer)
        return order

    def review(self, sources: Sources, now: float) -> bool:
        """Returns whether there is a new order."""
        if not all(seen.pid or seen.HasField("exit") for seen in self._observed.seen.values()):
            return False  # What that rank's node holds is not known yet.
        ranks = self._every_rank()
        if not any(rank.HasField("first_step") for rank in ranks):
            self.awaited_since = now
        self.agreed = self.agreed or all(rank.stage > RankKeeping.AGREEING for rank in ranks)
        wanted = self.agreement.review(ranks, sources)
        if self.agreed:  # An earlier supervisor may have decided. To repeat that would drop the snapshots taken since.
            wanted = self._plan(ranks)
        elif wanted:
            self.kept = _newest_common(ranks, among=[wanted.snapshot])
        if wanted is None or (wanted.kind == KeepOrder.STOP and self.order and self.order.kind == KeepOrder.STOP):
            return False
        wanted.id, self.order = self.new_id(above=wanted.snapshot), wanted
        return True

    def _every_rank(self) -> list[RankKeeping]:
        absent = RankKeeping()
        return [self.ranks.get(rank, absent) for rank in range(self.world_size)]

    def _plan(self, ranks: list[RankKeeping]) -> KeepOrder | None:
        if any(rank.stage == RankKeeping.OFF for rank in ranks) or self.counts_differ:
            self.kept = None
            return KeepOrder(kind=KeepOrder.STOP)
        order = self.order if self.order and self.order.kind == KeepOrder.TAKE else None
        if newest := _newest_common(ranks, among=(order.snapshot, order.id) if order else None):
            self.replicas.add(newest.id, newest.step, ranks)
        if self.replicas.drift and self._stops_at_drift:
            return None
        self.kept = newest
        if not all(rank.stage == RankKeeping.READY and not rank.copying for rank in ranks):
            return None
        if not (order or self.kept) and any(rank.answered != rank.order for rank in ranks):
            return None  # The last supervisor's TAKE may yet yield the first snapshot, and ours would not spare it.
        last_step, is_last = None, self.last_wanted_at is not None
        if is_last and self.has_last:
            return None
        if order:
            missed = [rank for rank in ranks if rank.answered == order.id and not _holds(rank, order.id)]
            sealed = self.kept is not None and self.kept.id == order.id
            if sealed or missed or all(rank.answered == order.id for rank in ranks):
                late = any(rank.late for rank in missed)
                self.pace.note_answer(late=late)
                last_step = None if late else self.kept.step if self.kept and sealed else order.step
            elif order.is_last == is_last and not self.pace.is_too_far_off(ranks, order.step):
                return None
        step = self.pace.next_step(ranks, None if is_last else last_step)
        # After a resize, the ranks that have kept their numbers hold the only step there is.
        spared = self.kept.id if self.kept else ranks[0].checked if ranks[0].resized else 0
        return KeepOrder(kind=KeepOrder.TAKE, snapshot=spared, step=step, is_last=is_last)


def _holds(rank: RankKeeping, snapshot_id: int) -> bool:
    return any(snapshot.id == snapshot_id for snapshot in rank.held)


def _newest_common(ranks: list[RankKeeping], among: Collection[int] | None = None) -> Snapshot | None:
    def is_common(snapshot: Snapshot) -> bool:
        wanted = snapshot.id, snapshot.step
        return all(wanted in [(own.id, own.step) for own in rank.held] for rank in ranks)

    candidates = (each for each in ranks[0].held if among is None or each.id in among)
    return next(filter(is_common, sorted(candidates, key=lambda snapshot: -snapshot.id)), None)
