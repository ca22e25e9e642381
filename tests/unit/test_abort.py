"""When a worker says that it may be killed, with a stand-in for torch whose calls return when the test says so."""

import queue
import threading
import types

import pytest

from nccl_supervisor.ncclext.runtime.abort import abort

LIMIT_S = 60


@pytest.mark.parametrize(
    ("returns", "told"),
    [
        ([("gpus", True), ("abort", False)], (True, "gpus")),
        ([("abort", True), ("gpus", True)], (True, "abort")),
        ([("abort", False), ("gpus", True)], (False, "abort")),
        ([("gpus", False), ("abort", True)], (True, "abort")),
    ],
)
def test_it_is_told_once_by_the_first_call_that_settles_it(returns, told):
    results = {"gpus": queue.Queue(), "abort": queue.Queue()}
    answers, returned, source = queue.Queue(), queue.Queue(), threading.local()

    class Ended:
        def __del__(self):
            returned.put(None)

    def call(name):
        source.name, source.ended = name, Ended()  # A thread's locals go when it ends.
        return results[name].get(timeout=LIMIT_S)

    torch = types.SimpleNamespace(wait_for_gpus=lambda: call("gpus"), abort=lambda: call("abort"))
    threading.Thread(target=abort, args=(torch, lambda aborted: answers.put((aborted, source.name)))).start()
    for name, result in returns:
        results[name].put(result)
        returned.get(timeout=LIMIT_S)

    assert list(answers.queue) == [told]
