"""Tells us which environment variables Python code reads and sets, for a while."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

_USUAL: Any = type(os.environ)


def watch(on_read: Callable[[str], None], on_write: Callable[[str, str], None]) -> None:
    """By changing the class of `os.environ`, since modules keep references to the object."""

    class Watched(_USUAL):  # type: ignore[misc]
        """The same variables, with a call for each read and each write."""

        def __getitem__(self, name: str) -> Any:
            on_read(name)
            return super().__getitem__(name)

        def __setitem__(self, name: str, value: str) -> None:
            super().__setitem__(name, value)
            on_write(name, value)

        def items(self) -> Any:
            return self.copy().items()

        def copy(self) -> dict[str, str]:
            """A copy is made for a child process, and says nothing of what matters to this one."""
            return {name: _USUAL.__getitem__(self, name) for name in self}

    os.environ.__class__ = Watched


def unwatch() -> None:
    os.environ.__class__ = _USUAL
