"""`init`: from a launcher's environment to a running process group."""

from __future__ import annotations

import atexit
import math
import os
import signal
import sys
import warnings
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from metaopt import torch_private
from metaopt.cluster import network, placement, rehearsal, signals
from metaopt.cluster.cluster import Cluster
from metaopt.cluster.exit_status import exit_with
from metaopt.cluster.launchers import Launcher, around_torchrun, detect
from metaopt.cluster.seat import seat_in
from metaopt.comm import faults, interrupts, sockets
from metaopt.comm.deadlock import DeadlockWatch
from metaopt.comm.faults import communicating
from metaopt.comm.heartbeat import Heartbeat, collective_timeout
from metaopt.comm.process_groups import connect_sparsely
from metaopt.comm.rehearsal import is_rehearsal
from metaopt.comm.roll_call import RollCall
from metaopt.comm.waits import Traffic
from metaopt.errors import ClusterError, StrategyWarning

DEFAULT_TIMEOUT = 1800.0
SEPARATE_JOB = "metaopt launch --nodes 1 --node-rank 0"

_joined: tuple[dist.ProcessGroup | None, Cluster] | None = None


def init(
    backend: str | None = None, timeout: float | None = None, handle_signals: bool = False
) -> Cluster:
    """Collective. Join the job that torchrun, mpirun, srun, Kubernetes or python started.

    Later calls return the same `Cluster`, and may change the timeout. A process group that already
    exists is adopted. If that is torch's `"fake"` one, this process rehearses one rank of the job.

    Args:
        backend: `"nccl"` to train on GPUs or `"gloo"` on CPUs. By default, GPUs if there are any.
        timeout: Seconds that a rank waits for the others before it raises `ClusterError`.
        handle_signals: Have SIGTERM and SIGUSR1 set `optimizer.should_stop`, not end the process.
    """
    global _joined
    if backend is not None and str(backend).lower() not in ("gloo", "nccl"):
        raise ClusterError(f"backend must be 'gloo', 'nccl' or None, but got {backend!r}.")
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise ClusterError(f"timeout must be a positive number of seconds, but got {timeout!r}.")
    if _joined is None or not dist.is_initialized() or _joined[0] is not dist.group.WORLD:
        _stop_heartbeat()
        faults.lost = None
        with communicating("joining the job"), sockets.tracking():
            cluster = _join(backend, timedelta(seconds=timeout or DEFAULT_TIMEOUT))
        _joined = (dist.group.WORLD, cluster)
    elif timeout is not None:
        _set_timeout(_joined[1], timedelta(seconds=timeout))
    cluster = _joined[1]
    in_use = "nccl" if cluster.device.type == "cuda" else "gloo"
    if backend is not None and backend.lower() != in_use:
        warnings.warn(
            f"init(backend={backend!r}) has no effect, since the job already runs on {in_use}. "
            "Give the backend to the call that makes the process group.",
            StrategyWarning,
            stacklevel=2,
        )
    if handle_signals or signals.handling:
        signals.handle()
        cluster.handles_signals = True
    return cluster


def _join(backend: str | None, timeout: timedelta) -> Cluster:
    if is_rehearsal():
        return rehearsal.pretend_cluster(_wants_gpu(backend), collective_timeout(timeout))
    if dist.is_initialized():
        launcher = _launcher_of_existing_group()
        on_gpu = "nccl" in dist.get_backend_config() and torch.cuda.is_available()
    else:
        launcher = detect(os.environ)
        _check_for_copies(launcher)
        on_gpu = _wants_gpu(backend)
        _start_group(launcher, "cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout)
        atexit.register(_leave)

    # The helpers get a group of their own, which takes CPU tensors whatever the user's does.
    rank, size = dist.get_rank(), dist.get_world_size()
    group = connect_sparsely(
        lambda: dist.new_group(backend="gloo", timeout=collective_timeout(timeout)), size
    )
    if size > 1:
        _start_heartbeat(timeout, on_gpu)
        interrupts.watch()
    locations = [placement.Location.here(on_gpu)] * size
    dist.all_gather_object(locations, locations[rank], group=group)
    hosts = placement.name_hosts(locations)

    local_rank, local_world_size = hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank])
    if launcher is not None and launcher.local_rank is not None:
        local_rank = launcher.local_rank
        local_world_size = launcher.local_world_size or local_world_size
    device = torch.device("cpu")
    if on_gpu:
        local_ranks = [local_rank] * size
        dist.all_gather_object(local_ranks, local_rank, group=group)
        device = torch.device("cuda", placement.choose_gpus(locations, local_ranks)[rank])
        torch.cuda.set_device(device)
    if "OMP_NUM_THREADS" not in os.environ:
        on_host = [
            location.cores for location, h in zip(locations, hosts, strict=True) if h == hosts[rank]
        ]
        share = placement.thread_share(locations[rank].cores, on_host, placement.cpu_quota())
        torch.set_num_threads(min(share, torch.get_num_threads()))
    if launcher and not launcher.supervises_all_hosts and local_world_size < len(hosts):
        # A node that got no signal itself would count as finished, and never be started again.
        exit_with(128 + signal.SIGTERM, when=lambda: signals.agreed)
    return Cluster(
        rank=rank,
        local_rank=local_rank,
        local_world_size=local_world_size,
        device=device,
        launcher="external" if launcher is None else launcher.name,
        hosts=hosts,
        timeout=collective_timeout(timeout),
        group=group,
        seat=seat_in(os.environ),
    )


