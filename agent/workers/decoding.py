"""Turns a worker's JSON into the classes of observation.proto, and reads past whatever a newer worker has added."""

from __future__ import annotations

import functools
from typing import Any, TypeVar

from google.protobuf.message import Message

from nccl_supervisor.ncclext.shared.versions import Shape, only_known

_Message = TypeVar("_Message", bound=Message)


def decode(kind: type[_Message], fields: Any) -> _Message:
    """Raises ValueError or TypeError if a field that we know has a value of the wrong type."""
    try:
        return kind(**fields)
    except ValueError:  # Only a message with something new in it pays for the filter.
        return kind(**only_known(fields, _shape(kind.DESCRIPTOR)))


@functools.cache
def _shape(descriptor: Any) -> Shape:
    shape: Shape = {}
    for field in descriptor.fields:
        names = frozenset(field.enum_type.values_by_name) if field.enum_type else None
        shape[field.name] = _shape(field.message_type) if field.message_type else names
    return shape
