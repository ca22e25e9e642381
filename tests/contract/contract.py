"""Every private call and field of torch that we use, each with what we expect of it.

Run as two ranks with `gloo` or `nccl`, it prints the names of those that do not hold.
"""

import ctypes
import inspect
import json
import os
import pickle
import sys
import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

ENTRY_FIELDS = {
    "record_id": int,
    "pg_id": int,
    "op_id": int,
    "process_group": list,
    "profiling_name": str,
    "collective_seq_id": int,
    "p2p_seq_id": int,
    "is_p2p": bool,
    "state": str,
    "retired": bool,
    "time_created_ns": int,
    "input_sizes": list,
    "input_dtypes": list,
    "output_sizes": list,
    "output_dtypes": list,
}
COUNTERS = ("last_enqueued_collective", "last_started_collective", "last_completed_collective")
# The functions that we know a rank's call by, with the variables that we read in their frames.
FRAMES = {
    "init_process_group": ("timeout", "world_size"),
    "new_group": ("timeout",),
    "split_group": (),
    "_new_process_group_helper": ("global_ranks_in_group", "group_name"),
    "destroy_process_group": ("group",),
    "all_reduce": ("group", "op"),
    "reduce": ("group", "op", "dst", "group_dst"),
    "reduce_scatter": ("group", "op"),
    "gather": ("group", "dst", "group_dst"),
    "broadcast": ("group", "src", "group_src"),
    "scatter": ("group", "src", "group_src"),
    "batch_isend_irecv": (),
    "all_to_all_single": ("group", "input_split_sizes", "output_split_sizes"),
    "monitored_barrier": ("group", "timeout"),
    "send": ("group", "dst", "group_dst"),
    "isend": ("group", "dst", "group_dst"),
    "recv": ("group", "src", "group_src"),
    "irecv": ("group", "src", "group_src"),
    "_object_to_tensor": (),
    "_tensor_to_object": (),
    "_get_process_group_store": (),
}
OPTIONS = {
    "broadcast": "BroadcastOptions",
    "scatter": "ScatterOptions",
    "reduce": "ReduceOptions",
    "gather": "GatherOptions",
    "all_to_all_single": "AllToAllOptions",
    "all_reduce": "AllreduceOptions",
    "reduce_scatter": "ReduceScatterOptions",
}
FILES = (
    "distributed/rendezvous.py",
    "distributed/checkpoint",
    "serialization.py",
    "autograd",
    "futures",
    "nn/parallel/distributed.py",
    "utils/data",
    "_ops.py",
    "_dynamo",
    "_inductor",
)

# By name: where it applies, and the check. Each takes the job that `set_up` makes.
CONTRACT = {}


def expect(name, check, where=lambda job: True):
    CONTRACT[name] = where, check


def old_nccl(job):
    return job.backend == "nccl" and not new_nccl(job)


def new_nccl(job):
    return job.backend == "nccl" and hasattr(job.c, "ProcessGroupNCCL2")


def nccl(job):
    return job.backend == "nccl"


def hooked(job):
    return new_nccl(job) or (job.backend == "gloo" and job.version >= (2, 16))


def cuda_build(job):
    return bool(job.torch.version.cuda)


def ddp_source(job):
    return inspect.getsource(job.torch.nn.parallel.DistributedDataParallel)


def has_nccl2(job):
    return cuda_build(job) and job.version >= (2, 15)


