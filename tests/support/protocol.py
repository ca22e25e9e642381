"""Lists what one release knows of the worker protocol, as the files in tests/unit/released do."""

import typing

ROOTS = {"hello": "Hello", "worker": "WorkerMessage", "agent": "AgentMessage", "exit_report": "ExitReport"}
OBSERVATIONS = {"heartbeat": "Heartbeat", "look": "Look", "blind_spots": "BlindSpot"}


def keys(kind, path):
    """Such as {"worker.look.groups.name": "str"}."""
    if typing.is_typeddict(kind):
        fields = typing.get_type_hints(kind).items()
        return {key: types for name, field in fields for key, types in keys(field, f"{path}.{name}").items()}
    nested = next(filter(typing.is_typeddict, typing.get_args(kind)), None)
    return keys(nested, path) if nested else {path: kind.__name__ if type(kind) is type else str(kind)}


def enums(descriptor, path):
    """Such as {"worker.look.blocked": ["NO", "MAYBE", "YES"]}."""
    found = {}
    for field in descriptor.fields:
        if field.enum_type:
            found[f"{path}.{field.name}"] = [value.name for value in field.enum_type.values]
        elif field.message_type:
            found |= enums(field.message_type, f"{path}.{field.name}")
    return found


def known(messages, observation_pb2):
    """Takes those two modules of a release."""
    names = [name for name in vars(messages) if name.endswith(("_VARIABLE", "_SIGNAL", "_READY"))]
    found = {"constants": {name: getattr(messages, name) for name in names}, "keys": {}, "enums": {}}
    for path, name in ROOTS.items():
        found["keys"] |= keys(getattr(messages, name), path)
    for key, name in OBSERVATIONS.items():
        if hasattr(observation_pb2, name):
            found["enums"] |= enums(getattr(observation_pb2, name).DESCRIPTOR, f"worker.{key}")
    return found
