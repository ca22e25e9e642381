"""What tells one fault from another, across the attempts of a job."""

from __future__ import annotations

from nccl_supervisor.proto.v1.observation_pb2 import Frame
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView

_MAX_CHARACTERS = 400


def signature(kind: Incident.Kind.ValueType, culprit: RankView | None) -> str:
    """Empty for a fault that the script and its state cannot have caused.

    An exception or a call of `sys.exit` is the same on whichever rank it comes first. A message is left out, since
    it may hold an address or a size.
    """
    if kind in (Incident.NODE, Incident.NETWORK, Incident.UNKNOWN):
        return ""
    if kind in (Incident.DIVERGENCE, Incident.NUMERIC):  # Those are told apart by their steps.
        return ""
    if culprit is None:
        return str(kind)
    site = culprit.site or Frame()
    if culprit.error:
        facts: list[object] = [culprit.error.type]
    elif culprit.status > 0 and site.file:
        facts = [kind, culprit.status]
    else:
        facts = [kind, culprit.rank, culprit.status]
    return " ".join(map(str, [*facts, site.line, site.file]))[:_MAX_CHARACTERS]
