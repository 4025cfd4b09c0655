"""What the members of the `parallel` tier have in common."""

from __future__ import annotations

from metaopt.comm.agreement import agree
from metaopt.comm.group import Group
from metaopt.comm.tensors import average_buffers, broadcast_tensors, describe_buffers
from metaopt.engines.base import Engine
from metaopt.engines.parameters import Parameters
from metaopt.meta.base import MetaOptimizer
from metaopt.meta.context import Context

BUCKET_MB = 16.0
BUCKET_DOC = "Gradients travel in buckets of this many MiB. A larger tensor has one to itself."


class ParallelTier(MetaOptimizer):
    """Closes the window, and gives those inside it the reduced gradient to work on."""

    tier = "parallel"
    needs = "elementwise"

    @classmethod
    def create_engine(cls, context: Context, parameters: Parameters, group: Group) -> Engine:
        raise NotImplementedError

    def step(self) -> None:
        engine = self._run.engine
        with engine.reduced() as gradient:
            if gradient is None:
                self.outcome.reason = "empty"
                return
            self.outcome.grad_norm = gradient.norm()
            self.inner.step()
            if self.outcome.applied:
                engine.publish(everything=False)

    def synchronize(self) -> None:
        engine = self._run.engine
        agree(engine.group, {**engine.parameters.describe(), **describe_buffers(self.model)})
        broadcast_tensors(engine.group, [slot.parameter for slot in engine.parameters.slots])
        average_buffers(engine.group, self.model)
        self.inner.synchronize()
