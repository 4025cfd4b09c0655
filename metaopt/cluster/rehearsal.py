"""The hosts and the device of a job that one process rehearses."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from metaopt.cluster.cluster import Cluster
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
