"""The part of a parameter that one rank updates."""

from __future__ import annotations

from typing import Any

import torch

from metaopt.comm.layout import flat_view
from metaopt.engines.parameters import Slot


class Shard:
    """A whole tensor in its own shape, or a flat slice of one. Edit its tensors in place."""

    __slots__ = ("_gradient", "part", "slot")

    def __init__(self, slot: Slot, part: range | None = None) -> None:
        self.slot = slot
        self.part = None if part == range(slot.parameter.numel()) else part
        """The elements of a slice, in memory order. `None` for a whole tensor."""
        self._gradient: torch.Tensor | None = None

    def __repr__(self) -> str:
        return f"Shard({self.name!r}, {self.part or 'whole'})"

    @property
    def name(self) -> str:
        return self.slot.name

    @property
    def shape(self) -> torch.Size:
        """The shape of the whole parameter."""
        return self.slot.parameter.shape

    @property
    def weight(self) -> torch.Tensor:
        # Made afresh, since the user may have given the parameter other memory through `.data`.
        parameter = self.slot.parameter
        return parameter if self.part is None else flat_view(parameter, self.part)

    @property
    def gradient(self) -> torch.Tensor:
        """Reduced and unscaled, in at least float32. It exists while an update is under way."""
        if self._gradient is None:
            raise AttributeError(
                f"{self.name} has no gradient: it exists inside the parallel tier."
            )
        return self._gradient

    @gradient.setter
    def gradient(self, value: torch.Tensor) -> None:
        self.gradient.copy_(value)

    @property
    def group(self) -> dict[str, Any]:
        """The parameter group, with the settings for this update."""
        return self.slot.optimizer.param_groups[self.slot.group_index]

    @property
    def state(self) -> dict[str, Any]:
        """The user's optimizer's state for this shard. A rule keeps its own there too."""
        return self.slot.optimizer.state[self.slot.parameter]  # type: ignore[no-any-return]

    def attach(self, gradient: torch.Tensor | None) -> None:
        self._gradient = gradient
