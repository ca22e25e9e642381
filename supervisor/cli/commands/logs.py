"""`supervisor logs`."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import click

from nccl_supervisor.proto import log_files
from nccl_supervisor.proto.text import count_text, kind_text, plain, ranks_text
from nccl_supervisor.proto.v1.node_record_pb2 import LogFile, LogTail
from nccl_supervisor.proto.v1.report_pb2 import Incident, Report
from nccl_supervisor.supervisor.cli.client import output
from nccl_supervisor.supervisor.cli.client.client import Client
from nccl_supervisor.supervisor.cli.commands import completion
from nccl_supervisor.supervisor.cli.flags import trust
from nccl_supervisor.supervisor.view.terminal import display, log_view
from nccl_supervisor.supervisor.view.terminal.display import Line

_DEFAULT_LINES = 40
_LINES_AFTER = 10
_MAX_RANKS = 3
_MAX_HELD = 1 << 20


@dataclass(frozen=True)
class _Choice:
    """Whose output to show, and around which incident."""

    attempt: int
    ranks: Sequence[int]
    incident: Incident | None
    heading: list[Line]


@click.command(params=[*trust.CLIENT_FLAGS])
@click.argument("job", default="", shell_complete=completion.known_jobs)
@click.option("--incident", "number", type=click.IntRange(1), metavar="N", help="Which incident.  [default: the last]")
@click.option("--rank", type=click.IntRange(0), metavar="N", help="Which rank.  [default: those at fault, or else 0]")
@click.option("--attempt", type=click.IntRange(0), metavar="N", help="Which attempt.  [default: the incident's]")
@click.option("--lines", "-n", type=click.IntRange(1), metavar="N", help="How many of each file.  [default: 40]")
@click.option("--all", "whole", is_flag=True, help="Show the whole files.")
@click.option("--launcher", "own_log", is_flag=True, help="Show our own log from the rank's node, with timestamps.")
def logs(
    job: str,
    number: int | None,
    rank: int | None,
    attempt: int | None,
    lines: int | None,
    whole: bool,
    own_log: bool,
    **flags: Any,
) -> None:
    """Show what the rank at fault wrote around an incident, or what any rank wrote in any attempt.

    The output must be kept in files, as with --tee or --redirects.

    \b
    Examples:
      supervisor logs llama-ft
      supervisor logs llama-ft --rank 3 --attempt 0 --all
    """
    if number and attempt is not None:
        raise click.UsageError("an incident belongs to one attempt. Give either --incident or --attempt.")
    if lines and whole:
        raise click.UsageError("--lines limits the output, and --all does not. Drop one.")
    client = Client(flags)
    report, running = client.report(job)
    choice = _choose(report, number, rank, attempt)
    files = _files(report, choice, own_log=own_log)
    display.show(choice.heading)
    shown = []
    for file in files:
        display.show([Line(), Line(f"==> {log_view.title(file, choice.attempt)}", "bold")])
        try:
            log = output.Log(client, report, choice.attempt, file, running=running)
        except output.UnreadableError as error:
            shown.append(_show_stored(_stored(report, choice, file), str(error), None if whole else lines))
            continue
        if whole:
            _show_whole(log.pieces())
        else:
            _show_around(log, file, lines or _DEFAULT_LINES)
        shown.append(True)
    if not any(shown):
        raise click.ClickException(f"none of these files can be read from here. Try on {files[0].node}.")


def _choose(report: Report, number: int | None, rank: int | None, attempt: int | None) -> _Choice:
    if number and number > len(report.incidents):
        raise click.UsageError(f"--incident={number}: the job has had {count_text(len(report.incidents), 'incident')}.")
    if attempt is not None and attempt > report.attempt:
        raise click.UsageError(f"--attempt={attempt}: the job's last attempt is {report.attempt}.")
    numbered = [(each, found) for each, found in enumerate(report.incidents, 1) if attempt in (None, found.attempt)]
    if not numbered or (attempt is not None and not numbered[-1][1].HasField("phases")):
        attempt = report.attempt if attempt is None else attempt
        return _Choice(attempt, [rank or 0], None, [Line(f"job {report.job}: attempt {attempt}", "bold")])
    number, incident = numbered[number - 1 if number else -1]
    what = f"attempt {incident.attempt}: {kind_text(incident)}: {incident.summary}"
    heading = [Line(f"job {report.job}: incident #{number}, {display.clock_text(incident.at)}: {what}", "bold")]
    if attempt is None and incident.attempt != report.attempt:
        heading.append(Line(f"--attempt {report.attempt} shows the last attempt.", "dim"))
    ranks = [rank] if rank is not None else list(incident.ranks[:_MAX_RANKS]) or [0]
    return _Choice(incident.attempt, ranks, incident, heading)


def _files(report: Report, choice: _Choice, *, own_log: bool) -> list[LogFile]:
    """Those that the incident knows come with their marks."""
    incident = choice.incident or Incident()
    marked = [] if own_log else [*incident.logs, *(tail.file for tail in incident.evidence.output)]
    found = []
    for rank in choice.ranks:
        files = log_files.files_of(report.nodes, choice.attempt, rank, own_log=own_log)
        for file in files:
            if twin := next((each for each in marked if _is_same(each, file) and each.HasField("mark")), None):
                file.mark = twin.mark
        found += files or [file for file in marked if file.rank == rank]
    if found:
        return log_files.distinct(found)
    who = f"{ranks_text(choice.ranks)} in attempt {choice.attempt} of job {report.job}"
    if log_files.seat_of(report.nodes, choice.attempt, choice.ranks[0]):
        what = "the launcher's log" if own_log else "the output"
        cure = "Give torchrun" if report.escorted else "Give `supervisor run`"
        raise click.ClickException(f"{what} of {who} is not kept in a file. {cure} the flags --tee=3 --log-dir=DIR.")
    if choice.attempt == report.attempt and choice.ranks[0] >= len(report.ranks):
        raise click.UsageError(f"there is no {who}, which has {count_text(len(report.ranks), 'rank')}.")
    raise click.ClickException(f"no node has told of {who}. A launcher or daemon of an earlier release keeps no paths.")


def _is_same(one: LogFile, other: LogFile) -> bool:
    return (one.node, one.path) == (other.node, other.path)


def _stored(report: Report, choice: _Choice, file: LogFile) -> LogTail | None:
    tails = [
        *(choice.incident.evidence.output if choice.incident else ()),
        *output.stored_tails(report, choice.attempt),
    ]
    return next((tail for tail in tails if _is_same(tail.file, file)), None)


def _show_stored(tail: LogTail | None, trouble: str, lines: int | None) -> bool:
    note = " These are its last lines, from the report." if tail else ""
    display.show([Line(f"Cannot read it: {trouble}.{note}", "yellow")])
    if tail:
        _print(log_view.text_lines(tail.text)[-(lines or 0) :])
    return tail is not None


def _show_around(log: output.Log, file: LogFile, lines: int) -> None:
    mark = file.mark if file.HasField("mark") else log.size
    _print(log_view.text_lines(log.before(mark, lines).decode(errors="replace"))[-lines:])
    if after := next(log.pieces(mark), b""):
        display.show([Line("--- after the incident ---", "dim")])
        _print(log_view.text_lines(after.decode(errors="replace"))[: min(lines, _LINES_AFTER)])
    if not log.size:
        display.show([Line("It is empty.", "dim")])


def _show_whole(pieces: Iterable[bytes]) -> None:
    held = ""
    for text in codecs.iterdecode(pieces, "utf-8", "replace"):
        whole, newline, held = (held + text).rpartition("\n")
        _print(log_view.text_lines(whole + newline))
        if len(held) > _MAX_HELD and "\r" in held[:-1]:  # A progress bar, of which only the end is shown.
            held = held[held.rindex("\r", 0, -1) :]
    _print(log_view.text_lines(held))


def _print(lines: Sequence[str]) -> None:
    if lines:
        click.echo("\n".join(map(plain, lines)))
