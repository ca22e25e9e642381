"""A job of several launchers whose script calls keep(): in network namespaces, or all on loopback."""

import json
import re
import subprocess

from support.network import PORT
from support.ports import reserved_port
from support.sandbox import DEADLINE_S, NEVER, SUPERVISOR

FLAGS = [f"--busy-timeout={NEVER}", "--hang-timeout=30", "--max-backoff=0", "--max-restarts=3", "--node-timeout=3"]


class KeepingJob:
    """The first node that is started hosts the supervisor."""

    def __init__(self, sandbox, network, *flags, script, client_flags=()):
        self.sandbox, self.network, self.nodes = sandbox, network, {}
        self.address = f"10.77.0.1:{PORT}" if network else f"127.0.0.1:{reserved_port()}"
        self._flags, self._script, self._client_flags = [*FLAGS, *flags, *client_flags], script, client_flags

    @property
    def host(self):
        return self.nodes[0]

    @property
    def log(self):
        return "\n".join(f"=== node {number}\n{node.log}" for number, node in self.nodes.items())

    def start(self, number, *flags, env=None):
        flags, before = [*self._flags, *flags], dict(self.sandbox.env)
        self.sandbox.env |= env or {}
        if self.network:
            node = self.network.start(number, *flags, script=self._script)
        else:
            meeting = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint={self.address}", "--rdzv-id=llama"]
            node = self.sandbox.start(*meeting, *flags, *self._script)
        self.sandbox.env, self.nodes[number] = before, node
        node.wait_for(lambda: "starting" in node.stderr, "the launcher")
        return node

    def start_spare(self, number, *flags):
        spare = self.start(number, *flags)
        spare.wait_for(lambda: "waits as a spare" in spare.stderr, "the spare")
        return spare

    def command(self, *arguments):
        inside = self.network.inside(0) if self.network else []
        command = [*inside, *SUPERVISOR, *arguments, f"--supervisor={self.address}", *self._client_flags]
        options = {"cwd": self.sandbox.folder, "capture_output": True, "text": True, "timeout": DEADLINE_S}
        return subprocess.run(command, env=self.sandbox.env, **options)

    def wait_until(self, field, attempt, past=0):
        """Until that step of the report's `keeping` is beyond `past` in this attempt. Returns it."""

        def step():
            report = next(iter(json.loads(self.command("status", "--json").stdout or "{}").get("jobs", [])), {})
            found = int((report.get("keeping") or {}).get(field) or 0)
            return report.get("attempt") == attempt and found > past and found

        return self.host.wait_for(step, f"{field} to pass {past} in attempt {attempt}")

    def wait_until_kept(self, attempt):
        """Work of this very attempt."""
        return self.wait_until("kept_step", attempt, self.resumed(attempt)[0] + 3 if attempt else 3)

    def resumed(self, attempt):
        """The step, and the rest of the line."""
        pattern = rf"supervisor: attempt {attempt} resumed at step ([\d,]*\d),?(.*)"
        found = self.host.wait_for(lambda: re.search(pattern, self.host.stderr), f"attempt {attempt} to resume")
        return int(found[1].replace(",", "")), found[2]

    def wait_for_line(self, text):
        self.host.wait_for(lambda: text in self.host.stderr, repr(text))

    def kill(self, number):
        node = self.nodes[number]
        for process in node.processes():
            process.suspend()  # So that none of them sees another one die.
        for process in node.processes():
            process.kill()
        node.process.wait()

    def finish_with_the_same_bits(self, *numbers, ranks_each=1):
        (self.sandbox.folder / "finish").touch()
        for number in numbers:
            assert self.nodes[number].finish().stdout.count("has the same bits: True") == ranks_each, self.log
