"""Which job a typed name means."""

import click
import pytest

from nccl_supervisor.proto.v1.supervisor_pb2 import JobEntry
from nccl_supervisor.supervisor.cli.client.names import meant

JOBS = [
    JobEntry(id="eacb00000001", job="night-eacb", started_at=1, running=True),
    JobEntry(id="77aa00000002", job="night-77aa", started_at=2, running=True),
    JobEntry(id="900d00000003", job="night-900d", started_at=3, running=True, deserted=True),
    JobEntry(id="dead00000004", job="night-dead", started_at=4),
    JobEntry(id="000000000005", job="job-29400", script="pretrain", started_at=5),
    JobEntry(id="000000000006", job="train", started_at=6),
    JobEntry(id="000000000007", job="train2", started_at=7, running=True),
    JobEntry(id="000000000008", job="llama", script="llama_ft", started_at=8),
]


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("night", "night-77aa"),
        ("night.py", "night-77aa"),
        ("./jobs/night.py", "night-77aa"),
        ("ni", "night-77aa"),
        ("night-e", "night-eacb"),
        ("night-dead", "night-dead"),
        ("dead00000004", "night-dead"),
        ("eacb", "night-eacb"),
        ("pretrain", "job-29400"),
        ("pre", "job-29400"),
        ("train", "train"),
        ("lla", "llama"),
        ("e", None),
        ("ight", None),
        (".py", None),
    ],
)
def test_a_name_means_the_newest_live_job_that_it_fits(typed, name):
    found = meant(typed, JOBS)
    assert (found and found.job) == name


def test_a_prefix_of_two_names_is_refused_with_both():
    with pytest.raises(click.UsageError, match=r"tra fits several jobs.*train2, train"):
        meant("tra", JOBS)
