"""A sequence that is cut over the context axis, and the exchanges that rearrange it.

Backward gives each exchange's true transpose, so the ranks' gradients add up to that of the sum of
their losses. Each has the whole loss, which makes their mean the gradient.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from metaopt.plugin import Group, Placeholder, autograd


class Sequence:
    """`length` positions, of which each rank has one run."""

    def __init__(self, length: int, group: Group) -> None:
        self.length, self.group = length, group
        self.sizes = [len(range(rank, length, group.size)) for rank in range(group.size)]
        self.start, self.size = sum(self.sizes[: group.rank]), self.sizes[group.rank]

    def cut(self, whole: torch.Tensor, dim: int) -> torch.Tensor:
        """This rank's positions."""
        if isinstance(whole, Unjoined) and dim == 1:
            return whole.own
        return whole.narrow(dim, self.start, self.size).contiguous()

    def join(self, own: torch.Tensor, dim: int = 1) -> torch.Tensor:
        """Collective."""
        return autograd.all_gather(own, self.group, dim, self.sizes, replicated=False)

    def to_heads(self, x: torch.Tensor) -> torch.Tensor:
        """Collective. From (batch, all heads, own positions, d) to (batch, own heads, all, d)."""
        ranks = self.group.size
        rows = x.unflatten(1, (ranks, -1)).permute(1, 3, 0, 2, 4).flatten(0, 1)
        rows = autograd.all_to_all(rows, self.group, [self.size] * ranks, self.sizes)
        return rows.permute(1, 2, 0, 3)

    def to_positions(self, x: torch.Tensor) -> torch.Tensor:
        """Collective. From (batch, all positions, own heads, d) to (batch, own, all heads, d)."""
        ranks = self.group.size
        rows = autograd.all_to_all(x.transpose(0, 1), self.group, self.sizes, [self.size] * ranks)
        return torch.unflatten(rows, 0, (ranks, -1)).permute(2, 1, 0, 3, 4).flatten(2, 3)


class Unjoined(Placeholder):
    """A block's output. The next block takes its own positions, and any other use joins them."""

    own: torch.Tensor

    @classmethod
    def of(cls, own: torch.Tensor, sequence: Sequence) -> torch.Tensor:
        whole: Unjoined = _Defer.apply(own, sequence)  # type: ignore[no-untyped-call]
        tracks = torch.is_grad_enabled()

        def join() -> torch.Tensor:
            with torch.set_grad_enabled(tracks):
                return sequence.join(own)

        whole.own, whole.fetch = own, functools.cache(join)
        return whole


class _Defer(torch.autograd.Function):
    """A gradient gets here only from a custom function, which no `__torch_function__` sees."""

    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, sequence: Sequence) -> torch.Tensor:
        ctx.sequence, shape = sequence, (len(own), sequence.length, *own.shape[2:])
        return Unjoined(torch.empty(shape, dtype=own.dtype, device="meta"), own.device, "a block")

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        sequence = ctx.sequence
        return autograd.scatter(gradient, sequence.group, 1, sequence.sizes, replicated=False), None
