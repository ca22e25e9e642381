"""A thousand random schedules of crashes, lost nodes, lost and late messages, and supervisors that die.

The cluster checks three invariants at every start: an agent never runs two attempts, no rank is assigned twice,
and the budget is never exceeded. Here we check that every job ends, and that it ends for every node.
"""

import random
from collections import Counter

import pytest

from support.cluster import Cluster
from support.world import Die, Enter, Stay, work

PROGRAM = {"rest": [Enter(), work(0.5)] * 6 + [Enter()]}


def strike_worker(job, rng, step):
    if running := [agent for agent in job.agents.values() if agent.running]:
        agent = rng.choice(running)
        worker = job.worlds[agent.start.id].workers[rng.choice(agent.ranks)]
        if not worker.death:
            worker.program[:], worker.entered, worker.since = [step, Enter()], False, job.now


def play(seed):
    rng = random.Random(seed)
    nodes = rng.randint(1, 3)
    job = Cluster(
        *[PROGRAM] * 50,
        ranks=nodes * rng.randint(1, 2),
        nodes=nodes,
        spares=rng.randint(0, 1),
        min_nodes=rng.randint(1, nodes),
        backend=rng.choice(["gloo", "nccl"]),
        max_restarts=rng.randint(0, 4),
        lag=lambda: rng.choice([0, 0, 0, 0.1, rng.uniform(0, 1.5)]),
        hang_timeout_s=2,
        stall_timeout_s=4,
        node_timeout_s=2,
        join_timeout_s=6,
        last_call_s=1,
    )

    def any_agent():
        return rng.choice(list(job.agents.values()))

    events = [
        lambda: strike_worker(job, rng, Die()),
        lambda: strike_worker(job, rng, Stay(30)),
        lambda: any_agent().disconnect(),
        lambda: any_agent().lose_power(),
        lambda: job.kill_supervisor(keep_state=rng.random() < 0.5),
        lambda: (agent := any_agent()).alive and not agent.stream and agent.connect(),
        job.reconnect,
        job.reconnect,
        job.add_node,
    ]
    for _ in range(rng.randint(1, 8)):
        job.run(rng.choice([0, 0.1, 0.2, rng.uniform(0, 3)]))
        rng.choice(events)()
    job.reconnect().run(200, until=lambda: not any(agent.alive for agent in job.agents.values()))
    return job


@pytest.mark.parametrize("first_seed", range(0, 1000, 250))
def test_every_job_ends(first_seed):
    endings = Counter()
    for seed in range(first_seed, first_seed + 250):
        job = play(seed)

        assert not any(agent.alive for agent in job.agents.values()), f"seed {seed}"
        for agent in job.agents.values():
            assert [start.restarts for start in agent.starts] == sorted(start.restarts for start in agent.starts), seed
            if agent.exit_status == 0:
                finished = (
                    all(w.death and not w.death.status for w in each.workers.values()) for each in job.worlds.values()
                )
                assert any(finished), f"seed {seed}: success, but no attempt finished"
        endings.update({(agent.exit_status, min(len(agent.starts), 2)) for agent in job.agents.values()})
    assert min(endings[0, 1], endings[0, 2], endings[1, 1]) > 10, endings  # The schedules reach all three outcomes.
