"""What the members of the `parallel` tier have in common."""

from __future__ import annotations

from metaopt.comm.agreement import agree
from metaopt.comm.meter import span
from metaopt.comm.tensors import average_buffers, broadcast_tensors, describe_buffers
from metaopt.parameters.placement import is_scattered
from metaopt.plugin.base import MetaOptimizer
from metaopt.plugin.job import LastGradient
from metaopt.reduce.gradient import Gradient

BUCKET_DOC = "Gradients travel in buckets of this many MiB. A larger tensor has one to itself."


class ParallelTier(MetaOptimizer):
    """Closes the window, and gives those inside it the reduced gradient to work on."""

    tier = "parallel"
    needs = "elementwise"
    owns_engine = True

    def step(self) -> None:
        self._run.engine.close_window(self._update)

    def _update(self, gradient: Gradient | None) -> None:
        if gradient is None:
            self.outcome.reason = "empty"
            return
        with span("norm"):
            self.outcome.grad_norm = norm = gradient.norm()
        self._run.last_gradient = LastGradient(norm, *gradient.share_of_squares(), gradient.shards)
        self.inner.step()
        if self.outcome.applied:
            self._run.engine.publish(everything=False)

    def synchronize(self) -> None:
        engine = self._run.engine
        agree(engine.group, {**engine.parameters.describe(), **describe_buffers(self.model)})
        trained = [slot.parameter for slot in engine.parameters.slots]
        broadcast_tensors(engine.group, [p for p in trained if not is_scattered(p)])
        average_buffers(engine.group, self.model)
        self.inner.synchronize()
