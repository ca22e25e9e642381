"""/metrics. A job has the same few dozen series whatever its size, and no label holds text from a worker."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from nccl_supervisor.proto.v1.report_pb2 import Incident, RankStatus, Report
from nccl_supervisor.supervisor.view.web.board import Entry

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PREFIX = "nccl_supervisor_"
_JOB = "job_name"  # Prometheus keeps `job` for the scrape's target.
_ENDED_SHOWN_S = 3600.0  # An alert on a failed job ends with its series.

_GAUGES: dict[str, tuple[str, Callable[[Entry], float]]] = {
    "training": ("1 from when every rank has been through a collective, until a fault.", lambda job: job.training),
    "restarts_used": ("How many of --max-restarts are used.", lambda job: job.report.restarts),
    "restarts_allowed": ("The job's --max-restarts.", lambda job: job.report.max_restarts),
    # Not counters: once a hang is found, the time since it began moves from the first to the second.
    "training_seconds": ("Time spent training.", lambda job: job.report.training_s),
    "lost_seconds": ("Time lost to incidents.", lambda job: job.report.lost_s),
    "longest_wait_seconds": ("Age of the longest wait for a rank, or 0.", lambda job: job.report.longest_wait_s),
    "hold_seconds": ("How much longer an operator's hold lasts, or 0.", lambda job: job.report.held_s),
    "spare_nodes": ("Nodes that wait for a place.", lambda job: len(job.report.spares)),
    "ranks_with_unwatched_groups": (
        "Ranks that have a process group which we cannot read.",
        lambda job: len({rank for each in job.report.unwatched_groups for rank in each.ranks}),
    ),
}


def exposition(entries: Sequence[Entry]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Jobs(entries))
    return generate_latest(registry)


class _Jobs(Collector):
    def __init__(self, entries: Sequence[Entry]) -> None:
        # Of several jobs with one name the last counts, since Prometheus refuses a series that comes twice.
        self._jobs = {each.report.job: each for each in entries if not each.ended or each.age_s < _ENDED_SHOWN_S}

    def collect(self) -> Iterator[Metric]:
        state = GaugeMetricFamily(f"{_PREFIX}state", "1 for the state that the job is in.", labels=[_JOB, "state"])
        ranks = GaugeMetricFamily(f"{_PREFIX}ranks", "Ranks in each state.", labels=[_JOB, "state"])
        attempts = CounterMetricFamily(f"{_PREFIX}attempts", "Attempts started.", labels=[_JOB])
        incidents = CounterMetricFamily(f"{_PREFIX}incidents", "Incidents of each kind.", labels=[_JOB, "kind"])
        for name, job in self._jobs.items():
            attempts.add_metric([name], job.report.attempt + 1 if job.report.ranks else 0)
            # Zeros too: increase() cannot see the step with which a series begins.
            for word, value in Report.State.items():
                state.add_metric([name, word.lower()], job.report.state == value)
            for word, rank_state in RankStatus.State.items():
                ranks.add_metric([name, word.lower()], job.census.counts[rank_state])
            for word, kind in Incident.Kind.items():
                incidents.add_metric([name, word.lower()], job.incidents_by_kind[kind])
        yield from (state, ranks, attempts, incidents)
        for metric, (text, read) in _GAUGES.items():
            gauge = GaugeMetricFamily(_PREFIX + metric, text, labels=[_JOB])
            for name, job in self._jobs.items():
                gauge.add_metric([name], read(job))
            yield gauge
