"""Jobs that go wrong. Rank 1 is the guilty one unless a story says otherwise."""

import atexit
import contextlib
import ctypes
import os
import signal
import socket
import sys
import threading
import time
from datetime import timedelta

import psutil
from rig import BACKEND, DEVICE, RANK, burn, dist, ones, play, start, start_and_be_seen, step, torch, wait_for_file

import nccl_supervisor

GUILTY = RANK == 1


def stuck():
    threading.Event().wait()


def when_guilty(fault):
    def story():
        start()
        if GUILTY:
            fault()

    return story


# crash


@when_guilty
def killed():
    os.kill(os.getpid(), signal.SIGKILL)


@when_guilty
def segfault():
    ctypes.string_at(0)


@when_guilty
def aborts():
    os.abort()


@when_guilty
def raises():
    raise ValueError("bad batch")


@when_guilty
def raises_and_lives_on():
    atexit.register(stuck)
    sys.excepthook = lambda *_: None
    raise ValueError("bad batch")


def raises_and_destroys():
    start()
    try:
        if GUILTY:
            raise ValueError("bad batch")
        step()
    finally:
        dist.destroy_process_group()


def exits_and_so_do_its_victims():
    start()
    if GUILTY:
        sys.exit(3)
    try:
        step()
    except RuntimeError:
        sys.exit(1)


@when_guilty
def exits_and_lingers():
    atexit.register(stuck)
    sys.exit(3)


@when_guilty
def bad_argument():
    dist.all_gather([ones(1), ones(2)], ones(), group=dist.group.WORLD)


def leaves_while_its_peer_handles_something_else():
    try:
        raise FileNotFoundError("no checkpoint yet")
    except FileNotFoundError:
        vanishes()
        step()


def catches_what_left_its_group():
    with contextlib.suppress(ValueError), nccl_supervisor.process_group(BACKEND):
        step()
        if GUILTY:
            raise ValueError("bad batch")
        step()
    stuck()


@when_guilty
def cuda_out_of_memory():
    torch.empty(1 << 42, device=DEVICE)


# exit


@when_guilty
def vanishes():
    os._exit(0)


@when_guilty
def returns_early():
    sys.exit()


@when_guilty
def destroys_early():
    dist.destroy_process_group()
    stuck()


def leaves_before_init():
    if GUILTY:
        sys.exit(0)
    start()


# mismatch


def runs_out_of_batches():
    start()
    for _ in range(4 if GUILTY else 5):
        step()
    dist.barrier()


def skips_a_batch():
    start()
    for batch in range(5):
        with contextlib.suppress(torch.OutOfMemoryError):
            if GUILTY and batch == 2:
                raise torch.OutOfMemoryError("CUDA out of memory")
            step()
    dist.all_gather_object([None] * dist.get_world_size(), {"loss": 1.0})


def lone_barrier():
    start()
    if RANK == 0:
        dist.barrier()


def train_and_evaluate_on_rank_0(then):
    start()
    layers = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.BatchNorm1d(1024))
    model, batch = torch.nn.parallel.DistributedDataParallel(layers.to(DEVICE)), ones((4, 1024))
    for _ in range(3):
        for _ in range(2):
            model(batch).sum().backward()
        if RANK == 0:
            with torch.no_grad():
                model(batch).sum().item()
        then()


def evaluates_through_ddp():
    """On NCCL the bad collectives return with garbage, and it is the innocent ranks that raise."""
    train_and_evaluate_on_rank_0(then=lambda: dist.all_gather_object([None] * dist.get_world_size(), 1))


def evaluates_through_ddp_unnoticed():
    train_and_evaluate_on_rank_0(then=dist.barrier)


def fsdp_skips_a_module():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.optional, self.head = torch.nn.Linear(96, 96), torch.nn.Linear(96, 6)

        def forward(self, batch):
            return self.head(batch if GUILTY else self.optional(batch))

    start()
    model, mesh = Model().to(DEVICE), init_device_mesh(DEVICE.type, (dist.get_world_size(),))
    for module in (model.optional, model.head, model):
        fully_shard(module, mesh=mesh)
    model(ones((2, 96))).sum().item()


