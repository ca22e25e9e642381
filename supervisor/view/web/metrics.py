"""/metrics. A job has the same few dozen series whatever its size, and no label holds text from a worker."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from nccl_supervisor.proto.v1.keeping_pb2 import Keeping
from nccl_supervisor.proto.v1.report_pb2 import Incident, RankStatus, Report
from nccl_supervisor.supervisor.view.summary import Condition
from nccl_supervisor.supervisor.view.web.board import Entry

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PREFIX = "nccl_supervisor_"
_JOB = "job_name"  # Prometheus keeps `job` for the scrape's target.
_ENDED_SHOWN_S = 3600.0  # An alert on a failed job ends with its series.
_CONDITIONS = [each for each in Condition if each != Condition.UNKNOWN]

_GAUGES: dict[str, tuple[str, Callable[[Entry], float]]] = {
    "training": ("1 while collectives go on, no rank is broken and no wait is long.", lambda job: job.summary.training),
    "restarts_used": ("How many of --max-restarts are used.", lambda job: job.report.restarts),
    "restarts_allowed": (
        "The job's --max-restarts, plus those that were renewed.",
        lambda job: job.report.max_restarts,
    ),
    # Not counters: once a hang is found, the time since it began moves from the first to the second.
    "training_seconds": ("Time spent training.", lambda job: job.report.training_s),
    "lost_seconds": ("Time lost to faults.", lambda job: job.report.lost_s),
    "probably_repeated_seconds": (
        "Work since the last save at each fault, for a script without keep().",
        lambda job: job.report.probably_repeated_s,
    ),
    "gpu_seconds": ("The job's time, times its GPUs.", lambda job: 3600 * job.report.gpu_hours),
    "lost_gpu_seconds": ("The part of it that faults have cost.", lambda job: 3600 * job.report.lost_gpu_hours),
    "longest_wait_seconds": ("Age of the longest wait for a rank, or 0.", lambda job: job.report.longest_wait_s),
    "hold_seconds": ("How much longer an operator's hold lasts, or 0.", lambda job: job.summary.held_s),
    "spare_nodes": ("Nodes that wait for a place.", lambda job: len(job.summary.spares)),
    "ranks_with_unwatched_groups": (
        "Ranks that have a process group which we cannot read.",
        lambda job: job.summary.ranks.partly_unwatched,
    ),
    "ranks_with_unknown_status": (
        "Ranks that have ended with a status that we could not learn.",
        lambda job: len(job.summary.ranks.status_unknown),
    ),
}

# Only for a job whose script calls keep().
_KEEPING_GAUGES: dict[str, tuple[str, Callable[[Keeping], float | None]]] = {
    "step": ("Steps committed.", lambda keeping: keeping.step),
    "steps_per_second": ("Recent steps a second, or 0.", lambda keeping: keeping.steps_per_s),
    "kept_step": (
        "The newest step that every rank has in memory.",
        lambda keeping: keeping.kept_step if keeping.HasField("kept_step") else None,
    ),
    "keeping_cost_ratio": ("The share of the time for which snapshots hold up training.", lambda each: each.cost_share),
    "keeping_bytes": ("Host memory that holds kept state, on all nodes.", lambda keeping: keeping.bytes),
    "keeping_trouble": ("1 while new steps cannot be kept.", lambda keeping: bool(keeping.trouble)),
    "written_step": (
        "The newest step in --keep-dir.",
        lambda keeping: keeping.written_step if keeping.HasField("written_step") else None,
    ),
    "keep_dir_trouble": ("1 while --keep-dir cannot be written.", lambda keeping: bool(keeping.keep_dir_trouble)),
}


def exposition(entries: Sequence[Entry]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Jobs(entries))
    return generate_latest(registry)


def _is_shown(job: Entry) -> bool:
    """Of a job whose fate is unknown every number is stale, and would pass for the present."""
    return job.summary.live or (job.summary.ended and job.age_s < _ENDED_SHOWN_S)


class _Jobs(Collector):
    """The jobs of one scrape, by name."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        # Of several jobs with one name the last counts, since Prometheus refuses a series that comes twice.
        self._jobs = {each.report.job: each for each in entries if _is_shown(each)}

    def collect(self) -> Iterator[Metric]:
        state = GaugeMetricFamily(f"{_PREFIX}state", "1 for the state that the job is in.", labels=[_JOB, "state"])
        condition = GaugeMetricFamily(f"{_PREFIX}condition", "1 for how the job stands.", labels=[_JOB, "condition"])
        ending = GaugeMetricFamily(f"{_PREFIX}ending", "1 for why the job ended, once it has.", labels=[_JOB, "cause"])
        ranks = GaugeMetricFamily(f"{_PREFIX}ranks", "Ranks in each state.", labels=[_JOB, "state"])
        attempts = CounterMetricFamily(f"{_PREFIX}attempts", "Attempts started.", labels=[_JOB])
        incidents = CounterMetricFamily(f"{_PREFIX}incidents", "Incidents of each kind.", labels=[_JOB, "kind"])
        for name, job in self._jobs.items():
            attempts.add_metric([name], job.report.attempt + 1 if job.report.ranks else 0)
            # Zeros too: increase() cannot see the step with which a series begins.
            for word, value in Report.State.items():
                state.add_metric([name, word.lower()], job.report.state == value)
            for each in _CONDITIONS:
                condition.add_metric([name, each.value], job.summary.condition == each)
            if job.summary.cause:
                ending.add_metric([name, job.summary.cause], 1)
            for word, rank_state in RankStatus.State.items():
                ranks.add_metric([name, word.lower()], job.summary.ranks.counts[rank_state])
            for word, kind in Incident.Kind.items():
                incidents.add_metric([name, word.lower()], job.incidents_by_kind[kind])
        yield from (state, condition, ending, ranks, attempts, incidents)
        for metric, (text, read) in _GAUGES.items():
            gauge = GaugeMetricFamily(_PREFIX + metric, text, labels=[_JOB])
            for name, job in self._jobs.items():
                gauge.add_metric([name], read(job))
            yield gauge
        yield from self._keeping()

    def _keeping(self) -> Iterator[Metric]:
        jobs = {name: job.report for name, job in self._jobs.items() if job.summary.live}
        for metric, (text, read) in _KEEPING_GAUGES.items():
            gauge = GaugeMetricFamily(_PREFIX + metric, text, labels=[_JOB])
            for name, report in jobs.items():
                if report.HasField("keeping") and (value := read(report.keeping)) is not None:
                    gauge.add_metric([name], value)
            yield gauge
