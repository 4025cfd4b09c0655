"""Local SGD."""

from dataclasses import dataclass
from typing import Literal

from metaopt.meta import option_docs
from metaopt.plugin import (
    AnchoredReplicaTier,
    option,
    register,
)


@register
class LocalSgd(AnchoredReplicaTier):
    """Replicas train apart, and take the mean of their weights every `k_steps` windows.

        w ← mean over replicas of w        when n ≤ begin_step, or n = begin_step + j·k_steps

    The optimizer may be any, and its state stays each replica's own.

        strategy.localsgd = True
        strategy.localsgd_configs = {"k_steps": 8, "begin_step": 500}

    Lin et al., "Don't Use Large Mini-Batches, Use Local SGD".
    """

    name = "localsgd"
    order = 1
    keeps_velocity = False

    @dataclass
    class Config:
        k_steps: int = option(1, "Windows between meetings.", at_least=1)
        begin_step: int = option(1, "Up to this window, they meet after every one.", at_least=0)
        replica_size: int | Literal["node"] = option(1, option_docs.REPLICA_SIZE, at_least=1)
        comm_dtype: Literal["float16", "bfloat16", "int8", "int4"] | None = option(
            None, option_docs.COMM_DTYPE
        )

    config: Config

    @classmethod
    def allows_elastic(cls, config: Config) -> bool:
        return True

    @classmethod
    def block_length(cls, config: Config) -> int:
        return config.k_steps

    def block_ends(self) -> bool:
        since = self.windows - self.config.begin_step
        return since <= 0 or since % self.config.k_steps == 0
