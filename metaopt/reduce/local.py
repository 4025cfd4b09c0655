"""The reducer for a data axis of one rank."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from metaopt.comm.group import Group
from metaopt.parameters.master_weights import MasterWeights
from metaopt.parameters.shard import Shard
from metaopt.parameters.table import Param, ParameterTable
from metaopt.reduce.micro_batch import MicroBatch
from metaopt.reduce.reducer import SMALL, Consumer, Names, Reduced, Reducer, Totals


class LocalReducer(Reducer):
    """Has no buckets. A window of one micro-batch is autograd's own tensors, never copied.

    For that, the sum is kept divided by the window's first factor.
    """

    kind = "local"

    def __init__(self, table: ParameterTable, masters: MasterWeights, group: Group) -> None:
        super().__init__(table, masters, group)
        self._shards: list[Shard] = []
        self._sums: dict[Param, torch.Tensor] = {}
        self._divisor = 0.0

    def _lay_out(self, params: Sequence[Param]) -> list[Shard]:
        self._shards += (shards := [Shard(param) for param in params])
        return shards

    def clear(self) -> None:
        super().clear()
        self._shards = []

    def begin(self, batch: MicroBatch) -> None:
        super().begin(batch)
        # With no sum to add it to, moving a gradient frees nothing, and only interrupts backward.
        self._moves_from = math.inf if batch.schedule.is_last and not self._sums else SMALL

    def _add(self, gradients: dict[Param, torch.Tensor], factor: float) -> None:
        self._divisor = self._divisor or factor
        share = factor / self._divisor
        for param, gradient in gradients.items():
            if param in self._sums:
                self._sums[param].add_(gradient, alpha=share)
                continue
            # A tensor that the user put in `.grad` may be back there before the window ends.
            fits = gradient.dtype == self.masters.sum_dtype(param)
            if not (fits and gradient.stride() == param.local.stride() and self._is_last):
                gradient = self._new_sum(param).copy_(gradient)
            self._sums[param] = gradient if share == 1 else gradient.mul_(share)

    @property
    def _is_last(self) -> bool:
        return self.batch.schedule.is_last

    def _new_sum(self, param: Param) -> torch.Tensor:
        return torch.empty_like(param.local, dtype=self.masters.sum_dtype(param))

    def reduce(self, totals: Totals, consume: Consumer) -> None:
        for param in totals.used - self._sums.keys():  # Only another rank of the replica used it.
            if not param.placement.is_remote:
                self._sums[param] = self._new_sum(param).zero_()
        gradients = {s: self._sums[s.param] for s in self._shards if s.param in self._sums}
        factor = totals.factor * self._divisor / totals.weight
        consume(Reduced(gradients, list(gradients.values()), factor))

    def release(self) -> None:
        self._sums, self._divisor = {}, 0.0

    def state_dict(self) -> dict[str, Any]:
        tensors = {param.name: total.clone() for param, total in self._sums.items()}
        return {"unit": self._divisor, "tensors": tensors}

    def load_state_dict(self, state: dict[str, Any], layout: Names) -> None:
        self._divisor = state["unit"]
        for param in self.params:
            if param.name in state["tensors"]:
                self._sums[param] = self._new_sum(param).copy_(state["tensors"][param.name])
