"""The words for a hang after the last collective."""

from __future__ import annotations

from collections.abc import Sequence

from nccl_supervisor.proto.text import ranks_text, seconds_text
from nccl_supervisor.supervisor.core.diagnosis import reasons
from nccl_supervisor.supervisor.core.diagnosis.snapshot import Snapshot
from nccl_supervisor.supervisor.core.wording import phrases
from nccl_supervisor.supervisor.core.wording.phrases import Description

_STUCK = {
    reasons.TeardownStage.BEFORE_DESTROY: "never reached destroy_process_group",
    reasons.TeardownStage.IN_DESTROY: "never came out of destroy_process_group",
    reasons.TeardownStage.IN_SHUTDOWN: "never came out of interpreter shutdown",
}
_SHUTDOWN_HINT = "Look for a thread that is not a daemon, an atexit hook, or a group that was never destroyed."
_SILENT_HINT = (
    "PyTorch can deadlock when a DDP model is freed after its Gloo group. Delete the model before the destroy."
)


def stuck(reason: reasons.StuckInTeardown, ranks: Sequence[int], snapshot: Snapshot) -> Description:
    age = f"training was over, and teardown has taken {seconds_text(reason.waited_s)}"
    hint = _SHUTDOWN_HINT if reason.stage == reasons.TeardownStage.IN_SHUTDOWN else ""
    summary = f"{phrases.who(snapshot, ranks)} {_STUCK[reason.stage]}"
    return Description(summary, [age, *phrases.state_lines(snapshot, ranks)], hint)


def silent(reason: reasons.SilentAfterTraining, ranks: Sequence[int], snapshot: Snapshot) -> Description:
    summary = f"{phrases.who(snapshot, ranks)} froze after training, {seconds_text(reason.idle_s)} ago"
    return Description(summary, phrases.state_lines(snapshot, ranks), _SILENT_HINT)


def stuck_so_far(reason: reasons.StuckInTeardown, ranks: Sequence[int], snapshot: Snapshot) -> str:
    text, waiters = f"teardown has taken {seconds_text(reason.waited_s)}", reason.destroying
    if reason.stage == reasons.TeardownStage.BEFORE_DESTROY:
        text += f", and {ranks_text(waiters)} {phrases.verb(waiters, 'waits', 'wait')} for {ranks_text(ranks)}"
    return f"{text}; {phrases.state_lines(snapshot, ranks)[0]}"


def silent_so_far(reason: reasons.SilentAfterTraining, ranks: Sequence[int], snapshot: Snapshot) -> str:
    state = phrases.state_lines(snapshot, ranks)[0]
    return f"training is over, and nothing has moved for {seconds_text(reason.idle_s)}; {state}"
