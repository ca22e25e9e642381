"""The words for why state is not being kept, or was not restored."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from nccl_supervisor.proto.text import plain, ranks_text, resumption_text
from nccl_supervisor.proto.v1.job_state_pb2 import KeptPast
from nccl_supervisor.proto.v1.keeping_pb2 import Part, Resumption

NOTHING_KEPT = "no step had been kept on every rank"
DID_NOT_WAIT = "some rank did not wait for it to be fetched. Its agent may be of an earlier release"
UNLOADABLE = "the script's objects would not take it"
BANNED = {
    KeptPast.OPERATOR: "an operator asked for --from-disk",
    KeptPast.SAME_FAULT: "the job failed twice in the same way without getting further, and the kept state may be why",
    KeptPast.FINISHED: "the kept state was that of a script which had finished",
    KeptPast.WRONG_COLLECTIVE: "it may have been computed from a wrong collective",
    KeptPast.DIVERGENCE: "its replicas may have differed",
}


def of_rank(rank: int, text: str) -> str:
    return f"on rank {rank}, {plain(text)}"


def on_node(name: str, text: str) -> str:
    return plain(f"on {name}, {text}")


def lost_part(rank: int, part: Part) -> str:
    return f"no other node had rank {rank}'s {_part_text(part)}"


def out_of_reach(rank: int, part: Part) -> str:
    return f"the node with rank {rank}'s {_part_text(part)} cannot be reached by others"


def not_replicated(value: str, then: int, now: int) -> str:
    return f"the job went from {then} to {now} ranks, and they held different parts of {plain(value)}"


def moved(handed: Sequence[int], givers: Sequence[str], rebuilt: Sequence[int]) -> str:
    names = plain(", ".join(list(dict.fromkeys(givers))[:3]))
    ways = [f"{ranks_text(handed)} from {names}"] if handed else []
    return " and ".join(ways + ([f"{ranks_text(rebuilt)} from replicas"] if rebuilt else []))


def _part_text(part: Part) -> str:
    return {Part.PRIVATE: "private state", Part.SHARDS: f"shard of {plain(part.name)}"}.get(part.kind, plain(part.name))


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
