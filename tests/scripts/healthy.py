"""Jobs that look stuck for longer than --hang-timeout=2, and are not."""

import asyncio
import contextlib
import ctypes
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from rig import BACKEND, DEVICE, RANK, WORLD, burn, dist, ones, play, say, start, step, torch, wait_for_file

import nccl_supervisor

PAUSE_S = 4.5


def on_rank_0(work):
    def story():
        start()
        if RANK == 0:
            work()

    return story


@on_rank_0
def tokenises_in_a_pool():
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        pool.submit(burn, PAUSE_S).result()


@on_rank_0
def compiles_in_short_lived_children():
    end = time.monotonic() + PAUSE_S
    while time.monotonic() < end:
        subprocess.run([sys.executable, "-S", "-c", "sum(range(3_000_000))"], check=True)


@on_rank_0
def evaluates():
    end, weights = time.monotonic() + PAUSE_S, ones((512, 512))
    while time.monotonic() < end:
        (weights @ weights).sum().item()


@on_rank_0
def saves_to_a_slow_disk():
    class SlowFile:
        slowness = iter([PAUSE_S])

        def write(self, data):
            time.sleep(next(self.slowness, 0))
            return len(data)

        def flush(self):
            pass

    torch.save(ones(), SlowFile())


@on_rank_0
def writes_slowly():
    with open("rows.bin", "wb", buffering=0) as rows:
        for _ in range(int(PAUSE_S * 10)):
            rows.write(bytes(16_384))
            time.sleep(0.1)


@on_rank_0
def awaits_a_reply():
    async def ask():
        reader, writer = await asyncio.open_connection(sock=ours)
        await reader.read()
        writer.close()

    ours, servers = socket.socketpair()
    threading.Timer(PAUSE_S, servers.close).start()
    asyncio.run(ask())


def polls_for_what_a_peer_makes():
    start()
    if RANK == 0:
        burn(PAUSE_S)
        open("ready", "w").close()
    elif RANK == 1:
        wait_for_file("ready")


@on_rank_0
def awaits_a_future_with_a_long_limit():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(wait_for_file, "ready").result(timeout=3600)


@on_rank_0
def prints_much():
    for _ in range(1000):
        print("." * 1000, flush=True)


@on_rank_0
def sends_to_a_slow_server():
    """No frame and no I/O counter shows this. Only the socket's own count of bytes does."""
    with socket.create_connection(("127.0.0.1", int(os.environ["SERVER_PORT"]))) as server:
        for _ in range(int(PAUSE_S * 10)):
            server.send(bytes(600))
            time.sleep(0.1)


@on_rank_0
def holds_the_gil():
    ctypes.PyDLL(None).system(f"timeout {PAUSE_S} sh -c 'while :; do :; done'".encode())


@on_rank_0
def expects_a_pause():
    with nccl_supervisor.expect_pause(60):
        time.sleep(PAUSE_S)


@on_rank_0
def in_a_debugger():
    breakpoint()
    say("out of the debugger")


@on_rank_0
def works_until_told():
    say("working")
    while not os.path.exists("finish"):
        burn(0.1)


def all_sleep():
    start()
    time.sleep(PAUSE_S)


def finish_apart():
    start()
    dist.destroy_process_group()
    if RANK == 1:
        time.sleep(PAUSE_S)


def finish_apart_before_destroy():
    start()
    if RANK == 1:
        burn(PAUSE_S)
    dist.destroy_process_group()


def collectives_that_differ_by_right():
    """A late rank keeps the others in each of them for long enough to be looked at."""

    def late():
        if RANK == WORLD - 1:
            burn(1.5)

    start()
    late()
    dist.gather(ones(), [ones() for _ in range(WORLD)] if RANK == 0 else None, 0)
    step()
    late()
    received = ones(sum(range(1, WORLD + 1)))
    dist.all_to_all_single(received, ones((RANK + 1) * WORLD), list(range(1, WORLD + 1)), [RANK + 1] * WORLD)
    received[0].item()
    late()
    dist.all_gather_object([None] * WORLD, "x" * 1000**RANK)
    late()
    dist.scatter(received, [received.clone() for _ in range(WORLD)] if RANK == 1 else None, 1)


