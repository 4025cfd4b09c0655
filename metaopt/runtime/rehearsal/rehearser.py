"""Rehearses one model under any plan, in full if that is quick and abridged if it is not."""

from __future__ import annotations

import bisect
import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer

from metaopt.errors import MetaoptError
from metaopt.meta.pipeline.member import Pipeline
from metaopt.meta.recompute.member import Recompute
from metaopt.model.blocks import find_blocks
from metaopt.planning.devices import precision_of
from metaopt.planning.hardware import Hardware
from metaopt.planning.peak import BatchShape
from metaopt.planning.plan import Plan
from metaopt.planning.prices import Setting, prices_for
from metaopt.planning.timing import PARTS, Timing
from metaopt.runtime.rehearsal.abridged import AbridgedRehearsal, Copy, LongPipeline
from metaopt.runtime.rehearsal.cut import cut_of, uncut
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
        job = _job(batch, setting, context.micro_batches, len(context.grid.readers))
        if abridge and self._depths:
            # It fails if the strategy names a later block, or if forward counts on the depth.
            with contextlib.suppress(MetaoptError):
                return self._abridged(plan, scene, job)
        ranks = context.grid.partition("pipeline")[0]
        recordings = [self._record(scene._replace(rank=rank)) for rank in ranks]
        return WholeRehearsal(**job, recordings=recordings, blocks=self.depth)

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
        strategy.auto, strategy.strict, strategy.gradient_accumulation = False, False, True
        strategy.gradient_accumulation_configs = {"k_steps": 2}
        return self._alone(strategy, device_type, batch, frozenset(plan.applied))

    def _alone(
        self, strategy: DistributedStrategy, device: str, batch: BatchShape, toggles: frozenset[str]
    ) -> Rehearsal:
        scene = Scene(strategy, ("0",), device, batch, strategy.gradient_accumulation)
        job = _job(batch, Setting(scene.hosts, toggles), 1, 1)
        if self._depths:
            with contextlib.suppress(MetaoptError):
                copies, cut = list(self._copies(scene, np.zeros(1))), uncut(self.depth)._asdict()
                return AbridgedRehearsal(**job, copies=copies, **cut, splits_backward=False)
        return WholeRehearsal(**job, recordings=[self._record(scene)], blocks=self.depth)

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

    def _abridged(self, plan: Plan, scene: Scene, job: Mapping[str, Any]) -> Rehearsal:
        context, count = plan.innermost(), len(self._blocks)
        degree, parts = context.axis_size("pipeline"), min(context.passes, scene.batch.size)
        rounds = max(parts // degree - _ROUNDS, 0)
        fewer = parts - rounds * degree
        cuts = [
            cut_of(plan, self._blocks, n) for n in ((fewer - degree, fewer) if rounds else (parts,))
        ]
        scene, sizes = _one_stage(scene, plan, parts), np.array(cuts[0].blocks)

        # ZeroBubble runs the backward pass of a recomputed or a gathered block in one piece.
        splits = "recompute" not in plan.applied and plan.reducer_settings().stage < 3

        def rehearsal(recomputed: Any) -> Rehearsal:
            copies = list(self._copies(scene, recomputed))
            *shorter, longer = (
                AbridgedRehearsal(**job, copies=copies, **cut._asdict(), splits_backward=splits)
                for cut in cuts
            )
            if not rounds:
                return longer
            return LongPipeline(**job, shorter=shorter[0], longer=longer, further_rounds=rounds)

        share = scene.strategy.recompute_configs["share"] if scene.strategy.recompute else 0.0
        if share is not None:  # It counts from the first block on.
            left = math.ceil(share * count - 1e-9) - (sizes.cumsum() - sizes)
            return rehearsal((left / sizes.clip(1)).clip(0, 1))

        def fits(blocks: int) -> bool:
            return (
                rehearsal(np.full(len(sizes), blocks / count)).peak.total <= context.usable_memory
            )

        # As in the running job, each rank recomputes as few blocks as its memory allows.
        least = 0 if fits(0) else bisect.bisect_left(range(count), True, key=fits)
        return rehearsal(np.full(len(sizes), least / count))

    def _copies(self, scene: Scene, recomputed: Any) -> Iterator[Copy]:
        """`recomputed` is the share of each stage's blocks. Each mix of options gets a copy."""
        assert self._depths is not None
        strategy = scene.strategy
        kept = strategy.sharding_configs["keep_gathered"] if strategy.sharding else 0.0
        for recomputes, keeps in itertools.product((False, True), repeat=2):
            shares = (recomputed if recomputes else 1 - recomputed) * (kept if keeps else 1 - kept)
            if not shares.any():
                continue
            strategy = copy.deepcopy(scene.strategy)
            strategy.sharding_configs = {"keep_gathered": float(keeps)}
            strategy.recompute_configs = {"share": 1.0}
            if not recomputes:
                Recompute.disable(strategy)
            few, more = (
                self._record(scene._replace(strategy=strategy, depth=depth))
                for depth in self._depths
            )
            yield Copy(shares, self._depths, (few, more))


def _job(batch: BatchShape, setting: Setting, micro_batches: int, readers: int) -> dict[str, Any]:
    """The fields that every `Rehearsal` has."""
    return {"batch": batch, "setting": setting, "micro_batches": micro_batches, "readers": readers}


def _one_stage(scene: Scene, plan: Plan, parts: int) -> Scene:
    """The ranks of one stage as a job of their own, which accumulates where a pipeline cuts."""
    firsts = sorted(ranks[0] for ranks in plan.innermost().grid.partition("pipeline"))
    strategy, accumulates = copy.deepcopy(scene.strategy), scene.accumulates or parts > 1
    Pipeline.disable(strategy)
    strategy.gradient_accumulation = accumulates
    strategy.gradient_accumulation_configs = {"k_steps": 1 + accumulates}
    batch = scene.batch._replace(size=-(-scene.batch.size // parts))
    hosts = tuple(scene.hosts[rank] for rank in firsts)
    return Scene(strategy, hosts, scene.device_type, batch, accumulates)
