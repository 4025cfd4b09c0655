"""Distributed low-communication training."""

from dataclasses import dataclass
from typing import Literal

import torch

from metaopt.meta import option_docs
from metaopt.plugin import (
    AnchoredReplicaTier,
    Context,
    Strategy,
    option,
    register,
)


@register
class Diloco(AnchoredReplicaTier):
    """Replicas train apart for hundreds of windows, then take one Nesterov step together.

        Δ = a − mean over replicas of w
        s ← outer_momentum·s + Δ
        a ← a − outer_lr·(Δ + outer_momentum·s),  and  w ← a

    The optimizer keeps its state.

        strategy.diloco = True
        strategy.diloco_configs = {"replica_size": "node", "comm_dtype": "bfloat16"}

    Douillard et al., "DiLoCo: Distributed Low-Communication Training of Language Models".
    """

    name = "diloco"
    order = 3

    @dataclass
    class Config:
        inner_steps: int = option(500, "Windows in a block.", at_least=1)
        outer_lr: float = option(0.7, "The rate of the outer step.", above=0)
        outer_momentum: float = option(0.9, "Its Nesterov momentum.", at_least=0, below=1)
        replica_size: int | Literal["node"] = option(1, option_docs.REPLICA_SIZE, at_least=1)
        comm_dtype: Literal["float16", "bfloat16"] | None = option(None, option_docs.COMM_DTYPE)

    config: Config

    @classmethod
    def advice(cls, context: Context) -> str | None:
        if (nodes := len(set(context.hosts))) > 1:
            return f"if the link between the {nodes} nodes is slow, they need meet only rarely"
        return None

    @classmethod
    def enable(cls, strategy: Strategy, context: Context) -> None:
        super().enable(strategy, context)
        if len(set(context.hosts)) > 1:
            strategy.diloco_configs = {"replica_size": "node"}

    @classmethod
    def block_length(cls, config: Config) -> int:
        return config.inner_steps

    def outer_step(self, drift: torch.Tensor, velocity: torch.Tensor) -> tuple[torch.Tensor, float]:
        momentum = self.config.outer_momentum
        velocity.mul_(momentum).add_(drift)
        return drift.add_(velocity, alpha=momentum), self.config.outer_lr
