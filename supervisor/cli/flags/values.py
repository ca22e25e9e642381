"""The types of value that flags take."""

from __future__ import annotations

import re
import signal
from typing import Any

import click

from nccl_supervisor.agent.launched.launch import Streams
from nccl_supervisor.supervisor.cli.launch.addresses import HostPort

_DURATION = re.compile(r"(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+) ?([smh]?)")
_UNIT_S = {"": 1, "s": 1, "m": 60, "h": 3600}
_MAX_DURATION_S = 1e9
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) ?(?:([kmgt])i?b?|(b))?")
_MAX_SIZE = 1 << 60


def our_flag(name: str, text: str, **settings: Any) -> click.Option:
    return click.Option(
        [f"--{name}"], help=text, envvar=f"NCCL_SUPERVISOR_{name.upper().replace('-', '_')}", **settings
    )


def seconds(text: str) -> float | None:
    found = _DURATION.fullmatch(text.strip().lower())
    return min(float(found[1]) * _UNIT_S[found[2]], _MAX_DURATION_S) if found else None


class Duration(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """A flag's value in seconds, given as a number with or without a unit."""

    name = "duration"

    def __init__(self, *, allow_zero: bool = False) -> None:
        self._allow_zero = allow_zero

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if (duration_s := seconds(str(value))) is None:
            self.fail(f"{value!r} is not a duration. Give seconds, or a number with a unit: 90s, 5m, 2h.", param, ctx)
        if duration_s == 0 and not self._allow_zero:
            self.fail("it must be longer than 0. To turn it off, give a long one, such as 1000h.", param, ctx)
        return duration_s


class Size(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """A flag's value in bytes. As for Docker and Slurm, 1G is 1024M however it is spelled."""

    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        found = _SIZE.fullmatch(str(value).strip().lower())
        if not found or not (found[2] or found[3] or float(found[1]) == 0):
            self.fail(f"{value!r} is not a size. Give a number with a unit, such as 512M or 64G, or 0.", param, ctx)
        return int(min(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "), _MAX_SIZE))


class Count(click.IntRange):
    """A flag's value that is a whole number within a range."""

    name = "whole number"


def node_range(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d+)(?::(\d+))?\s*", text)
    if not found or not 0 < int(found[1]) <= int(found[2] or found[1]):
        raise click.UsageError(f"--nnodes={text}: give a number from 1 up, or MIN:MAX with MIN not above MAX.")
    return int(found[1]), int(found[2] or found[1])


def host_port(flag: str, text: str, default_port: int) -> HostPort:
    found = re.fullmatch(r"(?:\[([0-9a-fA-F:.%\w]+)\]|([\w.-]+))(?::(\d+))?", text.strip())
    if not found or int(found[3] or 0) > 65535:
        raise click.UsageError(f"{flag}={text}: give HOST:PORT, with an IPv6 address in brackets.")
    return HostPort(found[1] or found[2], int(found[3]) if found[3] else default_port)


def streams_by_rank(flag: str, text: str, workers: int) -> dict[int, Streams]:
    if re.fullmatch(r"[0-3]", text):
        return dict.fromkeys(range(workers), Streams(int(text)))
    if not re.fullmatch(r"\d+:[0-3](,\d+:[0-3])*", text):
        raise click.UsageError(
            f"{flag}={text}: give 0 (none), 1 (stdout), 2 (stderr), 3 (both), or pairs like 0:1,1:2."
        )
    return {int(rank): Streams(int(which)) for rank, which in (pair.split(":") for pair in text.split(","))}


def local_ranks(text: str) -> frozenset[int] | None:
    if text and not re.fullmatch(r"\s*\d+\s*(,\s*\d+\s*)*", text):
        raise click.UsageError(f"--local-ranks-filter={text}: give local ranks with commas between them, like 0,1,2.")
    return frozenset(map(int, text.split(","))) if text else None


def filters(text: str) -> list[str]:
    """Separated by commas. A doubled comma is one that belongs to a filter."""
    return [item.replace("\0", ",") for item in text.replace(",,", "\0").split(",")] if text else []


def signals(text: str) -> set[signal.Signals]:
    chosen: set[signal.Signals] = set()
    for name in filter(None, map(str.strip, text.split(","))):
        number = signal.Signals.__members__.get(name)
        if number is None or number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGPIPE):
            raise click.UsageError(
                f"--signals-to-handle: {name} is no signal to stop on. Give names like SIGTERM,SIGINT."
            )
        chosen.add(number)
    return chosen
