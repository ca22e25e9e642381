"""Turns what is known of the ranks into the parts of a report."""

from __future__ import annotations

import itertools
import signal
from collections.abc import Iterable, Sequence

from nccl_supervisor.proto.text import blind_spot_text
from nccl_supervisor.proto.v1.node_record_pb2 import LogTail
from nccl_supervisor.proto.v1.observation_pb2 import Exit, Heartbeat, Look, RankObservation
from nccl_supervisor.proto.v1.report_pb2 import Evidence, Incident, RankStatus, Report, UnwatchedGroups
from nccl_supervisor.supervisor.core.diagnosis.diagnose import Diagnosis
from nccl_supervisor.supervisor.core.diagnosis.observed_ranks import ObservedRanks
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot

MAX_INCIDENTS = 1000
MAX_EVIDENCE_RANKS = 16
MAX_WITH_EVIDENCE = 16  # The last incidents. Every change of state copies and writes all that is kept.
MAX_EVIDENCE_BYTES = 4 << 20  # For all of a job's incidents together.
_MAX_TAILS = 8
_MAX_TAIL_BYTES = 16 << 10
_MAX_WAITS_FOR = 16
_MAX_BLIND_SPOTS = 8
_MAX_BLIND_GROUPS = 8
# How long a new rank reads as starting without a heartbeat. It is over before the agent logs "not watching".
_ATTACH_S = 8.0

_PHASES = {Heartbeat.STARTING: RankStatus.STARTING, Heartbeat.ENDED: RankStatus.ENDING}


def add_ranks(report: Report, ranks: ObservedRanks, diagnosis: Diagnosis | None, killed: set[int]) -> None:
    """The report must already have its `attempts`, `updated_at` and `escorted`."""
    just_begun = bool(report.attempts) and report.updated_at - report.attempts[-1].started_at < _ATTACH_S
    looks = {} if ranks.is_large_and_moving else ranks.looks  # Nothing renews them, so they may be days old.
    for rank, seen in ranks.seen.items():
        rate = round(seen.collectives_per_s, 2)
        status = report.ranks.add(rank=rank, node=ranks.node_of(rank), pid=seen.pid, collectives_per_s=rate)
        if (look := looks.get(rank)) and look.collectives:
            status.last_collective.CopyFrom(look.collectives[-1])
        if seen.exit.status_unknown:
            status.status_unknown = True
        elif rank not in ranks.running and not _killed_after_raising(seen, ranks.looks.get(rank)):
            status.exit_status = seen.exit.status
        view = diagnosis.snapshot.ranks[rank] if diagnosis and rank in ranks.running else None
        # A large job is looked at in a sample. Of the other ranks the heartbeat is all that we have.
        waiting = view is not None and rank in ranks.waiting
        if diagnosis and view and (view.look or seen.silent):
            waits = diagnosis.waits.of.get(rank, [])
            awaited = itertools.chain.from_iterable(wait.awaited for wait in waits)
            status.waits_for.extend(sorted(set(itertools.islice(awaited, _MAX_WAITS_FOR))))
            waiting = bool(waits)
            if site := view.site:
                status.site.CopyFrom(site)
        if seen.silent and seen.dumped_site.file:  # It holds the GIL, so it answers no look.
            status.site.CopyFrom(seen.dumped_site)
        if ranks.lost_at and ranks.is_lost(rank):
            status.state = RankStatus.UNREACHABLE
        elif seen.HasField("exit"):
            status.state = _ended_state(seen.exit, killed=rank in killed)
        elif seen.HasField("heartbeat"):
            status.state = _watched_state(seen, view, waiting=waiting)
        else:
            # Another launcher's worker has no pid for us until it attaches, which it may never do.
            may_attach = just_begun or not (seen.pid or report.escorted)
            status.state = RankStatus.STARTING if may_attach else RankStatus.UNWATCHED


def add_unwatched_groups(report: Report, ranks: ObservedRanks) -> None:
    found: dict[object, UnwatchedGroups] = {}
    for rank, seen in ranks.seen.items():
        for spot in seen.blind_spots:
            key = spot.cause, spot.backend
            if key not in found and len(found) < _MAX_BLIND_SPOTS:
                found[key] = report.unwatched_groups.add(blind_spot=spot)
            if shared := found.get(key):
                shared.ranks.append(rank)
                names = shared.blind_spot.groups
                names.extend([name for name in spot.groups if name not in names][: _MAX_BLIND_GROUPS - len(names)])
    for each in found.values():
        each.text = blind_spot_text(each.blind_spot, each.ranks)


