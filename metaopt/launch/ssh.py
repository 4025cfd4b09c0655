"""A torchrun on each host of a hostfile.

ssh passes on no signals, so they travel down its input as numbers, one to a line. When that input
ends, the launcher or the connection is gone, and the host stops its ranks. An elastic job's key
travels there too, ahead of them, since a command line is for anybody to see.
"""

from __future__ import annotations

import contextlib
import os
import random
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid

from metaopt.launch.job import LaunchSpec, shell_line
from metaopt.launch.supervision import (
    GRACE_SECONDS,
    exit_status,
    find_program,
    follow,
    noting_signals,
)
from metaopt.options import job_key

# Below Linux's ephemeral ports, so that no outgoing connection holds one by chance.
_PORTS = range(15000, 30000)
# The hosts that a failure leaves behind get this long to notice it, and to name the cause.
_SECONDS_TO_NOTICE = 10.0


def describe(job: LaunchSpec) -> str:
    feed = f"printenv {job_key.VARIABLE} | " if job.lighthouse else ""
    return "\n".join([*(f"{feed}{shlex.join(command)} &" for command in _commands(job)), "wait"])


def run(job: LaunchSpec) -> int:
    if not all(host.is_here for host in job.hosts):
        find_program(job.ssh or "ssh", "Install it, or name its stand-in with --ssh.")
    commands = _commands(job, "--signals-from-stdin")
    with noting_signals() as signals:
        nodes = _Nodes(job, commands)
        status = follow(nodes.poll, nodes.relay, signals)
    return 128 + signals[0] if signals else status


def take_signals_from_stdin() -> None:
    """For the launcher at the far end. Its ranks get no input."""
    requests = os.fdopen(os.dup(0), "rb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def relay() -> None:
        stopping = False
        for line in requests:
            os.kill(os.getpid(), int(line))
            stopping = True
        if not stopping:  # A second signal would cut the ranks' time to save short.
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=relay, name="metaopt-signals", daemon=True).start()


class _Nodes:
    def __init__(self, job: LaunchSpec, commands: list[list[str]]) -> None:
        self._running = {
            host.name: subprocess.Popen(c, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
            for host, c in zip(job.hosts, commands, strict=True)
        }
        if job.lighthouse:
            self._send(os.fsencode(job_key.key_in(os.environ)))
        self._status = 0
        self._stop_at = self._give_up_at = float("inf")

    def relay(self, number: signal.Signals) -> None:
        self._stop_at = float("inf")
        self._give_up_at = min(self._give_up_at, time.monotonic() + 2 * GRACE_SECONDS)
        self._send(b"%d" % number)

    def _send(self, line: bytes) -> None:
        for node in self._running.values():
            assert node.stdin is not None
            with contextlib.suppress(BrokenPipeError):
                node.stdin.write(line + b"\n")

    def poll(self) -> int | None:
        now = time.monotonic()
        for name, node in list(self._running.items()):
            if now > self._give_up_at:  # Its host can't be reached any more.
                node.kill()
            if node.poll() is None:
                continue
            del self._running[name]
            status = exit_status(node.returncode)
            if status and not self._status and self._give_up_at == float("inf"):
                print(
                    f"error: the job's part on {name} ended with status {status}.", file=sys.stderr
                )
                self._status, self._stop_at = status, now + _SECONDS_TO_NOTICE
        if now > self._stop_at:
            self.relay(signal.SIGTERM)
        return None if self._running else self._status


def _commands(job: LaunchSpec, *flags: str) -> list[list[str]]:
    first = job.hosts[0]
    by_loopback = first.is_here and not all(host.is_here for host in job.hosts)
    shared = [
        *flags,
        f"--name={job.name}-{uuid.uuid4().hex[:8]}",
        f"--nodes={len(job.hosts)}",
        f"--master-addr={job.master_addr or (socket.gethostname() if by_loopback else first.name)}",
        f"--master-port={job.master_port or _draw_port()}",
        f"--max-restarts={job.max_restarts or 0}",
        *(f"--option={option}" for option in job.options),
        *job.script_words,
    ]
    commands = []
    for rank, host in enumerate(job.hosts):
        own = [f"--node-rank={rank}", f"--procs-per-node={host.slots}"]
        launch = [sys.executable, "-m", "metaopt", "launch", *own, *shared]
        line = f"cd {shlex.quote(os.getcwd())} && exec {shell_line(job.remote_environment, launch)}"
        if job.lighthouse:
            line = f"read -r {job_key.VARIABLE} && export {job_key.VARIABLE} && {line}"
        ssh = [job.ssh or "ssh", "-T", "-oBatchMode=yes", "-oServerAliveInterval=30", host.login]
        commands.append([*(["sh", "-c"] if host.is_here else ssh), line])
    return commands


def _draw_port() -> int:
    """One that is free on this host, which is usually the first."""
    for port in random.SystemRandom().sample(_PORTS, 100):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            break
    return port
