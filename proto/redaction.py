"""Takes secrets out of text: the values that a job was given, and whatever else has the look of one.

A job's values are known only on its nodes, so the agent takes them out before any text leaves the node.
"""

from __future__ import annotations

import json
import os
import re
import urllib.parse
from collections.abc import Iterable, Mapping, Sequence

MASK = "[redacted]"

_MAX_VALUES = 1024
_FRAGMENT = 12  # So much of a long secret is enough to know it by, where a message has been cut short.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SURE = re.compile(
    r"(token|secrets?|passw(or)?d|passphrase|(api|access|secret|private)keys?|credentials?|webhook|cookie"
    r"|authorization|dsn)$"
)
_SHORT_FOR_PASSWORD = frozenset({"pass", "pwd", "pw"})
_LIKELY = frozenset({"key", "auth", "pat", "sig", "signature", "creds", "hook", "sas"})
_MAY_FOLLOW = frozenset(
    {"id", "url", "uri", "value", "json", "b", "base", "prod", "dev", "old", "new", "read", "write"}
)
_POINTS_TO_ONE = frozenset({"file", "path", "dir", "sock", "name", "type", "mode", "timeout", "enabled", "len"})
_HARMLESS = re.compile(r"true|false|none|null|auto|[\d.]{1,7}|<.*>|\[.*\]", re.IGNORECASE)
_RANDOM = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{20,}")
# With no colon it is a token, or else a user's name such as `root`, which is short and may stand anywhere in a log.
_PASSWORD_IN_URL = re.compile(r"://(?:[^\s/:@]*:|(?=[^\s/@]{16}))([^\s/]+)@")
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])([\w.-]{1,80})(?:\\?["'])?(?: ?[=:] ?| (?=\S))(?=(\\?["'])?([^\s"'&,;)}]{1,1024}))"""
)
_FORMATS = re.compile(
    r"""
    -----BEGIN\ [A-Z\ ]*PRIVATE\ KEY-----[\s\S]*?(?:-----END\ [A-Z\ ]*PRIVATE\ KEY-----|\Z)
    | \b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|AIza|wandb_v1_|ya29\.)(?=[\w-]{0,64}[A-Z\d])[\w-]{16,}
    | \b(?:AKIA|ASIA)[A-Z0-9]{16}\b
    | \beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*
    | \bhttps?://(?:hooks\.slack\.com|[\w.-]*(?:webhook\.office\.com|discord(?:app)?\.com/api/webhooks))/[^\s"']+
    | (?<=Bearer\ )[\w.~+/=-]{8,}
    | (?<=Basic\ )(?=[a-zA-Z]*[\d+/=])[\w+/=]{8,}
    """,
    re.VERBOSE,
)


class Secrets:
    """The values to hide, the longest first."""

    def __init__(self, values: Iterable[str | None] = ()) -> None:
        self._values: list[str] = []
        self._add(filter(None, values))

    def learn_environment(self, environment: Mapping[str, str]) -> None:
        for name, value in environment.items():
            if _is_secret(name, value) and not _is_path(name, value):
                self._add([value])
            elif not value.startswith("/"):  # Any name may hold one.
                self._add([*_RANDOM.findall(value), *_assigned(value)])
            self._add(_PASSWORD_IN_URL.findall(value))

    def learn_command(self, words: Sequence[str]) -> None:
        for before, word in zip(["", *words], words, strict=False):
            name, equals, value = word.partition("=")
            if equals and _is_secret(name, value):
                self._add([value])
            elif (
                before.startswith("-") and "=" not in before and not word.startswith("--") and _is_secret(before, word)
            ):
                self._add([word])
            self._add([*_assigned(word), *_PASSWORD_IN_URL.findall(word)])

    def learn_text(self, text: str) -> None:
        self._add(_assigned(text))

    def hide_known(self, text: str) -> str:
        """It changes no text but for the job's own secrets, so it is fit for what a verdict is made from."""
        for value in self._values:
            text = text.replace(value, MASK)
        for value in self._values:
            if len(value) >= 2 * _FRAGMENT and "://" not in value:
                text = _without_fragments(text, value)
        return text

    def hide(self, text: str) -> str:
        text = _FORMATS.sub(MASK, self.hide_known(text))
        text = _PASSWORD_IN_URL.sub(f"://{MASK}@", text)
        for value in sorted(set(_assigned(text)), key=len, reverse=True):
            text = text.replace(value, MASK)
        return text

    def _add(self, values: Iterable[str]) -> None:
        forms = {form for value in values for form in _forms(value.strip()) if len(form) >= 4 and form not in MASK}
        if forms.difference(self._values) and len(self._values) < _MAX_VALUES:
            self._values = sorted(forms.union(self._values), key=len, reverse=True)


def _is_secret(name: str, value: str) -> bool:
    words = [word.lower() for word in _WORD.findall(name)]
    if not words or words[-1] in _POINTS_TO_ONE or _HARMLESS.fullmatch(value := value.strip()):
        return False
    while len(words) > 1 and words[-1] in _MAY_FOLLOW:
        words.pop()
    if _SURE.search(words[-1]) or words[-2:] == ["api", "keys"]:
        return True
    if words[-1] in _SHORT_FOR_PASSWORD:  # MYSQL_PWD is one, and neither the shell's PWD nor --pass=second is.
        return not value.startswith("/") and len(value) >= (8 if value.isalpha() else 6)
    if any(map(_SURE.search, words)):  # TOKEN_FOR_CI is one, and --token-mixer=attention is not.
        return not (value.isalpha() and value.islower() and len(value) < 12)
    return words[-1] in _LIKELY and len(value) >= 8


def _is_path(name: str, value: str) -> bool:
    """GOOGLE_APPLICATION_CREDENTIALS names a file, while a key in base64 may begin with a slash too."""
    return value.startswith("/") and "CREDENTIALS" in name.upper()


def _assigned(text: str) -> list[str]:
    """The values in `api_key=...`, `"password": "..."` or `--token ...`. Code such as `token = next(x)` has none."""
    found = []
    for match in _ASSIGNMENT.finditer(text):
        name, quote, value = match[1], match[2], match[3].rstrip("\\")
        is_spaced = match[0].endswith(" ")
        if is_spaced and match[0][-2] not in "=:" and not name.startswith("--"):
            continue
        is_literal = quote or name.isupper() or name.startswith("-") or re.fullmatch(r"[^(\[\d]*\d[^(\[]*", value)
        if is_literal and len(value) >= 6 and MASK[:-1] not in value and _is_secret(name, value):
            found.append(value)
    return found


def _forms(value: str) -> set[str]:
    """As a program may print it."""
    forms = {value, repr(value)[1:-1], json.dumps(value)[1:-1], urllib.parse.quote(os.fsencode(value), safe="")}
    forms.update(line.strip() for line in value.splitlines() if len(line.strip()) >= 16)
    if path := re.fullmatch(r"\w+://[^/]+/(.{8,})", value):  # HTTP clients print the host and the path apart.
        forms.add(path[1])
    return forms


def _without_fragments(text: str, value: str) -> str:
    for piece, step in ((value, 1), (value[::-1], -1)):
        if piece[:_FRAGMENT][::step] in text:
            longest_first = (piece[:size] for size in range(min(len(piece), 256), _FRAGMENT - 1, -1))
            text = re.sub("|".join(re.escape(each[::step]) for each in longest_first), MASK, text)
    return text
