"""What the members of one stack share."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import nn

from metaopt.cluster import Cluster
from metaopt.engines.base import Engine


@dataclass
class Outcome:
    """What one call of `step` or `flush` did."""

    applied: bool = False
    """Whether the weights were updated."""
    reason: str | None = None
    """If not, why: `"accumulating"`, `"nonfinite"`, `"empty"`, or a plugin's own word."""
    grad_norm: float | None = None
    """Of the replica's whole gradient, unscaled and before clipping, if a window closed on one."""
    loss_scale: float = 1.0
    """The one that the next window will use."""


@dataclass
class Run:
    cluster: Cluster
    model: nn.Module
    engine: Engine
    updates: int = 0
    outcome: Outcome = field(default_factory=Outcome)
