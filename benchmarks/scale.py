"""One real `supervisor serve`, and simulated agents of 8 ranks that each have their own gRPC connection to it.

    python benchmarks/scale.py [NODES ...]

The job trains for a while, with keep() and with digests of 80 collectives a second. Then one rank gets stuck and
all others wait for it.
"""

import argparse
import asyncio
import itertools
import os
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path

import grpc
import psutil

from nccl_supervisor.proto.transport import CLIENT_OPTIONS
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.checks_pb2 import RankChecks
from nccl_supervisor.proto.v1.keeping_pb2 import KeepOrder, RankKeeping, Snapshot
from nccl_supervisor.proto.v1.observation_pb2 import Look, RankObservation
from nccl_supervisor.proto.v1.supervisor_pb2_grpc import SupervisorStub

SUPERVISOR = [sys.executable, "-m", "nccl_supervisor"]
TOKEN = "benchmark"
WORKERS = 8
HANG_TIMEOUT_S = 20
MEASURE_S = 10
READ_EVERY_S = 24
COLLECTIVES_PER_S = 80
STEP_S = 0.5
SITE = {"file": "train.py", "line": 88, "function": "main"}
STUCK_AT = 1000  # The collective that the culprit never issues.


class Job:
    def __init__(self, nodes: int, address: str) -> None:
        self.nodes, self.address = nodes, address
        self.culprit = nodes * WORKERS * 2 // 3
        self.began_at = time.monotonic()
        self.stuck_at: float | None = None
        self.started = 0
        self.hashes = random.Random(0).randbytes(2 * COLLECTIVES_PER_S * 3600)
        self.verdict: asyncio.Future[tuple[float, str]] = asyncio.get_running_loop().create_future()

    @property
    def trained_s(self) -> float:
        return (self.stuck_at or time.monotonic()) - self.began_at

    def digests(self, first: int, end: int) -> RankChecks:
        checks, group = RankChecks(), {"backend": "nccl", "name": "0", "members": [{"stop": self.nodes * WORKERS}]}
        for of_arguments in (False, True):
            values = self.hashes[2 * first : 2 * end]
            checks.digests.add(group=group, of_arguments=of_arguments, first_seq=first + 1, values=values, marks=[{}])
        return checks

    def look(self, rank: int, look_id: int, still_s: float) -> Look:
        waits = self.stuck_at is not None and rank != self.culprit
        issued = STUCK_AT - (not waits)
        look = Look(id=look_id, parked_s=still_s, blocked="YES" if waits else "NO", site=SITE)
        members = [{"start": 0, "stop": self.nodes * WORKERS, "step": 1}]
        look.groups.add(backend="nccl", name="0", members=members, creation=1, timeout_s=600, issued=issued)
        for seq in range(issued - 7, issued + 1):
            tensors = [{"sizes": [1 << 20], "dtype": "Float"}]
            state = "RUNNING" if seq == STUCK_AT else "FINISHED"
            look.collectives.add(backend="nccl", group="0", seq=seq, op="all_reduce", inputs=tensors, state=state)
        return look


class Agent:
    def __init__(self, job: Job, number: int) -> None:
        self.job, self.number = job, number
        self.outbox: asyncio.Queue[pb.AgentMessage] = asyncio.Queue()
        self.ranks: range | None = None
        self.serials = itertools.count(1)
        self.keeping = RankKeeping(stage=RankKeeping.READY, first_step=0, step_s=STEP_S, cost_s=0.004)
        self.take: KeepOrder | None = None
        self.reads = self.covered = 0

    async def run(self) -> None:
        nodes, name = self.job.nodes, f"node-{self.number}"
        timeouts = {"hang_timeout_s": HANG_TIMEOUT_S, "node_timeout_s": 30, "join_timeout_s": 600}
        spec = pb.JobSpec(id=name, name="scale", min_nodes=nodes, max_nodes=nodes, **timeouts)
        self.outbox.put_nowait(pb.AgentMessage(hello=pb.Hello(job=spec, agent_id=name, node=name, workers=WORKERS)))
        self.outbox.put_nowait(pb.AgentMessage(ready=pb.Ready()))
        options = [*CLIENT_OPTIONS, ("grpc.use_local_subchannel_pool", 1)]
        async with grpc.aio.insecure_channel(self.job.address, options=options) as channel:
            credential = [("authorization", f"Bearer {TOKEN}")]
            async for message in SupervisorStub(channel).Attach(self.drain(), metadata=credential, wait_for_ready=True):
                if message.HasField("start"):
                    self.ranks = range(message.start.first_rank, message.start.first_rank + WORKERS)
                    self.job.started += 1
                elif message.HasField("keep"):
                    self.obey(message.keep)
                elif message.HasField("look"):
                    self.report(message.look.id)
                elif "attempt 0:" in message.notice.text and not self.job.verdict.done():
                    self.job.verdict.set_result((time.monotonic(), message.notice.text))

    async def drain(self) -> AsyncIterator[pb.AgentMessage]:
        while True:
            yield await self.outbox.get()

    def obey(self, order: KeepOrder) -> None:
        self.keeping.order, self.take = order.id, order if order.kind == KeepOrder.TAKE else None
        spared = [each for each in self.keeping.held if each.id == order.snapshot]
        del self.keeping.held[:]
        self.keeping.held.extend(spared)

    def commit(self) -> bool:
        """Whether it has sealed a snapshot, which a real agent reports at once."""
        self.keeping.step = int(self.job.trained_s / STEP_S)
        if (take := self.take) is None or self.keeping.step < take.step:
            return False
        snapshot = Snapshot(id=take.id, step=take.step, world_size=self.job.nodes * WORKERS, checksum=1)
        for name in ("model", "optimizer", "private"):
            snapshot.parts.add(name=name, size=1 << 30, digest=f"{take.id:032x}")
        snapshot.replica_sums.add(replicas=1, sum=take.step)
        self.keeping.held.append(snapshot)
        self.keeping.answered, self.take = take.id, None
        return True

    def add_digests(self, observations: pb.Observations) -> None:
        """Nodes are a few collectives apart when they read."""
        if (reads := int(self.job.trained_s / READ_EVERY_S)) > self.reads:
            end = reads * READ_EVERY_S * COLLECTIVES_PER_S - random.randrange(8)
            checks, self.reads, self.covered = self.job.digests(self.covered, end), reads, end
            for checks.rank in self.ranks or ():
                observations.checks.append(checks)

    def report(self, look_id: int = 0) -> None:
        job, now = self.job, time.monotonic()
        still_s = now - job.stuck_at if job.stuck_at else 0.0
        watched_s = now - job.began_at
        usual = RankObservation(pid=1, collectives_per_s=COLLECTIVES_PER_S, keeping=self.keeping)
        beat = usual.heartbeat
        beat.phase, beat.still_s, beat.seems_waiting = beat.TRAINING, still_s, still_s >= 1
        beat.usual_step_s = STEP_S
        beat.watched_s, beat.in_collective_s = watched_s, watched_s / 5
        beat.collectives = beat.progress = int((watched_s - still_s) * COLLECTIVES_PER_S) + 1
        message = pb.AgentMessage(attempt=0, observations={"look_id": look_id, "serial": next(self.serials)})
        look = job.look(0, look_id, still_s) if look_id else None
        for rank in self.ranks or ():
            seen = message.observations.ranks.add()
            seen.CopyFrom(usual)
            seen.rank = rank
            if rank == job.culprit:
                seen.heartbeat.seems_waiting, seen.activity.idle_s = False, still_s
            if look:
                seen.look.CopyFrom(job.look(rank, look_id, still_s) if rank == job.culprit else look)
        if self.ranks:
            self.add_digests(message.observations)
            self.outbox.put_nowait(message)


