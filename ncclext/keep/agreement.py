"""This rank's part in deciding what all ranks restore. It runs inside `keep()`, on the script's thread.

A rank that has said that it could restore must wait for the decision, since the others may already be loading.
Until then it is free to give up and go on, which makes the decision "nothing" for everyone.
"""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import NamedTuple

from nccl_supervisor.ncclext.keep import tree
from nccl_supervisor.ncclext.keep.link import Link
from nccl_supervisor.ncclext.keep.resize import ResizedSnapshot
from nccl_supervisor.ncclext.keep.restore import CheckedSnapshot
from nccl_supervisor.ncclext.keep.state import State
from nccl_supervisor.ncclext.keep.stored import MismatchError, StoredRank, StoredStep
from nccl_supervisor.ncclext.shared.keep_dir import DamagedError, StepFolder
from nccl_supervisor.ncclext.shared.keep_messages import Elsewhere, KeepAnswer, Sealed, Status
from nccl_supervisor.ncclext.shared.messages import clip
from nccl_supervisor.ncclext.shared.timeouts import KEEP_ORDER_S


class Outcome(NamedTuple):
    """What the rank has to tell of the agreement, and the snapshot that it has loaded."""

    status: Status
    loaded: object = None


class _Checked(NamedTuple):
    """A snapshot that this rank could restore."""

    id: int
    step: int
    snapshot: CheckedSnapshot | ResizedSnapshot
    from_keep_dir: bool = False


def agree(link: Link, state: State, live: tree.Parts) -> Outcome:
    files: list[int] = []
    try:
        return _agree(link, state, live, files) if link.holds else Outcome({})
    finally:
        for file in files:
            os.close(file)


def _agree(link: Link, state: State, live: tree.Parts, files: list[int]) -> Outcome:
    checked: _Checked | None = None
    parts: dict[str, tuple[int, int]] = {}
    refusal: Status = {}
    while True:
        try:
            order, new_files = link.receive(None if checked else KEEP_ORDER_S)
        except (EOFError, OSError) as error:
            if checked:
                raise RuntimeError("keep() lost its agent while the ranks were agreeing on what to restore") from error
            return Outcome(refusal)
        files += new_files
        if not order:
            return Outcome({"refusal": f"no word came from the supervisor within {KEEP_ORDER_S:g} s"})
        if "part" in order:
            parts[order["part"]["digest"]] = files[-1], order["part"]["offset"]
        elif "restore" in order:
            return _load(link, checked, order["restore"]) if order["restore"] else Outcome(refusal)
        elif named := order.get("check") or order.get("check_elsewhere"):
            try:
                checked = _check(order, files, parts, state, live)
            except Exception as error:
                checked, refusal = None, {"refusal": clip(_described(error), 500), "refused": named["id"]}
                if not order.get("others_follow"):
                    return Outcome(refusal)
            link.send({"status": {**refusal, "stage": "AGREEING", "checked": checked.id if checked else 0}})


def _check(
    order: KeepAnswer, files: list[int], parts: dict[str, tuple[int, int]], state: State, live: tree.Parts
) -> _Checked:
    if "check" in order:
        return _check_own(order["check"], files[-1], state, live)
    elsewhere = order["check_elsewhere"]
    if "folder" in elsewhere:
        return _check_written(elsewhere, state, live)
    step = StoredStep.in_files(elsewhere["ranks"], parts)
    _compare_commands(step.rank(0), state)
    return _Checked(elsewhere["id"], elsewhere["step"], ResizedSnapshot(step, state, live))


def _check_own(sealed: Sealed, file: int, state: State, live: tree.Parts) -> _Checked:
    stored = StoredRank.in_buffer(sealed, file)
    _compare_commands(stored, state)
    return _Checked(sealed["id"], sealed["step"], CheckedSnapshot(stored, state, live))


def _check_written(written: Elsewhere, state: State, live: tree.Parts) -> _Checked:
    """The agent has made sure that the folder is this job's, so the command may differ."""
    step = StoredStep.in_folder(StepFolder.within(Path(written["folder"]), written["id"], written["step"]))
    if len(step.ranks) != state.world_size:
        return _Checked(written["id"], written["step"], ResizedSnapshot(step, state, live), from_keep_dir=True)
    stored = step.rank(state.rank)
    stored.need_all()
    return _Checked(written["id"], written["step"], CheckedSnapshot(stored, state, live), from_keep_dir=True)


def _compare_commands(stored: StoredRank, state: State) -> None:
    if (command := stored.layout.facts["command"]) != state.facts()["command"]:
        raise MismatchError(f"the state was kept by another command: {shlex.join(command)}")


def _described(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename} cannot be read: {error.strerror}"
    is_worded = isinstance(error, MismatchError | DamagedError)
    return str(error) if is_worded else f"the kept state cannot be read: {error!r}"


def _load(link: Link, checked: _Checked | None, wanted: int) -> Outcome:
    if checked is None or checked.id != wanted:
        raise RuntimeError("keep() can no longer restore the step that the ranks have agreed on")
    try:
        checked.snapshot.load()
    except Exception as error:
        # Some objects have changed and other ranks go on, so this attempt is lost. The next must not try it again.
        link.send({"unloadable": checked.id})
        raise RuntimeError(f"keep() could not load step {checked.step:,}, and has dropped it: {error!r}") from error
    status: Status = {"checked": checked.id, "restored": True, "first_step": checked.step}
    status["resized"], status["from_keep_dir"] = isinstance(checked.snapshot, ResizedSnapshot), checked.from_keep_dir
    return Outcome(status, checked)
