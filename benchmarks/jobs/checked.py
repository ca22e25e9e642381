"""checked.py BACKEND ROUNDS: trains with keep(), in turns with and without the checks. Rank 0 prints each turn's time.

No flag turns the checks off, so this reaches into ncclext.
"""

from stamps import RANK  # noqa: I001

import json
import random
import sys
import time

import torch
import torch.distributed as dist
from small_gpt import device, model, optimizer, train_one_step

import nccl_supervisor
from nccl_supervisor.ncclext.checks import checker
from nccl_supervisor.ncclext.keep import replicas
from nccl_supervisor.ncclext.runtime import current

TURN_S, WARM_UP_S, RECORDER_ENTRIES = 0.5, 6.0, 2000

checker.LEAST_MEMBERS = replicas.LEAST_REPLICAS = 1  # Ranks that share a GPU would hide each other's delays.
own_checker, kind, reads_due = current.monitor._checker, "on", []
poll, in_step = own_checker.poll, replicas.Replicas.in_step


def poll_in_turns() -> object:
    """A read comes once in each turn of the kind `read`, and finds a recorder that is full of new entries."""
    if kind == "off":
        own_checker._torch.arguments.note_frequent(on=False)
        return []
    own_checker._due_at = time.time() + 1
    if reads_due and time.time() >= reads_due[0]:
        reads_due.clear()
        own_checker._due_at = 0.0
        own_checker._covered.clear()
    return poll()


def seconds_a_step(steps: int) -> float:
    began = time.monotonic()
    for _ in range(steps):
        loss = train_one_step()
        kept.commit(loss=None if kind == "off" else loss)
    return (time.monotonic() - began) / steps


def agreed(number: float) -> float:
    dist.broadcast(tensor := torch.tensor(number, device=device, dtype=torch.float64), 0)
    return tensor.item()


own_checker.poll = poll_in_turns
replicas.Replicas.in_step = lambda *arguments: [] if kind == "off" else in_step(*arguments)
kept = nccl_supervisor.keep(model=model, optimizer=optimizer)
for _ in range(RECORDER_ENTRIES):
    agreed(0.0)
seconds_a_step(5)
seconds_a_step(round(WARM_UP_S / agreed(seconds_a_step(5))))
turn_steps, order = max(round(TURN_S / agreed(seconds_a_step(10))), 1), random.Random(0)
for number in range(int(sys.argv[2])):
    times = {}
    for kind in order.sample(kinds := ["off", "on", "read"][: 3 if number % 5 == 0 else 2], len(kinds)):
        read_at = agreed(time.time() + TURN_S / 5)
        reads_due[:] = [read_at] * (kind == "read")
        times[kind] = seconds_a_step(turn_steps) * turn_steps
    if RANK == 0:
        print(json.dumps({**times, "steps": turn_steps}))
dist.destroy_process_group()
