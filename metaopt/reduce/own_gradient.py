"""Notices an edit of a `.grad` that is only this rank's own, and so not the gradient."""

from __future__ import annotations

from typing import Any, ClassVar

import torch

from metaopt import torch_private

_STAMP = "_metaopt_version"


class WatchedGradient(torch.Tensor):
    """A rank's own gradient, in which an edit through `.data` leaves a mark, as any other does."""

    __torch_function__: ClassVar[Any] = torch_private.HollowTensor.__torch_function__

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self.detach().copy_(values)


def stamp(gradient: torch.Tensor, watch_data: bool) -> None:
    """Remember the gradient as autograd left it."""
    setattr(gradient, _STAMP, torch_private.version(gradient))
    if watch_data and type(gradient) is torch.Tensor:
        gradient.__class__ = WatchedGradient


def was_edited(gradient: torch.Tensor, was_stamped: bool) -> bool:
    """Whether it has been changed or replaced since `stamp`, other than by zeros."""
    now = torch_private.version(gradient)
    return getattr(gradient, _STAMP, None if was_stamped else now) != now and bool(gradient.any())
