"""Every rank of an attempt at one moment, as the rules see them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from nccl_supervisor.proto.v1.observation_pb2 import (
    Call,
    Collective,
    Error,
    Frame,
    Group,
    Heartbeat,
    Look,
    RankObservation,
    RankRange,
    RasAnswer,
)

DEFAULT_GROUP = "0"

GroupKey = tuple[str, str]  # backend, name


@dataclass  # Never changed, but not frozen: that would double the time of a large snapshot.
class RankView:
    """One rank: its latest observation and look, and what follows from them."""

    rank: int
    node: str
    seen: RankObservation
    look: Look | None = None  # From the latest round of looks, or last words. Never an older one.
    ended_at: float | None = None  # When the script or the process ended, on the supervisor's clock.
    timed_s: float = math.inf  # Time since it was last held, paused, in a debugger or suspended. 0 if it still is.
    lost_s: float | None = None  # Time since its node's stream ended. `seen` is as old as that.

    @property
    def lost(self) -> bool:
        return self.lost_s is not None

    @property
    def exited(self) -> bool:
        return self.seen.HasField("exit")

    @property
    def watched(self) -> bool:
        return self.seen.HasField("heartbeat")

    @property
    def is_blind_on_gpu(self) -> bool:
        return any(spot.on_gpu for spot in self.seen.blind_spots)

    @property
    def script_ended(self) -> bool:
        return self.seen.heartbeat.phase == Heartbeat.ENDED

    @property
    def status(self) -> int:
        """The exit status, or that which the script has asked for if its process lingers. Otherwise 0."""
        return self.seen.exit.status if self.exited or self.look is None else asked_status(self.seen, self.look)

    @property
    def placed(self) -> bool:
        """Its groups and collectives are known as they are now."""
        return self.look is not None and not self.look.stale

    @property
    def call(self) -> Call | None:
        return self.look.call if self.look and self.look.HasField("call") else None

    @property
    def error(self) -> Error | None:
        """The exception that ended the script, or that it was handling when it chose to exit with a failure."""
        if self.look and self.look.HasField("error"):
            return self.look.error
        return self.handling if self.status else None

    @property
    def handling(self) -> Error | None:
        return self.look.handling if self.look and self.look.HasField("handling") else None

    @property
    def is_victim(self) -> bool:
        """It failed in a collective, as a rank does when a peer dies or does not come."""
        return bool(self.seen.heartbeat.watchdog_error) or (
            self.error is not None and (self.error.origin != Error.OWN or self.error.failed_again)
        )

    @property
    def timed_out(self) -> bool:
        raised = self.error is not None and self.error.origin == Error.TIMEOUT
        return raised or self.seen.heartbeat.watchdog_error == "TIMEOUT"

    @property
    def has_vanished(self) -> bool:
        """A wrapper's Python has gone without last words. Only the wrapper knows its status."""
        return self.seen.python_gone and not self.script_ended

    @property
    def has_gpu_work(self) -> bool:
        syncing = self.look is not None and self.look.doing == Look.GPU_SYNC
        return syncing or any(entry.state == Collective.QUEUED for entry in self.unfinished)

    @property
    def idle_s(self) -> float | None:
        """How long it has shown no sign of work. 0 if it is working or lost, and None if that is not measured yet."""
        if self.lost or self.has_gpu_work or (self.look and self.look.doing in (Look.SAVING, Look.NETWORK_CALL)):
            return 0.0
        if not self.seen.HasField("activity"):
            return None
        activity = self.seen.activity
        return 0.0 if activity.cpu or activity.disk or activity.network else activity.idle_s

    @property
    def awaits_kept_state(self) -> bool:
        """It is in keep(), where it may wait for a long copy from another node or from disk."""
        return self.call is not None and self.call.name == "keep()"

    @property
    def limit_s(self) -> float | None:
        """The timeout that the script has given to the wait that it stands in. 0 if its length is unknown."""
        return self.look.limit_s if self.look and self.look.HasField("limit_s") else None

    def counted_s(self, age_s: float) -> float:
        """The part of an age that counts toward a timeout. While none runs it is -inf, which leaves infinite time."""
        return min(age_s, self.timed_s) if self.timed_s else -math.inf

    @property
    def last_collective(self) -> Collective | None:
        return self.look.collectives[-1] if self.look and self.look.collectives else None

    @property
    def site(self) -> Frame | None:
        """The line that best shows where the rank is, or was when it ended."""
        candidates = [self.seen.dumped_site]
        if self.error:
            candidates.insert(0, self.error.site)
        if self.look:
            candidates += [
                self.look.ending.site,
                self.look.site if not self.script_ended or not self.exited else Frame(),
            ]
        return next((frame for frame in candidates if frame.file), None)

    @functools.cached_property
    def groups(self) -> dict[GroupKey, Group]:
        return {(group.backend, group.name): group for group in self.look.groups} if self.look else {}

    @functools.cached_property
    def unfinished(self) -> list[Collective]:
        """The first unfinished collective of each live group, and likewise of its sends and receives."""
        firsts: dict[tuple[GroupKey, bool], Collective] = {}
        for collective in self.look.collectives if self.look else ():
            key, group = (group_key(collective), is_p2p(collective)), self.groups.get(group_key(collective))
            if collective.state == Collective.FINISHED or group is None or group.destroyed:
                continue
            if key not in firsts or collective.state == Collective.UNKNOWN:  # Of these, only the last can be.
                firsts[key] = collective
        return list(firsts.values())

    def creation(self, name: str) -> int:
        """How many groups of this name it has made."""
        return max((group.creation for (_, each), group in self.groups.items() if each == name), default=0)

    def has_live_group(self, name: str) -> bool:
        return any(each == name and not group.destroyed for (_, each), group in self.groups.items())

    def entry(self, key: GroupKey, seq: int) -> Collective | None:
        return self._entries.get((key, seq))

    @functools.cached_property
    def _entries(self) -> dict[tuple[GroupKey, int], Collective]:
        recorded = self.look.collectives if self.look else ()
        return {(group_key(entry), entry.seq): entry for entry in recorded if not is_p2p(entry)}


