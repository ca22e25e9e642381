"""The one function that changes a NodeState. The agent runs it, and so does the simulator in the tests.

A node does what the supervisor says, one stage at a time. On each new stream it repeats where it stands, so nothing is
lost with a stream or with a supervisor.
"""

from __future__ import annotations

from typing import Any

from nccl_supervisor.agent.core import actions, events, offline
from nccl_supervisor.agent.core.actions import Action
from nccl_supervisor.agent.core.state import NodeState, Stage
from nccl_supervisor.proto import timeouts
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.checks_pb2 import RankChecks
from nccl_supervisor.proto.v1.observation_pb2 import RankObservation, RasAnswer
from nccl_supervisor.proto.v1.report_pb2 import Report

_MAX_BATCH_BYTES = 1 << 20


def step(state: NodeState, event: events.Event, now: float) -> list[Action]:
    match event:
        case events.Tick():
            return [*_stop_if_overdue(state, event, now), *offline.review(state, event, now)]
        case events.Observed():
            return _send_observations(state, event)
        case events.Received(message):
            return _obey(state, message, now)
        case events.Connected():
            return _greet(state, now)
        case events.Looked(look_id):
            state.look_id = look_id
            return [actions.ObserveRanks()]
        case events.RasAnswered(answer):
            signed = RasAnswer(node=state.hello.node)
            signed.MergeFrom(answer)
            return [_send(state, ras=signed)]
        case events.KeptChanged(kept):
            return _tell_and_repeat(state, kept=kept)
        case events.DiskAnswered(disk):
            return _tell_and_repeat(state, disk=disk)
        case events.Recorded(record):
            return _tell_and_repeat(state, record=record)
        case events.Answered(message):
            return [actions.Send(message)]
        case events.PairChecked(pair_answer):
            return [_send(state, pair_answer=pair_answer)]
        case events.Fenced():
            return _answer(state, fenced=pb.Fenced())
        case events.BecameReady(ready):
            state.stage = Stage.READY
            return _answer(state, ready=ready)
        case events.MustLeave(leaving, keeps_steps):
            return _leave(state, leaving, now, may_wait=keeps_steps and not state.supervisor_cannot_move)
        case events.Failed(reason):
            state.stage = Stage.ENDING
            return _leave(state, pb.Leaving(reason=reason), now)
        case events.WaitsSeen():
            return _watch_alone(state, event, now)
        case events.Resumed(attempt, greeting):
            return _resume(state, attempt, greeting, now)


# Orders


def _obey(state: NodeState, message: pb.SupervisorMessage, now: float) -> list[Action]:
    kind, term = message.WhichOneof("body"), message.state.term or message.term
    if kind == "welcome":
        if message.welcome.job_id != state.hello.job.id:
            state.job_state = None
        state.hello.job.id, state.hello.joined = message.welcome.job_id, True
        state.host_node, state.supervisor_cannot_keep = message.welcome.host_node, not message.welcome.orders_keeping
        state.supervisor_cannot_move = not message.welcome.moves_kept_state
        job = state.hello.job
        if (job.renew_after_s or job.max_repeats or job.no_restart_statuses) and not message.welcome.knows_budget_flags:
            flags = "--renew-after, --max-repeats and --no-restart-status"
            return [actions.say(f"{flags} have no effect, since the supervisor is of an earlier release. Upgrade it.")]
    elif state.job_state and 0 < term < state.job_state.term:
        return []  # Another supervisor has taken the job over since.
    elif kind == "state":
        kept = state.job_state or pb.StateCopy()
        if (message.state.term, message.state.revision) >= (kept.term, kept.revision):
            state.job_state, state.job_state_at = message.state, now
    elif kind == "hold_s":
        state.held_until = now + message.hold_s if message.hold_s else min(state.held_until, now)
    elif kind == "notice":
        return [actions.Show(message.notice)]
    elif kind == "report":
        _keep_past(state, message.report)
        return [actions.WriteReport(message.report)]
    elif kind == "read_log":
        return [actions.ReadLog(message.read_log)]
    elif kind == "disk":
        return [actions.UseDisk(message.disk)]
    elif kind == "forget":
        return [actions.ForgetKeptState()] if state.stage == Stage.READY else []
    elif kind == "leave":
        return _leave(state, message.leave, now)
    elif kind == "end":
        # A companion's command may outlive the supervisor's record of its job.
        return [] if _is_companion(state) and not state.leaving else [actions.Exit(message.end.exit_status)]
    elif kind == "pair_order":
        return [actions.CheckPair(message.pair_order)] if state.stage == Stage.READY else []
    elif kind == "start":
        return _start(state, message.attempt, message.start, now)
    elif kind == "stop" and message.stop.signal and _is_companion(state):
        return _pass_on_stop(state, message.stop)
    elif message.attempt == state.attempt:
        return _obey_in_attempt(state, message)
    return []