def wrong_size():
    start()
    dist.all_reduce(ones(512 if GUILTY else 256))


def too_small():
    start()
    dist.all_reduce(ones(128 if GUILTY else 256))


def wrong_dtype():
    start()
    dist.all_reduce(ones(dtype=torch.float64 if GUILTY else torch.float32))


def barrier_in_finally():
    start()
    try:
        if GUILTY:
            raise ValueError("bad batch")
        step()
    finally:
        dist.barrier()


def wrong_root():
    start()
    dist.broadcast(ones(), src=0 if RANK != 2 else 1)


def wrong_members():
    start()
    step(dist.new_group([1, 2] if RANK == 2 else [0, 1, 2]))


def wrong_splits():
    """Gloo aborts rank 0, and the others are in their next call by then."""
    start()
    for number in range(5):
        sends = [3, 1, 2] if (RANK, number) == (2, 3) else [2, 2, 2]
        dist.all_to_all_single(ones((6, 4)), ones((6, 4)), [2, 2, 2], sends)


def sends_too_little():
    start_and_be_seen()
    for number in range(60):
        sends = [2, 1, 2] if (RANK, number) == (2, 5) else [2, 2, 2]
        dist.all_to_all_single(ones(6), ones(sum(sends)), [2, 2, 2], sends)


def gathers_a_sharded_state_alone():
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
    from torch.distributed.fsdp import fully_shard

    start()
    model = fully_shard(torch.nn.Linear(30, 30), mesh=dist.init_device_mesh("cpu", (3,)))
    for _ in range(3):
        model(ones((2, 30))).sum().backward()
        if RANK == 0:
            get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


def calls_a_library_from_a_thread():
    """The main thread is elsewhere, and does not wait for that one."""
    library = {"dist": dist}
    exec(compile("def compute(): dist.barrier()", "/env/site-packages/metrics/sync.py", "exec"), library)

    def log_metrics():
        library["compute"]()

    start()
    if GUILTY:
        threading.Thread(target=log_metrics).start()
        stuck()


def inits_again():
    """Rank 0 is late, so the others find its old address in the store. They dial it, or wait to be dialled."""
    while True:
        start()
        dist.destroy_process_group()
        if RANK == 0:
            burn(1)


# deadlock


def crossed_groups():
    start()
    other = dist.new_group()
    step(other)
    for group in (other, None) if GUILTY else (None, other):
        step(group)


def both_receive():
    start()
    if RANK in (1, 2):
        message = ones()
        dist.recv(message, 3 - RANK)
        message[0].item()


def both_receive_by_handle():
    start()
    message = ones()
    dist.irecv(message, 1 - RANK).wait()
    message[0].item()


# hang


@when_guilty
def idle():
    stuck()


@when_guilty
def stuck_loader():
    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            stuck()

    next(iter(torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork")))


@when_guilty
def stale_lock():
    wait_for_file("never")


@when_guilty
def holds_the_gil():
    ctypes.PyDLL(None).sleep(3600)


@when_guilty
def stopped():
    os.kill(os.getpid(), signal.SIGSTOP)


@when_guilty
def spins():
    burn(3600)


@when_guilty
def stuck_in_the_store():
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store.get("never set")


@when_guilty
def gpu_never_starts():
    torch.cuda._sleep(int(200e9))


def waiters_free_memory():
    """cudaFree waits for the whole device, and holds the driver's locks meanwhile."""
    start()
    if GUILTY:
        stuck()
    scratch = ones(1 << 26)
    dist.all_reduce(ones())
    del scratch
    torch.cuda.empty_cache()


def idle_beside_its_own_collective():
    """NCCL's threads spin for the collective that rank 0 never joins."""
    start()
    other = dist.new_group()
    step(other)
    if GUILTY:
        pending = dist.all_reduce(ones(), group=other, async_op=True)
        stuck()
        pending.wait()


def idle_after_a_refused_call():
    start()
    with contextlib.suppress(RuntimeError, ValueError, TypeError):
        dist.all_gather_into_tensor(ones(3), ones())
    step()
    if GUILTY:
        stuck()


def idle_after_calls_with_arguments():
    start()
    dist.broadcast(ones(), src=1)
    torch.compile(lambda tensor: dist.reduce(tensor + 1, dst=0), backend="eager")(ones())
    dist.all_to_all_single(ones((3, 2)), ones((2 + 2 * RANK, 2)), [1, 2], [1 + RANK] * 2)
    if GUILTY:
        stuck()


def idle_in_a_training_thread():
    def train():
        if GUILTY:
            stuck()
        step()

    start()
    trainer = threading.Thread(target=train)
    trainer.start()
    trainer.join()


def misses_a_monitored_barrier():
    start()
    if RANK == 2:
        stuck()
    dist.monitored_barrier(timeout=timedelta(seconds=5))


def receives_by_handle_from_one_of_two():
    """Rank 2 works on, and is not the one that rank 0 waits for."""
    start()
    if RANK == 0:
        dist.irecv(ones(), 1).wait()
    stuck() if GUILTY else burn(3600)


def gpu_never_starts_a_bucket():
    """DDP's collectives are async, and are issued by autograd's thread."""
    start()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256).to(DEVICE))
    for number in range(5):
        loss = model(ones()).sum()
        if GUILTY and number == 4:
            torch.cuda._sleep(int(200e9))
        loss.backward()
        loss.item()


