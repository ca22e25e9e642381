"""Simulated workers. Each runs a program, which is a list of the steps below, and says what a real one would."""

import math
from dataclasses import dataclass, field

from nccl_supervisor.ncclext.shared.messages import rank_ranges
from nccl_supervisor.proto.v1 import observation_pb2 as pb


@dataclass(frozen=True)
class Enter:
    """A collective, which ends when every member has entered the same one."""

    op: str = "all_reduce"
    group: str = "0"
    size: int = 8
    blocked: str = "YES"  # "NO": it sleeps beside the collective.
    never_ends: bool = False
    spins: bool = True  # On NCCL, as a rank does that waits for its GPU.
    recorded_as: str = ""  # A wrong operation that returns all the same, as it may on NCCL.
    returns: bool = False  # At once, whatever the other members do.
    entry: dict = field(default_factory=dict)  # More fields of its entry.
    look: dict = field(default_factory=dict)  # More fields of the rank's looks meanwhile.


@dataclass(frozen=True)
class Stay:
    """Time spent outside collectives. `flags` are true in the observation meanwhile, such as "stopped"."""

    seconds: float = math.inf
    working: bool = False
    doing: str = "OTHER"
    flags: tuple = ()
    line: int = 41
    wakes_every_s: float = math.inf  # It works for the last second of each such period, as a rank does that polls.
    writes: bool = False  # Its work includes the disk.
    phase: str = "TRAINING"
    call: str = ""  # The kind of call into torch.distributed that it stands in, such as "DESTROY".
    launched: int | None = None  # Its count of collectives, if CUDA graphs replay them.
    look: dict = field(default_factory=dict)  # More fields of the rank's looks meanwhile.
    stuck_on_storage: bool = False


@dataclass(frozen=True)
class Die:
    """The end of the process, with an exception if there is an `error`."""

    status: int = -9
    error: str = ""
    origin: str = "OWN"
    last_words: bool = False
    type: str = "Error"
    line: int = 7


def work(seconds=math.inf):
    return Stay(seconds, working=True)


def _syncs_after_replay(step):
    return isinstance(step, Stay) and step.doing == "GPU_SYNC" and step.launched is not None


@dataclass
class Worker:
    """One rank's program, and how far it has come."""

    rank: int
    program: list
    since: float  # When it began its current step.
    issued: dict = field(default_factory=dict)
    entries: list = field(default_factory=list)
    entered: bool = False
    death: Die | None = None
    launched: int | None = None
    dumped_line: int | None = None  # Its agent keeps a dump until the worker speaks again.

    @property
    def step(self):
        return None if self.death else self.program[0] if self.program else Die(0, last_words=True)


