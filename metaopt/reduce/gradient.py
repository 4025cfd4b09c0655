"""A window's gradient, once it is reduced."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist

from metaopt import torch_private
from metaopt.comm.group import Group
from metaopt.comm.readback import Readback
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
        self._factor: torch.Tensor | float = factor
        self._group = group
        self.norm = math.nan
        """As `measure` found it, times the factors since."""
        self.is_finite = False
        """Whether `measure` found every element on every rank finite."""
        self.is_spent = False
        """Whether the update from it has been queued, ahead of the host's decision."""
        self._squares: torch.Tensor | None = None

    def scale(self, factor: float) -> None:
        self._factor = self._factor * factor
        self.norm *= abs(factor)

    def scale_on_device(self, factor: torch.Tensor | float) -> None:
        """For gradients in float32, and a factor that the host need not know. `norm` stays."""
        self._factor = self._factor * factor

    def take_divisor(self) -> torch.Tensor | None:
        """In place of `read`, for a kernel that itself divides the gradients, in place."""
        factor, self._factor, self._squares = self._factor, 1.0, None
        if isinstance(factor, torch.Tensor):
            return factor.reciprocal().float()
        divisor = 1 / factor if factor else math.inf
        device = self._group.device
        return None if factor == 1 else torch.full((), divisor, dtype=torch.float32, device=device)

    def read(self) -> list[Shard]:
        """The shards, with their gradients brought up to date."""
        if isinstance(self._factor, torch.Tensor):
            torch_private.scale_all(self._buffers, self._factor.float())
        elif self._factor != 1:
            torch_private.scale_all(self._buffers, self._factor)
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
        self.start_measuring()
        self.finish_measuring()

    def start_measuring(self) -> torch.Tensor:
        """Collective. Returns the norm on the device, and sends it on its way to the host."""
        norm = self._root_of_sum(self.owned_squares()[1])
        self._readback = Readback(norm)
        return norm

    def finish_measuring(self, may_overflow: bool = True) -> None:
        """Collective. `may_overflow` says whether finite elements can have an infinite norm."""
        self.norm = self._readback.wait().item()
        self.is_finite = math.isfinite(self.norm)
        if may_overflow and not self.is_finite:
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
        return largest * self._root_of_sum(squares).item(), True

    def _root_of_sum(self, squares: torch.Tensor) -> torch.Tensor:
        return self._group.all_reduce(squares.sum(0, keepdim=True))[0].sqrt()
