"""What this node tells the supervisor for those who read the job afterwards: its record, and the ends of its logs.

No file is read on the event loop, and no restart waits for one.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import re
import time
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path

from nccl_supervisor.agent.core import events
from nccl_supervisor.agent.probes import installed
from nccl_supervisor.agent.probes.health import Check
from nccl_supervisor.agent.system import background, log_reading
from nccl_supervisor.proto import log_files
from nccl_supervisor.proto.redaction import Secrets
from nccl_supervisor.proto.text import plain
from nccl_supervisor.proto.timeouts import AGENT_LOG_READ_S
from nccl_supervisor.proto.v1 import node_record_pb2 as pb
from nccl_supervisor.proto.v1.observation_pb2 import RankObservation
from nccl_supervisor.proto.v1.supervisor_pb2 import AgentMessage, Notice

TAIL_BYTES = 8 << 10
_MAX_SEATS = 64
_MAX_WORDS = 256
_MAX_WORD = 500
_MAX_COMMAND = 16 << 10
_MAX_READERS = 8  # A disk that hangs keeps each of their threads.
_LAST_LINES_S = 0.05  # For what the workers wrote last to get from their pipes into the files.
_AT_THE_END_S = 1.0


class Recorder:
    """The node's record, the job's secrets, and the incident that the attempt's last output belongs to."""

    def __init__(
        self, node: str, command: Sequence[str], secrets: Secrets, handle: Callable[[events.Event], None]
    ) -> None:
        self.record = pb.NodeRecord(name=node, command=_shortened([plain(secrets.hide(word)) for word in command]))
        self._secrets = secrets
        self._handle = handle
        self._incident: Notice | None = None
        self._pids: set[int] = set()  # Of this attempt's workers whose environment has been read.
        self._readers = 0
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self) -> None:
        async def find_versions() -> None:
            versions = await background.in_thread(installed.versions)
            self.record.versions.extend(pb.Version(name=name, version=plain(text)) for name, text in versions.items())
            self._send_record()

        self._send_record()
        self.run(find_versions())

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def run(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def note_health(self, checks: list[Check]) -> None:
        self.record.checked_at = time.time()
        self.record.gpus = sum(bool(re.fullmatch(r"GPU \d+", each.subject)) for each in checks) or self.record.gpus
        del self.record.health[:]
        for check in checks:
            self.record.health.add(subject=check.subject, outcome=check.outcome.name.lower(), text=plain(check.text))
        self._send_record()

    def note_seat(self, attempt: int, first_rank: int, ranks: int, logs: Sequence[pb.LogPattern]) -> None:
        seats = self.record.seats
        if seats and seats[-1].last_attempt > attempt:  # The files were found too late.
            return
        last = seats[-1] if seats and seats[-1].last_attempt >= attempt - 1 else pb.Seat()
        if (last.first_rank, last.ranks, list(last.logs)) == (first_rank, ranks, list(logs)):
            last.last_attempt = attempt
        else:
            seats.add(first_attempt=attempt, last_attempt=attempt, first_rank=first_rank, ranks=ranks, logs=logs)
            del seats[:-_MAX_SEATS]
        self._send_record()

    def note_worker(self, pid: int) -> None:
        """A wrapper or another container may have given it secrets that we lack."""
        if pid not in self._pids:
            self._pids.add(pid)
            with contextlib.suppress(OSError):
                pairs = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
                self._secrets.learn_environment(dict(pair.partition("=")[::2] for pair in pairs))
                self._secrets.learn_command(os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0"))

    def hide_secrets(self, seen: RankObservation) -> None:
        for error in (seen.look.error, seen.look.handling):
            if error.type:
                error.message, error.traceback = map(self._secrets.hide_known, (error.message, error.traceback))
        for stack in seen.look.stacks:
            stack.thread = self._secrets.hide_known(stack.thread)

    def note_incident(self, notice: Notice, attempt: int) -> None:
        self._incident = notice if notice.ends_attempt else self._incident
        self.run(self._send_output(attempt, notice))

    async def end_attempt(self, attempt: int, *, ends_job: bool) -> None:
        """The workers are gone, so their files are whole."""
        notices = [self._incident, Notice(output_ranks=[0]) if ends_job else None]
        self._incident = None
        self._pids.clear()
        wanted = [each for each in notices if each and self._files(attempt, each)]
        sending = [self.run(self._send_output(attempt, each, after_s=_LAST_LINES_S)) for each in wanted]
        if sending and ends_job:
            await asyncio.wait(sending, timeout=_AT_THE_END_S)

    def serve(self, request: pb.ReadLogRequest) -> None:
        async def answer() -> None:
            own_log = request.stream == pb.LogFile.LAUNCHER
            files = log_files.files_of([self.record], request.attempt, request.rank, own_log=own_log)
            offset = request.offset if request.HasField("offset") else None
            if file := next((each for each in files if each.stream == request.stream), None):
                piece = await self._read(file, offset, request.bytes, redacted=request.redacted)
            else:
                piece = pb.LogPiece(trouble="that output is not kept in a file")
            piece.id = request.id
            self._handle(events.Answered(AgentMessage(log_piece=piece)))

        self.run(answer())

    def _send_record(self) -> None:
        # A new message each time: protobuf frees nothing that has been put into one until all of it goes.
        self.record = pb.NodeRecord.FromString(self.record.SerializeToString())
        self._handle(events.Recorded(self.record))

    def _files(self, attempt: int, notice: Notice) -> list[pb.LogFile]:
        files = (file for rank in notice.output_ranks for file in log_files.files_of([self.record], attempt, rank))
        return log_files.distinct(files)

    async def _send_output(self, attempt: int, notice: Notice, after_s: float = 0.0) -> None:
        await asyncio.sleep(after_s)
        output = pb.Output(incident_at=notice.incident_at)
        for file in self._files(attempt, notice):
            if not (piece := await self._read(file, None, TAIL_BYTES, redacted=True)).trouble:
                file.mark = piece.size
                output.tails.add(file=file, text=piece.data.decode(errors="ignore"))
        if output.tails:
            self._handle(events.Answered(AgentMessage(output=output)))

    async def _read(self, file: pb.LogFile, offset: int | None, count: int, *, redacted: bool) -> pb.LogPiece:
        if self._readers < _MAX_READERS:
            read = functools.partial(log_reading.read_redacted, secrets=self._secrets) if redacted else log_reading.read
            self._readers += 1
            reading = asyncio.wrap_future(background.start(lambda: read(file, offset, count)))
            reading.add_done_callback(self._note_read)
            if (await asyncio.wait([reading], timeout=AGENT_LOG_READ_S))[0]:
                return reading.result()
        return pb.LogPiece(trouble="the disk does not answer")

    def _note_read(self, _: object) -> None:
        self._readers -= 1


def _shortened(words: list[str]) -> list[str]:
    kept, room = [], _MAX_COMMAND
    for word in words[:_MAX_WORDS]:
        word = f"{word[:_MAX_WORD]}..." if len(word) > _MAX_WORD else word
        if (room := room - len(word.encode())) < 0:
            break
        kept.append(word)
    return kept + ["..."] * (len(kept) < len(words))
