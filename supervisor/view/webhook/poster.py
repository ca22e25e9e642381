"""Posts to the operator's webhook from a thread, so that a slow or dead receiver costs a message and nothing else.

The URL is a secret. The text of an exception may quote it, so none is passed on.
"""

from __future__ import annotations

import base64
import json
import math
import re
import ssl
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from nccl_supervisor.supervisor.view.webhook.retry_after import retry_after_s

TIMEOUT_S = 5.0
PAUSES_S = (1.0, 5.0, 25.0)  # Before each further try.
MAX_RETRY_AFTER_S = 300.0  # One wrong header must not silence a daemon for days.
MAX_QUEUED = 100
_PAUSE_AT_EXIT_S = 0.25


def is_valid_url(url: str) -> bool:
    try:
        parts = urllib.parse.urlsplit(url)
        addressed = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return addressed and re.fullmatch(r"[!-~]+", url) is not None


@dataclass(frozen=True)
class _Failure:
    """Why a try failed, and whether another may succeed."""

    reason: str
    may_pass: bool = True


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow with a GET, and the message would seem delivered."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class Webhook:
    """Messages go out in order. When the queue is full the oldest gives way, as the newest says how things stand."""

    def __init__(self, url: str, warn: Callable[[str], None]) -> None:
        parts = urllib.parse.urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        self._url = parts._replace(netloc=host).geturl()
        self._headers = {"Content-Type": "application/json", "User-Agent": "nccl-supervisor"}
        if login:
            self._headers["Authorization"] = f"Basic {base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()}"
        self._warn = warn
        self._changed = threading.Condition()
        self._queue: deque[Mapping[str, object]] = deque(maxlen=MAX_QUEUED)
        self._posting = self._has_warned = False
        self._exiting = threading.Event()
        self._exit_at = math.inf
        self._quiet_until = -math.inf  # As the receiver has asked. It holds for all messages.
        threading.Thread(target=self._run, name="webhook", daemon=True).start()

    def post(self, message: Mapping[str, object]) -> None:
        with self._changed:
            if len(self._queue) == MAX_QUEUED:
                self._warn_of_loss(f"{MAX_QUEUED} newer ones are waiting")
            self._queue.append(message)
            self._changed.notify_all()

    def flush(self, timeout_s: float) -> None:
        """Before we exit. From now on a retry comes at once, or as soon as the receiver allows."""
        self._exit_at = time.monotonic() + timeout_s
        self._exiting.set()
        with self._changed:
            if not self._changed.wait_for(lambda: not self._queue and not self._posting, timeout_s):
                self._warn_of_loss("the receiver did not answer before we had to exit")

    def _run(self) -> None:
        while True:
            with self._changed:
                self._posting = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._queue)
                message, self._posting = self._queue.popleft(), True
            if failure := self._deliver(message):
                self._warn_of_loss(failure.reason)
            else:
                self._has_warned = False

    def _deliver(self, message: Mapping[str, object]) -> _Failure | None:
        pauses_s = list(PAUSES_S)
        while self._keep_quiet():
            failure = self._try(message)
            if failure is None or not failure.may_pass or not pauses_s:
                return failure
            if self._exiting.wait(pauses_s.pop(0)):
                time.sleep(_PAUSE_AT_EXIT_S)
        return _Failure("the receiver asked for a pause that lasts beyond our exit")

    def _keep_quiet(self) -> bool:
        """Waits until the receiver wants to hear from us. False, at once, if we will have exited by then."""
        if (left_s := self._quiet_until - time.monotonic()) > 0 and self._exiting.wait(left_s):
            if self._quiet_until >= self._exit_at:
                return False
            time.sleep(max(self._quiet_until - time.monotonic(), 0))
        return True

    def _try(self, message: Mapping[str, object]) -> _Failure | None:
        try:
            request = urllib.request.Request(self._url, json.dumps(message).encode(), self._headers)
            urllib.request.build_opener(_NoRedirects).open(request, timeout=TIMEOUT_S).close()
        except urllib.error.HTTPError as answer:
            answer.close()
            if may_pass := answer.code in (408, 429) or answer.code >= 500:
                self._quiet_until = time.monotonic() + min(retry_after_s(answer.headers), MAX_RETRY_AFTER_S)
            return _Failure(f"the receiver answered {answer.code}", may_pass)
        except Exception as error:
            return _Failure(_reason(error.reason if isinstance(error, urllib.error.URLError) else error))
        return None

    def _warn_of_loss(self, reason: str) -> None:
        """Once for each outage."""
        if not self._has_warned:
            self._has_warned = True
            self._warn(f"a message to --webhook is lost: {reason}. Training is not affected.")


def _reason(error: object) -> str:
    if isinstance(error, TimeoutError):
        return f"no answer in {TIMEOUT_S:g} s"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason})"
    return error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
