"""`supervisor stacks`."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import click

from nccl_supervisor.proto.text import count_text, ranks_text
from nccl_supervisor.proto.v1.observation_pb2 import RankObservation
from nccl_supervisor.proto.v1.report_pb2 import RankStatus, Report
from nccl_supervisor.proto.v1.supervisor_pb2 import Inspection
from nccl_supervisor.supervisor.cli.client.as_json import as_json, dumps
from nccl_supervisor.supervisor.cli.client.client import Client
from nccl_supervisor.supervisor.cli.commands import completion
from nccl_supervisor.supervisor.cli.flags import trust
from nccl_supervisor.supervisor.view.rank_summary import Suspicion
from nccl_supervisor.supervisor.view.summary import summarize
from nccl_supervisor.supervisor.view.terminal import display, stacks_view
from nccl_supervisor.supervisor.view.terminal.display import Line

_WHY_UNSEEN = {
    "stopped": "stopped by a signal or a tracer. SIGCONT lets a process go on",
    "unreachable": "no word from the node",
    "unwatched": "unwatched, since ncclext has not attached",
    "ended": "ended. `supervisor incidents` has any last words",
    "unanswered": "no answer in time. Ask again",
    "unsampled": "not in the sample of this large job, which takes the suspects first",
}
_UNSEEN_BY_STATE = {
    RankStatus.STOPPED: "stopped",
    RankStatus.UNREACHABLE: "unreachable",
    RankStatus.UNWATCHED: "unwatched",
    **dict.fromkeys((RankStatus.EXITED, RankStatus.CRASHED, RankStatus.KILLED), "ended"),
}


@click.command(params=[*trust.CLIENT_FLAGS])
@click.argument("job", default="", shell_complete=completion.running_jobs)
@click.option("--full", is_flag=True, help="Show every frame of every thread, and group by all of them.")
@click.option("--json", "in_json", is_flag=True, help="Print the groups of ranks with their threads.")
def stacks(job: str, full: bool, in_json: bool, **flags: Any) -> None:
    """Show where ranks are, grouped by stack, the odd ones first.

    \b
    Example:
      supervisor stacks llama-ft
    """
    client = Client(flags)
    found = client.inspections_with_reports(job)
    if in_json:
        click.echo(dumps({"jobs": [document(*each, full=full) for each in found]}))
    elif found:
        display.show(display.paragraphs(lines(*each, full=full) for each in found))
    else:
        click.echo(client.no_job_text)


def lines(inspection: Inspection, report: Report, *, full: bool) -> list[Line]:
    suspects = summarize(report).ranks.suspects
    sets = stacks_view.grouped(inspection.ranks, suspects, full=full)
    seen = f"{count_text(len(sets), 'stack')} in {count_text(sum(len(alike.ranks) for alike in sets), 'rank')}"
    head = [Line(f"job {inspection.job}: attempt {inspection.attempt}: {seen}, innermost call last", "bold")]
    head += [Line(wait, "yellow") for wait in report.waits[:1]]
    # Before the stacks, since a rank that cannot show one is often the culprit.
    head += [
        Line(f"no stack of {ranks_text(ranks)}: {_WHY_UNSEEN[why]}", "red" if suspects.keys() & ranks else "dim")
        for why, ranks in _unseen(inspection, report).items()
    ]
    nodes = {each.rank: each.node for each in report.ranks}
    return display.paragraphs([head, stacks_view.lines(sets, nodes, full=full)])


def document(inspection: Inspection, report: Report, *, full: bool) -> dict[str, Any]:
    groups = [
        {
            "ranks": alike.ranks,
            "suspect": alike.suspicion != Suspicion.NONE,
            "note": alike.note,
            "site": as_json(alike.site) if alike.site.file else None,
            "threads": [as_json(thread) for thread in alike.threads],
        }
        for alike in stacks_view.grouped(inspection.ranks, summarize(report).ranks.suspects, full=full)
    ]
    unseen = _unseen(inspection, report)
    return {
        "job": inspection.job,
        "id": inspection.id,
        "attempt": inspection.attempt,
        "stacks": groups,
        "unseen": unseen,
    }


def _unseen(inspection: Inspection, report: Report) -> dict[str, list[int]]:
    observations = {seen.rank: seen for seen in inspection.ranks}
    found = defaultdict(list)
    for rank in report.ranks:
        if not stacks_view.threads_of(observations.get(rank.rank, RankObservation())):
            asked = "unanswered" if rank.rank in observations else "unsampled"
            found[_UNSEEN_BY_STATE.get(rank.state, asked)].append(rank.rank)
    return {why: found[why] for why in _WHY_UNSEEN if why in found}
