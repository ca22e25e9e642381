"""Reads HTTP's Retry-After header (RFC 9110, section 10.2.3)."""

from __future__ import annotations

import email.utils
import re
import time
from email.message import Message


def retry_after_s(headers: Message) -> float:
    """How long an answer asks us to wait: 0 if it does not, or if we cannot read it. There is no upper bound."""
    value = str(headers.get("Retry-After", "")).strip()
    if re.fullmatch(r"[0-9]+", value):
        return float(value)
    if (until := _unix_time(value)) is None:
        return 0.0
    # The sender's clock may differ from ours.
    return max(until - (_unix_time(str(headers.get("Date", ""))) or time.time()), 0.0)


def _unix_time(date: str) -> float | None:
    try:
        parts = email.utils.parsedate_tz(date)
        return email.utils.mktime_tz(parts) if parts else None
    except (ValueError, OverflowError, IndexError):
        return None
