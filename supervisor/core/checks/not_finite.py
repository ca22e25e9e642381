"""`numeric`: works out from the ranks' findings where numbers stopped being finite."""

from __future__ import annotations

from collections.abc import Mapping

from nccl_supervisor.proto.v1.keeping_pb2 import NotFinite
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis import reasons
from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict


def verdict(findings: Mapping[int, NotFinite], world_size: int, kept_step: int | None) -> Verdict:
    """A bad gradient reaches every rank in one step, so only the losses show where it came from."""
    step = min(each.step for each in findings.values())
    earliest = {rank: each for rank, each in sorted(findings.items()) if each.step == step}
    holders = [rank for rank, each in earliest.items() if each.name]
    name = earliest[holders[0]].name if holders else ""
    losses = {rank: each for rank, each in findings.items() if 0 < each.first_loss_step <= step}
    # A loss that became finite again may be that of a step which a GradScaler skipped.
    losses = {rank: each for rank, each in losses.items() if each.last_loss_step >= step} or losses
    loss_step = min((each.first_loss_step for each in losses.values()), default=None)
    first = sorted(rank for rank, each in losses.items() if each.first_loss_step == loss_step)
    ranks = next((some for some in (first, holders) if 0 < len(some) < world_size), [0] if world_size == 1 else [])
    clean_step = kept_step if loss_step is None else loss_step - 1
    return Verdict(Incident.NUMERIC, ranks, reasons.NotFinite(clean_step, step, name, holders, loss_step, first))
