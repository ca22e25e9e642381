"""A worker's output as lines of text."""

from __future__ import annotations

import click

from nccl_supervisor.proto.v1.node_record_pb2 import LogFile


def title(file: LogFile, attempt: int) -> str:
    if file.stream == LogFile.LAUNCHER:
        what = "the launcher's log"
    elif file.shared:
        what = f"the launcher's output, with that of rank {file.rank}"
    else:
        what = f"rank {file.rank}, attempt {attempt}, {'stderr' if file.stream == LogFile.STDERR else 'stdout'}"
    return f"{what}: {file.node}:{file.path}"


def text_lines(text: str) -> list[str]:
    """Without colours, and with only the last state of a progress bar. Other control characters are left to `plain`."""
    lines = click.unstyle(text).removesuffix("\n").split("\n") if text else []
    return [line.rstrip("\r").rpartition("\r")[2].expandtabs() for line in lines]
