"""What the page's script is sent of a job. Its size is bounded, and it is worded here, as the terminal words it."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import Any

from nccl_supervisor.proto.text import (
    collective_text,
    count_text,
    plain,
    ranks_text,
    signal_text,
    site_text,
)
from nccl_supervisor.proto.v1.report_pb2 import AttemptSpan, Incident, RankStatus, Report
from nccl_supervisor.supervisor.view import cost, keeping
from nccl_supervisor.supervisor.view.rank_summary import Suspicion, Waiters, current_rate
from nccl_supervisor.supervisor.view.web.board import Entry

View = dict[str, Any]

_MAX_INCIDENTS = 50
_MAX_ATTEMPTS = 200
_MAX_WAITS = 6
_MAX_NAMED_NODES = 3
_STATES = {value: word.lower() for word, value in RankStatus.State.items()}


def overview(job: Entry) -> View:
    report, summary = job.report, job.summary
    return {
        "id": report.id,
        "name": report.job,
        "condition": summary.condition.value,
        "tone": summary.tone.value,
        "title": summary.title,
        "reason": summary.reason,
        "training": summary.training,
        "live": summary.live,
        "ended": summary.ended,
        "started_at": report.started_at,
        "updated_at": report.updated_at,
        "attempt": report.attempt,
        "restarts": report.restarts,
        "max_restarts": report.max_restarts,
        "training_s": report.training_s,
        "lost_s": report.lost_s,
        "trained_share": cost.trained_share(report),
        "probably_repeated_s": report.probably_repeated_s,
        "gpu_cost": cost.gpu_hours_text(report),
        "rank_count": len(report.ranks),
        "node_count": len(summary.ranks.nodes),
        "incident_count": job.incidents_by_kind.total(),
        "latest": _incident(summary.incident) if summary.incident else None,
        "has_fault": summary.fault is not None,
        "countdowns": [plain(wait) for wait in report.waits],
    }


def details(job: Entry) -> View:
    report, ranks = job.report, job.summary.ranks
    # The first incident often explains the rest.
    shown = [*report.incidents[:1], *report.incidents[max(len(report.incidents) - _MAX_INCIDENTS + 1, 1) :]]
    faults = {each.attempt: each for each in report.incidents if _ended_its_attempt(report, each)}
    waiters = ranks.waiters[:_MAX_WAITS]
    suspects = {
        each.name.lower(): sorted(number for number, why in ranks.suspects.items() if why == each)
        for each in (Suspicion.BLAMED, Suspicion.AWAITED, Suspicion.NAMED)
    }
    return overview(job) | {
        "held_s": job.summary.held_s,
        "unwatched": [plain(each.text) for each in report.unwatched_groups],
        "keeping": keeping.figures(report.keeping, live=job.summary.live) if report.HasField("keeping") else [],
        "keeping_trouble": keeping.trouble_text(report.keeping) if job.summary.live else "",
        "spare_count": len(job.summary.spares),
        "grid": {
            "state_names": _STATES,
            "states": ranks.states,
            "nodes": ranks.nodes,
            "status_unknown": ranks.status_unknown,
            **suspects,
        },
        "waits": [_wait(report, each) for each in waiters],
        "other_waiters": ranks.counts[RankStatus.WAITING] - sum(len(each.ranks) for each in waiters),
        "attempts": [_attempt(span, faults.get(span.attempt)) for span in report.attempts[-_MAX_ATTEMPTS:]],
        "incidents": [_incident(each) for each in reversed(shown)],
    }


def first_command(address: str) -> str:
    """Starts a job under the daemon at that address. A supervisor inside a launcher has none."""
    return shlex.join(["supervisor", "run", f"--supervisor={address}", "train.py"]) if address else ""


def rank(status: RankStatus) -> View:
    ending = ending_text(status.exit_status) if status.HasField("exit_status") else ""
    ending = "status unknown" if status.status_unknown else ending
    facts = {
        "state": _STATES[status.state],
        "pid": str(status.pid or ""),
        "exit": ending,
        "collectives a second": "" if (rate := current_rate(status)) is None else f"{rate:.1f}",
        "waits for": ranks_text(status.waits_for) if status.waits_for else "",
        "at": _site(status),
        "last collective seen": collective_text(status.last_collective) if status.HasField("last_collective") else "",
    }
    return {"title": f"rank {status.rank} on {status.node}", "facts": [fact for fact in facts.items() if fact[1]]}


def ending_text(status: int) -> str:
    return f"killed by {signal_text(-status)}" if status < 0 else f"exit status {status}"


def _wait(report: Report, waiters: Waiters) -> View:
    awaited = [report.ranks[number] for number in waiters.awaited]
    return {
        "who": _ranks_on_nodes([report.ranks[number] for number in waiters.ranks]),
        "at": _site(report.ranks[waiters.ranks[0]]),
        "whom": _ranks_on_nodes(awaited) if awaited else "no rank in particular",
        "whom_at": _site(awaited[0]) if len({_site(each) for each in awaited}) == 1 else "",
    }


def _ranks_on_nodes(ranks: Sequence[RankStatus]) -> str:
    nodes = list(dict.fromkeys(each.node for each in ranks))
    where = ", ".join(nodes) if len(nodes) <= _MAX_NAMED_NODES else count_text(len(nodes), "node")
    return f"{ranks_text(each.rank for each in ranks)} on {where}"


def _site(status: RankStatus) -> str:
    return site_text(status.site) if status.HasField("site") else ""


def _ended_its_attempt(report: Report, incident: Incident) -> bool:
    if incident.result == Incident.OUT_OF_REACH:  # Not if a node has returned since.
        return report.ending_cause == Report.ALL_NODES_LOST and incident.attempt == report.attempt
    return incident.action != Incident.NONE


def _attempt(span: AttemptSpan, fault: Incident | None) -> View:
    return {
        "attempt": span.attempt,
        "started_at": span.started_at,
        "training_at": span.training_at if span.HasField("training_at") else None,
        "ended_at": span.ended_at if span.HasField("ended_at") else None,
        "fault": Incident.Kind.Name(fault.kind).lower() if fault else None,
        "blamed": ranks_text(fault.ranks) if fault and fault.ranks else "",
        "lost_s": fault.lost_s if fault else 0,
    }


def incident_key(incident: Incident) -> str:
    """Unlike its place in the report, this stays when older incidents are dropped."""
    return f"{incident.at:.6f}-{incident.kind}-{incident.ranks[0] if incident.ranks else ''}"


def _incident(incident: Incident) -> View:
    phases = incident.phases.ListFields()
    return {
        "key": incident_key(incident),
        "attempt": incident.attempt,
        "kind": Incident.Kind.Name(incident.kind).lower(),
        "acted_on": incident.action != Incident.NONE,
        "summary": plain(incident.summary),
        "details": [plain(line) for line in incident.details],
        "hint": plain(incident.hint),
        "outcome": plain(incident.outcome),
        "at": incident.at,
        "lost_s": incident.lost_s,
        "phases": [(field.name.removesuffix("_s").replace("_", " "), seconds) for field, seconds in phases],
        "costs": cost.incident_lines(incident),
        "logs": [plain(f"rank {each.rank}: {each.node}:{each.path}") for each in incident.logs],
        "recorder_dumps": plain(incident.recorder_dumps),
        "evidence_ranks": [(seen.rank, seen.rank in incident.ranks) for seen in incident.evidence.ranks],
    }
