"""A descriptor that C code writes to from a signal handler. Its number must stay, while its file comes and goes."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Callable

_LOWEST = 200  # A script that closes all descriptors will not soon open a file of its own there.


class FixedDescriptor:
    """The number, and what we last put there. A forked child gets a file of its own."""

    def __init__(self, open_own: Callable[[], int]) -> None:
        """The function opens the file that it has while it is not lent."""
        self._open_own = open_own
        self.fd = open_own()
        with contextlib.suppress(OSError):  # The limit on descriptors may be lower.
            low, self.fd = self.fd, fcntl.fcntl(self.fd, fcntl.F_DUPFD_CLOEXEC, _LOWEST)
            os.close(low)
        self._ours = self._identity()
        os.register_at_fork(after_in_child=self.take_back)

    def lend_to(self, fd: int) -> None:
        with contextlib.suppress(OSError):
            if self._identity() == self._ours:
                os.dup2(fd, self.fd, inheritable=False)
                self._ours = self._identity()

    def take_back(self) -> None:
        with contextlib.suppress(OSError):
            own = self._open_own()
            self.lend_to(own)
            os.close(own)

    def _identity(self) -> tuple[int, int]:
        status = os.fstat(self.fd)
        return status.st_dev, status.st_ino
