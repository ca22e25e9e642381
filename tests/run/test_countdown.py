"""What the report says of a wait in real workers, before any verdict."""

import os
import re

from support.sandbox import NEVER

HOLDS_THE_GIL = """
import ctypes, os, torch, torch.distributed as dist
def read_the_gate():
    ctypes.PyDLL(None).read(os.open("gate", os.O_RDWR), ctypes.create_string_buffer(1), 1)
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
if dist.get_rank() == 1:
    print("ready", flush=True)
    read_the_gate()
dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
"""


def test_a_held_job_shows_the_age_of_the_wait_and_the_line_of_a_rank_that_holds_the_gil(sandbox):
    os.mkfifo(sandbox.folder / "gate")
    job = sandbox.start("--nproc-per-node=2", f"--hang-timeout={NEVER}", sandbox.script(HOLDS_THE_GIL))
    job.wait_for_output("ready")
    assert sandbox.command("hold", "--for=10m").returncode == 0

    def located():
        return [each for each in sandbox.json("status") if re.search("GIL held at .* in read_the", str(each["waits"]))]

    [report] = job.wait_for(located, "the line of rank 1")
    assert report["ranks"][1]["site"]["function"] == "read_the_gate"
    assert report["longest_wait_s"] > 1
    assert re.match(r"rank 0 has waited [\d.]+ s for rank 1 .* \(no timeout is running, except", report["waits"][0])

    (sandbox.folder / "gate").write_text("x")
    assert job.finish().report["incidents"] == []
