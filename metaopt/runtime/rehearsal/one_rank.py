"""Measures the model on one rank, for the guesses that put a search's layouts in order."""

from __future__ import annotations

from typing import Any

import numpy as np

from metaopt.model.anatomy import Anatomy
from metaopt.planning.line import Line
from metaopt.planning.peak import BatchShape
from metaopt.planning.plan import Plan
from metaopt.planning.prices import Prices
from metaopt.planning.screening import Sample
from metaopt.planning.trace import Kernel, Phase
from metaopt.runtime.rehearsal.rehearser import Rehearser
from metaopt.runtime.rehearsal.training import Recording

_ROWS = (2, 4)


def sample_of(rehearser: Rehearser, plan: Plan, length: int | None, prices: Prices) -> Sample:
    def seconds(recording: Recording, *phases: Phase) -> Any:
        """The host's and the device's."""
        events = [event for phase in phases for event in recording.trace[phase]]
        kernels = [event for event in events if isinstance(event, Kernel)]
        return np.sum([prices.kernel(each, "update" in phases) for each in kernels], axis=0)

    def in_pass(recording: Recording) -> Any:
        return seconds(recording, "last forward", "last backward")

    few, more = (rehearser.alone(plan, BatchShape(rows, length)) for rows in _ROWS)
    low, high = (np.array(each.line(in_pass)).T for each in (few, more))
    row_seconds = (high[1] - low[1]) / (_ROWS[1] - _ROWS[0])
    activations = few.line(lambda each: each.activations / _ROWS[0])
    weights, depth = few.line(lambda each: each.weights), rehearser.depth
    resting = few.line(lambda each: each.held["last forward"][0]).at(depth) / weights.at(depth)

    context = plan.innermost()
    anatomy, elements = Anatomy.of(context.model), _elements([context.model])
    trained = sum(shape.numel() for shape in context.parameter_shapes.values())
    gradients = 4 * trained / weights.at(depth)
    return Sample(
        blocks=depth,
        row_seconds=Line(*row_seconds.tolist()),
        pass_seconds=Line(*(low[1] - _ROWS[0] * row_seconds).clip(0).tolist()),
        launch_seconds=Line(*low[0].tolist()),
        update_seconds=float(few.line(lambda each: seconds(each, "update").max()).at(depth)),
        row_activations=activations,
        row_stream=few.line(lambda each: each.block_output).at(depth) / _ROWS[0],
        weights=weights,
        trained=trained / elements,
        gradients=gradients,
        state=max(resting - 1 - gradients, 0.0),
        experts=_elements(anatomy.experts) / max(_elements(anatomy.blocks), 1),
    )


def _elements(modules: Any) -> int:
    return sum(p.numel() for module in modules for p in module.parameters())
