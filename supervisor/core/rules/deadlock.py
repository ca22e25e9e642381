"""`deadlock`: ranks are blocked on each other in a cycle."""

from __future__ import annotations

from nccl_supervisor.proto.text import ranks_text
from nccl_supervisor.proto.v1.observation_pb2 import Look
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis import phrases
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot, is_p2p
from nccl_supervisor.supervisor.core.diagnosis.verdict import Countdown, Finding, Verdict
from nccl_supervisor.supervisor.core.diagnosis.waits import Wait, Waits

# The looks of one round are up to a second apart. Ranks that have not moved for two were all blocked at once.
_STILL_S = 1.9

_GROUPS_HINT = "Ranks that share groups must enter their collectives in the same order."
_P2P_HINT = "One side must send while the other receives. Order the calls by rank, or use batch_isend_irecv."


def doubtful(snapshot: Snapshot, waits: Waits) -> frozenset[int]:
    """The ranks of the cycle that may yet move by themselves. With any of those, only a timeout can tell."""
    return frozenset(rank for rank in waits.cycle if not _is_surely_blocked(snapshot.ranks[rank], waits.of[rank]))


def find(snapshot: Snapshot, waits: Waits) -> Finding | None:
    if not waits.cycle or doubtful(snapshot, waits):
        return None
    views = [snapshot.ranks[rank] for rank in waits.cycle]
    still_s = min((view.look.parked_s for view in views if view.look and not view.is_victim), default=_STILL_S)
    if still_s >= _STILL_S:
        return verdict(snapshot, waits)
    return Countdown(waits.cycle, f"{ranks_text(waits.cycle)} seem to wait for each other", still_s, _STILL_S - still_s)


def verdict(snapshot: Snapshot, waits: Waits) -> Verdict:
    sides: dict[Wait, list[int]] = {}
    for rank in sorted(waits.cycle):
        sides.setdefault(waits.of[rank][0], []).append(rank)
    order = sorted(sides, key=lambda wait: (-len(sides[wait]), sides[wait]))
    largest = order[0]
    tie = len(order) == 1 or len(sides[largest]) == len(sides[order[1]])
    ranks = sorted(waits.cycle if tie else waits.cycle.difference(sides[largest]))
    if tie or len(order) > 2:
        summary = f"{phrases.who(snapshot, waits.cycle)} wait for each other"
    else:
        odd = f"{phrases.who(snapshot, ranks)} {phrases.verb(ranks, 'waits', 'wait')} in {phrases.what(order[1])}"
        usual = f"{ranks_text(sides[largest])}, which wait in {phrases.what(largest)}"
        summary = f"{odd} for {usual}"
    shown = order[: phrases.MAX_SIDES] if tie else order[: phrases.MAX_SIDES][::-1]
    details = [line for wait in shown for line in phrases.waiter_lines(snapshot, wait, name_it=True)]
    p2p = all(is_p2p(w.collective) if w.collective else not w.is_setup and w.ras_s is None for w in order)
    details += phrases.handling_lines(snapshot, ranks)
    # Ranks that are still on their way could turn the minority into the majority.
    unheard = {view.rank for view in snapshot.alive if view.watched and not view.placed}
    absent = len(frozenset().union(*(wait.awaited | (wait.members & unheard) for wait in order)) - waits.stuck)
    decided = not absent or (not tie and len(sides[largest]) - len(sides[order[1]]) > absent)
    return Verdict(Incident.DEADLOCK, ranks, summary, details, _P2P_HINT if p2p else _GROUPS_HINT, proved=decided)


def _is_surely_blocked(view: RankView, own: list[Wait]) -> bool:
    if view.is_victim:
        return True
    if view.look is None or view.look.blocked != Look.YES or not all(wait.exact and wait.ras_s is None for wait in own):
        return False
    if any(backend == "nccl" for backend, _ in view.groups):
        return True  # Waiting on a GPU spins a core, so activity says nothing.
    # On Gloo a long isend, or a long backward pass, looks like a wait but is not quiet.
    return view.seen.HasField("activity") and not (view.seen.activity.cpu or view.seen.activity.network)
