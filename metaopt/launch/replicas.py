"""An elastic job on this machine: its lighthouse, and replicas that start again if they die."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from metaopt.cluster import network, placement, seat
from metaopt.elastic.lighthouse import Lighthouse
from metaopt.launch.job import LaunchSpec, new_key_line, shell_line
from metaopt.launch.orphan_reaper import reaping_orphans
from metaopt.launch.supervision import exit_status, follow, noting_signals
from metaopt.options import job_key


def describe(job: LaunchSpec) -> str:
    address = job.lighthouse or f"{network.LOOPBACK}:{job.lighthouse_port}"
    lines = [] if job.lighthouse else [new_key_line(), f"metaopt lighthouse {address}"]
    lines += [shell_line(_environment(job, n, address), _command(job)) for n in _numbers(job)]
    return "\n".join(lines)


def run(job: LaunchSpec) -> int:
    if job.lighthouse is not None:
        return _run_replicas(job, job.lighthouse)
    key = os.environ[job_key.VARIABLE] = job_key.new_key()
    lighthouse = Lighthouse(f"{network.LOOPBACK}:0", job_key.JobKey(key))
    with contextlib.closing(lighthouse):
        return _run_replicas(job, f"{network.LOOPBACK}:{lighthouse.port}")


def _run_replicas(job: LaunchSpec, address: str) -> int:
    with noting_signals() as signals, reaping_orphans(), tempfile.TemporaryDirectory() as folder:
        replicas = [
            _Replica(n, _command(job), _environment(job, n, address), Path(folder, str(n)))
            for n in _numbers(job)
        ]
        for replica in replicas:
            replica.start()

        def relay(number: signal.Signals) -> None:
            for replica in replicas:
                replica.process.send_signal(number)

        status = follow(
            lambda: _poll(replicas, 0 if signals else job.max_restarts or 0), relay, signals
        )
    return 128 + signals[0] if signals else status  # Even if they saved, it is not finished.


@dataclass
class _Replica:
    number: int
    command: list[str]
    environment: dict[str, str]
    joined: Path
    restarts: int = 0
    status: int | None = None

    def start(self) -> None:
        self.joined.unlink(missing_ok=True)
        environment = os.environ | self.environment | {seat.JOINED: str(self.joined)}
        # In a session of its own, it gets a Ctrl-C once, from us.
        self.process = subprocess.Popen(self.command, env=environment, start_new_session=True)


def _poll(replicas: Sequence[_Replica], max_restarts: int) -> int | None:
    """The job has succeeded if any replica has, since each ends with all that the others did."""
    is_done = any(replica.status == 0 for replica in replicas)
    for replica in (each for each in replicas if each.status is None):
        if (code := replica.process.poll()) is None:
            if is_done and replica.restarts and not replica.joined.exists():
                replica.process.terminate()  # It would find nobody, and do the work again.
            continue
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(replica.process.pid, signal.SIGKILL)  # Such as a loader's workers.
        again = code != 0 and not is_done and replica.restarts < max_restarts
        if code:
            ending = f"Replica {replica.number} ended with status {exit_status(code)}"
            print(f"{ending}{', and starts again' * again}.", file=sys.stderr)
        if again:
            replica.restarts += 1
            replica.start()
        else:
            replica.status = exit_status(code)
    statuses = [replica.status for replica in replicas]
    return None if None in statuses else 0 if 0 in statuses else statuses[0]


def _numbers(job: LaunchSpec) -> Sequence[int]:
    return range(job.replicas or 0) if job.replica is None else [job.replica]


def _command(job: LaunchSpec) -> list[str]:
    if job.procs_per_node == 1 and not job.options:
        return job.rank_command
    return [
        *(sys.executable, "-m", "metaopt", "launch", "--nodes=1", "--node-rank=0"),
        f"--procs-per-node={job.procs_per_node}",
        *(f"--option={option}" for option in job.options),
        *job.script_words,
    ]


def _environment(job: LaunchSpec, number: int, address: str) -> dict[str, str]:
    """Replicas on one machine share out its cores and its GPUs."""
    import torch

    own, size = job.replica_environment(number, address), job.procs_per_node
    if job.replica is None:
        cores, count = placement.allowed_cores(), len(_numbers(job)) * size
        share = placement.thread_share(cores, [cores] * count, placement.cpu_quota())
        own.setdefault("OMP_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", str(share)))
        if gpus := torch.cuda.device_count():
            names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus))))
            chosen = (names.split(",")[i % gpus] for i in range(number * size, (number + 1) * size))
            own.setdefault("CUDA_VISIBLE_DEVICES", ",".join(dict.fromkeys(chosen)))
    return own
