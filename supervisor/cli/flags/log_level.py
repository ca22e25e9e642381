"""`--log-level`."""

from __future__ import annotations

import logging
from collections.abc import Callable

import click

from nccl_supervisor.supervisor.cli.flags.values import our_flag

_LOGGER = logging.getLogger("nccl_supervisor")

FLAG = our_flag(
    "log-level",
    "debug adds each event that the supervisor and the agent handle, and each action that follows.",
    type=click.Choice(["info", "debug"], case_sensitive=False),
    default="info",
    show_default=True,
    expose_value=False,
    callback=lambda _context, _flag, level: _LOGGER.setLevel(level.upper()),
)


class _Handler(logging.Handler):
    """Hands each line to a console, which never blocks."""

    def __init__(self, say: Callable[[str], None]) -> None:
        super().__init__()
        self._say = say

    def emit(self, record: logging.LogRecord) -> None:
        self._say(self.format(record))


def write_to(say: Callable[[str], None]) -> None:
    handler = _Handler(say)
    handler.setFormatter(logging.Formatter("debug %(asctime)s.%(msecs)03d %(message)s", "%H:%M:%S"))
    _LOGGER.addHandler(handler)
