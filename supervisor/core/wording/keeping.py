"""The words for why state is not being kept, or was not restored."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from nccl_supervisor.proto.text import plain, ranks_text, resumption_text
from nccl_supervisor.proto.v1.job_state_pb2 import KeptPast
from nccl_supervisor.proto.v1.keeping_pb2 import Resumption

NOTHING_KEPT = "no step had been kept on every rank"
BANNED = {
    KeptPast.OPERATOR: "an operator asked for --from-disk",
    KeptPast.SAME_FAULT: "the job failed twice in the same way without getting further, and the kept state may be why",
    KeptPast.FINISHED: "the kept state was that of a script which had finished",
}


def of_rank(rank: int, text: str) -> str:
    return f"on rank {rank}, {plain(text)}"


def without_state(ranks: Iterable[int]) -> str:
    return f"nothing was kept for {ranks_text(ranks)}"


def counts_differ(first_steps: Mapping[int, int]) -> str:
    low, high = (choose(first_steps, key=first_steps.__getitem__) for choose in (min, max))
    began = f"rank {low} began at step {first_steps[low]:,} and rank {high} at step {first_steps[high]:,}"
    return f"{began}. Set kept.step alike on every rank"


def never_commit(ranks: Iterable[int]) -> str:
    return f"no commit() has come from {ranks_text(ranks)}. Every rank must call it, under an agent of this release"


def not_keeping(trouble: str) -> str:
    return f"not keeping new steps: {trouble}. Training goes on."


def resumed(attempt: int, resumption: Resumption) -> str:
    return f"attempt {attempt} {resumption_text(resumption)}"
