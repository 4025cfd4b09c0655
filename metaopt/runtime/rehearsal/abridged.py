"""The cost of a deep model, put together from rehearsals of shallow copies with no pipeline.

Every figure of such a copy is a cost for each block, plus one for the model's ends: its embedding,
head and loss. A rank of a pipeline has its share of both, and follows the real timetable.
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
from metaopt.planning.peak import Stage
from metaopt.planning.prices import Prices
from metaopt.planning.timeline import INDEX, Spent, Step, hop_for, steps_of, window_of
from metaopt.planning.trace import Meeting, Phase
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


class Line(NamedTuple):
    """A figure for one block, and for the ends of the model."""

    block: Any
    ends: Any

    def at(self, blocks: float, ends: Any = 1.0) -> Any:
        return blocks * self.block + ends * self.ends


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

    def _line(self, measure: Callable[[Recording], Any]) -> Line:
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
        return [self._stage(rank) for rank in range(len(self.ranks))]

    def _stage(self, rank: int) -> Stage:
        _, timetable, ends = self.ranks[rank]

        def own(measure: Callable[[Recording], float]) -> float:
            return float(self._line(measure).at(self._blocks_of(rank), ends))

        # A pass's temporaries don't grow with depth, so they are taken as they were seen.
        early, late = np.max([_temporaries(c.recordings[1]) for c in self.copies], axis=0).tolist()
        activations = self._most_activations(timetable)
        has_head = rank == len(self.ranks) - 1
        peak = max(
            own(lambda each: each.held["last forward"][0])
            + activations
            + (early if has_head else late),
            own(lambda each: each.held["update"][0]) + late,
            own(lambda each: max(each.held["update"])),
        )
        messages = [m for entry in timetable if isinstance(entry, Exchange) for m in entry.sends]
        actions = [entry for entry in timetable if isinstance(entry, Action)]
        passes = self.micro_batches * len({action.part for action in actions})
        sent = own(lambda each: each.sent(passes))
        sent += self.micro_batches * len(messages) * self._send(0, 0).bytes
        return Stage(own(lambda each: each.weights), activations, peak, sent)

    def _most_activations(self, timetable: Timetable) -> float:
        line, held, most = self._line(lambda each: each.activations), 0.0, 0.0
        signs = {"forward": 1, "backward": -1, "weights": -1, "inputs": 0}
        for kind, stage, _ in (entry for entry in timetable if isinstance(entry, Action)):
            held += signs[kind] * line.at(self.blocks[stage], self._is_last(stage))
            most = max(most, held)
        return most

    # Time

    def spent(self, prices: Prices) -> Spent:
        line = self._line(functools.partial(_spent_by_phase, prices=prices))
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

        def step(entry: Action | Exchange) -> Step:
            if isinstance(entry, Action):
                return action(entry.kind, entry.stage)
            sends: Any = {m: [self._send(m.source, m.target)] for m in entry.sends}
            return hop_for(Meeting(sends, entry.receives), prices)

        own = {phase: line.at(self._blocks_of(rank), ends) for phase, line in phases.items()}
        closing = own["last forward"] + own["last backward"] - own["forward"] - own["backward"]
        batch = [step(entry) for entry in timetable]
        return {
            "forward": batch,
            "last forward": batch,
            "update": [(closing + own["update"]).clip(0)],
        }


def _spent_by_phase(recording: Recording, prices: Prices) -> Spent:
    """A row for each of `_PHASES`. With one micro-batch in a window, the last stands for any."""
    steps: Any = steps_of(recording.trace, prices)
    return np.array([sum(steps.get(phase) or steps[f"last {phase}"]) for phase in _PHASES])


def _temporaries(recording: Recording) -> tuple[int, int]:
    """The most bytes above those at the start of backward, near there; and the same for its end."""
    forward, backward = recording.held["last forward"], recording.held["last backward"]
    middle = len(backward) // 2 + 1
    early = max(forward[len(forward) // 2 :] + backward[:middle]) - backward[0]
    return early, max(backward[middle - 1 :]) - recording.held["update"][0]
