"""Our environment variables: tidied before anything reads them, and named when a value of theirs is refused."""

from __future__ import annotations

import os
import re
from collections.abc import MutableMapping

_OURS = ("NCCL_SUPERVISOR_", "PET_", "TORCH_ELASTIC_", "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE", "PYTHON_EXEC")
_WITH_SPACES = ("_TEMPLATE", "_FILTERS")  # Their spaces and quotes are meant.
_TOKEN = "NCCL_SUPERVISOR_TOKEN"  # Likewise its quotes.
_SECRET = (_TOKEN, "NCCL_SUPERVISOR_WEBHOOK")
_COMMENT = re.compile(r"""\s#\s[^"']*$""")
_QUOTED = re.compile(r"""(["'])(.*)\1""")


def tidy(environment: MutableMapping[str, str]) -> None:
    """A file from Windows leaves a CR. `docker --env-file` leaves spaces, quotes, comments and `~` too."""
    for name in [name for name in environment if name.startswith(_OURS) and name != _TOKEN]:
        text = environment[name].rstrip("\r\n")
        if not name.endswith(_WITH_SPACES):
            text = _COMMENT.sub("", text)
            quoted = _QUOTED.fullmatch(text.strip())
            text = (quoted[2] if quoted else text).strip()
        environment[name] = os.path.expanduser(text) if name.endswith(("_DIR", "_EXEC")) else text


class Origins:
    """The flags of this command whose values came from variables."""

    def __init__(self) -> None:
        self._found: dict[str, tuple[str, str]] = {}  # The variable and its value, by flag.

    def note(self, flag: str, variable: str) -> None:
        self._found[flag] = variable, os.environ[variable]

    def explain(self, message: str) -> str:
        """Adds the variables behind the flags that an error speaks of, since the user may have forgotten them."""
        for flag, (variable, value) in self._found.items():
            if re.search(rf"{flag}(?![\w-])", message) and variable not in message:
                shown = "" if variable in _SECRET else f" to {value!r}"
                message = f"{message.removesuffix('.')}. {variable} is set{shown}."
        return message
