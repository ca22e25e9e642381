"""A worker's environment: torchrun's, plus our NCCL settings and what ncclext needs to attach."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from nccl_supervisor.agent.launched.launch import Launch
from nccl_supervisor.ncclext.shared import messages, settings
from nccl_supervisor.proto.v1.supervisor_pb2 import JobSpec, Start

BOOT_FOLDER = Path(messages.__file__).parents[1] / "boot"


def companion_environment(given: Mapping[str, str], socket: Path) -> dict[str, str]:
    """For another launcher, which hands it on to its workers."""
    # With one store for all its attempts, torchrun's restarted ranks would dial the addresses of the dead.
    environment = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", **given}
    environment.pop(messages.ATTEMPT_VARIABLE, None)
    return _with_ncclext(environment, socket)


def worker_environment(
    launch: Launch, start: Start, *, local_rank: int, attempt: int, job: JobSpec, socket: Path, error_file: str
) -> dict[str, str]:
    rank = start.first_rank + local_rank
    max_restarts = start.max_restarts or job.max_restarts  # A supervisor of an earlier release does not say.
    variables = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": start.node_rank,
        "ROLE_RANK": rank,
        "ROLE_NAME": launch.role,
        "WORLD_SIZE": start.world_size,
        "LOCAL_WORLD_SIZE": launch.workers,
        "GROUP_WORLD_SIZE": start.nodes,
        "ROLE_WORLD_SIZE": start.world_size,
        "MASTER_ADDR": start.store.host,
        "MASTER_PORT": start.store.port,
        "TORCHELASTIC_RUN_ID": launch.run_id,
        "TORCHELASTIC_RESTART_COUNT": start.restarts,
        "TORCHELASTIC_MAX_RESTARTS": max_restarts,
        "TORCHELASTIC_SIGNALS_TO_HANDLE": launch.signals_to_handle,
        "TORCHELASTIC_ERROR_FILE": error_file,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        messages.ATTEMPT_VARIABLE: attempt,
    }
    environment = {**launch.environment, **{name: str(value) for name, value in variables.items()}}
    if launch.workers > 1:
        environment.setdefault("OMP_NUM_THREADS", "1")
    if launch.virtual_local_rank:
        on_rocm = environment.get("HIP_VISIBLE_DEVICES")  # There it outranks CUDA's variable.
        visible = on_rocm or environment.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[local_rank].strip() if visible else str(local_rank)
        if on_rocm:
            environment["HIP_VISIBLE_DEVICES"] = environment["CUDA_VISIBLE_DEVICES"]
        environment["LOCAL_RANK"] = "0"
    if launch.standbys and (start.restarts < max_restarts or (max_restarts and job.renew_after_s)):
        environment[messages.RECIPE_VARIABLE] = ",".join(launch.preload)
    return _with_ncclext(environment, socket)


def _with_ncclext(environment: dict[str, str], socket: Path) -> dict[str, str]:
    settings.set_defaults(environment)
    environment.pop(messages.CLAIM_VARIABLE, None)  # A rank of another job has started us.
    environment[messages.SOCKET_VARIABLE] = str(socket)
    users_path = [environment["PYTHONPATH"]] if "PYTHONPATH" in environment else []
    environment["PYTHONPATH"] = os.pathsep.join([str(BOOT_FOLDER), *users_path])
    return environment
