"""Rehearses one model under any plan, in full if that is quick and abridged if it is not."""

from __future__ import annotations

import collections
import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from metaopt.errors import MetaoptError
from metaopt.meta.pipeline import Pipeline
from metaopt.meta.pipeline.schedule import Action
from metaopt.meta.pipeline.timetable import timetables
from metaopt.model.blocks import find_blocks
from metaopt.planning.devices import precision_of
from metaopt.planning.hardware import Hardware
from metaopt.planning.peak import BatchShape
from metaopt.planning.plan import Plan
from metaopt.planning.prices import Setting, prices_for
from metaopt.planning.timing import PARTS, Timing
from metaopt.runtime.rehearsal.abridged import AbridgedRehearsal, Copy, PipelineRank
from metaopt.runtime.rehearsal.depth import shorten, telling_depths
from metaopt.runtime.rehearsal.training import Recording, Scene, record
from metaopt.runtime.rehearsal.whole import Rehearsal, WholeRehearsal
from metaopt.strategy import DistributedStrategy, fields_in_use

Build = Callable[[int | None], tuple[nn.Module, Sequence[Optimizer]]]
"""Makes the model on the CPU. It may leave out the blocks beyond the depth that it is given."""

MOST_BLOCKS, MOST_BLOCK_PASSES = 8, 32
"""A model is rehearsed in full up to so many blocks, and so many blocks × passes of a pipeline."""


