"""Makes a worker's heartbeats and looks, from its groups and its main thread."""

from __future__ import annotations

import sys
import threading
import time

from nccl_supervisor.ncclext.backends import c10d
from nccl_supervisor.ncclext.observe import errors, waiting
from nccl_supervisor.ncclext.observe.ending import ScriptEnd
from nccl_supervisor.ncclext.observe.groups import Groups
from nccl_supervisor.ncclext.observe.polling import Polling
from nccl_supervisor.ncclext.shared import frames, reading, steps
from nccl_supervisor.ncclext.shared.frames import Step
from nccl_supervisor.ncclext.shared.messages import Call, Collective, Ending, Error, Heartbeat, Look, LookRequest

# A longer gap between polls means that we were suspended or that the GIL was held. Neither is waiting.
_MAX_STEP_S = 0.5
# How long a rank stands still before it seems to wait, with and without a sign from the counters or the stack.
_SUSPECT_AFTER_S = 1.0
_DOUBT_AFTER_S = 5.0
_SETTLED_S = 0.25
# They call init_process_group for the script, which then has no destroy to make.
_FRAMEWORKS = ("lightning", "pytorch_lightning", "lightning_fabric", "accelerate", "deepspeed")


class Observer:
    """The groups, where the main thread stood at the last poll, and the running times that a heartbeat reports."""

    def __init__(self, torch: c10d.Torch, end: ScriptEnd) -> None:
        self._torch = torch
        self._end = end
        self._polled_at = time.monotonic()
        self._instruction: Step | None = None
        self._in_call = False
        self._polling = Polling(threading.main_thread())
        self._abandoned_at_count: int | None = None
        self._progress = 0
        self._still_s = self._parked_s = self._watched_s = self._in_collective_s = 0.0
        self.groups = Groups(torch)

    def poll(self) -> None:
        now = time.monotonic()
        step_s, self._polled_at = min(now - self._polled_at, _MAX_STEP_S), now
        instruction = frames.step(frames.main_frame())
        stayed = instruction == self._instruction
        # The end of a long receive on Gloo moves no counter, but it is progress.
        left_call = not stayed and self._in_call and self._parked_s >= _SUSPECT_AFTER_S
        if self.groups.poll() or left_call:
            self._progress += 1
            self._still_s = self._parked_s = 0.0
            self._polling.forget()
        else:
            self._still_s += step_s
            self._parked_s = self._parked_s + step_s if stayed else 0.0
        self._instruction = instruction
        self._in_call = instruction is not None and self._may_be_in_call(instruction)
        self._watched_s += step_s
        if self._is_in_collective(instruction):
            self._in_collective_s += step_s
        if self._end.root_frame is None and not self._end.ended:
            self._find_root()
        self._follow_abandonment()

    def heartbeat(self) -> Heartbeat:
        groups = self.groups
        if self._end.ended:
            phase = "ENDED"
        else:
            phase = "TRAINING" if groups.exist else "DESTROYED" if groups.ever_created else "STARTING"
        return {
            "phase": phase,
            "progress": self._progress,
            "collectives": groups.count,
            "still_s": self._still_s,
            "seems_waiting": self._seems_waiting(),
            "watched_s": self._watched_s,
            "in_collective_s": self._in_collective_s,
            "watchdog_error": groups.watchdog_error,
            "error_handling": groups.error_handling,
            "usual_step_s": steps.usual_step_s(),
            "in_debugger": self._parked_s > _SETTLED_S and reading.in_debugger(frames.steps(frames.main_frame())),
        }

    def look(self, request: LookRequest) -> Look:
        current = self.groups.read(rationed=not request["evidence"])
        if request["locate"]:
            self.groups.locate()
        stack, others = frames.steps(frames.main_frame()), list(frames.other_threads().values())
        # The main thread may have gone on while the entries were read.
        stayed = stack[:1] == [self._instruction]
        on_gpu = self.groups.on_gpu
        over = self._end.ended or self._end.error is not None
        call = self._end.failed_call if over or self._end.raised_at else self._call(stack)
        handling = (self._end.exit.handling if self._end.exit else None) if over else _exception_in_hand()
        collectives = self.groups.collectives(deep=request["deep"], failed=self._end.error is not None)
        refused = self._end.call_was_refused and self.groups.fed_by_hooks
        if refused and collectives and collectives[-1]["state"] != "FINISHED":
            del collectives[-1]  # It never began, so it is no side of a mismatch.
        for collective in collectives:
            if collective["state"] == "CONNECTING" and call and call.get("group") == collective["group"]:
                collective["op"] = call["name"]
        self._add_sites_of_threads(collectives, call)
        acting = _acting_thread(stack, others)
        blocked = _blocked(stack, acting, others, on_gpu=on_gpu)
        if blocked == "YES" and call and call["kind"] == "RECV" and not frames.in_c10d(stack[0].code.co_filename):
            blocked = "MAYBE"  # It has one receive open, but this `wait()` may be for something else.
        parked_s, doing = self._parked_s if stayed else 0.0, _doing(stack, others, on_gpu=on_gpu)
        # A DataLoader waits for its workers a few seconds at a time, for ever.
        limit_s = None if over or doing == "LOADING_DATA" else waiting.limit_s(frames.main_frame(), call)
        return {
            "id": request["id"],
            "parked_s": parked_s,
            "blocked": blocked,
            "doing": doing,
            "site": self._end.raised_at or frames.site(frames.places(acting)),
            "call": call,
            "groups": self.groups.groups(),
            "collectives": collectives,
            "stale": not current,
            "stacks": frames.stacks() if request["deep"] else [],
            "error": self._end.error,
            "handling": handling or self._end.abandoned,
            "abandoned": self._end.abandoned is not None,
            "ending": self._ending(),
            "counters": self._end.counters,
            "polls": not over and self._polling.look(stack, settled=parked_s > _SETTLED_S),
            "blocked_output": waiting.blocked_output(acting[0]) if acting and parked_s > _SETTLED_S else "",
            "limit_s": limit_s,
        }

    def _is_in_collective(self, frame: Step | None) -> bool:
        groups = self.groups
        if self._in_call and not groups.on_gpu:
            return True
        if not groups.in_collective:
            return False
        # By counters that lag, a straggler would seem to wait all the while that it is late.
        return not groups.fed_by_hooks or (frame is not None and reading.blocked(frame, on_gpu=groups.on_gpu) == "YES")

    def is_blocked_on_peers(self, frame: Step) -> bool:
        stuck = self._parked_s >= _SUSPECT_AFTER_S and self.groups.in_collective
        return stuck and reading.blocked(frame, on_gpu=self.groups.on_gpu) != "NO"

    def _may_be_in_call(self, frame: Step) -> bool:
        if frames.in_c10d(frame.code.co_filename) or reading.waits_in_keep(frame):
            return True
        # Reading the bytecode costs too much to do for a thread that is on the move.
        settled = self._parked_s > _SETTLED_S and self.groups.exist
        return settled and (reading.waits_on_handle(frame) or reading.waits_on_store(frame))

    def _seems_waiting(self) -> bool:
        if self._parked_s < _SUSPECT_AFTER_S:
            return False
        if self._in_call:
            return True
        if self.groups.in_graphs and self._instruction and reading.blocked(self._instruction, on_gpu=True) != "NO":
            return True
        if not self.groups.exist or self.groups.known_idle:
            return False
        return self.groups.in_collective or self.groups.counters_blind or self._parked_s >= _DOUBT_AFTER_S

    def _call(self, stack: list[Step]) -> Call | None:
        if stack and reading.waits_in_keep(stack[0]):
            return {"kind": "STORE", "name": "keep()"}
        call = self._torch.call(frames.walk(frames.main_frame()))
        if call and call["kind"] not in ("INIT", "NEW_GROUP") and not self.groups.shows_progress(call.get("group", "")):
            return None
        if call or not stack or not self.groups.exist:
            return call
        if reading.waits_on_store(stack[0]):
            return {"kind": "STORE", "name": "the store"}
        return self.groups.handle_call() if reading.waits_on_handle(stack[0]) else None

    def _add_sites_of_threads(self, collectives: list[Collective], main_call: Call | None) -> None:
        """For a collective that another thread has issued, the main thread's line would mislead."""
        for frame in frames.other_frames().values():
            call = self._torch.call(frames.walk(frame))
            if call is None or (main_call and all(call.get(key) == main_call.get(key) for key in ("group", "name"))):
                continue
            open_ones = [
                each for each in collectives if each["group"] == call.get("group") and each["state"] == "RUNNING"
            ]
            named = [each for each in open_ones if each["op"] in call["name"]]
            for collective in (named or ([] if main_call else open_ones))[-1:]:
                collective["site"] = collective["site"] or frames.site(frames.places(frames.steps(frame)))

    def _ending(self) -> Ending | None:
        if not self._end.ended:
            return None
        request = self._end.exit
        return {
            "status": request.status if request else None,
            "site": request.site if request else None,
            "in_handler_of": request.in_handler_of if request else 0,
            "left_groups_open": self.groups.exist,
            "threads_running": any(
                not each.daemon for each in threading.enumerate() if each is not threading.main_thread()
            ),
            "framework_has_groups": any(name in sys.modules for name in _FRAMEWORKS),
        }

    def _find_root(self) -> None:
        stack = frames.walk(frames.main_frame())
        if stack and stack[-1].f_globals.get("__name__") in ("__main__", "runpy"):
            self._end.root_frame = stack[-1]

    def _follow_abandonment(self) -> None:
        """A script that catches the exception and issues another collective has not abandoned its group."""
        if self._end.abandoned is None:
            self._abandoned_at_count = None
        elif self._abandoned_at_count is None:
            self._abandoned_at_count = self.groups.count
        elif self._abandoned_at_count != self.groups.count:
            self._end.abandoned = None


