"""What a job's nodes have said of themselves, and the log files and GPUs that follow from it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from nccl_supervisor.proto import log_files
from nccl_supervisor.proto.transport import MAX_NODES
from nccl_supervisor.proto.v1.node_record_pb2 import LogFile, NodeRecord
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.supervisor.core.diagnosis.observed_ranks import ObservedRanks

MAX_DETAILED = 16
MAX_LOGGED_RANKS = 3  # Of one incident.
_MAX_RECORD_BYTES = 64 << 10
_MAX_BYTES = 2 << 20  # Of all records in a report.
_DETAILS = ("command", "versions", "health", "checked_at")


class Records:
    """The last record of each agent, also of those that have gone."""

    def __init__(self) -> None:
        self._whole: dict[str, NodeRecord] = {}  # By agent. The one that was heard last comes last.
        self._short: dict[str, NodeRecord] = {}
        self._unwell: set[str] = set()

    def hear(self, agent: str, record: NodeRecord) -> None:
        if record.ByteSize() > _MAX_RECORD_BYTES:
            return
        self._forget(agent)
        record.agent = agent
        self._whole[agent], self._short[agent] = record, NodeRecord.FromString(record.SerializeToString())
        for field in _DETAILS:
            self._short[agent].ClearField(field)  # type: ignore[arg-type]
        if any(check.outcome in ("warning", "failed") for check in record.health):
            self._unwell.add(agent)
        if len(self._whole) > MAX_NODES:
            self._forget(next(iter(self._whole)))

    def inherit(self, report: Report) -> None:
        for record in reversed(report.nodes):
            if record.agent not in self._whole:
                self.hear(record.agent, NodeRecord.FromString(record.SerializeToString()))

    def agent_of(self, attempt: int, rank: int) -> str:
        found = log_files.seat_of(reversed(self._short.values()), attempt, rank)
        return found[0].agent if found else ""

    def files(self, attempt: int, ranks: Sequence[int]) -> list[LogFile]:
        records = list(reversed(self._short.values()))
        return log_files.distinct(file for rank in ranks for file in log_files.files_of(records, attempt, rank))

    def gpus(self, agents: Iterable[str], ranks: ObservedRanks) -> int:
        """Of an attempt, whose members are given by place. Where NVML says nothing, a rank with NCCL has one."""
        count = 0
        for place, agent in enumerate(agents):
            own, visible = ranks.layout.ranks_of(place), self._short[agent].gpus if agent in self._short else 0
            count += min(len(own), visible) or sum(bool(ranks.seen[rank].heartbeat.error_handling) for rank in own)
        return count

    def add_to(self, report: Report) -> None:
        """The report must already have its incidents. The details go to the nodes that a reader will ask about."""
        blamed = (self.agent_of(each.attempt, each.ranks[0]) for each in reversed(report.incidents[-4:]) if each.ranks)
        wanted = itertools.chain([self.agent_of(report.attempt, 0)], blamed, sorted(self._unwell), self._whole)
        detailed = set(itertools.islice(dict.fromkeys(filter(None, wanted)), MAX_DETAILED))
        room = _MAX_BYTES
        for agent, short in reversed(self._short.items()):
            record = self._whole[agent] if agent in detailed else short
            if (room := room - record.ByteSize()) >= 0:
                report.nodes.append(record)

    def _forget(self, agent: str) -> None:
        self._whole.pop(agent, None)
        self._short.pop(agent, None)
        self._unwell.discard(agent)
