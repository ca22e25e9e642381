"""How the jobs of one machine are found: each has a folder with its sockets, locked while it runs."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import json
import os
import shutil
import stat
import time
import urllib.parse
from collections.abc import Callable
from pathlib import Path

import click

from nccl_supervisor.proto.timeouts import MEND_FOLDER_EVERY_S

_VARIABLE = "NCCL_SUPERVISOR_RUNTIME_DIR"
_SOCKET = "api.sock"
_POINTER = "supervisor.json"
_MAX_SOCKET_PATH = 107 - len("/0123456789ab/workers.sock")
_STALE_AFTER_S = 60.0


@dataclasses.dataclass(frozen=True)
class Pointer:
    """From a node to its job's supervisor on another machine."""

    supervisor: str
    job: str
    token_file: str | None
    tls_ca: str | None


def root() -> Path:
    # Not XDG_RUNTIME_DIR, which goes at logout, nor TMPDIR, which differs between a batch job and a login.
    return Path(os.environ.get(_VARIABLE) or f"/tmp/nccl-supervisor-{os.getuid()}").absolute()


def address(folder: Path) -> str:
    return f"unix:{urllib.parse.quote(str(folder / _SOCKET))}"


class JobFolder:
    """The folder of one launcher or daemon, and the lock that shows it to be in use."""

    def __init__(self, name: str, pointer: Pointer | None) -> None:
        self.path = root() / name
        self._pointer = pointer
        self._lock = -1

    def __enter__(self) -> JobFolder:
        try:
            _make_root()
            _remove_stale()
            self._make()
        except OSError as error:
            raise click.UsageError(
                f"cannot use {self.path.parent}: {error.strerror}. Set {_VARIABLE} to another folder."
            ) from None
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)

    async def keep_in_place(self, say_once: Callable[[str], None]) -> None:
        """A cleaner of /tmp may remove it, and `supervisor status` would then find no job."""
        import asyncio  # The commands that only look for jobs should not pay for it.

        while True:
            await asyncio.sleep(MEND_FOLDER_EVERY_S)
            try:
                if not self._is_whole():
                    _make_root()
                    self._make()
            except OSError as error:
                say_once(f"cannot make {self.path} again: {error.strerror}. Commands on this machine will not find us.")

    def _is_whole(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            is_ours = os.path.samestat(self.path.stat(), os.fstat(self._lock))
            return is_ours and (self._pointer is None or (self.path / _POINTER).exists())
        return False

    def _make(self) -> None:
        self.path.mkdir(mode=0o700, exist_ok=True)
        lock, self._lock = self._lock, os.open(self.path, os.O_RDONLY)
        if lock >= 0:
            os.close(lock)
        with contextlib.suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_EX)  # It also keeps systemd's cleaner of /tmp away.
        if self._pointer:
            (self.path / _POINTER).write_text(json.dumps(dataclasses.asdict(self._pointer)))


def addresses() -> list[str]:
    """Those of the supervisors that run on this machine, for this user."""
    return [address(path.parent) for path in _live(_SOCKET)]


def pointers() -> list[Pointer]:
    found = []
    for path in _live(_POINTER):
        with contextlib.suppress(OSError, ValueError, TypeError):
            found.append(Pointer(**json.loads(path.read_text())))
    return found


def _make_root() -> None:
    if len(os.fsencode(root())) > _MAX_SOCKET_PATH:
        raise OSError(0, "the path is too long for a socket")
    root().mkdir(mode=0o700, parents=True, exist_ok=True)
    _check_private(root())


def _live(name: str) -> list[Path]:
    try:
        _check_private(root())
        return [path for path in sorted(root().glob(f"*/{name}")) if _is_held(path.parent)]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise click.ClickException(f"cannot look for jobs in {root()}: {error.strerror}") from None


def _check_private(folder: Path) -> None:
    """In a folder that another user can change, a socket could be swapped for theirs."""
    found = folder.lstat()
    if found.st_uid != os.getuid() or folder.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise OSError(0, "another user owns it or may write to it")


def _is_held(folder: Path) -> bool:
    try:
        fd = os.open(folder, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return True
    finally:
        os.close(fd)
    return False


def _remove_stale() -> None:
    """A launcher that was killed leaves its folder behind."""
    for path in [*root().glob(f"*/{_SOCKET}"), *root().glob(f"*/{_POINTER}")]:
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _STALE_AFTER_S and not _is_held(path.parent):
                shutil.rmtree(path.parent)