def _start(state: NodeState, attempt: int, start: pb.Start, now: float) -> list[Action]:
    is_next = state.stage == Stage.READY and (state.attempt is None or attempt > state.attempt)
    if not is_next:
        return []
    if state.leaving and not state.hello.job.escorted:  # The Start crossed our Leaving. We have nothing to end.
        return [actions.Send(state.answer)] if state.answer else []
    state.attempt, state.stage, state.needed_at = attempt, Stage.RUNNING, now
    state.fenced, state.answer, state.look_id = False, None, 0
    state.hello.start.CopyFrom(start)
    state.hello.ClearField("plan")
    return [actions.StartWorkers(attempt, start)]


def _pass_on_stop(state: NodeState, stop: pb.Stop) -> list[Action]:
    """An operator's stop is for the launcher, whatever the attempt."""
    is_known, state.stop_passed_on = stop.reminder and state.stop_passed_on, True
    return [] if is_known else [actions.SignalLauncher(stop.signal)]


def _obey_in_attempt(state: NodeState, message: pb.SupervisorMessage) -> list[Action]:
    if message.HasField("plan"):
        state.hello.plan.CopyFrom(message.plan)
    match message.WhichOneof("body"):
        case "look":
            return [actions.LookAtRanks(message.look)]
        case "ask_ras":
            return [actions.AskRas()]
        case "question" if state.stage == Stage.RUNNING:
            return [actions.AskRanks(message.question)]
        case "keep" if state.stage == Stage.RUNNING:
            return [actions.PassOnKeepOrder(message.keep)]
        case "give_up_saves":
            return [actions.GiveUpSaves()]
        case "fence":
            return _enter(state, Stage.FENCING, actions.FenceWorkers())
        case "stop" if state.stage == Stage.RUNNING:
            return _enter(state, Stage.ENDING, actions.StopWorkers(message.stop.signal))
        case "teardown" | "stop":  # Fenced workers can save nothing.
            return _enter(state, Stage.ENDING, actions.EndWorkers(message.teardown))
    return []


def _enter(state: NodeState, stage: Stage, action: Action) -> list[Action]:
    if stage <= state.stage:
        return []
    state.stage, state.answer = stage, None
    state.fenced |= isinstance(action, actions.FenceWorkers | actions.GiveUp)
    return [action]


def _is_companion(state: NodeState) -> bool:
    return state.hello.job.escorted and not state.hello.sidecar


# The node's own decisions


def _leave(state: NodeState, leaving: pb.Leaving, now: float, *, may_wait: bool = False) -> list[Action]:
    # A node that was drained or unfit may have stayed on, to supervise or to hand over. A signal ends that too.
    if state.leaving and (state.leaving.signal or not leaving.signal or state.hello.job.escorted):
        return []
    state.leaving, state.left_at = leaving, now
    return [_send(state, leaving=leaving), *([] if may_wait else _pass_on_signal(state))]


def _stop_if_overdue(state: NodeState, tick: events.Tick, now: float) -> list[Action]:
    """The supervisor may first want a last snapshot, and then says when to stop."""
    is_overdue = now - state.left_at >= timeouts.AGENT_LAST_SNAPSHOT_S or not tick.link.connected
    return _pass_on_signal(state) if is_overdue else []


