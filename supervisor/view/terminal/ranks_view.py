"""A report's ranks as a table of bounded length: the suspects first, and like ranks in one row."""

from __future__ import annotations

import enum
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from nccl_supervisor.proto.text import collective_text, count_text, exit_text, place_text, ranges_text
from nccl_supervisor.proto.v1.report_pb2 import RankStatus, Report
from nccl_supervisor.supervisor.view.terminal import display
from nccl_supervisor.supervisor.view.terminal.display import Line

BROKEN = (RankStatus.CRASHED, RankStatus.STOPPED, RankStatus.UNREACHABLE)

_HEADERS = ("rank", "node", "pid", "state", "last collective", "per s", "waits for", "at")
_EXPENDABLE = ("pid", "per s", "last collective", "waits for", "node")


class Suspicion(enum.IntEnum):
    """The strongest first."""

    BLAMED = 0  # By an incident of this attempt.
    AWAITED = 1  # At the end of a chain of waits.
    BROKEN = 2
    NONE = 3


def suspicions(report: Report) -> dict[int, Suspicion]:
    """Of the ranks that are under any."""
    awaited = {rank for each in report.ranks for rank in each.waits_for}
    found = {each.rank: Suspicion.BROKEN for each in report.ranks if each.state in BROKEN}
    found |= {each.rank: Suspicion.AWAITED for each in report.ranks if each.rank in awaited and not each.waits_for}
    current = (incident for incident in report.incidents if incident.attempt == report.attempt)
    # A straggler of hours ago must not come before the rank that the others wait for now.
    blamed = (rank for incident in current if incident.action or not awaited for rank in incident.ranks)
    return found | dict.fromkeys(blamed, Suspicion.BLAMED)


def state_text(rank: RankStatus) -> str:
    state = RankStatus.State.Name(rank.state).lower()
    if rank.status_unknown:
        return f"{state} (status unknown)"
    shows_how = rank.state == RankStatus.CRASHED and rank.HasField("exit_status")
    return f"{state} ({exit_text(rank.exit_status)})" if shows_how else state


def census_text(ranks: Iterable[RankStatus]) -> str:
    """Such as "1 running, 15 waiting", the rarest state first."""
    counts = Counter(each.state for each in ranks).most_common()
    return ", ".join(f"{count} {RankStatus.State.Name(state).lower()}" for state, count in reversed(counts))


def nodes_text(nodes: Iterable[str]) -> str:
    distinct = set(nodes)
    return min(distinct) if len(distinct) == 1 else f"{len(distinct)} nodes"


def lines(report: Report, *, most_rows: int, width: int | None) -> list[Line]:
    """A header, and at most `most_rows` more lines."""
    if not report.ranks:
        return []
    suspects = suspicions(report)
    sets = _folded(report.ranks, suspects) if len(report.ranks) > most_rows else [[each] for each in report.ranks]
    # The odd ones are in the small sets.
    sets.sort(key=lambda alike: (suspects.get(alike[0].rank, Suspicion.NONE), len(alike)))
    shown = sets if len(sets) <= most_rows else sets[: max(most_rows - 1, 1)]
    rows = [(_row(alike), _style(alike[0], suspects)) for alike in shown]
    table = display.table(_HEADERS, rows, width=width, expendable=_EXPENDABLE)
    if hidden := [each for alike in sets[len(shown) :] for each in alike]:
        table.append(Line(f"and {count_text(len(hidden), 'more rank')}: {census_text(hidden)}", "dim"))
    return table


def _folded(ranks: Sequence[RankStatus], suspects: Mapping[int, Suspicion]) -> list[list[RankStatus]]:
    sets: dict[object, list[RankStatus]] = defaultdict(list)
    for each in ranks:
        # A healthy rank is at another line at every look.
        stands = each.state == RankStatus.WAITING or each.rank in suspects
        place = (each.site.file, each.site.line, *each.waits_for) if stands else ()
        sets[suspects.get(each.rank), each.state, each.exit_status, each.status_unknown, place].append(each)
    return list(sets.values())


def _style(rank: RankStatus, suspects: Mapping[int, Suspicion]) -> str:
    return "red" if rank.rank in suspects else "yellow" if rank.state == RankStatus.WAITING else ""


def _row(alike: list[RankStatus]) -> list[str]:
    rank = alike[0]
    known = (each.last_collective for each in alike if each.HasField("last_collective"))
    newest = max(known, key=lambda collective: collective.seq, default=None)
    one_site = rank.HasField("site") and all(each.site == rank.site for each in alike)
    return [
        ranges_text((each.rank for each in alike), most=3),
        nodes_text(each.node for each in alike),
        str(rank.pid) if rank.pid and len(alike) == 1 else "-",
        state_text(rank),
        collective_text(newest) if newest else "-",
        f"{sum(each.collectives_per_s for each in alike) / len(alike):.1f}",
        ranges_text(rank.waits_for, most=2) or "-",
        place_text(rank.site) if one_site else "-",
    ]
