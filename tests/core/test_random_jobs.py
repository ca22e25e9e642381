"""Random jobs of up to 64 ranks in nested groups, with messages that come late, twice and out of order."""

import random

import pytest

from support.cluster import Cluster, named, outcome
from support.world import Die, Enter, Stay, work

HANG_S = 12
SEEDS = range(25)


def random_job(rng):
    """A mesh of three dimensions, and for each rank the same sequence of collectives over them."""
    shape = [rng.choice([1, 2, 4]), rng.choice([1, 2, 4]), rng.choice([3, 4])]
    size = shape[0] * shape[1] * shape[2]
    places = [(rank % shape[0], rank // shape[0] % shape[1], rank // (shape[0] * shape[1])) for rank in range(size)]

    def group_of(rank, axis):
        return "0" if axis == 3 else f"{axis}-{places[rank][:axis] + places[rank][axis + 1 :]}"

    groups = {}
    for rank in range(size):
        for axis in range(3):
            groups.setdefault(group_of(rank, axis), []).append(rank)
    axes = [axis for axis in range(4) if axis == 3 or shape[axis] > 1]
    plan = [(rng.choice(["all_reduce", "all_gather", "broadcast"]), rng.choice(axes)) for _ in range(5)]
    plan += [("all_reduce", 2), ("all_reduce", 3)]
    programs = {rank: [Enter(op, group_of(rank, axis)) for op, axis in plan] for rank in range(size)}
    nodes = rng.choice([count for count in (1, 2, 3, 4, 8) if size % count == 0])
    settings = {"ranks": size, "nodes": nodes, "groups": groups, "backend": rng.choice(["gloo", "nccl"])}
    return programs, settings | {"hang_timeout_s": HANG_S, "chaos": rng.random()}


def add_healthy_delays(rng, programs):
    for _ in range(3):
        program = rng.choice(list(programs.values()))
        delay = rng.choice([work(rng.uniform(0, 1.5 * HANG_S)), Stay(rng.uniform(0, HANG_S / 3 - 0.5))])
        program.insert(rng.randrange(len(program)), delay)


def plant(fault, rng, programs, culprit):
    """Returns the kind of verdict that is due. Only the last two collectives surely have three members or more."""
    program = programs[culprit]
    if fault == "wrong_op":
        program[-2] = Enter("barrier", program[-2].group)
    elif fault == "wrong_size":
        program[-1] = Enter(size=9)
    elif fault == "crossed":
        program[-2:] = program[-1], program[-2]
    else:
        steps = {"kill": Die(), "raise": Die(1, "bad"), "leave": Die(0, last_words=True), "idle": Stay()}
        program.insert(rng.randrange(len(program)), steps.get(fault, Stay(flags=("silent",))))
    kinds = {"kill": "crash", "raise": "crash", "leave": "exit", "idle": "hang", "gil": "hang", "crossed": "deadlock"}
    return kinds.get(fault, "mismatch")


@pytest.mark.parametrize("fault", ["kill", "raise", "leave", "idle", "gil", "wrong_op", "wrong_size", "crossed"])
def test_a_planted_fault_is_named(fault):
    for seed in SEEDS:
        rng = random.Random(f"{fault} {seed}")
        programs, settings = random_job(rng)
        culprit = rng.randrange(settings["ranks"])
        kind = plant(fault, rng, programs, culprit)
        add_healthy_delays(rng, programs)
        job = Cluster(programs, **settings)

        assert outcome(job.run_to_end()) == ("succeeded", 1, 0), seed
        assert [named(incident) for incident in job.incidents] == [(kind, [culprit])], seed


def test_without_a_fault_there_is_no_action():
    for seed in range(4 * len(SEEDS)):
        rng = random.Random(seed)
        programs, settings = random_job(rng)
        add_healthy_delays(rng, programs)
        job = Cluster(programs, **settings)

        assert (outcome(job.run_to_end()), job.incidents) == (("succeeded", 0, 0), []), seed
