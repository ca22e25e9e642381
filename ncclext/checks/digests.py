"""Turns one group's entries into digests: two bytes for each collective, which are the same on ranks that agree."""

from __future__ import annotations

import base64
import bisect
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from nccl_supervisor.ncclext.backends import entries
from nccl_supervisor.ncclext.backends.entries import Entry, Unit
from nccl_supervisor.ncclext.shared.messages import Digest, Exchange, Group, Mark

_MAX_COLLECTIVES = 1 << 14
# The splits that one read may send: from one rank, and from all of a job's, which the supervisor must compare.
_MAX_SPLITS = 1 << 12
_MAX_SPLITS_OF_JOB = 1 << 17


class Seen(NamedTuple):
    """One collective, in little memory."""

    signature: str
    arguments: str
    issued_at: float
    record_id: int
    sizes: tuple[int, ...]  # Of the first input, like `dtype`.
    dtype: str


def by_number(units: Sequence[Unit], *, after_seq: int, until: float, only_finished: bool) -> dict[int, Seen]:
    """The collectives that are safe to compare. The oldest unit may be the end of a batch, which has no signature."""
    found: dict[int, Seen] = {}
    for unit in units:
        entry = unit[-1]
        seq, issued_at = entry["collective_seq_id"], entry["time_created_ns"] / 1e9
        if seq <= after_seq or not (signature := entries.signature(unit)):
            continue
        if issued_at > until or (only_finished and not entries.is_finished(unit)):
            break
        if seq in found:  # The parts of a batch that is still open.
            del found[seq]
            break
        sizes, dtypes = entry["input_sizes"] or [()], entry["input_dtypes"] or [""]
        found[seq] = Seen(signature, _arguments(entry), issued_at, entry["record_id"], tuple(sizes[0]), dtypes[0])
    return found


def _arguments(entry: Entry) -> str:
    """Such as "dst=0, op=SUM". Empty unless all are known."""
    root, operator = entry.get("root"), entry.get("operator")
    if root is None and not operator:
        return ""
    op = entries.op_of(entry)
    if op == "reduce":
        return f"dst={root}, op={operator}" if root is not None and operator else ""
    return f"op={operator}" if operator else f"{'dst' if op == 'gather' else 'src'}={root}"


def digests(
    group: Group, numbering: str, seen: Mapping[int, Seen], marks: list[Mark], splits: list[Exchange]
) -> Iterator[Digest]:
    numbers = range(max(min(seen), max(seen) - _MAX_COLLECTIVES), max(seen) + 1)
    signatures, arguments = ({seq: each[field] for seq, each in seen.items()} for field in (0, 1))
    for texts in (signatures, arguments):
        values = [zlib.crc32(f"{seq} {texts[seq]}".encode()) % 0xFFFF + 1 if texts.get(seq) else 0 for seq in numbers]
        if any(values):
            packed = base64.b64encode(struct.pack(f"<{len(values)}H", *values)).decode()
            yield Digest(
                group=group,
                numbering=numbering,
                of_arguments=texts is arguments,
                first_seq=numbers[0],
                values=packed,
                marks=marks,
                exchanges=[] if texts is arguments else splits,
            )


def exchanges(units: Sequence[Unit], seen: Mapping[int, Seen], world_size: int) -> list[Exchange]:
    """Splits differ from rank to rank by right, so no digest can stand for them. The last ones go as they are."""
    known = [unit[-1] for unit in units if "sends" in unit[-1] and unit[-1]["collective_seq_id"] in seen]
    count = min(_MAX_SPLITS, _MAX_SPLITS_OF_JOB // world_size) // (2 * len(known[0]["sends"])) if known else 0
    last = known[max(len(known) - count, 0) :]
    return [Exchange(seq=each["collective_seq_id"], sends=each["sends"], expects=each["expects"]) for each in last]


def marks(seen: Mapping[int, Seen], snapshots: Iterable[tuple[int, float]]) -> list[Mark]:
    """For snapshots, each with its id and the time of its commit."""
    numbers, times = [*seen, max(seen) + 1], [each.issued_at for each in seen.values()]
    return [Mark(seq=numbers[bisect.bisect(times, begun_at)], snapshot=snapshot) for snapshot, begun_at in snapshots]
