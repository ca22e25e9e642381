"""wrapped.py HOW BACKEND FAULT: a Python wrapper, which runs this file again as the trainer."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading


def train():
    import rig

    if sys.argv[3] == "stuck_before_its_group" and rig.RANK == 1:
        threading.Event().wait()
    rig.start()
    if sys.argv[3] == "raises" and rig.RANK == 1:
        raise ValueError("bad batch")
    if sys.argv[3] == "stuck" and rig.RANK == 1:
        threading.Event().wait()
    if sys.argv[3] == "killed" and rig.RANK == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    rig.step()


how, trainer = sys.argv[1], [sys.executable, __file__, "trainer", *sys.argv[2:]]
if how == "trainer":
    train()
elif how == "exec":
    os.execv(sys.executable, trainer)
elif how == "fork":
    child = multiprocessing.get_context("fork").Process(target=train)
    child.start()
    child.join()
    sys.exit(child.exitcode)
elif how == "without_our_variables":
    theirs = {name: value for name, value in os.environ.items() if not name.startswith("NCCL_SUPERVISOR_")}
    sys.exit(subprocess.call(trainer, env=theirs))
elif how == "with_torch":
    import rig  # noqa: F401

    subprocess.run(trainer, env={**os.environ, "SEED": "1"}, check=True)
else:
    sys.exit(subprocess.call(trainer))
