"""Reads from a stack what its thread is doing.

A call into C has no frame, so the names on the innermost line stand in for it. They come from the bytecode,
which is there even when the source is not. The locals of a script's frames are never read: that would keep
its tensors alive.
"""

from __future__ import annotations

import dis
import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from types import CodeType

from nccl_supervisor.ncclext.shared.frames import (
    Place,
    Step,
    in_c10d,
    in_standard_library,
    in_torch,
    is_scripts,
    is_users,
    places,
)

_DEBUGGERS = re.compile(r"/(bdb|pdb)\.py$|/_pydevd_bundle/|/pydevd\.py$")
_SAVING_LIBRARIES = re.compile(r"/torch/serialization\.py$|/torch/distributed/checkpoint/|/safetensors/")
_SAVING_IN_LIBRARY = re.compile(r"save|write|finish")
_SAVING_FUNCTION = re.compile(r"_*(save(?!_for_backward)(_|$)|write_checkpoint|upload(_|$))")
_NETWORK_LIBRARIES = re.compile(r"/(socket|ssl|http/client|ftplib)\.py$|/(urllib3|httpcore|grpc|zmq|ray/_private)/")
_NETWORK_NAMES = frozenset({"sendall", "sendfile", "recv", "recv_into", "recvfrom", "recvmsg"})
_OUTPUT_NAMES = frozenset({"print", "write", "writelines", "flush"})
_OUTPUT_LIBRARIES = re.compile(r"/logging/|/warnings\.py$|/(tqdm|rich|loguru)/")
_COLLECTIVE_WAITERS = re.compile(r"/torch/(distributed|autograd|nn/parallel|futures)/|/ncclext/backends/gpu_marks\.py$")
_HANDLE_NAMES = frozenset({"wait", "wait_tensor"})
_GPU_SYNC_NAMES = frozenset({"synchronize", "item", "tolist", "cpu"})
_IMPLICIT_SYNC_NAMES = frozenset({"to", "cuda", "print", "float", "int", "bool", "tensor", "nonzero", "copy_"})
_WAITS_FOR_A_THREAD = re.compile(r"/concurrent/futures/|/asyncio/|/multiprocessing/pool\.py$")
_COMMUNICATING_NAMES = frozenset(
    {"send", "isend", "recv", "irecv", "batch_isend_irecv", "all_reduce", "all_gather", "broadcast", "barrier"}
)


@functools.lru_cache(maxsize=1024)
def _names_at(code: CodeType, offset: int) -> frozenset[str]:
    """The names used on the line of this instruction, up to it."""
    starts = sorted(start for start in dis.findlinestarts(code) if start[0] <= offset)
    lines = dict(starts)
    names, line = set(), None
    for instruction in dis.get_instructions(code):
        if instruction.offset > offset:
            break
        line = lines.get(instruction.offset, line)
        if line == starts[-1][1] and instruction.opname.startswith("LOAD_") and isinstance(instruction.argval, str):
            names.add(instruction.argval)
    return frozenset(names)


def _names(frame: Step) -> frozenset[str]:
    return _names_at(frame.code, frame.offset)


def waits_on_handle(frame: Step) -> bool:
    file = frame.code.co_filename
    return not in_standard_library(file) and bool(_names(frame) & _HANDLE_NAMES) and "os" not in _names(frame)


def calls_a_group(frame: Step) -> bool:
    """Whether this is the instruction with which torch.distributed hands a collective to its backend."""
    return in_c10d(frame.code.co_filename) and not _names(frame).isdisjoint(("group", "pg", "default_pg"))


def waits_on_store(frame: Step) -> bool:
    names = _names(frame)
    return bool(names & {"get", "wait", "multi_get"}) and any(name.lower().endswith("store") for name in names)


def sleeps(frame: Step) -> bool:
    return "sleep" in _names(frame)


def writes_output(frame: Step) -> bool:
    """Whether this innermost frame may be writing to stdout or stderr."""
    return bool(_names(frame) & _OUTPUT_NAMES or _OUTPUT_LIBRARIES.search(frame.code.co_filename))


