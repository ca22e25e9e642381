"""How a job stands, worked out once from its report.

The terminal, the page, the metrics and the webhook all show a `Summary`, and draw no conclusion of their own. It
follows from the report's values alone: no clock is read, and no sentence is parsed.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from nccl_supervisor.proto.text import duration_text, kind_text, plain
from nccl_supervisor.proto.v1.report_pb2 import Incident, RankStatus, Report
from nccl_supervisor.supervisor.view.rank_summary import RankSummary, counts_text, summarize_ranks

# Ranks of a healthy job wait for each other all the time. A wait this long is no longer part of a step.
LONG_WAIT_S = 10.0
# An agent needs two heartbeats and a report before it has a rate of collectives to tell.
_FIRST_RATE_S = 3.0


class Condition(enum.Enum):
    """How a job stands. The values are public: the metrics and the webhook carry them."""

    PENDING = "pending"  # It waits for nodes or for its launcher, and no fault is the cause.
    TAKING_OVER = "taking_over"  # A new supervisor does not know yet whether it trains.
    STARTING = "starting"  # Until every rank has been through a collective.
    TRAINING = "training"
    WAITING = "waiting"  # Some rank waits for another.
    QUIET = "quiet"  # No collective lately, and nobody waits.
    STALLED = "stalled"  # Every rank has been idle or blocked for the hang timeout.
    HELD = "held"  # It would be waiting, quiet or in trouble, and an operator has stopped the timeouts.
    IN_TROUBLE = "in_trouble"  # Some rank has crashed, is stopped or is unreachable.
    UNREACHABLE = "unreachable"  # Every rank is.
    UNWATCHED = "unwatched"
    PARTLY_UNWATCHED = "partly_unwatched"
    RESTARTING = "restarting"  # After a fault, until the next attempt starts.
    FAILING = "failing"  # After a fault that ends the job, until its workers are gone.
    STOPPING = "stopping"  # Its workers are being ended, and no fault decides what follows.
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STOPPED = "stopped"
    UNKNOWN = "unknown"  # It had not ended when its supervisor was last heard from.


class Tone(enum.Enum):
    """How alarming a condition is. Each display has a colour for it."""

    GOOD = "good"
    NEUTRAL = "neutral"
    WARN = "warn"
    BAD = "bad"


# Each condition's words, its tone, and what it means if the words leave that open.
_WORDING = {
    Condition.PENDING: ("Not training", Tone.WARN, "the next attempt has not started"),
    Condition.TAKING_OVER: ("Taking over", Tone.NEUTRAL, "a new supervisor is hearing from the nodes"),
    Condition.STARTING: ("Not training yet", Tone.NEUTRAL, "before its first collective"),
    Condition.TRAINING: ("Training", Tone.GOOD, ""),
    Condition.WAITING: ("Waiting", Tone.WARN, ""),
    Condition.QUIET: ("Quiet", Tone.NEUTRAL, "no collective lately"),
    Condition.STALLED: ("Stalled", Tone.BAD, "every rank is idle or blocked"),
    Condition.HELD: ("Held", Tone.WARN, "no timeout runs"),
    Condition.IN_TROUBLE: ("In trouble", Tone.BAD, ""),
    Condition.UNREACHABLE: ("Unreachable", Tone.BAD, "none of its nodes answers, and they may still be training"),
    Condition.UNWATCHED: ("Unwatched", Tone.NEUTRAL, "only exits count"),
    Condition.PARTLY_UNWATCHED: ("Partly unwatched", Tone.WARN, "a hang may go unseen"),
    Condition.RESTARTING: ("Restarting", Tone.BAD, ""),
    Condition.FAILING: ("Failing", Tone.BAD, ""),
    Condition.STOPPING: ("Not training", Tone.NEUTRAL, "its workers are being ended"),
    Condition.SUCCEEDED: ("Succeeded", Tone.GOOD, ""),
    Condition.FAILED: ("Failed", Tone.BAD, ""),
    Condition.STOPPED: ("Stopped", Tone.NEUTRAL, ""),
    Condition.UNKNOWN: ("Unknown", Tone.WARN, "no supervisor answers for it here"),
}
_ENDINGS = {Report.SUCCEEDED: Condition.SUCCEEDED, Report.FAILED: Condition.FAILED, Report.STOPPED: Condition.STOPPED}
_PAST = (*_ENDINGS.values(), Condition.UNKNOWN)
_CAUSES = {value: name.lower() for name, value in Report.Cause.items()}
_EXCUSED_BY_A_HOLD = (Condition.WAITING, Condition.QUIET, Condition.IN_TROUBLE)
_WITHOUT_RANK_COUNTS = (Condition.PENDING, Condition.TAKING_OVER, Condition.STOPPING, Condition.UNKNOWN)


@dataclass(frozen=True)
class Summary:
    """All that the displays conclude from one report."""

    condition: Condition
    tone: Tone
    training: bool  # Collectives go on, no rank is broken, and no wait has reached LONG_WAIT_S.
    words: str  # For the condition, such as "Waiting".
    qualifier: str  # To follow the words, such as " for 12 s".
    reason: str  # Why, in a phrase that is safe to print. It may be empty once the job has ended.
    training_for_s: float | None  # Since this attempt's first collective, while the condition is TRAINING.
    cause: str | None  # Why it ended, as in the JSON report: "too_few_nodes", say. None until it has.
    exit_status: int | None  # The job's, if it has ended and that status says how.
    incident: Incident | None  # The one that ends this attempt, or else the newest.
    fault: Incident | None  # The one that ends this attempt.
    held_s: float  # How much longer a hold lasts. Like `spares`, it is of the present, so a past job has none.
    spares: Sequence[str]
    ranks: RankSummary

    @property
    def title(self) -> str:
        return self.words + self.qualifier

    @property
    def ended(self) -> bool:
        return self.condition in _ENDINGS.values()

    @property
    def live(self) -> bool:
        """The report is of the present."""
        return self.condition not in _PAST


def summarize(report: Report, *, supervised: bool = True) -> Summary:
    """`supervised` is false for a report from the history, or from a supervisor that no longer answers."""
    ranks, fault, trained_s = summarize_ranks(report), _fault(report), _trained_s(report)
    moving = trained_s is not None and (ranks.moving or trained_s < _FIRST_RATE_S)
    condition = _condition(report, ranks, fault, supervised=supervised, trained=trained_s is not None, moving=moving)
    training = {
        Condition.TRAINING: True,
        Condition.WAITING: moving and report.longest_wait_s < LONG_WAIT_S,
        Condition.PARTLY_UNWATCHED: trained_s is not None,  # Its collectives may go on where we cannot count them.
    }.get(condition, False)
    tone = _WORDING[condition][1]
    if report.held_s and condition in _EXCUSED_BY_A_HOLD:
        condition, tone = Condition.HELD, Tone.BAD if tone == Tone.BAD else Tone.WARN
    status_known = report.HasField("exit_status") and report.ending_cause != Report.STATUS_UNKNOWN
    return Summary(
        condition=condition,
        tone=tone,
        training=training,
        words=_WORDING[condition][0],
        qualifier=_qualifier(report, condition),
        reason=plain(_reason(report, condition, ranks, fault)),
        training_for_s=trained_s if condition == Condition.TRAINING else None,
        cause=_CAUSES.get(report.ending_cause, "unknown") if report.state in _ENDINGS else None,
        exit_status=report.exit_status if status_known else None,
        incident=fault or (report.incidents[-1] if report.incidents else None),
        fault=fault,
        held_s=0 if condition in _PAST else report.held_s,
        spares=() if condition in _PAST else report.spares,
        ranks=ranks,
    )


def _fault(report: Report) -> Incident | None:
    """The verdict that every node is out of reach ends no attempt: the job goes on in it if a node returns."""
    acted_on = (each for each in reversed(report.incidents) if each.action and each.result != Incident.OUT_OF_REACH)
    last = next(acted_on, None)
    return last if last and last.attempt == report.attempt else None


def _trained_s(report: Report) -> float | None:
    """Time since every rank of this attempt had been through a collective."""
    if report.state == Report.RUNNING and report.attempts and report.attempts[-1].HasField("training_at"):
        return report.updated_at - report.attempts[-1].training_at
    return None


def _condition(
    report: Report, ranks: RankSummary, fault: Incident | None, *, supervised: bool, trained: bool, moving: bool
) -> Condition:
    """The first that holds, whatever the hold."""
    if report.state in _ENDINGS:
        return _ENDINGS[report.state]
    if not supervised:
        return Condition.UNKNOWN
    if report.taking_over:
        return Condition.TAKING_OVER
    if report.state != Report.WAITING and ranks.all_are(RankStatus.UNREACHABLE):  # Between attempts, none has a rank.
        return Condition.UNREACHABLE
    if report.state in (Report.WAITING, Report.STOPPING):
        if fault and fault.action != Incident.RESTART:
            return Condition.FAILING
        if fault and not report.last_attempt:
            return Condition.RESTARTING
        return Condition.PENDING if report.state == Report.WAITING else Condition.STOPPING
    if ranks.broken:
        return Condition.IN_TROUBLE
    if ranks.counts[RankStatus.WAITING]:
        return Condition.WAITING
    if ranks.all_are(RankStatus.UNWATCHED):
        return Condition.UNWATCHED
    if report.stalled_s:
        return Condition.STALLED
    if report.longest_wait_s:  # A timeout runs though no rank waits for another: a stall, or a teardown.
        return Condition.QUIET
    if report.unwatched_groups:
        return Condition.PARTLY_UNWATCHED
    if not trained:
        return Condition.STARTING
    return Condition.TRAINING if moving else Condition.QUIET


def _qualifier(report: Report, condition: Condition) -> str:
    if condition in (Condition.WAITING, Condition.STALLED) and report.longest_wait_s:
        return f" for {duration_text(report.longest_wait_s)}"
    if condition == Condition.RESTARTING and report.HasField("backoff_until"):
        return f" in {duration_text(report.backoff_until - report.updated_at)}"
    if condition == Condition.HELD and report.longest_wait_s:
        return f", waiting for {duration_text(report.longest_wait_s)}"
    return " again" if condition == Condition.TRAINING and report.attempt else ""


def _reason(report: Report, condition: Condition, ranks: RankSummary, fault: Incident | None) -> str:
    fault_text = f"{kind_text(fault)} in attempt {fault.attempt}" if fault else ""
    if condition in _ENDINGS.values():
        fatal = report.ending_cause == Report.FAULT or (fault and fault.action == Incident.FAIL)
        return _ending_reason(report, fault_text if fatal else "")
    if condition in (Condition.RESTARTING, Condition.FAILING):
        return fault_text
    meaning = _WORDING[condition][2]
    if condition in _WITHOUT_RANK_COUNTS:
        return meaning
    held = "on hold" if report.held_s and condition != Condition.HELD else ""
    return "; ".join(filter(None, (held, meaning, counts_text(ranks.counts))))


def _ending_reason(report: Report, fatal_fault: str) -> str:
    if report.ending_reason or report.ending_cause == Report.FINISHED:
        return report.ending_reason
    if report.ending_cause == Report.FAULT and fatal_fault:
        return fatal_fault
    # A report from an older release has only the sentence, which may or may not give a reason. It is shown whole.
    return ", and ".join(filter(None, (fatal_fault, report.ending and f"the job {report.ending}")))