class World:
    """The workers of one attempt. On Gloo a rank fails as soon as a member of its collective is dead."""

    def __init__(self, programs, groups, backend, group_timeout_s, facts, now):
        self.workers = {rank: Worker(rank, list(program), now) for rank, program in enumerate(programs)}
        self.groups = {"0": list(self.workers), **groups}
        self.backend = backend
        self.facts = facts
        self.group_timeout_s = group_timeout_s

    def advance(self, now, running):
        """Only the ranks in `running` take steps."""
        while any([self._take_step(self.workers[rank], now, running) for rank in running]):  # noqa: C419
            pass

    def _take_step(self, worker, now, running):
        step = worker.step
        worker.launched = getattr(step, "launched", None) or worker.launched
        if isinstance(step, Die):
            worker.death, worker.since = step, now
        elif isinstance(step, Stay) and now - worker.since >= step.seconds:
            self._next(worker, now)
        elif isinstance(step, Enter) and not worker.entered:
            worker.entered, worker.issued[step.group] = True, worker.issued.get(step.group, 0) + 1
            worker.entries.append((step, worker.issued[step.group]))
        elif isinstance(step, Enter) and step.returns:
            self._next(worker, now)
        elif isinstance(step, Enter):
            members = [self.workers[rank] for rank in self.groups[step.group]]
            if self.backend == "gloo" and any(each.death for each in members):
                worker.program[0] = Die(1, "Connection closed by peer", "CONNECTION")
            elif all(self._joins(each, step) and each.rank in running for each in members):
                for each in members:
                    self._next(each, now)
            else:
                return False
        else:
            return False
        return True

    @staticmethod
    def _joins(worker, step):
        own = worker.step
        alike = (
            worker.entered
            and isinstance(own, Enter)
            and (own.op, own.group, own.size) == (step.op, step.group, step.size)
        )
        return alike and not own.never_ends

    @staticmethod
    def _next(worker, now):
        worker.program.pop(0)
        worker.entered, worker.since = False, now
        if "silent" not in getattr(worker.step, "flags", ()):
            worker.dumped_line = None

    def dump_stacks(self, ranks):
        """What a deep look does to the silent ones among these ranks. Returns those."""
        flags = {rank: getattr(self.workers[rank].step, "flags", ()) for rank in ranks}
        dumped = [rank for rank in ranks if "silent" in flags[rank] and "stopped" not in flags[rank]]
        for rank in dumped:
            self.workers[rank].dumped_line = self.workers[rank].step.line
        return dumped

    def observe(self, rank, now, look_id=None):
        worker = self.workers[rank]
        step, death, age_s = worker.step, worker.death, now - worker.since
        in_call = "call" in getattr(step, "look", {})
        waiting = (isinstance(step, Enter) or in_call or _syncs_after_replay(step)) and age_s >= 1
        beat = {"phase": "TRAINING", "collectives": len(worker.entries), "still_s": age_s, "seems_waiting": waiting}
        beat["phase"] = getattr(step, "phase", "TRAINING")
        beat["in_debugger"] = getattr(step, "doing", "") == "DEBUGGING"
        facts = self.facts | {"heartbeat": beat | self.facts.get("heartbeat", {})}
        seen = pb.RankObservation(rank=rank, pid=1000 + rank, **facts)
        if death:
            seen.exit.status, seen.ended_s = death.status, age_s
            if death.error or death.last_words:
                seen.look.MergeFrom(self._look(worker, 0, 0))
                seen.look.ending.SetInParent()
            if death.error:
                site = pb.Frame(file="train.py", line=death.line, function="step")
                seen.look.error.MergeFrom(
                    pb.Error(type=death.type, message=death.error, origin=death.origin, site=site)
                )
            return seen
        for flag in getattr(step, "flags", ()):
            setattr(seen, flag, True)
        if beat["phase"] == "ENDED":
            seen.ended_s = age_s
        if worker.dumped_line is not None:
            seen.dumped_site.MergeFrom(pb.Frame(file="data.py", line=worker.dumped_line, function="fetch"))
        if age_s >= 2:
            seen.activity.MergeFrom(self._activity(step, age_s))
        if look_id is not None and not seen.silent:
            seen.look.MergeFrom(self._look(worker, look_id, age_s))
        return seen

    def _activity(self, step, age_s):
        if not isinstance(step, Stay):
            spins = self.backend == "nccl" and getattr(step, "spins", True)
            return pb.Activity(idle_s=0 if spins else age_s, cpu=spins, network_idle_s=age_s)
        if step.stuck_on_storage:
            return pb.Activity(disk=True, still_s=age_s, network_idle_s=age_s)
        idle_s = age_s % step.wakes_every_s
        working = step.working or idle_s >= step.wakes_every_s - 1
        return pb.Activity(
            idle_s=0 if working else idle_s, cpu=working, disk=working and step.writes, network_idle_s=age_s
        )

    def ras_answer(self, node, answering):
        answer = pb.RasAnswer(node=node, unresponsive=sorted(self.workers.keys() - answering))
        for name, members in self.groups.items():
            counts = {rank: self.workers[rank].issued.get(name, 0) for rank in members if rank in answering}
            ahead = [rank for rank, count in counts.items() if count == max(counts.values())]
            if behind := list(set(members).difference(ahead)):
                sides = {"ahead": rank_ranges(ahead), "behind": rank_ranges(behind)}
                answer.lags.add(communicator=name, op="all_reduce", count=max(counts.values()), **sides)
        return answer

    def _look(self, worker, look_id, age_s):
        step = worker.step
        look = pb.Look(id=look_id, parked_s=age_s, doing=getattr(step, "doing", "OTHER"))
        if isinstance(step, Enter):
            look.blocked = pb.Look.Blocked.Value(step.blocked)
            look.site.MergeFrom(pb.Frame(file="train.py", line=88, function="main", source="loss.backward()"))
        elif step:
            line = getattr(step, "line", 1)
            look.site.MergeFrom(pb.Frame(file="data.py", line=line, function="fetch", source="self.ready.wait()"))
            look.blocked = pb.Look.YES if _syncs_after_replay(step) else look.blocked
            if kind := getattr(step, "call", ""):
                look.call.MergeFrom(pb.Call(kind=kind, group="0"))
        look.MergeFrom(pb.Look(**getattr(step, "look", {})))
        for name, members in self.groups.items():
            if worker.rank in members:
                facts = {"issued": worker.issued.get(name, 0), "timeout_s": self.group_timeout_s, "creation": 1}
                facts["launched"] = worker.launched
                look.groups.add(backend=self.backend, name=name, members=rank_ranges(members), **facts)
        if self.facts.get("blind_spots"):
            return look
        for entry, seq in worker.entries[-8:]:
            inputs = [{"sizes": [entry.size], "dtype": "Float"}]
            look.collectives.add(
                backend=self.backend,
                group=entry.group,
                seq=seq,
                op=entry.recorded_as or entry.op,
                inputs=inputs,
                state="FINISHED",
                **entry.entry,
            )
        if worker.entered and isinstance(step, Enter):
            look.collectives[-1].state = pb.Collective.RUNNING
        return look