# The groups
expect("_world.default_pg", lambda job: job.world.default_pg is job.group)
expect("_world.pg_map", lambda job: job.group in job.world.pg_map)
expect("_world.pg_names", lambda job: job.world.pg_names[job.group] == "0")
expect("_world.pg_group_ranks", lambda job: job.world.pg_group_ranks[job.group] == {0: 0, 1: 1})
expect(
    "_world.pg_backend_config",
    lambda job: f"{job.device.type}:{job.backend}" in job.world.pg_backend_config[job.group].split(","),
)
expect("ProcessGroup.group_name", lambda job: job.group.group_name == "0")
expect("ProcessGroup.group_desc", lambda job: job.group.group_desc == "default_pg")
expect("ProcessGroup._device_types", lambda job: job.device.type in {each.type for each in job.group._device_types})
expect("ProcessGroup._get_backend", lambda job: job.native is not None)
expect("_ProcessGroupWrapper.wrapped_pg", lambda job: hasattr(job.c._ProcessGroupWrapper, "wrapped_pg"))
expect("Backend.name", lambda job: job.native.name() == job.recorder)
expect("Backend._get_sequence_number_for_group", lambda job: job.number_after_three == 3)
expect("monitored_barrier counts two", lambda job: job.monitored == 2, lambda job: job.backend == "gloo")
expect("Backend.options._timeout", lambda job: job.native.options._timeout == timedelta(seconds=77))
expect("Backend.get_error", lambda job: job.native.get_error().name == "SUCCESS", nccl)
expect("ProcessGroupGloo.create_device", lambda job: hasattr(job.c.ProcessGroupGloo, "create_device"))
expect("_abort_process_group", lambda job: inspect.signature(job.c10d._abort_process_group).bind())
expect(
    "rendezvous._rendezvous_handlers",
    lambda job: {"env", "tcp"} <= set(sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers),
)
expect("_C._c10d_init", lambda job: callable(job.torch._C._c10d_init))
expect("_C._distributed_c10d.TCPStore", lambda job: "master_listen_fd" in job.c.TCPStore.__init__.__doc__)
expect("_C._cuda_hasPrimaryContext", lambda job: callable(job.torch._C._cuda_hasPrimaryContext), cuda_build)

# One of our two adapters must know the class behind "nccl". That can be told without a GPU.
expect(
    "ProcessGroupNCCL has uid, or is ProcessGroupNCCL2",
    lambda job: hasattr(job.c.ProcessGroupNCCL, "uid") or job.c.ProcessGroupNCCL is job.c.ProcessGroupNCCL2,
    cuda_build,
)
expect("ProcessGroupNCCL.uid", lambda job: job.native.uid == job.entries[0]["pg_id"], old_nccl)
for method in ("get_error", "register_abort_hook", "unregister_abort_hook", "options"):
    expect(f"ProcessGroupNCCL2.{method}", lambda job, name=method: hasattr(job.c.ProcessGroupNCCL2, name), has_nccl2)
expect(
    "Options.enable_reconfigure", lambda job: job.c.ProcessGroupNCCL2.Options().enable_reconfigure is False, has_nccl2
)
expect("ProcessGroup.register_pre_hook gives op_id", lambda job: job.op_ids[0] == job.entries[0]["op_id"], hooked)
expect("ProcessGroup.unregister_pre_hook", lambda job: job.group.unregister_pre_hook(1) is None, hooked)
for symbol in ("ncclGroupStart", "ncclGroupEnd"):
    expect(symbol, lambda job, name=symbol: hasattr(ctypes.CDLL(job.torch._C.__file__), name), has_nccl2)
expect("ProcessGroup.abort", lambda job: callable(job.group.abort))
expect("_C._cuda_getCurrentRawStream", lambda job: callable(job.torch._C._cuda_getCurrentRawStream), cuda_build)
expect("_C._cuda_getCurrentRawStream(-1)", lambda job: job.torch._C._cuda_getCurrentRawStream(-1) == 0, nccl)
expect(
    "_C._cuda_isCurrentStreamCapturing", lambda job: callable(job.torch._C._cuda_isCurrentStreamCapturing), cuda_build
)

# Kept state
for name in ("_foreach_copy_", "_foreach_norm"):
    expect(name, lambda job, name=name: callable(getattr(job.torch, name)))