def _killed_after_raising(seen: RankObservation, look: Look | None) -> bool:
    """The signal is ours, and would pass for the cause."""
    return seen.exit.status == -signal.SIGKILL and look is not None and look.HasField("error")


def _ended_state(ended: Exit, *, killed: bool) -> RankStatus.State.ValueType:
    if killed and (ended.status or ended.status_unknown):
        return RankStatus.KILLED
    # An unknown status has no state of its own, since a released `supervisor status` fails on one that it lacks.
    return RankStatus.CRASHED if ended.status else RankStatus.EXITED


def _watched_state(seen: RankObservation, view: RankView | None, *, waiting: bool) -> RankStatus.State.ValueType:
    if seen.stopped:
        return RankStatus.STOPPED
    if seen.paused or seen.traced or (view and view.look and view.look.doing == Look.DEBUGGING):
        return RankStatus.PAUSED
    if waiting:
        return RankStatus.WAITING
    return _PHASES.get(seen.heartbeat.phase, RankStatus.SILENT if seen.silent else RankStatus.RUNNING)


def observation(view: RankView) -> RankObservation:
    """The rank's latest observation, with its look if that is current."""
    seen = RankObservation()
    seen.CopyFrom(view.seen)
    if view.look:
        seen.look.CopyFrom(view.look)
    else:
        seen.ClearField("look")
    return seen


def evidence(snapshot: Snapshot, blamed: Sequence[int]) -> Evidence:
    """The ranks at fault, then one from each line that the others stand at, then more of them."""
    others = sorted(snapshot.ranks.keys() - set(blamed))
    others.sort(key=lambda rank: snapshot.ranks[rank].look is None)
    looked_at = (view for rank in reversed(others) if (view := snapshot.ranks[rank]).look)
    by_line = {(site.file, site.line): view.rank for view in looked_at if (site := view.site)}
    ranks = dict.fromkeys([*blamed[: MAX_EVIDENCE_RANKS // 2], *sorted(by_line.values()), *others, *blamed])
    kept = [observation(snapshot.ranks[rank]) for rank in itertools.islice(ranks, MAX_EVIDENCE_RANKS)]
    return Evidence(ranks=kept, ras=snapshot.ras.answer if snapshot.ras else None)


def with_newer_tails(known: Iterable[LogTail], newer: Iterable[LogTail]) -> list[LogTail]:
    fitting = (tail for tail in newer if tail.ByteSize() <= _MAX_TAIL_BYTES)
    by_file = {(tail.file.node, tail.file.path): tail for tail in (*known, *fitting)}
    return [LogTail.FromString(tail.SerializeToString()) for tail in list(by_file.values())[:_MAX_TAILS]]


def add_output(incident: Incident, tails: Sequence[LogTail]) -> None:
    if not incident.logs:  # Another launcher's files may have been found only now.
        incident.logs.extend(tail.file for tail in tails if tail.file.rank in (incident.ranks or [0]))
    marks = {(tail.file.node, tail.file.path): tail.file.mark for tail in tails}
    for file in incident.logs:
        if (file.node, file.path) in marks:
            file.mark = marks[file.node, file.path]
    kept = with_newer_tails(incident.evidence.output, tails)
    del incident.evidence.output[:]
    incident.evidence.output.extend(kept)


def make_room(incidents: list[Incident]) -> None:
    """Keep a report within its limits. The first incident is often the one that explains the rest, so it stays."""
    del incidents[1 : 1 + max(len(incidents) - MAX_INCIDENTS, 0)]
    for index, old in enumerate(incidents[1:-MAX_WITH_EVIDENCE], 1):
        if old.HasField("evidence"):
            old.ClearField("evidence")
            incidents[index] = Incident.FromString(old.SerializeToString())  # Clearing alone frees no memory.
    room = MAX_EVIDENCE_BYTES
    for incident in [*incidents[-1:], *incidents[:-1][:1], *reversed(incidents[1:-1])]:
        kept = incident.evidence.ranks
        while kept and incident.evidence.ByteSize() > room:
            del kept[-1]
        room -= incident.evidence.ByteSize()
