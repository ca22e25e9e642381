"""What a job's faults have cost, in the words that every display uses."""

from __future__ import annotations

from nccl_supervisor.proto.text import count_text, duration_text
from nccl_supervisor.proto.v1.report_pb2 import Incident, Report


def hours_text(hours: float) -> str:
    """Such as "0.0047", "12.5" or "4,096"."""
    if hours >= 1:
        return f"{hours:,.0f}" if hours >= 100 else f"{hours:.1f}"
    return f"{max(hours, 0.0001):.2g}" if hours > 0 else "0"


def trained_share(report: Report) -> float | None:
    """Of the job's time, without the work that was probably repeated."""
    age_s = report.updated_at - report.started_at
    return min(max(report.training_s - report.probably_repeated_s, 0) / age_s, 1) if age_s > 0 else None


def lost_text(report: Report) -> str:
    """Such as "lost 2 min 4 s to 2 incidents", followed by any repeated work and the GPU-hours."""
    about = "about " if report.probably_repeated_s else ""
    text = f"lost {about}{duration_text(report.lost_s + report.probably_repeated_s)}"
    if report.incidents:
        text += f" to {count_text(len(report.incidents), 'incident')}"
    else:  # Time is lost from the moment that every node is out of reach, before that is an incident.
        text = f"{text}; no incidents" if report.lost_s else "no incidents"
    if report.probably_repeated_s:
        text += f", of which {duration_text(report.probably_repeated_s)} is work that was probably repeated"
    return "; ".join(filter(None, (text, gpu_hours_text(report))))


def gpu_hours_text(report: Report) -> str:
    """Empty for a job without GPUs."""
    if report.lost_gpu_hours:
        return f"{hours_text(report.lost_gpu_hours)} of {hours_text(report.gpu_hours)} GPU-hours lost"
    return f"{hours_text(report.gpu_hours)} GPU-hours used" if report.gpu_hours else ""


def incident_lines(incident: Incident) -> list[str]:
    """What it has cost beside its `lost_s`."""
    lines = []
    if incident.probably_repeated_s:
        since = "the attempt began, as no save was seen" if incident.no_save_seen else "the last save"
        lines.append(f"probably repeated {duration_text(incident.probably_repeated_s)} more: the work since {since}")
    if incident.lost_gpu_hours:
        lines.append(f"cost {hours_text(incident.lost_gpu_hours)} GPU-hours")
    return lines
