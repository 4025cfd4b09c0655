"""Two hosts on one Linux machine: network namespaces with one link between them and no way out.

    with TwoHosts() as hosts:
        hosts.limit_rate("100mbit")
        subprocess.run(hosts.command("node1", "python", "train.py"))

It needs root and iproute2. The hosts share the machine's files, except for /etc/hosts.
"""

import contextlib
import functools
import json
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

ADDRESSES = {"node0": "10.213.0.1", "node1": "10.213.0.2"}
INTERFACE = "link0"

# `ip netns exec` gives each command mounts of its own, so the machine never sees this one.
_BECOME_HOST = 'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && exec "$@"'


@functools.cache
def why_unavailable():
    """Why the hosts can't be made on this machine, or `None` if they can."""
    if not shutil.which("ip") or not shutil.which("tc"):
        return "two hosts need Linux with iproute2"
    try:
        with TwoHosts() as hosts:
            _call(*hosts.command("node0", "true"))
    except (OSError, RuntimeError) as error:
        return f"network namespaces can't be made here: {error}"
    return None


class TwoHosts:
    """`node0` and `node1`. Leaving the context kills whatever still runs on them.

    With `names_on_loopback`, a host resolves its own name to 127.0.1.1, as a fresh Debian does.
    """

    names = tuple(ADDRESSES)

    def __init__(self, names_on_loopback=False):
        self._names_on_loopback = names_on_loopback
        tag = uuid.uuid4().hex[:8]
        self._namespaces = {host: f"metaopt-{tag}-{host}" for host in self.names}

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            self._folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="hosts-")))
            for namespace in self._namespaces.values():
                _call("ip", "netns", "add", namespace)
                undo.callback(_remove, namespace)
            peer = ["peer", "name", INTERFACE, "netns", self._namespaces["node1"]]
            self.ip("node0", "link", "add", INTERFACE, "type", "veth", *peer)
            for host, address in ADDRESSES.items():
                self.ip(host, "address", "add", f"{address}/24", "dev", INTERFACE)
                self.ip(host, "link", "set", "lo", "up")
                self.ip(host, "link", "set", INTERFACE, "up")
                self._write_names(host)
            self._write_remote_shell()
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    def command(self, host, *argv):
        """The command that runs `argv` on `host`, in the very process that starts it."""
        enter = ["ip", "netns", "exec", self._namespaces[host], "unshare", "--uts"]
        names = str(self._folder / host)
        return [*enter, "sh", "-c", _BECOME_HOST, "sh", host, names, *map(str, argv)]

    @property
    def remote_shell(self):
        """A program that stands in for ssh: `PROGRAM [-FLAG...] HOST SHELL WORDS...`."""
        return self._folder / "remote-shell"

    def limit_rate(self, rate):
        """Limit each direction to a rate such as `"100mbit"`. `None` lifts the limit."""
        bucket = ["tbf", "rate", rate, "burst", "256kb", "latency", "100ms"]
        for namespace in self._namespaces.values():
            replace = ["tc", "-n", namespace, "qdisc", "replace", "dev", INTERFACE, "root"]
            _call(*replace, *(bucket if rate else ["pfifo"]))

    def cut(self):
        self.ip("node1", "link", "set", INTERFACE, "down")

    def mend(self):
        self.ip("node1", "link", "set", INTERFACE, "up")
        for host in self.names:  # Or each goes on believing that the other can't be reached.
            self.ip(host, "neighbour", "flush", "dev", INTERFACE)

    def bytes_sent(self):
        """All that has crossed the link, both ways, with its headers."""
        links = [self.ip(host, "-json", "-stats", "link", "show", INTERFACE) for host in self.names]
        return sum(json.loads(link)[0]["stats64"]["tx"]["bytes"] for link in links)

    def processes(self):
        """The ids of those that run on either host."""
        return [pid for namespace in self._namespaces.values() for pid in _processes(namespace)]

    def ip(self, host, *arguments):
        return _call("ip", "-n", self._namespaces[host], *arguments)

    def _write_names(self, host):
        table = {"localhost": "127.0.0.1", **ADDRESSES}
        if self._names_on_loopback:
            table[host] = "127.0.1.1"
        lines = [f"{address} {name}\n" for name, address in table.items()]
        (self._folder / host).write_text("".join(lines))

    def _write_remote_shell(self):
        lines = ["#!/bin/sh", 'while [ "${1#-}" != "$1" ]; do shift; done', "case $1 in"]
        for host, address in ADDRESSES.items():
            shell = shlex.join(self.command(host, "sh", "-c"))
            lines.append(f'  {host} | {address}) shift; exec {shell} "$*" ;;')
        lines += ["esac", 'echo "no such host: $1" >&2', "exit 255", ""]
        self.remote_shell.write_text("\n".join(lines))
        self.remote_shell.chmod(0o755)


def _processes(namespace):
    return [int(pid) for pid in _call("ip", "netns", "pids", namespace).split()]


def _remove(namespace):
    deadline = time.monotonic() + 10
    while (left := _processes(namespace)) and time.monotonic() < deadline:
        for pid in left:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.05)
    _call("ip", "netns", "delete", namespace)


def _call(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{shlex.join(command)}: {result.stderr.strip()}")
    return result.stdout
