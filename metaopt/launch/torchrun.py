"""This host's ranks, under torchrun.

It runs inside this process, because as a program it ends with status 1 whatever the ranks' was.
"""

from __future__ import annotations

import os
import signal
import sys
import uuid
from datetime import timedelta

from metaopt.errors import ClusterError
from metaopt.launch.job import LaunchSpec, shell_line
from metaopt.launch.orphan_reaper import reaping_orphans
from metaopt.launch.supervision import exit_status, stop_signals

DEFAULT_PORT = 29500


def describe(job: LaunchSpec) -> str:
    command = [sys.executable, "-m", "torch.distributed.run", *_arguments(job)]
    # On one host, rank 0 opens the store on loopback. torchrun would open it on every interface.
    own_store = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    is_local = job.nodes == 1 and not job.elastic
    return shell_line({**job.environment, **(own_store if is_local else {})}, command)


def run(job: LaunchSpec) -> int:
    from torch.distributed import DistError
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from metaopt.cluster import network, placement

    os.environ.update(job.environment)
    cores = placement.allowed_cores()
    share = placement.thread_share(cores, [cores] * job.procs_per_node, placement.cpu_quota())
    if job.procs_per_node > 1:  # torchrun would give each rank one thread.
        os.environ.setdefault("OMP_NUM_THREADS", str(share))
    store = None
    if job.nodes == 1 and not job.elastic:  # torchrun shares this server, and opens no other.
        store = network.loopback_store(0, timedelta(minutes=5))
    try:
        with reaping_orphans():
            torchrun.run(torchrun.parse_args(_arguments(job, store.port if store else None)))
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as error:
        # The ranks that torchrun ended itself are not the cause.
        rank, failure = min(
            error.failures.items(), key=lambda item: item[1].exitcode == -signal.SIGTERM
        )
        status = exit_status(failure.exitcode)
        print(f"error: rank {rank} ended with status {status}.", file=sys.stderr)
        return status
    except DistError as error:
        raise ClusterError(
            f"The nodes did not meet at {job.master_addr}, port {job.master_port or DEFAULT_PORT}. "
            "Check that node 0 is there, or choose another --master-port. torchrun says: "
            + str(error).partition("\n")[0]
        ) from None
    return 0


def _arguments(job: LaunchSpec, local_port: int | None = None) -> list[str]:
    """`local_port` is that of a store which this process serves."""
    if job.elastic:
        rendezvous = []
    elif local_port is not None:
        rendezvous = [
            *("--nnodes=1", "--node-rank=0", "--rdzv-backend=static"),
            *(f"--rdzv-endpoint=127.0.0.1:{local_port}", f"--rdzv-id={uuid.uuid4()}"),
        ]
    elif job.nodes == 1:
        rendezvous = ["--nnodes=1", "--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]
        rendezvous += ["--local-addr=127.0.0.1"]
    elif job.node_rank is None or job.master_addr is None:
        raise ClusterError(
            f"--nodes {job.nodes} needs a --hostfile. Or run the command on every node, with "
            "--node-rank and --master-addr."
        )
    else:
        address = f"[{job.master_addr.strip('[]')}]" if ":" in job.master_addr else job.master_addr
        rendezvous = [
            f"--nnodes={job.nodes}",
            f"--node-rank={job.node_rank}",
            f"--master-addr={address}",
            f"--master-port={job.master_port or DEFAULT_PORT}",
            f"--rdzv-id={job.name}",
        ]
    return [
        *rendezvous,
        f"--nproc-per-node={job.procs_per_node}",
        *([] if job.max_restarts is None else [f"--max-restarts={job.max_restarts}"]),
        f"--signals-to-handle={','.join(number.name for number in stop_signals())}",
        *job.options,
        # torchrun reads each of these as a template, in which `$$` stands for `$`.
        *(word.replace("$", "$$") for word in job.script_words),
    ]
