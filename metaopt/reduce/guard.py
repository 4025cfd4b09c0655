"""Notices a loop that treats `.grad` as the final gradient where it is not."""

from __future__ import annotations

from typing import Any

import torch

from metaopt import torch_private
from metaopt.errors import MetaoptError

REMEDY = (
    "To clip, use strategy.gradient_clip. The norm is in optimizer.last_step.grad_norm. "
    "For any other edit, write a meta-optimizer of the 'gradient' tier."
)

_STAMP = "_metaopt_version"


class MovedGradient(torch_private.HollowTensor):
    """Stands in `.grad` from `optimizer.backward` to `step`.

    With `None` there, `clip_grad_norm_` would clip nothing and say nothing.
    """

    added_to = False
    """Whether another backward pass has reached it since it was last zeroed."""

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a gradient that optimizer.backward has moved into the window's sum>"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        aten = torch.ops.aten
        if op in (aten.zero_.default, aten.add_.Tensor) and isinstance(args[0], cls):
            args[0].added_to = op is aten.add_.Tensor
            return args[0]
        if op is aten._foreach_zero_.default:
            for gradient in args[0]:
                gradient.zero_()
            return None
        raise MetaoptError(
            "optimizer.backward has moved this gradient into the window's sum, so .grad can't be "
            f"read or changed before step() (here by {op}). {REMEDY}"
        )


def stamp(gradient: torch.Tensor) -> None:
    """Remember the gradient as autograd left it."""
    setattr(gradient, _STAMP, torch_private.version(gradient))


def was_edited(gradient: torch.Tensor) -> bool:
    """Whether it has been changed in place since `stamp`, other than by zeroing."""
    now = torch_private.version(gradient)
    return getattr(gradient, _STAMP, now) != now and bool(gradient.any())


def holds_values(gradient: torch.Tensor | None) -> bool:
    """Whether a `.grad` has anything in it that a step would have to count."""
    if isinstance(gradient, MovedGradient):
        return gradient.added_to
    return gradient is not None and bool(gradient.any())
