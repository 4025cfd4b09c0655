"""Notices a loop that treats `.grad` as the final gradient where it is not."""

from __future__ import annotations

from collections.abc import Set
from typing import Any, ClassVar

import torch

from metaopt import torch_private
from metaopt.errors import MetaoptError
from metaopt.parameters.table import Param, ParameterTable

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
    zeroed = False

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a gradient that optimizer.backward has moved into the window's sum>"

    @classmethod
    @torch_private.never_compiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        aten = torch.ops.aten
        if op in (aten.zero_.default, aten.add_.Tensor) and isinstance(args[0], cls):
            args[0].added_to, args[0].zeroed = op is aten.add_.Tensor, op is aten.zero_.default
            return args[0]
        if op is aten._foreach_zero_.default:
            for gradient in args[0]:
                gradient.zero_()
            return None
        raise MetaoptError(
            "optimizer.backward has moved this gradient into the window's sum, so .grad can't be "
            f"read or changed before step() (here by {op}). {REMEDY}"
        )


class WatchedGradient(torch.Tensor):
    """A gradient in which an edit through `.data` leaves a mark, as any other edit does."""

    __torch_function__: ClassVar[Any] = torch_private.HollowTensor.__torch_function__

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self.detach().copy_(values)


class GradGuard:
    """Watches `.grad` for what would have an effect in one process, and none here."""

    def __init__(self, table: ParameterTable) -> None:
        self._table = table
        self._stand_ins: dict[Param, MovedGradient] = {}
        self._moved: Set[Param] = set()

    def present(self, stamped: Set[Param], may_be_edited: bool) -> list[torch.Tensor]:
        """What is in `.grad` as a micro-batch begins. Autograd has made those of `stamped`."""
        present = []
        for param in self._table.params:
            if param.trainable and (gradient := param.tensor.grad) is not None:
                if isinstance(gradient, MovedGradient):
                    raise MetaoptError(
                        f"Another composed optimizer has taken the gradient of {param.name}, and "
                        "has not had its step() yet."
                    )
                if not may_be_edited and was_edited(gradient, param in stamped):
                    raise MetaoptError(
                        f"The gradient of {param.name} was changed after backward, but "
                        f"it is only one rank's or one micro-batch's share. {REMEDY}"
                    )
                if type(gradient) is WatchedGradient:
                    gradient.__class__ = torch.Tensor  # type: ignore[assignment]
                present.append(gradient)
        return present

    def place_stand_ins(self, moved: Set[Param]) -> None:
        self._moved = moved
        for param in moved:
            tensor, stand_in = param.tensor, self._stand_ins.get(param)
            if stand_in is None or (param.placement.shards > 1 and stand_in.shape != tensor.shape):
                stand_in = self._stand_ins[param] = MovedGradient(tensor)
            stand_in.added_to = stand_in.zeroed = False
            tensor.grad = stand_in

    def remove_stand_ins(self) -> MetaoptError | None:
        """Empty `.grad`. Returns an error if the user meant to leave some gradients out."""
        left = {p: grad for p in self._table.params if (grad := p.tensor.grad) is not None}
        if any(holds_values(gradient) for param, gradient in left.items() if param.trainable):
            raise self.further_gradient()
        kept = {p for p in self._moved if not getattr(left.get(p), "zeroed", True)}
        for param in left:
            param.tensor.grad = None
        # `zero_grad` of the optimizer or of the whole model is harmless.
        if len(kept) == len(self._moved) or set(self._table.model.parameters()).isdisjoint(
            param.tensor for param in kept
        ):
            return None
        name = min(param.name for param in self._moved - kept)
        return MetaoptError(
            f"The gradient of {name} was cleared after optimizer.backward, which had moved it into "
            "the window's sum already, so the window is dropped. To hold a parameter still, set "
            "its requires_grad to False before forward."
        )

    @staticmethod
    def further_gradient() -> MetaoptError:
        return MetaoptError(
            "A further gradient came after optimizer.backward() and before step(). Add the losses "
            "and call backward once, or call step() after every backward, also under accumulation."
        )


def stamp(gradient: torch.Tensor, watch_data: bool) -> None:
    """Remember the gradient as autograd left it."""
    setattr(gradient, _STAMP, torch_private.version(gradient))
    if watch_data and type(gradient) is torch.Tensor:
        gradient.__class__ = WatchedGradient


def was_edited(gradient: torch.Tensor, was_stamped: bool) -> bool:
    """Whether it has been changed or replaced since `stamp`, other than by zeros."""
    now = torch_private.version(gradient)
    return getattr(gradient, _STAMP, None if was_stamped else now) != now and bool(gradient.any())


def holds_values(gradient: torch.Tensor | None) -> bool:
    """Whether a `.grad` has anything in it that a step would have to count."""
    if isinstance(gradient, MovedGradient):
        return gradient.added_to
    return gradient is not None and bool(gradient.any())
