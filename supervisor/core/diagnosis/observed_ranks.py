"""The latest that the nodes have said of each rank of one attempt, and the snapshot that follows from it."""

from __future__ import annotations

import math

from nccl_supervisor.proto.v1.keeping_pb2 import RankKeeping
from nccl_supervisor.proto.v1.observation_pb2 import Collective, Heartbeat, Look, RankObservation
from nccl_supervisor.proto.v1.supervisor_pb2 import Observations
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, RasView, Snapshot, asked_status
from nccl_supervisor.supervisor.core.layout import Layout

# After sys.exit(1) the atexit hooks get a moment, since they may be flushing logs.
_EXIT_HOOKS_S = 2.0
_LARGE_RANKS = 4096


class ObservedRanks:
    """Each rank's latest observation and look, and sets of ranks that are kept up to date as messages come."""

    def __init__(self, node_names: list[str], layout: Layout) -> None:
        self.node_names = node_names
        self.layout = layout
        self.seen = {rank: RankObservation(rank=rank) for rank in range(len(layout.places))}
        self.looks: dict[int, Look] = {}  # The latest of each rank, however old.
        self.running = set(self.seen)
        self.waiting: set[int] = set()  # By their heartbeats.
        self.ending: set[int] = set()  # In interpreter shutdown for a second or more.
        self.failed: set[int] = set()
        self.signalled: set[int] = set()  # Told to stop by another launcher.
        self.slowed_by_standbys: set[int] = set()  # By place.
        self.lost_at: dict[int, float] = {}  # By place.
        self.changed = False  # In a way that the report shows. The reader resets it.
        self.keeping: dict[int, RankKeeping] = {}  # Of the ranks that have any.
        self.keeping_changed = False  # The reader resets it.
        self.saved_at: float | None = None  # When any rank last began to write a checkpoint.
        self.held_until = -math.inf
        self.awaited_worked_at = -math.inf  # When a rank that others waited for was last seen at work.
        self.in_debugger: set[int] = set()  # By their heartbeats.
        self._shown: dict[int, object] = {}  # What the report last showed of each rank.
        self._serials: dict[int, int] = {}
        self._look_serials: dict[int, int] = {}
        self._ended_at: dict[int, float] = {}
        self._untimed_at: dict[int, float] = {}  # When each was last paused, in a debugger or suspended.

    @property
    def raised(self) -> set[int]:
        """The ranks whose scripts have failed, whether or not their processes have ended."""
        return {rank for rank, look in self.looks.items() if look.HasField("error") or look.ending.status}

    @property
    def all_lost(self) -> bool:
        return len(self.lost_at) == self.layout.nodes

    @property
    def had_pause(self) -> bool:
        return bool(self._untimed_at)

    @property
    def is_steady(self) -> bool:
        """Every rank is there, and none has come to the end of its training."""
        if self.failed or self.lost_at or len(self.running) < len(self.seen):
            return False
        return all(seen.heartbeat.phase not in (Heartbeat.DESTROYED, Heartbeat.ENDED) for seen in self.seen.values())

    @property
    def is_large_and_moving(self) -> bool:
        """Then a look would pause thousands of GPUs, only to show where a few ranks were passing."""
        if len(self.seen) <= _LARGE_RANKS or self.waiting or self.lost_at or len(self.running) < len(self.seen):
            return False
        return all(
            (beat := seen.heartbeat).collectives and beat.still_s < 1 and not seen.silent for seen in self.seen.values()
        )

    def node_of(self, rank: int) -> str:
        return self.node_names[self.layout.places[rank]]

    def has_trained(self, rank: int) -> bool:
        """A group that came and went between two polls is in no heartbeat, but it is in the rank's last words."""
        if self.seen[rank].heartbeat.collectives:
            return True
        return rank in self.looks and any(each.state == Collective.FINISHED for each in self.looks[rank].collectives)

    def is_lost(self, rank: int) -> bool:
        return self.layout.places[rank] in self.lost_at and rank in self.running

    def lose(self, place: int, now: float) -> None:
        self.lost_at.setdefault(place, now)
        self.waiting.difference_update(self.layout.ranks_of(place))
        self.in_debugger.difference_update(self.layout.ranks_of(place))
        self.changed = True

    def regain(self, place: int, name: str) -> None:
        self.lost_at.pop(place, None)
        self.node_names[place], self.changed = name, True

    def observe(self, place: int, observations: Observations, now: float) -> None:
        own, serial = self.layout.ranks_of(place), observations.serial
        _set_member(self.slowed_by_standbys, place, observations.slowed_by_standbys)
        for seen in observations.ranks:
            if (rank := seen.rank) in own:
                has_look = seen.HasField("look")
                if has_look and serial > self._look_serials.get(rank, -1):
                    self._look_serials[rank], self.looks[rank] = serial, seen.look
                if serial > self._serials.get(rank, -1):
                    self._serials[rank] = serial
                    self._take(rank, seen, seen.look if has_look else None, now)

    def reset_timeouts(self, now: float) -> None:
        """No wait counts from before now."""
        self.held_until = max(self.held_until, now)

    def reset_timeouts_if_suspended(self, now: float) -> None:
        if all(self.seen[rank].stopped for rank in self.running):
            self._untimed_at.update(dict.fromkeys(self.running, now))

    def snapshot(self, look_id: int | None, now: float, ras: RasView | None = None) -> Snapshot:
        views, since_hold_s = {}, max(now - self.held_until, 0.0)
        for rank, seen in self.seen.items():
            look, lost = self.looks.get(rank), self.is_lost(rank)
            if look is not None and not (look.id == look_id and rank in self.running and not lost):
                look = look if look.HasField("ending") or look.HasField("error") else None  # Last words stay true.
            untimed_at = self._untimed_at.get(rank, -math.inf)
            if untimed_at > -math.inf and not lost and _is_paused(seen, look):
                untimed_at = now
            views[rank] = RankView(
                rank,
                self.node_of(rank),
                seen,
                look,
                ended_at=self._ended_at.get(rank),
                timed_s=min(now - untimed_at, since_hold_s),
                lost_s=now - self.lost_at[self.layout.places[rank]] if lost else None,
            )
        return Snapshot(views, failed=bool(self.failed), ras=ras, since_awaited_work_s=now - self.awaited_worked_at)

    def _take(self, rank: int, seen: RankObservation, look: Look | None, now: float) -> None:
        before, self.seen[rank] = self.seen[rank], seen
        heartbeat = seen.heartbeat
        shown = _shown(seen, heartbeat)
        if shown != self._shown.get(rank):
            self._shown[rank], self.changed = shown, True
        if seen.HasField("keeping"):
            self.keeping[rank] = seen.keeping
        else:
            self.keeping.pop(rank, None)
        self.keeping_changed |= bool(self.keeping)
        if seen.HasField("saves") and seen.saves.HasField("since_last_s"):
            self.saved_at = max(now - seen.saves.since_last_s, -math.inf if self.saved_at is None else self.saved_at)
        if _is_paused(seen, look):
            self._untimed_at[rank] = now
        _set_member(self.waiting, rank, heartbeat.seems_waiting and not seen.silent)
        _set_member(self.in_debugger, rank, heartbeat.in_debugger and not seen.silent and not seen.HasField("exit"))
        if seen.signalled:
            self.signalled.add(rank)
        if heartbeat.watchdog_error:
            self.failed.add(rank)
        if rank in self._ended_at and seen.pid != before.pid:  # A wrapper has started its next Python.
            del self._ended_at[rank]
            self.looks[rank] = seen.look
            self.ending.discard(rank)
        # A post-mortem debugger keeps its rank until the user quits.
        if look is not None and look.HasField("error") and look.doing != Look.DEBUGGING:
            self.failed.add(rank)
        if seen.HasField("ended_s") or seen.HasField("exit"):
            self._take_ending(rank, seen, now)

    def _take_ending(self, rank: int, seen: RankObservation, now: float) -> None:
        self._ended_at.setdefault(rank, now - seen.ended_s)
        if seen.HasField("exit"):
            self.running.discard(rank)
            self.waiting.discard(rank)
        shutting_down = seen.heartbeat.phase == Heartbeat.ENDED and not seen.python_gone and rank in self.running
        _set_member(self.ending, rank, shutting_down and seen.ended_s >= 1)
        slow_to_fail = (
            shutting_down and seen.ended_s >= _EXIT_HOOKS_S and asked_status(seen, self.looks.get(rank, seen.look))
        )
        if slow_to_fail or seen.exit.status:
            self.failed.add(rank)


def _is_paused(seen: RankObservation, look: Look | None) -> bool:
    return seen.paused or seen.traced or (look is not None and look.doing == Look.DEBUGGING)


def _shown(seen: RankObservation, heartbeat: Heartbeat) -> object:
    process = seen.pid, seen.HasField("heartbeat"), seen.HasField("exit"), len(seen.blind_spots)
    return process, heartbeat.phase, heartbeat.error_handling, heartbeat.collectives > 0


def _set_member(ranks: set[int], rank: int, member: bool) -> None:
    if member:
        ranks.add(rank)
    else:
        ranks.discard(rank)
