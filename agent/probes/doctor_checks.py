"""The slower checks of a node, which only `supervisor doctor` runs."""

from __future__ import annotations

import asyncio
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from nccl_supervisor.agent.probes.health import Check, Outcome
from nccl_supervisor.agent.workers.process import ProcessTree
from nccl_supervisor.proto.text import count_text

_PROBE = Path(__file__).parents[1] / "helpers" / "all_reduce.py"
_ENOUGH_SHARED_MEMORY = 1 << 30
_RENAMED = ("NCCL_ASYNC_ERROR_HANDLING", "NCCL_BLOCKING_WAIT", "NCCL_ENABLE_TIMING")


def settings(environment: Mapping[str, str]) -> list[Check]:
    clashes = [Check("NCCL settings", Outcome.WARNING, text) for text in _clashes(environment)]
    return clashes or [Check("NCCL settings", Outcome.OK, "nothing clashes")]


def _clashes(environment: Mapping[str, str]) -> Iterator[str]:
    value = {name: environment.get(f"TORCH_{name}", environment.get(name, "")) for name in _RENAMED}
    for name in _RENAMED:
        if environment.get(name, value[name]) != value[name]:
            yield f"TORCH_{name}={value[name]} overrides {name}={environment[name]}. Unset the second."
    if value["NCCL_BLOCKING_WAIT"] not in ("", "0"):
        yield "blocking wait takes precedence over async error handling, so PyTorch runs no watchdog"
    elif (mode := value["NCCL_ASYNC_ERROR_HANDLING"]) in ("0", "1", "2"):
        harm = "PyTorch never ends a stuck rank" if mode == "0" else "a script can run on with a wrong tensor"
        yield f"in async error handling mode {mode}, {harm}. Unset it, or use 3."
    if value["NCCL_ENABLE_TIMING"] == "0":
        yield "without timing, a stuck GPU cannot be told from a network fault"
    if "0" in (environment.get("TORCH_FR_BUFFER_SIZE"), environment.get("TORCH_NCCL_TRACE_BUFFER_SIZE")):
        yield "the Flight Recorder is off, so most hangs cannot be named. Unset its buffer size."


def shared_memory() -> Check:
    try:
        free = shutil.disk_usage("/dev/shm").free
    except OSError as error:
        return Check("shared memory", Outcome.WARNING, f"/dev/shm: {error.strerror}")
    if free < _ENOUGH_SHARED_MEMORY:
        cure = "NCCL and DataLoader workers need more. In a container, mount a larger one."
        return Check("shared memory", Outcome.WARNING, f"only {free >> 20} MiB of /dev/shm is free. {cure}")
    return Check("shared memory", Outcome.OK, f"{free / (1 << 30):.1f} GiB of /dev/shm is free")


class Trial(NamedTuple):
    """The output of a command that was tried, and why it failed."""

    output: str
    failure: str  # Empty if it ended well.


async def try_out(command: list[str], environment: Mapping[str, str], timeout_s: float) -> Trial:
    """No process of it is left afterwards."""
    with tempfile.TemporaryDirectory() as scratch:
        output, errors, exited = Path(scratch, "output"), Path(scratch, "errors"), asyncio.Event()
        with output.open("w") as stdout, errors.open("w") as stderr:
            tree: ProcessTree = ProcessTree(
                command,
                environment,
                lambda: exited.set() if tree.status is not None else None,
                stdout=stdout.fileno(),
                stderr=stderr.fileno(),
            )
        await asyncio.wait([waiting := asyncio.create_task(exited.wait())], timeout=timeout_s)
        waiting.cancel()
        status = tree.status
        tree.kill()
        await asyncio.wait([tree.follower], timeout=5)
        cause = (errors.read_text(errors="replace").strip().splitlines() or [f"status {status}"])[-1]
        failure = f"not done after {timeout_s:g} s" if status is None else cause if status else ""
        return Trial(output.read_text(errors="replace"), failure)


async def all_reduce(environment: Mapping[str, str], timeout_s: float) -> list[Check]:
    with tempfile.TemporaryDirectory() as scratch:
        output, failure = await try_out([sys.executable, str(_PROBE), f"{scratch}/store"], environment, timeout_s)
    lines = [line for line in output.splitlines() if line.startswith('{"torch"')]
    if not lines:
        return [Check("torch", Outcome.FAILED, failure)]
    facts = json.loads(lines[0])
    versions = facts["torch"] + (f", CUDA {facts['cuda']}, NCCL {facts['nccl']}" if facts["nccl"] else ", no GPU")
    shape = f"{facts['backend']} on {count_text(facts['ranks'], 'rank')}"
    outcome = Outcome.FAILED if failure else Outcome.OK
    return [
        Check("torch", Outcome.OK, versions),
        Check("all-reduce", outcome, f"{shape}: {failure or 'the sum is right'}"),
    ]
