"""The words for a save that did not finish."""

from __future__ import annotations

from collections.abc import Mapping

from nccl_supervisor.proto.text import place_text, plain, ranks_text
from nccl_supervisor.proto.v1.observation_pb2 import PendingSave


def cut(saves: Mapping[int, PendingSave], limit_s: float) -> str:
    """By rank. The ranks that only waited are named if no other explains it."""
    paths = sorted({save.path for save in saves.values()} - {""})
    what = f"the save to {plain(paths[0])}" if paths else "a save"
    what += f", like {len(paths) - 1} more," if len(paths) > 1 else ""
    died, failed = _ranks_in(saves, PendingSave.DIED), _ranks_in(saves, PendingSave.FAILED)
    slow = _ranks_in(saves, PendingSave.WRITING, PendingSave.WAITS_FOR_PROCESS)
    ranks = died or slow or failed or list(saves)
    site = saves[ranks[0]].site
    at = f" at {place_text(site)} in {plain(site.function)}" if site.file else ""
    if died:
        why = f"{ranks_text(died)} ended while saving{at}"
    elif slow:
        why = f"{ranks_text(slow)} had not finished{at}. The limit is --shutdown-timeout ({limit_s:g} s)"
    elif failed:
        why = f"it raised an exception on {ranks_text(failed)}"
    else:
        why = f"{ranks_text(ranks)} waited{at} for ranks that did not take part"
    return f"{what} was cut, and may be incomplete: {why}"


def _ranks_in(saves: Mapping[int, PendingSave], *states: PendingSave.State.ValueType) -> list[int]:
    return [rank for rank, save in saves.items() if save.state in states]
