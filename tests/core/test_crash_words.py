"""What is said when several ranks raise at one line."""

from support.cluster import Cluster, named
from support.world import Die


def test_each_rank_is_given_its_own_message():
    programs = {rank: [Die(1, f"no shard {rank // 2}")] for rank in range(12)}
    incident = Cluster(programs, ranks=12).run_to_incident(within_s=3)

    assert named(incident) == ("crash", list(range(12)))
    assert incident.summary == "ranks 0-1 on node-a raised Error: no shard 0"
    assert incident.details == [
        "ranks 0-1 raised it at train.py:7 in step",
        "ranks 2-3 raised Error: no shard 1 (at the same line)",
        "ranks 4-5 raised Error: no shard 2 (at the same line)",
        "ranks 6-7 raised Error: no shard 3 (at the same line)",
        "ranks 8-11 raised the same type there too, with other words",
    ]
