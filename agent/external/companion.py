"""The agent of `supervisor agent -- COMMAND`. The command runs as it would without us, and goes on if we die.

With --max-restarts it is run again after a failure, as a script needs that starts its own ranks.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import signal
from collections.abc import Mapping

from nccl_supervisor.agent.core.events import MustLeave
from nccl_supervisor.agent.core.reruns import Reruns
from nccl_supervisor.agent.core.state import Stage
from nccl_supervisor.agent.external.agent import ExternalAgent
from nccl_supervisor.agent.external.command import Command
from nccl_supervisor.agent.launched.environment import companion_environment
from nccl_supervisor.agent.launched.launch import LaunchError
from nccl_supervisor.agent.runtime.agent import Surroundings
from nccl_supervisor.agent.runtime.attempt import Attempt
from nccl_supervisor.proto.text import exit_text, seconds_text
from nccl_supervisor.proto.timeouts import FAREWELL_S, KILL_S
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.report_pb2 import Report


class Companion(ExternalAgent):
    """Also holds the command's current run, its reruns, and the signal that stopped it."""

    def __init__(
        self,
        words: list[str],
        environment: Mapping[str, str],
        hello: pb.Hello,
        surroundings: Surroundings,
        reruns: Reruns,
    ) -> None:
        socket = surroundings.folder / "workers.sock"
        self._reruns = reruns
        super().__init__(socket, hello, surroundings)
        self._words = words
        self._environment = companion_environment(environment, socket)
        self._command: Command | None = None
        self._attempt_before_run: Attempt | None = None
        self._interrupted = math.inf, -1  # When we last ended workers for a restart, and how many had come by then.
        self._stopped_by = 0
        self._stopping: asyncio.Task[None] | None = None

    async def run(self) -> int:
        self._arrivals.listener.listen()
        if self._stopped_by:
            return 128 + self._stopped_by
        following = asyncio.create_task(self._follow(self._start_command()))
        try:
            await self._serve_job()
        except Exception as error:
            self._console.say(f"stopped watching after an error of our own; training goes on: {error!r}")
        self._arrivals.listener.close()
        return await following

    def stop(self, number: int) -> None:
        self._stopped_by = number
        self._note_signalled()
        self._clock.notify()
        if self._stopping or not self._attempt or self._state.stage != Stage.RUNNING:
            self.pass_on(number)  # A second signal cuts short the time to save.
        else:
            self._stopping = asyncio.create_task(self._stop_after_saves(number, self._attempt))

    def pass_on(self, number: int) -> None:
        if self._command:
            self._command.signal(number)

    def _tick(self, now: float) -> None:
        super()._tick(now)
        if self._surroundings.folder.exists():  # If it has been removed and made again, it lacks the socket.
            with contextlib.suppress(OSError):
                self._arrivals.listener.listen()

    def _complete_offer(self, offer: pb.Offer) -> None:
        self._reruns.add_to(offer)

    async def _get_ready(self, ready: pb.Ready, survivors: list[int]) -> None:
        self._reruns.follow(self._state.hello.plan)
        if self._state.fenced and self._state.hello.plan.state == Report.WAITING:
            self._interrupted = self._clock.now(), self._arrivals.count
        await super()._get_ready(ready, survivors)
        self._clock.notify()

    def _printed_here(self, rank: int) -> bool:
        return any(member.rank.number == rank for member in self._members)

    def _note_signalled(self) -> None:
        for member in self._members or self._offered:
            member.tree.signalled = True
        self._observe()

    async def _stop_after_saves(self, number: int, attempt: Attempt) -> None:
        """The launcher hands the signal on, and a worker without a handler would die in the middle of its save."""
        deadline = self._clock.now() + self._job.shutdown_timeout_s
        try:
            if not any(rank.has_handler(number) for rank in self._ranks) and await attempt.saves.find():
                await attempt.saves.finish(deadline, to_hold=self._ranks)
                attempt.saves.note_cut()
        finally:
            self.pass_on(number)

    # The runs of the command

    def _start_command(self) -> Command:
        count = {"TORCHELASTIC_RESTART_COUNT": str(self._reruns.used)} if self._reruns.limit else {}
        self._attempt_before_run, self._interrupted = self._attempt, (math.inf, -1)
        self._command = Command(self._words, {**self._environment, **count}, self._clock.notify)
        return self._command

    async def _follow(self, command: Command) -> int:
        """Returns the status of the last run, once the supervisor has been told."""
        while True:
            began_at = self._clock.now()
            await self._await_end(command)
            status = command.shell_status
            if not await self._is_rerun_due(command):
                break
            await self._prepare_rerun(command, lasted_s=self._clock.now() - began_at)
            if self._stopped_by:
                status = 128 + self._stopped_by
                break
            try:
                command = self._start_command()
            except LaunchError as error:
                self._console.say(str(error))
                status = status or 1
                break
        if self._stopped_by == signal.SIGTERM == -(command.status or 0):
            command.signal_group(signal.SIGTERM)  # A shell script dies of it, and would leave its launcher training.
        self._handle(MustLeave(pb.Leaving(signal=self._stopped_by, exit_status=status)))
        return status

    @property
    def _was_interrupted(self) -> bool:
        return self._interrupted[1] == self._arrivals.count

    async def _await_end(self, command: Command) -> None:
        patience_s = max(self._job.shutdown_timeout_s, FAREWELL_S)

        def lingers() -> bool:
            may_restart = any(each.facts["restarts"] < each.facts["max_restarts"] for each in self._members)
            is_overdue = self._was_interrupted and self._clock.now() - self._interrupted[0] >= patience_s
            return is_overdue and self._reruns.any_left and not (may_restart or self._stopped_by)

        await self._clock.until(lambda: command.status is not None or lingers(), math.inf)
        if command.status is None:
            self._console.say(f"killing the command, which has outlived its workers by {seconds_text(patience_s)}")
            command.signal_group(signal.SIGKILL)
            await self._clock.until(lambda: command.status is not None, math.inf)

    async def _is_rerun_due(self, command: Command) -> bool:
        """The command often ends before the verdict on its workers, so this waits for that."""
        if self._stopped_by or not self._reruns.limit:
            return False
        was_killed = (command.status or 0) < 0 and all(member.tree.pid != command.pid for member in self._members)
        if was_killed and not any(rank.tree.status for rank in self._ranks):
            self._note_signalled()  # Its workers are not to blame for what its death does to them.
        await self._clock.until(lambda: self._state.stage != Stage.RUNNING or bool(self._stopped_by), FAREWELL_S)
        if self._state.stage != Stage.RUNNING:
            await self._await_teardown()
        plan = self._state.hello.plan if self._attempt is not self._attempt_before_run else None
        status = command.shell_status
        if self._stopped_by or self._reruns.is_due(status, plan, was_interrupted=self._was_interrupted):
            return not self._stopped_by
        if status and plan and plan.state == Report.SUCCEEDED:
            self._console.say("not starting the command again, since it failed after its ranks had finished")
        return False

    async def _prepare_rerun(self, command: Command, lasted_s: float) -> None:
        backoff_s = self._reruns.charge(lasted_s)
        delay = f" in {seconds_text(backoff_s)}, since it keeps failing within a minute" if backoff_s else ""
        count = f"{self._reruns.used} of {self._reruns.current_limit}"
        how = exit_text(command.status or 0)
        self._console.say(f"the command has ended with {how}; starting it again{delay} ({count})")
        self._note_signalled()
        self._arrivals.kill_all()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(command.kill_session(), KILL_S)
        await self._await_teardown()
        self._uplink.send(pb.AgentMessage(backoff_s=backoff_s))
        await self._clock.until(lambda: bool(self._stopped_by), backoff_s)
        self._arrivals.forget_all()

    async def _await_teardown(self) -> None:
        def is_over() -> bool:
            cannot_come = self._exit_status is not None or not (self._uplink.link.connected or self._busy)
            return self._state.stage == Stage.READY or cannot_come or bool(self._stopped_by)

        await self._clock.until(is_over, self._job.shutdown_timeout_s + FAREWELL_S)
