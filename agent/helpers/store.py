"""Hosts the attempts' TCPStores, so that the agent need not import torch and a store outlives every rank.

Its standard input is a socket to the agent. A byte with a listening socket attached asks for a store on it; a
byte alone asks to close the store, and is answered once the port is free.
"""

import importlib
import importlib.util
import os
import resource
import signal
import socket
import sys
import types
from typing import Any

_FROM_SCHEDULERS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}


def _store_class_alone() -> Any:
    """From torch's extension module without the rest of torch, which would take five times as long."""
    spec = importlib.util.find_spec("torch")
    assert spec is not None
    sys.modules["torch"] = importlib.util.module_from_spec(spec)
    sys.modules["torch.distributed"] = types.ModuleType("torch.distributed")
    extension = importlib.import_module("torch._C")
    extension._c10d_init()
    return extension._distributed_c10d.TCPStore


def main() -> None:
    # Schedulers signal every process of a job, and the workers' last save may need the store.
    signal.pthread_sigmask(signal.SIG_BLOCK, _FROM_SCHEDULERS)
    # The quick import is private, and where it fails it may abort. So a child tries it first.
    loaded, tell = os.pipe()
    if child := os.fork():
        os.close(tell)
        works = os.read(loaded, 1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if works:
            sys.exit(f"status {status}" if status else 0)
        _serve(importlib.import_module("torch.distributed").TCPStore)
    else:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        store_class = _store_class_alone()
        os.write(tell, b".")
        _serve(store_class)


def _serve(store_class: Any) -> None:
    agent = socket.socket(fileno=0)
    stores: list[object] = []
    while (request := socket.recv_fds(agent, 1, 1))[0]:
        stores.clear()
        for listener in request[1]:
            with socket.socket(fileno=listener) as borrowed:
                host, port = borrowed.getsockname()[:2]
                owned = borrowed.detach()
            stores.append(store_class(host, port, is_master=True, wait_for_workers=False, master_listen_fd=owned))
        if not request[1]:
            agent.sendall(b".")


if __name__ == "__main__":
    main()
