"""`exit`: a rank left without an error, or destroyed its group, while others still need it."""

from __future__ import annotations

import dataclasses

from nccl_supervisor.proto.text import ranks_text
from nccl_supervisor.proto.v1.observation_pb2 import Call
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis import phrases
from nccl_supervisor.supervisor.core.diagnosis.snapshot import DEFAULT_GROUP, RankView, Snapshot, is_p2p
from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict
from nccl_supervisor.supervisor.core.diagnosis.waits import Wait, Waits

# A rank that left without last words may have done its part. Its peers get this long to finish the collective.
_UNKNOWN_PART_S = 1.9

_HINT = "Every rank must issue the same collectives. Look for uneven data, or an early stop that only some ranks take."
_UNKNOWN_HINT = "A signal or os._exit ended it. Only its launcher has the status: see that log."


def find(snapshot: Snapshot, waits: Waits) -> Verdict | None:
    for wait in waits.all:
        if (
            wait.exact
            and wait.ras_s is None
            and (ranks := [rank for rank in sorted(wait.awaited) if _has_left(snapshot, rank, wait)])
        ):
            first = snapshot.ranks[ranks[0]]
            # Without last words we cannot know whether it had issued the collective.
            need = f"and {phrases.missed(wait)}" if first.placed else f"while it was needed for {phrases.what(wait)}"
            summary = f"{phrases.who(snapshot, ranks)} {_how(first)} {need}"
            details = phrases.waiter_lines(snapshot, wait)
            if first.site:
                verb = "left" if first.script_ended else phrases.verb(ranks, "is", "are")
                details.append(f"{ranks_text(ranks)} {verb}{phrases.at(first)}")
            return _or_its_exception(snapshot, _verdict(first, ranks, summary, details))
    return None


def find_by_elimination(snapshot: Snapshot) -> Verdict | None:
    """Ranks have lost a connection in a call that names no peer, and nothing else explains it."""
    victims = [view.rank for view in snapshot.ranks.values() if view.is_victim and not view.timed_out]
    ranks = [view.rank for view in snapshot.ranks.values() if _is_gone(view) and not view.is_victim]
    if not victims or not ranks:
        return None
    first = snapshot.ranks[ranks[0]]
    summary = f"{phrases.who(snapshot, ranks)} {_how(first)}, and {ranks_text(victims)} lost a connection"
    details = [f"{ranks_text(some)} failed{site}" for some, site in phrases.by_site(snapshot, victims)[:2]]
    return dataclasses.replace(_verdict(first, ranks, summary, details), proved=False)


def _verdict(first: RankView, ranks: list[int], summary: str, details: list[str]) -> Verdict:
    if first.seen.exit.status_unknown and not first.script_ended:
        return Verdict(Incident.CRASH, ranks, summary, details, _UNKNOWN_HINT)
    return Verdict(Incident.EXIT, ranks, summary, details, _HINT)


def _or_its_exception(snapshot: Snapshot, verdict: Verdict) -> Verdict:
    """A rank that destroys its group in a `finally` block has not left: it is crashing, and has yet to say so."""
    view = snapshot.ranks[verdict.ranks[0]]
    if view.handling is None or (view.exited and not (view.look and view.look.abandoned)):
        return verdict
    summary = f"{phrases.who(snapshot, [view.rank])} raised {phrases.error_text(view.handling)}, and gave up its group"
    return Verdict(
        Incident.CRASH, [view.rank], summary, [*phrases.handling_lines(snapshot, [view.rank]), *verdict.details]
    )


def _is_gone(view: RankView) -> bool:
    if view.exited:
        return view.seen.exit.status == 0
    # Our thread ends last of all, so no Python code is left to run.
    return view.script_ended and view.seen.silent and view.look is not None and not view.look.ending.status


def _has_left(snapshot: Snapshot, rank: int, wait: Wait) -> bool:
    view = snapshot.ranks[rank]
    if view.is_victim or view.error:
        return False
    if view.look and view.look.abandoned:
        return True
    if _is_gone(view):
        if view.placed:
            return view.exited or not (view.seen.wrapped and wait.is_setup)  # The wrapper may run another Python.
        waited_s = max(look.parked_s for each in wait.waiters if (look := snapshot.ranks[each].look))
        alone = all(_is_gone(snapshot.ranks[each]) for each in wait.awaited)
        return alone and (snapshot.failed or waited_s >= _UNKNOWN_PART_S)
    if wait.group is None or view.exited or (view.script_ended and view.look and view.look.ending.status):
        return False
    own = view.groups.get((wait.group.backend, wait.group.name))
    if own is None or own.creation != wait.group.creation:
        return False
    if wait.collective and not is_p2p(wait.collective) and own.issued >= wait.collective.seq:
        return False  # Its GPU is behind, or the count is an earlier group's.
    call = view.call
    destroying = call is not None and call.kind == Call.DESTROY and call.group in (DEFAULT_GROUP, own.name)
    return own.destroyed or (destroying and not view.unfinished)


def _how(view: RankView) -> str:
    if view.seen.exit.status_unknown:
        return "ended with an unknown status"
    if view.exited:
        return "exited with status 0"
    return "came to the end of its script" if view.script_ended else "destroyed its group"
