"""Plain data parallel."""

from dataclasses import dataclass, replace
from typing import Any

from metaopt.meta import option_docs
from metaopt.plugin import (
    Context,
    ParallelTier,
    ReducerSettings,
    Refusal,
    option,
    register,
)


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
        bucket_mb: float = option(ReducerSettings.bucket_mb, option_docs.BUCKET_MB, above=0)

    @classmethod
    def is_required(cls, context: Context) -> bool:
        return True

    @classmethod
    def to_deepspeed(cls, config: Config) -> dict[str, Any] | Refusal:
        return {}

    @classmethod
    def configure_reducer(cls, settings: ReducerSettings, context: Context) -> ReducerSettings:
        return replace(settings, bucket_mb=cls.config_in(context).bucket_mb)
