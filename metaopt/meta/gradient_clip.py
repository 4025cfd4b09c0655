"""Clipping of the reduced gradient."""

from dataclasses import dataclass
from typing import Any

from metaopt.optim.on_device import DeviceUpdate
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
        self._seen = self._clipped = 0

    def step(self) -> None:
        if (limit := self.config.max_value) is not None:
            for shard in self.shards():
                shard.gradient.clamp_(-limit, limit)
        else:
            factor = min(self.config.max_norm / (self.gradient_norm() + 1e-6), 1.0)
            self.scale_gradient(factor)
            self._seen, self._clipped = self._seen + 1, self._clipped + (factor < 1)
        self.inner.step()

    def _can_queue(self, may_skip: bool) -> bool:
        return self.config.max_value is None and self.inner._can_queue(may_skip)

    def _queue(self, update: DeviceUpdate) -> None:
        factor = self.config.max_norm / (update.norm * update.factor + 1e-6)
        update.factor = update.factor * factor.clamp(max=1.0)
        self.inner._queue(update)

    def stats(self) -> dict[str, float]:
        share, self._seen, self._clipped = self._clipped / max(self._seen, 1), 0, 0
        return {"clipped_share": share} if self.config.max_value is None else {}