async def report_each_second(agents: list[Agent]) -> None:
    began_at = time.monotonic()
    for turn in itertools.count():
        for agent in agents[turn % 20 :: 20]:
            agent.report()
        for agent in agents[turn % 10 :: 10]:
            if agent.commit():
                agent.report()
        await asyncio.sleep(began_at + (turn + 1) / 20 - time.monotonic())


async def cores_used(process: psutil.Process, seconds: float) -> float:
    before, began_at = sum(process.cpu_times()[:2]), time.monotonic()
    await asyncio.sleep(seconds)
    return (sum(process.cpu_times()[:2]) - before) / (time.monotonic() - began_at)


async def status(address: str) -> tuple[float, str]:
    began_at = time.monotonic()
    command = await asyncio.create_subprocess_exec(
        *SUPERVISOR, "status", f"--supervisor={address}", stdout=subprocess.PIPE
    )
    output, _ = await command.communicate()
    return time.monotonic() - began_at, output.decode()


async def measure(nodes: int, daemon: psutil.Process, address: str) -> None:
    job = Job(nodes, address)
    agents = [Agent(job, number) for number in range(nodes)]
    tasks = [asyncio.create_task(report_each_second(agents))]
    for agent in agents:
        tasks.append(asyncio.create_task(agent.run()))
        await asyncio.sleep(0.001)  # This one process has to open every connection.
    while job.started < nodes:
        for task in filter(asyncio.Task.done, tasks):
            task.result()
        await asyncio.sleep(0.1)
    await asyncio.sleep(3)
    healthy = await cores_used(daemon, READ_EVERY_S)
    healthy_status = [await status(address) for _ in range(3)]
    healthy_status_s = [seconds for seconds, _ in healthy_status]
    job.stuck_at = time.monotonic()
    await asyncio.sleep(2)
    stalled = await cores_used(daemon, MEASURE_S)
    stalled_status = [await status(address) for _ in range(3)]
    named_at, incident = await asyncio.wait_for(job.verdict, 60)
    peak_mb = int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{daemon.pid}/status").read_text())[1]) / 1024
    lost = sum(task.done() for task in tasks)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)

    print(f"\n{nodes} nodes, {nodes * WORKERS} ranks; {lost} streams broke")
    print(f"  cores: {healthy:.2f} while healthy, {stalled:.2f} while all wait; peak memory {peak_mb:.0f} MiB")
    times = [" ".join(f"{each:.2f}" for each in kind) for kind in (healthy_status_s, [s for s, _ in stalled_status])]
    print(f"  `status` in s: {times[0]} while healthy, {times[1]} while all wait")
    right = f"hang: rank {job.culprit} " in incident
    print(
        f"  verdict {'right' if right else 'WRONG'}, {named_at - job.stuck_at - HANG_TIMEOUT_S:.2f} s after the timeout"
    )
    print(f"\n{healthy_status[-1][1]}\n{stalled_status[-1][1]}\n{incident}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("nodes", nargs="*", type=int, default=[200, 2048])
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(limit, 65_536), limit))
    os.environ["NCCL_SUPERVISOR_TOKEN"] = TOKEN
    for nodes in parser.parse_args().nodes:
        with tempfile.TemporaryDirectory() as state:
            command = [*SUPERVISOR, "serve", "--listen=127.0.0.1:0", f"--state-dir={state}"]
            with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
                try:
                    address = re.search(r"listening on (\S+);", daemon.stderr.readline())[1]
                    asyncio.run(measure(nodes, daemon, address))
                finally:
                    daemon.terminate()


if __name__ == "__main__":
    main()
