"""Nodes in network namespaces of their own, with links to cut or throttle. No packet leaves those namespaces."""

import os
import shutil
import subprocess
import uuid

from support.nodes import TRAINING, wait_until_training
from support.sandbox import SUPERVISOR

PORT = 29400
RULES = {
    "everything": "ip protocol tcp drop",
    "control": f"tcp sport {PORT} drop; tcp dport {PORT} drop",
    "data": f"tcp sport {PORT} accept; tcp dport {PORT} accept; ip protocol tcp drop",
}


class Network:
    def __init__(self, sandbox):
        self._sandbox, self._prefix, self._made = sandbox, f"nccl-{uuid.uuid4().hex[:8]}", []
        self._ip(self._add("switch"), "link add bridge0 up type bridge")

    def start(self, number, *flags, script=TRAINING):
        """Host 0 has the supervisor, and rank 0."""
        if f"{self._prefix}-{number}" not in self._made:
            self._plug_in(number)
        named = ["unshare", "--uts", "sh", "-c", f'hostname host{number} && exec "$@"', "-"]
        common = ["--rdzv-backend=c10d", f"--rdzv-endpoint=10.77.0.1:{PORT}", "--nnodes=2", "--node-timeout=3"]
        options = {"command": [*self.inside(number), *named, *SUPERVISOR], "env": {"GLOO_SOCKET_IFNAME": "eth0"}}
        return self._sandbox.start(*common, *flags, *script, **options)

    def inside(self, number):
        """What goes before a command that is to run on that host."""
        return ["ip", "netns", "exec", f"{self._prefix}-{number}"]

    def start_two(self, *flags):
        nodes = [self.start(number, *flags) for number in range(2)]
        wait_until_training(nodes)
        return nodes

    def cut(self, number, what):
        hooks = (
            f'chain {hook} {{ type filter hook {hook} priority 0; {side} "lo" accept; {RULES[what]}; }}'
            for hook, side in (("input", "iifname"), ("output", "oifname"))
        )
        self._nft(number, "table inet cut {\n" + "\n".join(hooks) + "\n}")

    def heal(self, number):
        self._nft(number, "delete table inet cut")

    def throttle(self, number, rate):
        """What that host sends. `rate` is such as "10mbit"."""
        limit = f"qdisc replace dev eth0 root tbf rate {rate} burst 64k latency 50ms"
        subprocess.run(["tc", "-n", f"{self._prefix}-{number}", *limit.split()], check=True)

    def received_bytes(self, number):
        return int(subprocess.check_output([*self.inside(number), "cat", "/sys/class/net/eth0/statistics/rx_bytes"]))

    def close(self):
        for name in self._made:
            subprocess.run(["ip", "netns", "delete", name], check=True)

    def _plug_in(self, number):
        host = self._add(number)
        self._ip(f"{self._prefix}-switch", f"link add port{number} up master bridge0 type veth peer eth0 netns {host}")
        for command in ("link set lo up", "link set eth0 up", f"address add 10.77.0.{number + 1}/24 dev eth0"):
            self._ip(host, command)

    def _add(self, suffix):
        subprocess.run(["ip", "netns", "add", f"{self._prefix}-{suffix}"], check=True)
        self._made.append(f"{self._prefix}-{suffix}")
        return self._made[-1]

    @staticmethod
    def _ip(namespace, command):
        subprocess.run(["ip", "-n", namespace, *command.split()], check=True)

    def _nft(self, number, script):
        command = [*self.inside(number), "nft", "-f", "-"]
        subprocess.run(command, input=f"{script}\n", text=True, check=True)


def is_possible():
    if os.geteuid() or not (shutil.which("ip") and shutil.which("nft")):
        return False
    return subprocess.run(["unshare", "--net", "nft", "list", "ruleset"], capture_output=True).returncode == 0
