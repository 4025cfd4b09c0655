"""The engine of a replica that is one rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from metaopt.comm.group import Group
from metaopt.engines.base import Engine, Update
from metaopt.engines.gradient import Gradient
from metaopt.engines.parameters import Parameters, Slot
from metaopt.engines.shard import Shard
from metaopt.optim.norms import squared_norm, widened


class LocalEngine(Engine):
    """Has no buckets. A window of one micro-batch is autograd's own tensors, never copied.

    For that, the sum counts in units of the window's first weight.
    """

    kind = "local"

    def __init__(self, parameters: Parameters, group: Group) -> None:
        super().__init__(parameters, group)
        self._sums: dict[Slot, torch.Tensor] = {}
        self._squares: dict[Slot, float] = {}
        self._unit = 0.0
        self._last = False

    def _admit(self, slots: Sequence[Slot]) -> list[Shard]:
        return [Shard(slot) for slot in slots]

    def _begin(self, last: bool) -> None:
        self._last = last

    def _add(self, slot: Slot, gradient: torch.Tensor, weight: float) -> None:
        self._unit = self._unit or weight
        share, dtype = weight / self._unit, widened(gradient.dtype)
        if slot in self._sums:
            self._sums[slot].add_(gradient, alpha=share)
        else:
            # A tensor that the user put in `.grad` may be back there before the window ends.
            fits = gradient.dtype == dtype and gradient.stride() == slot.parameter.stride()
            if not (fits and self._last):
                gradient = torch.empty_like(slot.parameter, dtype=dtype).copy_(gradient)
            self._sums[slot] = gradient if share == 1 else gradient.mul_(share)
        if self._last and gradient.is_cpu:  # It is in the cache now, and won't be later.
            self._squares[slot] = squared_norm(self._sums[slot])
        else:
            self._squares.pop(slot, None)

    def _close(self, factor: float, update: Update) -> None:
        if self._fault is not None:
            raise self._fault
        if not self._weight:
            update(None)
            return
        shards = [shard for shard in self.shards if shard.slot in self._sums]
        for shard in shards:
            shard.attach(self._sums[shard.slot])
        sums = [shard.gradient for shard in shards]
        squares = (
            [self._squares[s.slot] for s in shards]
            if self._squares.keys() == self._sums.keys() and sums
            else None
        )
        factor *= self._unit / self._weight
        self._lend(Gradient(shards, sums, sums, factor, self.group, squares), update)

    def _release(self) -> None:
        self._sums, self._squares, self._unit = {}, {}, 0.0

    def _sum_state(self) -> dict[str, Any]:
        tensors = {slot.name: total.clone() for slot, total in self._sums.items()}
        return {"unit": self._unit, "tensors": tensors}

    def _load_sum_state(self, state: dict[str, Any]) -> None:
        self._unit = state["unit"]
        for slot in self._used:
            total = torch.empty_like(slot.parameter, dtype=widened(slot.parameter.dtype))
            self._sums[slot] = total.copy_(state["tensors"][slot.name])
