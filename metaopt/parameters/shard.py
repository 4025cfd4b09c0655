"""The part of a parameter that one rank updates."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from metaopt.comm.layout import flat_view
from metaopt.parameters.master import Master
from metaopt.parameters.placement import stored_values
from metaopt.parameters.table import Param


class Shard:
    """A rank's tensor in its own shape, or a flat slice of it. Edit its tensors in place."""

    __slots__ = ("_gradient", "_weight", "master", "param", "part")

    def __init__(self, param: Param, part: range | None = None) -> None:
        self.param = param
        """The parameter of which it is a part."""
        self.part = None if part == range(param.numel) else part
        """The elements of a slice, in memory order. `None` if it is not a slice."""
        self.master: Master | None = None
        self._gradient: torch.Tensor | None = None
        self._weight: torch.Tensor | None = None

    def __repr__(self) -> str:
        return f"Shard({self.name!r}, {self.part or 'whole'})"

    @property
    def name(self) -> str:
        """The parameter's name."""
        return self.param.name

    @property
    def shape(self) -> torch.Size:
        """The shape of the whole parameter."""
        return self.param.shape

    @property
    def elements(self) -> range:
        """Its elements of the rank's local tensor, in memory order."""
        return range(self.param.numel) if self.part is None else self.part

    @property
    def weight(self) -> torch.Tensor:
        """What an update changes: the master where there is one, else the model's own values."""
        if self._weight is not None:
            return self._weight
        return self.stored if self.master is None else self.master.block.read(self.master.position)

    @property
    def stored(self) -> torch.Tensor:
        param = self.param
        if param.placement.shard is not None:
            shape = param.placement.local_shape if self.part is None else (-1,)
            return stored_values(param.tensor).view(shape)
        return param.local if self.part is None else flat_view(param.local, self.part)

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
        return self.param.group

    @property
    def state(self) -> dict[str, Any]:
        """The user's optimizer's state for this shard. A rule keeps its own there too."""
        return self.param.optimizer.state[self.param.tensor]  # type: ignore[no-any-return]

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        """Of a tensor in the parameter's shape, the part that matches `weight`."""
        placement = self.param.placement
        if self.part is not None:
            return placement.cut(whole, self.part)
        return whole if placement.split is None else placement.split.of(whole)

    def piece(self, key: str, values: torch.Tensor) -> Piece:
        """For `pieces()`: a tensor that was made like `weight`, and is each replica's own."""
        return Piece(key, self.name, self.elements, flat_view(values), of_replica=True)

    def load_master(self, flat: torch.Tensor) -> None:
        if self.master is not None:
            self.master.block.load(self.master.position, flat)

    def attach(self, gradient: torch.Tensor | None, weight: torch.Tensor | None = None) -> None:
        """`weight` stands in for the parameter's own memory until the next call."""
        self._gradient, self._weight = gradient, weight


class Piece(NamedTuple):
    """State with one value for each element in a part of a parameter, so it can be resharded."""

    key: str
    name: str
    part: range
    values: torch.Tensor
    of_replica: bool = False
    """Whether each replica has values of its own, which follow its shards."""


class SolePiece(Piece):
    """One that no other rank of the replica has, even if others have the same shard."""
