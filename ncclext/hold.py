"""hold.py FILE COMMAND...: runs a command that is present for a sidecar from its start, however it ends.

See `presence`. This runs in whatever Python the image has first on its PATH, so it imports nothing of ours.
"""

import contextlib
import os
import signal
import sys

if __name__ == "__main__":
    with contextlib.suppress(OSError):
        fd = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT, 0o644)
        os.set_inheritable(fd, True)  # A lock lasts through an exec if its descriptor does.
        os.lseek(fd, int.from_bytes(os.urandom(5), "big"), os.SEEK_SET)
        os.lockf(fd, os.F_TLOCK, 1)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(sys.argv[2], sys.argv[2:])
    except OSError as error:
        sys.stderr.write(f"with-ncclext: cannot run {sys.argv[2]}: {error.strerror}\n")
        sys.exit(127)
