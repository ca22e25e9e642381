"""Ranks grouped by their stacks, with the odd ones first. For a live job and for an incident's evidence."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from nccl_supervisor.proto.text import count_text, place_text, ranks_text, site_text
from nccl_supervisor.proto.v1.observation_pb2 import Frame, RankObservation, Stack
from nccl_supervisor.supervisor.view.rank_summary import Suspicion
from nccl_supervisor.supervisor.view.terminal import display
from nccl_supervisor.supervisor.view.terminal.display import Line
from nccl_supervisor.supervisor.view.terminal.ranks_view import nodes_text

_MAX_SETS = 8
_INNERMOST, _OUTERMOST = 8, 4
_SUSPICIONS = {
    Suspicion.BLAMED: "blamed",
    Suspicion.AWAITED: "the others wait for it",
    Suspicion.NAMED: "named in an incident",
}


@dataclass
class Alike:
    """Ranks with one stack. The threads are those of the first."""

    suspicion: Suspicion
    note: str
    threads: Sequence[Stack]
    shown: int  # How many of the threads were compared, and are printed.
    site: Frame
    ranks: list[int] = field(default_factory=list)


def threads_of(seen: RankObservation) -> Sequence[Stack]:
    """The main thread comes first. Empty if the rank gave no stack."""
    threads = seen.dumped_stacks or seen.look.stacks
    others = [thread for thread in threads[1:] if thread.frames]  # Torch's own threads run no Python.
    return [threads[0], *others] if others or (threads and threads[0].frames) else []


def grouped(observations: Iterable[RankObservation], suspects: Mapping[int, Suspicion], *, full: bool) -> list[Alike]:
    sets: dict[object, Alike] = {}
    for seen in observations:
        if threads := threads_of(seen):
            # Any thread may be the one that holds the GIL, or that got the fatal signal.
            shown = len(threads) if full or seen.dumped_stacks else 1
            site = seen.dumped_site if seen.dumped_stacks else seen.look.site
            new = Alike(suspects.get(seen.rank, Suspicion.NONE), _note(seen), threads, shown, site)
            key = (new.suspicion, new.note, _path(threads[0]), *sorted(map(_path, threads[1:shown])))
            sets.setdefault(key, new).ranks.append(seen.rank)
    return sorted(sets.values(), key=lambda alike: (alike.suspicion, len(alike.ranks), min(alike.ranks)))


def lines(sets: Sequence[Alike], nodes: Mapping[int, str], *, full: bool) -> list[Line]:
    if full or len(sets) <= _MAX_SETS:
        return display.paragraphs(_block(alike, nodes, full=full) for alike in sets)
    # The last is the largest, which shows what is usual.
    hidden = sets[_MAX_SETS - 1 : -1]
    ranks = ranks_text(rank for alike in hidden for rank in alike.ranks)
    gap = [Line(f"{ranks}: {count_text(len(hidden), 'other stack')}, which --full shows", "dim")]
    blocks = [_block(alike, nodes, full=False) for alike in (*sets[: _MAX_SETS - 1], sets[-1])]
    return display.paragraphs([*blocks[:-1], gap, blocks[-1]])


def _path(thread: Stack) -> tuple[tuple[str, str], ...]:
    # Not the whole file name: nodes may keep the same code in different folders.
    return tuple((place_text(frame), frame.function) for frame in thread.frames)


def _note(seen: RankObservation) -> str:
    if seen.HasField("exit"):
        return "as it ended"
    if seen.stopped:
        return "from before it was stopped"
    return "holds the GIL" if seen.dumped_stacks else ""


def _block(alike: Alike, nodes: Mapping[int, str], *, full: bool) -> list[Line]:
    title = ranks_text(alike.ranks)
    title += f" ({len(alike.ranks)} ranks)" if len(alike.ranks) > 2 else ""
    title += f" on {nodes_text(nodes[rank] for rank in alike.ranks)}" if nodes.keys() >= set(alike.ranks) else ""
    if remarks := [*filter(None, (_SUSPICIONS.get(alike.suspicion), alike.note))]:
        title += f": {'; '.join(remarks)}"
    body = _frames(alike.threads[0], alike.site, full=full)
    for thread in alike.threads[1 : alike.shown]:
        body += [Line(f"thread {thread.thread}:"), *display.indented(_frames(thread, alike.site, full=full))]
    if more := len(alike.threads) - alike.shown:
        body.append(Line(f"and {count_text(more, 'more thread')}", "dim"))
    return [Line(title, "bold" if alike.suspicion == Suspicion.NONE else "bold red"), *display.indented(body)]


def _frames(thread: Stack, site: Frame, *, full: bool) -> list[Line]:
    """Innermost last, as in a traceback. A deep stack keeps both its ends, and the user's own line."""
    found, skipped = [], 0
    frames = list(reversed(thread.frames))
    places = {(frame.file, frame.line): index for index, frame in enumerate(frames)}
    own = {places.get((line.file, line.line)) for line in (site, site.script)}
    for index, frame in enumerate(frames):
        if not (full or index in own or index < _OUTERMOST or index >= len(frames) - _INNERMOST):
            skipped += 1
            continue
        if skipped:
            found.append(Line(f"  ... {count_text(skipped, 'frame')}", "dim"))
        found.append(Line(f"> {site_text(frame)}", "bold") if index in own else Line(f"  {site_text(frame)}"))
        skipped = 0
    return found
