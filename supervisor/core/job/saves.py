"""Decides when the saves that hold up an attempt's end can no longer finish.

A rank that waits for its peers inside a save cannot know whether they are still writing. Only the whole job shows that.
"""

from __future__ import annotations

import math

from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.observation_pb2 import PendingSave
from nccl_supervisor.supervisor.core.job import phases
from nccl_supervisor.supervisor.core.job.lifecycle import Lifecycle

_REVIEW_EVERY_S = 0.4
# How long every save must have waited for its peers. A rank that is fenced outside the save will never come. If all are
# inside, or may yet come, this may be one long collective.
_PEER_IS_FENCED_S = 0.3
_PEERS_MAY_COME_S = 5.0


class StuckSaves:
    """Since when every save under way has waited for its peers."""

    def __init__(self, life: Lifecycle) -> None:
        self._life = life
        self._reviewed_at = -math.inf
        self._waiting_since = math.inf

    def review(self, now: float) -> None:
        life = self._life
        # A companion waits for saves before it signals its launcher, while the attempt still runs.
        may_wait = life.state.phase in phases.STOPPING or (life.spec.escorted and life.live_watch)
        if not (life.watch and may_wait):
            self._waiting_since = math.inf
        elif now - self._reviewed_at >= _REVIEW_EVERY_S:
            self._reviewed_at, seen = now, life.watch.observed.seen.values()
            saves = [each.pending_save for each in seen if each.HasField("pending_save")]
            saves = [save for save in saves if save.state not in (PendingSave.DIED, PendingSave.FAILED)]
            all_wait = bool(saves) and all(save.awaited and save.state == PendingSave.WAITS_FOR_PEERS for save in saves)
            self._waiting_since = min(self._waiting_since, now) if all_wait else math.inf
            is_hopeless = life.state.phase == phases.FENCING and len(saves) < len(seen)
            if now - self._waiting_since >= (_PEER_IS_FENCED_S if is_hopeless else _PEERS_MAY_COME_S):
                life.out.send(life.roster.awaited, pb.SupervisorMessage(give_up_saves=pb.GiveUpSaves()))
