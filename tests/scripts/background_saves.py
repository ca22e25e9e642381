"""Saves in the background, which wait on rank 1 until the file `disk is back` exists."""

import os
import threading
import time
from pathlib import Path

import rig
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import nccl_supervisor
from nccl_supervisor.ncclext.runtime.current import monitor


class SlowDisk(dcp.FileSystemWriter):
    def write_data(self, plan, planner):
        if dist.get_rank() == 1:
            Path("writing").touch()
            rig.wait_for_file("disk is back")
        return super().write_data(plan, planner)


def begin(group, kind=AsyncCheckpointerType.THREAD, folder="checkpoint"):
    state = {f"of rank {rig.RANK}": rig.ones()}
    return dcp.async_save(state, storage_writer=SlowDisk(folder), process_group=group, async_checkpointer_type=kind)


def start():
    rig.start()
    return dist.new_group(backend="gloo")


def train_until_told():
    while not (rig.RANK == 1 and Path("raise").exists()):
        rig.step()
        time.sleep(0.02)
    raise ValueError("bad batch")


def in_a_thread():
    begin(start())
    train_until_told()


def in_a_process():
    begin(start(), AsyncCheckpointerType.PROCESS)
    train_until_told()


def back_to_back():
    group = start()
    for number in range(10**6):
        begin(group, folder=f"checkpoint-{number}").result()


def without_rank_1():
    group = start()
    if rig.RANK == 1:
        threading.Event().wait()
    begin(group)
    rig.step()


def with_a_peer_that_dies():
    group = start()
    if rig.RANK == 0:
        begin(group)
        while not monitor._save_sent:
            time.sleep(0.01)
    rig.step()
    if rig.RANK == 1:
        os._exit(1)
    threading.Event().wait()


def left_to_the_end():
    with nccl_supervisor.process_group(rig.BACKEND):
        begin(dist.new_group(backend="gloo"))
        rig.say("at the end")


if __name__ == "__main__":
    rig.play(globals())
