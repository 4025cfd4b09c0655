"""Which ranks share a host, and how many threads that leaves for each."""

from __future__ import annotations

import math
import os
import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from metaopt.cluster import network


@dataclass(frozen=True)
class Location:
    """Where one rank runs."""

    host: str
    addresses: tuple[str, ...]
    cores: frozenset[int]

    @classmethod
    def here(cls) -> Location:
        # IPv6 addresses come and go by themselves.
        addresses = sorted(a for a in network.outward_addresses() if ":" not in a)
        return cls(socket.gethostname(), tuple(addresses), allowed_cores())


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
