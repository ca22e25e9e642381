"""The pause before a restart, which the supervisor and a companion that reruns its command both keep to."""

_SHORT_ATTEMPT_S = 60.0
_RESTARTS_WITHOUT_BACKOFF = 2


def count_short(in_a_row: int, lasted_s: float) -> int:
    """How many attempts in a row have been short, after one more that lasted so long."""
    return in_a_row + 1 if lasted_s < _SHORT_ATTEMPT_S else 0


def delay_s(short_in_a_row: int, most_s: float) -> float:
    doublings = min(short_in_a_row - _RESTARTS_WITHOUT_BACKOFF - 1, 30)
    return min(2.0**doublings, most_s) if doublings >= 0 else 0.0
