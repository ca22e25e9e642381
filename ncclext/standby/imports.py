"""Tells us of the script's imports, and changes none."""

from __future__ import annotations

import sys
from collections.abc import Callable


class Listener:
    """A finder that finds nothing. It holds a function to call for each module that is looked for and not loaded."""

    def __init__(self, notify: Callable[[str], None]) -> None:
        self._notify = notify
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        self._notify(name)

    def remove(self) -> None:
        # A new list: the import that is under way would skip a finder if the old one shrank.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
