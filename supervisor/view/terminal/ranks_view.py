"""A report's ranks as a table of bounded length: the suspects first, and like ranks in one row."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from nccl_supervisor.proto.text import collective_text, count_text, exit_text, place_text, ranges_text
from nccl_supervisor.proto.v1.report_pb2 import RankStatus, Report
from nccl_supervisor.supervisor.view.rank_summary import Suspicion, counts_text, current_rate
from nccl_supervisor.supervisor.view.terminal import display
from nccl_supervisor.supervisor.view.terminal.display import Line

_HEADERS = ("rank", "node", "pid", "state", "last collective", "per s", "waits for", "at")
_EXPENDABLE = ("pid", "per s", "last collective", "waits for", "node")


def state_text(rank: RankStatus) -> str:
    state = RankStatus.State.Name(rank.state).lower()
    if rank.status_unknown:
        return f"{state} (status unknown)"
    shows_how = rank.state == RankStatus.CRASHED and rank.HasField("exit_status")
    return f"{state} ({exit_text(rank.exit_status)})" if shows_how else state


def nodes_text(nodes: Iterable[str]) -> str:
    distinct = set(nodes)
    return min(distinct) if len(distinct) == 1 else f"{len(distinct)} nodes"


def lines(report: Report, suspects: Mapping[int, Suspicion], *, most_rows: int, width: int | None) -> list[Line]:
    """A header, and at most `most_rows` more lines."""
    if not report.ranks:
        return []
    sets = _folded(report.ranks, suspects) if len(report.ranks) > most_rows else [[each] for each in report.ranks]
    # The odd ones are in the small sets.
    sets.sort(key=lambda alike: (suspects.get(alike[0].rank, Suspicion.NONE), len(alike)))
    shown = sets if len(sets) <= most_rows else sets[: max(most_rows - 1, 1)]
    rows = [(_row(alike), _style(alike[0], suspects)) for alike in shown]
    table = display.table(_HEADERS, rows, width=width, expendable=_EXPENDABLE)
    if hidden := [each for alike in sets[len(shown) :] for each in alike]:
        counts = counts_text(Counter(each.state for each in hidden))
        table.append(Line(f"and {count_text(len(hidden), 'more rank')}: {counts}", "dim"))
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
    rates = [rate for each in alike if (rate := current_rate(each)) is not None]
    return [
        ranges_text((each.rank for each in alike), most=3),
        nodes_text(each.node for each in alike),
        str(rank.pid) if rank.pid and len(alike) == 1 else "-",
        state_text(rank),
        collective_text(newest) if newest else "-",
        f"{sum(rates) / len(rates):.1f}" if rates else "-",
        ranges_text(rank.waits_for, most=2) or "-",
        place_text(rank.site.script if rank.site.script.file else rank.site) if one_site else "-",
    ]