def broadcasts_instead():
    start()
    if GUILTY:
        dist.broadcast(message := ones(1 << 20), 0)
    else:
        dist.all_reduce(message := ones(1 << 20))
    message[0].item()


def never_inits():
    if GUILTY:
        stuck()
    start()


def never_makes_the_group():
    start()
    if GUILTY:
        stuck()
    step(dist.new_group())


def never_comes_to_a_split():
    """As a device mesh makes its groups, if the default one is bound to a GPU."""
    start(device_id=DEVICE)
    if GUILTY:
        stuck()
    step(dist.split_group(split_ranks=[[0, 1], [2]]))


def chain():
    """Rank 3 holds up its tensor-parallel peer 2, which owes rank 0 a message, for which rank 1 waits."""
    start()
    pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    for round_number in range(2):
        message = ones()
        if RANK == 3 and round_number == 1:
            stuck()
        if RANK == 0:
            dist.recv(message, 2)
            message[0].item()
        step(pairs[RANK // 2])
        if RANK == 2:
            dist.send(message, 0)


def group_times_out_first():
    start()
    group = dist.new_group(timeout=timedelta(seconds=60))
    step(group)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3), group)
    if GUILTY:
        stuck()
    step(group)


def freezes_after_the_destroy():
    start()
    dist.destroy_process_group()
    if RANK == 1:
        ctypes.PyDLL(None).sleep(3600)


def never_shuts_down():
    start()
    dist.destroy_process_group()
    if GUILTY:
        threading.Thread(target=stuck).start()


def fails_and_never_shuts_down():
    start()
    dist.destroy_process_group()
    if GUILTY:
        atexit.register(stuck)
        raise SystemExit(4)


def destroy_never_returns():
    start()
    if GUILTY:
        held = threading.Lock()
        held.acquire()
        type(dist.group.WORLD).shutdown = held.acquire  # Blocks in C, as the real one would.
    dist.destroy_process_group()


# network, stall and straggler


@when_guilty
def cut_link():
    store_port = int(os.environ["MASTER_PORT"])
    links = []
    for connection in psutil.Process().net_connections("tcp"):  # Copy all first: once one is cut, NCCL closes others.
        if connection.raddr and connection.raddr.port != store_port:
            with contextlib.suppress(OSError):
                links.append(socket.socket(fileno=os.dup(connection.fd)))
    for link in links:
        with link, contextlib.suppress(OSError):
            link.shutdown(socket.SHUT_RDWR)


def everyone_idle():
    start()
    stuck()


def slow_rank():
    start()
    finished = ones(1) * 0
    while not finished.item():
        if GUILTY:
            time.sleep(0.25)
            finished += os.path.exists("finish")
        dist.all_reduce(finished)


if __name__ == "__main__":
    if BACKEND == "nccl":
        import torch._inductor  # As in any real job: optimizers and DDP import it.
    play(globals())
