"""Folds a plan into a stack, with the layers that every stack has and that no toggle names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch

from metaopt.comm.meter import span
from metaopt.model.batch import Batch
from metaopt.parameters.update import step_on_shards
from metaopt.planning.plan import Plan
from metaopt.plugin.base import Layer, MetaOptimizer
from metaopt.plugin.job import Job
from metaopt.plugin.registry import TIERS
from metaopt.reduce.micro_batch import Compression
from metaopt.reduce.passes import BackwardPasses
from metaopt.runtime.closure import calls_closure_once

_FUSED = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


def build_stack(
    plan: Plan, job: Job, tiers: Sequence[str] = TIERS
) -> tuple[Layer, list[MetaOptimizer]]:
    """Collective. Returns the outermost layer, and the members from the outside in."""
    members: list[MetaOptimizer] = []
    layer: Layer = UserOptimizer(job, members)
    for tier in reversed(tiers):
        for member, context in reversed(plan.stack):
            if member.tier == tier:
                layer = member(layer, job, context)
                layer.setup()
                members.insert(0, layer)
                if _sees_gradient(layer) and not (member.runs_ahead or member.step is Layer.step):
                    layer = WaitForSkip(layer, job)
        if tier in _AROUND:
            layer = _AROUND[tier](layer, job)

    for each in filter(_sees_gradient, members):
        if each.edits_gradient or job.behind_edits:
            job.behind_edits.add(each.name)
    return layer, members


def _sees_gradient(member: MetaOptimizer) -> bool:
    return TIERS.index(member.tier) > TIERS.index("parallel")


class UserOptimizer(Layer):
    """The innermost layer, at which all calls end."""

    def __init__(self, job: Job, members: Sequence[MetaOptimizer]) -> None:
        self._job, self._members = job, members

    def step(self) -> None:
        gradient, handed = self._job.gradient, {}
        if self._is_fused():  # Those kernels skip and divide too, which spares a wait and a pass.
            shards = list(gradient.shards)
            handed = {"grad_scale": gradient.take_divisor(), "found_inf": gradient.skip.flag()}
        elif self._job.is_skipped():
            return
        else:
            if self._job.window.has_step_hooks:
                self._job.settle()  # They may read `last_step`.
            shards = gradient.read()
            for member in self._members:
                shards = member.update_shards(shards)
        # A closure's further gradients take the place of this one, so their optimizers go last.
        for optimizer in sorted(
            self._job.table.optimizers, key=lambda o: not calls_closure_once(o)
        ):
            own = [shard for shard in shards if shard.param.optimizer is optimizer]
            if self._job.step_with_closure and not calls_closure_once(optimizer):
                self._job.step_with_closure(optimizer, own)
                continue
            vars(optimizer).update(handed)  # As `torch.amp.GradScaler` does it.
            try:
                step_on_shards(optimizer, own, self._job.shards)
            finally:
                for name in handed:
                    delattr(optimizer, name)

    def _is_fused(self) -> bool:
        """Whether only torch's fused kernels see the gradient. All ranks answer alike."""
        job = self._job
        return (
            job.shards.are_float32
            and not (job.shards.offload or job.window.has_step_hooks)
            and all(type(optimizer) in _FUSED for optimizer in job.table.optimizers)
            and all(group.get("fused") for group in job.table.groups)
            and all(type(m).update_shards is MetaOptimizer.update_shards for m in self._members)
        )

    def synchronize(self) -> None:
        pass

    def closes_window(self) -> bool:
        return True

    def closing_factor(self) -> float:
        return 1.0

    def loss_scale(self) -> float | None:
        return None

    def compute_loss(self, batch: Batch) -> tuple[torch.Tensor, float]:
        return batch.loss(self._job.table.model)

    def run_batch(self, batch: Batch, passes: BackwardPasses) -> None:
        return None


class WaitForSkip(Layer):
    """Sits just outside a member without `runs_ahead`, which so never sees a skipped update."""

    def step(self) -> None:
        if not self._job.is_skipped():
            self.inner.step()


class CountUpdates(Layer):
    """Sits just outside the `rule` tier. Once the update is queued, the host waits here."""

    def step(self) -> None:
        job = self._job
        if job.in_place_of_update is not None:
            job.in_place_of_update()
            return
        on_host = job.shards.on_host(job.gradient.read()) if job.shards.offload else nullcontext()
        with span("update"), on_host:
            self.inner.step()
        job.settle()
        if job.outcome.reason is None:  # A rule may skip the update too.
            job.outcome.applied = True
            job.updates += 1


class DropSkippedWindow(Layer):
    """Sits just inside the `window` tier: a member that skips an update drops its gradient."""

    def step(self) -> None:
        self._call(self.inner.step)

    def flush(self) -> None:
        self._call(self.inner.flush)

    def _call(self, inner: Callable[[], None]) -> None:
        job, closed = self._job, self._job.window.closed
        inner()
        if job.window.closed == closed and job.outcome.reason not in (None, "accumulating"):
            job.window.close(lambda gradient: None, Compression())


_AROUND = {"rule": CountUpdates, "average": DropSkippedWindow}
