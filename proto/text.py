"""How the protocol's values read in a sentence. The agent, the supervisor and the CLI say them alike."""

from __future__ import annotations

import re
import signal
from collections.abc import Collection, Iterable

from nccl_supervisor.proto.v1.keeping_pb2 import Resumption
from nccl_supervisor.proto.v1.observation_pb2 import BlindSpot, Collective, Frame, ScriptLine
from nccl_supervisor.proto.v1.report_pb2 import Incident

HOW_TO_SHARE_TOKEN = (
    "Copy ~/.config/nccl-supervisor/token from the supervisor's machine, or set NCCL_SUPERVISOR_TOKEN alike everywhere."
)

_BLIND_BECAUSE = {
    BlindSpot.UNKNOWN_BACKEND: 'we cannot read the backend "{backend}"',
    BlindSpot.RECORDER_OFF: "{detail}=0 turns the Flight Recorder of {backend} off",
    BlindSpot.RECORDER_EMPTY: "the Flight Recorder of {backend} stays empty while the group is in use",
    BlindSpot.TORCH_HAS_CHANGED: "a private call fails with this version of torch ({detail})",
    BlindSpot.OWN_NUMBERING: "the default group's rank or size differs from RANK and WORLD_SIZE",
}

# Control characters drive a terminal; the others reorder or break a line.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """Text from a worker, made safe to print on one line."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def ranges_text(ranks: Iterable[int], most: int = 8) -> str:
    """Such as "0, 2-3"."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and rank == runs[-1][1] + 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs[:most])
    more = sum(last - first + 1 for first, last in runs[most:])
    return f"{text} and {more} more" if more else text


def ranks_text(ranks: Iterable[int]) -> str:
    """Such as "rank 1" or "ranks 0, 2-3"."""
    distinct = set(ranks)
    return f"{'rank' if len(distinct) == 1 else 'ranks'} {ranges_text(distinct)}"


def count_text(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def seconds_text(seconds: float) -> str:
    return f"{seconds:.1f} s".replace(".0 ", " ") if seconds < 9.95 else f"{seconds:.0f} s"


def duration_text(seconds: float) -> str:
    """Such as "1.8 s", "4 min 10 s" or "2 d 3 h"."""
    whole = round(seconds)
    for size, unit, small_size, small_unit in ((86_400, "d", 3600, "h"), (3600, "h", 60, "min"), (60, "min", 1, "s")):
        if whole >= max(size, 100):
            rest = whole % size // small_size
            return f"{whole // size} {unit}" + (f" {rest} {small_unit}" if rest else "")
    return seconds_text(max(seconds, 0))


def size_text(size: float) -> str:
    """Such as "7.3 GiB"."""
    unit, name = next((pair for pair in ((1 << 30, "GiB"), (1 << 20, "MiB")) if size >= pair[0]), (1 << 10, "KiB"))
    return f"{size / unit:.1f} {name}".replace(".0 ", " ")


def signal_text(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def exit_text(status: int) -> str:
    """Such as "status 1" or "SIGKILL"."""
    return signal_text(-status) if status < 0 else f"status {status}"


def place_text(frame: Frame | ScriptLine) -> str:
    """Such as "train.py:88". A library's file keeps its package."""
    _, in_library, path = frame.file.rpartition("-packages/")
    return plain(f"{path if in_library else path.rpartition('/')[2]}:{frame.line}")


def site_text(frame: Frame) -> str:
    """Such as "train.py:88 in main: loss.backward()". A library's line follows the script's that led to it."""
    if frame.HasField("script"):
        return f"{_line_text(frame.script)}, inside {place_text(frame)} in {plain(frame.function)}"
    return _line_text(frame)


def _line_text(frame: Frame | ScriptLine) -> str:
    return f"{place_text(frame)} in {plain(frame.function)}" + (f": {plain(frame.source)}" if frame.source else "")


def collective_text(collective: Collective) -> str:
    """Such as "all_reduce #93"."""
    return f"{plain(collective.op)} #{collective.seq}"


def tensors_text(collective: Collective, *, outputs: bool = False) -> str:
    """Such as "Float[64, 32]"."""
    tensors = collective.outputs if outputs else collective.inputs
    shown = ", ".join(f"{plain(tensor.dtype)}{list(tensor.sizes)}" for tensor in tensors[:3])
    return f"{shown}, ..." if len(tensors) > 3 else shown


def blind_spot_text(spot: BlindSpot, ranks: Collection[int] = ()) -> str:
    """What is not watched, why, and what still is."""
    names = ["the default group" if name == "0" else f"group {name[:12]}" for name in spot.groups]
    groups = ", ".join(names[:3]) + (" and more" if len(names) > 3 else "") or "any process group"
    why = _BLIND_BECAUSE.get(spot.cause, "{detail}").format(backend=spot.backend, detail=spot.detail)
    left = "Crashes and exits are still named"
    if spot.on_gpu:
        left += ", and so is a late rank, if NCCL's RAS service knows the group"
    elif spot.groups:
        left += ", and so is a late rank, if the others stand in a torch.distributed call that the backend counts"
    where = f" on {ranks_text(ranks)}" if ranks else ""
    return plain(f"not watching {groups}{where}: {why}. Other hangs and mismatches are not seen. {left}.")


def resumption_text(resumption: Resumption) -> str:
    """Such as "resumed at step 4,211 from memory; 1 step lost"."""
    lost = {0: "no step", 1: "1 step"}.get(resumption.lost_steps, f"{resumption.lost_steps:,} steps")
    at = f"resumed at step {resumption.step:,}" + (" on another number of ranks" if resumption.resized else "")
    if resumption.from_memory:
        return f"{at} from memory{f', {plain(resumption.moved)}' if resumption.moved else ''}; {lost} lost"
    if resumption.from_keep_dir and not resumption.reason:  # It is a new launch, which knows of no loss.
        return f"{at} from --keep-dir"
    source = " from --keep-dir" if resumption.from_keep_dir else ", not from memory"
    return f"{at}{source}, since {plain(resumption.reason)}; {lost} lost"


def kind_text(incident: Incident) -> str:
    """A later release may have stored a kind that we lack."""
    return Incident.Kind.Name(incident.kind).lower() if incident.kind in Incident.Kind.values() else "unknown"


def incident_text(incident: Incident) -> str:
    """The block that the log and `supervisor incidents` print."""
    head = f"attempt {incident.attempt}: {kind_text(incident)}: {incident.summary}"
    hint = [f"hint: {incident.hint}"] if incident.hint else []
    # The last of a rank's files is its stderr, if that is kept. The launcher's own needs no mention in itself.
    own = [file for file in incident.logs if file.rank == incident.logs[0].rank and not file.shared]
    log = [f"output of rank {file.rank}: {file.node}:{file.path}" for file in own[-1:]]
    lines = [head, *incident.details, *hint, *log, incident.outcome]
    return "\n  ".join(map(plain, lines))
