"""Whether this node's GPUs are fit to train. What the machine cannot tell is skipped, never held against it."""

from __future__ import annotations

import asyncio
import concurrent.futures
import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from nccl_supervisor.agent.probes import xids
from nccl_supervisor.agent.probes.gpus import Share, VisibleGpus, says_lost
from nccl_supervisor.proto.text import count_text
from nccl_supervisor.proto.timeouts import HEALTH_CHECK_S

# NVML's numbers for the recovery action and its values. Older releases of nvidia-ml-py have no names for them.
_RECOVERY_FIELD = 230
_NO_ACTION, _DRAIN_PEERS, _DRAIN_AND_RESET = 0, 3, 4
_CANNOT_WAIT = {1: "a reset", 2: "a reboot", 6: "a reset of the bus", 7: "a reboot"}
_MAY_WAIT = {
    _DRAIN_PEERS: "an end to peer-to-peer traffic",
    _DRAIN_AND_RESET: "a reset once its work has ended",
    5: "a recovery of the IMEX domain",
}


class Outcome(enum.Enum):
    """The result of one check. Only FAILED makes a node unfit."""

    OK = "ok"
    WARNING = "warning"
    SKIPPED = "skipped"
    FAILED = "FAILED"


@dataclass(frozen=True)
class Check:
    """What one check has looked at, its result, and a sentence about it."""

    subject: str
    outcome: Outcome
    text: str


def unfitness(checks: list[Check]) -> str:
    return "; ".join(f"{check.subject}: {check.text}" for check in checks if check.outcome is Outcome.FAILED)


class GpuHealth:
    """The job's GPUs, their Xid watches, and the thread that asks the driver about them."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._thread = concurrent.futures.ThreadPoolExecutor(1)  # A driver in trouble may never answer.
        self._gpus: VisibleGpus | None = None
        self._watches: dict[int, xids.XidWatch] = {}  # By GPU.

    async def check(self) -> list[Check]:
        found: list[Check] = []  # Filled one by one, so that a driver which hangs takes nothing back.
        try:
            await asyncio.wait_for(asyncio.wrap_future(self._thread.submit(self._collect, found)), HEALTH_CHECK_S)
        except asyncio.TimeoutError:
            return [*found, Check("GPUs", Outcome.SKIPPED, f"the driver did not answer in {HEALTH_CHECK_S:g} s")]
        except Exception as error:
            return [*found, Check("GPUs", Outcome.SKIPPED, f"NVML cannot tell: {error}")]
        return found

    def _collect(self, found: list[Check]) -> None:
        if self._gpus is None:
            import pynvml

            pynvml.nvmlInit()
            self._gpus = VisibleGpus(pynvml, self._environment)
        shares, unmatched = self._gpus.find()
        found += [Check("GPUs", Outcome.SKIPPED, f"NVML knows no {name}") for name in unmatched]
        for share in sorted(shares, key=lambda share: not share.gpu.lost):
            watch = self._watches.setdefault(share.gpu.index, xids.XidWatch(share.gpu))
            for check in _GpuChecks(share, watch).checks():
                doubted = check.outcome is Outcome.FAILED and not share.certain
                text = f"{check.text}, but this GPU may not be the job's"
                found.append(replace(check, outcome=Outcome.WARNING, text=text) if doubted else check)


class _GpuChecks:
    """What one pass over one GPU has found so far. The later checks weigh what the earlier ones have found."""

    def __init__(self, share: Share, watch: xids.XidWatch) -> None:
        self._gpu, self._nvml, self._watch = share.gpu, share.gpu.nvml, watch
        self._xids = watch.read(share.instances)
        self._remap_pending: bool | None = None  # None: the driver has not told.
        self._action: int | None = None

    def checks(self) -> Iterator[Check]:
        gpu, subject = self._gpu, f"GPU {self._gpu.index}"
        if gpu.error:
            yield Check(subject, Outcome.FAILED if gpu.lost else Outcome.SKIPPED, gpu.error)
            if self._xids:
                yield self._ask(f"{subject} Xid", self._xid)
            return
        yield Check(subject, Outcome.OK, gpu.model or "it answers")
        yield self._ask(f"{subject} memory", self._memory)
        yield self._ask(f"{subject} rows", self._rows)
        yield self._ask(f"{subject} recovery", self._recovery)
        yield self._ask(f"{subject} Xid", self._xid)

    def _ask(self, subject: str, question: Callable[[], tuple[Outcome, str]]) -> Check:
        try:
            return Check(subject, *question())
        except self._nvml.NVMLError as error:
            return Check(subject, Outcome.FAILED if says_lost(self._nvml, error) else Outcome.SKIPPED, str(error))

    def _memory(self) -> tuple[Outcome, str]:
        nvml, handle = self._nvml, self._gpu.handle
        count = nvml.nvmlDeviceGetTotalEccErrors(
            handle, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        )
        if not count:
            return Outcome.OK, "no uncorrectable ECC errors since the last reset"
        text = f"{count_text(count, 'uncorrectable ECC error')} since the last reset"
        # The A100 and its successors stop using a bad page at once. Older and smaller GPUs use it until a reset.
        capability = tuple(nvml.nvmlDeviceGetCudaComputeCapability(handle))
        return Outcome.FAILED if capability != (8, 0) and capability < (9, 0) else Outcome.WARNING, text

    def _rows(self) -> tuple[Outcome, str]:
        corrected, uncorrected, pending, failed = self._nvml.nvmlDeviceGetRemappedRows(self._gpu.handle)
        self._remap_pending = bool(pending)
        if failed:
            return Outcome.FAILED, "a bad memory row could not be remapped"
        if pending:
            return Outcome.WARNING, "a bad memory row will be remapped at the next reset"
        return Outcome.OK, f"{corrected + uncorrected} remapped, and none pending or failed"

    def _recovery(self) -> tuple[Outcome, str]:
        [answer] = self._nvml.nvmlDeviceGetFieldValues(self._gpu.handle, [_RECOVERY_FIELD])
        if answer.nvmlReturn:
            raise self._nvml.NVMLError(answer.nvmlReturn)
        action = self._action = answer.value.uiVal
        if action == _NO_ACTION:
            return Outcome.OK, "the driver asks for none"
        # A pending remap brings this action too, and is no bar to new work.
        unexplained = action == _DRAIN_AND_RESET and self._remap_pending is False
        wish = _CANNOT_WAIT.get(action) or _MAY_WAIT.get(action, f"action {action}")
        outcome = Outcome.FAILED if action in _CANNOT_WAIT or unexplained else Outcome.WARNING
        return outcome, f"the driver asks for {wish}"

    def _xid(self) -> tuple[Outcome, str]:
        if fatal := self._fatal_xids():
            return Outcome.FAILED, xids.describe(fatal)
        if self._xids:
            return Outcome.WARNING, xids.describe(self._xids)
        self._watch.start()
        return Outcome.OK, "no fatal one since we began to watch"

    def _fatal_xids(self) -> set[int]:
        fatal = set(xids.FATAL)
        if self._action in (_DRAIN_PEERS, _DRAIN_AND_RESET):
            fatal |= xids.NVLINK
        elif self._action is None:  # Without the driver's word, those that usually need a reset are taken to.
            fatal |= {xids.OLD_NVLINK} if self._xids & xids.HANDLED else {xids.OLD_NVLINK, xids.DOUBLE_BIT}
        return self._xids & fatal
