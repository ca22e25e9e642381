"""One pair check under way: its orders, their deadlines, and the trials that come of the answers.

Only a node's own word counts against a pair. A node that is lost, silent or unable to run the helper drops out, and
its pair counts as not tested.
"""

from __future__ import annotations

import itertools
import math

from nccl_supervisor.proto import timeouts
from nccl_supervisor.proto.v1.pair_check_pb2 import PairAnswer, PairOrder
from nccl_supervisor.proto.v1.supervisor_pb2 import SupervisorMessage
from nccl_supervisor.supervisor.core.diagnosis import pairs
from nccl_supervisor.supervisor.core.job.lifecycle import Lifecycle
from nccl_supervisor.supervisor.core.job.roster import Node
from nccl_supervisor.supervisor.core.wording import pair_check as words

_IDS_PER_CHECK = 8  # A check has at most five orders: one to load, three turns, and one to finish.


class PairRounds:
    """The nodes load their helpers, and then meet turn by turn. A step ends with its last answer or its deadline."""

    def __init__(self, life: Lifecycle, nodes: list[Node], now: float, *, nccl: bool) -> None:
        self.nodes = {node.agent: node for node in nodes}
        self.began_at = now
        self.round = 0  # While the helpers load.
        self.trials: list[pairs.Trial] = []
        self.dropped: dict[str, str] = {}  # By agent: why it takes no further part.
        self._life = life
        self._limit_s = timeouts.NCCL_PAIR_S if nccl else timeouts.GLOO_PAIR_S
        self._stores: dict[str, PairAnswer] = {}  # By agent.
        self._turn: pairs.Turn = []
        self._later_turns: list[pairs.Turn] = []
        self._order_id, self._deadline = life.state.attempt * _IDS_PER_CHECK + 1, now + timeouts.PAIR_LOAD_S
        for node in nodes:
            node.pair_answer = None
        self._send(list(self.nodes), PairOrder(load=PairOrder.Load(nccl=nccl)))

    def advance(self, now: float) -> bool:
        """Returns whether the check is over."""
        for agent in itertools.chain(*self._turn) if self.round else self.nodes:
            self._review(agent)
        if awaited := self._awaited():
            if now < self._deadline:
                return False
            self.dropped.update(dict.fromkeys(awaited, words.NO_ANSWER))
        self.trials += map(self._trial, self._turn)
        if turn := self._next_turn():
            self._begin(turn, now)
            return False
        self.finish()
        return True

    def finish(self) -> None:
        self._order_id += 1
        self._send(list(self.nodes), PairOrder(finish=PairOrder.Finish()))

    def _review(self, agent: str) -> None:
        node, answer = self.nodes[agent], self._answer(agent)
        if answer and answer.trouble:
            self.dropped.setdefault(agent, answer.trouble)
        elif not node.available or self._life.roster.nodes.get(agent) is not node:
            self.dropped.setdefault(agent, words.OUT_OF_REACH)
        elif answer and not self.round:
            self._stores[agent] = answer

    def _answer(self, agent: str) -> PairAnswer | None:
        answer = self.nodes[agent].pair_answer
        return answer if answer and answer.id == self._order_id else None

    def _awaited(self) -> list[str]:
        if self.round:
            asked = [agent for pair in self._turn if self.dropped.keys().isdisjoint(pair) for agent in pair]
        else:
            asked = self._taking_part()
            if len(asked) < pairs.FEWEST_NODES:
                return []
        return [agent for agent in asked if self._answer(agent) is None]

    def _taking_part(self) -> list[str]:
        return [agent for agent in self.nodes if agent not in self.dropped]

    def _trial(self, pair: pairs.Pair) -> pairs.Trial:
        answers = [answer for agent in pair if (answer := self._answer(agent))]
        if absent := [agent for agent in pair if agent in self.dropped]:
            reason = words.dropped_out(self.nodes[absent[0]].name, self.dropped[absent[0]])
            return pairs.Trial(self.round, pair, reason=reason)
        if failures := [answer.failure for answer in answers if answer.failure]:
            return pairs.Trial(self.round, pair, failed=True, reason=failures[0])
        if not all(0 < answer.all_reduce_s < math.inf for answer in answers):
            return pairs.Trial(self.round, pair, reason=words.NO_TIME)
        return pairs.Trial(self.round, pair, max(answer.all_reduce_s for answer in answers))

    def _next_turn(self) -> pairs.Turn:
        nodes = self._taking_part()
        if self.round == 0:
            self.round = 1
            return pairs.first_round(nodes) if len(nodes) >= pairs.FEWEST_NODES else []
        if self.round == 1:
            spares = {agent for agent, node in self.nodes.items() if node.last_place is None}
            self.round, self._later_turns = 2, pairs.second_round(nodes, spares, self.trials)
        return self._later_turns.pop(0) if self._later_turns else []

    def _begin(self, turn: pairs.Turn, now: float) -> None:
        self._order_id += 1
        self._turn, self._deadline = turn, now + self._limit_s + timeouts.PAIR_ANSWER_S
        for pair in turn:
            store = self._stores[pair[0]]
            for agent in pair:
                meet = PairOrder.Meet(store_host=store.store_host, store_port=store.store_port, limit_s=self._limit_s)
                meet.is_first = agent == pair[0]
                self._send([agent], PairOrder(meet=meet))

    def _send(self, agents: list[str], order: PairOrder) -> None:
        order.id, known = self._order_id, self._life.roster.nodes
        self._life.out.send([known[agent] for agent in agents if agent in known], SupervisorMessage(pair_order=order))
