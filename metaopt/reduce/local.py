"""The engine of a replica that is one rank."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from metaopt.comm.group import Group
from metaopt.parameters.master_weights import Halving
from metaopt.parameters.shard import Shard
from metaopt.parameters.table import Parameters, Slot
from metaopt.reduce.base import SMALL, Engine, Names, Update


class LocalEngine(Engine):
    """Has no buckets. A window of one micro-batch is autograd's own tensors, never copied.

    For that, the sum counts in units of the window's first weight.
    """

    kind = "local"

    def __init__(self, parameters: Parameters, group: Group, halving: Halving) -> None:
        super().__init__(parameters, group, halving)
        self._sums: dict[Slot, torch.Tensor] = {}
        self._unit = 0.0
        self._last = False

    def _admit(self, slots: Sequence[Slot]) -> list[Shard]:
        return [Shard(slot) for slot in slots]

    def _begin(self, weight: float, last: bool) -> None:
        self._last = last
        # With no sum to add it to, moving a gradient frees nothing, and only interrupts backward.
        self._takes_from = math.inf if last and not self._sums else SMALL

    def _add(self, gradients: dict[Slot, torch.Tensor], weight: float) -> None:
        self._unit = self._unit or weight
        share = weight / self._unit
        for slot, gradient in gradients.items():
            if slot in self._sums:
                self._sums[slot].add_(gradient, alpha=share)
                continue
            # A tensor that the user put in `.grad` may be back there before the window ends.
            dtype = self.halving.sum_dtype(slot)
            fits = gradient.dtype == dtype and gradient.stride() == slot.parameter.stride()
            if not (fits and self._last):
                gradient = torch.empty_like(slot.parameter, dtype=dtype).copy_(gradient)
            self._sums[slot] = gradient if share == 1 else gradient.mul_(share)

    def _close(self, factor: float, update: Update) -> None:
        if self._fault is not None:
            raise self._fault
        self.items += self.weight
        if not self.weight:
            update(None)
            return
        gradients = {s: self._sums[s.slot] for s in self.shards if s.slot in self._sums}
        self._lend(gradients, list(gradients.values()), factor * self._unit / self.weight, update)

    def _release(self) -> None:
        self._sums, self._unit = {}, 0.0

    def _sum_state(self) -> dict[str, Any]:
        tensors = {slot.name: total.clone() for slot, total in self._sums.items()}
        return {"unit": self._unit, "tensors": tensors}

    def _load_sum_state(self, state: dict[str, Any], layout: Names) -> None:
        self._unit = state["unit"]
        for slot in self._used:
            total = torch.empty_like(slot.parameter, dtype=self.halving.sum_dtype(slot))
            self._sums[slot] = total.copy_(state["tensors"][slot.name])