def runs_a_native_event_loop(frame: Step) -> bool:
    """Such as uvloop, which has no frames of its own."""
    return "run_until_complete" in _names(frame)


def waits_in_keep(frame: Step) -> bool:
    """For the other ranks to say whether they can restore."""
    return frame.code.co_filename.endswith("/ncclext/keep/link.py")


def blocked(frame: Step, *, on_gpu: bool) -> str:
    """Whether this innermost frame is one that waits for a collective."""
    file = frame.code.co_filename
    if in_standard_library(file) or sleeps(frame):
        return "NO"
    if in_c10d(file) or _COLLECTIVE_WAITERS.search(file) or waits_on_handle(frame):
        return "YES"
    if not on_gpu:
        return "NO"
    return "YES" if in_torch(file) or _names(frame) & (_GPU_SYNC_NAMES | _IMPLICIT_SYNC_NAMES) else "MAYBE"


def may_communicate(stack: Sequence[Step]) -> bool:
    """Whether this side thread could issue the call that its rank's peers wait for."""
    own = (step.code for step in stack if is_scripts(step.code.co_filename))
    inside = any("/torch/distributed/" in step.code.co_filename for step in stack)
    return inside or any(_COMMUNICATING_NAMES.intersection(code.co_names) for code in own)


def waits_for_a_thread(stack: Sequence[Step]) -> bool:
    library = itertools.takewhile(lambda code: in_standard_library(code.co_filename), (step.code for step in stack))
    return any(
        code.co_name in ("join", "_shutdown") or _WAITS_FOR_A_THREAD.search(code.co_filename) for code in library
    )


def may_be_awaited_by(stack: Sequence[Step], waiter: Sequence[Step]) -> bool:
    """A `join` may be for any thread, but a future only for one of a pool."""
    joins = any(
        step.code.co_name in ("join", "_shutdown") and step.code.co_filename.endswith("/threading.py")
        for step in waiter
    )
    return joins or any(step.code.co_filename.endswith("/concurrent/futures/thread.py") for step in stack)


def in_library_save(stack: Iterable[Place]) -> bool:
    return any(_SAVING_LIBRARIES.search(file) and _SAVING_IN_LIBRARY.search(function) for file, _, function in stack)


def in_save(stack: Iterable[Place]) -> bool:
    """A checkpoint of many files is half written between its library calls too, so function names count."""
    known = list(stack)
    return in_library_save(known) or any(is_users(file) and _SAVING_FUNCTION.match(name) for file, _, name in known)


def doing(frames: Sequence[Step], *, on_gpu: bool) -> str:
    """What the thread with these frames, innermost first, is doing."""
    if not frames:
        return "OTHER"
    files = [frame.code.co_filename for frame in frames]
    names = _names(frames[0])
    if in_debugger(frames):
        return "DEBUGGING"
    if in_save(places(frames)):
        return "SAVING"
    if _NETWORK_LIBRARIES.search(files[0]) or (names & _NETWORK_NAMES and _may_use_a_socket(frames[0])):
        return "NETWORK_CALL"
    if any("/torch/utils/data/" in file for file in files):
        return "LOADING_DATA"
    if "sleep" in names:
        return "SLEEPING"
    syncs = names & _GPU_SYNC_NAMES or frames[0].code.co_name == "synchronize"
    return "GPU_SYNC" if on_gpu and syncs else "OTHER"


def _may_use_a_socket(frame: Step) -> bool:
    """A process group and a pipe between processes have a `recv` too."""
    file = frame.code.co_filename
    return not (in_torch(file) or "/multiprocessing/" in file or waits_on_handle(frame))


def in_debugger(frames: Sequence[Step]) -> bool:
    # A debugger that launched the script has frames at the bottom of the stack even while it runs freely.
    stops = ("interaction", "do_wait_suspend", "_do_wait_suspend")
    return any(frame.code.co_name in stops and _DEBUGGERS.search(frame.code.co_filename) for frame in frames)
