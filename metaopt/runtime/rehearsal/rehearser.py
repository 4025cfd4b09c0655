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
from metaopt.meta.pipeline.member import Pipeline
from metaopt.meta.pipeline.schedule import Action
from metaopt.meta.pipeline.timetable import timetables
from metaopt.meta.recompute.member import Recompute
from metaopt.model.blocks import find_blocks
from metaopt.planning.devices import precision_of
from metaopt.planning.hardware import Hardware
from metaopt.planning.peak import BatchShape
from metaopt.planning.plan import Plan
from metaopt.planning.prices import Setting, prices_for
from metaopt.planning.timing import PARTS, Timing
from metaopt.runtime.rehearsal.abridged import AbridgedRehearsal, Copy, LongPipeline, PipelineRank
from metaopt.runtime.rehearsal.depth import shorten, telling_depths
from metaopt.runtime.rehearsal.training import Recording, Scene, record
from metaopt.runtime.rehearsal.whole import Rehearsal, WholeRehearsal
from metaopt.strategy import DistributedStrategy, fields_in_use

Build = Callable[[int | None], tuple[nn.Module, Sequence[Optimizer]]]
"""Makes the model on the CPU. It may leave out the blocks beyond the depth that it is given."""

MOST_BLOCKS, MOST_BLOCK_PASSES = 8, 32
"""A model is rehearsed in full up to so many blocks, and so many blocks × passes of a pipeline."""

_ROUNDS = 4
"""Of micro-batches through a pipeline. The time of more follows from the last of these."""
_UNCUT = PipelineRank(0, [Action("forward", 0, 0), Action("backward", 0, 0)], 1.0)


class Rehearser:
    """`model` is what `build` makes, on the meta device. No scene is recorded twice."""

    def __init__(self, build: Build, model: nn.Module) -> None:
        self._build, self._model = build, model
        self._blocks, self._depths = find_blocks(model), telling_depths(model)
        self._recordings: dict[str, Recording] = {}
        self._operations: dict[int | None, float] = {}
        self.depth = max(len(self._blocks), 1)
        """A model with no repeated blocks counts as one."""
        self.effort = 0
        """The events recorded so far. Unlike a clock, it measures the same work in every run."""

    def rehearse(self, plan: Plan, batch: BatchShape, abridge: bool | None = None) -> Rehearsal:
        context, count = plan.innermost(), len(self._blocks)
        if abridge is None:
            abridge = count > MOST_BLOCKS or count * context.passes > MOST_BLOCK_PASSES
        strategy, settings = copy.deepcopy(plan.strategy), plan.reducer_settings()
        strategy.auto = False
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
        recordings = [self._record(scene._replace(rank=rank)) for rank in ranks]
        return WholeRehearsal(*job, recordings, self.depth)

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
        if length not in self._operations:
            rehearsal = self._alone(DistributedStrategy(), "cuda", batch, frozenset())
            self._operations[length] = rehearsal.line(Recording.operations).at(self.depth) / 2
        return self._operations[length]

    def alone(self, plan: Plan, batch: BatchShape) -> Rehearsal:
        """On one rank, with those of the plan's toggles that need no more."""
        strategy, device_type = copy.deepcopy(plan.strategy), plan.innermost().device_type
        strategy.strict, strategy.gradient_accumulation = False, True
        strategy.gradient_accumulation_configs = {"k_steps": 2}
        return self._alone(strategy, device_type, batch, frozenset(plan.applied))

    def _alone(
        self, strategy: DistributedStrategy, device: str, batch: BatchShape, toggles: frozenset[str]
    ) -> Rehearsal:
        scene = Scene(strategy, ("0",), device, batch, strategy.gradient_accumulation)
        job = (batch, 1, 1, Setting(scene.hosts, toggles))
        if self._depths:
            with contextlib.suppress(MetaoptError):
                copies = list(self._copies(scene))
                return AbridgedRehearsal(*job, copies, [len(self._blocks)], [_UNCUT], False)
        return WholeRehearsal(*job, [self._record(scene)], self.depth)

    def _precision(self) -> str:
        return precision_of(max(self._model.parameters(), key=lambda p: p.numel()).dtype)

    def _record(self, scene: Scene) -> Recording:
        def build() -> tuple[nn.Module, Sequence[Optimizer]]:
            model, optimizers = self._build(scene.depth)
            if scene.depth is not None:
                shorten(model, optimizers, scene.depth)
            return model, optimizers

        fields = {key: value for key, value in fields_in_use(scene.strategy).items() if value}
        key = repr((fields, *scene[1:]))
        if key not in self._recordings:
            self._recordings[key] = record(build, scene)
            self.effort += sum(map(len, self._recordings[key].trace.values()))
        return self._recordings[key]

    def _abridged(self, plan: Plan, scene: Scene, job: Any) -> Rehearsal:
        context, strategy = plan.innermost(), scene.strategy
        parts = min(context.passes, scene.batch.size)
        hosts = [context.hosts[rank] for rank in sorted(_first_stage(plan))]
        strategy = copy.deepcopy(strategy)
        Pipeline.disable(strategy)
        accumulates = scene.accumulates or parts > 1
        strategy.gradient_accumulation = accumulates
        strategy.gradient_accumulation_configs = {"k_steps": 1 + accumulates}
        batch = scene.batch._replace(size=-(-scene.batch.size // parts))
        scene = Scene(strategy, tuple(hosts), scene.device_type, batch, accumulates)
        splits_backward, degree = "recompute" not in plan.applied, context.axis_size("pipeline")
        rounds = max(parts // degree - _ROUNDS, 0)
        fewer = parts - rounds * degree
        layouts = [self._layout(plan, n) for n in ((fewer - degree, fewer) if rounds else (parts,))]

        def rehearsal(scene: Scene) -> Rehearsal:
            copies = list(self._copies(scene))
            made = [AbridgedRehearsal(*job, copies, *each, splits_backward) for each in layouts]
            return LongPipeline(*job, *made, rounds) if rounds else made[0]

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
            Recompute.disable(scene.strategy)
        assert self._depths is not None
        few, more = (self._record(scene._replace(depth=depth)) for depth in self._depths)
        yield Copy(share, self._depths, (few, more))

    def _layout(self, plan: Plan, parts: int) -> tuple[list[int], list[PipelineRank]]:
        """The number of blocks in each stage, and what each rank of the pipeline axis does."""
        if "pipeline" not in plan.applied:
            return [len(self._blocks)], [_UNCUT]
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