expect("Tensor._version counts edits in place", lambda job: job.torch.zeros(1).add_(1)._version == 1)
expect("DataLoader._iterator", lambda job: job.torch.utils.data.DataLoader([1])._iterator is None)
expect("the key _extra_state", lambda job: job.torch.nn.modules.module._EXTRA_STATE_KEY_SUFFIX == "_extra_state")
expect("Module.state_dict()._metadata", lambda job: "" in job.torch.nn.ReLU().state_dict()._metadata)
expect(
    "Optimizer._optimizer_step_pre_hooks",
    lambda job: "_optimizer_step_pre_hooks" in job.torch.optim.Optimizer.register_step_pre_hook.__code__.co_names,
)
expect(
    "DTensor._local_tensor, DTensor._spec",
    lambda job: (
        '["_local_tensor", "_spec"]' in (Path(job.torch.__file__).parent / "distributed/tensor/_api.py").read_text()
    ),
)
for name in ("_join_config.enable", "_comm_hooks", "require_forward_param_sync", "parameters_to_ignore", "reducer"):
    expect(f"DistributedDataParallel.{name}", lambda job, name=name: f"self.{name}" in ddp_source(job))
expect("omp_pause_resource_all", lambda job: hasattr(ctypes.CDLL(job.torch._C.__file__), "omp_pause_resource_all"))
expect("ncclCommInitAll", lambda job: hasattr(ctypes.CDLL(job.torch._C.__file__), "ncclCommInitAll"), nccl)
expect("_C._cuda_clearCublasWorkspaces", lambda job: callable(job.torch._C._cuda_clearCublasWorkspaces), cuda_build)

# The Flight Recorders
expect(
    "_FR_SELF_RECORDING_BACKENDS",
    lambda job: (job.recorder not in getattr(job.c10d, "_FR_SELF_RECORDING_BACKENDS", {job.recorder})) == hooked(job),
)
expect("_dump_fr_trace_json", lambda job: "pg_status" in json.loads(job.c._dump_fr_trace_json(False, False)))
expect(
    "_dump_fr_trace_json(backend='nccl2')",
    lambda job: "pg_status" in json.loads(job.c._dump_fr_trace_json(False, False, backend="nccl2")),
    has_nccl2,
)
expect("_dump_nccl_trace_json", lambda job: "entries" in json.loads(job.c._dump_nccl_trace_json(True, False)), old_nccl)
expect("_dump_nccl_trace: frames", lambda job: has_our_frame(job.c._dump_nccl_trace(True, True, False)), old_nccl)
expect(
    "_dump_fr_trace of Gloo: frames",
    lambda job: has_our_frame(job.c._dump_fr_trace(True, True, False)),
    lambda job: job.backend == "gloo",
)
expect(
    "_dump_fr_trace: frames",
    lambda job: has_our_frame(job.c._dump_fr_trace(True, True, False, backend=job.recorder)),
    hooked,
)
expect("dump.version", lambda job: isinstance(job.dump["version"], str))
expect("dump.entries", lambda job: len(job.entries) >= 3)
for counter in COUNTERS:
    expect(f"dump.pg_status.{counter}", lambda job, name=counter: int(job.status[name]) >= -1)
expect(
    "the counters are level once all is done",
    lambda job: job.status["last_enqueued_collective"] == job.status["last_completed_collective"],
)
for field, kind in ENTRY_FIELDS.items():
    expect(f"entry.{field}", lambda job, field=field, kind=kind: isinstance(job.entries[0][field], kind))
expect("entry.profiling_name of an all_reduce", lambda job: job.entries[0]["profiling_name"] == job.named("all_reduce"))
expect("entry.process_group is the name first", lambda job: job.entries[0]["process_group"][0] == "0")
expect("entry.collective_seq_id counts from 1", lambda job: [e["collective_seq_id"] for e in job.entries[:2]] == [1, 2])
expect("entry.input_dtypes are named so", lambda job: job.entries[0]["input_dtypes"] == ["Float"])
expect("entry.retired once it is done", lambda job: job.entries[0]["retired"])
expect("entry.duration_ms with timing", lambda job: job.entries[2]["duration_ms"] > 0, nccl)
expect(
    "entry.profiling_name of a send names its peer",
    lambda job: job.entries[3]["profiling_name"] == job.named("send 0->1"),
    lambda job: nccl(job) or hooked(job),
)

# Torch's own frames
for function, variables in FRAMES.items():
    expect(
        f"distributed_c10d.{function}({', '.join(variables)})",
        lambda job, name=function, wanted=variables: has_frame(getattr(job.c10d, name), name, wanted),
    )
