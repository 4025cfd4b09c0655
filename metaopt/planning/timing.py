"""How long an update takes, and where that time goes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

PARTS = {
    "products": "matrix products",
    "attention": "attention",
    "other_kernels": "other kernels",
    "update": "the update",
    "launches": "waiting for launches",
    "communication": "waiting for collectives",
    "pipeline": "idle in the pipeline",
}
"""Each moment of an update belongs to one of these. Hidden communication belongs to none."""

NO_TIMING: Mapping[str, None] = dict.fromkeys(
    ("hardware", "seconds_per_update", "tokens_per_second", "mfu", "seconds_in")
)


@dataclass(frozen=True)
class Timing:
    hardware: str
    seconds_in: Mapping[str, float]
    """For each of `PARTS`, the mean over ranks."""
    tokens: int
    """In an update of the whole job. A row that is no sequence counts as one."""
    operations: float
    """Those that one plain process would need for the same tokens."""
    peak_flops: float
    """Of all the job's devices together."""

    @property
    def seconds_per_update(self) -> float:
        return sum(self.seconds_in.values())

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds_per_update

    @property
    def mfu(self) -> float:
        """Model FLOPs utilization: the share of the devices' peak that the model's work fills."""
        return self.operations / self.seconds_per_update / self.peak_flops

    def to_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in NO_TIMING}

    def __str__(self) -> str:
        total = self.seconds_per_update
        rows = [
            f"  {PARTS[part]:<24}{seconds:>10.4f} s{seconds / total:>7.0%}"
            for part, seconds in self.seconds_in.items()
            if seconds >= total / 1000
        ]
        head = (
            f"On {self.hardware}, an update of {self.tokens:,} tokens takes {total:.4g} s. That is "
            f"{self.tokens_per_second:,.0f} tokens a second, and an MFU of {self.mfu:.1%}."
        )
        return "\n".join([head, *rows])
