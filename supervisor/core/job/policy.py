"""The decisions that depend on who starts the workers: our agents (`launched`) or another launcher (`external`)."""

from __future__ import annotations

import abc
import math

from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict
from nccl_supervisor.supervisor.core.diagnosis.watch import Watch
from nccl_supervisor.supervisor.core.job.lifecycle import Lifecycle
from nccl_supervisor.supervisor.core.job.roster import Node

_REPEAT_WAITING_AFTER_S = 2.0


class Policy(abc.ABC):
    """Chooses the moves of a Lifecycle. It holds nothing that a later supervisor would miss."""

    def __init__(self, life: Lifecycle) -> None:
        self._life = life
        self._last_waiting = ("", -math.inf)  # The text, and when it was said.

    # Between attempts

    @abc.abstractmethod
    def start_or_end(self, now: float) -> None:
        """Called at each event."""

    @abc.abstractmethod
    def next_world_size(self) -> int | None:
        """None if no attempt can follow as things stand."""

    @abc.abstractmethod
    def waiting_text(self) -> str: ...

    # While an attempt runs

    @abc.abstractmethod
    def defers_to_launcher(self, watch: Watch, now: float) -> bool:
        """Whether to look for no fault at this event."""

    @abc.abstractmethod
    def act_on(self, verdict: Verdict, watch: Watch, now: float) -> None: ...

    @abc.abstractmethod
    def review_members(self, watch: Watch, now: float) -> None:
        """Called at each event that brings no verdict."""

    @abc.abstractmethod
    def spares_wait_s(self) -> float:
        """How long the job is kept for its spares' sake while every member is lost."""

    @abc.abstractmethod
    def close_attempt(self, now: float) -> None:
        """Every member has answered the last order, or its time is up. Called until it calls `end_attempt`."""

    # At any time

    @abc.abstractmethod
    def on_greeting(self, node: Node) -> None: ...

    @abc.abstractmethod
    def on_spare(self, node: Node) -> None:
        """A node without a place has become ready."""

    @abc.abstractmethod
    def on_leaving(self, node: Node, now: float) -> None: ...

    @abc.abstractmethod
    def restart(self, now: float) -> None:
        """At an operator's word, while an attempt runs."""

    @abc.abstractmethod
    def stop(self, now: float) -> None:
        """At an operator's word."""

    @abc.abstractmethod
    def drain(self, name: str, now: float) -> None:
        """At an operator's word."""

    @abc.abstractmethod
    def let_leavers_go(self, now: float) -> None:
        """Called at each event, after all else."""

    def _say_waiting(self, text: str, since: float, now: float) -> None:
        """A count that keeps changing is told every few seconds, and a short wait not at all."""
        last_text, last_at = self._last_waiting
        if (text != last_text or last_at < since) and now >= max(last_at, since) + _REPEAT_WAITING_AFTER_S:
            self._last_waiting = text, now
            self._life.out.say(text)
