"""Which ranks share a host, and which GPU and how many threads that leaves for each."""

from __future__ import annotations

import math
import os
import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from metaopt.cluster import network
from metaopt.errors import ClusterError


@dataclass(frozen=True)
class Location:
    """Where one rank runs."""

    host: str
    addresses: tuple[str, ...]
    cores: frozenset[int]
    gpus: tuple[str, ...] = ()
    """The UUIDs of those that it sees, if it is to train on one."""

    @classmethod
    def here(cls, on_gpu: bool) -> Location:
        # IPv6 addresses come and go by themselves.
        addresses = sorted(a for a in network.outward_addresses() if ":" not in a)
        visible = range(torch.cuda.device_count() if on_gpu else 0)
        gpus = tuple(str(torch.cuda.get_device_properties(index).uuid) for index in visible)
        return cls(socket.gethostname(), tuple(addresses), allowed_cores(), gpus)


def name_hosts(locations: Sequence[Location]) -> tuple[str, ...]:
    """A name for each rank's host. Machines made from one image may all have the same host name."""
    machines = {(location.host, location.addresses) for location in locations}
    uses = Counter(host for host, _ in machines)
    return tuple(
        location.host
        if uses[location.host] == 1
        else f"{location.host} ({', '.join(location.addresses)})"
        for location in locations
    )


def choose_gpus(locations: Sequence[Location], local_ranks: Sequence[int]) -> list[int]:
    """For each rank, the index of its own GPU among those that it sees."""
    indices, takers = [], dict[tuple[str, str], int]()
    hosts = name_hosts(locations)
    for rank, (host, location) in enumerate(zip(hosts, locations, strict=True)):
        visible = len(location.gpus)
        # A scheduler that binds one GPU to each task shows it to that task as number 0.
        index = 0 if visible == 1 else local_ranks[rank]
        if index >= visible:
            problem = f"Local rank {local_ranks[rank]} has no GPU: {host} shows {visible}"
        elif (taker := takers.setdefault((host, location.gpus[index]), rank)) != rank:
            problem = f"Ranks {taker} and {rank} would share one GPU of {host}, which NCCL refuses"
        else:
            indices.append(index)
            continue
        raise ClusterError(
            f"{problem}. Start at most one rank for each GPU. To train on CPUs, use "
            "init(backend='gloo') or set CUDA_VISIBLE_DEVICES to nothing."
        )
    return indices


def thread_share(own: frozenset[int], on_host: Sequence[frozenset[int]], quota: float) -> int:
    """Threads for a rank that may run on the cores `own`, given those of all its host's ranks."""
    sharers = sum(not own.isdisjoint(cores) for cores in on_host)
    return max(1, int(min(len(own) / sharers, quota / len(on_host))))


def allowed_cores() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def cpu_quota(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    """A container sees all of its host's cores, but may use only so many cores' worth of time."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((cgroup / f).read_text() for f in files).split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return quota / period
    return math.inf
