"""The agent's questions to NCCL's RAS service, with a stand-in that listens as NCCL does."""

import asyncio
import contextlib
import json
import socket
import threading

import pytest

from nccl_supervisor.agent.probes import ras
from nccl_supervisor.ncclext.shared import settings
from nccl_supervisor.supervisor.core.diagnosis.snapshot import members

PIDS = {0: 100, 1: 101}


def process(rank):
    """Two nodes of two ranks. As in containers, both have the same pids."""
    return {"host": f"node-{rank // 2}", "pid": 100 + rank % 2}


def communicator(name, counts, size=None):
    """`counts` are by global rank: of all-reduces, or the status of one that is missing."""
    found = {"hash": name, "size": size or len(counts), "ranks": [], "missing_ranks": []}
    for local, (rank, count) in enumerate(counts.items()):
        if isinstance(count, int):
            found["ranks"].append(
                {"rank": local, **process(rank), "collective_counts": {"Reduce": 0, "AllReduce": count}}
            )
        else:
            status = {"unresponsive": count == "silent", "considered_dead": count == "dead"}
            found["missing_ranks"].append({"rank": local, **process(rank), "status": status})
    return found


def lags(answer):
    sides = [[sorted(members(side, 4)) for side in (lag.ahead, lag.behind)] for lag in answer.lags]
    return [(lag.op, lag.count, *both) for lag, both in zip(answer.lags, sides, strict=True)]


def summary(*communicators):
    return ras.summarize({"communicators": communicators}, 4, PIDS)


def test_a_subgroups_ranks_are_given_their_global_numbers():
    answer = summary(communicator("pair", {1: 7, 3: 6}), communicator("world", dict.fromkeys(range(4), 2)))

    assert (lags(answer), answer.unresponsive) == ([("AllReduce", 7, [1], [3])], [])


@pytest.mark.parametrize(("status", "unresponsive"), [("silent", [3]), ("dead", [3]), ("left", [])])
def test_a_missing_rank_is_behind_only_if_it_does_not_answer(status, unresponsive):
    answer = summary(communicator("world", {0: 4, 1: 4, 2: 4, 3: status}))

    assert answer.unresponsive == unresponsive
    assert lags(answer) == [("", 4, [0, 1, 2], [3])] * len(unresponsive)


@contextlib.contextmanager
def service(address, greeting=b"OK\n", status=None):
    """With no status it stands for a rank that is stopped: the kernel takes the call, and nobody answers."""

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as client, client.makefile("rb") as lines:
                    for line in lines:
                        client.sendall(status if line == b"STATUS\n" else greeting)
                        if line == b"STATUS\n":
                            break

    host, port = address.split(":")
    with socket.create_server((host, int(port)), reuse_port=True) as listener:
        if status is not None:
            threading.Thread(target=serve, daemon=True).start()
        yield
        listener.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def address():
    environment = {}
    settings.set_defaults(environment)
    return environment["NCCL_RAS_ADDR"]


def ask(address):
    return asyncio.run(ras.ask(address, 4, PIDS))


LATE = json.dumps({"communicators": [communicator("world", {0: 4, 1: 3, 2: 4, 3: 4})]}).encode()


def test_a_stopped_rank_that_shares_the_port_does_not_keep_the_answer_from_us(address, monkeypatch):
    monkeypatch.setattr(ras, "AGENT_RAS_S", 60)
    with service(address), service(address, status=LATE):
        assert [lags(ask(address)) for _ in range(8)] == [[("AllReduce", 4, [0, 2, 3], [1])]] * 8


def test_the_comma_that_nccl_2_28_leaves_out_of_a_missing_rank(address):
    world = communicator("world", {0: 4, 1: 4, 2: 4, 3: "silent"})
    text = json.dumps({"communicators": [world]}).replace('"status"', '"nvml_dev": 0\n "status"')
    with service(address, status=text.encode()):
        assert ask(address).unresponsive == [3]


@pytest.mark.parametrize(
    ("answers", "trouble"),
    [
        ({}, "it did not answer in 2 s"),
        ({"greeting": b"ERROR: Unknown command\n", "status": b""}, "it needs NCCL 2.28.7 or newer"),
        ({"status": b"{"}, "we cannot read its answer"),
        ({"status": b'{"communicators": [5]}'}, "we cannot read its answer"),
        ({"status": LATE.replace(b"101", b"555")}, "it knows no communicator of all this job's ranks"),
    ],
)
def test_what_goes_wrong_is_told(address, answers, trouble):
    with service(address, **answers):
        answer = ask(address)

    assert answer.trouble.startswith(trouble)
    assert not answer.lags


def test_the_reserved_port_takes_no_calls_itself(address):
    assert ask(address).trouble == f"nothing answers on {address}"
