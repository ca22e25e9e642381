"""Carries out the orders of a pair check, with a helper process that lives only as long as the check."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nccl_supervisor.agent.launched.launch import Launch
from nccl_supervisor.agent.probes import infiniband
from nccl_supervisor.agent.system import listening
from nccl_supervisor.agent.workers.process import ProcessTree
from nccl_supervisor.ncclext.shared import memfd, settings
from nccl_supervisor.proto import timeouts
from nccl_supervisor.proto.text import exit_text, seconds_text
from nccl_supervisor.proto.v1.pair_check_pb2 import InfinibandPort, PairAnswer, PairOrder

_HELPER = Path(__file__).parents[1] / "helpers" / "pair.py"
_CLOSE_S = 5.0
_LAST_OUTPUT_BYTES = 300


class _HelperError(Exception):
    """The node cannot take part. The text says why."""


class PairTester:
    """Works on one order at a time. A later order replaces it, and an earlier one is dropped."""

    def __init__(self, launch: Launch, answer: Callable[[PairAnswer], None], sysfs: Path = infiniband.SYSFS) -> None:
        self._launch = launch
        self._answer = answer
        self._sysfs = sysfs
        self._last_id = 0
        self._work: asyncio.Task[None] | None = None
        self._helper: _Helper | None = None
        self._ports_at_first: list[InfinibandPort] = []

    def obey(self, order: PairOrder) -> None:
        if order.id > self._last_id:
            if self._work:
                self._work.cancel()
            self._last_id, self._work = order.id, asyncio.create_task(self._carry_out(order))

    async def close(self) -> None:
        """Before workers start, so that they find the GPUs free."""
        if self._work:
            self._work.cancel()
        await self._end_helper()

    async def _carry_out(self, order: PairOrder) -> None:
        if not order.HasField("finish"):
            try:
                answer = await (self._load(order.load) if order.HasField("load") else self._meet(order.id, order.meet))
            except (_HelperError, OSError) as error:
                answer = PairAnswer(trouble=str(error))
            answer.id = order.id
            answer.ports.extend(await infiniband.read_ports(self._sysfs, self._ports_at_first))
            self._answer(answer)
            await asyncio.sleep(timeouts.PAIR_HELPER_IDLE_S)  # A supervisor that dies sends no Finish.
        await self._end_helper()

    async def _load(self, load: PairOrder.Load) -> PairAnswer:
        await self._end_helper()
        self._helper = helper = _Helper(self._launch, nccl=load.nccl)
        self._ports_at_first = await infiniband.read_ports(self._sysfs)
        try:
            await asyncio.wait_for(helper.receive(), timeouts.AGENT_PAIR_LOAD_S)
        except asyncio.TimeoutError:
            raise _HelperError(f"torch did not load in {seconds_text(timeouts.AGENT_PAIR_LOAD_S)}") from None
        return PairAnswer(store_host=helper.store_host, store_port=helper.store_port)

    async def _meet(self, order_id: int, meet: PairOrder.Meet) -> PairAnswer:
        if (helper := self._helper) is None:
            raise _HelperError("its helper has ended")
        store = {"host": meet.store_host, "port": meet.store_port}
        helper.send({"id": order_id, "is_first": meet.is_first, "limit_s": meet.limit_s, **store})
        latest: list[dict[str, Any]] = [{} for _ in range(helper.ranks)]  # By local rank.
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(_follow(helper, order_id, latest), meet.limit_s)
        answer = _answer_from(latest, meet.limit_s)
        if not answer.all_reduce_s:
            helper.send({})  # Ranks that are stuck on a GPU would spin until the next order.
        return answer

    async def _end_helper(self) -> None:
        if helper := self._helper:
            helper.tree.kill()
            await asyncio.wait([helper.tree.follower], timeout=_CLOSE_S)
            self._helper = None
            helper.close_files()


async def _follow(helper: _Helper, order_id: int, latest: list[dict[str, Any]]) -> None:
    """Until every rank has its time, or one has given up."""
    while not all("all_reduce_s" in news for news in latest):
        if (news := await helper.receive()).get("id") == order_id:
            latest[news["rank"]] = news
            if "trouble" in news or "failure" in news:
                return


def _answer_from(latest: list[dict[str, Any]], limit_s: float) -> PairAnswer:
    for kind in ("trouble", "failure"):
        if text := next((news[kind] for news in latest if kind in news), None):
            return PairAnswer(**{kind: text})
    if not all(latest):  # Some rank has not touched the network yet.
        return PairAnswer(trouble=f"its ranks did not start in {seconds_text(limit_s)}")
    if stages := {news["stage"] for news in latest if "stage" in news}:
        what = "could not connect" if "connecting" in stages else "did not finish the all-reduces"
        return PairAnswer(failure=f"they {what} in {seconds_text(limit_s)}")
    return PairAnswer(all_reduce_s=max(news["all_reduce_s"] for news in latest))


class _Helper:
    """The helper's processes, our socket to them, and their output."""

    def __init__(self, launch: Launch, *, nccl: bool) -> None:
        self.ranks = launch.workers if nccl else 1
        self.store_host = launch.store_host or "localhost"
        self._unread = b""
        # Without blocking wait, PyTorch's watchdog would keep NCCL's error from us.
        environment = {**launch.environment, "OMP_NUM_THREADS": "1", "TORCH_NCCL_BLOCKING_WAIT": "1"}
        settings.set_defaults(environment)
        with contextlib.ExitStack() as files:
            self._socket, theirs = map(files.enter_context, socket.socketpair())
            self._socket.setblocking(False)
            self._output = files.enter_context(open(memfd.create(), "rb")).fileno()
            with theirs, listening.on_free_port(self.store_host, is_public=launch.store_is_public) as listener:
                self.store_port, fd = listener.getsockname()[1], listener.fileno()
                command = [sys.executable, str(_HELPER), "nccl" if nccl else "gloo", str(self.ranks), str(fd)]
                streams = {"stdin": theirs.fileno(), "stdout": self._output, "stderr": self._output}
                self.tree = ProcessTree(command, environment, self._changed, pass_fds=[fd], **streams)
            self.close_files = files.pop_all().close

    def send(self, meeting: dict[str, object]) -> None:
        self._socket.send(f"{json.dumps(meeting)}\n".encode())

    async def receive(self) -> dict[str, Any]:
        while b"\n" not in self._unread:
            if not (data := await asyncio.get_running_loop().sock_recv(self._socket, 1 << 16)):
                raise _HelperError(f"its helper has ended ({self._last_words()})")
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return dict(json.loads(line))

    def _changed(self) -> None:
        if self.tree.status is not None:
            self.tree.kill()  # The reaper holds the socket open, and so do any ranks that are left.

    def _last_words(self) -> str:
        start = max(os.fstat(self._output).st_size - _LAST_OUTPUT_BYTES, 0)
        lines = os.pread(self._output, _LAST_OUTPUT_BYTES, start).decode(errors="replace").splitlines()
        status = self.tree.status or 0
        return lines[-1] if lines and status > 0 else exit_text(status)
