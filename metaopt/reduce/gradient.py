"""A window's gradient, once it is reduced."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist

from metaopt.comm.group import Group
from metaopt.optim.norms import squared_norms
from metaopt.parameters.shard import Shard
from metaopt.parameters.table import Param


class Gradient:
    """Puts off multiplications until the values are read.

    The mean, the loss scale and the clip coefficient so cost one pass over memory between them.

    Args:
        shards: This rank's shards that have a gradient.
        buffers: The memory behind those gradients, in few tensors.
        owned: The gradients that this rank counts. Over the group, they cover each element once.
        factor: What turns the values into the gradient.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        buffers: Sequence[torch.Tensor],
        owned: Mapping[Param, torch.Tensor],
        factor: float,
        group: Group,
    ) -> None:
        self.shards = shards
        self._buffers = buffers
        self._owned, self._values = list(owned), list(owned.values())
        self._factor = factor
        self._group = group
        self.norm = math.nan
        """As `measure` found it, times the factors since."""
        self.is_finite = False
        """Whether `measure` found every element on every rank finite."""
        self._squares: torch.Tensor | None = None

    def scale(self, factor: float) -> None:
        self._factor *= factor
        self.norm *= abs(factor)

    def read(self) -> list[Shard]:
        """The shards, with their gradients brought up to date."""
        if self._factor != 1:
            for buffer in self._buffers:
                buffer.mul_(self._factor)
        self._factor, self._squares = 1.0, None  # The caller may edit the gradients.
        return list(self.shards)

    def squares(self) -> torch.Tensor:
        """Each shard's sum of squares. Before `read`, they may be known already."""
        if self._squares is None or len(self._owned) != len(self.shards):
            return squared_norms([shard.gradient for shard in self.read()], self._group.device)
        return self._squares * self._factor**2

    def owned_squares(self) -> tuple[list[Param], torch.Tensor]:
        """This rank's term of each parameter's sum of squares. It is free after `measure`."""
        if self._squares is None:
            self._squares = squared_norms(self._values, self._group.device)
        return self._owned, self._squares * self._factor**2

    def measure(self) -> None:
        """Collective."""
        self.norm, self.is_finite = self._root_of_sum(self.owned_squares()[1]), True
        if not math.isfinite(self.norm):
            self.read()
            self.norm, self.is_finite = self._measure_with_care()

    def _measure_with_care(self) -> tuple[float, bool]:
        """Squares overflow long before the elements do, so an infinite norm proves nothing."""
        extremes = torch.zeros(2, dtype=torch.float64, device=self._group.device)
        if peaks := [part.abs().max().double() for part in self._values if part.numel()]:
            peak = torch.stack(peaks).max()
            extremes = torch.stack([peak.nan_to_num(0.0, math.inf), peak.isnan().double()])
        largest, has_nan = self._group.all_reduce(extremes, dist.ReduceOp.MAX).tolist()
        if has_nan or largest == math.inf:
            return math.nan if has_nan else math.inf, False
        squares = squared_norms([part / largest for part in self._values], self._group.device)
        return largest * self._root_of_sum(squares), True

    def _root_of_sum(self, squares: torch.Tensor) -> float:
        return math.sqrt(self._group.all_reduce(squares.sum(0, keepdim=True)).item())
