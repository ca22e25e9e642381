"""Hands a standby's modules to the script at the moment when it imports them, as if they were loaded only then.

A script may set variables before it imports torch, and not the same ones each time. So the packages stay out of
`sys.modules` until it asks for one. If its state is then not the one that they were loaded in, the process starts
over, cold: the lines before that import run again, and no wrong setting is trained with.
"""

from __future__ import annotations

import contextlib
import copy
import os
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType

from nccl_supervisor.ncclext.messages import RECIPE_VARIABLE, STANDBY_VARIABLE, RecipeStep
from nccl_supervisor.ncclext.recipe import Recorder


class Handover:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._states: dict[str, RecipeStep] = {}  # By package, of those that the script itself imports.
        self._variables: dict[str, dict[str, str]] = {}  # What each package set as it loaded.
        self._paths: list[str] = []  # And what all of them added to sys.path.
        self._hidden: dict[str, ModuleType] = {}
        self._cold_environment: dict[str, str] = {}

    @contextlib.contextmanager
    def importing(self, name: str, step: RecipeStep) -> Iterator[None]:
        package, before = name.partition(".")[0], set(os.environ.items())
        if package not in sys.modules:
            self._states[package] = {**step, "modules": []}
        yield
        self._variables.setdefault(package, {}).update(os.environ.items() - before)
        self._paths += [entry for entry in sys.path if entry not in step["path"]]

    def arm(self, environment: Mapping[str, str]) -> None:
        """`environment` is that of a cold start."""
        dropped = (STANDBY_VARIABLE, RECIPE_VARIABLE)
        self._cold_environment = {name: value for name, value in environment.items() if name not in dropped}
        packages = {"torch", *self._states}
        self._hidden = {name: module for name, module in sys.modules.items() if name.partition(".")[0] in packages}
        for name in self._hidden:
            del sys.modules[name]
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._hidden:
            return None
        spec = copy.copy(self._hidden[name].__spec__) or ModuleSpec(name, None)
        spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """A blank one will do: the import returns whatever `sys.modules` holds in the end."""

    def exec_module(self, module: ModuleType) -> None:
        package = module.__name__
        if package in self._states and (state := self._recorder.state()) != self._states[package]:
            self._start_over(package, _difference(state, self._states[package]))
        # Any other package may use torch without asking for it again.
        names = [name for name in self._hidden if package != "numpy" or name.partition(".")[0] == package]
        sys.modules.update({name: self._hidden.pop(name) for name in names})
        for each in [package] if self._hidden else list(self._variables):
            os.environ.update(self._variables.pop(each, {}))
        if not self._hidden:
            sys.path += [entry for entry in dict.fromkeys(self._paths) if entry not in sys.path]
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def _start_over(self, package: str, difference: str) -> None:
        rank = self._cold_environment["RANK"]
        with contextlib.suppress(OSError):
            text = f"supervisor: rank {rank} starts over, cold: its script imports {package} with another {difference}"
            os.write(2, f"{text} than in the last attempt\n".encode(errors="replace"))
        os.chdir(self._recorder.folder)
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], self._cold_environment)


def _difference(now: RecipeStep | None, then: RecipeStep) -> str:
    if now is None:
        return "set of CPUs"
    variables = sorted(name for name, _ in now["environment"].items() ^ then["environment"].items())
    return ascii(variables[0])[1:-1] if variables else "sys.path or working folder"
