"""Local SGD whose blocks follow the loss."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from metaopt.errors import MetaoptError
from metaopt.meta import option_docs
from metaopt.plugin import (
    AnchoredReplicaTier,
    option,
    register,
)

LONGEST_BLOCK = 16


@register
class AdaptiveLocalSgd(AnchoredReplicaTier):
    """Like `localsgd`, but each meeting sets the gap to the next from the loss and the rate.

        k = ⌈√(init_k_steps·(lr₀/lr)·(L/L₀))⌉        held within 1 to 16

    L is the window's loss, as a mean over replicas, and lr the first group's rate. L₀ and lr₀ are
    those of the first window. It learns the loss from `optimizer.backward`.

        strategy.adaptive_localsgd = True
        strategy.adaptive_localsgd_configs = {"init_k_steps": 8}

    Wang and Joshi, "Adaptive Communication Strategies to Achieve the Best Error-Runtime Trade-off
    in Local-Update SGD".
    """

    name = "adaptive_localsgd"
    order = 2
    keeps_velocity = False

    @dataclass
    class Config:
        init_k_steps: int = option(1, "Windows in the first block.", at_least=1)
        begin_step: int = option(1, "Up to this window, they meet after every one.", at_least=0)
        replica_size: int | Literal["node"] = option(1, option_docs.REPLICA_SIZE, at_least=1)
        comm_dtype: Literal["float16", "bfloat16", "int8", "int4"] | None = option(
            None, option_docs.COMM_DTYPE
        )

    config: Config

    @classmethod
    def block_length(cls, config: Config) -> int:
        return config.init_k_steps

    def setup(self) -> None:
        super().setup()
        self._gap, self._last_meeting = self.config.init_k_steps, self.config.begin_step
        self._first: tuple[float, float] | None = None

    def block_ends(self) -> bool:
        return not self.config.begin_step < self.windows < self._last_meeting + self._gap

    def step(self) -> None:
        losses = self.job.losses
        super().step()
        adapts = self.windows > self.config.begin_step and self.block_ends()
        if self._first is not None and not adapts:
            return
        loss = self._mean_loss(losses)
        lr = float(self.job.param_groups[0]["lr"])
        if self._first is None and math.isfinite(loss):
            self._first = (loss, lr)
        if adapts:
            self._last_meeting, self._gap = self.windows, self._next_gap(loss, lr)

    def _next_gap(self, loss: float, lr: float) -> int:
        """Where the formula has no value, as after an empty window, the gap stays."""
        first_loss, first_lr = self._first or (math.nan, math.nan)
        ratio = torch.tensor(first_lr * loss, dtype=torch.float64) / (lr * first_loss)
        gap = (self.config.init_k_steps * ratio).sqrt().ceil().clamp(1, LONGEST_BLOCK).item()
        return int(gap) if math.isfinite(gap + loss) else self._gap

    def _mean_loss(self, losses: list[tuple[torch.Tensor | None, float]]) -> float:
        """Collective. Over the replicas that had any data."""
        total = sum(loss.item() * weight for loss, weight in losses if loss is not None)
        own = [total, sum(weight for _, weight in losses), any(x is None for x, _ in losses)]
        sums = self.job.topology.collectives("data").all_reduce(
            torch.tensor(own, dtype=torch.float64, device="cpu")
        )
        total, weight, unknown = sums.tolist()
        own = [total / weight if weight else 0.0, weight > 0, unknown]
        sums = self.job.topology.collectives("replica").all_reduce(sums.new_tensor(own))
        if sums[2]:
            raise MetaoptError(
                "adaptive_localsgd follows the loss, which a plain loss.backward() does not tell "
                "it. Call optimizer.backward(loss) in its place."
            )
        return (sums[0] / sums[1]).item()

    def stats(self) -> dict[str, float]:
        return {"block_length": self._gap}

    def state_dict(self) -> dict[str, Any]:
        own = {"gap": self._gap, "last_meeting": self._last_meeting, "first": self._first}
        return super().state_dict() | own

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._gap, self._last_meeting = state["gap"], state["last_meeting"]
        self._first = state["first"]
