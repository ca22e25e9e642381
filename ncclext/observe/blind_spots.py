"""Finds the groups that we cannot read, and why."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping

from nccl_supervisor.ncclext.backends import c10d, entries
from nccl_supervisor.ncclext.backends.base import Backend, GroupInfo, GroupState
from nccl_supervisor.ncclext.backends.recorder import Counters
from nccl_supervisor.ncclext.shared import settings
from nccl_supervisor.ncclext.shared.messages import BlindSpot, clip

_MAX_NAMES = 8


class BlindSpots:
    """What the last poll found. It reads entries only if the counters show that some group has none."""

    def __init__(self, torch: c10d.Torch) -> None:
        self.found: list[BlindSpot] = []
        self.groups: set[GroupInfo] = set()
        self._torch = torch
        self._recorded: dict[Backend, tuple[object, set[str]]] = {}  # The names with entries, and when that held.
        self._used: set[GroupInfo] = set()
        self._destroyed: Counter[Backend] = Counter()  # Groups that are gone, and that still have counters.

    def update(self, live: list[GroupState], counters: Mapping[Backend, Counters]) -> None:
        infos = {state.info for state in live}
        self._destroyed.update(info.backend for info in self._used - infos - self.groups)
        self._used = (self._used & infos) | {state.info for state in live if state.info.backend.has_been_used(state)}
        causes: dict[tuple[str, str, Backend], list[GroupInfo]] = defaultdict(list)
        for backend, own in counters.items():
            states = [state for state in live if state.info.backend is backend]
            cause, detail, blind = self._examine(backend, states, own)
            for state in blind:
                causes[cause, detail, backend].append(state.info)
        self.groups = {info for blind_ones in causes.values() for info in blind_ones}
        self.found = [
            _spot(cause, detail, backend.kind, [info.name for info in infos], on_gpu=backend.on_gpu)
            for (cause, detail, backend), infos in causes.items()
        ]
        if self._torch.failure:
            self.found.append(_spot("TORCH_HAS_CHANGED", self._torch.failure, "", [], on_gpu=False))
        elif self._torch.own_numbering and c10d.has_default_group():
            self.found.append(_spot("OWN_NUMBERING", "", "", [], on_gpu=False))

    def _examine(
        self, backend: Backend, states: list[GroupState], counters: Counters
    ) -> tuple[str, str, list[GroupState]]:
        if backend.recorder is None:
            return "UNKNOWN_BACKEND", "", states
        if backend.recorder.failure:
            return "TORCH_HAS_CHANGED", backend.recorder.failure, states
        if not counters and (variable := settings.recorder_switched_off_by()):
            return "RECORDER_OFF", variable, states
        used = [state for state in states if state.info in self._used]
        if not counters:
            return "RECORDER_EMPTY", "", used
        if len(counters) - self._destroyed[backend] >= len(used) or not backend.records_every_call:
            return "", "", []
        occasion = len(counters), len(used)
        if backend not in self._recorded or self._recorded[backend][0] != occasion:
            self._recorded[backend] = occasion, set(entries.by_group(backend.recorder.entries()))
        return "RECORDER_EMPTY", "", [state for state in used if state.info.name not in self._recorded[backend][1]]


def _spot(cause: str, detail: str, backend: str, groups: list[str], *, on_gpu: bool) -> BlindSpot:
    names = [clip(name, 100) for name in groups[:_MAX_NAMES]]
    return {"cause": cause, "detail": clip(detail, 200), "backend": backend, "groups": names, "on_gpu": on_gpu}
