"""A window's gradient, once it is reduced."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist

from metaopt.comm.group import Group
from metaopt.engines.shard import Shard
from metaopt.optim.norms import squared_norms


class Gradient:
    """Puts off multiplications until the values are read.

    The mean, the loss scale and the clip coefficient so cost one pass over memory between them.

    Args:
        shards: This rank's shards that have a gradient.
        buffers: The memory behind those gradients, in few tensors.
        share: The values that this rank counts. Together, the group's shares cover each once.
        factor: What turns the values into the gradient.
        squares: Each shard's sum of squares, where the group is one rank and knows them.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        buffers: Sequence[torch.Tensor],
        share: Sequence[torch.Tensor],
        factor: float,
        group: Group,
        squares: Sequence[float] | None = None,
    ) -> None:
        self.shards = shards
        self._buffers = buffers
        self._share = share
        self._factor = factor
        self._group = group
        self._measured: tuple[float, bool] | None = None
        self._squares = squares
        if squares is not None and math.isfinite(total := sum(squares)):
            self._measured = (math.sqrt(total), True)

    def scale(self, factor: float) -> None:
        self._factor *= factor

    def read(self) -> list[Shard]:
        """The shards, with their gradients brought up to date."""
        if self._factor != 1:
            for buffer in self._buffers:
                buffer.mul_(self._factor)
        # The caller may edit the gradients, so what was measured no longer holds.
        self._factor, self._measured, self._squares = 1.0, None, None
        return list(self.shards)

    def squares(self) -> torch.Tensor:
        """Each shard's sum of squares. Before `read`, they may be known already."""
        if self._squares is None or not math.isfinite(sum(self._squares)):
            return squared_norms([shard.gradient for shard in self.read()], self._group.device)
        return torch.tensor(self._squares, dtype=torch.float64, device="cpu") * self._factor**2

    def norm(self) -> float:
        """Collective."""
        return self._measure()[0] * abs(self._factor)

    def is_finite(self) -> bool:
        """Collective. Whether every element on every rank is finite."""
        return self._measure()[1]

    def _measure(self) -> tuple[float, bool]:
        if self._measured is None:
            norm = self._norm_of(self._share)
            self._measured = (norm, True) if math.isfinite(norm) else self._measure_with_care()
        return self._measured

    def _measure_with_care(self) -> tuple[float, bool]:
        """Squares overflow long before the elements do, so an infinite norm proves nothing."""
        extremes = torch.zeros(2, dtype=torch.float64, device=self._group.device)
        if peaks := [part.abs().max().double() for part in self._share if part.numel()]:
            peak = torch.stack(peaks).max()
            extremes = torch.stack([peak.nan_to_num(0.0, math.inf), peak.isnan().double()])
        largest, has_nan = self._group.all_reduce(extremes, dist.ReduceOp.MAX).tolist()
        if has_nan or largest == math.inf:
            return math.nan if has_nan else math.inf, False
        return largest * self._norm_of([part / largest for part in self._share]), True

    def _norm_of(self, parts: Sequence[torch.Tensor]) -> float:
        total = squared_norms(parts, self._group.device).sum(0, keepdim=True)
        return math.sqrt(self._group.all_reduce(total).item())
