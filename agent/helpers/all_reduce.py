"""For `supervisor doctor`: prints torch's versions, then runs a real all-reduce on every GPU, or on two CPU ranks."""

import json
import os
import sys


def _rank(rank: int, size: int, backend: str, store: str) -> None:
    import torch
    import torch.distributed as dist

    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)
    total = torch.full((1 << 20,), rank + 1.0, device=device)
    dist.all_reduce(total)
    if not total.eq(size * (size + 1) / 2).all():
        raise ArithmeticError(f"rank {rank} got a wrong sum")
    dist.destroy_process_group()


def main() -> None:
    import torch
    from torch.multiprocessing.spawn import spawn

    gpus = torch.cuda.device_count()
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if gpus else None  # type: ignore[no-untyped-call]
    backend, size = ("nccl", gpus) if gpus else ("gloo", 2)
    facts = {"torch": torch.__version__, "cuda": torch.version.cuda, "nccl": nccl, "backend": backend, "ranks": size}
    print(json.dumps(facts), flush=True)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    spawn(_rank, (size, backend, sys.argv[1]), nprocs=size)  # type: ignore[no-untyped-call]


if __name__ == "__main__":
    main()
