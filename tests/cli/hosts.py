"""Simulates hosts as namespaces with their own names, addresses and /etc/hosts."""

import subprocess
from pathlib import Path

from harness import call, need_tool, unavailable


def address(host):
    return f"192.0.2.{host + 1}"


class Hosts:
    """Simulated hosts, of which host N is called nodeN.

    They share one bridge, which leads nowhere else.
    """

    def __init__(self):
        self._holders = []
        self._bridge = self._hold([need_tool("unshare"), "-rn"], "ip link add name hub type bridge")
        self._on_bridge("link set hub up")
        self._hosts = []

    def add(self, names=""):
        """Adds the next host. `names` are the first lines of its /etc/hosts."""
        host = len(self._hosts)
        table = Path(f"hosts-{host}")
        known = [f"{address(each)} node{each}" for each in range(4) if f"node{each}" not in names]
        table.write_text("\n".join([names, "127.0.0.1 localhost", *known, ""]))
        setup = f"hostname node{host} && mount --bind {table} /etc/hosts && ip link set lo up"
        pid = self._hold([*self._enter(self._bridge, "-n"), "unshare", "-num"], setup)
        self._hosts.append(pid)
        self._on_bridge(f"link add name port{host} type veth peer name eth0 netns {pid}")
        self._on_bridge(f"link set port{host} master hub up")
        self.ip(host, f"address add {address(host)}/24 dev eth0")
        self.ip(host, "link set eth0 up")

    def on(self, host):
        """Returns the command prefix that runs a program on `host`."""
        return [*self._enter(self._hosts[host], "-n", "-u", "-m"), "env", "-C", str(Path.cwd())]

    def from_another(self, host):
        """Returns the prefix with which a program on another host runs one on `host`."""
        target = f"--target={self._hosts[host]}"
        return [need_tool("nsenter"), target, "-n", "-u", "-m", "env", "-C", str(Path.cwd())]

    def ip(self, host, arguments):
        call(*self.on(host), "ip", *arguments.split())

    def unplug(self, host):
        """Drops all packets of `host` from now on, without telling anyone."""
        self._on_bridge(f"link set port{host} nomaster")

    def separate(self, *hosts):
        """Cuts `hosts` off from each other. They still reach the other hosts."""
        for host in hosts:
            self._on_bridge(f"link set port{host} type bridge_slave isolated on")

    def close(self):
        for holder in self._holders:
            holder.communicate()

    def _on_bridge(self, arguments):
        call(*self._enter(self._bridge, "-n"), "ip", *arguments.split())

    @staticmethod
    def _enter(pid, *kinds):
        return [need_tool("nsenter"), f"--target={pid}", "-U", "--preserve-credentials", *kinds]

    def _hold(self, unshare, setup):
        """Starts a process that keeps new namespaces alive until its input is closed."""
        need_tool("ip")
        holder = subprocess.Popen(
            [*unshare, "sh", "-c", f"{setup} && echo ready && cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._holders.append(holder)
        if (line := holder.stdout.readline()) != "ready\n":
            self.close()
            unavailable(f"network namespaces are not permitted here: {line.strip()}")
        return holder.pid
