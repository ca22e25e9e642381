"""What one worker has sent for the supervisor's checks, until the node's next report takes it."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, cast

from google.protobuf import json_format

from nccl_supervisor.agent.probes import clocks
from nccl_supervisor.ncclext.shared.messages import Checks, Question
from nccl_supervisor.proto.transport import MAX_UNSENT_READS
from nccl_supervisor.proto.v1 import checks_pb2 as pb

_MOST_GPUS = 16


class PendingChecks:
    """The messages that have yet to be passed on, and the question to NVML that is under way."""

    def __init__(self, on_answer: Callable[[], None]) -> None:
        self._unsent: deque[pb.RankChecks] = deque(maxlen=MAX_UNSENT_READS)
        self._on_answer = on_answer
        self._asking: asyncio.Task[None] | None = None

    def add(self, said: Checks) -> None:
        """Raises ValueError if a field that we know has a value of the wrong type."""
        try:
            checks = json_format.ParseDict(cast(dict[str, Any], said), pb.RankChecks(), ignore_unknown_fields=True)
        except json_format.ParseError as error:
            raise ValueError(error) from None
        if uuids := said.get("gpu_uuids"):
            self._asking = asyncio.create_task(self._add_clocks(checks, list(map(str, uuids[:_MOST_GPUS]))))
        else:
            self._add(checks)

    def take(self, rank: int) -> list[pb.RankChecks]:
        taken = list(self._unsent)
        self._unsent.clear()
        for checks in taken:
            checks.rank = rank
        return taken

    async def _add_clocks(self, checks: pb.RankChecks, uuids: Sequence[str]) -> None:
        checks.gpus.extend(await clocks.read(uuids))
        self._add(checks)

    def _add(self, checks: pb.RankChecks) -> None:
        self._unsent.append(checks)
        if checks.answers:
            self._on_answer()


def for_worker(question: pb.Question) -> Question:
    match question.WhichOneof("kind"):
        case "collective":
            place = question.collective
            return {"id": question.id, "collective": {"backend": place.backend, "group": place.group, "seq": place.seq}}
        case "parameters_of":
            return {"id": question.id, "parameters_of": question.parameters_of}
        case "gpus":
            return {"id": question.id, "gpus": True}
    return {"id": question.id}
