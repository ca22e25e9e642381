"""What a node does while no supervisor answers: it keeps training running, and waits for a bounded time."""

from __future__ import annotations

from nccl_supervisor.agent.core.actions import Action, Exit, say
from nccl_supervisor.agent.core.events import Link, Tick, WaitsSeen
from nccl_supervisor.agent.core.state import NodeState, Stage
from nccl_supervisor.proto import timeouts
from nccl_supervisor.proto.text import plain, seconds_text

_ALONE_AFTER_S = 1.0
_MENTION_AFTER_S = 3.0
_ORDERS_S = 60.0
_LEAVING_PATIENCE_S = 3.0
_FAREWELL_WITHOUT_SUPERVISOR_S = 1.0


def watches_alone(state: NodeState, now: float) -> bool:
    return state.stage == Stage.RUNNING and now - state.connected_at > _ALONE_AFTER_S


def overdue_wait(state: NodeState, seen: WaitsSeen, now: float) -> str:
    """Names a wait that is past the busy timeout. With no view of other nodes, that is all that is sure."""
    if seen.paused:
        state.paused_at = now
    timed_s = now - max(state.paused_at, state.held_until)
    for wait in seen.waits:
        limit_s = state.hello.job.busy_timeout_s or timeouts.default_busy_timeout_s(wait.group_timeout_s)
        if min(wait.waited_s, timed_s) >= limit_s:
            return f"rank {wait.rank} had waited past the busy timeout ({seconds_text(limit_s)})"
    return ""


def review(state: NodeState, tick: Tick, now: float) -> list[Action]:
    training = None in tick.statuses and not any(tick.statuses)
    if tick.busy or (training and not state.leaving):
        state.needed_at = now
    # Under another launcher, that one decides when the job is over.
    ending = _farewell(state, tick, now) if state.hello.job.escorted else _lost_patience(state, tick, now)
    if tick.link.connected:
        state.connected_at = now
    return ending or _news(state, tick.link, now, training=training)


def _farewell(state: NodeState, tick: Tick, now: float) -> list[Action]:
    heard = tick.link.connected or state.hello.hosts_supervisor
    patience_s = timeouts.FAREWELL_S if heard else _FAREWELL_WITHOUT_SUPERVISOR_S
    if tick.link.connected and state.hello.job.HasField("keep_every_s"):
        patience_s += state.hello.job.shutdown_timeout_s  # The supervisor lets us go once the last step is written.
    is_over = now - state.left_at >= patience_s
    # Fenced workers must not be left so. Those that are only being waited for can be.
    return [Exit(0)] if is_over and not (tick.busy and state.fenced) else []


def _lost_patience(state: NodeState, tick: Tick, now: float) -> list[Action]:
    link, statuses = tick.link, [status for status in tick.statuses if status is not None]
    if link.connected:
        # A supervisor that is connected and broken must not keep a dead job's GPUs for ever.
        needs_orders = state.stage == Stage.RUNNING and (any(statuses) or state.hello.job.max_nodes == 1)
        if not needs_orders or now - state.needed_at <= _ORDERS_S:
            return []
        text = f"{_where(state, link)} gives no orders, so this node ends with its workers' status"
        return [say(text), Exit(int(any(statuses) or not statuses))]
    if link.refused and state.attempt is None:
        return [say(f"{_where(state, link)} refuses this node: {plain(link.trouble)}"), Exit(2)]
    if now - max(state.needed_at, state.connected_at) <= _patience_s(state):
        return []
    succeeded = bool(statuses) and not any(statuses) and not state.leaving
    silence = f"has not answered for {seconds_text(now - state.connected_at)}{_trouble(link)}"
    status = "" if state.attempt is None else " with its workers' status"
    return [say(f"{_where(state, link)} {silence}, so this node gives up{status}"), Exit(int(not succeeded))]


def _patience_s(state: NodeState) -> float:
    if state.leaving:
        return _LEAVING_PATIENCE_S
    job = state.hello.job
    return timeouts.idle_agent_patience_s(job.node_timeout_s) if state.hello.joined else job.join_timeout_s


def _news(state: NodeState, link: Link, now: float, *, training: bool) -> list[Action]:
    if link.connected:
        is_back, state.said_offline = state.said_offline and state.attempt is not None, False
        return [say(f"{_where(state, link)} answers again")] if is_back else []
    if state.said_offline or now - state.connected_at < _MENTION_AFTER_S:
        return []
    state.said_offline, where = True, _where(state, link)
    return [say((f"lost {where}; training goes on" if training else f"waiting for {where}") + _trouble(link))]


def _where(state: NodeState, link: Link) -> str:
    return f"the supervisor at {link.target}" + (f" on {plain(state.host_node)}" if state.host_node else "")


def _trouble(link: Link) -> str:
    return f" ({plain(link.trouble)})" if link.trouble else ""
