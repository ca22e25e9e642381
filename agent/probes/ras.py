"""Asks NCCL's RAS service about the job. Every rank runs it, and those of one node share a listening port."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from nccl_supervisor.ncclext.shared.messages import clip, rank_ranges
from nccl_supervisor.proto.timeouts import AGENT_RAS_S
from nccl_supervisor.proto.v1.observation_pb2 import RankRange, RasAnswer

_GREETING_S = 0.25
_MAX_BYTES = 64 << 20
_MAX_LAGS = 64
_LACKS_A_COMMA = re.compile(rb'("nvml_dev": -?\d+)\n')  # NCCL 2.28 writes a missing rank so.


class _NoAnswerError(Exception):
    """Why RAS has given no answer, in words that can follow "cannot tell:"."""


async def ask(address: str, world_size: int, pids: Mapping[int, int]) -> RasAnswer:
    """Never raises, and returns within the deadline. `pids` are those of this node's ranks."""

    async def answer() -> RasAnswer:
        text = await _status(address)
        return await asyncio.to_thread(lambda: summarize(_parse(text), world_size, pids))

    try:
        return await asyncio.wait_for(answer(), AGENT_RAS_S)
    except asyncio.TimeoutError:
        trouble = f"it did not answer in {AGENT_RAS_S:g} s"
    except _NoAnswerError as error:
        trouble = str(error)
    except ConnectionRefusedError:
        trouble = f"nothing answers on {address}"
    except OSError as error:
        trouble = f"our connection to {address} failed ({error.strerror or error})"
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        trouble = f"we cannot read its answer ({type(error).__name__}: {error})"
    return RasAnswer(trouble=clip(trouble, 200))


async def _status(address: str) -> bytes:
    host, _, port = address.rpartition(":")
    while True:
        reader, writer = await asyncio.open_connection(host.strip("[]"), int(port))
        with contextlib.closing(writer):
            writer.write(b"SET FORMAT json\n")
            try:
                greeting = await asyncio.wait_for(reader.readline(), _GREETING_S)
            except asyncio.TimeoutError:
                continue  # The kernel has given us to a rank that is stopped. It may choose another next time.
            if greeting.strip() != b"OK":
                raise _NoAnswerError("it needs NCCL 2.28.7 or newer")
            writer.write(b"TIMEOUT 1\nSTATUS\n")  # How long it waits for a peer.
            await reader.readline()
            text = bytearray()
            while part := await reader.read(1 << 20):
                text += part
                if len(text) > _MAX_BYTES:
                    raise _NoAnswerError(f"its answer is longer than {_MAX_BYTES >> 20} MiB")
            return bytes(text)


def _parse(text: bytes) -> Any:
    return json.loads(_LACKS_A_COMMA.sub(rb"\1,\n", text))


def summarize(status: Any, world_size: int, pids: Mapping[int, int]) -> RasAnswer:
    """RAS numbers the ranks of each communicator from 0. One that spans the job tells which process is which rank."""
    communicators = status["communicators"]
    world = next((each for each in communicators if _is_world(each, world_size, pids)), None)
    if world is None:
        raise _NoAnswerError("it knows no communicator of all this job's ranks")
    ranks = {(each["host"], each["pid"]): each["rank"] for each in [*world["ranks"], *world["missing_ranks"]]}
    lags = itertools.chain.from_iterable(_lags(each, ranks) for each in communicators)
    # A rank that has left the communicator still answers. One that has died may be forgotten altogether.
    left = (each for each in world["missing_ranks"] if not any(each["status"].values()))
    answering = {each["rank"] for each in (*world["ranks"], *left)}
    return RasAnswer(unresponsive=sorted(set(range(world_size)) - answering), lags=itertools.islice(lags, _MAX_LAGS))


def _is_world(communicator: Any, world_size: int, pids: Mapping[int, int]) -> bool:
    """Also keeps out another job's service, if the user has given both one address."""
    ours = [(each["rank"], each["pid"]) for each in communicator["ranks"] if each["rank"] in pids]
    return communicator["size"] == world_size and bool(ours) and all(pids[rank] == pid for rank, pid in ours)


def _lags(communicator: Any, ranks: Mapping[tuple[str, int], int]) -> Iterator[RasAnswer.Lag]:
    def known(members: list[Any]) -> dict[int, Any]:
        return {ranks[key]: each for each in members if (key := (each["host"], each["pid"])) in ranks}

    def lag(op: str, count: int, ahead: list[int]) -> RasAnswer.Lag:
        sides = [ahead, list({*counts, *silent}.difference(ahead))]
        first, second = ([RankRange(**each) for each in rank_ranges(side)] for side in sides)
        return RasAnswer.Lag(communicator=communicator["hash"], op=op, count=count, ahead=first, behind=second)

    counts = {rank: each["collective_counts"] for rank, each in known(communicator["ranks"]).items()}
    silent = [rank for rank, each in known(communicator["missing_ranks"]).items() if any(each["status"].values())]
    level = True
    for op in next(iter(counts.values()), ()):
        most = max(own[op] for own in counts.values())
        if len(ahead := [rank for rank, own in counts.items() if own[op] == most]) < len(counts):
            level = False
            yield lag(op, most, ahead)
    if level and silent and counts:
        yield lag("", sum(next(iter(counts.values())).values()), list(counts))
