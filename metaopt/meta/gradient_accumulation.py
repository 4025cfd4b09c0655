"""One update for several micro-batches."""

from dataclasses import dataclass, replace
from typing import Any

from metaopt.plugin import (
    Context,
    Refusal,
    WindowTier,
    option,
    register,
)


@register
class GradientAccumulation(WindowTier):
    """Holds the update back until the window has `k_steps` micro-batches.

    The gradient is the mean over the window's items, so don't divide the loss by `k_steps`.

        strategy.gradient_accumulation = True
        strategy.gradient_accumulation_configs = {"k_steps": 4}
    """

    name = "gradient_accumulation"
    aliases = ("gradient_merge",)
    order = 0

    @dataclass
    class Config:
        k_steps: int = option(1, "Micro-batches in a window.", at_least=1)
        avg: bool = option(True, "If false, the mean is multiplied by the micro-batches it covers.")

    config: Config

    @classmethod
    def to_deepspeed(cls, config: Config) -> dict[str, Any] | Refusal:
        if not config.avg:
            return Refusal("it always takes the mean. Set avg, and raise the learning rate.")
        return {"gradient_accumulation_steps": config.k_steps}

    @classmethod
    def narrow(cls, context: Context) -> Context:
        return replace(context, micro_batches=cls.config_in(context).k_steps)

    def closes_window(self) -> bool:
        return self.micro_batches + 1 >= self.config.k_steps and self.inner.closes_window()

    def closing_factor(self) -> float:
        return (1 if self.config.avg else self.micro_batches + 1) * self.inner.closing_factor()

    def step(self) -> None:
        if self.micro_batches >= self.config.k_steps:
            self._undo_mean()
            self.inner.step()
        else:
            self.outcome.reason = "accumulating"

    def flush(self) -> None:
        self._undo_mean()
        self.inner.flush()

    def _undo_mean(self) -> None:
        if not self.config.avg:
            self.scale_gradient(self.micro_batches)
