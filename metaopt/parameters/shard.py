"""The part of a parameter that one rank updates."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from metaopt.comm.group import Group
from metaopt.comm.layout import flat_view
from metaopt.errors import MetaoptError
from metaopt.parameters.master import Master
from metaopt.parameters.placement import is_scattered, stored_values
from metaopt.parameters.table import Slot


class Shard:
    """A whole tensor in its own shape, or a flat slice of one. Edit its tensors in place."""

    __slots__ = ("_gradient", "_weight", "master", "part", "slot")

    def __init__(self, slot: Slot, part: range | None = None) -> None:
        self.slot = slot
        self.part = None if part == range(slot.shape.numel()) else part
        """The elements of a slice, in memory order. `None` for a whole tensor."""
        self.master: Master | None = None
        self._gradient: torch.Tensor | None = None
        self._weight: torch.Tensor | None = None

    def __repr__(self) -> str:
        return f"Shard({self.name!r}, {self.part or 'whole'})"

    @property
    def name(self) -> str:
        return self.slot.name

    @property
    def shape(self) -> torch.Size:
        """The shape of the whole parameter."""
        return self.slot.shape

    @property
    def elements(self) -> range:
        """Like `part`, for a whole tensor too."""
        return range(self.slot.size) if self.part is None else self.part

    @property
    def weight(self) -> torch.Tensor:
        """What an update changes: the master where there is one, else the model's own values."""
        if self._weight is not None:
            return self._weight
        return self.stored if self.master is None else self.master.read(self.stored)

    @property
    def stored(self) -> torch.Tensor:
        # Made afresh, since the user may have given the parameter other memory through `.data`.
        parameter = self.slot.parameter
        if self.slot.scattered:
            return stored_values(parameter).view(self.shape if self.part is None else -1)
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

    def load_master(self, flat: torch.Tensor) -> None:
        if self.master is not None:
            self.master.load(self.stored, flat)

    def attach(self, gradient: torch.Tensor | None, weight: torch.Tensor | None = None) -> None:
        """`weight` stands in for the parameter's own memory until the next call."""
        self._gradient, self._weight = gradient, weight


class Piece(NamedTuple):
    """Values that a meta-optimizer keeps, one for each element in a part of a parameter."""

    key: str
    name: str
    part: range
    values: torch.Tensor
    of_replica: bool = False
    """Whether each replica has values of its own, which follow its shards."""


sharded_optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
"""Those whose state covers only one rank's share."""


def fit_state(slots: Sequence[Slot], shards: Sequence[Shard]) -> None:
    """Cut optimizer state that covers whole tensors down to `shards`.

    Some optimizers make their state when they are built, and some come with a history.
    """
    by_slot = {shard.slot: shard for shard in shards}
    for slot in slots:
        shard, states = by_slot.get(slot), slot.optimizer.state
        if shard is None or shard.part is not None:
            sharded_optimizers.add(slot.optimizer)
        if shard is None:
            states.pop(slot.parameter, None)
        elif slot.parameter in states:
            for key, value in shard.state.items():
                if isinstance(value, torch.Tensor) and value.is_meta:
                    raise MetaoptError(
                        f"{type(slot.optimizer).__name__} made its state on the meta device, where "
                        "it has no values. Build the model on a real device."
                    )
                if shard.part and isinstance(value, torch.Tensor) and value.shape == slot.shape:
                    if is_scattered(slot.parameter):
                        value = value.contiguous()
                    else:
                        value = torch.empty_like(slot.parameter, dtype=value.dtype).copy_(value)
                    shard.state[key] = flat_view(value, shard.part).clone()


def sum_per_tensor(
    group: Group, slots: int, shards: Sequence[Shard], values: torch.Tensor
) -> torch.Tensor:
    """Collective. Row i, a sum over `shards[i]`, becomes the sum over its whole tensor."""
    indices = [shard.slot.index for shard in shards]
    rows = torch.tensor(indices, dtype=torch.long, device=values.device)
    table = values.new_zeros(slots, *values.shape[1:])
    return group.all_reduce(table.index_copy_(0, rows, values))[rows]
