"""The agent of `supervisor agent` with no command. It watches whatever trainer attaches to its socket.

It may be killed at any moment. What it knows of the attempt is kept in a file beside the socket, so to the supervisor
the next sidecar is the same agent, back on a new stream.
"""

from __future__ import annotations

import base64
import contextlib
import fcntl
import json
import math
import os
import time
from pathlib import Path

from google.protobuf.message import DecodeError

from nccl_supervisor.agent.core.events import Event, MustLeave, Received, Resumed
from nccl_supervisor.agent.external.agent import ExternalAgent
from nccl_supervisor.agent.launched.launch import LaunchError
from nccl_supervisor.agent.runtime.agent import Surroundings
from nccl_supervisor.agent.runtime.attempt import Attempt
from nccl_supervisor.ncclext.shared import presence
from nccl_supervisor.proto.transport import new_id
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb

_STATE_VERSION = 1
# How long no process of the trainer must be seen. Before any worker, a script may be between two of its programs.
_GONE_S = 2.0
_GONE_BEFORE_WORKERS_S = 30.0


class Sidecar(ExternalAgent):
    """Also holds the socket's lock, and when the trainer was last seen. It serves one job after another."""

    def __init__(self, socket: Path, hello: pb.Hello, surroundings: Surroundings, *, exit_with_trainer: bool) -> None:
        self._first_hello = pb.Hello.FromString(hello.SerializeToString())
        super().__init__(socket, hello, surroundings)
        self._socket = socket
        self._state_file = Path(f"{socket}.state")
        self._exit_with_trainer = exit_with_trainer
        self._stopped_by = 0
        self._present_at = 0.0
        self._unsaved = False
        self._lock = _claim(socket)

    async def run(self) -> int:
        try:
            self._resume()
            self._arrivals.listener.listen()
        except OSError as error:
            raise LaunchError(f"cannot listen on {self._socket}: {error.strerror or error}") from None
        while True:
            await self._serve_job()
            if self._handed_over:
                break
            self._forget()
            if self._state.leaving:  # Otherwise the supervisor had ended the job, and the trainer is a new one.
                if self._exit_with_trainer:
                    break
                await self._clock.until(lambda: bool(self._stopped_by) or self._trainer_is_present(), math.inf)
            if self._stopped_by:
                break
            hello = pb.Hello.FromString(self._first_hello.SerializeToString())
            hello.agent_id, hello.job.id = new_id(), new_id()
            self._take_job(hello)
        return 128 + self._stopped_by if self._stopped_by else 0

    @property
    def _handed_over(self) -> bool:
        """We were stopped in the middle of a job, which the next sidecar takes from the state file."""
        return bool(self._stopped_by) and not self._state.leaving

    def stop(self, number: int) -> None:
        self._stopped_by = number
        if self._trainer_is_present() or not self._uplink.link.connected:
            self._save()
            self._exit_status = 0
        else:
            self._handle(MustLeave(pb.Leaving()))
        self._clock.notify()

    def pass_on(self, number: int) -> None:
        """The trainer gets its signals from its own container."""

    def _tick(self, now: float) -> None:
        if self._trainer_is_present() or not os.path.exists(presence.path(str(self._socket))):
            self._present_at = now
        elif now - self._present_at >= (_GONE_S if self._attempt else _GONE_BEFORE_WORKERS_S):
            self._handle(MustLeave(pb.Leaving()))
        if self._unsaved:
            self._save()
        super()._tick(now)

    def _handle(self, event: Event) -> None:
        super()._handle(event)
        if isinstance(event, Received):
            if event.message.HasField("start") or event.message.HasField("plan"):
                self._save()
            self._unsaved |= event.message.WhichOneof("body") in ("report", "state")

    def _end(self, exit_status: int) -> None:
        if not self._state.leaving:  # The job was ended while we were away.
            self._free_members()
        super()._end(exit_status)

    def _printed_here(self, rank: int) -> bool:
        return False

    def _trainer_is_present(self) -> bool:
        return presence.is_present(str(self._socket))

    def _save(self) -> None:
        self._unsaved = False
        if (attempt := self._attempt) and not self._state.leaving:
            hello = base64.b64encode(self._state.greeting(self._clock.now()).SerializeToString()).decode()
            workers = [member.hello for member in self._members]
            state = {"version": _STATE_VERSION, "hello": hello, "attempt": attempt.number, "workers": workers}
            state["saved_at"] = time.time()
            draft = self._state_file.with_suffix(".draft")
            with contextlib.suppress(OSError):  # The next sidecar would take the workers for a new job's.
                draft.touch(mode=0o600)
                draft.write_text(json.dumps(state))
                draft.replace(self._state_file)

    def _resume(self) -> None:
        try:
            state = json.loads(self._state_file.read_text())
            kept = pb.Hello.FromString(base64.b64decode(state["hello"]))
            if state["version"] != _STATE_VERSION or kept.job.name != self._job.name:
                return
            if kept.HasField("state"):
                kept.state.age_s += max(time.time() - state.get("saved_at", math.inf), 0.0)
            attempt = Attempt(int(state["attempt"]), kept.start, self._clock)
            members = [self._arrivals.expect(worker) for worker in state["workers"]]
        except (OSError, ValueError, KeyError, TypeError, DecodeError):
            return
        self._seat(members, attempt)
        self._attempt = attempt
        self._handle(Resumed(attempt.number, kept))

    def _forget(self) -> None:
        with contextlib.suppress(OSError):
            self._state_file.unlink(missing_ok=True)
            if not self._trainer_is_present():
                os.unlink(presence.path(str(self._socket)))


def _claim(socket: Path) -> int:
    """Returns a lock that lasts as long as this process. A second sidecar would replace the socket without an error."""
    try:
        socket.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(f"{socket}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if socket.is_socket():
            socket.unlink()
        elif socket.exists():
            raise OSError(0, "it exists and is no socket")
    except BlockingIOError:
        raise LaunchError(f"another agent listens on {socket}. Give each its own --socket.") from None
    except OSError as error:
        raise LaunchError(f"cannot listen on {socket}: {error.strerror}. Give --socket a writable place.") from None
    return lock
