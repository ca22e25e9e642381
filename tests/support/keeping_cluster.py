"""The simulated cluster, with a script that calls keep(). A part is only its name, and every copy takes no time."""

from nccl_supervisor.agent.core import events
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.keep_dir_pb2 import DiskAnswer
from nccl_supervisor.proto.v1.keeping_pb2 import (
    Holding,
    KeepOrder,
    NodeKeeping,
    Part,
    Peer,
    RankKeeping,
    Snapshot,
    WrittenStep,
)
from support.cluster import Cluster
from support.simulated_node import SimulatedNode
from support.world import Enter, work

STEP_TICKS = 5
FOR_LONG = {"rest": [Enter(), work(1)] * 2000}


class SharedFolder:
    """Each step has its files, by id. `trouble` is what writes fail with, and with `hangs` nothing answers."""

    def __init__(self):
        self.files, self.manifests, self.retired, self.trouble, self.hangs = {}, {}, set(), "", False
        self.parents = []

    @property
    def steps(self):
        return [step for _, step in sorted(self.manifests.items())]

    def obey(self, order, held):
        answer, files = DiskAnswer(id=order.id), self.files.setdefault(order.step.id, set())
        if order.HasField("list"):
            self.retired |= {each for each in self.manifests if each <= order.list.retire_up_to}
            for spoiled in order.list.retire:
                self.retired |= {each for each in self.manifests if spoiled.above < each <= spoiled.up_to}
            resumable = sorted(self.manifests.keys() - self.retired, reverse=True)
            answer.steps.extend(WrittenStep(id=each, step=self.manifests[each]) for each in resumable)
        elif order.HasField("write"):
            digests = {part.digest for part in order.write.parts}
            assert not digests & files, "a replica is written twice"
            answer.trouble = self.trouble or ("" if digests <= held else "the step has left the memory")
            files |= set() if answer.trouble else digests
        elif order.HasField("commit"):
            digests = {part.digest for rank in order.commit.ranks for part in rank.parts}
            assert digests == files, "a manifest is written before its files"
            assert {digest.split()[0] for digest in digests} == {str(order.step.step)}, "a manifest mixes steps"
            self.manifests[order.step.id] = order.step.step
            self.parents.append(order.commit.parent_id)
        elif order.step.id not in self.manifests:
            files.clear()
        return answer


