"""One rank's part of an incident's evidence, for the page. A whole incident's may be megabytes."""

from __future__ import annotations

from nccl_supervisor.proto.text import collective_text, plain, site_text, tensors_text
from nccl_supervisor.proto.v1.observation_pb2 import Collective, Look, RankObservation
from nccl_supervisor.supervisor.view.web.views import View, ending_text


def evidence(seen: RankObservation) -> View:
    look = seen.look
    error = look.error if look.HasField("error") else look.handling
    # Once the script is over, its stack shows only the interpreter's way out.
    stacks = seen.dumped_stacks or ([] if look.HasField("ending") or look.HasField("error") else look.stacks)
    return {
        "facts": [fact for fact in _facts(seen).items() if fact[1]],
        "traceback": "\n".join(map(plain, error.traceback.splitlines())),
        "stacks": [
            {"thread": plain(stack.thread), "frames": [site_text(frame) for frame in stack.frames]} for stack in stacks
        ],
        "collectives": [_collective(each) for each in look.collectives],
    }


def _facts(seen: RankObservation) -> dict[str, str]:
    signs = {"CPU": seen.activity.cpu, "disk": seen.activity.disk, "network": seen.activity.network}
    alive = not seen.HasField("exit")
    return {
        "pid": str(seen.pid or ""),
        "process": _process(seen),
        "out of memory": plain(seen.exit.out_of_memory),
        "heartbeats": "none" if seen.silent and alive else "",
        "doing": Look.Doing.Name(seen.look.doing).lower().replace("_", " ") if seen.look.doing else "",
        "signs of work": (", ".join(filter(signs.get, signs)) or "none") if alive and seen.HasField("activity") else "",
        "watchdog": plain(seen.heartbeat.watchdog_error),
    }


def _process(seen: RankObservation) -> str:
    if not seen.HasField("exit"):
        return "stopped" if seen.stopped else ""
    return "gone, status unknown" if seen.exit.status_unknown else ending_text(seen.exit.status)


def _collective(collective: Collective) -> list[str]:
    return [
        collective_text(collective),
        plain(f"{collective.backend} {collective.group}"),
        tensors_text(collective),
        Collective.State.Name(collective.state).lower(),
    ]
