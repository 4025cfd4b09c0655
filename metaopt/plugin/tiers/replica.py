"""The base class of the `replica` tier."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

from metaopt.comm.agreement import agree
from metaopt.comm.faults import LostContact
from metaopt.comm.meter import span
from metaopt.comm.tensors import average_buffers, average_tensors
from metaopt.errors import MetaoptError, StrategyWarning
from metaopt.model.names import describe_buffers, persistent_buffers
from metaopt.parameters.drift import require_agreement
from metaopt.plugin.base import MetaOptimizer, Refusal
from metaopt.plugin.context import Context
from metaopt.topology import AXES


class ReplicaTier(MetaOptimizer):
    """Splits the job into replicas that train apart, and meet at the end of each block of windows.

    Override `block_ends` and `meet`. A `replica_size` in its `Config` is the number of ranks in a
    replica, or `"node"`. Skipped windows count, so all replicas meet at the same moment.
    """

    tier = "replica"
    needs = "elementwise"

    def block_ends(self) -> bool:
        """Whether the window that has just closed is the last of its block. `windows` counts it."""
        return True

    def meet(self) -> None:
        """Collective. Bring the replicas' `shards()` together. By default it takes their mean.

        The ranks of `self.job.topology.collectives("replica")` have the same shards. Afterwards
        the shards are published, and floating buffers are averaged. `synchronize` calls it too.
        """
        weights = [shard.weight for shard in self.shards()]
        average_tensors(self.job.topology.collectives("replica"), weights)

    @classmethod
    def allows_elastic(cls, config: Any) -> bool:
        """Whether it reaches the other replicas only through `AnchoredReplicaTier.meet`."""
        return False

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        if context.is_elastic:
            return True
        if not (reducer := context.reducer).subgroups:
            return Refusal(
                f"{reducer.name} averages every gradient over all ranks. {reducer.remedy}"
            )
        size, replicas = cls._size(context), cls._replicas(context)
        if len(replicas) < 2:
            return Refusal(
                f"it needs two replicas, but with replica_size {size!r} a job of "
                f"{context.world_size} has one. Start more ranks, or make replicas smaller."
            )
        if len(sizes := {len(ranks) for ranks in replicas}) > 1:
            return Refusal(
                f"replica_size {size!r} splits {context.world_size} ranks into replicas of unequal "
                f"sizes {sorted(sizes)}. Choose a size that divides them evenly."
            )
        if len(replicas[0]) % (least := context.grid.least_replica):
            return Refusal(
                f"a replica has {len(replicas[0])} ranks, but the model is split over {least}. "
                "Make replica_size a multiple of that."
            )
        return True

    @classmethod
    def narrow(cls, context: Context) -> Context:
        if context.is_elastic:  # The whole job is one replica.
            return context
        return replace(context, grid=context.grid.with_replicas(cls._replicas(context)))

    @classmethod
    def notes(cls, context: Context) -> list[str]:
        inside = cls.narrow(context)
        count = context.elastic_replicas if context.is_elastic else inside.axis_size("replica")
        return [f"{count} replicas of size {inside.replica_size}"]

    @classmethod
    def _size(cls, context: Context) -> int | str:
        size: int | str = getattr(cls.config_in(context), "replica_size", 1)
        return context.grid.least_replica if size == 1 else size

    @classmethod
    def _replicas(cls, context: Context) -> list[list[int]]:
        size = cls._size(context)
        replicas: dict[object, list[int]] = {}
        for rank, host in enumerate(context.hosts):
            replicas.setdefault(host if isinstance(size, str) else rank // size, []).append(rank)
        return list(replicas.values())

    _failure: MetaoptError | None = None

    def step(self) -> None:
        try:
            self.inner.step()
        except LostContact:
            raise
        except MetaoptError as error:  # It is raised when the other replicas can raise it too.
            if self.context.is_elastic:
                raise
            if self._failure is None:
                self._failure = error
                message = f"When the replicas next meet, all ranks will raise {error!r}"
                warnings.warn(message, StrategyWarning, stacklevel=2)
        if self.block_ends():
            self._check_replicas()
            require_agreement(self._job.topology.collectives(*AXES), self._job.window.drift.rates())
            self._meeting()

    def synchronize(self) -> None:
        self._check_replicas()
        self.inner.synchronize()
        self._meeting()

    def _check_replicas(self) -> None:
        """Collective. Raise on all ranks if a replica has failed, or the replicas don't match."""
        failure, self._failure = self._failure, None
        facts = {
            "the number of windows so far": str(self.windows),
            **self._job.table.describe(),
            **describe_buffers(self.model),
        }
        agree(self._job.topology.collectives(*AXES), facts, failure)

    def _meeting(self) -> None:
        with span("block_step"):
            self.meet()
            self.publish()
            everyone = self._job.topology.collectives(*AXES)
            average_buffers(everyone, persistent_buffers(self.model).values())
