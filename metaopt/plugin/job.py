"""What the members of one stack share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from metaopt.cluster import Cluster
from metaopt.comm.group import Group
from metaopt.parameters.shard import Shard
from metaopt.parameters.table import Slot
from metaopt.reduce.base import Engine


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
class LastGradient:
    """What this rank knows of the last window that had a gradient."""

    norm: float = math.nan
    slots: Sequence[Slot] = ()
    squares: torch.Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.float64))
    """This rank's part in the sum of squares of each of `slots`."""
    shards: Sequence[Shard] = ()
    trust_ratios: torch.Tensor | None = None
    """For each of `shards`, if a rule has any."""


@dataclass
class Run:
    cluster: Cluster
    model: nn.Module
    engine: Engine
    updates: int = 0
    outcome: Outcome = field(default_factory=Outcome)
    last_gradient: LastGradient = field(default_factory=LastGradient)
    counterparts: Group | None = None
    """Where there are replicas: one rank of each, all holding the same shards."""
