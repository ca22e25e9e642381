"""Tells the trainer below a Python wrapper from a trainer's helper, such as a DataLoader worker.

The Python that was started for a rank leaves a claim in the environment of its descendants, and shows them how far it
has come by locking bytes of a file beside the agent's socket. A descendant is a helper while that Python has a group.
"""

from __future__ import annotations

import contextlib
import enum
import fcntl
import functools
import json
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

from nccl_supervisor.ncclext.backends import c10d
from nccl_supervisor.ncclext.shared import frames, procfs
from nccl_supervisor.ncclext.shared.messages import ATTEMPT_VARIABLE, CLAIM_VARIABLE, Hello


class Mark(enum.IntEnum):
    """What a process shows its descendants."""

    HAS_CLAIM = 0
    HAS_TORCH = 1
    HAS_GROUP = 2


class Claim(NamedTuple):
    """A process's greeting to its agent, and the rest that a descendant needs in order to speak for that rank."""

    socket: str
    hello: Hello
    world_size: int

    @staticmethod
    def inherited() -> Claim:
        """For this process."""
        claim = Claim(*json.loads(os.environ[CLAIM_VARIABLE]))
        if not claim.hello["escorted"]:
            claim.hello["attempt"] = int(os.environ[ATTEMPT_VARIABLE])
        return claim.for_process(os.getpid())

    def leave_to_descendants(self) -> None:
        """Without what changes from one attempt to the next, so that a script sees the same in each."""
        os.environ[CLAIM_VARIABLE] = json.dumps(self._replace(hello={**self.hello, "pid": 0, "attempt": None}))

    def of_nearest_ancestor(self) -> Claim | None:
        return next((claim for claim in map(self.for_process, _ancestors()) if claim.shows(Mark.HAS_CLAIM)), None)

    @property
    def place(self) -> tuple[int, int]:
        return self.hello["rank"], self.world_size

    def for_process(self, pid: int) -> Claim:
        return self._replace(hello={**self.hello, "pid": pid})

    def shows(self, mark: Mark) -> bool:
        """For another process than the claim's."""
        try:
            fcntl.lockf(_marks_file(self.socket), fcntl.LOCK_SH | fcntl.LOCK_NB, 1, self._offset(mark))
            fcntl.lockf(_marks_file(self.socket), fcntl.LOCK_UN, 1, self._offset(mark))
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def show(self, mark: Mark, holds: bool) -> None:
        kind = fcntl.LOCK_EX if holds else fcntl.LOCK_UN
        with contextlib.suppress(OSError):
            fcntl.lockf(_marks_file(self.socket), kind, 1, self._offset(mark))

    def _offset(self, mark: Mark) -> int:
        return self.hello["pid"] * len(Mark) + mark


class Lineage:
    """This process's claim, that of the Python above it if there is one, and the marks that it has shown."""

    def __init__(self, claim: Claim, above: Claim | None = None) -> None:
        self.claim = claim
        self._above = above
        self._shown = dict.fromkeys(Mark, False)
        claim.leave_to_descendants()
        claim.show(Mark.HAS_CLAIM, True)

    @property
    def is_below_another(self) -> bool:
        return self._above is not None

    @property
    def is_a_helper(self) -> bool:
        return self._above is not None and self._above.shows(Mark.HAS_GROUP)

    def poll(self) -> None:
        for mark, holds in ((Mark.HAS_TORCH, "torch" in sys.modules), (Mark.HAS_GROUP, c10d.has_default_group())):
            if holds != self._shown[mark]:
                self._shown[mark] = holds
                self.claim.show(mark, holds)

    def may_speak_for_rank(self) -> bool:
        """Below a Python that has no torch, any with torch may. Otherwise only one that makes the group."""
        if self._above is None:
            return True
        if not self._above.shows(Mark.HAS_TORCH) and "torch" in sys.modules:
            return True
        stack = frames.steps(frames.main_frame())
        makes_group = c10d.has_default_group() or any(step.code.co_name == "init_process_group" for step in stack)
        return makes_group and not self.is_a_helper


def _ancestors() -> Iterator[int]:
    """Nearest first. After `os.system("python evaluate.py &")` only the session still leads to the rank."""
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid:
            yield pid
            pid = int(procfs.stat(pid)[4])
    if (leader := os.getsid(0)) != os.getpid():
        yield leader


@functools.cache
def _marks_file(socket: str) -> int:
    """Never closed, since that would drop this process's locks."""
    return os.open(f"{socket}.marks", os.O_RDWR | os.O_CREAT, 0o600)
