"""Rank 0 waits for the file SLOW_FILE, and the others wait for rank 0. No function here is named like a save."""

import mmap
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rig
import torch

FILE = Path(os.environ["SLOW_FILE"])


class Shards(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        with ThreadPoolExecutor() as pool:
            return len(pool.submit(FILE.read_bytes).result())


def reads():
    rig.start()
    if rig.RANK == 0:
        FILE.read_bytes()


def all_read():
    rig.start()
    FILE.read_bytes()


def reads_in_a_loaders_thread():
    rig.start()
    if rig.RANK == 0:
        list(torch.utils.data.DataLoader(Shards(), num_workers=1))


def maps_with_the_gil_held():
    rig.start()
    if rig.RANK == 0:
        with FILE.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
            assert mapped[0] == 0


def reads_and_then_hangs():
    rig.start()
    if rig.RANK == 0:
        with FILE.open("rb") as file:
            file.read()
            threading.Event().wait()


rig.play(globals())
