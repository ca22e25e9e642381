"""The lines that the log and `status` have about --keep-dir."""

from __future__ import annotations

from nccl_supervisor.proto.text import plain, seconds_text, size_text

UNUSED = "--keep-dir is unused: it holds the state that is given to nccl_supervisor.keep(), which no rank has called"
EARLIER_RELEASE = "not writing to --keep-dir, since some worker or agent is of an earlier release"


def writing(step: int, size: int) -> str:
    return f"writing step {step:,} to --keep-dir ({size_text(size)})"


def wrote(step: int, took_s: float) -> str:
    return f"wrote step {step:,} to --keep-dir in {seconds_text(took_s)}"


def not_resuming(why: str) -> str:
    return f"not resuming from --keep-dir: {plain(why)}"


def retired(why: str) -> str:
    return f"no later launch will resume from --keep-dir: {plain(why)}"


def passed_over(why: str) -> str:
    return f"passing over a step in --keep-dir: {why}"


def cannot_use(why: str) -> str:
    return f"cannot use --keep-dir: {why}"


def cannot_write(why: str) -> str:
    return f"cannot write to --keep-dir: {why}"


def on_node(name: str, trouble: str, *, several: bool) -> str:
    return plain(f"on {name}, {trouble}" if several else trouble)


def lost(name: str) -> str:
    return f"{plain(name)} was lost in the middle of it"


def no_answer(limit_s: float) -> str:
    return f"the disk has not answered for {seconds_text(limit_s)}"


def out_of_time(limit_s: float, shutdown_timeout_s: float) -> str:
    limit = seconds_text(limit_s)
    return f"it takes longer than {f'--shutdown-timeout ({limit})' if limit_s == shutdown_timeout_s else limit}"


def while_training(trouble: str) -> str:
    return f"{trouble}. Training goes on."


def at_the_end(trouble: str, step: int | None, last_written: int | None) -> str:
    if step is None:
        return trouble
    stays = "" if last_written is None else f", and step {last_written:,} stays the newest there"
    return f"{trouble}. Step {step:,} is not saved{stays}."


def flag_differs(name: str, *, job_has_it: bool) -> str:
    which = "has no --keep-dir, and the job has one" if job_has_it else "has a --keep-dir, and the job has none"
    return f"{plain(name)} {which}, so nothing can be written there. Give all nodes the same."
