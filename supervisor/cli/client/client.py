"""Finds the jobs that a command is about: by asking their supervisors, or in the history."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import click

from nccl_supervisor.proto.text import HOW_TO_SHARE_TOKEN, plain
from nccl_supervisor.proto.timeouts import CLIENT_CALL_S
from nccl_supervisor.proto.transport import Endpoint
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.supervisor.cli.client import local_jobs
from nccl_supervisor.supervisor.cli.flags import rendezvous, trust, values
from nccl_supervisor.supervisor.server.storage import history


@dataclass(frozen=True)
class _Source:
    """A supervisor to ask, and for which job."""

    endpoint: Endpoint
    only: str = ""  # The one job of that supervisor's that runs on this machine.


class Client:
    """Talks to the supervisor that --supervisor names, or to all that this machine's jobs have."""

    def __init__(self, flags: Mapping[str, Any]) -> None:
        self._flags = flags
        self._given = flags["supervisor"] and str(
            values.host_port("--supervisor", flags["supervisor"], rendezvous.DAEMON_PORT)
        )
        self.where = f"at {self._given}" if self._given else "on this machine"
        flag = f"{shlex.quote(f'--supervisor={self._given}')} " if self._given else ""
        self.how_to_start = f"Start one with: supervisor run {flag}train.py"
        self.no_job_text = f"No job is running {self.where}. {self.how_to_start}"
        # Told of a supervisor that does not answer, when others may.
        self.warn: Callable[[str], None] = lambda text: click.echo(f"supervisor: {plain(text)}", err=True)
        self._homes: dict[str, Endpoint] = {}  # By job id.

    def running(self, job: str, *, look: bool = True) -> list[Report]:
        reports = {}
        for endpoint, response in self._ask("GetStatus", pb.GetStatusRequest, job, without_look=not look):
            for report in response.jobs:
                reports[report.id] = report
                self._homes.setdefault(report.id, endpoint)
        return sorted(reports.values(), key=lambda report: report.started_at)

    def past(self, job: str) -> Report | None:
        """The newest, from a daemon's history or from this user's."""
        answers = self._ask("GetStatus", pb.GetStatusRequest, job, or_past=True)
        found = [report for _, response in answers for report in response.jobs]
        try:
            if not self._given and (own := history.History(history.default_folder()).latest(plain(job))):
                found.append(own)
        except history.HistoryError as error:
            if not found:
                raise click.ClickException(str(error)) from None
        return max(found, key=lambda report: report.started_at, default=None)

    def ending(self, job_id: str) -> Report | None:
        """The last report of a job that has ended, if one can be found."""
        # A supervisor inside a launcher ends with its job. It may have shared our history, whatever its address.
        with contextlib.suppress(history.HistoryError):
            if (own := history.History(history.default_folder()).latest(job_id)) and own.HasField("exit_status"):
                return own
        found = self.past(job_id)
        return found if found and found.HasField("exit_status") else None

    def past_names(self) -> list[str]:
        with contextlib.suppress(history.HistoryError):
            return [] if self._given else history.History(history.default_folder()).names()
        return []

    def inspections(self, job: str) -> list[pb.Inspection]:
        found = (each for _, response in self._ask("Inspect", pb.InspectRequest, job) for each in response.jobs)
        distinct = list({each.id: each for each in found}.values())
        if job and not distinct:
            raise click.UsageError(
                f"no job named {job} is running {self.where}. `supervisor incidents` has the evidence of past faults."
            )
        return distinct

    def inspections_with_reports(self, job: str) -> list[tuple[pb.Inspection, Report]]:
        """The report is empty if the attempt has ended in between."""
        inspections = self.inspections(job)  # First, so that its look serves the reports too.
        reports = {(each.id, each.attempt): each for each in self.running(job)} if inspections else {}
        return [(each, reports.get((each.id, each.attempt), Report())) for each in inspections]

    def control(self, job: str, request: pb.ControlRequest) -> Report:
        reports = self.running(job)
        self.expect_one(job, reports)
        request.job = reports[0].id
        self._call("Control", [(self._homes[request.job], request)], strict=True)
        return reports[0]

    def expect_one(self, job: str, found: Sequence[Report | pb.Inspection]) -> None:
        if not found:
            raise click.UsageError(f"no job {f'named {job} ' * bool(job)}is running {self.where}.")
        if len(found) > 1:
            choices = ", ".join(f"{each.job} ({each.id})" for each in found[:8])
            raise click.UsageError(f"several jobs are running. Give the name or id of one: {choices}")

    def unknown_job(self, job: str) -> click.UsageError:
        return click.UsageError(f"no job named {job} is known {self.where}. `supervisor status` lists those that run.")

    def _sources(self) -> list[_Source]:
        if self._given:
            return [_Source(trust.endpoint(self._given, self._flags))]
        sources = [_Source(Endpoint(address)) for address in local_jobs.addresses()]
        for pointer in local_jobs.pointers():
            files = {name: self._flags[name] or getattr(pointer, name) for name in ("token_file", "tls_ca")}
            sources.append(_Source(trust.endpoint(pointer.supervisor, files), pointer.job))
        return list(dict.fromkeys(sources))

    def _ask(self, method: str, request_type: Any, job: str, **fields: Any) -> list[tuple[Endpoint, Any]]:
        requests = [(each.endpoint, request_type(job=plain(job) or each.only, **fields)) for each in self._sources()]
        return self._call(method, requests, strict=bool(self._given)) if requests else []

    def _call(self, method: str, requests: list[tuple[Endpoint, Any]], *, strict: bool) -> list[tuple[Endpoint, Any]]:
        from concurrent.futures import ThreadPoolExecutor

        # Not on this thread: a KeyboardInterrupt in the midst of gRPC's code leaves a channel that never closes.
        caller = ThreadPoolExecutor(1)
        responses = caller.submit(self._call_all, method, requests, strict=strict)
        caller.shutdown(wait=False)
        return responses.result()

    def _call_all(
        self, method: str, requests: list[tuple[Endpoint, Any]], *, strict: bool
    ) -> list[tuple[Endpoint, Any]]:
        import grpc  # A tenth of a second, which `--help` need not spend.

        from nccl_supervisor.proto.v1.supervisor_pb2_grpc import SupervisorStub

        responses = []
        with contextlib.ExitStack() as channels:
            calls = []
            for endpoint, request in requests:
                function = getattr(SupervisorStub(channels.enter_context(endpoint.channel(grpc))), method)
                calls.append((endpoint, function.future(request, timeout=CLIENT_CALL_S, metadata=endpoint.metadata)))
            for endpoint, call in calls:
                try:
                    responses.append((endpoint, call.result()))
                except grpc.RpcError:
                    self._complain(endpoint, call.code().name, call.details(), strict=strict)
        return responses

    def _complain(self, endpoint: Endpoint, code: str, details: str, *, strict: bool) -> None:
        text = {
            "UNAUTHENTICATED": f"{_token_trouble(endpoint)}. {HOW_TO_SHARE_TOKEN}",
            "FAILED_PRECONDITION": details,
            "NOT_FOUND": details,
            "INVALID_ARGUMENT": f"the supervisor at {endpoint.target} is of an earlier release, without that command",
        }.get(code, f"the supervisor at {endpoint.target} does not answer: {details}")
        if strict:
            raise click.UsageError(text) if code == "UNAUTHENTICATED" else click.ClickException(text)
        if endpoint in (source.endpoint for source in self._sources()):  # Otherwise its job has just ended.
            self.warn(text)


def _token_trouble(endpoint: Endpoint) -> str:
    where = f"the supervisor at {endpoint.target}"
    return f"{where} has another token" if endpoint.token else f"no token was given, and {where} needs one"
