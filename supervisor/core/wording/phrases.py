"""The parts that the words for a verdict are built from. All text from a worker passes through `plain`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nccl_supervisor.proto.text import collective_text, plain, ranges_text, ranks_text, seconds_text, site_text
from nccl_supervisor.proto.v1.observation_pb2 import Call, Collective, Error, Group, Look
from nccl_supervisor.supervisor.core.diagnosis.snapshot import DEFAULT_GROUP, RankView, Snapshot, group_key, is_p2p
from nccl_supervisor.supervisor.core.diagnosis.waits import Wait

MAX_SIDES = 4
_MAX_MESSAGE = 240
_DOING = {
    Look.LOADING_DATA: "waiting for data",
    Look.SAVING: "saving",
    Look.NETWORK_CALL: "in a network call",
    Look.DEBUGGING: "in a debugger",
}


@dataclass(frozen=True)
class Description:
    """A verdict in words: what happened, the lines that show it, and what the user can do."""

    summary: str
    details: Sequence[str] = ()
    hint: str = ""


def verb(ranks: Iterable[int], singular: str, plural: str) -> str:
    return singular if len(set(ranks)) == 1 else plural


def who(snapshot: Snapshot, ranks: Iterable[int]) -> str:
    """Such as "rank 1 on node-a"."""
    ranks = list(ranks)
    nodes = sorted({snapshot.ranks[rank].node for rank in ranks})
    return f"{ranks_text(ranks)} on {plain(nodes[0]) if len(nodes) == 1 else f'{len(nodes)} nodes'}"


def at(view: RankView) -> str:
    return f" at {site_text(view.site)}" if view.site else ""


def group_name(group: Group | None, members: Iterable[int]) -> str:
    if group is None or group.name == DEFAULT_GROUP:
        return "the default group"
    name = group.description if group.description not in ("", "undefined") else group.name[:12]
    return f"group {plain(name)} (ranks {ranges_text(members)})"


def what(wait: Wait) -> str:
    """Such as "all_reduce #93 of the default group"."""
    entry, call = wait.collective, wait.call
    if wait.ras:
        lag = wait.ras.lag
        named = f"NCCL's {plain(lag.op)} #{lag.count}" if lag.op else "a collective of NCCL's"
        return f"{'another collective' if wait.ras.behind else named} among ranks {ranges_text(wait.members)}"
    if entry and is_p2p(entry):
        peers = ranks_text([*entry.sends_to, *entry.receives_from])
        return {"send": f"a send to {peers}", "recv": f"a receive from {peers}"}.get(
            entry.op, f"an exchange with {peers}"
        )
    if entry:
        return f"{collective_text(entry)} of {group_name(wait.group, wait.members)}"
    assert call is not None
    if call.kind in (Call.SEND, Call.RECV) and call.HasField("peer"):
        return f"{'a send to' if call.kind == Call.SEND else 'a receive from'} rank {call.peer}"
    if call.kind == Call.NEW_GROUP and call.members:
        return f"{plain(call.name)} for ranks {ranges_text(wait.members)}"
    return plain(call.name) + (f" of {group_name(wait.group, wait.members)}" if wait.group else "")


def missed(wait: Wait) -> str:
    """What the awaited rank did not do, such as "never reached all_reduce #93 of the default group"."""
    entry, call = wait.collective, wait.call
    if (entry and is_p2p(entry)) or (call and call.kind in (Call.SEND, Call.RECV, Call.HANDLE, Call.STORE)):
        return f"never answered {ranks_text(wait.waiters)}, waiting in {what(wait)}"
    return f"never reached {what(wait)}"


def error_text(error: Error) -> str:
    message = " ".join(error.message.split())
    message = message if len(message) <= _MAX_MESSAGE else f"{message[:_MAX_MESSAGE]} ..."
    return plain(f"{error.type}: {message}" if message else error.type)


def by_site(snapshot: Snapshot, ranks: Iterable[int], like: Collective | None = None) -> list[tuple[list[int], str]]:
    """The ranks at each line, and the words for it, the largest set first.

    Given a collective, the line is that on which each rank issued its own of that number, if this is known.
    """
    sites: dict[str, list[int]] = defaultdict(list)
    for rank in sorted(ranks):
        view = snapshot.ranks[rank]
        own = view.entry(group_key(like), like.seq) if like and not is_p2p(like) else None
        sites[f" at {site_text(own.site)}" if own and own.site.file else at(view)].append(rank)
    return sorted(((ranks, site) for site, ranks in sites.items()), key=lambda pair: -len(pair[0]))


def waiter_lines(snapshot: Snapshot, wait: Wait, *, name_it: bool = False) -> list[str]:
    lines = []
    for ranks, site in by_site(snapshot, wait.waiters, wait.collective)[:2]:
        views = [snapshot.ranks[rank] for rank in ranks]
        place = f" in {what(wait)}" if name_it else ""
        names_peer = len(wait.members) == 2 and (wait.call is not None or (wait.collective and is_p2p(wait.collective)))
        target = (
            f" for {ranks_text(wait.awaited)}" if name_it and wait.exact and wait.awaited and not names_peer else ""
        )
        if any(view.is_victim for view in views):
            lines.append(f"{ranks_text(ranks)} {'timed out' if views[0].timed_out else 'failed'}{place}{site}")
        else:
            waited = seconds_text(max(view.look.parked_s for view in views if view.look))
            lines.append(f"{ranks_text(ranks)} {verb(ranks, 'has', 'have')} waited {waited}{target}{place}{site}")
    return lines


def handling_lines(snapshot: Snapshot, ranks: Iterable[int]) -> list[str]:
    """An exception that a rank has caught, or is unwinding from, is often the whole story."""
    lines = []
    for rank in ranks:
        view = snapshot.ranks[rank]
        error = view.handling or view.error
        if error and error.origin == Error.OWN:
            site = f" at {site_text(error.site)}" if error.site.file else ""
            lines.append(f"rank {rank} had raised {error_text(error)}{site}")
    return lines[:MAX_SIDES]


def state_lines(snapshot: Snapshot, ranks: Iterable[int]) -> list[str]:
    """Such as "rank 1 is idle at data.py:41 in fetch: self.ready.wait()"."""
    return [
        f"{ranks_text(some)} {verb(some, 'is', 'are')} {_state(snapshot, snapshot.ranks[some[0]])}{site}"
        for some, site in by_site(snapshot, ranks)[:MAX_SIDES]
    ]


def _state(snapshot: Snapshot, view: RankView) -> str:
    if view.seen.stopped:
        return "stopped"
    if view.seen.traced or view.seen.paused:
        return "in a debugger" if view.seen.traced else "inside expect_pause"
    if view.look and view.look.blocked_output:
        return f"blocked writing its output, since nothing reads its {plain(view.look.blocked_output)},"
    if view.look and view.look.polls and view.idle_s:
        return "polling"
    if view.look and view.look.doing in _DOING:
        return _DOING[view.look.doing]
    if view.has_gpu_work:
        return "waiting for its GPU"
    if view.seen.activity.disk and view.seen.activity.still_s:
        return "waiting for a file system"
    if view.limit_s and view.idle_s and not snapshot.failed:
        return f"idle, in a wait with a limit of {seconds_text(view.limit_s)},"
    # After a peer's timeout every rank dumps its recorder, which is no work of the script's.
    measured = view.seen.HasField("activity") and not snapshot.failed
    state = "idle" if view.idle_s else "working" if measured else "alive"
    if view.script_ended:
        return f"{state} in interpreter shutdown"
    return f"{state} with the GIL held" if view.seen.silent else state
