"""Protobuf messages as the JSON that users read.

Protobuf's own mapping leaves out zeros, quotes 64-bit numbers and shouts enums. Here every field is present:
an unset one is null, and an enum value is its name in lower case.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any, TextIO

from google.protobuf.message import Message


def as_json(message: Message) -> dict[str, Any]:
    return _fields(message, as_json)


def dumps(document: object) -> str:
    return json.dumps(document, indent=1)


def write(message: Message, file: TextIO) -> None:
    """Piece by piece. A long report as one document takes many times its own size, and Python keeps that memory."""
    json.dump(message, file, indent=1, default=lambda each: _fields(each, lambda inner: inner))


def _fields(message: Message, convert: Callable[[Message], object]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.has_presence and not message.HasField(field.name):
            fields[field.name] = None
        elif isinstance(value, Sequence) and not isinstance(value, str):
            fields[field.name] = [_value(field, item, convert) for item in value]
        else:
            fields[field.name] = _value(field, value, convert)
    return fields


def _value(field: Any, value: Any, convert: Callable[[Message], object]) -> Any:
    if field.enum_type:
        known = field.enum_type.values_by_number.get(value)
        return known.name.lower() if known else "unknown"
    if isinstance(value, float):
        return round(value, 6)
    return convert(value) if isinstance(value, Message) else value