def _acting_thread(main: list[Step], others: list[list[Step]]) -> list[Step]:
    """The main thread, unless it only waits for another and we can tell which."""
    if not reading.waits_for_a_thread(main):
        return main
    others = [stack for stack in others if reading.may_be_awaited_by(stack, main)]
    in_call = [stack for stack in others if frames.in_c10d(stack[0].code.co_filename)]
    in_script = [stack for stack in others if any(frames.is_scripts(step.code.co_filename) for step in stack)]
    candidates = in_call or in_script
    return candidates[0] if len(candidates) == 1 else main


def _blocked(main: list[Step], acting: list[Step], others: list[list[Step]], *, on_gpu: bool) -> str:
    blocked = reading.blocked(acting[0], on_gpu=on_gpu) if acting else "NO"
    if acting is not main:  # The main thread may be waiting for something else, and then go on.
        return "MAYBE" if blocked == "YES" else "NO"
    return "MAYBE" if blocked == "YES" and any(map(reading.may_communicate, others)) else blocked


def _doing(main: list[Step], others: list[list[Step]], *, on_gpu: bool) -> str:
    doing = reading.doing(main, on_gpu=on_gpu)
    if doing in ("OTHER", "LOADING_DATA") and waiting.awaits_a_socket(frames.main_frame()):
        return "NETWORK_CALL"
    if doing == "OTHER" and reading.waits_for_a_thread(main):
        helpers = {reading.doing(stack, on_gpu=on_gpu) for stack in others}
        if any(map(waiting.awaits_a_socket, frames.other_frames().values())):
            helpers.add("NETWORK_CALL")
        return next((work for work in ("DEBUGGING", "SAVING", "NETWORK_CALL") if work in helpers), doing)
    return doing


def _exception_in_hand() -> Error | None:
    handled: object = sys._current_exceptions().get(threading.main_thread().ident or 0)
    if isinstance(handled, tuple):  # Before Python 3.12.
        handled = handled[1]
    return errors.describe(handled) if isinstance(handled, Exception) else None
