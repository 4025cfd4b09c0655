"""A window's gradient, once it is reduced."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist

from metaopt.comm.group import Group
from metaopt.optim.norms import squared_norms
from metaopt.parameters.shard import Shard
from metaopt.parameters.table import Slot


class Gradient:
    """Puts off multiplications until the values are read.

    The mean, the loss scale and the clip coefficient so cost one pass over memory between them.

    Args:
        shards: This rank's shards that have a gradient.
        buffers: The memory behind those gradients, in few tensors.
        share: The values that this rank counts. Together, the group's shares cover each once.
        factor: What turns the values into the gradient.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        buffers: Sequence[torch.Tensor],
        share: Mapping[Slot, torch.Tensor],
        factor: float,
        group: Group,
    ) -> None:
        self.shards = shards
        self.finished: set[Slot] = set()
        """Those whose gradient has the optimizer's momentum and decay in it already."""
        self._buffers = buffers
        self._counted, self._share = list(share), list(share.values())
        self._factor = factor
        self._group = group
        self._measured: tuple[float, bool] | None = None
        self._squares: torch.Tensor | None = None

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
        known = self._measured is not None and len(self._counted) == len(self.shards)
        if not known or self._squares is None:
            return squared_norms([shard.gradient for shard in self.read()], self._group.device)
        return self._squares * self._factor**2

    def share_of_squares(self) -> tuple[list[Slot], torch.Tensor]:
        """This rank's part in each parameter's sum of squares. It is free after `norm`."""
        squares = self._squares
        if squares is None:
            squares = squared_norms(self._share, self._group.device)
        return self._counted, squares * self._factor**2

    def norm(self) -> float:
        """Collective."""
        return self._measure()[0] * abs(self._factor)

    def is_finite(self) -> bool:
        """Collective. Whether every element on every rank is finite."""
        return self._measure()[1]

    def _measure(self) -> tuple[float, bool]:
        if self._measured is None:
            squares = squared_norms(self._share, self._group.device)
            if math.isfinite(norm := self._root_of_sum(squares)):
                self._measured, self._squares = (norm, True), squares
            else:
                self._measured = self._measure_with_care()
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
        squares = squared_norms([part / largest for part in self._share], self._group.device)
        return largest * self._root_of_sum(squares), True

    def _root_of_sum(self, squares: torch.Tensor) -> float:
        return math.sqrt(self._group.all_reduce(squares.sum(0, keepdim=True)).item())
