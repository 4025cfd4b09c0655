"""Makes groups, and frees the process groups of those that are no longer in use."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from metaopt.comm import sockets
from metaopt.comm.accelerator import is_accelerator
from metaopt.comm.backends.gloo import GlooGroup, threads_without_preemption
from metaopt.comm.backends.relay import RelayGroup
from metaopt.comm.backends.shared_memory import with_shared_memory
from metaopt.comm.faults import communicating
from metaopt.comm.group import Group
from metaopt.comm.rehearsal import RehearsalGroup, is_rehearsal
from metaopt.options.environment import overridden

Partition = Sequence[Sequence[int]]
"""All the ranks of a job, in parts of one size. Each part lists its ranks in rising order."""

MOST_EAGER_RANKS = 8
"""A larger gloo group connects two of its ranks only when they first exchange something."""


class ProcessGroups:
    """The groups of one job. All ranks make the same calls, in the same order."""

    def __init__(
        self, rank: int, hosts: Sequence[str], timeout: timedelta, handle: dist.ProcessGroup
    ) -> None:
        cpu = torch.device("cpu")
        self.everyone = _kind_of_group(cpu)(range(len(hosts)), rank, cpu, handle)
        """All ranks, for CPU tensors and objects."""
        self._rank, self._hosts, self._timeout = rank, hosts, timeout
        self._private: list[tuple[weakref.ref[Group], dist.ProcessGroup]] = []
        self._shared: dict[object, Group] = {}

    def private(self, partition: Partition, device: torch.device, bulky: bool = False) -> Group:
        """Collective. This rank's part of `partition`, with a process group that nothing else uses.

        The group takes tensors on `device` and on the CPU. `bulky` says that its messages are
        large enough to be worth setting up shared memory on one host, or relays between hosts.
        """
        if len(partition[0]) == 1:
            return Group([self._rank], 0, device, None)
        self._free_unused()
        # Bulky messages on the CPU may go from any rank straight to any other.
        group = self._make(partition, device, all_pairs=bulky and device.type == "cpu")
        if bulky and isinstance(group, GlooGroup):
            hosts = [self._hosts[rank] for rank in group.ranks]
            group = with_shared_memory(group) if len(set(hosts)) == 1 else RelayGroup(group, hosts)
        elif isinstance(group, RehearsalGroup):
            group.bulky = bulky
        self._private.append((weakref.ref(group), group.handle))
        return group

    def shared(self, partition: Partition, device: torch.device) -> Group:
        """Collective. Like `private`, but one group serves all who ask, and it is never freed.

        It suits collectives that are waited for at once. A device mesh needs it, since torch takes
        meshes over the same ranks for equal, and its caches mix up their groups.
        """
        key = (tuple(sorted(map(tuple, partition))), device.type, is_accelerator(device))
        if key not in self._shared:
            # A rank that runs a job of its own, as in `verify`, can't make a process group alone.
            is_whole_job = len(self._hosts) == dist.get_world_size()
            self._shared[key] = (self._make if is_whole_job else self.private)(partition, device)
        return self._shared[key]

    def is_private(self, name: str) -> bool:
        """Whether the process group of that name is one that the user never gets."""
        handles = (self.everyone.handle, *(handle for _, handle in self._private))
        return any(handle is not None and handle.group_name == name for handle in handles)

    def spans_hosts(self, partition: Partition) -> bool:
        return any(self._hosts[rank] != self._hosts[part[0]] for part in partition for rank in part)

    def set_timeout(self, timeout: timedelta) -> None:
        """For the groups that exist, and for those to come."""
        self._timeout = timeout
        shared = [group.handle for group in (self.everyone, *self._shared.values())]
        for handle in (*shared, *(handle for _, handle in self._private)):
            if handle is not None:
                handle.set_timeout(timeout)

    def _make(self, partition: Partition, device: torch.device, all_pairs: bool = False) -> Group:
        ranks = next(part for part in partition if self._rank in part)

        def make() -> dist.ProcessGroup:
            parts, backend = [list(part) for part in partition], backend_for(device)
            own, _ = dist.new_subgroups_by_enumeration(parts, self._timeout, backend)
            return own  # type: ignore[no-any-return]

        threads = threads_without_preemption() if device.type == "cpu" else contextlib.nullcontext()
        with communicating("making process groups"), sockets.tracking(), threads:
            handle = make() if all_pairs else connect_sparsely(make, len(ranks))
        return _kind_of_group(device)(ranks, ranks.index(self._rank), device, handle)

    def _free_unused(self) -> None:
        """Collective. Each holds sockets and threads, so a sweep that composes often would run out.

        The garbage collector runs at different times on different ranks, so they have to agree.
        """
        if made := self._private:
            in_use = self.everyone.largest([group() is not None for group, _ in made])
            for (_, handle), used in zip(made, in_use, strict=True):
                if not used:
                    dist.destroy_process_group(handle)
            self._private = [entry for entry, used in zip(made, in_use, strict=True) if used]


def connect_sparsely(make: Callable[[], dist.ProcessGroup], size: int) -> dist.ProcessGroup:
    """Collective. `make` a process group of `size` ranks, with few sockets if it is large.

    By itself gloo connects every rank to every other, though its rings and trees use few of them.
    """
    if size <= MOST_EAGER_RANKS:
        return make()
    with overridden({"TORCH_GLOO_LAZY_INIT": os.environ.get("TORCH_GLOO_LAZY_INIT", "1")}):
        handle = make()
    # These connect the ring and the tree now. A rank's death shows only on a socket that exists.
    message = torch.zeros(size, device="cpu")
    dist.all_reduce(message, group=handle)
    dist.broadcast(message, group=handle, group_src=0)
    return handle


def backend_for(device: torch.device) -> str:
    """For a process group that takes tensors on `device` and on the CPU."""
    if is_rehearsal():
        return dist.Backend.FAKE
    return "gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl"


def _kind_of_group(device: torch.device) -> type[Group]:
    if is_rehearsal():
        return RehearsalGroup
    return Group if is_accelerator(device) else GlooGroup
