"""`supervisor bundle`."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import click
from google.protobuf.message import Message

from nccl_supervisor.agent.system import log_reading
from nccl_supervisor.proto import log_files
from nccl_supervisor.proto.redaction import Secrets
from nccl_supervisor.proto.text import count_text, plain, size_text
from nccl_supervisor.proto.transport import new_id
from nccl_supervisor.proto.v1.node_record_pb2 import LogTail, ReadLogRequest
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.supervisor.cli.client.as_json import as_json, dumps
from nccl_supervisor.supervisor.cli.client.client import Client
from nccl_supervisor.supervisor.cli.commands import collectives, completion, stacks
from nccl_supervisor.supervisor.cli.flags import trust
from nccl_supervisor.supervisor.cli.flags.values import Setting
from nccl_supervisor.supervisor.view import bundle_page
from nccl_supervisor.supervisor.view.bundle_page import Part
from nccl_supervisor.supervisor.view.summary import summarize

_MARK = b"nccl-supervisor bundle"
_TAIL_BYTES = 32 << 10
_MAX_SUSPECTS = 3
_LAST_COLLECTIVES = 5


@click.command(params=[*trust.CLIENT_FLAGS])
@click.argument("job", default="", shell_complete=completion.known_jobs)
@click.option(
    "--output",
    "-o",
    "path",
    cls=Setting,
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="Where to write it.  [default: JOB-DATE.zip]",
)
def bundle(job: str, path: Path | None, **flags: Any) -> None:
    """Write one file about a job to send to a colleague or a vendor: a zip of a page and its JSON, without secrets.

    \b
    Example:
      supervisor bundle llama-ft -o llama.zip
    """
    client, secrets, made_at = Client(flags), _own_secrets(flags), time.time()
    report, running = client.report(job)
    inspections = []
    if running:
        for inspection, looked_at in client.inspections_with_reports(report.id):
            inspections, report = [inspection], looked_at if looked_at.id else report
    tails = _fresh_tails(client, report) if running else [*report.last_output, *_own_log(report, secrets)]
    _hide([report, *inspections, *tails], secrets)

    now = [Part("Stacks", stacks.lines(each, report, full=True)) for each in inspections]
    now += [Part("Collectives", collectives.lines(each, _LAST_COLLECTIVES)) for each in inspections]
    document = {
        "jobs": [as_json(report)],
        "made_at": made_at,
        "inspections": list(map(as_json, inspections)),
        "tails": list(map(as_json, tails)),
    }
    page = bundle_page.page(report, running=running, now=now, tails=tails, made_at=made_at)
    name = re.sub(r"[^\w.-]", "_", report.job, flags=re.ASCII).lstrip(".-") + time.strftime("-%Y-%m-%d_%H-%M-%S.zip")
    path = path / name if path and os.path.isdir(path) else path or Path(name)
    size = _write(path, {"index.html": page, "report.json": dumps(document) + "\n"})
    what = f"{count_text(len(report.incidents), 'incident')}, {size_text(size)}"
    click.echo(plain(f"Wrote {path} ({what}). Unzip it, and read index.html before you send it."))


def _own_secrets(flags: Mapping[str, Any]) -> Secrets:
    """The job's nodes have taken out theirs, unless they were of an earlier release. Ours are often the same."""
    token = ""
    with contextlib.suppress(click.ClickException):
        token = trust.token(flags, create=False)
    secrets = Secrets([token])
    secrets.learn_environment(os.environ)
    return secrets


def _fresh_tails(client: Client, report: Report) -> list[LogTail]:
    ranks = [*list(summarize(report).ranks.suspects)[:_MAX_SUSPECTS], 0]
    files = [file for rank in ranks for file in log_files.files_of(report.nodes, report.attempt, rank)]
    tails = []
    for file in log_files.distinct([*files, *log_files.files_of(report.nodes, report.attempt, 0, own_log=True)]):
        request = ReadLogRequest(job=report.id, attempt=report.attempt, rank=file.rank, stream=file.stream)
        request.bytes, request.redacted = _TAIL_BYTES, True
        try:
            trouble = (piece := client.read_log(request)).trouble
        except click.ClickException as error:
            trouble = error.format_message()
        if trouble:
            client.warn(f"left out {file.node}:{file.path}: {trouble}")
        else:
            tails.append(LogTail(file=file, text=piece.data.decode(errors="ignore")))
    return tails


def _own_log(report: Report, secrets: Secrets) -> list[LogTail]:
    """It is written without the job's secrets. A worker's file is not, and so is never read here."""
    for file in log_files.files_of(report.nodes, report.attempt, 0, own_log=True):
        if not (piece := log_reading.read_redacted(file, None, _TAIL_BYTES, secrets)).trouble:
            return [LogTail(file=file, text=piece.data.decode(errors="ignore"))]
    return []


def _hide(messages: list[Message], secrets: Secrets) -> None:
    """In two passes, since a value that one line gives away as a secret may stand bare in another."""
    texts = [each for message in messages for each in _texts(message)]
    for text in {text for text, _ in texts}:
        secrets.learn_text(text)
    hide = functools.cache(secrets.hide)
    for text, replace in texts:
        if hide(text) != text:
            replace(hide(text))


def _texts(message: Message) -> Iterator[tuple[str, Callable[[str], None]]]:
    """Every string in it, with the function that replaces it."""
    for field, value in message.ListFields():
        if isinstance(value, str):
            yield value, functools.partial(setattr, message, field.name)
        elif isinstance(value, Message):
            yield from _texts(value)
        elif field.type == field.TYPE_STRING:
            yield from ((text, functools.partial(value.__setitem__, index)) for index, text in enumerate(value))
        elif field.type == field.TYPE_MESSAGE:
            yield from (found for each in value for found in _texts(each))


def _write(path: Path, files: Mapping[str, str]) -> int:
    """Returns the size. The file is whole or not there, and replaces nothing but a bundle."""
    import zipfile  # The other commands should not pay for it.

    draft = path.parent / f".bundle-{new_id()}"
    try:
        if os.path.lexists(path) and not _is_bundle(path):
            raise OSError(0, "it exists, and is not a bundle")
        with zipfile.ZipFile(draft, "x", zipfile.ZIP_DEFLATED) as archive:
            archive.comment = _MARK
            for name, text in files.items():
                archive.writestr(name, text)
        return draft.replace(path).stat().st_size
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise click.ClickException(f"cannot write {path}: {error.strerror}. Give --output another file.") from None


def _is_bundle(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:  # A zip ends with its comment.
        file.seek(max(path.stat().st_size - len(_MARK), 0))
        return file.read() == _MARK