@dataclass(frozen=True)
class RasView:
    """What NCCL's RAS service has said."""

    answer: RasAnswer | None  # To the latest question.
    steady: list[tuple[RasAnswer.Lag, float]]  # The lags that an earlier answer had too, and for how long.


@dataclass(frozen=True)
class Snapshot:
    """The view of every rank, by its number."""

    ranks: Mapping[int, RankView]
    failed: bool = False  # A rank has died or raised, so the attempt is over whatever the cause.
    ras: RasView | None = None
    since_awaited_work_s: float = math.inf  # Since an earlier snapshot showed an awaited rank at work.

    @functools.cached_property
    def alive(self) -> list[RankView]:
        return [view for view in self.ranks.values() if not view.exited]

    @functools.cached_property
    def with_look(self) -> list[RankView]:
        """In a large job these are few."""
        return [view for view in self.ranks.values() if view.look is not None]

    def longest_wait(self, waiters: Iterable[int]) -> tuple[float, float]:
        """The longest that any of these ranks has stood still, and the longest time that counts toward a timeout."""
        ages = [(view, view.look.parked_s) for rank in waiters if (view := self.ranks[rank]).look]
        return max(age_s for _, age_s in ages), max(view.counted_s(age_s) for view, age_s in ages)


def asked_status(seen: RankObservation, look: Look) -> int:
    """A wrapper may have a use for its Python's failure, so there only its own status counts."""
    return look.ending.status if seen.heartbeat.phase == Heartbeat.ENDED and not seen.wrapped else 0


def line_key(site: Frame | None) -> tuple[str, int] | None:
    return (site.file, site.line) if site else None


def group_key(collective: Collective) -> GroupKey:
    return collective.backend, collective.group


def is_p2p(collective: Collective) -> bool:
    return bool(collective.sends_to or collective.receives_from)


def members(ranges: Iterable[RankRange], world_size: int) -> frozenset[int]:
    return _expand(tuple((each.start, min(each.stop, world_size), max(each.step, 1)) for each in ranges))


@functools.lru_cache(maxsize=4096)
def _expand(ranges: tuple[tuple[int, int, int], ...]) -> frozenset[int]:
    # Cached, so that the thousands of members of one group share one set.
    return frozenset(rank for bounds in ranges for rank in range(*bounds))
