"""The hosts and the device of a job that one process rehearses."""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from metaopt.cluster.cluster import Cluster
from metaopt.comm.group import Group
from metaopt.comm.process_groups import Partition, ProcessGroups
from metaopt.comm.rehearsal import LoneGroup
from metaopt.errors import ClusterError

RANKS_PER_HOST = 8


def pretend_cluster(on_gpu: bool, timeout: timedelta) -> Cluster:
    """The fake process group's ranks, on hosts of `LOCAL_WORLD_SIZE` ranks each."""
    text = os.environ.get("LOCAL_WORLD_SIZE", "").strip() or str(RANKS_PER_HOST)
    if not (text.isdecimal() and len(text) < 12 and (per_host := int(text))):
        raise ClusterError(f"LOCAL_WORLD_SIZE must be a whole number above 0, but is {text!r}.")
    rank = dist.get_rank()
    hosts = tuple(f"host{each // per_host}" for each in range(dist.get_world_size()))
    return Cluster(
        rank=rank,
        local_rank=rank % per_host,
        local_world_size=hosts.count(hosts[rank]),
        device=torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu"),
        launcher="rehearsal",
        hosts=hosts,
        timeout=timeout,
        group=dist.new_group(),
    )


def lone_cluster(hosts: Sequence[str]) -> Cluster:
    """The first rank of a job that has no process group. Use it inside `comm.rehearsal.alone`."""
    no_group: Any = None
    cluster = Cluster(
        rank=0,
        local_rank=0,
        local_world_size=hosts.count(hosts[0]),
        device=torch.device("cpu"),
        launcher="rehearsal",
        hosts=tuple(hosts),
        timeout=timedelta.max,
        group=no_group,
    )
    cluster.process_groups = groups = _LoneGroups(0, hosts, cluster.timeout, no_group)
    cluster.everyone = groups.everyone = groups.shared([range(len(hosts))], cluster.device)
    return cluster


class _LoneGroups(ProcessGroups):
    def private(self, partition: Partition, device: torch.device, bulky: bool = False) -> Group:
        return self.shared(partition, device)

    def shared(self, partition: Partition, device: torch.device) -> Group:
        return LoneGroup(next(part for part in partition if 0 in part), device)
