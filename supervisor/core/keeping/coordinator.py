"""The orders that make the ranks of one attempt restore the same snapshot, and then take the same ones.

1. All ranks restore one snapshot, or none does. RESTORE names one only after every rank has checked it, and a rank that
   has checked one waits for that order. The choice follows from what the ranks report, so the next supervisor makes
   the same one.
2. Once every rank holds a snapshot, such a snapshot always exists. Each TAKE spares the newest one, and a rank writes
   only to its other buffer. Only the TAKE in force can yield the next: an earlier one's buffer is being written again.
"""

from __future__ import annotations

from collections.abc import Collection

from nccl_supervisor.proto.v1.keeping_pb2 import KeepOrder, RankKeeping, Snapshot
from nccl_supervisor.supervisor.core.diagnosis.observed_ranks import ObservedRanks
from nccl_supervisor.supervisor.core.keeping.pace import Pace


class Coordinator:
    """The order in force, the newest snapshot that all ranks hold, and the pace of the next ones."""

    def __init__(self, observed: ObservedRanks, last_id: int, now: float) -> None:
        self.ranks = observed.keeping
        self.world_size = len(observed.seen)
        self.order: KeepOrder | None = None
        self.kept: Snapshot | None = None
        self.pace = Pace()
        self.agreed = False  # Every rank has left keep().
        self.banned = False  # There was a snapshot to restore, but for a ban.
        self.without_state: list[int] = []  # The ranks that held nothing when there was none.
        self.awaited_since = now  # When a rank last had yet to commit, though no other rank had.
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
    def counts_differ(self) -> bool:
        """Then one step number would stand for different moments."""
        return len({rank.first_step for rank in self.ranks.values() if rank.HasField("first_step")}) > 1

    def review(self, banned_up_to: int, now: float) -> KeepOrder | None:
        """The next order, if one is due."""
        if not all(seen.pid or seen.HasField("exit") for seen in self._observed.seen.values()):
            return None  # What that rank's node holds is not known yet.
        ranks = [self.ranks.get(rank, RankKeeping()) for rank in range(self.world_size)]
        if not any(rank.HasField("first_step") for rank in ranks):
            self.awaited_since = now
        self.agreed |= all(rank.stage > RankKeeping.AGREEING for rank in ranks)
        wanted = self._plan(ranks) if self.agreed else self._agree(ranks, banned_up_to)
        if wanted is None or (wanted.kind != KeepOrder.TAKE and self._is_in_force(wanted)):
            return None
        wanted.id = self._last_id = self.last_id + 1
        self.order = wanted
        return wanted

    def _is_in_force(self, wanted: KeepOrder) -> bool:
        return self.order is not None and (self.order.kind, self.order.snapshot) == (wanted.kind, wanted.snapshot)

    def _agree(self, ranks: list[RankKeeping], banned_up_to: int) -> KeepOrder | None:
        if self.order and self.order.kind == KeepOrder.RESTORE:
            return None
        newest = _newest_common(ranks)
        self.banned = newest is not None and newest.id <= banned_up_to
        has_gone_on = any(rank.stage > RankKeeping.AGREEING and not rank.restored for rank in ranks)
        if newest is None or self.banned or has_gone_on:
            self.kept = None
            self.without_state = [number for number, rank in enumerate(ranks) if not rank.held]
            return KeepOrder(kind=KeepOrder.RESTORE)
        self.kept = newest
        all_can = all(rank.checked == newest.id for rank in ranks)
        return KeepOrder(kind=KeepOrder.RESTORE if all_can else KeepOrder.CHECK, snapshot=newest.id)

    def _plan(self, ranks: list[RankKeeping]) -> KeepOrder | None:
        if any(rank.stage == RankKeeping.OFF for rank in ranks) or self.counts_differ:
            self.kept = None
            return KeepOrder(kind=KeepOrder.STOP)
        order = self.order if self.order and self.order.kind == KeepOrder.TAKE else None
        self.kept = _newest_common(ranks, among=(order.snapshot, order.id) if order else None)
        if not all(rank.stage == RankKeeping.READY for rank in ranks):
            return None
        if not (order or self.kept) and any(rank.answered != rank.order for rank in ranks):
            return None  # The last supervisor's TAKE may yet yield the first snapshot, and ours would not spare it.
        last_step = None
        if order:
            missed = [rank for rank in ranks if rank.answered == order.id and not _holds(rank, order.id)]
            sealed = self.kept is not None and self.kept.id == order.id
            if sealed or missed or all(rank.answered == order.id for rank in ranks):
                late = any(rank.late for rank in missed)
                self.pace.note_answer(late=late)
                last_step = None if late else self.kept.step if self.kept and sealed else order.step
            elif not self.pace.is_too_far_off(ranks, order.step):
                return None
        step = self.pace.next_step(ranks, last_step)
        return KeepOrder(kind=KeepOrder.TAKE, snapshot=self.kept.id if self.kept else 0, step=step)


def _holds(rank: RankKeeping, snapshot_id: int) -> bool:
    return any(snapshot.id == snapshot_id for snapshot in rank.held)


def _newest_common(ranks: list[RankKeeping], among: Collection[int] | None = None) -> Snapshot | None:
    candidates = (each for each in ranks[0].held if among is None or each.id in among)
    common = (each for each in candidates if all(each in rank.held for rank in ranks))
    return max(common, key=lambda snapshot: snapshot.id, default=None)
