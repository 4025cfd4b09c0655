"""The cost of a job in which every rank of the pipeline axis was rehearsed with the whole model."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from metaopt.planning.line import Line
from metaopt.planning.peak import BatchShape, Peak, Stage
from metaopt.planning.prices import Prices, Setting
from metaopt.planning.timeline import Spent, steps_of, window_of
from metaopt.runtime.rehearsal.training import Recording


@dataclass(frozen=True)
class Rehearsal(abc.ABC):
    """What a job's ranks hold and do. It can be priced for any hardware."""

    batch: BatchShape
    micro_batches: int
    readers: int
    """The number of different batches that the job's ranks read at a time."""
    setting: Setting

    @abc.abstractmethod
    def stages(self) -> Sequence[Stage]:
        """One for each rank of the pipeline axis."""

    @abc.abstractmethod
    def spent(self, prices: Prices) -> Spent:
        """The time of one update."""

    @abc.abstractmethod
    def line(self, measure: Callable[[Recording], Any]) -> Line:
        """How a figure of a recording divides among the blocks and the ends, if that is known."""

    @property
    def rows(self) -> int:
        """In an update of the whole job."""
        return self.batch.size * self.micro_batches * self.readers

    @property
    def peak(self) -> Peak:
        stages = self.stages()
        fullest = max(stages, key=lambda stage: stage.peak)
        return Peak(self.batch, fullest.peak, fullest.activations, stages if stages[1:] else ())


@dataclass(frozen=True)
class WholeRehearsal(Rehearsal):
    recordings: Sequence[Recording]
    blocks: int

    def stages(self) -> Sequence[Stage]:
        return [
            Stage(each.weights, each.activations, each.peak, each.sent(self.micro_batches))
            for each in self.recordings
        ]

    def spent(self, prices: Prices) -> Spent:
        ranks = [steps_of(each.trace, prices) for each in self.recordings]
        return window_of(ranks, self.micro_batches)

    def line(self, measure: Callable[[Recording], Any]) -> Line:
        total = measure(self.recordings[0])
        return Line(total / self.blocks, 0.0 * total)
