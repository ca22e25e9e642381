"""The figures of kept state, worded once for the terminal and the page."""

from __future__ import annotations

from nccl_supervisor.proto.text import plain, size_text
from nccl_supervisor.proto.v1.keeping_pb2 import Keeping


def figures(keeping: Keeping, *, live: bool) -> list[tuple[str, str]]:
    """Each with its label. Of a past job only the steps still hold, since its memory has gone."""
    found = [("Step", f"{keeping.step:,}")]
    if live:
        found.append(("Steps a second", _rate_text(keeping)))
        found.append(("Kept step", f"{keeping.kept_step:,}" if keeping.HasField("kept_step") else "none"))
        found += [("Keeping costs", cost)] if (cost := _cost_text(keeping)) else []
    return found + ([("In --keep-dir", f"{keeping.written_step:,}")] if keeping.HasField("written_step") else [])


def line(keeping: Keeping, *, live: bool) -> str:
    """Such as "step 4,212, 3.9 a second; step 4,210 is kept, at a cost of 0.7% of the time and 7.3 GiB"."""
    written = f"; step {keeping.written_step:,} is in --keep-dir" if keeping.HasField("written_step") else ""
    if not live:
        return f"reached step {keeping.step:,}{written}"
    rate = f", {_rate_text(keeping)} a second" if keeping.steps_per_s else ""
    kept = f"step {keeping.kept_step:,} is kept" if keeping.HasField("kept_step") else "no step is kept"
    cost = f", at a cost of {text}" if (text := _cost_text(keeping)) else ""
    return f"step {keeping.step:,}{rate}; {kept}{cost}{written}"


def trouble_text(keeping: Keeping) -> str:
    troubles = keeping.trouble and f"not keeping new steps: {keeping.trouble}", keeping.keep_dir_trouble
    return plain("; ".join(filter(None, troubles)))


def _rate_text(keeping: Keeping) -> str:
    return f"{keeping.steps_per_s:.3g}" if keeping.steps_per_s < 100 else f"{keeping.steps_per_s:,.0f}"


def _cost_text(keeping: Keeping) -> str:
    time = f"{keeping.cost_share:.1%} of the time and " if keeping.cost_share and not keeping.trouble else ""
    return time + size_text(keeping.bytes) if keeping.bytes else ""
