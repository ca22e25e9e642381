"""`mismatch`, in an all-to-all: one rank sends another more or less than that one expects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from nccl_supervisor.proto.v1.observation_pb2 import Collective, Group
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis.reasons import Transfer, UnequalSplits
from nccl_supervisor.supervisor.core.diagnosis.snapshot import Snapshot, group_key
from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict


def between_ranks(among: frozenset[int], entries: Mapping[int, Collective]) -> list[Transfer]:
    """The transfers on which sender and receiver disagree, those that overflow first."""
    place = {rank: index for index, rank in enumerate(sorted(among))}
    known = {rank: entry for rank, entry in entries.items() if len(entry.sends) == len(entry.expects) == len(among)}
    wrong = [
        Transfer(sender, receiver, sent, expected)
        for sender in known
        for receiver in known
        if (sent := known[sender].sends[place[receiver]]) != (expected := known[receiver].expects[place[sender]])
    ]
    return sorted(wrong, key=lambda each: each.sent < (each.expected or 0))


def to_aborted(
    snapshot: Snapshot,
    among: frozenset[int],
    entries: Mapping[int, Collective],
    receiver: int,
    wrong: Sequence[Transfer],
) -> tuple[list[Transfer], list[Transfer]]:
    """What each rank sent to one that Gloo aborted, and those of these transfers that there is a reason to suspect.

    The receiver has left no record. But a sender that is wrong about one peer is suspect, and so is one that alone
    departs from what all have sent in the calls before.
    """
    place = sorted(among).index(receiver)
    known = {rank: entry for rank, entry in entries.items() if len(entry.sends) == len(among)}
    sent = [Transfer(rank, receiver, entry.sends[place], None) for rank, entry in known.items() if entry.sends[place]]
    if wrong:
        return sent, [each for each in sent if all(each.sender == other.sender for other in wrong)]
    usual = {rank: _usual(snapshot, rank, entry, place) for rank, entry in known.items()}
    return sent, [] if None in usual.values() else [each for each in sent if each.sent > (usual[each.sender] or 0)]


def verdict(
    group: Group, among: frozenset[int], entry: Collective, transfers: Sequence[Transfer], *, sender_known: bool = True
) -> Verdict:
    first = transfers[0]
    ranks = sorted({first.receiver, first.sender} if sender_known else {first.receiver})
    reason = UnequalSplits(group, among, entry, transfers, sender_known)
    # The last words of other ranks may yet show the sender.
    return Verdict(Incident.MISMATCH, ranks, reason, proved=first.expected is not None)


def _usual(snapshot: Snapshot, rank: int, entry: Collective, place: int) -> int | None:
    """What the rank sent to that member in each of its last two all-to-alls, if it was the same."""
    look = snapshot.ranks[rank].look
    earlier = [each for each in (look.collectives if look else ()) if group_key(each) == group_key(entry)]
    amounts = [each.sends[place] for each in earlier if each.seq < entry.seq and len(each.sends) > place][-2:]
    return amounts[0] if len(amounts) == 2 and amounts[0] == amounts[1] else None
