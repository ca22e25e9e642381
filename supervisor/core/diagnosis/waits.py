"""Who waits for whom.

A rank waits when its main thread stands still and it has an unfinished collective, or stands in a call into
torch.distributed. Ranks that wait in the same place share one `Wait`, so the work here grows with the ranks and
not with their pairs. A wait is *exact* if it needs every rank in `awaited`. If the peer is unknown, it is
inexact, and `awaited` holds the candidates.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from nccl_supervisor.proto.v1.observation_pb2 import Call, Collective, Group, Look, RasAnswer
from nccl_supervisor.supervisor.core.diagnosis import graphs
from nccl_supervisor.supervisor.core.diagnosis.snapshot import (
    DEFAULT_GROUP,
    RankView,
    Snapshot,
    group_key,
    is_p2p,
    members,
)

# A rank that has stood still for less may only be passing through.
SETTLED_S = 0.9
# A collective that the Flight Recorder does not hold.
_UNRECORDED = "monitored_barrier"


@dataclass(frozen=True)
class RasEvidence:
    """What NCCL's RAS service shows of a wait in a group that we cannot read."""

    lag: RasAnswer.Lag
    steady_s: float  # For how long it has.
    behind: bool  # The waiters are the ranks behind, so they are in some other collective.


@dataclass(eq=False)
class Wait:
    """The ranks that wait in one collective or call, and the ranks that they wait for."""

    members: frozenset[int]
    collective: Collective | None = None  # As the first waiter recorded it.
    group: Group | None = None
    call: Call | None = None
    exact: bool = True
    waiters: list[int] = field(default_factory=list)
    awaited: frozenset[int] = frozenset()
    unsure: bool = False  # Some member did not say where it is, so `awaited` may lack it.
    ras: RasEvidence | None = None  # Set if only NCCL's RAS service shows this wait.

    @property
    def key(self) -> Hashable:
        """The same for this wait in a later snapshot, and for every send or receive between the same ranks."""
        entry, call = self.collective, self.call
        if self.ras:
            return self.ras.lag.op, self.ras.lag.count, self.ras.behind, self.members
        if entry:
            return entry.op, entry.group, 0 if is_p2p(entry) else entry.seq, self.members
        assert call is not None
        return call.name, call.group, self.members

    @property
    def seq(self) -> int:
        return self.collective.seq if self.collective else 0

    @property
    def timeout_s(self) -> float:
        """PyTorch's own, or 0 if unknown."""
        return self.group.timeout_s if self.group else self.call.timeout_s if self.call else 0.0

    @property
    def is_setup(self) -> bool:
        if self.collective:
            return self.collective.state == Collective.CONNECTING
        return self.call is not None and self.call.kind in (Call.INIT, Call.NEW_GROUP)


