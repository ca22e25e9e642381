"""The one timeout that an agent must know as well as the supervisor."""

_NCCL_DEFAULT_TIMEOUT_S = 600.0


def default_busy_timeout_s(group_timeout_s: float) -> float:
    """Just under PyTorch's own, so that we speak first. 0 stands for a timeout that is unknown."""
    own_s = group_timeout_s or _NCCL_DEFAULT_TIMEOUT_S
    return own_s - min(10.0, own_s / 10)
