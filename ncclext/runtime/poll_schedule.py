"""When to poll. Every rank works this out from the wall clock, so all of a job's ranks poll at the same instant.

A poll holds the GIL for a moment, and the next collective passes that delay on to every rank. Together the delays
overlap; apart they would add up. Each falls anywhere in its slot, so that samples do not lock on to a steady step.
"""

from __future__ import annotations

from nccl_supervisor.ncclext.shared.timeouts import POLL_S, POLLS_PER_HEARTBEAT

_SCRAMBLE = 0x9E3779B1


def until_next_poll_s(unix_time: float) -> float:
    slot = _slot(unix_time)
    return (_poll_at(slot) if _poll_at(slot) > unix_time else _poll_at(slot + 1)) - unix_time


def beat(unix_time: float) -> int:
    """A heartbeat is due whenever this changes."""
    return _slot(unix_time) // POLLS_PER_HEARTBEAT


def _slot(unix_time: float) -> int:
    return int(unix_time / POLL_S)


def _poll_at(slot: int) -> float:
    return (slot + (slot * slot * _SCRAMBLE % 2**32) / 2**32) * POLL_S
