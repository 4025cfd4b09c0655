"""Folds a plan into a stack, with the layers that every stack has and that no toggle names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch

from metaopt.comm.meter import span
from metaopt.model.batch import Batch
from metaopt.optim.on_device import DeviceUpdate
from metaopt.parameters.update import step_on_shards
from metaopt.planning.plan import Plan
from metaopt.plugin.base import Layer, MetaOptimizer
from metaopt.plugin.job import Job
from metaopt.plugin.registry import TIERS
from metaopt.reduce.micro_batch import Compression
from metaopt.reduce.passes import BackwardPasses

_FUSED = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


def build_stack(
    plan: Plan, job: Job, tiers: Sequence[str] = TIERS
) -> tuple[Layer, list[MetaOptimizer]]:
    """Collective. Returns the outermost layer, and the members from the outside in."""
    members: list[MetaOptimizer] = []
    layer: Layer = UserOptimizer(job, members)
    for tier in reversed(tiers):
        for member, context in reversed(plan._stack):
            if member.tier == tier:
                layer = member(layer, job, context)
                layer.setup()
                members.insert(0, layer)
        if tier in _AROUND:
            layer = _AROUND[tier](layer, job)

    is_edited = False
    for each in members:
        sees_gradient = TIERS.index(each.tier) > TIERS.index("parallel")
        is_edited = each._norm_may_be_stale = is_edited or (sees_gradient and each.edits_gradient)
    return layer, members


class UserOptimizer(Layer):
    """The innermost layer, at which all calls end."""

    def __init__(self, job: Job, members: Sequence[MetaOptimizer]) -> None:
        self._job, self._members = job, members

    def step(self) -> None:
        self._step(skip=None)

    def _can_queue(self, may_skip: bool) -> bool:
        """Whether only the user's optimizers see the gradient. To skip, they must be fused."""
        job = self._job
        if job.shards.offload or job.window.has_step_hooks:
            return False
        if any(type(m).update_shards is not MetaOptimizer.update_shards for m in self._members):
            return False
        return not may_skip or (
            all(type(optimizer) in _FUSED for optimizer in job.table.optimizers)
            and all(group.get("fused") for group in job.table.groups)
            and job.shards.are_float32
        )

    def _queue(self, update: DeviceUpdate) -> None:
        self._step(update.skip)

    def _step(self, skip: torch.Tensor | None) -> None:
        gradient, handed = self._job.gradient, {}
        if self._can_queue(may_skip=True):  # Fused kernels divide too, which spares a pass.
            shards = list(gradient.shards)
            handed = {"grad_scale": gradient.take_divisor(), "found_inf": skip}
        else:
            shards = gradient.read()
            for member in self._members:
                shards = member.update_shards(shards)
        for optimizer in self._job.table.optimizers:
            own = [shard for shard in shards if shard.param.optimizer is optimizer]
            vars(optimizer).update(handed)  # As `torch.amp.GradScaler` does it.
            try:
                step_on_shards(optimizer, own, self._job.shards)
            finally:
                for name in handed:
                    delattr(optimizer, name)

    def synchronize(self) -> None:
        pass

    def closes_window(self) -> bool:
        return True

    def loss_scale(self) -> float | None:
        return None

    def compute_loss(self, batch: Batch) -> tuple[torch.Tensor, float]:
        return batch.loss(self._job.table.model)

    def run_batch(self, batch: Batch, passes: BackwardPasses) -> None:
        return None

    def _compression(self) -> Compression:
        return Compression()


class CountUpdates(Layer):
    """Sits just outside the `rule` tier: a step that gets this far is an update."""

    def step(self) -> None:
        job, gradient = self._job, self._job.gradient
        if not gradient.is_spent:
            on_host = job.shards.on_host(gradient.read()) if job.shards.offload else nullcontext()
            with span("update"), on_host:
                self.inner.step()
        if job.outcome.reason is None:  # A rule may skip the update too.
            job.outcome.applied = True
            job.updates += 1

    def _can_queue(self, may_skip: bool) -> bool:
        return not self._job.shards.offload and self.inner._can_queue(may_skip)

    def _queue(self, update: DeviceUpdate) -> None:
        gradient = self._job.gradient
        gradient.scale_on_device(update.factor)
        with span("update"):
            self.inner._queue(update)
        gradient.is_spent = True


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
