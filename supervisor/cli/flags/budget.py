"""The flags that say when a job is restarted, besides --max-restarts."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import click

from nccl_supervisor.proto.transport import MAX_RESTARTS
from nccl_supervisor.proto.v1.supervisor_pb2 import JobSpec
from nccl_supervisor.supervisor.cli.flags.values import Count, Duration, is_off, our_flag


class _CountOrOff(Count):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return None if is_off(value) else super().convert(value, param, ctx)


def _statuses(_context: click.Context, _flag: click.Parameter, text: str | None) -> list[int]:
    words = [] if text is None or is_off(text) else list(filter(None, re.split(r"[,\s]+", text)))
    if odd := [word for word in words if not (re.fullmatch(r"[0-9]{1,3}", word) and 0 < int(word) < 256)]:
        raise click.BadParameter(f"{odd[0]!r} is no exit status of a failure. Give numbers from 1 to 255, like 64,78.")
    return sorted(set(map(int, words)))


FLAGS = [
    our_flag(
        "renew-after",
        "Give back the restarts used once an attempt has trained for this long.  [default: off]",
        type=Duration(can_be_off=True),
    ),
    our_flag(
        "max-repeats",
        "Fail once the same failure has come this often in a row, with no progress between.  [default: off]",
        type=_CountOrOff(2, MAX_RESTARTS),
        metavar="N",
    ),
    our_flag(
        "no-restart-status",
        "Fail at once, and with that status, if a rank exits with one of these, such as 64,78.  [default: off]",
        metavar="STATUSES",
        callback=_statuses,
    ),
    our_flag(
        "max-backoff",
        "The longest pause between attempts that keep failing.  [default: 30s]",
        type=Duration(allow_zero=True, can_be_off=True),
        default=30,
    ),
]


def add_to(spec: JobSpec, flags: Mapping[str, Any]) -> None:
    spec.MergeFrom(
        JobSpec(
            max_restarts=flags["max_restarts"],
            renew_after_s=flags["renew_after"],
            max_repeats=flags["max_repeats"],
            no_restart_statuses=flags["no_restart_status"],
            max_backoff_s=flags["max_backoff"],
        )
    )


def remarks(spec: JobSpec) -> Iterator[str]:
    for flag, value in (("--renew-after", spec.renew_after_s), ("--max-repeats", spec.max_repeats)):
        if value and not spec.max_restarts:
            yield f"{flag} has no effect without --max-restarts"