class Waits:
    """Every wait of a snapshot: `all` lists them, and `of` has those of each waiting rank."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._everyone = frozenset(snapshot.ranks)
        shared: dict[Hashable, Wait] = {}
        for view in snapshot.with_look:
            for key, wait in self._waits_of(view):
                shared.setdefault(key, wait).waiters.append(view.rank)
        for wait in shared.values():
            if wait.exact:
                self._find_awaited(wait)
        self.all = [wait for wait in shared.values() if self._confirm_waiters(wait)]
        self.all += self._shown_by_ras()
        self.all += self._in_graphs()
        self._find_candidates()
        self.of: dict[int, list[Wait]] = {}
        for wait in self.all:
            for rank in wait.waiters:
                self.of.setdefault(rank, []).append(wait)
        # Kept apart for the mismatch rule: under blocking wait these may be stuck although nobody is missing.
        self.unconfirmed = [wait for wait in shared.values() if wait.collective and wait not in self.all]

    @functools.cached_property
    def stuck(self) -> frozenset[int]:
        """The ranks that can never move. One with several unfinished collectives may need only one of them."""
        stuck = set(self.of)
        while True:
            blocked = {wait for wait in self.all if _is_blocked(wait, stuck)}
            still = {rank for rank in stuck if all(wait in blocked for wait in self.of[rank])}
            if still == stuck:
                return frozenset(stuck)
            stuck = still

    @functools.cached_property
    def cycle(self) -> frozenset[int]:
        """The ranks that block each other, without those that are merely stuck behind them."""
        stuck = set(self.stuck)
        while True:
            sides = {wait for rank in stuck for wait in self.of[rank]}
            needed = stuck & set().union(*(wait.awaited for wait in sides))
            if needed == stuck:
                return frozenset(stuck)
            stuck = needed

    def _waits_of(self, view: RankView) -> Iterator[tuple[Hashable, Wait]]:
        look, call = view.look, view.call
        if look is None or not view.placed or ((view.exited or view.error) and not view.is_victim):
            return
        if look.parked_s < SETTLED_S and not self._snapshot.failed:
            return
        unfinished = view.unfinished
        if call and call.kind in (Call.INIT, Call.NEW_GROUP):
            among = self._members(call)
            yield (call.kind, "" if is_split(call) else call.group, among), Wait(among, call=call)
        elif call and call.name == _UNRECORDED and call.members:
            among = self._members(call)
            yield (call.name, call.group, among), Wait(among, call=call, group=self._group_of(view, call))
        elif call and call.kind in (Call.SEND, Call.RECV) and call.HasField("peer") and not _has_p2p(unfinished):
            yield view.rank, Wait(frozenset({view.rank, call.peer}), call=call, group=self._group_of(view, call))
        elif entries := self._entries(view):
            if call and call.kind == Call.HANDLE:  # The handle may be that of a send or receive instead.
                yield (call.kind, call.name, self._everyone), Wait(self._everyone, call=call, exact=False)
            for entry in entries:
                group = view.groups[group_key(entry)]
                among = members(group.members, len(self._everyone)) or self._everyone
                peers = {*entry.sends_to, *entry.receives_from}
                key = (view.rank, entry.group) if peers else (group_key(entry), among, entry.seq)
                if len(among) > 1:
                    among = frozenset({view.rank, *peers}) if peers else among
                    # Of a batch's several peers, some may have done their part already.
                    yield key, Wait(among, entry, group, exact=len(peers) <= 1)
        elif call and call.kind != Call.DESTROY and not any(c.state == Collective.QUEUED for c in unfinished):
            among = self._members(call)
            yield (call.kind, call.name, among), Wait(among, call=call, group=self._group_of(view, call), exact=False)

    def _entries(self, view: RankView) -> list[Collective]:
        """The collectives that the rank may be waiting for. It cannot be for one that its GPU has not reached."""
        assert view.look is not None
        entries = [entry for entry in view.unfinished if entry.state != Collective.QUEUED]
        if view.error and not entries:  # Gloo marks a failed collective as finished.
            entries = [entry for entry in view.look.collectives if group_key(entry) in view.groups][-1:]
        call = view.call
        if call and call.kind == Call.COLLECTIVE and all(entry.backend == "gloo" for entry in entries):
            return [entry for entry in entries if entry.group == call.group] or entries  # Gloo's calls block.
        return entries

    def _shown_by_ras(self) -> list[Wait]:
        """For groups that we cannot read. RAS counts launches alone, so these waits prove nothing at once."""
        ras, views, waits = self._snapshot.ras, self._snapshot.ranks, []
        known = {rank for wait in self.all if wait.exact for rank in wait.waiters}
        for lag, steady_s in ras.steady if ras else ():
            ahead, behind = (members(ranges, len(views)) for ranges in (lag.ahead, lag.behind))
            waiters = [rank for rank in sorted(ahead - known) if may_wait_unseen(views[rank])]
            # One that has exited may have done its part first. If not, the watchdog tells.
            awaited = frozenset(rank for rank in behind if not views[rank].exited)
            if not waiters or not awaited:
                continue
            sides = [(False, waiters, awaited)]
            # If most ranks are blocked behind a few, those few have issued a collective that the rest did not.
            if len(ahead) < len(awaited) and all(may_wait_unseen(views[rank]) for rank in awaited):
                sides.append((True, sorted(awaited - known), ahead))
            among, timeout_s = ahead | behind, max(group.timeout_s for group in views[waiters[0]].groups.values())
            for is_behind, blocked, needed in sides:
                call, evidence = Call(timeout_s=timeout_s), RasEvidence(lag, steady_s, is_behind)
                waits.append(Wait(among, call=call, waiters=blocked, awaited=needed, ras=evidence))
        return [wait for wait in waits if wait.waiters]

    def _in_graphs(self) -> list[Wait]:
        waiting = {rank for wait in self.all for rank in wait.waiters}
        call = Call(name="a CUDA graph's collective")
        return [
            Wait(each.members, group=each.group, call=call, waiters=each.waiters, awaited=each.awaited)
            for each in graphs.waits(self._snapshot, waiting, SETTLED_S)
        ]

    def _members(self, call: Call) -> frozenset[int]:
        return members(call.members, len(self._everyone)) or self._everyone

    @staticmethod
    def _group_of(view: RankView, call: Call) -> Group | None:
        return next((group for (_, name), group in view.groups.items() if name == call.group), None)

    def _find_awaited(self, wait: Wait) -> None:
        first = self._snapshot.ranks[wait.waiters[0]]
        awaited = set()
        for rank in (wait.members & self._everyone).difference(wait.waiters):
            view = self._snapshot.ranks[rank]
            if view.placed:
                if not _has_arrived(view, wait, first):
                    awaited.add(rank)
            elif view.exited or view.seen.silent or view.lost:
                awaited.add(rank)
            else:
                wait.unsure = True
        wait.awaited = frozenset(awaited)
        if wait.call and wait.call.kind == Call.NEW_GROUP and not awaited and not wait.unsure:
            outsiders = self._everyone - wait.members
            # When NCCL splits a group off the default one, every rank takes part.
            if outsiders and any(backend == "nccl" for backend, _ in first.groups):
                wait.exact, wait.members = False, self._everyone

    def _confirm_waiters(self, wait: Wait) -> bool:
        """With nobody missing, a rank waits only if all signs say so. Returns whether any waiter is left."""
        if wait.exact and not wait.awaited and wait.collective and not self._snapshot.failed:
            if wait.collective.state == Collective.UNKNOWN:
                return False
            looks = ((rank, self._snapshot.ranks[rank].look) for rank in wait.waiters)
            wait.waiters = [rank for rank, look in looks if look and look.blocked != Look.NO]
        return bool(wait.waiters)

    def _find_candidates(self) -> None:
        """The candidates are the members that wait for nobody; failing those, the others in a send or receive."""
        waiting = {rank for wait in self.all for rank in wait.waiters}
        inexact = [wait for wait in self.all if not wait.exact]
        for wait in inexact:
            free = (self._snapshot.ranks[rank] for rank in (wait.members & self._everyone) - waiting)
            known = [(view.rank, view.placed or view.seen.silent or view.lost) for view in free if not view.exited]
            wait.awaited = frozenset(rank for rank, _ in known)
            wait.unsure = not all(answered for _, answered in known)
        exchanging = [wait for wait in inexact if not wait.awaited and _is_exchange(wait)]
        partners = {rank for wait in exchanging for rank in wait.waiters}
        if len(partners) > 1:
            for wait in exchanging:
                wait.awaited = wait.members & partners
        self.all = [wait for wait in self.all if wait.exact or wait.awaited]


def is_split(call: Call | None) -> bool:
    """It makes several groups at once, each with a name of its own, and does not show whose group it splits."""
    return call is not None and call.kind == Call.NEW_GROUP and not call.members and not call.group.isdigit()


def may_wait_unseen(view: RankView) -> bool:
    """It stands where it would if it waited for a group on its GPU that we cannot read."""
    look = view.look
    parked = look is not None and look.parked_s >= SETTLED_S and look.blocked != Look.NO
    return parked and view.is_blind_on_gpu and bool(view.groups) and not view.exited


def _is_blocked(wait: Wait, stuck: set[int]) -> bool:
    return not wait.awaited.isdisjoint(stuck) if wait.exact else wait.awaited <= stuck


def _has_p2p(entries: list[Collective]) -> bool:
    return any(is_p2p(entry) and entry.state != Collective.UNKNOWN for entry in entries)


def _is_exchange(wait: Wait) -> bool:
    return wait.call is None or wait.call.kind in (Call.HANDLE, Call.RECV)


def _has_arrived(view: RankView, wait: Wait, waiter: RankView) -> bool:
    """Whether this member, which is not among the waiters, has done its part."""
    entry, call = wait.collective, wait.call
    if entry is None:
        assert call is not None
        if call.kind == Call.INIT:
            return view.creation(DEFAULT_GROUP) > waiter.creation(DEFAULT_GROUP) - waiter.has_live_group(DEFAULT_GROUP)
        if is_split(call):
            return _parts_made(view) > _parts_made(waiter)
        if call.kind == Call.NEW_GROUP:
            return view.creation(call.group) > waiter.creation(call.group) or view.has_live_group(call.group)
        if call.name == _UNRECORDED:
            return view.call is not None and (view.call.name, view.call.group) == (call.name, call.group)
        return _answers(view, waiter.rank, sending=call.kind == Call.RECV)
    if is_p2p(entry):
        needs = [(True, entry.receives_from), (False, entry.sends_to)]
        return all(_answers(view, waiter.rank, sending=sending) for sending, peers in needs if peers)
    group = view.groups.get(group_key(entry))
    if group is None or group.issued < entry.seq:
        return False
    in_init = view.call is not None and view.call.kind == Call.INIT
    if in_init and group.destroyed and wait.group and group.creation < wait.group.creation:
        return False  # It is still in the set-up of the group that the waiter has made again.
    if entry.state == Collective.CONNECTING:  # The member's count may be that of an earlier group of this name.
        return wait.group is not None and not group.destroyed and group.creation >= wait.group.creation
    behind = (own for own in view.unfinished if group_key(own) == group_key(entry) and not is_p2p(own))
    return not any(own.state == Collective.QUEUED and own.seq <= entry.seq for own in behind)


def _parts_made(view: RankView) -> int:
    """A split names its groups by a hash, and `new_group` numbers them."""
    return len({name for _, name in view.groups if not name.isdigit()})


def _answers(view: RankView, peer: int, *, sending: bool) -> bool:
    """Whether the rank is in the middle of the other half of a send or receive."""
    call = view.call
    if call and call.kind == (Call.SEND if sending else Call.RECV) and (call.peer == peer or not call.HasField("peer")):
        return True
    started = (entry for entry in view.unfinished if entry.state in (Collective.RUNNING, Collective.UNKNOWN))
    return any(peer in (entry.sends_to if sending else entry.receives_from) for entry in started)
