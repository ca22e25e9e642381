"""What the commands that print for people have in common."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Sequence

from nccl_supervisor.proto.text import count_text, plain
from nccl_supervisor.proto.v1.report_pb2 import Report

_PIPE_WIDTH = 10_000  # A pipe has no width, and grep wants whole lines.


def print_table(headers: Sequence[str], rows: Iterable[tuple[Sequence[str], str]]) -> None:
    """Each row comes with a rich style. Cells are never read as markup."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        table.add_column(header, overflow="fold")
    for cells, style in rows:
        table.add_row(*(Text(plain(cell)) for cell in cells), style=style)
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def clock_text(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time))


def headline(report: Report, *, running: bool) -> str:
    state = Report.State.Name(report.state).lower()
    if not running and not report.HasField("exit_status"):
        state = f"last seen {state}"
    parts = [
        f"job {report.job}: {state}",
        f"attempt {report.attempt}",
        f"{count_text(report.max_restarts - report.restarts, 'restart')} left",
        f"started {clock_text(report.started_at)}",
    ]
    if report.error_handling:
        parts.append(f"NCCL error handling: {report.error_handling}")
    return plain(", ".join(parts))
