"""Decides what this Python is to us, before its script's first line.

- Our agent has started it: it is the rank, or a standby for one.
- torchrun has started it: it is the rank too, and gets an exit reporter.
- It descends from such a rank: it is the trainer below a wrapper, or a helper. That shows once it imports torch.
- Otherwise it may become a rank, as the children of `torch.multiprocessing.spawn` and Lightning do. Nothing happens
  until it imports torch, and the agent hears of it once it has a group.

Every Python under `supervisor agent` passes through here, so the rest is imported only when it is needed.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping

from nccl_supervisor.ncclext.shared.messages import (
    ATTEMPT_VARIABLE,
    CLAIM_VARIABLE,
    RECIPE_VARIABLE,
    SOCKET_VARIABLE,
    STANDBY_VARIABLE,
)

_started = False


def start(launch_environment: Mapping[str, str] | None = None) -> None:
    """Never raises. `launch_environment` is the one that the process was given, if we have changed it since."""
    global _started
    if not _started and os.environ.get(SOCKET_VARIABLE):
        _started = True  # In a virtual environment a .pth file runs twice.
        _guarded(lambda: _start(launch_environment or dict(os.environ)))


def _start(launch_environment: Mapping[str, str]) -> None:
    socket = os.path.expanduser(os.environ[SOCKET_VARIABLE].strip().strip("\"'"))  # As a sidecar reads it.
    launched = ATTEMPT_VARIABLE in os.environ or STANDBY_VARIABLE in os.environ
    # Under a shell script there may be several Pythons with one RANK, and then only a group tells the trainer.
    by_torchrun = "TORCHELASTIC_RUN_ID" in os.environ and "RANK" in os.environ and os.getsid(0) == os.getpid()
    if not launched:
        _separate_torchruns_attempts()
    if CLAIM_VARIABLE in os.environ:
        if _has_replaced_the_rank():
            _join_rank()
        else:
            _await_torch(_join_rank)
        return
    if not (launched or by_torchrun):
        _await_torch(lambda: _attach_by_group(os.path.abspath(socket)))
        return
    from nccl_supervisor.ncclext import attach
    from nccl_supervisor.ncclext.shared import settings

    settings.prepare_for_torch()
    if not launched:
        attach.beside_torchrun(os.path.abspath(socket))
        return
    recorder, standby_fd = None, os.environ.pop(STANDBY_VARIABLE, None)
    if (preload := os.environ.pop(RECIPE_VARIABLE, None)) is not None:
        from nccl_supervisor.ncclext.standby import recipe, standby

        recorder = recipe.RecipeRecorder(filter(None, preload.split(",")))
        if standby_fd:
            del os.environ[SOCKET_VARIABLE]  # What its imports start belongs to no rank.
            standby.pause(int(standby_fd), recorder, launch_environment)
            os.environ[SOCKET_VARIABLE] = socket
    attach.as_launched(socket, recorder)


def _has_replaced_the_rank() -> bool:
    """By `exec`. A rank leads its session."""
    if os.getsid(0) != os.getpid():
        return False
    from nccl_supervisor.ncclext.runtime.lineage import Claim

    return Claim.inherited().of_nearest_ancestor() is None


def _join_rank() -> None:
    from nccl_supervisor.ncclext import attach
    from nccl_supervisor.ncclext.runtime.lineage import Claim, Mark
    from nccl_supervisor.ncclext.shared import settings

    if CLAIM_VARIABLE not in os.environ:  # The script has cleared its environment.
        return
    claim = Claim.inherited()
    above = claim.of_nearest_ancestor()
    if above is None:  # The first Python has replaced its program with this one, or has ended.
        settings.prepare_for_torch()
        attach.as_claimed(claim)
    elif not above.shows(Mark.HAS_GROUP):
        settings.prepare_for_torch()
        attach.below(above)


def _attach_by_group(socket: str) -> None:
    from nccl_supervisor.ncclext import attach
    from nccl_supervisor.ncclext.shared import settings

    settings.prepare_for_torch()
    settings.set_defaults(os.environ)  # Under a sidecar nobody has yet. If this is torchrun, it hands them on.
    attach.once_it_has_a_group(socket)


def _separate_torchruns_attempts() -> None:
    from nccl_supervisor.ncclext.backends import attempt_store
    from nccl_supervisor.ncclext.standby import imports

    def note(_: str) -> None:
        if attempt_store.install(restarts):
            listener.remove()

    if attempt_store.is_needed():
        restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        listener = imports.Listener(note)


def _await_torch(attach_now: Callable[[], None]) -> None:
    from nccl_supervisor.ncclext.runtime import outlets
    from nccl_supervisor.ncclext.standby import imports

    outlets.stacks()

    def note(name: str) -> None:
        if name == "torch":
            listener.remove()
            _guarded(attach_now)

    listener = imports.Listener(note)


def _guarded(function: Callable[[], None]) -> None:
    try:
        function()
    except Exception as error:
        sys.stderr.write(f"supervisor: process {os.getpid()} runs unwatched: {error!r}\n")