for method in ("capture_begin", "capture_end", "replay"):
    expect(
        f"CUDAGraph.{method} is Python's",
        lambda job, name=method: "self" in getattr(job.torch.cuda.CUDAGraph, name).__code__.co_varnames,
    )
for function, options in OPTIONS.items():
    expect(
        f"distributed_c10d.{function} makes its {options}",
        lambda job, name=function, made=options: made in inspect.unwrap(getattr(job.c10d, name)).__code__.co_names,
    )
for file in FILES:
    expect(f"torch/{file}", lambda job, file=file: Path(job.torch.__file__).parent.joinpath(file).exists())


def has_frame(function, name, variables):
    code = inspect.unwrap(function).__code__
    known = {*code.co_varnames, *code.co_cellvars}
    return code.co_name == name and code.co_filename.endswith("/distributed_c10d.py") and known >= set(variables)


def has_our_frame(dumped):
    frames = pickle.loads(dumped)["entries"][0]["frames"]
    return any((each["filename"], each["name"]) == (__file__, "set_up") and each["line"] for each in frames)


def attempt(function):
    """What cannot be had makes the checks that need it fail, each by its own name."""
    try:
        return function()
    except Exception:
        return None


def set_up(backend):
    rank = int(os.environ["RANK"])
    os.environ.update(NCCL_HOSTID=f"test{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ["TORCH_NCCL_ENABLE_TIMING"] = "1"
    import torch
    import torch.distributed as dist

    for name in sys.argv[2:]:  # To show that a change is noticed.
        delattr(torch._C._distributed_c10d, name)
    dist.init_process_group(backend, timeout=timedelta(seconds=77))
    job = SimpleNamespace(backend=backend, torch=torch, c=torch._C._distributed_c10d, c10d=dist.distributed_c10d)
    job.version = tuple(map(int, torch.__version__.split(".")[:2]))
    job.group, job.device, job.op_ids = dist.group.WORLD, torch.device("cuda:0" if nccl(job) else "cpu"), []
    job.recorder = "nccl2" if new_nccl(job) else backend
    job.named = lambda op: f"{job.recorder}:{op}"
    job.world = attempt(lambda: job.c10d._world)
    job.native = attempt(lambda: job.group._get_backend(job.device))
    attempt(lambda: job.group.register_pre_hook(1, lambda call: job.op_ids.append(call.op_id)))

    tensor = torch.ones(4, device=job.device)
    for _ in range(3):
        dist.all_reduce(tensor)
    job.number_after_three = attempt(lambda: job.native._get_sequence_number_for_group())
    dist.recv(tensor, 0) if rank else dist.send(tensor, 1)
    dist.all_reduce(tensor)
    tensor[0].item()

    if backend == "gloo":
        before = attempt(lambda: job.native._get_sequence_number_for_group())
        dist.monitored_barrier()
        job.monitored = attempt(lambda: job.native._get_sequence_number_for_group() - before)

    def settled():
        dump = job.c._dump_nccl_trace_json if old_nccl(job) else job.c._dump_fr_trace_json
        job.dump = json.loads(dump(True, False, **({"backend": "nccl2"} if new_nccl(job) else {})))
        job.entries, [job.status] = job.dump["entries"], job.dump["pg_status"].values()
        are_retired = job.entries[0]["retired"] and job.entries[-1]["retired"]
        return are_retired and len({job.status[name] for name in COUNTERS[::2]}) == 1

    deadline = time.monotonic() + 30
    while attempt(settled) is False and time.monotonic() < deadline:
        time.sleep(0.05)
    return job


def broken(job):
    found = {}
    for name, (where, check) in CONTRACT.items():
        try:
            if where(job) and not check(job):
                found[name] = "it is not as we expect"
        except Exception as error:
            found[name] = f"{type(error).__name__}: {error}"
    return found


if __name__ == "__main__":
    made = set_up(sys.argv[1])
    if os.environ["RANK"] == "0":
        print(json.dumps(broken(made)), flush=True)
    made.torch.distributed.destroy_process_group()
