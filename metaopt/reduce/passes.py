"""Backward for a micro-batch that a member runs in parts, as a pipeline does."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch

from metaopt.reduce.micro_batch import MicroBatch, Schedule
from metaopt.reduce.reducer import Reducer
from metaopt.reduce.window import Window


class BackwardPasses:
    """Brings the gradients of several backward passes into the window, each with its weight.

    All ranks of a stage must run the same passes.
    """

    def __init__(self, window: Window, reducer: Reducer, schedule: Schedule, counts: bool) -> None:
        self._window, self._reducer = window, reducer
        self._schedule, self._counts = schedule, counts
        self.unit: float | None = None
        """What weights are divided by. Copy it to the stages that don't call `scaled`."""
        self.weight = 0.0
        """Add the weight of each part to it, before the part's first pass."""

    def scaled(self, loss: torch.Tensor, weight: float, parts: int) -> tuple[torch.Tensor, float]:
        """Collective. For one of so many `parts`, what backward starts from, and its weight."""
        weight = self._window.checked(weight) * self._counts
        if self.unit is None:  # The whole batch's weight is not known yet.
            self.unit = self._window.agree_on_unit(weight * parts, self._schedule) or 1.0
        factor = weight / self.unit * (self._schedule.loss_scale or 1.0)
        return loss.to(torch.promote_types(loss.dtype, torch.float32)) * factor, weight

    @contextlib.contextmanager
    def run(self, weight: float, is_last: bool) -> Iterator[None]:
        """Collective. Around one call of autograd."""
        assert self.unit is not None
        window = self._window
        schedule = replace(self._schedule, is_last=self._schedule.is_last and is_last)
        others = window.weight + self.weight - weight
        batch = MicroBatch(schedule, weight, self.unit, others, window.used)
        with window.backward_pass(batch, None), self._reducer.running_autograd():
            yield