def gathers_uneven_tensors():
    start()
    if RANK == WORLD - 1:
        burn(PAUSE_S)
    parts = [ones(rank + 1) for rank in range(WORLD)]
    dist.all_gather(parts, ones(RANK + 1))
    parts[0].sum().item()


def exchanges_beside_a_late_rank():
    """Ranks 0 and 1 each have a send to the other and a receive from it in one batch, which rank 2 holds up."""

    def exchange():
        peers = [rank for rank in range(WORLD) if rank != RANK]
        ops = [dist.P2POp(op, ones(), peer) for peer in peers for op in (dist.isend, dist.irecv)]
        for handle in dist.batch_isend_irecv(ops):
            handle.wait()
        ones().sum().item()

    start()
    exchange()
    if RANK == 2:
        burn(PAUSE_S)
    exchange()


def leaves_a_send_unattended():
    """Rank 1's first send is long done, though it has not waited for it, when rank 0 waits for the second."""
    start()
    if RANK == 0:
        for _ in range(2):
            dist.irecv(message := ones(), 1).wait()
            message[0].item()
    else:
        first = dist.isend(ones(), 0)
        burn(PAUSE_S)
        dist.send(ones(), 0)
        first.wait()


def fills_the_recorder_from_a_subgroup():
    """The default group's entries are pushed out of rank 0's recorder, and its sends make its count too high."""
    start()
    alone = dist.new_group([0])
    dist.send(ones(), 1) if RANK == 0 else dist.recv(ones(), 0)
    if RANK == 0:
        for _ in range(2100):
            dist.all_reduce(ones(1), group=alone)
        burn(PAUSE_S)


def waits_for_a_future_beside_a_receive():
    start()
    if RANK == 0:
        receiving, future = dist.irecv(ones(), 1), torch.futures.Future()
        threading.Thread(target=lambda: (burn(0.1), time.sleep(PAUSE_S), future.set_result(0))).start()
        with nccl_supervisor.expect_pause(60):  # Excuses the timeout, but would not excuse a proved deadlock.
            future.wait()
    step()
    receiving.wait() if RANK == 0 else dist.send(ones(), 0)


def splits_after_a_late_rank():
    """Each rank is in a part of its own, and NCCL holds them all until rank 0 has come."""
    start(device_id=DEVICE)
    if RANK == 0:
        burn(PAUSE_S)
    step(dist.split_group(split_ranks=[[rank] for rank in range(WORLD)]))


def make_a_bad_call():
    with contextlib.suppress(RuntimeError, ValueError):
        dist.all_gather_into_tensor(ones(3), ones())


def works_after_a_refused_call():
    start()
    make_a_bad_call()
    if RANK == 0:
        burn(PAUSE_S)


def alone_makes_a_refused_call():
    start()
    if RANK == 0:
        with contextlib.suppress(RuntimeError):
            dist.all_gather([ones(1), ones(2)], ones())
    for late in range(WORLD):
        dist.broadcast(ones(), 0)
        if late == RANK:
            burn(3)
        step()


def uses_a_group_for_monitored_barriers_alone():
    start()
    side = dist.new_group(backend="gloo")
    for number in range(5):
        dist.monitored_barrier(side)
        time.sleep(0.6 if number % 2 == RANK else 0.2)  # So the other is seen halfway through the next one.


def calls_collectives_from_compiled_code():
    @torch.compile(backend="eager")
    def train(weights):
        weights = weights * 2
        torch._dynamo.graph_break()
        dist.all_reduce(weights, async_op=True).wait()
        dist.all_reduce(weights)
        return weights + 1

    start()
    time.sleep(0.5)
    for _ in range(20):
        assert train(ones())[0].item() == 2 * WORLD * WORLD + 1


def subgroup_works_on():
    start()
    pair = dist.new_group([0, 1])
    for _ in range(int(PAUSE_S * 2) if RANK < 2 else 0):
        step(pair)
        time.sleep(0.5)


