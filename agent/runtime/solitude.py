"""What an agent does while no supervisor answers: it keeps training running, and waits for a bounded time."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nccl_supervisor.agent.probes.activity import stop_state
from nccl_supervisor.agent.runtime.attempt import Attempt
from nccl_supervisor.agent.runtime.voice import Voice
from nccl_supervisor.agent.workers.rank import Rank
from nccl_supervisor.proto.text import plain, seconds_text
from nccl_supervisor.proto.timeouts import default_busy_timeout_s
from nccl_supervisor.proto.v1.observation_pb2 import Look
from nccl_supervisor.proto.v1.supervisor_pb2 import JobSpec

_MENTION_AFTER_S = 3.0
_LEAST_PATIENCE_S = 20.0
_ORDERS_S = 60.0
_FAREWELL_S = 3.0


@dataclass(frozen=True)
class Decision:
    say: str = ""
    exit_status: int | None = None


class Solitude:
    def __init__(self, job: JobSpec, voice: Voice, now: float) -> None:
        self.host_node = ""  # Whose launcher hosts the supervisor, if one does.
        self._job = job
        self._voice = voice
        self._connected_at = self._needed_at = now
        self._excused_at = -math.inf  # The last moment at which a rank was paused, or the end of a hold.
        self._mentioned = False

    def hold(self, until: float) -> None:
        self._excused_at = until

    def alone_s(self, now: float) -> float:
        return now - self._connected_at

    def review(self, now: float, *, busy: bool, ordered: bool) -> Decision:
        """`busy`: a stage is under way, with a deadline of its own. `ordered`: a teardown has begun."""
        uplink, hello, attempt = self._voice.uplink, self._voice.hello, self._voice.attempt
        where = f"the supervisor at {uplink.endpoint.target}" + (
            f" on {plain(self.host_node)}" if self.host_node else ""
        )
        statuses = attempt.statuses if attempt else []
        training = attempt is not None and len(statuses) < len(attempt.ranks) and not any(statuses)
        if busy or (training and not self._voice.leaving):
            self._needed_at = now
        may_end = not self._job.escorted  # An escorted job's end is its own launcher's to decide.
        if uplink.connected:
            # A supervisor that is connected and broken must not keep a dead job's GPUs for ever.
            needs_orders = may_end and not ordered and (any(statuses) or self._job.max_nodes == 1)
            if needs_orders and now - self._needed_at > _ORDERS_S:
                text = f"{where} gives no orders, so this node ends with its workers' status"
                return Decision(text, exit_status=int(any(statuses) or not statuses))
            self._connected_at = now
            back, self._mentioned = self._mentioned and hello.HasField("start"), False
            return Decision(f"{where} answers again" if back else "")
        if may_end and uplink.refused and attempt is None:
            return Decision(f"{where} refuses this node: {plain(uplink.trouble)}", exit_status=2)
        waited_s = now - max(self._needed_at, self._connected_at)
        trouble = f" ({plain(uplink.trouble)})" if uplink.trouble else ""
        if may_end and waited_s > self._patience_s():
            succeeded = bool(statuses) and not any(statuses) and not self._voice.leaving
            text = f"{where} has not answered for {seconds_text(self.alone_s(now))}{trouble}, so this node gives up"
            return Decision(text + (" with its workers' status" if attempt else ""), exit_status=int(not succeeded))
        if not self._mentioned and self.alone_s(now) >= _MENTION_AFTER_S:
            self._mentioned = True
            return Decision(f"lost {where}; training goes on{trouble}" if training else f"waiting for {where}{trouble}")
        return Decision()

    def overdue(self, attempt: Attempt, now: float) -> str:
        """Names a wait that is past the busy timeout. With no view of other nodes, that is all that is sure."""
        if any(map(_is_excused, attempt.ranks.values())):
            self._excused_at = max(self._excused_at, now)
        for rank in attempt.ranks.values():
            worker = rank.listening
            if worker is None or worker.look is None or not worker.heartbeat.seems_waiting:
                continue
            timeouts_s = [worker.look.call.timeout_s, *(group.timeout_s for group in worker.look.groups)]
            limit_s = self._job.busy_timeout_s or default_busy_timeout_s(max(timeouts_s))
            if min(worker.look.parked_s, worker.heartbeat.still_s, now - self._excused_at) >= limit_s:
                return f"rank {rank.number} had waited past the busy timeout ({seconds_text(limit_s)})"
        return ""

    def _patience_s(self) -> float:
        if self._voice.leaving:
            return _FAREWELL_S
        if not self._voice.hello.joined:
            return self._job.join_timeout_s
        return max(4 * self._job.node_timeout_s, _LEAST_PATIENCE_S)


def _is_excused(rank: Rank) -> bool:
    worker = rank.worker
    if worker is None or rank.exit:
        return False
    debugging = worker.look is not None and worker.look.doing == Look.DEBUGGING
    return worker.paused or debugging or (rank.tree.visible and stop_state(worker.pid)[1])
