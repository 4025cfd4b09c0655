"""Makes groups, and frees the process groups of those that are no longer in use."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist

from metaopt.cluster import Cluster
from metaopt.cluster.faults import communicating
from metaopt.comm.group import GlooGroup, Group
from metaopt.comm.shared import with_shared_memory

# One entry for each call of `split` that made process groups, in the same order on every rank.
_made: weakref.WeakKeyDictionary[Cluster, list[tuple[weakref.ref[Group], dist.ProcessGroup]]]
_made = weakref.WeakKeyDictionary()
_lasting: weakref.WeakKeyDictionary[Cluster, dict[object, Group]] = weakref.WeakKeyDictionary()


def everyone(cluster: Cluster) -> Group:
    """All ranks, for CPU tensors and objects. Making it takes no collective."""
    return GlooGroup(range(cluster.world_size), cluster.rank, torch.device("cpu"), cluster._group)


def split(
    cluster: Cluster, partition: Sequence[Sequence[int]], device: torch.device, bulky: bool = False
) -> Group:
    """Collective. This rank's part of `partition`, with a process group that nothing else uses.

    The parts are of one size, and each lists its ranks in rising order. The group takes tensors
    on `device` and on the CPU. `bulky` says that its messages are worth setting up shared memory.
    """
    ranks = next(part for part in partition if cluster.rank in part)
    kind, backend = (GlooGroup, "gloo") if device.type == "cpu" else (Group, "cpu:gloo,cuda:nccl")
    if len(ranks) == 1:
        return kind(ranks, 0, device, None)

    _free_unused(cluster)
    with communicating("making process groups"):
        handle, _ = dist.new_subgroups_by_enumeration(
            [list(part) for part in partition], timeout=cluster._timeout, backend=backend
        )
    group = kind(ranks, ranks.index(cluster.rank), device, handle)
    _made[cluster].append((weakref.ref(group), handle))
    on_one_host = len({cluster._hosts[rank] for rank in ranks}) == 1
    return with_shared_memory(group) if bulky and on_one_host and device.type == "cpu" else group


def lasting_split(
    cluster: Cluster, partition: Sequence[Sequence[int]], device: torch.device
) -> Group:
    """Collective. Like `split`, but one group serves all who ask for it, and it is never freed.

    It suits collectives that are waited for at once. A device mesh needs it, since torch takes
    meshes over the same ranks for equal, and its caches mix up their groups.
    """
    groups, key = _lasting.setdefault(cluster, {}), (tuple(map(tuple, partition)), device.type)
    if key not in groups:
        groups[key] = split(cluster, partition, device)
    return groups[key]


def subdivide(
    partition: Sequence[Sequence[int]], size: int
) -> tuple[list[Sequence[int]], list[Sequence[int]]]:
    """Cut each part into runs of `size`. Returns the runs, and the ranks at one place in them."""
    runs = [part[start : start + size] for part in partition for start in range(0, len(part), size)]
    return runs, [part[place::size] for part in partition for place in range(size)]


def _free_unused(cluster: Cluster) -> None:
    """Collective. Each holds sockets and threads, so a sweep that composes often would run out.

    The garbage collector runs at different times on different ranks, so they have to agree.
    """
    if made := _made.setdefault(cluster, []):
        users = torch.tensor([group() is not None for group, _ in made], device="cpu").int()
        in_use = everyone(cluster).all_reduce(users).tolist()
        for (_, handle), used in zip(made, in_use, strict=True):
            if not used:
                dist.destroy_process_group(handle)
        made[:] = [entry for entry, used in zip(made, in_use, strict=True) if used]
