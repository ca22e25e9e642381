"""A job whose agents speak real gRPC to a real supervisor, and whose workers are made up. It starts in no time."""

import contextlib
import itertools
import queue
import threading
import time

import grpc

from nccl_supervisor.proto.transport import Endpoint
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.observation_pb2 import Look, RankObservation
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.proto.v1.supervisor_pb2_grpc import SupervisorStub
from support.sandbox import wait_for

BACKWARD = {"file": "train.py", "line": 88, "function": "main", "source": "loss.backward()"}
FETCH = {"file": "data.py", "line": 41, "function": "fetch", "source": "self.ready.wait()"}
_NEXT_SEQ = 93


class ScriptedJob:
    """Trains until told otherwise. A fault lasts for one attempt."""

    def __init__(self, address, token, name, *, nodes=2, workers=2, inherited=(), **settings):
        """The agents' greetings bring the `inherited` incidents, as they do after a takeover."""
        usual = {"max_restarts": 3, "hang_timeout_s": 3600, "node_timeout_s": 3600, "join_timeout_s": 3600}
        self.spec = pb.JobSpec(id=f"{name}-id", name=name, min_nodes=nodes, max_nodes=nodes, **usual | settings)
        self._kept = Report(id=self.spec.id, started_at=time.time(), incidents=inherited)
        self.workers, self.size = workers, nodes * workers
        self.attempt, self.looks, self.exit_status = -1, 0, None
        self._stuck = self._raised = None
        self._finished = False
        self.blind_spots = []  # Of every rank.
        self.facts = {}  # By rank: fields of its observations, in place of the usual ones.
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._serials = itertools.count(1)
        self._endpoint = Endpoint(address, token)
        self._channel = self._endpoint.channel(grpc)
        self._outboxes = [queue.SimpleQueue() for _ in range(nodes)]
        self._running = {}  # The attempt of each node that has workers.
        for node in range(nodes):
            threading.Thread(target=self._obey, args=[node], daemon=True).start()
        threading.Thread(target=self._beat, daemon=True).start()
        self.wait_for_attempt(0)

    def wait_for_attempt(self, attempt):
        wait_for(lambda: list(self._running.values()) == [attempt] * len(self._outboxes), f"attempt {attempt}")

    def hang(self, rank):
        self._stuck = rank, time.monotonic() - 2

    def every_rank(self, **facts):
        self.facts = dict.fromkeys(range(self.size), facts)

    def crash(self, rank, message):
        """Returns once the job has restarted or ended."""
        attempt, self._raised = self.attempt, (rank, message)
        wait_for(lambda: self.attempt > attempt or self.exit_status is not None, "the crash to be acted on")

    def finish(self):
        self._finished = True
        wait_for(lambda: self.exit_status is not None, "the job's end")

    def close(self):
        self._closed.set()
        for outbox in self._outboxes:
            outbox.put(None)
        self._channel.close()

    def _obey(self, node):
        outbox, name = self._outboxes[node], f"node-{node}"
        hello = pb.Hello(job=self.spec, agent_id=name, node=name, workers=self.workers, node_rank=node)
        hello.report.CopyFrom(self._kept)
        outbox.put(pb.AgentMessage(hello=hello))
        outbox.put(pb.AgentMessage(ready=pb.Ready()))
        with contextlib.suppress(grpc.RpcError):
            for order in SupervisorStub(self._channel).Attach(iter(outbox.get, None), metadata=self._endpoint.metadata):
                with self._lock:
                    self._answer(node, order)

    def _answer(self, node, order):
        kind = order.WhichOneof("body")
        if kind == "start":
            if order.attempt > self.attempt:
                self._stuck = self._raised = None
                self.attempt = order.attempt
            self._running[node] = order.attempt
            self._report(node)
        elif kind == "look" and node in self._running:
            self.looks += 1
            self._report(node, order.look.id)
        elif kind == "fence":
            self._outboxes[node].put(pb.AgentMessage(attempt=order.attempt, fenced=pb.Fenced()))
        elif kind in ("teardown", "stop"):
            self._running.pop(node, None)
            self._outboxes[node].put(pb.AgentMessage(attempt=order.attempt, ready=pb.Ready()))
        elif kind == "end":
            self.exit_status = order.end.exit_status

    def _beat(self):
        while not self._closed.wait(max(0.05, self.size / 10_000)):
            with self._lock:
                for node in self._running:
                    self._report(node)

    def _report(self, node, look_id=0):
        ranks = [self._observe(rank, look_id) for rank in range(node * self.workers, (node + 1) * self.workers)]
        observations = pb.Observations(ranks=ranks, look_id=look_id, serial=next(self._serials))
        self._outboxes[node].put(pb.AgentMessage(attempt=self._running[node], observations=observations))

    def _observe(self, rank, look_id):
        culprit, since = self._stuck or (None, time.monotonic())
        still_s, waits = time.monotonic() - since, culprit not in (None, rank)
        heartbeat = {"phase": "TRAINING", "collectives": _NEXT_SEQ, "still_s": still_s, "seems_waiting": waits}
        seen = RankObservation(rank=rank, pid=4000 + rank, heartbeat=heartbeat, activity={"idle_s": still_s})
        seen.collectives_per_s = 0 if self._stuck else 5
        seen.blind_spots.extend(self.blind_spots)
        for name, value in self.facts.get(rank, {}).items():
            seen.ClearField(name)
            seen.MergeFrom(RankObservation(**{name: value}))
        if look_id and not seen.silent:
            seen.look.CopyFrom(self._look(look_id, FETCH if rank == culprit else BACKWARD, still_s, waits))
        if self._raised and self._raised[0] == rank:
            message = self._raised[1]
            traceback = f'Traceback (most recent call last):\n  File "data.py", line 41\nValueError: {message}'
            error = {"type": "ValueError", "message": message, "traceback": traceback, "site": FETCH}
            seen.MergeFrom(RankObservation(look={"error": error}, exit={"status": 1}, ended_s=0))
        elif self._finished:
            seen.MergeFrom(RankObservation(exit={"status": 0}, ended_s=0))
        return seen

    def _look(self, look_id, site, still_s, waits):
        issued = _NEXT_SEQ if waits else _NEXT_SEQ - 1
        look = Look(id=look_id, parked_s=still_s, blocked="YES" if waits else "NO", site=site)
        look.stacks.add(thread="MainThread", frames=[site])
        members = [{"start": 0, "stop": self.size, "step": 1}]
        look.groups.add(backend="nccl", name="0", members=members, creation=1, timeout_s=7200, issued=issued)
        for seq in (issued - 1, issued):
            state, inputs = "RUNNING" if seq == _NEXT_SEQ else "FINISHED", [{"sizes": [1024], "dtype": "Float"}]
            look.collectives.add(backend="nccl", group="0", seq=seq, op="all_reduce", inputs=inputs, state=state)
        return look
