"""Finds the jobs that a command is about: by asking their supervisors, or in the history."""

from __future__ import annotations

import contextlib
import functools
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import click

from nccl_supervisor.proto.text import HOW_TO_SHARE_TOKEN, plain
from nccl_supervisor.proto.timeouts import CLIENT_CALL_S
from nccl_supervisor.proto.transport import Endpoint
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.node_record_pb2 import LogPiece, ReadLogRequest
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.supervisor.cli.client import local_jobs, names
from nccl_supervisor.supervisor.cli.flags import rendezvous, trust, values
from nccl_supervisor.supervisor.server.listing import entry_of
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
        # Told, once, of a supervisor or a history that cannot be read when others may.
        self.warn: Callable[[str], None] = functools.cache(_say)
        self._homes: dict[str, Endpoint] = {}  # By job id.
        self._history = None if self._given else history.History(history.default_folder())
        self._troubles: dict[str, None] = {}  # Of any history, in order, until they are told.
        self._meanings: dict[str, pb.JobEntry | None] = {}  # Of what was typed, if no running job has that name.

    def running(self, job: str, *, look: bool = True) -> list[Report]:
        """The oldest first. Only a whole name, or none, can mean several."""
        reports = self._running(job, look=look)
        if job and not reports:
            meant = self._meanings[job] = names.meant(plain(job), self.known())
            return self._running(meant.id, look=look) if meant and meant.running else []
        # A job whose launchers were killed lingers on a daemon, beside the one that was submitted in its place.
        return (_reachable(reports) or reports) if job else reports

    def past(self, job: str) -> Report | None:
        """The newest, from a daemon's history or from this user's. Call it after `running`."""
        meant = self._meanings.get(job)
        answers = self._ask("GetStatus", pb.GetStatusRequest, meant.id if meant else job, or_past=True)
        found = [report for _, response in answers for report in response.jobs]
        self._note_troubles(answers)
        if self._history:
            try:
                found += filter(None, [self._history.latest(meant.id if meant else plain(job))])
            except history.HistoryError as error:
                self._troubles = {str(error): None} | self._troubles
            self._troubles |= dict.fromkeys(self._history.troubles())
        self.tell_of_history(found=bool(found))
        return max(found, key=lambda report: report.started_at, default=None)

    def report(self, job: str) -> tuple[Report, bool]:
        """That of one job, and whether it is running. With no name: the one that runs, or else the last."""
        if reports := self.running(job, look=False):
            return self._one_of(job, reports), True
        if past := self.past(job):
            return past, False
        raise self.unknown_job(job) if job else click.UsageError(f"no job has run {self.where}. {self.how_to_start}")

    def known(self, *, described: int = 0) -> list[pb.JobEntry]:
        """Running and past jobs, the newest first. So many of the past ones come with their outcome and cost."""
        found = self._listed_by_supervisors(described)
        if self._history:
            found += self._history.listing(described and described + sum(job.running for job in found))
            self._troubles |= dict.fromkeys(self._history.troubles())
        found.sort(key=lambda job: (job.running, job.described, job.updated_at))  # Of two copies, the last counts.
        return sorted({job.id: job for job in found}.values(), key=lambda job: -job.started_at)

    def tell_of_history(self, *, found: bool) -> None:
        """What could not be read may be what was asked for, so without a find it is an error."""
        troubles, self._troubles = list(self._troubles), {}
        if troubles and not found:
            raise click.ClickException(troubles[0])
        for trouble in troubles:
            self.warn(trouble)

    def ending(self, job_id: str) -> Report | None:
        """The last report of a job that has ended, if one can be found."""
        # A supervisor inside a launcher ends with its job. It may have shared our history, whatever its address.
        with contextlib.suppress(history.HistoryError):
            if (own := history.History(history.default_folder()).latest(job_id)) and own.HasField("exit_status"):
                return own
        found = self.past(job_id)
        return found if found and found.HasField("exit_status") else None

    def inspections(self, job: str) -> list[pb.Inspection]:
        wanted = [report.id for report in self.running(job, look=False)] if job else [""]
        answers = [answer for each in wanted for answer in self._ask("Inspect", pb.InspectRequest, each)]
        distinct = list({each.id: each for _, response in answers for each in response.jobs}.values())
        if job and not distinct:
            raise click.UsageError(f"{self._not_running(job)} `supervisor incidents` has the evidence of past faults.")
        return distinct

    def inspections_with_reports(self, job: str) -> list[tuple[pb.Inspection, Report]]:
        """The report is empty if the attempt has ended in between."""
        inspections = self.inspections(job)  # First, so that its look serves the reports too.
        reports = {(each.id, each.attempt): each for each in self.running(job)} if inspections else {}
        return [(each, reports.get((each.id, each.attempt), Report())) for each in inspections]

    def one_running(self, job: str) -> Report:
        if not (reports := self.running(job, look=False)):
            raise click.UsageError(self._not_running(job))
        return self._one_of(job, reports)

    def control(self, job: str, request: pb.ControlRequest) -> Report:
        report = self.one_running(job)
        request.job = report.id
        self._call("Control", [(self._homes[report.id], request)], strict=True)
        return report

    def read_log(self, request: ReadLogRequest) -> LogPiece:
        """Of a job that `running` has found."""
        [(_, piece)] = self._call("ReadLog", [(self._homes[request.job], request)], strict=True)
        assert isinstance(piece, LogPiece)
        return piece

    def unknown_job(self, job: str) -> click.UsageError:
        return click.UsageError(f"no job named {job} is known {self.where}. `supervisor jobs` lists those that are.")

    def _running(self, job: str, *, look: bool) -> list[Report]:
        reports = {}
        for endpoint, response in self._ask("GetStatus", pb.GetStatusRequest, job, without_look=not look):
            for report in response.jobs:
                reports[report.id] = report
                self._homes.setdefault(report.id, endpoint)
        return sorted(reports.values(), key=lambda report: report.started_at)

    def _one_of(self, job: str, reports: list[Report]) -> Report:
        reports = _reachable(reports) or reports
        if len(reports) > 1 and not job:
            choices = ", ".join(f"{each.job} ({each.id})" for each in reports[:8])
            raise click.UsageError(f"several jobs are running. Give the name or id of one: {choices}")
        return reports[-1]

    def _not_running(self, job: str) -> str:
        past = f" Job {meant.job} is in the history." if (meant := self._meanings.get(job)) else ""
        return f"no job {f'named {job} ' * bool(job)}is running {self.where}.{past}"

    def _listed_by_supervisors(self, described: int) -> list[pb.JobEntry]:
        sources = self._sources()
        # A daemon that a job of this machine points to has other people's jobs too, and a prefix must not mean those.
        requests = [(each.endpoint, pb.ListJobsRequest(described=described)) for each in sources if not each.only]
        answers = self._call("ListJobs", requests, strict=bool(self._given)) if requests else []
        self._note_troubles(answers)
        found = [job for _, response in answers if response for job in response.jobs]
        earlier = [endpoint.target for endpoint, response in answers if response is None]
        if earlier and described and self._given:
            self._troubles[f"the supervisor at {earlier[0]} is of an earlier release, and lists no past jobs"] = None
        if earlier or any(each.only for each in sources):
            found += [entry_of(report, running=True) for report in self._running("", look=False)]
        return found

    def _note_troubles(self, answers: list[tuple[Endpoint, Any]]) -> None:
        self._troubles |= {
            trouble: None for _, response in answers if response for trouble in response.history_troubles
        }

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
                    if method == "ListJobs" and call.code() == grpc.StatusCode.UNIMPLEMENTED:
                        responses.append((endpoint, None))  # It is of an earlier release.
                    else:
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


def _say(text: str) -> None:
    click.echo(f"supervisor: {plain(text)}", err=True)


def _reachable(reports: list[Report]) -> list[Report]:
    return [report for report in reports if not entry_of(report, running=True).deserted]
