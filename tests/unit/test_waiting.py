"""What a worker reads from a thread that waits. Each test has a real thread stand in a real wait."""

import asyncio
import concurrent.futures
import contextlib
import multiprocessing
import os
import queue
import socket
import subprocess
import sys
import threading
import time

import pytest

from nccl_supervisor.agent.workers import dumps
from nccl_supervisor.ncclext.observe import pending_save, polling, source, waiting
from nccl_supervisor.ncclext.shared import frames, reading
from nccl_supervisor.proto.text import site_text
from nccl_supervisor.proto.v1.observation_pb2 import Frame
from support.sandbox import wait_for


@contextlib.contextmanager
def standing_in(function, innermost, release):
    """Yields the thread, once the innermost of its frames is that of a function with this name."""
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    wait_for(lambda: frame_of(thread).f_code.co_name == innermost, f"the thread to reach {innermost}")
    try:
        yield thread
    finally:
        release()
        thread.join()


def frame_of(thread):
    return sys._current_frames()[thread.ident]


@pytest.fixture
def sockets():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield ours, theirs


@pytest.mark.parametrize("asks", [True, False])
def test_an_event_loop_is_in_a_network_call_only_while_it_watches_a_socket(sockets, asks):
    loop = asyncio.new_event_loop()
    sockets[0].setblocking(False)
    task = loop.create_task(loop.sock_recv(sockets[0], 1) if asks else asyncio.Event().wait())
    started = threading.Event()
    loop.call_soon(started.set)

    def stop():
        loop.call_soon_threadsafe(task.cancel)

    with standing_in(lambda: loop.run_until_complete(asyncio.wait([task])), "select", stop) as thread:
        wait_for(lambda: started.is_set() and frame_of(thread).f_code.co_name == "select", "the loop to wait")
        assert waiting.awaits_a_socket(frame_of(thread)) == asks
    loop.close()


def test_a_bare_recv_is_a_network_call(sockets):
    def ask():
        sockets[0].recv(1)

    with standing_in(ask, "ask", sockets[1].close) as thread:
        wait_for(lambda: reading.doing(frames.steps(frame_of(thread)), on_gpu=False) == "NETWORK_CALL", "the call")


@pytest.mark.parametrize("timeout", [None, 300])
def test_the_limit_of_a_wait_in_the_standard_library(timeout):
    items, future = queue.Queue(), concurrent.futures.Future()
    for wait, release in [(items.get, lambda: items.put(1)), (future.result, lambda: future.set_result(1))]:
        with standing_in(lambda wait=wait: wait(timeout=timeout), "wait", release) as thread:
            assert waiting.limit_s(frame_of(thread), None) == timeout


