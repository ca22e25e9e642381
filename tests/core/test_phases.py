"""The table of phases, and its picture in the manual."""

import re

import pytest

from nccl_supervisor.proto.v1.job_state_pb2 import JobState
from nccl_supervisor.supervisor.core.job import phases
from support.sandbox import REPOSITORY

NAME = JobState.Phase.Name


def test_the_diagram_shows_the_table():
    text = (REPOSITORY / "docs/architecture.md").read_text()
    drawn = {move for move in re.findall(r"^ *([A-Z]+) --> ([A-Z]+): (.+)$", text, re.M) if "RECOVERING" not in move}

    assert drawn == {(NAME(source), NAME(to), trigger.value) for (source, trigger), to in phases.TRANSITIONS.items()}


def test_workers_that_were_started_are_always_ended_before_the_job_moves_on():
    after_live = {to for (source, _), to in phases.TRANSITIONS.items() if source in phases.LIVE}
    after_fencing = {to for (source, _), to in phases.TRANSITIONS.items() if source == phases.FENCING}

    assert (after_live, after_fencing) == ({phases.RUNNING, *phases.STOPPING}, {phases.KILLING})


def test_a_move_that_is_not_in_the_table_is_a_bug():
    with pytest.raises(AssertionError, match="a job that is ENDED has no move for NODES_READY"):
        phases.after(phases.ENDED, phases.Trigger.NODES_READY)
