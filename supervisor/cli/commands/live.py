"""`status --watch`: a full screen in a terminal, one frame after another in a pipe."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from nccl_supervisor.proto.text import count_text, plain
from nccl_supervisor.supervisor.cli.client.as_json import as_json
from nccl_supervisor.supervisor.cli.client.following import Follower, Poll
from nccl_supervisor.supervisor.view.terminal import display, status_view
from nccl_supervisor.supervisor.view.terminal.display import Line

if TYPE_CHECKING:
    from rich.console import Console

_REPAINT_S = 0.5  # For a new size of the window, and over whatever was typed.
_LEAST_JOB_HEIGHT = 3


def watch(follower: Follower, *, in_json: bool) -> None:
    poll = follower.poll()
    if in_json or not sys.stdout.isatty() or os.environ.get("TERM", "dumb") in ("dumb", "unknown"):
        _print_frames(follower, poll, in_json=in_json)
    else:
        _fill_screen(follower, poll)


def screenful(poll: Poll, *, width: int, height: int) -> list[Line]:
    """The jobs share the height."""
    lines = [Line(problem, "red") for problem in poll.problems[:1]]
    shown = poll.reports[: max((height - len(lines) - 1) // _LEAST_JOB_HEIGHT, 1)]
    hidden = len(poll.reports) - len(shown)
    for index, report in enumerate(shown):
        lines += [Line()] * bool(index)
        share = (height - bool(hidden) - len(lines)) // (len(shown) - index)
        lines += status_view.fitted(report, running=report.id not in poll.unanswered, width=width, height=max(share, 1))
    if hidden:
        lines.append(Line(f"and {count_text(hidden, 'more job')}: give a name to watch one", "dim"))
    return lines[:height]


def _frame(follower: Follower, poll: Poll) -> list[Line]:
    jobs = [
        status_view.lines(report, running=report.id not in poll.unanswered, width=display.width())
        for report in poll.reports
    ]
    problems = [Line(problem, "red") for problem in poll.problems]
    return display.paragraphs([problems, *(jobs or [[Line(follower.client.no_job_text)]])])


def _print_frames(follower: Follower, poll: Poll, *, in_json: bool) -> None:
    while True:
        if in_json:
            jobs = [as_json(report) for report in poll.reports]
            click.echo(
                json.dumps({"jobs": jobs, "at": poll.at, "unanswered": poll.unanswered, "problems": poll.problems})
            )
        else:
            display.show([Line(f"--- {display.clock_text(poll.at)}"), *_frame(follower, poll)])
        if poll.is_last:
            return
        time.sleep(follower.pause_s(poll))
        poll = follower.poll()


def _fill_screen(follower: Follower, poll: Poll) -> None:
    from rich.console import Console

    console = Console()
    try:
        with _own_screen(console):
            while not poll.is_last:
                _paint_until_due(console, follower, poll)
                poll = follower.poll()
    finally:
        display.show(_frame(follower, poll))  # What was on the screen has gone with it.


def _paint_until_due(console: Console, follower: Follower, poll: Poll) -> None:
    from rich.control import Control
    from rich.screen import Screen
    from rich.text import Text

    due_at = time.monotonic() + follower.pause_s(poll)
    size, lines = None, []
    while True:
        if size != console.size:
            size = console.size
            lines = screenful(poll, width=size.width, height=max(size.height - 1, 1)) or _frame(follower, poll)
            lines += [Line()] * (size.height - 1 - len(lines))
        left_s = max(due_at - time.monotonic(), 0)
        footer = Line(f"as of {display.clock_text(poll.at, date=False)}; next in {left_s:.0f} s; Ctrl-C quits", "dim")
        texts = (Text(plain(line.text), line.style, no_wrap=True, overflow="ellipsis") for line in (*lines, footer))
        console.print(Control.home(), Screen(*texts), end="")
        if not left_s:
            return
        time.sleep(min(left_s, _REPAINT_S))


@contextlib.contextmanager
def _own_screen(console: Console) -> Iterator[None]:
    """The shell gets its screen and cursor back however we end, and while we are suspended."""

    def take(taken: bool) -> None:
        console.set_alt_screen(taken)
        console.show_cursor(not taken)

    def suspend(*_: object) -> None:
        take(False)
        os.kill(os.getpid(), signal.SIGSTOP)
        take(True)

    for ending in (signal.SIGTERM, signal.SIGQUIT):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    signal.signal(signal.SIGTSTP, suspend)
    try:
        take(True)
        yield
    finally:
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        take(False)
