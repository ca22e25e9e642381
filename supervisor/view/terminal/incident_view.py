"""One incident in full: the verdict, where its time went, and the evidence."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from nccl_supervisor.proto.text import (
    collective_text,
    duration_text,
    exit_text,
    incident_text,
    ranks_text,
    site_text,
    tensors_text,
)
from nccl_supervisor.proto.v1.observation_pb2 import Collective, Error, RankObservation
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.wording.pair_check import port_text, result_text
from nccl_supervisor.supervisor.view import cost
from nccl_supervisor.supervisor.view.rank_summary import Suspicion
from nccl_supervisor.supervisor.view.terminal import display, stacks_view
from nccl_supervisor.supervisor.view.terminal.display import Line

_LAST_COLLECTIVES = 3
_MAX_MESSAGE = 200


def lines(number: int, incident: Incident, *, full: bool, job: str = "") -> list[Line]:
    head, *rest = incident_text(incident).split("\n")
    verdict = [
        Line(f"#{number}  {display.clock_text(incident.at)}  {head}", "bold red" if incident.action else "bold"),
        *map(Line, rest),
        *display.indented([*_time_lost(incident), *map(Line, cost.incident_lines(incident))]),
    ]
    if incident.logs and job:
        verdict.append(Line(f"  more: supervisor logs {shlex.quote(job)} --incident {number}", "dim"))
    if incident.recorder_dumps:
        verdict.append(
            Line(
                f"  Flight Recorder dumps: torchfrtrace --allow-incomplete-ranks {shlex.quote(incident.recorder_dumps)}"
            )
        )
    return display.paragraphs([verdict, display.indented(evidence(incident, full=full))])


def _time_lost(incident: Incident) -> list[Line]:
    checked = f" (pair check {duration_text(incident.pair_check.took_s)})" if incident.pair_check.took_s else ""
    phases = [
        f"{field.name.removesuffix('_s').replace('_', ' ')} {duration_text(seconds)}"
        + (checked if field.name == "start_s" else "")
        for field, seconds in incident.phases.ListFields()
    ]
    lost = f"lost {duration_text(incident.lost_s)}"
    return [Line(f"{lost}: {', '.join(phases)}" if phases else lost)] if phases or incident.lost_s else []


def evidence(incident: Incident, *, full: bool) -> list[Line]:
    if not incident.evidence.ranks:
        return [Line("No evidence is kept of this one.", "dim")]
    blamed = dict.fromkeys(incident.ranks, Suspicion.BLAMED)
    ranks = sorted(incident.evidence.ranks, key=lambda seen: (seen.rank not in blamed, seen.rank))
    # Once a script is over, its stack shows only how Python shuts down.
    placed = [seen for seen in ranks if seen.dumped_stacks or not _is_over(seen)]
    sections = {
        "Pair check": [Line(result_text(result)) for result in incident.evidence.pairs],
        "InfiniBand ports": [Line(port_text(port)) for port in incident.evidence.infiniband_ports],
        "Exceptions": _exceptions(ranks, full=full),
        "Processes": _processes(ranks),
        "Stacks, innermost call last": stacks_view.lines(stacks_view.grouped(placed, blamed, full=full), {}, full=full),
        "Last collectives": _collectives(ranks, full=full),
    }
    blocks = [[Line(title, "bold"), *display.indented(body)] for title, body in sections.items() if body]
    return display.paragraphs([*blocks, [Line(f"The evidence is of {_who(ranks)}.", "dim")]])


def _is_over(seen: RankObservation) -> bool:
    return seen.look.HasField("error") or (seen.HasField("exit") and seen.look.HasField("ending"))


def _who(ranks: Iterable[RankObservation]) -> str:
    return ranks_text(seen.rank for seen in ranks)


def _sides(ranks: Sequence[RankObservation], key: Callable[[RankObservation], Hashable]) -> list[list[RankObservation]]:
    """The ranks that share a key, in the order of the first of each. Those with an empty key are left out."""
    sides = defaultdict(list)
    for seen in ranks:
        if found := key(seen):
            sides[found].append(seen)
    return list(sides.values())


def _error(seen: RankObservation) -> Error:
    return seen.look.error if seen.look.HasField("error") else seen.look.handling


def _exceptions(ranks: Sequence[RankObservation], *, full: bool) -> list[Line]:
    def key(seen: RankObservation) -> Hashable:
        error = _error(seen)
        # Each victim's message names another address.
        message = error.message if error.origin == Error.OWN or full else ""
        return error.type and (error.type, site_text(error.site), message, seen.look.HasField("error"))

    found = []
    for index, side in enumerate(_sides(ranks, key)):
        error = _error(side[0])
        verb = "raised" if side[0].look.HasField("error") else "had caught"
        place = f" at {site_text(error.site)}" if error.site.file else ""
        found.append(Line(f"{_who(side)} {verb} {error.type}{place}"))
        if error.traceback and (full or index == 0):
            found += display.indented(map(Line, error.traceback.rstrip("\n").split("\n")))
        elif error.message:
            found.append(Line(f"  {error.message[:_MAX_MESSAGE]}{' ...' * (len(error.message) > _MAX_MESSAGE)}"))
    return found


def _process_text(seen: RankObservation) -> str:
    if seen.HasField("exit"):
        memory = f"; out of memory: {seen.exit.out_of_memory}" if seen.exit.out_of_memory else ""
        how = ", status unknown" if seen.exit.status_unknown else f" with {exit_text(seen.exit.status)}"
        return f"ended{how}{memory}"
    facts = {
        "unwatched": not seen.HasField("heartbeat"),
        "stopped by a signal": seen.stopped,
        "no heartbeats": seen.silent and not seen.stopped,
        "traced by a debugger": seen.traced,
        "inside expect_pause": seen.paused,
        f"PyTorch's watchdog says {seen.heartbeat.watchdog_error}": bool(seen.heartbeat.watchdog_error),
    }
    return ", ".join(fact for fact, holds in facts.items() if holds)


def _processes(ranks: Sequence[RankObservation]) -> list[Line]:
    return [Line(f"{_who(side)}: {_process_text(side[0])}") for side in _sides(ranks, _process_text)]


def _collectives(ranks: Sequence[RankObservation], *, full: bool) -> list[Line]:
    def last(seen: RankObservation) -> tuple[str, ...]:
        recorded = list(seen.look.collectives)
        # NCCL queues on behind a stuck collective, so the one that matters may be far from the end.
        stuck = next((each for each in recorded if each.state not in (each.FINISHED, each.UNKNOWN)), None)
        shown = recorded if full else recorded[-_LAST_COLLECTIVES:]
        return tuple(map(_collective_text, shown if stuck is None or stuck in shown else [stuck, *shown]))

    return [
        line for side in _sides(ranks, last) for line in (Line(_who(side)), *display.indented(map(Line, last(side[0]))))
    ]


def _collective_text(collective: Collective) -> str:
    peers = [*collective.sends_to, *collective.receives_from]
    parts = [
        collective_text(collective),
        f"with {ranks_text(peers)}" if peers else "",
        tensors_text(collective),
        f"in group {collective.group[:12]}:",
        Collective.State.Name(collective.state).lower(),
        f"(issued at {site_text(collective.site)})" if collective.site.file else "",
    ]
    return " ".join(filter(None, parts))
