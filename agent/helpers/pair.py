"""One node's side of a pair check, run as `pair.py BACKEND RANKS LISTENER_FD`.

It imports torch once, and forks fresh ranks for each meeting, since one that hangs in a collective can only be killed.
Its standard input is a socket to the agent, with one JSON object a line in each direction. Each line from the agent
ends the last meeting, and begins another unless it is empty. The agent keeps the time.
"""

import contextlib
import datetime
import gc
import json
import os
import signal
import socket
import sys
import time
from typing import Any

_FLOATS = {"nccl": 64 << 20, "gloo": 1 << 20}
_REPEATS = 3
_LATER_THAN_THE_AGENT_S = 5
_RETRY_S = 0.1


def _tell(**news: object) -> None:
    os.write(0, f"{json.dumps(news)}\n".encode())


def _error_text(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"[:300]


def _rank(backend: str, ranks: int, listener: int, local_rank: int, meeting: dict[str, Any]) -> None:
    import torch
    import torch.distributed as dist

    def tell(**news: object) -> None:
        _tell(id=meeting["id"], rank=local_rank, **news)

    try:
        socket.getaddrinfo(meeting["host"], None)
        device = torch.device("cuda", local_rank) if backend == "nccl" else torch.device("cpu")
        if backend == "nccl":
            torch.cuda.set_device(device)
        numbers = torch.ones(_FLOATS[backend], device=device)
    except Exception as error:
        return tell(trouble=_error_text(error))
    tell(stage="connecting")
    try:
        rank, size = local_rank + (0 if meeting["is_first"] else ranks), 2 * ranks
        timeout = datetime.timedelta(seconds=meeting["limit_s"] + _LATER_THAN_THE_AGENT_S)
        store = _store(meeting, None if rank else listener, timeout)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        _timed_all_reduce(numbers[:1].clone())  # It connects, and waits for the slowest rank to start.
        tell(stage="reducing")
        quickest_s = min(_timed_all_reduce(numbers) for _ in range(_REPEATS))
        if numbers.eq(size**_REPEATS).all():
            tell(all_reduce_s=quickest_s)
        else:
            tell(failure="an all-reduce gave a wrong sum")
    except Exception as error:
        return tell(failure=_error_text(error))
    signal.pause()  # The partner may still be reading from our sockets, or from the store.
    return None


def _store(meeting: dict[str, Any], listener: int | None, timeout: datetime.timedelta) -> Any:
    """The listener outlives a meeting. So a late rank may reach the next one's store, and an early rank the last's."""
    import torch

    dist: Any = torch.distributed  # Its stores are public, though its types do not export them.

    def connect(**hosting: object) -> Any:
        whole = dist.TCPStore(meeting["host"], meeting["port"], timeout=timeout, wait_for_workers=False, **hosting)
        return dist.PrefixStore(str(meeting["id"]), whole)

    if listener is not None:
        store = connect(is_master=True, master_listen_fd=listener)
        store.set("open", "yes")
        return store
    while True:
        with contextlib.suppress(RuntimeError):  # The last meeting's store has gone.
            store = connect()
            store.wait(["open"])
            return store
        time.sleep(_RETRY_S)


def _timed_all_reduce(numbers: Any) -> float:
    import torch.distributed as dist

    began_at = time.perf_counter()
    dist.all_reduce(numbers)
    numbers[0].item()  # It waits for the GPU.
    return time.perf_counter() - began_at


def _fork_rank(*arguments: Any) -> int:
    if child := os.fork():
        return child
    try:
        _rank(*arguments)
    finally:
        os._exit(0)


def main() -> None:
    gc.disable()  # The collector would take a third of the import's time.
    import torch.distributed as dist

    backend, ranks, listener = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    if not dist.is_backend_available(backend):
        sys.exit(f"this torch has no {backend} backend")
    _tell(loaded=True)
    children: list[int] = []
    for line in sys.stdin:
        for child in children:
            os.kill(child, signal.SIGKILL)
        for child in children:
            os.waitpid(child, 0)
        meeting = json.loads(line)
        children = [_fork_rank(backend, ranks, listener, local, meeting) for local in range(ranks if meeting else 0)]


if __name__ == "__main__":
    main()