def _wants_gpu(backend: str | None) -> bool:
    on_gpu = torch.cuda.is_available() if backend is None else backend.lower() == "nccl"
    if on_gpu and not (torch.cuda.is_available() and dist.is_nccl_available()):
        raise ClusterError("nccl needs a GPU and a CUDA build of torch. Use backend='gloo'.")
    return on_gpu


def _set_timeout(cluster: Cluster, timeout: timedelta) -> None:
    cluster.timeout = collective_timeout(timeout)
    if not is_rehearsal():  # The fake backend never waits, and has no timeout to set.
        cluster.process_groups.set_timeout(cluster.timeout)
    if faults.heartbeat is not None:
        faults.heartbeat.set_timeout(timeout)


def _check_for_copies(launcher: Launcher) -> None:
    """Under mpirun or srun, `RANK` and `WORLD_SIZE` may describe a job that each task repeats."""
    if launcher.name != "torchrun" or (outer := around_torchrun(os.environ)) is None:
        return
    found = f"{outer.name} started {outer.world_size} tasks, but"
    if os.environ.get("GROUP_WORLD_SIZE") == "1":
        warnings.warn(
            f"{found} this torchrun runs a job of one node, so each task trains by itself. For "
            "one job, give torchrun --nnodes and a rendezvous, or use metaopt launch.",
            StrategyWarning,
            stacklevel=4,
        )
    elif launcher.world_size == 1:
        raise ClusterError(
            f"{found} WORLD_SIZE is 1, so each would train by itself. Unset RANK and WORLD_SIZE. "
            f"If you do want separate jobs, start each with: {SEPARATE_JOB}"
        )


def _launcher_of_existing_group() -> Launcher | None:
    """The user's own setup need not have left a complete or a true environment."""
    try:
        launcher = detect(os.environ)
    except ClusterError:
        return None
    if dist.get_world_size() == 1 < launcher.world_size:
        raise ClusterError(
            f"{launcher.name} started {launcher.world_size} ranks, but the process group that "
            "exists has one, so each would train by itself. Call metaopt.init() before whatever "
            f"makes that group. If you do want separate jobs, start each with: {SEPARATE_JOB}"
        )
    agrees = (launcher.rank, launcher.world_size) == (dist.get_rank(), dist.get_world_size())
    return launcher if agrees else None


def _start_group(launcher: Launcher, backend: str, timeout: timedelta) -> None:
    store = _connect(launcher, timeout)
    if launcher.on_one_host:
        # One host needs no network, and its name need not resolve.
        network.use_interface_of(network.LOOPBACK)
    else:
        network.use_interface_of(network.own_address(store, launcher.address, launcher.world_size))

    def start() -> Any:
        rank, size = launcher.rank, launcher.world_size
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=collective_timeout(timeout)
        )
        return dist.group.WORLD

    connect_sparsely(start, launcher.world_size)


def _connect(launcher: Launcher, timeout: timedelta) -> dist.Store:
    try:
        return launcher.connect(timeout)
    except dist.DistNetworkError as error:
        if "EADDRINUSE" in str(error) or "already in use" in str(error):
            problem = "its port is taken. Set MASTER_PORT to a free one, the same for all ranks"
        else:
            problem = (
                f"{launcher.address} does not answer. Check that the first host is running, that "
                "MASTER_ADDR names it on every host, and that no firewall is between them"
            )
        detail = str(error).partition("\n")[0]
        raise faults.LostContact(
            f"Rank {launcher.rank} can't join the job: {problem}. The backend says: {detail}"
        ) from error


def _start_heartbeat(timeout: timedelta, on_gpu: bool) -> None:
    place = (torch_private.new_store_connection(), dist.get_rank(), dist.get_world_size())
    traffic = Traffic()
    find_deadlock = DeadlockWatch(*place, traffic)
    faults.roll_call = roll_call = RollCall(*place, traffic)

    def watch(timeout: timedelta) -> str | None:
        traffic.sample()
        return find_deadlock() or roll_call.beat(timeout)

    faults.heartbeat = Heartbeat(*place, timeout, watch=watch, end=faults.end_job, on_gpu=on_gpu)
    atexit.register(_stop_heartbeat)
    atexit.register(_abort_after_failure)


def _abort_after_failure() -> None:
    """An orderly exit waits for NCCL's kernels, which may be waiting for a rank that is gone."""
    if faults.lost or interrupts.disconnected or hasattr(sys, "last_value"):
        faults.abort_nccl()


def _stop_heartbeat() -> None:
    if faults.heartbeat is not None:
        faults.heartbeat.stop()
        faults.heartbeat = faults.roll_call = None


def _leave() -> None:
    """gloo can abort a process whose groups are still there when the interpreter goes."""
    global _joined
    _joined = None
    if dist.is_initialized():
        dist.destroy_process_group()
