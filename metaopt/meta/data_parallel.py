"""Plain data parallel."""

from dataclasses import dataclass, replace
from typing import Any

from metaopt.options.typed import option
from metaopt.plugin.base import Refusal
from metaopt.plugin.context import Context
from metaopt.plugin.registry import register
from metaopt.plugin.tiers.parallel import BUCKET_DOC, ParallelTier
from metaopt.reduce.create import BUCKET_MB, Parallelism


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
    def to_deepspeed(cls, config: Config) -> dict[str, Any] | Refusal:
        return {}

    @classmethod
    def configure_engine(cls, wanted: Parallelism, context: Context) -> Parallelism:
        return replace(wanted, bucket_mb=cls.config_in(context).bucket_mb)
