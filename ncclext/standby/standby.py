"""A worker that waits before its script's first line, with the heavy imports done.

It talks to the agent over an inherited socket. Each of the agent's messages is a word with files attached:

- `prepare` and a recipe: import what the rank has imported. Answered by `ready`.
- `check`: is the recipe still good? Answered by `ready`.
- `go`, the attempt's variables, and the new stdout and stderr: become the worker.

Any other answer is a reason to start cold, and the standby then exits. It never runs the script without `go`.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import signal
import socket
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from nccl_supervisor.ncclext.backends import cuda
from nccl_supervisor.ncclext.shared import memfd
from nccl_supervisor.ncclext.shared.messages import PER_ATTEMPT_VARIABLES, STANDBY_READY, Recipe, RecipeStep
from nccl_supervisor.ncclext.standby import gpu
from nccl_supervisor.ncclext.standby.handover import Handover
from nccl_supervisor.ncclext.standby.recipe import RecipeRecorder

_HIGHEST_OOM_SCORE = "1000"
_OOM_SCORE = "/proc/self/oom_score_adj"
# Once and for all, as soon as anything asks whether CUDA is available.
_READ_BY_THE_DRIVER = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


class ColdError(Exception):
    """A warm start could differ from a cold one."""


def pause(fd: int, recorder: RecipeRecorder, launch_environment: Mapping[str, str]) -> None:
    """Returns once this process is a worker."""
    agent = socket.socket(fileno=fd)
    try:
        agent.set_inheritable(False)
        with _highest_oom_score(), _ignoring_user_signals():
            _Standby(agent, recorder).serve(launch_environment)
        agent.close()
    except BaseException as error:
        with contextlib.suppress(OSError):
            agent.send(
                (str(error) if isinstance(error, ColdError) else f"a standby met {error!r}")[:500].encode(
                    errors="replace"
                )
            )
        os._exit(0)


class _Standby:
    """A standby's socket to the agent, its recipe, its loaded modules, and the output that it holds back."""

    def __init__(self, agent: socket.socket, recorder: RecipeRecorder) -> None:
        self._agent = agent
        self._recorder = recorder
        self._handover = Handover(recorder)
        self._recipe: Recipe = {"steps": [], "environment": {}, "sources": [], "started_at": 0.0}
        self._has_gpus = False
        # What the imports print belongs in the log of the attempt that uses them. A terminal stays one for them.
        self._held = {fd: memfd.create() for fd in (1, 2) if not os.isatty(fd)}
        for fd, held in self._held.items():
            os.dup2(held, fd)

    def serve(self, launch_environment: Mapping[str, str]) -> None:
        while True:
            word, files, _, _ = socket.recv_fds(self._agent, 16, 3)
            if word == b"go":
                break
            if word == b"prepare":
                self._recipe = _read_json(files[0])
                for step in self._recipe["steps"]:
                    self._prepare(step)
                self._check_cuda()
                self._prepare_gpus()
            elif word == b"check":
                self._check_sources()
                self._check_cuda()
            else:
                raise ColdError("the agent has gone")
            self._agent.send(STANDBY_READY.encode())
        variables = _read_json(files[0])
        os.environ.update(variables)
        self._recorder.begin_again()
        self._take_output(files[1:])
        self._handover.arm(self._recipe, {**launch_environment, **variables})

    def _prepare(self, step: RecipeStep) -> None:
        generator: list[int] = []
        for name in step["modules"]:
            if name not in sys.modules:
                generator = generator or _generator_state()
                with _state_of(step, self._recorder.base), self._handover.importing(name, step):
                    try:
                        importlib.import_module(name)
                    except Exception as error:
                        raise ColdError(f"importing {name} ahead of the script raises {error!r}") from None
        if read := sorted(self._handover.read.intersection(PER_ATTEMPT_VARIABLES)):
            raise ColdError(f"the imports read {read[0]}, which changes with each attempt")
        if generator and generator != _generator_state():
            raise ColdError("the imports use torch's random numbers")

    def _prepare_gpus(self) -> None:
        recipe = self._recipe
        if recipe.get("use_gpus") and recipe.get("gpus") and not self._has_gpus:
            self._has_gpus = self._handover.native_libraries_are_set_up = True
            with _state_of({**recipe["steps"][-1], "environment": recipe["environment"]}, self._recorder.base):
                try:
                    gpu.warm_up(recipe["gpus"])
                except gpu.NoRoomError as error:
                    raise ColdError(str(error)) from None

    def _check_cuda(self) -> None:
        if (contexts := cuda.primary_contexts()) is not None:
            if any(contexts) and not self._has_gpus:
                raise ColdError("the imports use the GPU")
            self._handover.read.update(_READ_BY_THE_DRIVER)

    def _check_sources(self) -> None:
        for file in self._recipe["sources"]:
            with contextlib.suppress(OSError):
                if os.stat(file).st_ctime > self._recipe["started_at"]:
                    raise ColdError(f"{file} has changed")

    def _take_output(self, outputs: list[int]) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        for fd, output in enumerate(outputs, 1):
            os.dup2(output, fd)
            os.close(output)
        for fd, held in self._held.items():
            with contextlib.suppress(OSError):
                os.write(fd, os.pread(held, 1 << 20, 0))
            os.close(held)


def _read_json(fd: int) -> Any:
    with open(fd, "rb") as file:
        file.seek(0)
        return json.load(file)


@contextlib.contextmanager
def _highest_oom_score() -> Iterator[None]:
    """If memory runs out, the kernel should take a standby before any worker."""

    def set_score(score: str) -> None:
        with open(_OOM_SCORE, "w") as file:
            file.write(score)

    with open(_OOM_SCORE) as file:
        own = file.read()
    set_score(_HIGHEST_OOM_SCORE)
    set_score(own)  # Where this is forbidden, better to learn it now.
    set_score(_HIGHEST_OOM_SCORE)
    yield
    set_score(own)


@contextlib.contextmanager
def _state_of(step: RecipeStep, base: Mapping[str, str]) -> Iterator[None]:
    path, folder = sys.path[:], os.getcwd()
    _set_environment({name: value for name, value in {**base, **step["environment"]}.items() if value is not None})
    sys.path[:] = step["path"]
    os.chdir(step["folder"])
    yield
    _set_environment(base)
    sys.path[:] = path
    os.chdir(folder)


def _set_environment(wanted: Mapping[str, str]) -> None:
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted.items() - os.environ.items())


@contextlib.contextmanager
def _ignoring_user_signals() -> Iterator[None]:
    """Schedulers send these to every process of a job, for scripts to save on."""

    def ignore(*_: object) -> None:
        pass

    before = {number: signal.signal(number, ignore) for number in (signal.SIGUSR1, signal.SIGUSR2)}
    yield
    for number, handler in before.items():
        if signal.getsignal(number) is ignore:  # Otherwise an import has set its own.
            signal.signal(number, handler)


def _generator_state() -> list[int]:
    torch = sys.modules.get("torch")
    return torch.get_rng_state().tolist() if torch else []
