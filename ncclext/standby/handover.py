"""Hands a standby's modules to the script at the moment when it imports them, as if they were loaded only then.

A script may set variables before its imports, and not the same ones each time. So the packages stay out of
`sys.modules` until it asks for one, and its state is compared then. After that, a variable that the imports have read
must not get a value that the last attempt never gave it. If either differs, the process starts over, cold: some lines
run again, and no wrong setting is trained with.
"""

from __future__ import annotations

import contextlib
import copy
import os
import re
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType

from nccl_supervisor.ncclext.backends import c10d
from nccl_supervisor.ncclext.shared.messages import RECIPE_VARIABLE, STANDBY_VARIABLE, Recipe, RecipeStep
from nccl_supervisor.ncclext.standby import variables
from nccl_supervisor.ncclext.standby.recipe import RecipeRecorder

# Native libraries read these as they load, unseen by us.
_READ_NATIVELY = re.compile(
    r"CU|(OMP|KMP|GOMP|MKL|MKLDNN|OPENBLAS|GOTO|NUMEXPR|NPY|DNNL|ONEDNN|ATEN|C10|GLOG|TORCH|PYTORCH|KINETO|LD|MALLOC"
    r"|NCCL|HIP|TRITON|PTXAS|NVRTC)_"
)


class Handover:
    """The modules that a standby has loaded and hidden, and the variables and paths that they have read or set."""

    def __init__(self, recorder: RecipeRecorder) -> None:
        self.read: set[str] = set()  # The variables that the imports have looked up.
        self.native_libraries_are_set_up = False  # Then they have read variables that the script sets later, too.
        self._recorder = recorder
        self._states: dict[str, RecipeStep] = {}  # By package, of those that the script itself imports.
        self._variables: dict[str, dict[str, str]] = {}  # What each package set as it loaded.
        self._paths: dict[str, bool] = {}  # What all of them added to sys.path, and whether in front.
        self._hidden: dict[str, ModuleType] = {}
        self._known: set[tuple[str, str | None]] = set()  # The values that variables had in the last attempt.
        self._cold_environment: dict[str, str] = {}

    @contextlib.contextmanager
    def importing(self, name: str, step: RecipeStep) -> Iterator[None]:
        package, before = name.partition(".")[0], set(os.environ.items())
        if package not in sys.modules:
            self._states[package] = step
        variables.watch(self.read.add, lambda *_: None)
        yield
        variables.unwatch()
        self._variables.setdefault(package, {}).update(os.environ.items() - before)
        last = sys.path.index(step["path"][-1]) if step["path"][-1] in sys.path else 0
        self._paths |= {entry: index < last for index, entry in enumerate(sys.path) if entry not in step["path"]}

    def arm(self, recipe: Recipe, environment: Mapping[str, str]) -> None:
        """`environment` is that of a cold start."""
        dropped = (STANDBY_VARIABLE, RECIPE_VARIABLE)
        self._cold_environment = {name: value for name, value in environment.items() if name not in dropped}
        settings: list[Mapping[str, str | None]] = [os.environ, recipe["environment"], *self._variables.values()]
        settings += [step["environment"] for step in recipe["steps"]]
        self._known = {pair for each in settings for pair in each.items()}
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
        if package in self._states and (difference := self._difference(self._states[package])):
            self._start_over(f"imports {package} with another {difference}")
        # Any other package may use torch without asking for it again.
        names = [name for name in self._hidden if package != "numpy" or name.partition(".")[0] == package]
        sys.modules.update({name: self._hidden.pop(name) for name in names})
        for each in [package] if self._hidden else list(self._variables):
            os.environ.update(self._variables.pop(each, {}))
        if not self._hidden:
            added = {entry: in_front for entry, in_front in self._paths.items() if entry not in sys.path}
            sys.path[:] = [*filter(added.get, added), *sys.path, *(entry for entry in added if not added[entry])]
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            variables.watch(lambda _: None, self._note_write)
            os.register_at_fork(after_in_child=variables.unwatch)

    def _difference(self, then: RecipeStep) -> str:
        if (now := self._recorder.state()) is None:
            return "set of CPUs"
        changed = sorted(name for name, _ in now["environment"].items() ^ then["environment"].items())
        if (now["path"], now["folder"]) != (then["path"], then["folder"]):
            return "sys.path or working folder"
        return next((name for name in changed if name in self.read or _READ_NATIVELY.match(name)), "")

    def _note_write(self, name: str, value: str) -> None:
        was_read = name in self.read or (self.native_libraries_are_set_up and _READ_NATIVELY.match(name))
        if was_read and (name, value) not in self._known:
            self.read.discard(name)
            if not c10d.has_default_group():
                self._start_over(f"sets another {name}")
            # Its peers would fail on the closed connections.
            self._say(f"sets another {name} than in the last attempt, which modules of its standby have read already")

    def _start_over(self, reason: str) -> None:
        self._say(f"{reason} than in the last attempt, so it starts over, cold")
        os.chdir(self._recorder.folder)
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], self._cold_environment)

    def _say(self, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(2, f"supervisor: rank {self._cold_environment['RANK']} {ascii(text)[1:-1]}\n".encode())
