"""Backward for a micro-batch that a member runs in parts, as a pipeline does."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

import torch

from metaopt.reduce.micro_batch import MicroBatch, Schedule
from metaopt.reduce.reducer import Reducer
from metaopt.reduce.weighting import Weighting
from metaopt.reduce.window import Window


class Observer(Protocol):
    """Hears where backward passes begin and end."""

    def begin_backward(self) -> None: ...

    def note_first_gradient(self) -> None:
        """In the place of `begin_backward`, for a pass that the script has started itself."""

    def end_backward(self, ends_pass: bool = True) -> None:
        """`ends_pass` is false for one of several parts."""


class BackwardPasses:
    """Brings the gradients of several backward passes into the window, each with its weight.

    All ranks of a stage must run the same passes.
    """

    def __init__(
        self, window: Window, reducer: Reducer, schedule: Schedule, counts: bool, observer: Observer
    ) -> None:
        self._window, self._reducer, self._observer = window, reducer, observer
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
        return self._weighting(weight).of_loss(loss), weight

    @contextlib.contextmanager
    def run(self, weight: float, is_last: bool) -> Iterator[None]:
        """Collective. Around one call of autograd."""
        window = self._window
        schedule = replace(self._schedule, is_last=self._schedule.is_last and is_last)
        others = window.weight + self.weight - weight
        batch = MicroBatch(schedule, self._weighting(weight), others, window.used)
        self._observer.begin_backward()
        with window.backward_pass(batch, None), self._reducer.running_autograd():
            yield
        self._observer.end_backward(ends_pass=False)

    @contextlib.contextmanager
    def run_for_inputs(self, weight: float) -> Iterator[None]:
        """Around a call of autograd that gives no parameter a gradient."""
        self._observer.begin_backward()
        with self._weighting(weight).applied():
            yield
        self._observer.end_backward(ends_pass=False)

    def factor(self, weight: float) -> float:
        """What the gradients of a pass of this weight are multiplied by as they join the sum."""
        return self._weighting(weight).unit

    def _weighting(self, weight: float) -> Weighting:
        assert self.unit is not None
        unit = self.unit if self._window.has_shared_unit(self._schedule) else None
        weighting = self._window.weighting(weight, self._schedule, unit)
        weighting.is_part = True
        return weighting
