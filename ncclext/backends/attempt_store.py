"""Gives each of torchrun's attempts its own keys, where torchrun keeps one store for all of them.

The static rendezvous always does. A restarted rank would find the address that its peer had in the last attempt, unless
that peer is quicker, and would dial the dead. torchrun's count of restarts tells the attempts apart: with that
rendezvous, or on one node, each restart is one of all nodes.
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

_Handler = Callable[..., Iterator[tuple[Any, int, int]]]


def is_needed() -> bool:
    """With the c10d rendezvous on several nodes the counts differ, but that can be told to make a store each time."""
    given = os.environ.get
    counts_agree = given("GROUP_WORLD_SIZE") == "1" or given("TORCH_DISABLE_SHARE_RDZV_TCP_STORE") == "1"
    is_restart = given("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    return is_restart and counts_agree and given("TORCHELASTIC_USE_AGENT_STORE") == "True"


def install(restarts: str) -> bool:
    """False until torch has registered its own handlers."""
    handlers = getattr(sys.modules.get(_MODULE), "_rendezvous_handlers", {})
    if not handlers.keys() >= {"env", "tcp"}:
        return False
    for scheme in ("env", "tcp"):
        handlers[scheme] = _with_prefix(handlers[scheme], f"nccl_supervisor/restart_{restarts}")
    return True


def _with_prefix(handler: _Handler, prefix: str) -> _Handler:
    def rendezvous(*arguments: Any, **options: Any) -> Iterator[tuple[Any, int, int]]:
        for store, rank, world_size in handler(*arguments, **options):
            if rank == 0:
                with contextlib.suppress(RuntimeError):
                    store.delete_key(_TIMEOUT_KEY)
            yield sys.modules["torch.distributed"].PrefixStore(prefix, store), rank, world_size

    return rendezvous
