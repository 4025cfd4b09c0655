"""A window's gradient between its reduction and its update, while the script may edit it."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import torch

from metaopt import torch_private
from metaopt.comm.accelerator import is_accelerator
from metaopt.optim.norms import squared_norms
from metaopt.optim.on_device import to_device
from metaopt.parameters.shard_set import ShardSet
from metaopt.parameters.table import Param
from metaopt.reduce.reducer import Reduced


class FinalGradient:
    """This rank's parts of the gradient. A factor for all of them waits until they are read.

    Args:
        used: The parameters that have a gradient on any rank.
        keeps_overflow: Whether an inf or NaN must reach the update even if an edit removes it,
            as a loss scale needs.
    """

    def __init__(
        self, reduced: Reduced, used: Collection[Param], shards: ShardSet, keeps_overflow: bool
    ) -> None:
        self.used = set(used)
        self.factor = reduced.factor
        """Multiplies the parts that `unscaled` gives."""
        self._parts = {shard.param: part for shard, part in reduced.gradients.items()}
        self._buffers, self._shards = list(reduced.buffers), shards
        self._keeps_overflow = keeps_overflow
        self._peaks: Sequence[torch.Tensor] = ()
        self._squares: tuple[dict[Param, int], torch.Tensor] | None = None
        """The latest result of `squares` and its rows, until the parts change."""

    def squares(self, params: Sequence[Param], device: torch.device) -> torch.Tensor:
        """The sum of squares of each `unscaled` part. The update then need not take them again."""
        squares = squared_norms([self.unscaled(param) for param in params], device)
        self._squares = {param: row for row, param in enumerate(params)}, squares
        return squares

    def known_squares(self, params: Sequence[Param]) -> torch.Tensor | None:
        if self._squares is None or not self._squares[0].keys() >= set(params):
            return None
        rows, squares = self._squares
        return squares[to_device([rows[param] for param in params], torch.long, squares.device)]

    def zero(self, param: Param) -> None:
        self.unscaled(param).zero_()
        self._squares = None

    def unscaled(self, param: Param) -> torch.Tensor:
        """In the form of the parameter's shard. With no gradient, zeros that are not kept."""
        if (part := self._parts.get(param)) is not None:
            return part
        shard, dtype = self._shards.of(param), self._shards.masters.sum_dtype(param)
        if shard is None:
            return torch.zeros(0, dtype=dtype, device=param.tensor.device)
        return torch.zeros_like(shard.stored, dtype=dtype)

    def values(self, param: Param) -> torch.Tensor:
        """To read. It changes nothing, since ranks that round in other places would drift apart."""
        return self.unscaled(param) if self.factor == 1 else self.unscaled(param) * self.factor

    def editable(self, param: Param) -> torch.Tensor:
        """The true values, in the memory from which the update takes them."""
        if self._keeps_overflow:
            parts = [part for part in self._parts.values() if part.numel()]
            self._peaks = [part.abs().max() for part in parts]
            self._keeps_overflow = False
        if self.factor != 1:
            torch_private.scale_all(self._buffers, self.factor)
        self.factor, self._squares = 1.0, None
        return self.unscaled(param)

    def scale(self, factor: torch.Tensor | float) -> None:
        if isinstance(factor, torch.Tensor) and is_accelerator(factor.device):
            torch_private.scale_all(self._buffers, factor.reshape(()))  # The host does not wait.
            self._squares = None
        else:
            self.factor *= float(factor)

    def replace(self, param: Param, part: torch.Tensor) -> None:
        target = self.editable(param).copy_(part)
        self.used.add(param)
        if param not in self._parts and self._shards.of(param) is not None:
            self._parts[param] = target
            self._buffers.append(target)

    def drop(self, param: Param) -> None:
        self.used.discard(param)
        self._parts.pop(param, None)

    def reduced(self, factor: float) -> Reduced:
        """What the update gets, times `factor`."""
        if self._peaks and not torch.stack(list(self._peaks)).isfinite().all():
            factor = math.nan
        gradients = {s: self._parts[s.param] for s in self._shards.all if s.param in self._parts}
        return Reduced(gradients, self._buffers, self.factor * factor)
