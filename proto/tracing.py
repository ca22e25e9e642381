"""The lines of `--log-level debug`: each event that goes into a core, and each action that comes out."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import Message

from nccl_supervisor.proto.text import plain
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.proto.v1.supervisor_pb2 import AgentMessage, StateCopy, SupervisorMessage

_LOGGER = logging.getLogger(__name__)

_MAX_LINE = 300


def trace(core: str, event: object, actions: Sequence[object]) -> None:
    if _LOGGER.isEnabledFor(logging.DEBUG):
        lines = [f"event {_text(event)}", *(f"  action {_text(action)}" for action in actions)]
        for line in lines:
            _LOGGER.debug("%s: %s", core, plain(line[:_MAX_LINE] + ("..." if len(line) > _MAX_LINE else "")))


def _text(value: Any) -> str:
    if isinstance(value, Report):
        state = Report.State.Name(value.state).lower()
        return f"{{report: {state}, attempt {value.attempt}, incidents: {len(value.incidents)}}}"
    if isinstance(value, StateCopy):
        return f"{{state: term {value.term}, revision {value.revision}}}"
    if isinstance(value, AgentMessage | SupervisorMessage) and (kind := value.WhichOneof("body")) in (
        "report",
        "state",
    ):
        return _text(getattr(value, kind))
    if isinstance(value, Message):
        return f"{{{text_format.MessageToString(value, as_one_line=True, use_short_repeated_primitives=True)}}}"
    if dataclasses.is_dataclass(value):
        parts = (_text(getattr(value, field.name)) for field in dataclasses.fields(value))
        return f"{type(value).__name__}({', '.join(parts)})"
    return f"[{', '.join(map(_text, value))}]" if isinstance(value, list | tuple) else str(value)
