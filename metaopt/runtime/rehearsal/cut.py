"""How a plan's pipeline divides the model's blocks, and what each of its ranks does when."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from metaopt.meta.pipeline.member import Pipeline
from metaopt.meta.pipeline.schedule import Action
from metaopt.meta.pipeline.timetable import Timetable, timetables
from metaopt.planning.plan import Plan


class PipelineRank(NamedTuple):
    number: int
    """In the job."""
    timetable: Timetable
    ends: float
    """Its share of the parameters that are in no block."""


class Cut(NamedTuple):
    blocks: Sequence[int]
    """In each stage."""
    ranks: Sequence[PipelineRank]


def uncut(blocks: int) -> Cut:
    """A job with no pipeline has one stage, on one rank."""
    return Cut([blocks], [PipelineRank(0, [Action("forward", 0, 0), Action("backward", 0, 0)], 1)])


def cut_of(plan: Plan, blocks: Sequence[nn.Module], parts: int) -> Cut:
    """For a batch that the pipeline cuts into so many `parts`."""
    if "pipeline" not in plan.applied:
        return uncut(len(blocks))
    context = next(at for member, at in plan.stack if member is Pipeline)
    stages, numbers = Pipeline.stages(context), plan.innermost().grid.partition("pipeline")[0]
    counts = collections.Counter(stages.modules[block] for block in blocks)
    in_blocks = {parameter for block in blocks for parameter in block.parameters()}
    ends = collections.Counter[int]()
    for parameter, stage in stages.parameters().items():
        ends[stage % len(numbers)] += parameter.numel() * (parameter not in in_blocks)
    tables = timetables(
        Pipeline.config_in(context).schedule_mode, len(numbers), stages.count, parts
    )
    ranks = [
        PipelineRank(number, tables[rank], ends[rank] / max(ends.total(), 1))
        for rank, number in enumerate(numbers)
    ]
    return Cut([counts[stage] for stage in range(stages.count)], ranks)
