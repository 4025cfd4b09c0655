"""Clipping of the reduced gradient."""

from dataclasses import dataclass
from typing import Any

import torch

from metaopt.plugin import (
    GradientTier,
    Refusal,
    option,
    register,
)


@register
class GradientClip(GradientTier):
    """Clips once for each window, on the unscaled mean, as `clip_grad_norm_` does in one process.

    With `max_norm`, and with `max_value`:

        g ← g·min(1, max_norm / (‖g‖ + 1e-6))
        g ← clamp(g, ±max_value)
    """

    name = "gradient_clip"
    order = 10
    needs = "elementwise"
    runs_ahead = True

    @dataclass
    class Config:
        max_norm: float = option(1.0, "The largest 2-norm of the whole gradient.", above=0)
        max_value: float | None = option(
            None, "The largest size of an element. It takes the place of max_norm.", above=0
        )

        def __post_init__(self) -> None:
            if self.max_value is not None and self.max_norm != type(self).max_norm:
                raise ValueError("max_norm and max_value are both set. Choose one.")

    config: Config

    @classmethod
    def to_deepspeed(cls, config: Config) -> dict[str, Any] | Refusal:
        if config.max_value is not None:
            return Refusal("it clips by norm only. Use max_norm.")
        return {"gradient_clipping": config.max_norm}

    def setup(self) -> None:
        self.edits_gradient = self.config.max_value is not None
        self._seen = 0
        self._clipped: torch.Tensor | int = 0

    def step(self) -> None:
        if (limit := self.config.max_value) is not None:
            for shard in self.shards():
                shard.gradient.clamp_(-limit, limit)
            self.inner.step()
            return
        norm = self.gradient_norm_tensor()
        factor = torch.div(self.config.max_norm, norm + 1e-6).clamp_(max=1.0)
        self.scale_gradient(factor)
        self.inner.step()
        if not self.is_skipped():
            self._seen, self._clipped = self._seen + 1, (factor < 1).long() + self._clipped

    def stats(self) -> dict[str, float]:
        share, self._seen, self._clipped = int(self._clipped) / max(self._seen, 1), 0, 0
        return {"clipped_share": share} if self.config.max_value is None else {}
