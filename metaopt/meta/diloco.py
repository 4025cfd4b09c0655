"""Distributed low-communication training."""

from dataclasses import dataclass
from typing import Literal

import torch

from metaopt.meta import option_docs
from metaopt.plugin import (
    AnchoredReplicaTier,
    Context,
    Refusal,
    Strategy,
    find_blocks,
    option,
    register,
)


@register
class Diloco(AnchoredReplicaTier):
    """Replicas train apart for hundreds of windows, then take one Nesterov step together.

        Δ = a − mean over replicas of w
        s ← outer_momentum·s + Δ
        a ← a − outer_lr·(Δ + outer_momentum·s)
        w ← local_share·w + (1 − local_share)·a

    The optimizer keeps its state. Block i of the model belongs to fragment i mod `fragments`. The
    fragments take turns to send Δ, and its step comes `delay` windows later.

        strategy.diloco = True
        strategy.diloco_configs = {"replica_size": "node", "comm_dtype": "bfloat16"}

    Douillard et al., "DiLoCo: Distributed Low-Communication Training of Language Models", and
    "Streaming DiLoCo with Overlapping Communication".
    """

    name = "diloco"
    order = 3

    @dataclass
    class Config:
        inner_steps: int = option(500, "Windows in a block.", at_least=1)
        outer_lr: float = option(0.7, "The rate of the outer step.", above=0)
        outer_momentum: float = option(0.9, "Its Nesterov momentum.", at_least=0, below=1)
        replica_size: int | Literal["node"] = option(1, option_docs.REPLICA_SIZE, at_least=1)
        comm_dtype: Literal["float16", "bfloat16", "int8", "int4"] | None = option(
            None, option_docs.COMM_DTYPE
        )
        fragments: int = option(1, "Parts of the model that are sent in turn.", at_least=1)
        delay: int = option(0, "Windows that run while a part travels.", at_least=0)
        local_share: float = option(
            0.0, "The share of its own weights that a replica keeps.", at_least=0, at_most=1
        )

        def __post_init__(self) -> None:
            if self.delay >= self.inner_steps or self.fragments > self.inner_steps:
                raise ValueError(
                    f"delay must be below inner_steps, and fragments at most that, but they are "
                    f"{self.delay}, {self.fragments} and {self.inner_steps}."
                )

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
    def can_apply(cls, context: Context) -> bool | Refusal:
        fragments = cls.config_in(context).fragments
        if fragments > 1 and fragments > (blocks := len(find_blocks(context.model))):
            return Refusal(f"it has {fragments} fragments, but the model repeats {blocks} blocks.")
        return super().can_apply(context)

    @classmethod
    def streaming(cls, config: Config) -> tuple[int, int, float]:
        return config.fragments, config.delay, config.local_share

    @classmethod
    def allows_elastic(cls, config: Config) -> bool:
        return True

    @classmethod
    def block_length(cls, config: Config) -> int:
        return config.inner_steps

    def outer_step(self, drift: torch.Tensor, velocity: torch.Tensor) -> tuple[torch.Tensor, float]:
        momentum = self.config.outer_momentum
        velocity.mul_(momentum).add_(drift)
        return drift.add_(velocity, alpha=momentum), self.config.outer_lr
