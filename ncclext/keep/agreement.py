"""This rank's part in deciding what all ranks restore. It runs inside `keep()`, on the script's thread.

A rank that has said that it could restore must wait for the decision, since the others may already be loading.
Until then it is free to give up and go on, which makes the decision "nothing" for everyone.
"""

from __future__ import annotations

import os
from typing import NamedTuple

from nccl_supervisor.ncclext.keep import tree
from nccl_supervisor.ncclext.keep.link import Link
from nccl_supervisor.ncclext.keep.restore import CheckedSnapshot, MismatchError
from nccl_supervisor.ncclext.keep.state import State
from nccl_supervisor.ncclext.shared.keep_messages import Status
from nccl_supervisor.ncclext.shared.messages import clip

_ORDER_S = 30.0


class Outcome(NamedTuple):
    """What the rank has to tell of the agreement, and the snapshot that it has loaded."""

    status: Status
    loaded: CheckedSnapshot | None = None


def agree(link: Link, state: State, live: tree.Parts) -> Outcome:
    checked: CheckedSnapshot | None = None
    while link.holds:
        try:
            order, files = link.receive(None if checked else _ORDER_S)
        except (EOFError, OSError) as error:
            if checked:
                raise RuntimeError("keep() lost its agent while the ranks were agreeing on what to restore") from error
            break
        if not order:
            return Outcome({"refusal": f"no word came from the supervisor within {_ORDER_S:g} s"})
        if "check" in order:
            try:
                checked = CheckedSnapshot(order["check"], files[0], state, live)
            except Exception as error:
                why = str(error) if isinstance(error, MismatchError) else f"the kept state cannot be read: {error!r}"
                return Outcome({"refusal": clip(why, 500)})
            finally:
                os.close(files[0])
            link.send({"status": {"stage": "AGREEING", "checked": checked.sealed["id"]}})
        elif "restore" in order:
            return _load(link, checked) if checked and order["restore"] else Outcome({})
    return Outcome({})


def _load(link: Link, checked: CheckedSnapshot) -> Outcome:
    sealed = checked.sealed
    try:
        checked.load()
    except Exception as error:
        # Some objects have changed and other ranks go on, so this attempt is lost. The next must not try it again.
        link.send({"unloadable": sealed["id"]})
        raise RuntimeError(f"keep() could not load step {sealed['step']:,}, and has dropped it: {error!r}") from error
    return Outcome({"checked": sealed["id"], "restored": True, "first_step": sealed["step"]}, checked)
