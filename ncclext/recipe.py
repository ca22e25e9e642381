"""Notes in which state a rank imports torch and the modules of --preload, so that a standby can do the same."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterable

from nccl_supervisor.ncclext import imports
from nccl_supervisor.ncclext.messages import Recipe, RecipeStep

# Torch loads numpy, which reads the number of its threads then. So it matters whether the script came first.
_ALWAYS = ("numpy", "torch", "torch._dynamo")


class Recorder:
    def __init__(self, preload: Iterable[str]) -> None:
        self.preload = tuple(preload)
        self.started_at = time.time()
        self.base = dict(os.environ)
        self.folder = os.getcwd()
        self._prefixes = tuple(f"{name}." for name in self.preload)
        self._cpus = os.sched_getaffinity(0)
        self._states: dict[str, RecipeStep | None] = {}  # By module, in the order of their imports.
        self._changes = self._changes_seen = self._changes_told = 0
        imports.Observer(self._note)

    def begin_again(self) -> None:
        """A standby has become a worker."""
        self.started_at, self.base = time.time(), dict(os.environ)

    def state(self) -> RecipeStep | None:
        """None if a standby could not be put in this state."""
        now = dict(os.environ)
        changed = {name: now.get(name) for name in {*now, *self.base} if now.get(name) != self.base.get(name)}
        if os.sched_getaffinity(0) != self._cpus:  # Libraries size their thread pools by it.
            return None
        return {"modules": [], "environment": changed, "path": list(map(str, sys.path)), "folder": os.getcwd()}

    def news(self) -> Recipe | None:
        """The recipe, if it has changed and has stayed the same since the last call."""
        settled, self._changes_seen = self._changes == self._changes_seen, self._changes
        if not settled or self._changes == self._changes_told:
            return None
        self._changes_told = self._changes
        steps: list[RecipeStep] = []
        for name, state in list(self._states.items()):
            if state is None:
                return None
            if name in sys.modules:
                if not steps or {**steps[-1], "modules": []} != state:
                    steps.append({**state, "modules": []})
                steps[-1]["modules"].append(name)
        return {"steps": steps, "sources": self._sources(steps), "started_at": self.started_at} if steps else None

    def _note(self, name: str) -> None:
        if name in _ALWAYS or name in self.preload or name.startswith(self._prefixes):
            with contextlib.suppress(OSError):
                # A script may ask whether a module exists long before it imports it. The last time counts.
                self._states.pop(name, None)
                self._states[name] = self.state()
                self._changes += 1

    def _sources(self, steps: list[RecipeStep]) -> list[str]:
        """The script's own files, which set the state, and the first file of each package, which an upgrade renews."""
        own = tuple(os.path.join(os.path.abspath(entry), "") for entry in steps[0]["path"])
        libraries = (os.path.dirname(os.__file__), "-packages/")
        sources = []
        for name, module in list(sys.modules.items()):
            try:
                file = object.__getattribute__(module, "__dict__")["__file__"]  # A lazy module must stay unloaded.
                if name in ("__main__", *_ALWAYS, *self.preload) or (
                    file.startswith(own) and not any(part in file for part in libraries)
                ):
                    sources.append(os.fspath(file))
            except (AttributeError, KeyError, TypeError):
                continue
        return sources
