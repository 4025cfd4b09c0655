"""What the members of the `replica` tier have in common."""

from __future__ import annotations

import warnings
from dataclasses import replace

from metaopt.comm.agreement import agree
from metaopt.comm.faults import LostContact
from metaopt.comm.tensors import describe_buffers
from metaopt.errors import MetaoptError, StrategyWarning
from metaopt.plugin.base import MetaOptimizer, Refusal
from metaopt.plugin.context import Context
from metaopt.plugin.tiers.bundle import Replicas

REPLICA_SIZE_DOC = "Ranks that share one model. 'node' makes each host a replica."


class ReplicaTier(MetaOptimizer):
    """Splits the job into replicas that train apart and meet now and then.

    Its `Config` has a `replica_size`.
    """

    tier = "replica"
    order = 0
    needs = "elementwise"

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        if context.strategy.engine == "deepspeed":
            return Refusal("DeepSpeed averages every gradient over all ranks. Use engine='native'.")
        size, replicas = cls.config_in(context).replica_size, cls.narrow(context).replicas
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
        return True

    @classmethod
    def narrow(cls, context: Context) -> Context:
        size = cls.config_in(context).replica_size
        replicas: dict[object, list[int]] = {}
        for rank, host in enumerate(context.hosts):
            replicas.setdefault(host if size == "node" else rank // size, []).append(rank)
        return replace(context, replicas=tuple(map(tuple, replicas.values())))

    @classmethod
    def notes(cls, context: Context) -> list[str]:
        inside = cls.narrow(context)
        return [f"{len(inside.replicas)} replicas of size {inside.replica_size}"]

    def setup(self) -> None:
        partition = self.narrow(self.context).replicas
        self.replicas = Replicas(self._run.cluster, partition, self._run.engine)
        self._run.counterparts = self.replicas.counterparts
        self._failure: MetaoptError | None = None

    def step_apart(self) -> None:
        """Close this replica's window. An error waits until the other replicas can hear of it."""
        try:
            self.inner.step()
        except LostContact:
            raise
        except MetaoptError as error:
            if self._failure is None:
                self._failure = error
                message = f"When the replicas next meet, all ranks will raise {error!r}"
                warnings.warn(message, StrategyWarning, stacklevel=2)

    def meet(self) -> None:
        """Collective. Raise on all ranks if a replica has failed, or the replicas don't match."""
        failure, self._failure = self._failure, None
        facts = {
            "the number of windows so far": str(self.windows),
            **self._run.engine.parameters.describe(),
            **describe_buffers(self.model),
        }
        agree(self.replicas.everyone, facts, failure)
