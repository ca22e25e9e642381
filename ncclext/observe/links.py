"""What the supervisor must know of how this rank's NCCL reaches its peers."""

from __future__ import annotations

import os

from nccl_supervisor.ncclext.shared import settings
from nccl_supervisor.ncclext.shared.messages import Links

_VERBS_DEVICES = "/dev/infiniband"
_FOR_EVER_S = 1e9  # JSON has no infinity.


def describe() -> Links:
    retry_s = settings.infiniband_retry_s() if os.path.exists(_VERBS_DEVICES) else 0.0
    return {"ras_address": settings.ras_address(), "retry_s": min(retry_s, _FOR_EVER_S)}
