"""Plain data parallel."""

from dataclasses import dataclass

from metaopt.comm.group import Group
from metaopt.engines.base import Engine
from metaopt.engines.data_parallel import DataParallelEngine
from metaopt.engines.local import LocalEngine
from metaopt.engines.parameters import Parameters
from metaopt.meta.context import Context
from metaopt.meta.parallel import BUCKET_DOC, BUCKET_MB, ParallelTier
from metaopt.options import option
from metaopt.registry import register


@register
class DataParallel(ParallelTier):
    """Every rank of a replica gets the whole gradient and makes the same update.

        g = Σ weightᵢ·∇lossᵢ / Σ weightᵢ        over the window and the replica's ranks

    It fills the `parallel` tier whenever nothing else does, so its toggle need not be set.
    """

    name = "data_parallel"
    order = 10

    @dataclass
    class Config:
        bucket_mb: float = option(BUCKET_MB, BUCKET_DOC, above=0)

    @classmethod
    def is_required(cls, context: Context) -> bool:
        return True

    @classmethod
    def create_engine(cls, context: Context, parameters: Parameters, group: Group) -> Engine:
        if group.size == 1:
            return LocalEngine(parameters, group)
        return DataParallelEngine(parameters, group, cls.config_in(context).bucket_mb)
