"""Under `elastic`: what a replica that joins, or has fallen behind, takes from a live one."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from metaopt.cluster import Cluster
from metaopt.cluster.seat import JOINED
from metaopt.elastic.meeting import START
from metaopt.elastic.membership import Membership
from metaopt.elastic.standing import Standing
from metaopt.errors import ClusterError
from metaopt.model.names import persistent_buffers
from metaopt.parameters.drift import checksum
from metaopt.parameters.placement import inner_tensors, stored_values
from metaopt.runtime import state_dict as packing
from metaopt.runtime.scheduler import WrappedScheduler
from metaopt.runtime.state import SCHEDULERS, TRACKED, Owner, RunState, Scope, tracked_among

_memberships: weakref.WeakKeyDictionary[Cluster, Membership] = weakref.WeakKeyDictionary()


def new_membership(cluster: Cluster, setup: Mapping[str, str], config: Any) -> Membership:
    """Collective. A job is one replica, so this ends the membership of an earlier `compose`."""
    assert cluster.seat is not None
    if (earlier := _memberships.pop(cluster, None)) is not None:
        earlier.close()
    group = cluster.process_groups.private([range(cluster.world_size)], torch.device("cpu"))
    sizes = {"the number of ranks": cluster.world_size, "METAOPT_REPLICAS": cluster.seat.replicas}
    _memberships[cluster] = Membership(
        cluster.seat,
        group,
        {**setup, **{key: str(size) for key, size in sizes.items()}},
        min_replicas=config.min_replicas,
        timeout=config.timeout,
        longest_wait=0.9 * cluster.timeout.total_seconds(),  # The other ranks wait for the first.
    )
    return _memberships[cluster]


class Healing:
    """Each rank takes the state of its twin, which has the same shards."""

    def __init__(self, run: RunState, membership: Membership) -> None:
        self._run, self._membership = run, membership
        self._joined_at: int | None = None
        self._schedulers: list[tuple[Any, int]] = []

    def join(self) -> None:
        """Collective."""
        membership, run = self._membership, self._run
        try:
            membership.join(hash(tuple(map(checksum, self._tensors()))))
        except ClusterError:
            membership.close()  # Or the others would go on waiting for it.
            raise
        state = self._hand_over()
        if state is not None and membership.donor and membership.donor.purpose != START:
            # The script has yet to make these, and each replica reads as far as its donor has.
            self._joined_at = run.job.window.closed
            self._schedulers = state[SCHEDULERS]
            run.unclaimed = {name: state[TRACKED + name] for name in tracked_among(state)}
            for item in run.items(Owner.DATA):
                value = state[item.key]
                if item.scope is Scope.ALL_DATA_RANKS:
                    values = run.cluster.everyone.gather_objects(value)
                    value = [values[rank] for rank in run.job.topology.grid.readers]
                item.load(value)
        if marker := os.environ.get(JOINED):
            with contextlib.suppress(OSError):
                Path(marker).touch()

    def after_step(self) -> bool:
        """Collective. Returns whether the state has been replaced."""
        if (state := self._hand_over()) is None:
            return False
        for scheduler, (saved, behind) in zip(self._run.schedulers, state[SCHEDULERS], strict=True):
            scheduler.load_state_dict(saved)
            scheduler._fall_behind(behind)
        return True

    def has_joined_since(self, stored: Standing | None) -> bool:
        """Whether it has just taken the state of a running job, which is not behind `stored`."""
        is_behind = stored is not None and self._membership.standing.is_behind(stored)
        return self._joined_at == self._run.job.window.closed and not is_behind

    def catch_up_scheduler(self, scheduler: WrappedScheduler) -> None:
        if self._schedulers:
            saved, behind = self._schedulers.pop(0)
            scheduler.load_state_dict(saved)
            scheduler._resume(behind)

    def _hand_over(self) -> Any:
        """Give a state to those who wait for one. Or load the one that has come, and return it."""
        run, membership = self._run, self._membership
        if membership.is_donor:
            membership.offer_state(
                {
                    "tensors": list(self._tensors()),
                    "optimizer": packing.pack(run),
                    **{item.key: item.save() for item in run.items(Owner.USER, Owner.DATA)},
                }
            )
        if (state := membership.take_state()) is not None:
            for tensor, values in zip(self._tensors(), state["tensors"], strict=True):
                tensor.copy_(values)
            packing.unpack(state["optimizer"], run)
            run.job.window.accept_parameters()
        return state

    def _tensors(self) -> Iterator[torch.Tensor]:
        table = self._run.job.table
        for parameter in table.named_tensors().values():
            yield from map(stored_values, inner_tensors(parameter).values() or [parameter])
        yield from (buffer.data for buffer in persistent_buffers(table.model).values())