def _pass_on_signal(state: NodeState) -> list[Action]:
    """A teardown that is under way ends the workers anyway."""
    if not state.leaving or not state.leaving.signal or state.stage != Stage.RUNNING or state.hello.job.escorted:
        return []
    return _enter(state, Stage.ENDING, actions.StopWorkers(state.leaving.signal))


def _watch_alone(state: NodeState, seen: events.WaitsSeen, now: float) -> list[Action]:
    if not offline.watches_alone(state, now):
        return []
    if reason := offline.overdue_wait(state, seen, now):
        # An abort hands a wrong tensor to every rank that is not fenced, and we can fence only our own.
        giving_up = actions.GiveUp(reason, abort=state.hello.start.nodes == 1)
        notice = actions.say(f"{reason} while no supervisor answers, so this node ends its workers")
        return [notice, *_enter(state, Stage.ENDING, giving_up)]
    return [actions.LookAtRanks(pb.LookRequest(id=state.look_id + 1))] if seen.waits else []


# What the node tells a supervisor, and keeps in order to tell it again


def _greet(state: NodeState, now: float) -> list[Action]:
    greeting: list[Action] = [_send(state, hello=state.greeting(now))]
    greeting += map(actions.Send, state.to_repeat.values())  # Before a Leaving or Ready is acted on.
    if state.leaving:
        greeting.append(_send(state, leaving=state.leaving))
    answer: list[Action] = [actions.Send(state.answer)] if state.answer else []
    if state.answer and state.answer.ready.gave_up:  # Before the deaths that it explains.
        greeting += answer
    return [*greeting, actions.ObserveRanks(whole=True), *answer]


def _resume(state: NodeState, attempt: int, kept: pb.Hello, now: float) -> list[Action]:
    """The settings are this process's, and the rest is the earlier one's."""
    hello = state.hello
    hello.agent_id, hello.node, hello.job.id, hello.joined = kept.agent_id, kept.node, kept.job.id, kept.joined
    hello.start.CopyFrom(kept.start)
    if kept.HasField("plan"):
        hello.plan.CopyFrom(kept.plan)
    state.attempt, state.stage, state.answer = attempt, Stage.RUNNING, None
    state.job_state, state.job_state_at = kept.state if kept.HasField("state") else None, now
    _keep_past(state, kept.report)
    return [actions.say(f"resuming the watch over attempt {attempt}")]


def _keep_past(state: NodeState, report: Report) -> None:
    """A JobState has no evidence. That of one node's report is enough."""
    # A new message each time: protobuf frees nothing that has been copied into one until all of it goes.
    past = Report(id=report.id, started_at=report.started_at, attempts=report.attempts, incidents=report.incidents)
    for incident in past.incidents if state.hello.start.node_rank else ():
        incident.ClearField("evidence")
    state.past = past


def _answer(state: NodeState, **body: Any) -> list[Action]:
    send = _send(state, **body)
    state.answer = send.message
    return [send]


def _tell_and_repeat(state: NodeState, **body: Any) -> list[Action]:
    send = _send(state, **body)
    state.to_repeat |= dict.fromkeys(body, send.message)
    return [send]


def _send_observations(state: NodeState, observed: events.Observed) -> list[Action]:
    sends: list[Action] = []
    batch: list[RankObservation] = []
    checks: list[RankChecks] = []
    size = 0
    for count, seen in enumerate(observed.ranks, 1):
        batch.append(seen)
        checks += (own := [each for each in observed.checks if each.rank == seen.rank])
        size, is_last = size + seen.ByteSize() + sum(each.ByteSize() for each in own), count == len(observed.ranks)
        if size >= _MAX_BATCH_BYTES or is_last:
            state.serial += 1
            observations = pb.Observations(ranks=batch, look_id=state.look_id if is_last else 0, serial=state.serial)
            observations.slowed_by_standbys = observed.slowed_by_standbys
            observations.checks.extend(checks)
            sends.append(_send(state, observations=observations))
            batch, checks, size = [], [], 0
    return sends


def _send(state: NodeState, **body: Any) -> actions.Send:
    return actions.Send(pb.AgentMessage(attempt=state.attempt, **body))
