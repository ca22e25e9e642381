"""Hosts the attempts' TCPStores, so that the agent need not import torch and a store outlives every rank.

Its standard input is a socket to the agent. A byte with a listening socket attached asks for a store on it; a
byte alone asks to close the store, and is answered once the port is free.
"""

import socket


def main() -> None:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    agent = socket.socket(fileno=0)
    stores: list[TCPStore] = []
    while (request := socket.recv_fds(agent, 1, 1))[0]:
        stores.clear()
        for listener in request[1]:
            with socket.socket(fileno=listener) as borrowed:
                host, port = borrowed.getsockname()[:2]
                owned = borrowed.detach()
            stores.append(TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=owned))
        if not request[1]:
            agent.sendall(b".")


if __name__ == "__main__":
    main()
