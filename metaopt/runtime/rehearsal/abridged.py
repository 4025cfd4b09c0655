"""The cost of a deep model, put together from rehearsals of shallow copies with no pipeline.

Every figure of such a copy is a cost for each block, plus one for the model's ends. A rank of a
pipeline has its share of both, and follows the real timetable.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from metaopt.comm.rehearsal import Collective
from metaopt.meta.pipeline.schedule import Action
from metaopt.meta.pipeline.timetable import Exchange, Timetable
from metaopt.planning.line import Line
from metaopt.planning.peak import Stage
from metaopt.planning.prices import Prices
from metaopt.planning.timeline import INDEX, Hop, Spent, Step, seconds_to_send, steps_of, window_of
from metaopt.planning.trace import Phase
from metaopt.runtime.rehearsal.training import Recording
from metaopt.runtime.rehearsal.whole import Rehearsal

_PHASES: tuple[Phase, ...] = ("forward", "backward", "last forward", "last backward", "update")
_FOR_WEIGHTS = 0.5
"""The share of a backward pass's matrix products that gives the gradients of weights."""


class Copy(NamedTuple):
    """One variant of the model at two depths. `share` of the real blocks behave as its do."""

    share: float
    depths: tuple[int, int]
    recordings: tuple[Recording, Recording]


class PipelineRank(NamedTuple):
    number: int
    """In the job."""
    timetable: Timetable
    ends: float
    """Its share of the parameters that are in no block."""


@dataclass(frozen=True)
class AbridgedRehearsal(Rehearsal):
    copies: Sequence[Copy]
    blocks: Sequence[int]
    """In each stage. A job with no pipeline has one stage, on one rank."""
    ranks: Sequence[PipelineRank]
    splits_backward: bool

    def line(self, measure: Callable[[Recording], Any]) -> Line:
        block = ends = 0.0
        for share, (few, more), recordings in self.copies:
            low, high = map(measure, recordings)
            slope = (high - low) / (more - few)
            block, ends = block + share * slope, ends + share * (low - few * slope)
        return Line(block, ends)

    def _blocks_of(self, rank: int) -> int:
        return sum(self.blocks[rank :: len(self.ranks)])

    def _is_last(self, stage: int) -> bool:
        return stage == len(self.blocks) - 1

    def _send(self, source: int, target: int) -> Collective:
        ranks = tuple(self.ranks[stage % len(self.ranks)].number for stage in (source, target))
        return Collective("send", self.copies[0].recordings[0].block_output, ranks)

    # Memory

    def stages(self) -> Sequence[Stage]:
        actions = [entry for entry in self.ranks[0].timetable if isinstance(entry, Action)]
        passes = self.micro_batches * len({action.part for action in actions})
        sizes = self.line(lambda each: _sizes(each, passes))
        return [self._stage(rank, sizes) for rank in range(len(self.ranks))]

    def _stage(self, rank: int, sizes: Line) -> Stage:
        _, timetable, ends = self.ranks[rank]
        own = sizes.at(self._blocks_of(rank), ends).tolist()
        weights, before_forward, after_backward, in_update, sent = own
        # A pass's temporaries don't grow with depth, so they are taken as they were seen.
        early, late = np.max([_temporaries(c.recordings[1]) for c in self.copies], axis=0).tolist()
        activations = self._most_activations(timetable)
        has_head = rank == len(self.ranks) - 1
        in_pass = before_forward + activations + (early if has_head else late)
        messages = [m for entry in timetable if isinstance(entry, Exchange) for m in entry.sends]
        sent += self.micro_batches * len(messages) * self._send(0, 0).bytes
        return Stage(weights, activations, max(in_pass, after_backward + late, in_update), sent)

    def _most_activations(self, timetable: Timetable) -> float:
        line, held, most = self.line(lambda each: each.activations), 0.0, 0.0
        signs = {"forward": 1, "backward": -1, "weights": -1, "inputs": 0}
        for kind, stage, _ in (entry for entry in timetable if isinstance(entry, Action)):
            held += signs[kind] * line.at(self.blocks[stage], self._is_last(stage))
            most = max(most, held)
        return most

    # Time

    def spent(self, prices: Prices) -> Spent:
        line = self.line(functools.partial(spent_by_phase, prices=prices))
        phases = dict(zip(_PHASES, map(Line, line.block, line.ends), strict=True))
        if len(self.ranks) == 1:
            steps = {phase: [each.at(self.blocks[0]).clip(0)] for phase, each in phases.items()}
            return window_of([steps], self.micro_batches)
        ranks = [self._steps(rank, phases, prices) for rank in range(len(self.ranks))]
        return window_of(ranks, self.micro_batches)

    def _steps(
        self, rank: int, phases: dict[Phase, Line], prices: Prices
    ) -> dict[Phase, list[Step]]:
        _, timetable, ends = self.ranks[rank]

        @functools.cache
        def action(kind: str, stage: int) -> Spent:
            # The head and the loss compute, while the weights of both ends travel.
            shares = np.full(len(INDEX), float(self._is_last(stage)))
            shares[INDEX["communication"]] = ends * (stage in (0, len(self.blocks) - 1))
            line = phases["forward" if kind == "forward" else "backward"]
            spent: Spent = line.at(self.blocks[stage], shares).clip(0)
            weights = np.zeros_like(spent)
            weights[INDEX["products"]] = _FOR_WEIGHTS * self.splits_backward
            return spent * {"inputs": 1 - weights, "weights": weights}.get(kind, 1.0)

        @functools.cache
        def transit(source: int, target: int) -> float:
            return seconds_to_send([self._send(source, target)], prices)

        def step(entry: Action | Exchange) -> Step:
            if isinstance(entry, Action):
                return action(entry.kind, entry.stage)
            return Hop({m: transit(m.source, m.target) for m in entry.sends}, entry.receives)

        own = {phase: line.at(self._blocks_of(rank), ends) for phase, line in phases.items()}
        closing = own["last forward"] + own["last backward"] - own["forward"] - own["backward"]
        batch = [step(entry) for entry in timetable]
        return {
            "forward": batch,
            "last forward": batch,
            "update": [(closing + own["update"]).clip(0)],
        }


