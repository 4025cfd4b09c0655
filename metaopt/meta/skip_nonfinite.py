"""No update from a gradient that holds inf or NaN."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from metaopt.errors import NonFiniteError
from metaopt.plugin import (
    Context,
    GradientTier,
    Refusal,
    option,
    register,
)


@register
class SkipNonFinite(GradientTier):
    """If any element on any rank of a replica is not finite, all its ranks drop the window.

    It is on by default, and where the stack relies on it, as under a loss scale, it stays on.
    """

    name = "skip_nonfinite"
    order = 0
    needs = "elementwise"
    on_by_default = True
    edits_gradient = False

    @dataclass
    class Config:
        max_in_a_row: int = option(50, "This many skips in a row are a NonFiniteError.", at_least=1)

    config: Config

    @classmethod
    def is_required(cls, context: Context) -> bool:
        return context.skips_nonfinite

    @classmethod
    def notes(cls, context: Context) -> list[str]:
        return [] if getattr(context.strategy, cls.name) else ["on, since the stack relies on it"]

    @classmethod
    def to_deepspeed(cls, config: Config) -> dict[str, Any] | Refusal:
        return {}  # ZeRO and float16 always skip.

    def setup(self) -> None:
        self._in_a_row = 0

    def step(self) -> None:
        self.step_if(self.gradient_norm_tensor() < math.inf, otherwise="nonfinite")
        self._in_a_row = self._in_a_row + 1 if self.outcome.reason == "nonfinite" else 0
        if self._in_a_row >= self.config.max_in_a_row:
            raise NonFiniteError(
                f"The gradient held inf or NaN in {self._in_a_row} windows in a row, and none of "
                "them was applied. Check the data and the loss, or lower the learning rate. The "
                "limit is skip_nonfinite_configs['max_in_a_row']."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"in_a_row": self._in_a_row}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._in_a_row = state["in_a_row"]