class KeepingNode(SimulatedNode):
    def __init__(self, cluster, name, **hello):
        self.rooms, self.copies, self.said, self.told = {}, [], {}, NodeKeeping(peer=Peer(agent=name, node=name))
        self.take, self.last_order, self.is_parked, self.gives = None, KeepOrder(), False, True
        super().__init__(cluster, name, **hello)

    @property
    def holdings(self):
        own = [Holding(rank=rank, snapshot=each) for rank, room in self.rooms.items() for each in room]
        return own + self.copies

    @property
    def digests(self):
        return {part.digest for each in self.holdings for part in each.snapshot.parts[-each.only_private :]}

    @property
    def is_training(self):
        return self.running and not self.is_parked and all(own.stage == own.READY for own in self.said.values())

    def leave(self, **why):
        self.handle(events.MustLeave(pb.Leaving(**why), keeps_steps=True))

    def obey(self, message):
        super().obey(message)
        if message.HasField("keep") and self.running and message.attempt == self.state.attempt:
            self._obey_keep(message.keep)
        elif message.HasField("disk") and not self.cluster.folder.hangs:
            self.handle(events.DiskAnswered(self.cluster.folder.obey(message.disk, self.digests)))
        elif message.HasField("forget") and not self.running:
            self.rooms, self.copies = {}, []
            self._tell()

    def report(self, look_id=None):
        observations = [self.world.observe(rank, self.cluster.now, look_id) for rank in self.ranks]
        for seen in observations:
            seen.keeping.MergeFrom(self.said[seen.rank])
            seen.keeping.held.extend(self.rooms.get(seen.rank, ()))
        checks, self.checks = self.checks, []
        self.handle(events.Observed(observations, checks=checks))

    def commit(self):
        for rank, own in self.said.items():
            own.first_step, own.step, own.step_s, own.cost_s = own.first_step, own.step + 1, 0.5, 0.001
            if (take := self.take) and own.step >= take.step:
                own.answered, own.late = take.id, own.step > take.step
                if not own.late:
                    self._seal(rank, take)
        if self.take and own.answered == self.take.id:
            self.take = None
        self.report()

    def _seal(self, rank, take):
        kind, shard = (Part.SHARDS, rank % self.cluster.shards) if self.cluster.shards > 1 else (Part.WEIGHTS, 0)
        model = Part(kind=kind, name="model", size=100, digest=f"{take.step} shard {shard}")
        private = Part(kind=Part.PRIVATE, name="private", size=1, digest=f"{take.step} rank {rank}")
        snapshot = Snapshot(id=take.id, step=take.step, world_size=self.start.world_size, parts=[model, private])
        snapshot.replica_sums.add(replicas=7, sum=self.cluster.replica_sum(rank, take.step, self.state.attempt))
        self.rooms.setdefault(rank, []).append(snapshot)
        if (neighbour := self.cluster.agents.get(take.neighbour.agent)) and neighbour.alive:
            neighbour.copies.append(Holding(rank=rank, snapshot=snapshot, only_private=True))
        self.is_parked = take.is_last

    def _obey_keep(self, order):
        if order.id <= self.last_order.id:
            return
        checked, self.last_order, self.is_parked = self.last_order, order, False
        self.take = order if order.kind == KeepOrder.TAKE else None
        if order.kind == KeepOrder.CHECK:
            self._check(order)
        else:
            self.rooms = {r: [each for each in self.rooms.get(r, ()) if each.id == order.snapshot] for r in self.ranks}
            self.copies = [each for each in self.copies if each.snapshot.id in (order.snapshot, order.id)]
        for own in self.said.values():
            own.order, own.answered = order.id, own.answered if self.take else order.id
            if order.is_last and own.step >= order.step:
                own.answered, own.late, self.take = order.id, True, None
            if order.kind == KeepOrder.RESTORE and own.stage == own.AGREEING:
                own.stage, own.step = own.READY, checked.step if order.snapshot else 0
                self.cluster.begun.setdefault(self.start.id, set()).add(own.step)
                if order.snapshot:
                    assert own.checked == order.snapshot, "a step is restored that was not checked"
                    own.restored, own.first_step = True, own.step
                    own.resized, own.from_keep_dir = checked.resized, checked.from_keep_dir
        self.report()

    def _check(self, order):
        failed = ""
        for source in order.sources:
            giver = self.cluster.agents[source.peer.agent]
            failed = failed or (
                "" if giver.alive and giver.gives and set(source.digests) <= giver.digests else giver.name
            )
        for wanted in () if failed or order.resized else order.wanted:
            self.rooms[wanted.rank] = [wanted.snapshot]
        for rank, own in self.said.items():
            is_here = any(each.id == order.snapshot for each in self.rooms.get(rank, ()))
            is_damaged = order.from_keep_dir and order.step in self.cluster.damaged_steps and rank == 0
            own.checked = order.snapshot * (
                not failed and not is_damaged and (is_here or order.resized or order.from_keep_dir)
            )
            if is_damaged:
                own.refused, own.refusal = order.snapshot, "a file does not match its checksum"
        if order.wanted:
            self.told.done_order, self.told.failed_agent = order.id, failed
            self.told.failure = f"{failed} did not give it" if failed else ""
            self._tell()

    def _tell(self):
        told = NodeKeeping(holdings=self.holdings)
        told.MergeFrom(self.told)
        self.handle(events.KeptChanged(told))

    def _start_workers(self, attempt, start):
        ranks = range(start.first_rank, start.first_rank + self.cluster.workers)
        self.said = {rank: RankKeeping(stage=RankKeeping.AGREEING) for rank in ranks}
        self.take, self.is_parked = None, False
        super()._start_workers(attempt, start)
        self._tell()

    def _end_workers(self, how, **options):
        self._tell()
        super()._end_workers(how, **options)


class KeepingCluster(Cluster):
    """Each rank holds one of `shards` parts of the model. `begun` has the first steps of the ranks of each attempt."""

    def __init__(self, *attempts, shards=1, folder=None, **settings):
        self.shards, self.folder, self.begun, self.damaged_steps = shards, folder or SharedFolder(), {}, set()
        self.replica_sum = lambda rank, step, attempt: 0
        settings = {"ranks": 2, "nodes": 2, "max_restarts": 3, "max_backoff_s": 0, "node_timeout_s": 3} | settings
        super().__init__(*attempts, *[FOR_LONG] * 20, **settings)

    def add_node(self, letter=None, **hello):
        name = f"node-{letter or chr(97 + len(self.agents))}"
        self.agents[name] = KeepingNode(self, name, **self._hello | hello)
        self.agents[name].connect()
        return self.agents[name]

    @property
    def step(self):
        return self.report.keeping.step

    def resumption(self, attempt, within_s=60):
        """The log's words for it."""

        def lines():
            said = (line for agent in self.agents.values() for line in agent.notices)
            return [line for line in said if line.startswith(f"attempt {attempt} resumed ")]

        self.run(within_s, until=lines)
        assert lines(), [agent.notices for agent in self.agents.values()]
        return lines()[0].removeprefix(f"attempt {attempt} resumed ")

    def _tick(self):
        super()._tick()
        for start_id in self.worlds if self._ticks % STEP_TICKS == 0 else ():
            training = [each for each in self.agents.values() if each.is_training and each.start.id == start_id]
            for agent in training if training and len(training) == training[0].start.nodes else ():
                agent.commit()
        assert all(len(steps) == 1 for steps in self.begun.values()), "the ranks of an attempt began at different steps"
