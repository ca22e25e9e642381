"""The parent of one worker, run as `python -I -S reaper.py FD COMMAND...`.

As a subreaper it inherits every orphan of the worker's tree, also those in a session of their own. When the
socket FD closes, because the agent asks for it or has died, it kills them all and then exits. It writes three
kinds of line to that socket: `pid N`, `error TEXT` and `exit STATUS`.
"""

import contextlib
import ctypes
import os
import select
import signal
import sys

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _tell(agent: int, line: str) -> None:
    with contextlib.suppress(OSError):
        os.write(agent, f"{line}\n".encode(errors="replace"))


def _spawn(agent: int, command: list[str], signal_mask: set[int]) -> int:
    if pid := os.fork():
        return pid
    try:
        os.setsid()  # As under torchrun: the terminal's signals come through the launcher alone.
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
        os.execvp(command[0], command)
    except OSError as error:
        _tell(agent, f"error {error.strerror}")
    os._exit(127)


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            children.setdefault(int(stat.read().rpartition(b")")[2].split()[1]), []).append(int(pid))
    found = [os.getpid()]
    for parent in found:
        found += children.get(parent, [])
    return found[1:]


def _reap(agent: int, worker: int) -> bool:
    """Collect the children that have died. False once there is none left."""
    try:
        while (died := os.waitpid(-1, os.WNOHANG))[0]:
            if died[0] == worker:
                _tell(agent, f"exit {os.waitstatus_to_exitcode(died[1])}")
    except ChildProcessError:
        return False
    return True


def main() -> None:
    agent, command = int(sys.argv[1]), sys.argv[2:]
    os.set_inheritable(agent, False)
    # Schedulers signal every process of a job. Only the agent decides when this one is done.
    mask = signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGCHLD})
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    child_died, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    worker = _spawn(agent, command, set(mask))
    _tell(agent, f"pid {worker}")

    events = select.poll()
    events.register(child_died, select.POLLIN)
    events.register(agent, select.POLLIN)
    while agent not in dict(events.poll()):
        os.read(child_died, 4096)
        _reap(agent, worker)

    events.unregister(agent)
    while _reap(agent, worker):
        for pid in _descendants():
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        if events.poll(100):
            os.read(child_died, 4096)


if __name__ == "__main__":
    main()
