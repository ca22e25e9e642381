import functools
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")

from support.network import Network, is_possible  # noqa: E402
from support.sandbox import Sandbox  # noqa: E402

# A shell starts background jobs with SIGINT and SIGQUIT ignored, and nohup adds SIGHUP. Our children would inherit
# that, but they do not inherit a handler.
signal.signal(signal.SIGINT, signal.default_int_handler)
for number in (signal.SIGHUP, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@functools.cache
def has_gpu():
    if not Path("/dev/nvidiactl").exists():
        return False
    check = "import sys, torch; sys.exit(not (torch.cuda.is_available() and torch.distributed.is_nccl_available()))"
    return subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    lines = Path(__file__).with_name("thorough.txt").read_text().splitlines()
    beginnings = tuple(f"tests/run/{line}" for line in lines if not line.startswith("#"))
    for item in items:
        if item.nodeid.startswith(beginnings):
            item.add_marker("thorough")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU and a CUDA build of torch")


@pytest.fixture
def sandbox(tmp_path):
    # Not under tmp_path, which is too long for the path of a socket.
    with tempfile.TemporaryDirectory(prefix="nccl-test-", dir="/tmp") as runtime_folder:
        made = Sandbox(tmp_path, runtime_folder)
        yield made
        made.close()


@pytest.fixture
def network(sandbox):
    if not is_possible():
        pytest.skip("needs root, iproute2, and network namespaces with nftables")
    made = Network(sandbox)
    yield made
    made.close()
