"""The types of value that flags take."""

from __future__ import annotations

import os
import re
import signal
from typing import Any

import click

from nccl_supervisor.agent.launched.launch import Streams
from nccl_supervisor.supervisor.cli.flags.variables import Origins
from nccl_supervisor.supervisor.cli.launch.addresses import HostPort

_NUMBER = r"(?:\d+(?:\.\d*)?(?:e[+-]?\d+)?|\.\d+)"
_UNITS = {
    0.001: "ms msec msecs millisecond milliseconds",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86_400: "d day days",
}
_UNIT_S = {name: size for size, names in _UNITS.items() for name in names.split()}
_DURATION_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_SLURM_TIME = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")
_MAX_DURATION_S = 1e9
_OFF = ("off", "none", "never", "no", "false")  # YAML turns an unquoted `off` into `false`.
_PATHS = ("FILE", "DIR", "PATH")
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])i?b?|(b))?")
_MAX_SIZE = 1 << 60


class Setting(click.Option):
    """A flag that a variable can give too. Its value loses the spaces around it, and a path has its `~` expanded."""

    def type_cast_value(self, ctx: click.Context, value: Any) -> Any:
        is_from_variable = self.resolve_envvar_value(ctx) is not None and value == self.value_from_envvar(ctx)
        if is_from_variable and (origins := ctx.find_object(Origins)):
            names = [self.envvar] if isinstance(self.envvar, str) else self.envvar or []
            origins.note(self.opts[-1], next(filter(os.environ.get, names)))
        if isinstance(value, str):
            value = value.rstrip("\r\n") if self.metavar in ("TEXT", "TEXTS") else value.strip()
            value = os.path.expanduser(value) if self.metavar in _PATHS else value
        return super().type_cast_value(ctx, value)


def our_flag(name: str, text: str, **settings: Any) -> click.Option:
    return Setting([f"--{name}"], help=text, envvar=f"NCCL_SUPERVISOR_{name.upper().replace('-', '_')}", **settings)


def is_off(value: object) -> bool:
    return str(value).strip().lower() in _OFF


def seconds(text: str) -> float | None:
    """None also for what could mean two things, such as `1:30` or `1h30`."""
    text = text.strip().lower()
    parts = _DURATION_PART.findall(text)
    sizes = [_UNIT_S.get(unit, 0) for _, unit in parts]
    if re.fullmatch(_NUMBER, text):
        total_s = float(text)
    elif clock := _SLURM_TIME.fullmatch(text):
        total_s = sum(float(count or 0) * _UNIT_S[unit] for count, unit in zip(clock.groups(), "dhms", strict=True))
    elif parts and not _DURATION_PART.sub("", text) and all(sizes) and sizes == sorted(set(sizes), reverse=True):
        total_s = sum(float(count) * size for (count, _), size in zip(parts, sizes, strict=True))
    else:
        return None
    return min(total_s, _MAX_DURATION_S)


class Duration(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """A flag's value in seconds. If it `can_be_off`, `off` gives None, or 0 where that is allowed."""

    name = "duration"

    def __init__(self, *, allow_zero: bool = False, can_be_off: bool = False) -> None:
        self._allow_zero = allow_zero
        self._can_be_off = can_be_off

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float | None:
        if is_off(value):
            if self._can_be_off:
                return 0.0 if self._allow_zero else None
            self.fail("it cannot be turned off. Give a duration, which may be as long as 1000h.", param, ctx)
        if (duration_s := seconds(str(value))) is None:
            cure = "Give seconds, or numbers with units: 90s, 5min, 1h30m."
            self.fail(f"{value!r} is not a duration. {cure}", param, ctx)
        if duration_s == 0 and not self._allow_zero:
            cure = "give `off`" if self._can_be_off else "give a long one, such as 1000h"
            self.fail(f"it must be longer than 0. To turn it off, {cure}.", param, ctx)
        return duration_s


class Word(click.Choice):  # type: ignore[type-arg, unused-ignore]
    """A flag's value that is one of a few words, in any case."""

    def __init__(self, *words: str) -> None:
        super().__init__(words, case_sensitive=False)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert("off" if is_off(value) and "off" in self.choices else value, param, ctx)


class Size(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """A flag's value in bytes. As for Docker and Slurm, 1G is 1024M however it is spelled."""

    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        found = _SIZE.fullmatch("0" if is_off(value) else str(value).strip().lower())
        if not found or not (found[2] or found[3] or float(found[1]) == 0):
            self.fail(f"{value!r} is not a size. Give a number with a unit, such as 512M or 64G, or 0.", param, ctx)
        return int(min(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "), _MAX_SIZE))


class Count(click.IntRange):
    """A flag's value that is a whole number within a range."""

    name = "whole number"


def node_range(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*(\d+)(?:\s*:\s*(\d+))?\s*", text)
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
    if not re.fullmatch(r"\d+:[0-3](, *\d+:[0-3])*", text):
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


def signals(text: str) -> list[signal.Signals]:
    chosen: list[signal.Signals] = []
    for name in filter(None, map(str.strip, text.split(","))):
        known = (each for each in signal.Signals if name.upper() in (each.name, each.name[3:], str(each.value)))
        number = signal.Signals.__members__.get(name) or next(known, None)
        if number is None or number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGPIPE):
            raise click.UsageError(
                f"--signals-to-handle: {name} is no signal to stop on. Give names like SIGTERM,SIGINT."
            )
        chosen.append(number)
    return chosen
