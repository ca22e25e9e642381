"""Notes in which state a rank imports torch and the modules of --preload, so that a standby can do the same."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterable

from nccl_supervisor.ncclext.backends import c10d, cuda
from nccl_supervisor.ncclext.shared.messages import CLAIM_VARIABLE, SOCKET_VARIABLE, Recipe, RecipeStep
from nccl_supervisor.ncclext.standby import imports, variables
from nccl_supervisor.ncclext.standby.import_times import ImportTimes

# Torch loads numpy, which reads the number of its threads then. So it matters whether the script came first.
_ALWAYS = ("numpy", "torch", "torch._dynamo")


class RecipeRecorder:
    """The state in which the rank started, and the state in which it imported each module that a standby may load."""

    def __init__(self, preload: Iterable[str]) -> None:
        self.preload = tuple(preload)
        self.started_at = time.time()
        self.base = dict(os.environ)
        self.folder = os.getcwd()
        self._prefixes = tuple(f"{name}." for name in self.preload)
        self._roots = {*self.preload, *(name.partition(".")[0] for name in self.preload)}
        self._left_out: set[str] = set()  # Packages.
        self._cpus = os.sched_getaffinity(0)
        self._states: dict[str, RecipeStep | None] = {}  # By module, in the order of their imports.
        self._changes = self._changes_seen = self._changes_told = 0
        self.import_times = ImportTimes({*_ALWAYS, *self._roots}, lambda: not _has_set_up_logging())
        imports.Listener(self._note)

    def begin_again(self) -> None:
        """A standby has become a worker."""
        self.started_at, self.base = time.time(), dict(os.environ)
        self.import_times.begin_again()

    def state(self) -> RecipeStep | None:
        """None if a standby could not be put in this state."""
        if os.sched_getaffinity(0) != self._cpus:  # Libraries size their thread pools by it.
            return None
        return {"modules": [], "environment": self._settings(), "path": list(map(str, sys.path)), "folder": os.getcwd()}

    def news(self) -> Recipe | None:
        """The recipe, if it has changed and has stayed the same since the last call."""
        variables.unwatch()  # The rank trains, so a handover is complete.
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
        if not steps:
            return None
        return {
            "steps": steps,
            "environment": self._settings(),
            "sources": self._sources(steps),
            "started_at": self.started_at,
            "slow_imports": self.import_times.slow,
            "gpus": [device for device, is_used in enumerate(cuda.primary_contexts() or ()) if is_used],
        }

    def _settings(self) -> dict[str, str | None]:
        now = os.environ.copy()
        names = {*now, *self.base} - {CLAIM_VARIABLE, SOCKET_VARIABLE}  # Ours. A standby has neither yet.
        return {name: now.get(name) for name in names if now.get(name) != self.base.get(name)}

    def _note(self, name: str) -> None:
        if name in _ALWAYS or ((name in self._roots or name.startswith(self._prefixes)) and self._can_preload(name)):
            with contextlib.suppress(OSError):
                # A script may ask whether a module exists long before it imports it. The last time counts.
                self._states.pop(name, None)
                self._states[name] = self.state()
                self._changes += 1

    def _can_preload(self, name: str) -> bool:
        """Packages look at the group and at the root logger as they load, and a standby has neither."""
        if "." not in name and _has_set_up_logging():
            self._left_out.add(name)
        return name.partition(".")[0] not in self._left_out and not c10d.has_default_group()

    def _sources(self, steps: list[RecipeStep]) -> list[str]:
        """The script's own files and the preloaded ones. Of an installed package the first, which an upgrade renews."""
        folders = {os.path.join(step["folder"], entry, "") for step in steps for entry in step["path"]}
        own = tuple(os.path.join(os.path.normpath(folder), "") for folder in folders if not _is_scratch(folder))
        sources = []
        for name, module in list(sys.modules.items()):
            with contextlib.suppress(AttributeError, KeyError, TypeError):
                file = os.fspath(object.__getattribute__(module, "__dict__")["__file__"])  # A lazy one stays unloaded.
                installed = file.startswith(os.path.dirname(os.__file__)) or "-packages/" in file
                edited_in_place = not installed and (file.startswith(own) or name.startswith(self._prefixes))
                if edited_in_place or name in ("__main__", *_ALWAYS, *self._roots):
                    sources.append(file)
        return sources


def _has_set_up_logging() -> bool:
    return bool(getattr(getattr(sys.modules.get("logging"), "root", None), "handlers", None))


def _is_scratch(folder: str) -> bool:
    """Older torches write a module to a folder of their own as they load, and put that on the path."""
    return os.path.exists(os.path.join(folder, "_remote_module_non_scriptable.py"))
