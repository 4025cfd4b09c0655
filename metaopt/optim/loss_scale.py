"""The rule by which a dynamic loss scale moves."""

from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class LossScale:
    """A scale, and the run of good or bad steps since it last moved."""

    value: float
    good: int = 0
    bad: int = 0

    def after_overflow(self, patience: int, ratio: float, floor: float) -> Self:
        if self.bad + 1 < patience:
            return replace(self, good=0, bad=self.bad + 1)
        return type(self)(max(self.value * ratio, floor))

    def after_success(self, patience: int, ratio: float, ceiling: float) -> Self:
        if self.good + 1 < patience:
            return replace(self, good=self.good + 1, bad=0)
        return type(self)(min(self.value * ratio, ceiling))
