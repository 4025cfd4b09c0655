"""Sharded optimizer state and gradients."""

from dataclasses import dataclass
from typing import Literal

from metaopt.comm.group import Group
from metaopt.engines.base import Engine
from metaopt.engines.parameters import Parameters
from metaopt.engines.sharded import ShardedEngine, ShardedGradientEngine
from metaopt.meta.base import MetaOptimizer, Refusal
from metaopt.meta.context import Context
from metaopt.meta.parallel import BUCKET_DOC, BUCKET_MB, ParallelTier
from metaopt.options import option
from metaopt.registry import register


@register
class Sharding(ParallelTier):
    """Each of a replica's N ranks updates 1/N of the weights, and keeps state for those alone.

    The result is that of data parallel.

        strategy.sharding = True
        strategy.sharding_configs = {"stage": 2}

    Rajbhandari et al., "ZeRO: Memory Optimizations Toward Training Trillion Parameter Models".
    """

    name = "sharding"
    order = 0

    @dataclass
    class Config:
        stage: Literal[1, 2] = option(
            1, "1 shards optimizer state. 2 shards gradients too, and sends every micro-batch."
        )
        bucket_mb: float = option(BUCKET_MB, BUCKET_DOC, above=0)

    @classmethod
    def can_apply(cls, context: Context) -> bool | Refusal:
        if context.replica_size == 1:
            remedy = "Raise replica_size" if context.world_size > 1 else "Start more ranks"
            return Refusal(f"a replica is one rank, so there is nothing to shard. {remedy}.")
        if context.needs == "global" and (source := context.needed_by):
            remedy = (
                f"set {source.__name__}.needs to 'elementwise' or 'per_tensor'"
                if issubclass(source, MetaOptimizer)
                else f"call metaopt.declare({source.__name__}, 'elementwise' or 'per_tensor')"
            )
            return Refusal(
                f"{source.__name__} may need to see all tensors at once. If it doesn't, {remedy}."
            )
        return True

    @classmethod
    def notes(cls, context: Context) -> list[str]:
        if context.needs == "per_tensor" and (source := context.needed_by):
            return [f"tensors stay whole for {source.__name__}, so shares may be uneven"]
        return []

    @classmethod
    def create_engine(cls, context: Context, parameters: Parameters, group: Group) -> Engine:
        config = cls.config_in(context)
        engine = ShardedEngine if config.stage == 1 else ShardedGradientEngine
        return engine(parameters, group, config.bucket_mb, context.needs == "per_tensor")