def pipeline():
    """The last stage waits for longer than the timeout, and the middle one is idle all that time."""
    start()
    activations = ones()
    if RANK > 0:
        dist.recv(activations, RANK - 1)
        activations[0].item()
    burn(PAUSE_S) if RANK == 0 else time.sleep(1)
    if RANK < WORLD - 1:
        dist.send(activations, RANK + 1)
    step()
    ring = [dist.P2POp(dist.isend, ones(), (RANK + 1) % WORLD), dist.P2POp(dist.irecv, ones(), (RANK - 1) % WORLD)]
    if RANK == 0:
        burn(2.5)
    for handle in dist.batch_isend_irecv(ring):
        handle.wait()
    step()
    time.sleep(PAUSE_S)  # NCCL never retires the parts of that batch.


def async_in_crossed_order():
    start()
    groups = [None, dist.new_group()]
    step(groups[1])
    tensors = [ones(), ones()]
    for between in (time.sleep, burn):
        first = dist.all_reduce(tensors[0], group=groups[RANK % 2], async_op=True)
        between(3)
        second = dist.all_reduce(tensors[1], group=groups[1 - RANK % 2], async_op=True)
        first.wait()
        second.wait()
        step()


def async_checkpoint():
    import torch.distributed.checkpoint as checkpoint

    class SlowWriter(checkpoint.FileSystemWriter):
        def write_data(self, plan, planner):
            time.sleep(PAUSE_S if RANK == 0 else 0)
            return super().write_data(plan, planner)

    start()
    side = dist.new_group(backend="gloo")
    saving = checkpoint.async_save({"weights": ones()}, storage_writer=SlowWriter("saved"), process_group=side)
    step()
    saving.result()


def second_init():
    start()
    dist.destroy_process_group()
    if RANK == 0:
        burn(PAUSE_S)
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    start(store=dist.PrefixStore("second", store), rank=RANK, world_size=WORLD)
    if RANK == 1:
        burn(2.5)


def own_numbering():
    """Each rank has a world of its own, in which it is rank 0."""
    start(store=dist.HashStore(), rank=0, world_size=1)
    time.sleep(PAUSE_S * RANK)


def cuda_graph():
    """The test asks for looks all through the capture. Replays then move no counter."""
    start()
    gradient, graph = ones(), torch.cuda.CUDAGraph()
    dist.all_reduce(gradient)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        gradient.fill_(1)
        dist.all_reduce(gradient)
        say("capturing")
        wait_for_file("captured")
    for _ in range(int(PAUSE_S * 10)):
        graph.replay()
        assert gradient[0].item() == WORLD
        time.sleep(0.1)
    del graph


@on_rank_0
def uploads_in_a_thread_pool():
    ours, server = socket.socketpair()
    threading.Timer(PAUSE_S, server.sendall, [b"200 OK\n"]).start()
    with ThreadPoolExecutor() as pool:
        pool.submit(ours.makefile().readline).result()


def trains_in_a_thread():
    def train():
        start()
        time.sleep(PAUSE_S)
        step()
        dist.destroy_process_group()
        say(f"rank {RANK} is done")

    threading.Thread(target=train).start()
    sys.exit()


def joins_every_thread():
    start()
    for thread in set(threading.enumerate()) - {threading.main_thread()}:
        thread.join()


def sends_from_a_thread():
    def send_later():
        time.sleep(3)
        dist.send(ones(), 1)

    start()
    if RANK == 0:
        threading.Thread(target=send_later).start()
    else:
        with nccl_supervisor.expect_pause(60):  # Excuses the timeout, but would not excuse a proved deadlock.
            dist.recv(ones(), 0)


def receives_beside_an_async_collective():
    start()
    pair = dist.new_group([0, 1])
    if RANK == 0:
        pending = dist.all_reduce(ones(), group=pair, async_op=True)
        dist.irecv(ones(), 2).wait()
        dist.send(ones(), 1)
        pending.wait()
    elif RANK == 1:
        dist.recv(ones(), 0)
        step(pair)
    else:
        burn(PAUSE_S)
        dist.send(ones(), 0)


def catches_what_left_its_group():
    with contextlib.suppress(ValueError), nccl_supervisor.process_group(BACKEND):
        step()
        raise ValueError("handled")
    with contextlib.suppress(SystemExit):
        sys.exit(2)
    time.sleep(1)


def uploads_at_exit():
    start()
    if RANK == 0:
        threading.Thread(target=burn, args=[PAUSE_S + 1]).start()


if __name__ == "__main__":
    play(globals())