@pytest.mark.parametrize("timeout", [None, 300])
def test_the_limit_of_a_wait_for_another_process(timeout):
    items, (reader, writer) = multiprocessing.Queue(), multiprocessing.Pipe()
    child = subprocess.Popen(["sleep", "600"], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    waits = [(child.communicate, child.kill), (reader.poll, lambda: writer.send(1))]
    for wait, release in waits + ([(items.get, lambda: items.put(1))] if timeout else []):
        with standing_in(lambda wait=wait: wait(timeout=timeout), "select", release) as thread:
            assert waiting.limit_s(frame_of(thread), None) == pytest.approx(timeout, abs=10)


def test_an_event_loops_next_timer_is_no_limit():
    loop = asyncio.new_event_loop()
    loop.call_later(300, print)
    with standing_in(loop.run_forever, "select", lambda: loop.call_soon_threadsafe(loop.stop)) as thread:
        assert waiting.limit_s(frame_of(thread), None) is None
    loop.close()


class Handle:
    """Its `wait` has no frame, like that of torch's handles and stores."""

    def __init__(self):
        self.items = queue.SimpleQueue()
        self.wait = self.items.get


def waits_for_ever(work):
    work.wait()


def waits_with_a_timeout(work):
    work.wait(timeout=300)


def waits_for_a_key(store):
    store.wait(["key"])


def waits_for_a_key_with_a_timeout(store):
    store.wait(["key"], 300)


@pytest.mark.parametrize(
    ("function", "limit_s"),
    [(waits_for_ever, None), (waits_with_a_timeout, 0), (waits_for_a_key, None), (waits_for_a_key_with_a_timeout, 0)],
)
def test_a_timeout_that_is_passed_to_native_code_is_known_to_exist(function, limit_s):
    handle = Handle()
    with standing_in(lambda: function(handle), function.__name__, lambda: handle.items.put(1)) as thread:
        wait_for(lambda: reading.waits_on_handle(frames.step(frame_of(thread))), "the wait")
        assert waiting.limit_s(frame_of(thread), None) == limit_s


@pytest.mark.parametrize(
    ("timeout", "limit_s"),
    [
        ("datetime.timedelta(hours=2)", 7200),
        ("timedelta(1, seconds=0.5)", 86400.5),
        ("timedelta(minutes=patience)", 0),
        ("timedelta(**patience)", 0),
        ("patience", 0),
        ("None", None),
    ],
)
def test_a_timeout_that_is_spelled_out_is_read(tmp_path, timeout, limit_s):
    (script := tmp_path / "train.py").write_text(f"store.wait(['ready'], {timeout})\n")

    assert source.timeout_s(str(script), 1, "wait", 1) == limit_s


def nap():
    time.sleep(0.01)


def polls_for_a_file(over):
    while not os.path.exists("/never") and not over:
        time.sleep(0.01)


def retries_with_a_helper(over):
    while not over:
        try:
            os.stat("/never")
        except FileNotFoundError:
            nap()


def only_sleeps(over):
    while not over:
        time.sleep(0.01 * len([1]))


def only_naps(over):
    while not over:
        nap()


def sleeps_once_in_a_loop(over):
    while not os.path.exists("/never") and not over:
        over.woken.wait()


class Over:
    def __init__(self):
        self.woken = threading.Event()

    def __bool__(self):
        return self.woken.is_set()


@pytest.mark.parametrize(
    ("function", "innermost", "polls"),
    [
        (polls_for_a_file, "polls_for_a_file", True),
        (retries_with_a_helper, "nap", True),
        (only_sleeps, "only_sleeps", False),
        (only_naps, "nap", False),
        (sleeps_once_in_a_loop, "wait", False),
    ],
)
def test_a_thread_polls_if_it_wakes_and_its_loop_checks_something(function, innermost, polls):
    over = Over()
    with standing_in(lambda: function(over), innermost, over.woken.set) as thread:
        watch, looks = polling.Polling(thread), []

        def looked_enough():
            looks.append(watch.look(frames.steps(frame_of(thread)), settled=False))
            return looks[-1] or (not polls and len(looks) >= 6)

        wait_for(looked_enough, "the thread to be seen polling")
        assert any(looks) == polls
        watch.forget()
        assert not watch.look(frames.steps(frame_of(thread)), settled=True)


def save_periodically(stop, sleep):
    while not stop.is_set():
        sleep()
        os.path.exists("/never")


def save_with_retries(stop, sleep):
    while not stop.is_set():
        sleep()
        if os.path.exists("/never"):
            break


def save_and_await_the_writer(stop, sleep):
    while not stop.is_set():
        sleep()


def save_in_parts(stop, sleep):
    for _ in range(1):
        sleep()


@pytest.mark.parametrize("function", [save_periodically, save_with_retries, save_and_await_the_writer, save_in_parts])
def test_a_thread_that_sleeps_between_its_saves_is_not_saving(function):
    stop, alarm = threading.Event(), queue.SimpleQueue()

    def release():
        stop.set()
        alarm.put(1)

    with standing_in(lambda: function(stop, alarm.get), function.__name__, release) as thread:
        wait_for(lambda: reading.sleeps(frames.step(frame_of(thread))), "the sleep")
        assert (thread.ident in pending_save.background_saves()) == (function is not save_periodically)


LIBRARY = ("/env/site-packages/torchmetrics/metric.py", 5, "compute")
TORCH = ("/env/site-packages/torch/distributed/distributed_c10d.py", 9, "barrier")
OURS = ("/env/site-packages/nccl_supervisor/ncclext/keep/link.py", 3, "ask")
SCRIPT = ("/home/train.py", 15, "main")


@pytest.mark.parametrize(
    ("stack", "text"),
    [
        ([TORCH, LIBRARY, SCRIPT], "train.py:15 in main, inside torchmetrics/metric.py:5 in compute"),
        ([TORCH, ("/home/model.py", 2, "step"), LIBRARY, SCRIPT], "model.py:2 in step"),
        ([TORCH, LIBRARY], "torchmetrics/metric.py:5 in compute"),
        ([OURS, SCRIPT], "train.py:15 in main"),
    ],
)
def test_the_scripts_own_line_comes_first(stack, text):
    assert site_text(Frame(**frames.site(stack))) == text


def test_our_frames_are_in_no_dumped_stack():
    lines = [f'  File "{file}", line {line} in {function}' for file, line, function in (OURS, SCRIPT)]
    [main] = dumps.parse("\n".join(["Thread 0x01 (most recent call first):", *lines]), with_source=False).stacks

    assert [frame.file for frame in main.frames] == [SCRIPT[0]]
