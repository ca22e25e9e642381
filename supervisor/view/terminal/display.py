"""What the commands that print for people have in common.

A view is a list of lines. Whatever a line holds, it reaches the terminal as text: only its style makes escapes.
"""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import click

from nccl_supervisor.proto.text import plain

_GAP = "  "


class Line(NamedTuple):
    """One line of a view, with its style."""

    text: str = ""
    style: str = ""  # One of rich's.


def show(lines: Iterable[Line]) -> None:
    if not sys.stdout.isatty():
        click.echo(as_text(lines))
        return
    from rich.console import Console
    from rich.text import Text

    # The terminal does the wrapping, so that a long path can be copied in one piece.
    Console().print(Text("\n").join(Text(plain(line.text), line.style) for line in lines), soft_wrap=True)


def as_text(lines: Iterable[Line]) -> str:
    return "\n".join(plain(line.text) for line in lines)


def width() -> int | None:
    """A pipe has none, and grep wants whole lines."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def indented(lines: Iterable[Line]) -> list[Line]:
    return [Line(line.text and _GAP + line.text, line.style) for line in lines]


def paragraphs(blocks: Iterable[Sequence[Line]]) -> list[Line]:
    """The blocks that hold anything, with an empty line between them."""
    return [line for block in blocks if block for line in (Line(), *block)][1:]


def table(
    headers: Sequence[str],
    rows: Iterable[tuple[Sequence[str], str]],
    *,
    width: int | None = None,
    expendable: Sequence[str] = (),
) -> list[Line]:
    """Each row comes with its style. To fit the width, the `expendable` columns are left out, in that order."""
    styled = [([plain(cell) for cell in cells], style) for cells, style in [(headers, "bold"), *rows]]
    widths = {index: max(len(cells[index]) for cells, _ in styled) for index in range(len(headers))}
    for header in expendable:
        if width is not None and sum(widths.values()) + len(_GAP) * (len(widths) - 1) > width:
            del widths[headers.index(header)]
    return [
        Line(_GAP.join(cells[index].ljust(size) for index, size in widths.items()).rstrip(), style)
        for cells, style in styled
    ]


def clock_text(unix_time: float, *, date: bool = True, zone: bool = False) -> str:
    try:
        return time.strftime("%Y-%m-%d " * date + "%H:%M:%S" + " %z" * zone, time.localtime(unix_time))
    except (ValueError, OverflowError, OSError):  # A damaged history may hold any number.
        return "?"
