"""A window's gradient, once it is reduced."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist

from metaopt import torch_private
from metaopt.comm.group import Group
from metaopt.comm.readback import Readback
from metaopt.optim.norms import squared_norms
from metaopt.parameters.shard import Shard
from metaopt.parameters.table import Param
from metaopt.reduce.skip import Skip


class Norm:
    """One measurement of a gradient. It is finite if and only if all elements on all ranks are."""

    def __init__(self, value: torch.Tensor | float) -> None:
        self.value = value
        """A number if the host has waited for it, and otherwise a tensor on the device."""
        self._on_host = Readback(value) if isinstance(value, torch.Tensor) else value

    def item(self) -> float:
        """Waits for the measurement, but for nothing that was queued after it."""
        if isinstance(self._on_host, Readback):
            self._on_host = self._on_host.wait().item()
        return self._on_host


class Gradient:
    """Puts off multiplications until the values are read.

    The mean, the loss scale and the clip coefficient so cost one pass over memory between them.

    Args:
        shards: This rank's shards that have a gradient.
        buffers: The memory behind those gradients, in few tensors.
        owned: The gradients that this rank counts. Over the group, they cover each element once.
        factor: What turns the values into the gradient.
        runs_ahead: Whether numbers stay on the device until someone needs them on the host. It
            takes gradients in float32, whose sum of squares in float64 can't overflow.
        squares: The sum of squares of each of `owned`, if it is known.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        buffers: Sequence[torch.Tensor],
        owned: Mapping[Param, torch.Tensor],
        factor: float,
        group: Group,
        runs_ahead: bool,
        squares: torch.Tensor | None = None,
    ) -> None:
        self.shards = shards
        self._buffers = buffers
        self._owned, self._values = list(owned), list(owned.values())
        self._factor: torch.Tensor | float = factor
        self._group = group
        self._squares = squares
        self.runs_ahead = runs_ahead
        self.skip = Skip(shards)
        self.measured: Norm
        """What the latest `measure` found."""
        self._factors_since: list[torch.Tensor | float] = []

    def scale(self, factor: torch.Tensor | float) -> None:
        if isinstance(factor, torch.Tensor):
            factor = factor.reshape(()) if self.runs_ahead else factor.item()
        self._factor = self._factor * factor
        self._factors_since.append(factor)

    def norm(self) -> float:
        """As `measure` found it, times the factors since."""
        return math.prod((abs(float(f)) for f in self._factors_since), start=self.measured.item())

    def norm_tensor(self) -> torch.Tensor:
        """The same as `norm`, with no wait."""
        if not isinstance(self.measured.value, torch.Tensor):
            return torch.scalar_tensor(self.norm(), dtype=torch.float64, device="cpu")
        norm = self.measured.value.clone()
        for factor in self._factors_since:
            norm.mul_(factor).abs_()
        return norm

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

    def measure(self) -> Norm:
        """Collective. Unless it runs ahead, the host waits for the result."""
        norm: torch.Tensor | float = self._root_of_sum(self.owned_squares()[1])
        if not self.runs_ahead and not math.isfinite(norm := float(norm)):
            self.read()
            norm = self._measure_with_care()
        self.measured, self._factors_since = Norm(norm), []
        return self.measured

    def _measure_with_care(self) -> float:
        """Squares overflow long before the elements do, so an infinite norm proves nothing."""
        extremes = torch.zeros(2, dtype=torch.float64, device=self._group.device)
        if peaks := [part.abs().max().double() for part in self._values if part.numel()]:
            peak = torch.stack(peaks).max()
            extremes = torch.stack([peak.nan_to_num(0.0, math.inf), peak.isnan().double()])
        largest, has_nan = self._group.all_reduce(extremes, dist.ReduceOp.MAX).tolist()
        if has_nan or largest == math.inf:
            return math.nan if has_nan else math.inf
        squares = squared_norms([part / largest for part in self._values], self._group.device)
        return min(float(largest) * self._root_of_sum(squares).item(), sys.float_info.max)

    def _root_of_sum(self, squares: torch.Tensor) -> torch.Tensor:
        return self._group.all_reduce(squares.sum(0, keepdim=True))[0].sqrt()
