"""Stories for the promises to PyTorch users."""

import atexit
import contextlib
import ctypes
import gc
import json
import sys
import threading
import time
import weakref
from collections import Counter

from rig import BACKEND, DEVICE, RANK, burn, dist, ones, play, say, start, step, torch, wait_for_file

import nccl_supervisor
from nccl_supervisor.ncclext.runtime import poll_schedule


def many_groups():
    start()
    groups = [dist.new_group() for _ in range(3)]
    for group in groups:
        step(group)
    say("ready")
    wait_for_file("finish")
    say(
        json.dumps(
            {
                "threads": len(sys._current_frames()),
                "hooks": any(group._has_hooks() for group in [*groups, dist.group.WORLD]),
            }
        )
    )


def identifiable():
    start()
    dist.destroy_process_group()
    store = dist.FileStore("store", 2)
    start(store=store, rank=RANK, world_size=2)
    pair = dist.new_group([0, 1], group_desc="tensor_parallel")
    dist.all_gather([ones((2, 3), dtype=torch.int64) for _ in range(2)], ones((2, 3), dtype=torch.int64), group=pair)
    step()
    say("ready")
    wait_for_file("finish")


def holds_nothing():
    """Rank 0 is looked at while it waits in the collective."""
    gc.disable()
    start()
    group, tensor = dist.new_group(), ones()
    alive = [weakref.ref(group), weakref.ref(tensor)]
    if RANK == 1:
        burn(2.5)
    dist.all_reduce(tensor, group=group)
    dist.destroy_process_group(group)
    del group, tensor
    step()
    say(f"alive: {[reference() is not None for reference in alive]}")


def frees_locals_in_time():
    class Activation:
        def __del__(self):
            freed_by[threading.get_ident() == threading.main_thread().ident] += 1

    def forward():
        activation = Activation()
        time.sleep(0)
        return activation is None

    start()
    freed_by, end = Counter(), time.monotonic() + 3
    while time.monotonic() < end:
        forward()
    say(json.dumps({"by_main": freed_by[True], "by_others": freed_by[False]}))


def fsdp_memory():
    from torch.distributed.fsdp import fully_shard

    start()
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4))).to(DEVICE)
    for module in (*model, model):
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters())

    def peak_of_three_steps():
        torch.cuda.reset_peak_memory_stats()
        for number in range(3):
            if RANK == 1 and number == 1:
                burn(2.5)
            model(ones((64, 1024))).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.cuda.synchronize()
        return torch.cuda.max_memory_allocated()

    plain = peak_of_three_steps()
    with torch.profiler.profile() as profile:
        profiled = peak_of_three_steps()
    collectives = sum(event.name.startswith("nccl:") for event in profile.events())
    say(json.dumps({"rank": RANK, "plain": plain, "profiled": profiled, "collectives": collectives}))


def contexts():
    """Our thread reads every recorder before the script has a context, and again while a collective is in flight."""
    import torch._inductor  # noqa: F401

    from nccl_supervisor.ncclext.backends import cuda
    from nccl_supervisor.ncclext.observe import observer

    driver, poll, prepare = ctypes.CDLL("libcuda.so.1"), observer.Observer.poll, cuda.prepare_to_query_events
    lent, looks, made = [None], [], []

    def current_context():
        driver.cuCtxGetCurrent(ctypes.byref(current := ctypes.c_void_p()))
        return current.value

    def poll_and_look(self):
        poll(self)
        look = self.look({"id": 0, "deep": True, "evidence": True, "locate": True})
        made.append(current_context() != lent[-1])
        looks.append(any(each["state"] == "RUNNING" for each in look["collectives"]))

    cuda.prepare_to_query_events = lambda: (prepare(), lent.append(current_context()))
    driver.cuInit(0)
    observer.Observer.poll = poll_and_look
    while len(looks) < 3:
        burn(0.1)
    early = any(cuda.primary_contexts())
    start()
    while not dist.all_reduce(seen := ones(1) * (RANK == 0 and any(looks))) and not seen.item():
        burn(1.5 * RANK)
    if RANK == 0:
        say(json.dumps({"made_before_the_script_has_one": early, "made_by_a_read": any(made)}))


def fails_after_the_destroy():
    start()
    time.sleep(0.3)  # Long enough for a poll to see the group.
    dist.destroy_process_group()
    raise ValueError("cannot upload")


def ends_between_two_polls():
    held = threading.Event()

    def hold_back_the_next_poll(_now):
        held.set()
        return 3600

    poll_schedule.until_next_poll_s = hold_back_the_next_poll
    held.wait()
    start()


def never_destroys():
    start()
    burn(0.5)  # Long enough for a poll to see the group.
    step()
    sys.exit(0)


def hosted():
    with nccl_supervisor.process_group(BACKEND) as group:
        total = ones()
        dist.all_reduce(total, group=group, async_op=True)
    say(f"initialised: {dist.is_initialized()}, total: {total[0].item()}")


def hosted_with_calls_that_never_retire():
    with nccl_supervisor.process_group(BACKEND):
        unattended = dist.isend(ones(), 1) if RANK == 0 else dist.recv(ones(), 0)
        step()
        with contextlib.suppress(RuntimeError):
            dist.all_gather([ones(1), ones(2)], ones())
    del unattended


def hosted_and_raises():
    atexit.register(threading.Event().wait)
    with nccl_supervisor.process_group(BACKEND):
        step()
        if RANK == 1:
            raise ValueError("bad batch")
        step()


def torch_lacks_a_function():
    delattr(torch._C._distributed_c10d, "_dump_fr_trace_json")
    start()
    if RANK == 1:
        burn(2.5)


def our_thread_fails():
    start()
    from nccl_supervisor.ncclext.observe import observer

    observer.Observer.poll = None
    while len(sys._current_frames()) > 1:
        burn(0.05)


play(globals())
