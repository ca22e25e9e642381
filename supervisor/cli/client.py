"""Finds the jobs that a command is about: by asking their supervisors, or in the history."""

from __future__ import annotations

import contextlib
from typing import Any

import click

from nccl_supervisor.proto.text import plain
from nccl_supervisor.proto.transport import CLIENT_OPTIONS
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.supervisor.cli import local_jobs
from nccl_supervisor.supervisor.server import history

HOW_TO_START = "Start one with: supervisor run --nproc-per-node=gpu train.py"

_TIMEOUT_S = 5.0


def running_reports(job: str) -> list[Report]:
    responses = _ask("GetStatus", pb.GetStatusRequest(job=plain(job)))
    return sorted((report for response in responses for report in response.jobs), key=lambda report: report.started_at)


def inspections(job: str) -> list[pb.Inspection]:
    return [found for response in _ask("Inspect", pb.InspectRequest(job=plain(job))) for found in response.jobs]


def past_report(job: str) -> Report | None:
    try:
        return history.History(history.default_path()).latest(plain(job))
    except history.HistoryError as error:
        raise click.ClickException(str(error)) from None


def unknown_job(job: str) -> click.UsageError:
    return click.UsageError(f"no job named {job} is known on this machine. `supervisor status` lists those that run.")


def _ask(method: str, request: object) -> list[Any]:
    if not (addresses := local_jobs.addresses()):
        return []

    import grpc  # A tenth of a second, which `--help` need not spend.

    from nccl_supervisor.proto.v1.supervisor_pb2_grpc import SupervisorStub

    responses = []
    with contextlib.ExitStack() as channels:
        calls = {}
        for address in addresses:
            channel = channels.enter_context(grpc.insecure_channel(address, options=CLIENT_OPTIONS))
            calls[address] = getattr(SupervisorStub(channel), method).future(request, timeout=_TIMEOUT_S)
        for address, call in calls.items():
            try:
                responses.append(call.result())
            except grpc.RpcError:
                if address in local_jobs.addresses():  # Otherwise it has just ended.
                    click.echo(f"supervisor: the job at {address} does not answer. Is it suspended?", err=True)
    return responses
