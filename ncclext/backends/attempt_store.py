"""Gives each of torchrun's attempts its own keys, where torchrun keeps one store for all of them.

The static rendezvous always does. A restarted rank would find the address that its peer had in the last attempt, unless
that peer is quicker, and would dial the dead. torchrun's count of restarts tells the attempts apart: with that
rendezvous, or on one node, each restart is one of all nodes. But a torchrun that has been started again itself counts
from 0, so ranks go by the highest count that any has left in the store.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

_MODULE = "torch.distributed.rendezvous"
# NCCL's watchdog sets it past every prefix, to tell all ranks of a timeout.
_TIMEOUT_KEY = "exception_dump"
_COUNT_KEY = "nccl_supervisor/restarts"

_Handler = Callable[..., Iterator[tuple[Any, int, int]]]


def is_needed() -> bool:
    """With the c10d rendezvous on several nodes the counts differ, but that can be told to make a store each time."""
    given = os.environ.get
    if given("TORCHELASTIC_USE_AGENT_STORE") != "True" or not given("TORCHELASTIC_RESTART_COUNT", "").isdecimal():
        return False
    if given("GROUP_WORLD_SIZE") == "1":
        return given("TORCHELASTIC_RESTART_COUNT") != "0"
    return given("TORCH_DISABLE_SHARE_RDZV_TCP_STORE") == "1"


def install(restarts: int) -> bool:
    """False until torch has registered its own handlers."""
    handlers = getattr(sys.modules.get(_MODULE), "_rendezvous_handlers", {})
    if not handlers.keys() >= {"env", "tcp"}:
        return False
    for scheme in ("env", "tcp"):
        handlers[scheme] = with_prefix(handlers[scheme], restarts)
    return True


def with_prefix(handler: _Handler, restarts: int) -> _Handler:
    def rendezvous(*arguments: Any, **options: Any) -> Iterator[tuple[Any, int, int]]:
        for store, rank, world_size in handler(*arguments, **options):
            if count := _highest_count(store, restarts):
                if rank == 0:
                    with contextlib.suppress(RuntimeError):
                        store.delete_key(_TIMEOUT_KEY)
                store = sys.modules["torch.distributed"].PrefixStore(f"nccl_supervisor/restart_{count}", store)
            yield store, rank, world_size

    return rendezvous


def _highest_count(store: Any, own: int) -> int:
    highest = int(store.add(_COUNT_KEY, 0))
    if own > highest:
        store.set(_COUNT_KEY, str(own))
    return max(own, highest)