@dataclass(frozen=True)
class LongPipeline(Rehearsal):
    """Once a pipeline is full, each further round of micro-batches adds the same."""

    shorter: Rehearsal
    longer: Rehearsal
    """It has one round more."""
    further_rounds: int

    def stages(self) -> Sequence[Stage]:
        low, high = (np.array(each.stages()) for each in (self.shorter, self.longer))
        return [Stage(*row) for row in self._continued(low, high).tolist()]

    def spent(self, prices: Prices) -> Spent:
        return self._continued(self.shorter.spent(prices), self.longer.spent(prices))

    def line(self, measure: Callable[[Recording], Any]) -> Line:
        return self.longer.line(measure)

    def _continued(self, low: Spent, high: Spent) -> Spent:
        return high + self.further_rounds * (high - low).clip(0)


def spent_by_phase(recording: Recording, prices: Prices) -> Spent:
    """A row for each of `_PHASES`. With one micro-batch in a window, the last stands for any."""
    steps: Any = steps_of(recording.trace, prices)
    return np.array([sum(steps.get(phase) or steps[f"last {phase}"]) for phase in _PHASES])


def _sizes(recording: Recording, passes: int) -> Any:
    """Bytes: of weights; held before forward, after backward and at most in the update; sent."""
    held = recording.held
    moments = (held["last forward"][0], held["update"][0], max(held["update"]))
    return np.array([recording.weights, *moments, recording.sent(passes)])


def _temporaries(recording: Recording) -> tuple[int, int]:
    """The most bytes above those at the start of backward, near there; and the same for its end."""
    forward, backward = recording.held["last forward"], recording.held["last backward"]
    middle = len(backward) // 2 + 1
    early = max(forward[len(forward) // 2 :] + backward[:middle]) - backward[0]
    return early, max(backward[middle - 1 :]) - recording.held["update"][0]
