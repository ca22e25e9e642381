"""When to ask NCCL's RAS service, and what its answers add.

A question goes round every rank of the job, so one node is asked, and only on suspicion: while a rank seems to wait for
a group that we cannot read, and once before a verdict that the answer matters to. The question's own traffic makes an
idle rank look busy for a moment. So while a timeout runs and no rank moves, it is not repeated.
"""

from __future__ import annotations

import dataclasses
import math

from nccl_supervisor.proto.timeouts import RAS_ANSWER_S
from nccl_supervisor.proto.v1.observation_pb2 import RasAnswer
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis.diagnose import Diagnosis
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RasView
from nccl_supervisor.supervisor.core.diagnosis.verdict import RasUnavailable, Verdict
from nccl_supervisor.supervisor.core.diagnosis.waits import may_wait_unseen

_ASK_EVERY_S = 2.0
_ASK_AGAIN_S = 5.0  # After an answer that explained nothing.
_MAX_TROUBLES_TOLD = 4
_ABOUT_LINKS = (Incident.NETWORK, Incident.NODE)


class RasQuestions:
    """The latest answer of one attempt, and since when each of its lags has been the same."""

    def __init__(self) -> None:
        self.deadline = -math.inf  # For the question under way.
        self._answer: RasAnswer | None = None
        self._lags: list[RasAnswer.Lag] = []  # Of the last answer that was not trouble, like `_answered_at`.
        self._answered_at = self._asked_at = -math.inf
        self._first_heard: dict[bytes, float] = {}
        self._questions = 0
        self._told: set[str] = set()

    def view(self, now: float) -> RasView | None:
        if not self._questions:
            return None
        since = [(lag, self._first_heard[lag.SerializeToString()]) for lag in self._lags]
        return RasView(self._answer, [(lag, now - at) for lag, at in since if at < self._answered_at])

    def is_due(self, diagnosis: Diagnosis, now: float) -> bool:
        views = diagnosis.snapshot.with_look
        parked_s = [view.look.parked_s for view in views if view.look and may_wait_unseen(view)]
        if not parked_s or now < max(self.deadline, self._asked_at + _ASK_EVERY_S):
            return False
        is_old = now >= self._asked_at + _ASK_AGAIN_S
        if self._answered_at < self._asked_at:
            return is_old
        unconfirmed = self._answered_at in self._first_heard.values()
        moved = min(parked_s) < now - self._answered_at
        # A rank can stop, or fall behind, with no move that we see.
        return unconfirmed or moved or (is_old and not diagnosis.countdowns)

    def ask(self, diagnosis: Diagnosis, now: float) -> int | None:
        """A rank whose node is to be asked, in turn, or None if no node can be."""
        able = [view for view in diagnosis.snapshot.alive if view.seen.has_ras and not (view.lost or view.seen.stopped)]
        if not able:
            return None
        self._answer, self._asked_at, self.deadline = None, now, now + RAS_ANSWER_S
        self._questions += 1
        nodes = list({view.node: view.rank for view in able}.values())
        return nodes[(self._questions - 1) % len(nodes)]

    def new_trouble(self) -> RasUnavailable | None:
        """For the log, which has promised that RAS replaces the recorder. The first may only be NCCL's set-up."""
        answer = self._answer
        if not (answer and answer.trouble) or answer.trouble in self._told or len(self._told) >= _MAX_TROUBLES_TOLD:
            return None
        self._told.add(answer.trouble)
        return RasUnavailable(answer.node, answer.trouble)

    def hear(self, answer: RasAnswer, now: float) -> None:
        self._answer, self.deadline = answer, -math.inf
        if not answer.trouble:
            self._lags, self._answered_at = list(answer.lags), now
            keys = (lag.SerializeToString() for lag in self._lags)
            self._first_heard = {key: self._first_heard.get(key, now) for key in keys}


def is_needed(diagnosis: Diagnosis) -> bool:
    """Whether the verdict should wait for a fresh answer."""
    assert diagnosis.verdict is not None
    return diagnosis.verdict.kind in _ABOUT_LINKS or _is_only_evidence(diagnosis)


def checked_verdict(diagnosis: Diagnosis) -> Verdict | None:
    """The verdict, once RAS has been asked. None if it depends on an earlier answer, which may no longer hold."""
    verdict, answer = diagnosis.verdict, diagnosis.snapshot.ras.answer if diagnosis.snapshot.ras else None
    assert verdict is not None
    if verdict.kind in _ABOUT_LINKS:
        return dataclasses.replace(verdict, ras_checked=True)
    return None if _is_only_evidence(diagnosis) and (answer is None or answer.trouble) else verdict


def _is_only_evidence(diagnosis: Diagnosis) -> bool:
    blamed = diagnosis.verdict.ranks if diagnosis.verdict and not diagnosis.snapshot.failed else ()
    return any(wait.ras and not wait.awaited.isdisjoint(blamed) for wait in diagnosis.waits.all)
