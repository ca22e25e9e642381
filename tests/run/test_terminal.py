"""The live view, stacks, traces, completion and the API's example, on real jobs."""

import contextlib
import json
import os
import pty
import re
import shlex
import signal
import subprocess

import pytest

from support.sandbox import DEADLINE_S, NEVER, REPOSITORY, SUPERVISOR, wait_for

IDLES = """
import os, time
print("ready")
while not os.path.exists("finish"):
    time.sleep(0.05)
"""
HOLDS_THE_GIL = """
import ctypes, os, torch, torch.distributed as dist
def first_place():
    ctypes.PyDLL(None).read(os.open("gate", os.O_RDWR), ctypes.create_string_buffer(1), 1)
def second_place():
    ctypes.PyDLL(None).sleep(3600)
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
if dist.get_rank() == 1:
    print("ready")
    first_place()
    second_place()
dist.all_reduce(torch.ones(1))
"""
LEAVE_SCREEN, SHOW_CURSOR = "\x1b[?1049l", "\x1b[?25h"


class Terminal:
    """A command on a pseudo-terminal."""

    def __init__(self, sandbox, *command):
        self._ours, theirs = pty.openpty()
        os.set_blocking(self._ours, False)
        env = sandbox.env | {"TERM": "xterm", "COLUMNS": "100", "LINES": "24"}
        streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
        self.process = subprocess.Popen(command, env=env, cwd=sandbox.folder, start_new_session=True, **streams)
        os.close(theirs)
        self._unread = b""

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def expect(self, text):
        """Returns all that came before it."""

        def has_come():
            with contextlib.suppress(OSError):  # Nothing yet, or the command has ended.
                self._unread += os.read(self._ours, 1 << 16)
            return text.encode() in self._unread

        wait_for(has_come, repr(text), lambda: self._unread[-3000:].decode(errors="replace"))
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode(errors="replace")

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)


@pytest.fixture
def terminal(sandbox):
    with contextlib.ExitStack() as opened:
        yield lambda *command: opened.enter_context(contextlib.closing(Terminal(sandbox, *command)))


def start_idle_job(sandbox, *flags, **options):
    job = sandbox.start("--job=llama", *flags, sandbox.script(IDLES), **options)
    job.wait_for_output("ready")
    return job


def test_the_live_view_follows_a_job_to_its_end_and_gives_the_screen_back(sandbox, terminal):
    job = start_idle_job(sandbox)
    watch = [*SUPERVISOR, "status", "--watch", "--interval=0.2"]
    patient, interrupted = terminal(*watch), terminal(*watch)
    interrupted.expect("Ctrl-C quits")
    interrupted.process.send_signal(signal.SIGINT)
    interrupted.expect(LEAVE_SCREEN + SHOW_CURSOR)
    interrupted.expect("job llama: ")
    assert interrupted.process.wait(DEADLINE_S) == 130

    patient.expect("attempt 0")
    with subprocess.Popen([*watch, "--json"], env=sandbox.env, stdout=subprocess.PIPE) as piped:
        first = json.loads(piped.stdout.readline())
        (sandbox.folder / "finish").touch()
        patient.expect(LEAVE_SCREEN + SHOW_CURSOR)
        last = [json.loads(line) for line in piped.stdout][-1]
    patient.expect("SUCCEEDED at")
    assert (patient.process.wait(DEADLINE_S), piped.returncode) == (0, 0)
    assert (first["jobs"][0]["exit_status"], last["jobs"]) == (None, [job.finish().report])
    frames = sandbox.command("status", "llama", "--watch").stdout
    assert re.match(r"--- [-\d: ]+\njob llama: succeeded[^\x1b]*$", frames), frames


def test_the_documented_client_works_and_the_live_view_misses_its_supervisor(sandbox, terminal):
    sandbox.env["NCCL_SUPERVISOR_TOKEN"] = "secret"
    daemon = sandbox.serve()
    job = start_idle_job(sandbox, f"--supervisor={daemon.address}")
    view = terminal(*SUPERVISOR, "status", "--watch", "--interval=0.2", f"--supervisor={daemon.address}")
    view.expect("job llama: running")

    example = re.findall("```python\n(.*?)```", (REPOSITORY / "docs" / "api.md").read_text(), re.S)[-1]
    command = [SUPERVISOR[0], sandbox.script(example, "client.py"), daemon.address]
    assert subprocess.check_output(command, env=sandbox.env, text=True) == "llama RUNNING ranks=1 lost_s=0\n"
    view.expect("on hold for")

    daemon.process.kill()
    view.expect("does not answer")
    view.expect("UNKNOWN: no supervisor answers")
    assert (view.process.poll(), job.process.poll()) == (None, None)


def test_bash_completes_commands_flags_jobs_and_files(sandbox, terminal):
    start_idle_job(sandbox)
    (sandbox.folder / "bin").mkdir()
    sandbox.script(f'#!/bin/sh\nexec {shlex.join(SUPERVISOR)} "$@"', "bin/supervisor").chmod(0o755)
    bash = terminal("env", "HISTFILE=/dev/null", "INPUTRC=/dev/null", "bash", "--norc", "-i")
    bash.type('PATH=$PWD/bin:$PATH; eval "$(supervisor completion bash)"; echo set$?up\n')
    bash.expect("set0up")
    bash.type("supervisor stac\t--fu\tll\t")
    bash.expect("supervisor stacks --full llama ")
    bash.type("\x15supervisor run scri\t")
    bash.expect("script.py ")


def test_stacks_and_a_trace_while_a_rank_holds_the_gil(sandbox):
    os.mkfifo(sandbox.folder / "gate")
    job = sandbox.start("--nproc-per-node=2", f"--hang-timeout={NEVER}", sandbox.script(HOLDS_THE_GIL))

    def suspect_is_in(function):
        groups = [group for each in sandbox.json("stacks") for group in each["stacks"]]
        found = [
            (each["ranks"], each["suspect"], each["note"], (each["site"] or {}).get("function")) for each in groups
        ]
        return found == [([1], True, "holds the GIL", function), ([0], False, "", "<module>")]

    job.wait_for_output("ready")
    job.wait_for(lambda: suspect_is_in("first_place"), "the dump")
    (sandbox.folder / "gate").write_text("x")
    job.wait_for(lambda: suspect_is_in("second_place"), "a fresh dump")

    result = sandbox.command("collectives", "--trace=trace.json")
    assert "No answer from: 1" in result.stderr
    events = json.loads((sandbox.folder / "trace.json").read_text())["traceEvents"]
    assert [each["name"] for each in events if each["ph"] == "i"] == ["all_reduce #1", "all_reduce #2 (running)"]


def test_our_lines_wait_until_a_debugger_has_left_its_prompt(sandbox):
    script = sandbox.script("breakpoint()\nimport os, time\nwhile not os.path.exists('go'):\n    time.sleep(0.05)\n")
    job = sandbox.start(script, stdin=subprocess.PIPE)
    job.wait_for_output("(Pdb)")
    job.wait_for(lambda: sandbox.json("status")[0]["ranks"][0]["state"] == "paused", "the agent to see the debugger")

    def says_nothing_of_a_hold():
        before = job.stderr
        assert sandbox.command("hold", "--for=1h").returncode == 0
        assert sandbox.command("status").returncode == 0
        return job.stderr == before

    job.wait_for(says_nothing_of_a_hold, "a line to be held back")
    job.process.stdin.write(b"c\n")
    job.process.stdin.close()
    job.wait_for(lambda: "while a debugger had the terminal: on hold" in job.stderr, "the line")
    (sandbox.folder / "go").touch()
    job.finish()
