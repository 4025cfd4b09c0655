"""The base class of the `parallel` tier."""

from __future__ import annotations

import math

from metaopt.comm.accelerator import is_accelerator
from metaopt.comm.agreement import agree
from metaopt.comm.meter import span
from metaopt.comm.tensors import average_buffers, broadcast_tensors
from metaopt.model.names import describe_buffers, persistent_buffers
from metaopt.optim.on_device import DeviceUpdate
from metaopt.parameters.drift import is_plain
from metaopt.parameters.placement import is_sharded, local_tensor, placement_of, stored_values
from metaopt.plugin.base import MetaOptimizer
from metaopt.plugin.job import LastGradient
from metaopt.reduce.gradient import Gradient
from metaopt.topology import MODEL_AXES


class ParallelTier(MetaOptimizer):
    """Closes the window, and gives those inside it the reduced gradient to work on.

    Override `configure_reducer` to say how it is reduced.
    """

    tier = "parallel"
    needs = "elementwise"
    edits_gradient = False
    closes_windows = True

    def step(self) -> None:
        self._job.window.close(self._update, self.inner._compression())

    def _update(self, gradient: Gradient | None) -> None:
        if gradient is None:
            self.outcome.reason = "empty"
            return
        job = self._job
        with span("norm"):
            norm = gradient.start_measuring()
        last = job.last_gradient = LastGradient(
            math.nan, *gradient.owned_squares(), gradient.shards
        )
        if is_accelerator(self.job.device) and job.shards.are_float32() and self.inner._can_queue():
            self._run_ahead(gradient, DeviceUpdate(norm))
        else:
            gradient.finish_measuring()
        self.outcome.grad_norm = last.norm = gradient.norm
        self.inner.step()
        if self.outcome.applied:
            self._job.publish(everything=False)

    def _run_ahead(self, gradient: Gradient, update: DeviceUpdate) -> None:
        """Queue the update first, so that the device has work while the host waits for the norm."""
        states = [(shard, dict(shard.state)) for shard in gradient.shards]
        self.inner._queue(update)
        gradient.finish_measuring(may_overflow=False)
        if update.skip is not None and not gradient.is_finite:
            # The kernels have changed nothing, but the host may have counted, or made new state.
            self._job.last_gradient.trust_ratios = None
            for shard, state in states:
                shard.state.clear()
                shard.state.update(state)
                if not state:
                    del shard.param.optimizer.state[shard.param.tensor]

    def synchronize(self) -> None:
        job = self._job
        agree(job.window.group, {**job.table.describe(), **describe_buffers(self.model)})
        tensors = list(filter(is_plain, job.table.named_tensors().values()))
        whole = [local_tensor(tensor) for tensor in tensors if not is_sharded(tensor)]
        broadcast_tensors(job.reducer.group, whole)
        broadcast_tensors(job.reducer.copies, [stored_values(t) for t in tensors if is_sharded(t)])
        unsplit = [stored_values(tensor) for tensor in tensors if not placement_of(tensor).split]
        broadcast_tensors(job.topology.collectives(*MODEL_AXES), unsplit)
        average_buffers(job.window.group, persistent_buffers(self.model).values())
        job.window.drift.note_versions()
        self.inner.synchronize()
