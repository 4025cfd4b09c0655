"""Collectives that autograd can differentiate. All ranks of the group must run their backward.

A tensor is *replicated* if every rank holds the same values, and the same gradient for them.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from metaopt.comm.crossing import exchange_gradient, note_if_unweighted
from metaopt.comm.group import Group
from metaopt.torch_private import never_compiled

_Operation = Callable[[torch.Tensor], torch.Tensor]


def sum_partial(tensor: torch.Tensor, group: Group) -> torch.Tensor:
    """The replicated sum of the ranks' tensors."""
    return _apply(tensor, lambda t: _sum(t, group), lambda gradient: gradient, None)


def sum_gradient(tensor: torch.Tensor, group: Group) -> torch.Tensor:
    """A replicated tensor, for each rank to use in its own way. Backward sums their gradients."""
    return _apply(tensor, lambda t: t.view_as(t), lambda gradient: _sum(gradient, group), group)


def scale_gradient(tensor: torch.Tensor, factor: float) -> torch.Tensor:
    """A copy, whose gradient is multiplied in backward. It sends nothing."""
    return _apply(tensor, torch.clone, lambda gradient: gradient * factor, None)


def all_gather(
    tensor: torch.Tensor, group: Group, dim: int, sizes: Sequence[int], *, replicated: bool
) -> torch.Tensor:
    """The ranks' tensors, joined along `dim`, where they have these `sizes`.

    Unless the result is `replicated`, each rank uses it in its own way, and backward sums.
    """
    backward = _own_part if replicated else _reduce_scatter
    return _apply(
        tensor,
        lambda t: _gather(t, group, dim, sizes),
        lambda g: backward(g, group, dim, sizes),
        None if replicated else group,
    )


def scatter(
    tensor: torch.Tensor, group: Group, dim: int, sizes: Sequence[int], *, replicated: bool
) -> torch.Tensor:
    """This rank's part, along `dim`, of a `replicated` tensor, or else of the sum over ranks."""
    forward = _own_part if replicated else _reduce_scatter
    return _apply(
        tensor,
        lambda t: forward(t, group, dim, sizes),
        lambda g: _gather(g, group, dim, sizes),
        group,
    )


def all_to_all(
    tensor: torch.Tensor, group: Group, sent: Sequence[int], received: Sequence[int]
) -> torch.Tensor:
    """Send `sent[r]` rows to rank r, and get `received[r]` rows from it, both in rank order."""

    def exchange(rows: torch.Tensor, out: Sequence[int], back: Sequence[int]) -> torch.Tensor:
        result, transfer = group.start_all_to_all(rows, out, back)
        transfer.wait()
        return result

    return _apply(
        tensor, lambda t: exchange(t, sent, received), lambda g: exchange(g, received, sent), group
    )


class _Linear(torch.autograd.Function):
    """A linear operation, given with its transpose. So its backward has a backward too."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, forward: _Operation, *rest: Any) -> Any:
        ctx.operation, (ctx.transpose, ctx.group) = forward, rest
        return forward(tensor)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        if torch.is_grad_enabled():  # As for a gradient penalty, which is a part of forward.
            return _apply(gradient, ctx.transpose, ctx.operation, ctx.group), None, None, None
        if ctx.group is None:
            return ctx.transpose(gradient), None, None, None
        note_if_unweighted(ctx.group)
        return exchange_gradient(ctx.transpose, gradient, ctx.group), None, None, None


@never_compiled
def _apply(
    tensor: torch.Tensor, forward: _Operation, backward: _Operation, group: Group | None
) -> torch.Tensor:
    """`group` is the one on which `backward` communicates, if it does."""
    apply: Callable[..., torch.Tensor] = _Linear.apply
    return apply(tensor, forward, backward, group)


def _sum(tensor: torch.Tensor, group: Group) -> torch.Tensor:
    return group.all_reduce(tensor.clone(memory_format=torch.contiguous_format))


def _own_part(tensor: torch.Tensor, group: Group, dim: int, sizes: Sequence[int]) -> torch.Tensor:
    own = tensor.split_with_sizes(sizes, dim)[group.rank]
    return own.clone(memory_format=torch.contiguous_format)


def _gather(tensor: torch.Tensor, group: Group, dim: int, sizes: Sequence[int]) -> torch.Tensor:
    own = tensor.movedim(dim, 0)
    rows = own.new_empty(group.size, max(sizes), *own.shape[1:])
    rows[group.rank, : len(own)] = own
    if rows.numel():
        group.gather_rows(rows.flatten(1))
    return torch.cat([row[:n].movedim(0, dim) for row, n in zip(rows, sizes, strict=True)], dim)


def _reduce_scatter(
    tensor: torch.Tensor, group: Group, dim: int, sizes: Sequence[int]
) -> torch.Tensor:
    rows = tensor.movedim(dim, 0).clone(memory_format=torch.contiguous_format)
    if group.size > 1 and rows.numel():
        bounds = [row * rows[0].numel() for row in itertools.accumulate(sizes, initial=0)]
        group.start_reduce_scatter(rows.view(-1), bounds).wait()
    return _own_part(rows.movedim(0, dim), group, dim, sizes)