class Rehearser:
    """`model` is what `build` makes, on the meta device. No scene is recorded twice."""

    def __init__(self, build: Build, model: nn.Module) -> None:
        self._build, self._model = build, model
        self._blocks, self._depths = find_blocks(model), telling_depths(model)
        self._recordings: dict[str, Recording] = {}

    @property
    def effort(self) -> int:
        """The events recorded so far. Unlike a clock, it measures the same work in every run."""
        return sum(len(events) for r in self._recordings.values() for events in r.trace.values())

    def rehearse(self, plan: Plan, batch: BatchShape, abridge: bool | None = None) -> Rehearsal:
        context, count = plan.innermost(), len(self._blocks)
        if abridge is None:
            abridge = count > MOST_BLOCKS or count * context.passes > MOST_BLOCK_PASSES
        strategy, settings = copy.deepcopy(plan.strategy), plan.reducer_settings()
        strategy.strict = True  # A shallow copy must not leave out what the plan applies.
        if strategy.sharding:
            strategy.sharding_configs = {"keep_gathered": settings.keep_gathered}
        if context.memory:
            strategy.memory_gb = context.usable_memory / 1e9
        scene = Scene(
            strategy, context.hosts, context.device_type, batch, context.micro_batches > 1
        )
        setting = Setting(context.hosts, frozenset(plan.applied), settings.offload)
        job = (batch, context.micro_batches, len(context.grid.readers), setting)
        if abridge and self._depths:
            # It fails if the strategy names a later block, or if forward counts on the depth.
            with contextlib.suppress(MetaoptError):
                return self._abridged(plan, scene, job)
        ranks = context.grid.partition("pipeline")[0]
        return WholeRehearsal(*job, [self._record(scene._replace(rank=rank)) for rank in ranks])

    def timing(self, rehearsal: Rehearsal, hardware: Hardware) -> Timing:
        spent = rehearsal.spent(prices_for(hardware, rehearsal.setting))
        batch, setting = rehearsal.batch, rehearsal.setting
        precision = "half" if "amp" in setting.toggles else self._precision()
        return Timing(
            hardware.name,
            dict(zip(PARTS, spent.tolist(), strict=True)),
            rehearsal.rows * (batch.length or 1),
            rehearsal.rows * self.operations_per_row(batch.length),
            1e12 * hardware.peak_tflops[precision] * len(setting.hosts),
        )

    def operations_per_row(self, length: int | None) -> float:
        """The model's own: those of forward and backward in one process, with no toggle."""
        batch = BatchShape(2, length)  # BatchNorm refuses one row.
        scene = Scene(DistributedStrategy(), ("0",), "cuda", batch, accumulates=False)
        if self._depths:
            with contextlib.suppress(MetaoptError):
                (few, more), count = self._depths, len(self._blocks)
                low, high = (self._record(scene, depth).operations() for depth in self._depths)
                return (low + (high - low) * (count - few) / (more - few)) / batch.size
        return self._record(scene).operations() / batch.size

    def _precision(self) -> str:
        return precision_of(max(self._model.parameters(), key=lambda p: p.numel()).dtype)

    def _record(self, scene: Scene, depth: int | None = None) -> Recording:
        def build() -> tuple[nn.Module, Sequence[Optimizer]]:
            model, optimizers = self._build(depth)
            if depth is not None:
                shorten(model, optimizers, depth)
            return model, optimizers

        key = repr((fields_in_use(scene.strategy), *scene[1:], depth))
        if key not in self._recordings:
            self._recordings[key] = record(build, scene)
        return self._recordings[key]

    def _abridged(self, plan: Plan, scene: Scene, job: Any) -> Rehearsal:
        context, strategy = plan.innermost(), scene.strategy
        parts = min(context.passes, scene.batch.size)
        blocks, ranks = self._layout(plan, parts)
        hosts = [context.hosts[rank] for rank in sorted(_first_stage(plan))]
        strategy = copy.deepcopy(strategy)
        strategy.pipeline = False
        accumulates = scene.accumulates or parts > 1
        strategy.gradient_accumulation = accumulates
        strategy.gradient_accumulation_configs = {"k_steps": 1 + accumulates}
        batch = scene.batch._replace(size=-(-scene.batch.size // parts))
        scene = Scene(strategy, tuple(hosts), scene.device_type, batch, accumulates)
        splits_backward = "recompute" not in plan.applied

        def rehearsal(scene: Scene) -> Rehearsal:
            copies = list(self._copies(scene))
            return AbridgedRehearsal(*job, copies, blocks, ranks, splits_backward)

        if not strategy.recompute or strategy.recompute_configs["share"] is not None:
            return rehearsal(scene)
        # As the running job does, recompute as few blocks as memory allows.
        none = rehearsal(_with(scene, "recompute", share=0.0))
        if (excess := none.peak.total - context.usable_memory) <= 0:
            return none
        for count in range(1, len(self._blocks) + 1):
            some = rehearsal(_with(scene, "recompute", share=count / len(self._blocks)))
            if none.peak.total - some.peak.total >= excess:
                break
        return some

    def _copies(self, scene: Scene, share: float = 1.0) -> Iterator[Copy]:
        """An option for a share of the blocks gives a copy with it for none, and one for all."""
        for toggle, option in (("recompute", "share"), ("sharding", "keep_gathered")):
            value = getattr(scene.strategy, f"{toggle}_configs")[option]
            if getattr(scene.strategy, toggle) and 0 < value < 1:
                yield from self._copies(_with(scene, toggle, **{option: 0.0}), share * (1 - value))
                yield from self._copies(_with(scene, toggle, **{option: 1.0}), share * value)
                return
        if scene.strategy.recompute and scene.strategy.recompute_configs["share"] == 0:
            scene = scene._replace(strategy=copy.deepcopy(scene.strategy))
            scene.strategy.recompute = False
        assert self._depths is not None
        few, more = self._depths
        yield Copy(share, self._depths, (self._record(scene, few), self._record(scene, more)))

    def _layout(self, plan: Plan, parts: int) -> tuple[list[int], list[PipelineRank]]:
        """The number of blocks in each stage, and what each rank of the pipeline axis does."""
        if "pipeline" not in plan.applied:
            whole = [Action("forward", 0, 0), Action("backward", 0, 0)]
            return [len(self._blocks)], [PipelineRank(0, whole, 1.0)]
        context = next(at for member, at in plan.stack if member is Pipeline)
        stages, numbers = Pipeline.stages(context), plan.innermost().grid.partition("pipeline")[0]
        blocks = collections.Counter(stages.modules[block] for block in self._blocks)
        in_blocks = {p for block in self._blocks for p in block.parameters()}
        ends = collections.Counter[int]()
        for parameter, stage in stages.parameters().items():
            ends[stage % len(numbers)] += parameter.numel() * (parameter not in in_blocks)
        mode = Pipeline.config_in(context).schedule_mode
        tables = timetables(mode, len(numbers), stages.count, parts)
        return [blocks[stage] for stage in range(stages.count)], [
            PipelineRank(number, tables[rank], ends[rank] / max(ends.total(), 1))
            for rank, number in enumerate(numbers)
        ]


def _first_stage(plan: Plan) -> list[int]:
    """The ranks that come first on the pipeline axis."""
    return [ranks[0] for ranks in plan.innermost().grid.partition("pipeline")]


def _with(scene: Scene, toggle: str, **options: float) -> Scene:
    strategy = copy.deepcopy(scene.strategy)
    setattr(strategy, f"{toggle}_configs", options)
    return scene._replace(strategy=strategy)
