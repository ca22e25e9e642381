"""A job whose workers another launcher starts. The agents' part is scripted here, message by message."""

import itertools

import pytest

from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.observation_pb2 import Exit, Heartbeat, RankObservation
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.supervisor.core.events import Heard, Lost, Ordered, RefusedError, Send, Tick
from nccl_supervisor.supervisor.core.job.job import Job
from support.cluster import named


class Story:
    def __init__(self, *nodes):
        self.spec = pb.JobSpec(id="1", name="job", escorted=True, min_nodes=1, max_nodes=99, shutdown_timeout_s=30)
        self.spec.node_timeout_s = 30
        self.now, self.job, self.heard = 0.0, Job(self.spec, 1, 0.0, 0.0), {}
        self._serials = itertools.count(1)
        for node in nodes:
            self.join(node)

    def join(self, node):
        self.heard[node] = []
        self.say(node, hello=pb.Hello(job=self.spec, agent_id=node, node=node, workers=1))

    def handle(self, event):
        for action in self.job.handle(event, self.now):
            if isinstance(action, Send):
                self.heard[action.agent].append(action.message)

    def say(self, node, **body):
        attempts = [message.attempt for message in self.heard[node] if message.HasField("start")]
        self.handle(Heard(node, pb.AgentMessage(attempt=attempts[-1] if attempts else None, **body)))

    def offer(self, node, ranks, world_size, store_port=1, max_restarts=1):
        offer = pb.Offer(first_rank=ranks[0], workers=len(ranks), world_size=world_size, store_port=store_port)
        offer.max_restarts = max_restarts
        self.say(node, ready=pb.Ready(offer=offer))

    def observe(self, node, rank, status=None, **fields):
        exit = None if status is None else Exit(status=status)
        seen = RankObservation(rank=rank, pid=1, heartbeat=Heartbeat(phase="TRAINING"), exit=exit, **fields)
        self.say(node, observations=pb.Observations(ranks=[seen], serial=next(self._serials)))

    def wait(self, seconds):
        for _ in range(seconds * 2):
            self.now += 0.5
            self.handle(Tick())

    def last(self, node, kind):
        return next((getattr(each, kind) for each in reversed(self.heard[node]) if each.HasField(kind)), None)

    @property
    def report(self):
        return self.job.report(self.now)


def two_nodes(**offer):
    story = Story("a", "b")
    story.offer("a", [0], 2, **offer)
    story.offer("b", [1], 2, **offer)
    return story


def test_an_attempt_begins_when_the_offers_make_a_world_even_of_unequal_nodes():
    story = Story("a", "b", "stale")
    story.offer("b", [1, 2, 3], 4)
    story.offer("stale", [0], 4, store_port=7)
    story.wait(15)
    assert story.last("b", "start") is None
    assert "the same --supervisor and --job" in story.last("b", "notice").text

    story.offer("a", [0], 4)
    assert [rank.node for rank in story.report.ranks] == ["a", "b", "b", "b"]
    assert (story.last("b", "start").first_rank, story.last("stale", "start")) == (1, None)


def test_a_node_whose_launcher_ends_early_is_told_so_before_it_goes():
    story = two_nodes()
    story.observe("a", 0, 0)
    story.say("a", leaving=pb.Leaving())
    story.wait(3)

    notice, end = story.heard["a"][-2:]
    assert (notice.notice.text, end.HasField("end")) == ("the launcher on a has ended", True)
    assert story.last("b", "notice").text == "the launcher on a has ended"


def test_a_fault_ends_the_attempt_but_never_the_job():
    story = two_nodes(max_restarts=0)
    story.observe("b", 1, -9)
    story.wait(8)
    for node in "ab":
        story.say(node, fenced=pb.Fenced())
    assert story.last("a", "teardown").abort
    for node in "ab":
        story.say(node, ready=pb.Ready())
    story.wait(1000)
    assert (named(story.report.incidents[0]), story.report.state) == (("crash", [1]), Report.WAITING)

    for node in "ab":
        story.say(node, leaving=pb.Leaving(exit_status=3))
    assert (story.report.state, story.report.exit_status) == (Report.FAILED, 3)


def test_workers_that_their_launcher_stops_are_no_incident():
    story = two_nodes()
    story.observe("a", 0, -15, signalled=True)
    story.observe("b", 1, 1)
    story.wait(20)

    assert (story.last("b", "stop").signal, story.last("b", "fence"), list(story.report.incidents)) == (0, None, [])


def test_a_signal_that_is_ignored_stops_nobody_and_hides_no_later_fault():
    story = two_nodes()
    story.observe("a", 0, signalled=True)
    story.wait(100)
    assert story.last("b", "stop") is None

    story.observe("b", 1, -11)
    story.wait(8)
    assert named(story.report.incidents[0]) == ("crash", [1])


def test_a_node_whose_ranks_are_done_may_go_while_the_others_train():
    story = two_nodes()
    story.observe("a", 0, 0)
    story.say("a", leaving=pb.Leaving(exit_status=0))
    story.wait(3)
    assert (story.last("a", "end") is not None, story.last("b", "teardown")) == (True, None)

    story.observe("b", 1, 0)
    story.say("b", ready=pb.Ready())
    story.say("b", leaving=pb.Leaving(exit_status=0))
    assert story.report.state == Report.SUCCEEDED


def test_new_pods_take_over_when_every_old_one_is_lost():
    story = two_nodes()
    for old, new, rank in [("a", "c", 0), ("b", "d", 1)]:
        story.join(new)
        story.handle(Lost(old))
        story.offer(new, [rank], 2)

    assert (story.report.attempt, [rank.node for rank in story.report.ranks]) == (1, ["c", "d"])


def test_a_stop_that_no_node_heard_still_holds_when_one_returns_to_a_job_that_was_given_up():
    story = two_nodes()
    start = story.last("a", "start")
    for node in "ab":
        story.handle(Lost(node))
    story.handle(Ordered(pb.ControlRequest(command="STOP")))
    story.wait(40)
    assert (story.report.ending_cause, story.last("a", "stop")) == (Report.ALL_NODES_LOST, None)

    story.say("a", hello=pb.Hello(job=story.spec, agent_id="a", workers=1, joined=True, start=start, keeps_state=True))
    story.wait(4)
    assert story.last("a", "stop").signal == 15


def test_a_restart_that_would_end_the_job_is_refused():
    with pytest.raises(RefusedError, match="no restart left"):
        two_nodes(max_restarts=0).handle(Ordered(pb.ControlRequest(command="RESTART")))


def test_run_and_agent_do_not_share_a_job():
    story = Story("a")
    story.spec = pb.JobSpec(id="2", name="job", min_nodes=1, max_nodes=1)
    with pytest.raises(RefusedError, match="runs under `supervisor agent`"):
        story.join("b")
