"""Measures which packages a rank spends its start on, so that the agent can say what --preload should take."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Collection

from nccl_supervisor.ncclext.shared import frames

_WORTH_NAMING_S = 0.3


class ImportTimes:
    """The time for which the main thread was found inside each package's import, by sampling its stack."""

    def __init__(self, preloaded: Collection[str], can_preload: Callable[[], bool]) -> None:
        """The function says whether a package that begins to load now could be preloaded."""
        self._preloaded = preloaded
        self._can_preload = can_preload
        self._seconds: dict[str, float] = defaultdict(float)
        self._is_possible: dict[str, bool] = {}
        self._sampled_at = time.monotonic()

    @property
    def slow(self) -> dict[str, float]:
        return {name: s for name, s in self._seconds.items() if s >= _WORTH_NAMING_S and self._is_possible[name]}

    def begin_again(self) -> None:
        self._sampled_at = time.monotonic()

    def sample(self) -> None:
        before, self._sampled_at = self._sampled_at, time.monotonic()
        if package := self._loading():
            self._is_possible.setdefault(package, self._can_preload())
            self._seconds[package] += self._sampled_at - before

    def _loading(self) -> str:
        """A script's own module is named only for its own time, and not for that of a library which it imports."""
        loading = [
            (str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_code.co_filename)
            for frame in reversed(frames.walk(frames.main_frame()))
            if frame.f_code.co_name == "<module>" and not frames.in_standard_library(frame.f_code.co_filename)
        ]
        names = [name for name, _ in loading if name not in ("__main__", "sitecustomize", "nccl_supervisor")]
        if any(name in self._preloaded for name in names):
            return ""
        installed = (name for name, file in loading if name in names and "-packages/" in file)
        return next(installed, names[0] if names else "")
