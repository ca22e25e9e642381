"""How fast some GPUs run just now, and what holds them down."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from nccl_supervisor.agent.system.background import in_thread
from nccl_supervisor.proto.timeouts import GPU_CLOCKS_S
from nccl_supervisor.proto.v1.checks_pb2 import GpuClock


async def read(uuids: Sequence[str]) -> list[GpuClock]:
    try:
        return await asyncio.wait_for(in_thread(lambda: list(map(_read, uuids))), GPU_CLOCKS_S)
    except asyncio.TimeoutError:
        return [GpuClock(trouble=f"the driver did not answer in {GPU_CLOCKS_S:g} s")]


def _read(uuid: str) -> GpuClock:
    import pynvml

    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        return GpuClock(
            index=pynvml.nvmlDeviceGetIndex(handle),
            mhz=pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM),
            most_mhz=pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_SM),
            throttle_reasons=pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle),
        )
    except Exception as error:
        return GpuClock(trouble=str(error))
